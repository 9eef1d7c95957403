"""What a model can call."""

from bide.tools.base import Tool, tool
from bide.tools.builtin import ask_user, exit, exit_loop

__all__ = ["Tool", "ask_user", "exit", "exit_loop", "tool"]
