"""What a model can call."""

from bide.tools.base import Confirm, Tool, tool
from bide.tools.builtin import ask_user, exit, exit_loop
from bide.tools.toolset import Toolset

__all__ = ["Confirm", "Tool", "Toolset", "ask_user", "exit", "exit_loop", "tool"]
