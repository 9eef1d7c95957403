"""Models: what an agent needs from one, and the ones that come with bide."""

from bide.models.base import Model, ModelStream, Settings, StreamingModel, ToolSpec
from bide.models.openai_chat import OpenAIChat
from bide.models.pool import close_connections
from bide.models.resolve import resolve_model

__all__ = [
    "Model",
    "ModelStream",
    "OpenAIChat",
    "Settings",
    "StreamingModel",
    "ToolSpec",
    "close_connections",
    "resolve_model",
]
