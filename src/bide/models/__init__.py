"""Models: what an agent needs from one, and the ones that come with bide."""

from bide.models.attempts import Again, Attempt, FailedAttempt
from bide.models.base import Model, ModelStream, StreamingModel, ToolSpec
from bide.models.failover import Failover
from bide.models.openai_chat import OpenAIChat
from bide.models.pool import close_connections
from bide.models.rate_limit import RateLimit
from bide.models.resolve import resolve_model
from bide.models.retry import Retrying
from bide.models.settings import Settings

__all__ = [
    "Again",
    "Attempt",
    "FailedAttempt",
    "Failover",
    "Model",
    "ModelStream",
    "OpenAIChat",
    "RateLimit",
    "Retrying",
    "Settings",
    "StreamingModel",
    "ToolSpec",
    "close_connections",
    "resolve_model",
]
