"""What a model can call."""

from bide.tools.base import Tool, tool
from bide.tools.builtin import ask_user, exit, exit_loop
from bide.tools.toolset import Toolset

__all__ = ["Tool", "Toolset", "ask_user", "exit", "exit_loop", "tool"]
