"""Help for testing agents without a real model."""

from bide.messages import ToolCall
from bide.testing.scripted import Request, ScriptedModel

__all__ = ["Request", "ScriptedModel", "ToolCall"]
