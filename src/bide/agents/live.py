"""Where an event happened, and handing deltas to whoever is watching."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from bide.engine.journal import Step
from bide.engine.scope import Scope
from bide.events import LiveEvent


def agent_path(step: Step) -> tuple[str, ...]:
    return tuple(each.name for each in step.lineage() if each.kind == "agent")


def origin(run_id: str, step: Step) -> dict[str, Any]:
    """The fields that all events have."""
    path = agent_path(step)
    return {"run_id": run_id, "agent": path[-1] if path else "", "path": path, "address": step.address}


def announcer(scope: Scope) -> Callable[[LiveEvent], None]:
    execution = scope.execution
    fields: dict[str, Any] = {}

    def announce(event: LiveEvent) -> None:
        if execution.on_live_event and not scope.closed:
            if not fields:
                fields.update(origin(execution.info.run_id, scope.step))
            execution.on_live_event(replace(event, **fields))

    return announce
