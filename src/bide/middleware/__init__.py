"""Ready-made middleware. Each piece uses only the public API, so it is also an example."""

from bide.agents import Middleware, ModelCall, ModelRequest, Observed
from bide.middleware.agents_md import AgentsMd
from bide.middleware.backends import Backend, LocalBackend, StateBackend
from bide.middleware.filesystem import Filesystem
from bide.middleware.shell import Shell
from bide.middleware.skills import Skills

__all__ = [
    "AgentsMd",
    "Backend",
    "Filesystem",
    "LocalBackend",
    "Middleware",
    "ModelCall",
    "ModelRequest",
    "Observed",
    "Shell",
    "Skills",
    "StateBackend",
]
