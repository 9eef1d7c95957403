"""Agents: driven by a model, by a fixed pattern, or by your own code."""

from bide.agents.agent import Agent
from bide.agents.base import BaseAgent
from bide.agents.middleware import Middleware, ModelRequest
from bide.agents.observing import Observed
from bide.agents.usage import ModelCall
from bide.agents.workflows import LoopAgent, ParallelAgent, SequentialAgent

__all__ = [
    "Agent",
    "BaseAgent",
    "LoopAgent",
    "Middleware",
    "ModelCall",
    "ModelRequest",
    "Observed",
    "ParallelAgent",
    "SequentialAgent",
]
