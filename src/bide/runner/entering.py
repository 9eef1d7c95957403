"""Executing a run's root, and answering the messages that came too late for its last model call."""

from bide.agents import history
from bide.agents.base import BaseAgent, Seat
from bide.agents.payloads import INPUT, Entry
from bide.agents.routing import route_of_next_turn
from bide.agents.visit import Visit
from bide.engine.journal import Journal
from bide.engine.scope import Scope


async def enter(scope: Scope, root: BaseAgent) -> None:
    execution, journal = scope.execution, scope.execution.journal
    input = INPUT.load(journal.opened.input)
    await Visit(
        None, scope, Seat(root), Entry(route=route_of_next_turn(root, execution.environment.history)), input
    ).run()
    for _ in range(len(scope.step.children) - 1):  # These have their routes in the journal.
        await Visit(None, scope, Seat(root), Entry(), input).run()
    while execution.inbox_size > (received := journal.received):
        scope.safe_point()
        if seat := _last_speaker(journal, root):
            # By way of the root, so that the budgets and guards of the agents above it hold.
            await Visit(None, scope, Seat(root), Entry(route=_route_to(seat)), input).run()
        if journal.received == received:  # No model is there to read them, so the session's next run does.
            await execution.receive(scope.step)


def _last_speaker(journal: Journal, root: BaseAgent) -> Seat | None:
    for step in reversed(journal.steps):
        if step.kind == "model" and step.parent and step.parent.kind == "agent":
            seat = Seat(root).find(step.parent.name)
            if seat and history.own_conversation(step.parent) is None:
                return seat
    return None


def _route_to(seat: Seat) -> tuple[str, ...]:
    return (*_route_to(seat.parent), seat.agent.name) if seat.parent else ()
