"""Agents: driven by a model, by a fixed pattern, or by your own code."""

from bide.agents.agent import Agent
from bide.agents.base import BaseAgent
from bide.agents.workflows import LoopAgent, ParallelAgent, SequentialAgent

__all__ = ["Agent", "BaseAgent", "LoopAgent", "ParallelAgent", "SequentialAgent"]
