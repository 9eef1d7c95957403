"""Ready-made middleware. Each piece uses only the public API, so it is also an example."""

from bide.agents import Middleware, ModelCall, ModelRequest, Observed
from bide.middleware.agents_md import AgentsMd
from bide.middleware.artifacts import LoadArtifacts, SaveUploads
from bide.middleware.backends import Backend, LocalBackend, StateBackend
from bide.middleware.budget import Budget, BudgetExceeded, Price
from bide.middleware.filesystem import Filesystem
from bide.middleware.reduce import Reduce
from bide.middleware.reflect import Reflect, TooManyFailures
from bide.middleware.shell import Shell
from bide.middleware.skills import Skills
from bide.middleware.summarize import Summarize
from bide.middleware.tokens import PINNED, estimate_tokens
from bide.middleware.tool_search import ToolSearch
from bide.middleware.trim import Trim

__all__ = [
    "PINNED",
    "AgentsMd",
    "Backend",
    "Budget",
    "BudgetExceeded",
    "Filesystem",
    "LoadArtifacts",
    "LocalBackend",
    "Middleware",
    "ModelCall",
    "ModelRequest",
    "Observed",
    "Price",
    "Reduce",
    "Reflect",
    "SaveUploads",
    "Shell",
    "Skills",
    "StateBackend",
    "Summarize",
    "TooManyFailures",
    "ToolSearch",
    "Trim",
    "estimate_tokens",
]
