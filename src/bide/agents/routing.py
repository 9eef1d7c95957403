"""Fitting a stored run or session to today's tree of agents."""

from collections.abc import Sequence

from bide.agents.agent import Agent
from bide.agents.agent_tool import AgentTool
from bide.agents.base import BaseAgent, Seat
from bide.agents.payloads import ENTRY
from bide.engine.journal import Step
from bide.errors import ReplayMismatch
from bide.messages import Message


def route_of_next_turn(root: BaseAgent, history: Sequence[Message]) -> tuple[str, ...]:
    """The line of sub-agents down to the latest author that could hand the conversation back up to the root."""
    for message in reversed(history):
        seat = Seat(root).find(message.author) if message.author else None
        route: list[str] = []
        while seat and seat.parent and seat.agent._to_parent and seat.parent.agent._transfers:
            route.append(seat.agent.name)
            seat = seat.parent
        if seat and seat.parent is None:
            return tuple(reversed(route))
    return ()


def check_resumable(seat: Seat, step: Step) -> None:
    """Raise if an unfinished agent's step refers to a declared agent or a tool that the code no longer has."""
    agent = seat.agent
    for child in step.children.values():
        if child.kind == "agent" and ENTRY.load(child.started.input).declared:
            found = seat.find(child.name)
            moved = found and not agent._speaks and not agent._transfers and found.agent not in agent.sub_agents
            if found is None or moved:
                raise _missing(f"the agent {child.name!r}", agent)
            if not child.finished:
                check_resumable(found, child)
        elif child.finished:
            continue
        elif child.kind == "tool" and (child.attempts or child.questions or child.children):
            tool = agent.tools.get(child.name) if isinstance(agent, Agent) else None
            if tool is None:
                raise _missing(f"the tool {child.name!r}", agent)
            for inner in child.children.values() if isinstance(tool, AgentTool) else ():
                check_resumable(Seat(tool.agent), inner)  # type: ignore[attr-defined]
        else:
            check_resumable(seat, child)


def _missing(what: str, agent: BaseAgent) -> ReplayMismatch:
    return ReplayMismatch(
        f"The run needs {what}, which {agent.name!r} no longer has. Nothing was changed. Put it back under that "
        "name until the run has ended, or abandon the run."
    )
