"""Ready-made agents. Each uses only the public API, so it is also an example."""

from bide.prebuilt.deep import DeepAgent, DeepPrompts, Todo
from bide.prebuilt.plan_execute import Plan, PlanExecute, PlanPrompts
from bide.prebuilt.supervisor import Supervisor

__all__ = ["DeepAgent", "DeepPrompts", "Plan", "PlanExecute", "PlanPrompts", "Supervisor", "Todo"]
