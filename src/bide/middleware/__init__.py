"""Ready-made middleware. Each piece uses only the public API, so it is also an example."""

from bide.agents import Middleware, ModelCall, ModelRequest, Observed
from bide.middleware.backends import Backend, LocalBackend, StateBackend

__all__ = ["Backend", "LocalBackend", "Middleware", "ModelCall", "ModelRequest", "Observed", "StateBackend"]
