"""Fitting a stored run or session to today's tree of agents."""

from collections.abc import Mapping, Sequence

from bide.agents.base import BaseAgent, Seat, missing
from bide.agents.payloads import CALL_ENTRY, ENTRY
from bide.engine.journal import Step
from bide.messages import Message
from bide.tools import Tool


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
    """Raise if an agent's unfinished step refers to a declared agent, a node or a tool that the code no longer has."""
    agent = seat.agent
    for child in step.children.values():
        if child.kind == "agent":
            # Any other agent is known only once the code runs it, and is checked then.
            if ENTRY.load(child.started.input).declared:
                _check_sub_agent(seat, child)
        elif child.kind == "node" and not step.finished:
            agent._check_node(child)
        elif child.finished or step.finished:
            continue
        elif child.kind != "tool":
            check_resumable(seat, child)
        else:
            check_call(child, getattr(agent, "tools", {}), agent.name)


def check_call(call: Step, tools: Mapping[str, Tool], owner: str) -> None:
    entry = CALL_ENTRY.load(call.started.input)
    if entry.lent or not (call.attempts or call.questions or call.children):
        return
    if entry.wrapped:
        for inner in call.children.values():
            if inner.kind == "call" and not inner.finished and CALL_ENTRY.load(inner.started.input).name == entry.name:
                check_call(inner, tools, owner)
        return
    if (tool := tools.get(entry.name)) is None:
        raise missing(f"the tool {entry.name!r}", owner)
    if call.children and not call.attempts and not tool.replayed:
        raise missing(f"the agent {entry.name!r} as a tool", owner)
    for inner in call.children.values():
        if tool._agent and not inner.finished:
            check_resumable(Seat(tool._agent), inner)


def _check_sub_agent(seat: Seat, step: Step) -> None:
    agent, found = seat.agent, seat.find(step.name)
    is_workflow = not (agent._speaks or agent._transfers)
    # An agent that has moved would run again at its new place, even if the workflow that it left has finished.
    moved = found and is_workflow and found.agent not in agent.sub_agents
    if moved or not (found or (step.parent and step.parent.finished)):
        raise missing(f"the agent {step.name!r}", agent.name)
    if found:
        check_resumable(found, step)
