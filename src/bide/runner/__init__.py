"""Running agents, and reading what they left in the store."""

from bide.runner.archive import Archive, Session, SessionInfo
from bide.runner.run import Run
from bide.runner.runner import Runner
from bide.runner.stored import Result
from bide.runner.turns import IfBusy

__all__ = ["Archive", "IfBusy", "Result", "Run", "Runner", "Session", "SessionInfo"]
