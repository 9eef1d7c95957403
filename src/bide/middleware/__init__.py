"""Ready-made middleware. Each piece uses only the public API, so it is also an example."""

from bide.agents import Middleware, ModelCall, ModelRequest, Observed

__all__ = ["Middleware", "ModelCall", "ModelRequest", "Observed"]
