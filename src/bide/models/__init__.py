"""Models: what an agent needs from one, and the ones that come with bide."""

from importlib import import_module
from typing import TYPE_CHECKING

from bide.models.attempts import Again, Attempt, FailedAttempt
from bide.models.base import Model, ModelStream, StreamingModel, ToolSpec
from bide.models.failover import Failover
from bide.models.pool import close_connections
from bide.models.rate_limit import RateLimit
from bide.models.resolve import resolve_model
from bide.models.retry import Retrying
from bide.models.settings import Settings

__all__ = [
    "Again",
    "Anthropic",
    "Attempt",
    "Azure",
    "FailedAttempt",
    "Failover",
    "Gemini",
    "Model",
    "ModelStream",
    "OpenAIChat",
    "OpenAIResponses",
    "RateLimit",
    "Retrying",
    "Settings",
    "StreamingModel",
    "ToolSpec",
    "Vertex",
    "close_connections",
    "resolve_model",
]

if TYPE_CHECKING:
    from bide.models.anthropic import Anthropic
    from bide.models.clouds import Azure, Vertex
    from bide.models.gemini import Gemini
    from bide.models.openai_chat import OpenAIChat
    from bide.models.openai_responses import OpenAIResponses
else:
    _MODULES = {
        "Anthropic": "anthropic",
        "Azure": "clouds",
        "Gemini": "gemini",
        "OpenAIChat": "openai_chat",
        "OpenAIResponses": "openai_responses",
        "Vertex": "clouds",
    }

    def __getattr__(name: str) -> object:
        """A program pays only for the protocols that it uses."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
