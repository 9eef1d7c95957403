"""Running agents, and reading what they left in the store."""

from bide.runner.archive import Archive, Session, SessionInfo
from bide.runner.run import Run
from bide.runner.runner import Runner
from bide.runner.stored import Result

__all__ = ["Archive", "Result", "Run", "Runner", "Session", "SessionInfo"]
