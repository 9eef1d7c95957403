"""Where an event happened, and handing deltas to whoever is watching."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from bide.agents.payloads import NODE_ENTRY
from bide.engine.journal import Step
from bide.engine.scope import Scope
from bide.events import LiveEvent


def path_of(step: Step) -> tuple[str, ...]:
    """The names of the agents and nodes down to this step."""
    path: list[str] = []
    for each in step.lineage():
        if each.kind in ("branch", "gate"):
            path.append(each.name.rpartition(":")[0])  # It is named after the key of its node.
        elif each.kind in ("agent", "node") and not _stands_for_its_node(each):
            path.append(each.name)
    return tuple(path)


def _stands_for_its_node(step: Step) -> bool:
    """A map's item, or an agent that has its node's name, adds nothing to a path."""
    node = step.parent
    if not (node and node.kind == "node" and node.name == step.name):
        return False
    return step.kind == "agent" or NODE_ENTRY.load(step.started.input).item is not None


def origin(run_id: str, step: Step) -> dict[str, Any]:
    """The fields that all events have."""
    agent = next((each.name for each in reversed(step.lineage()) if each.kind == "agent"), "")
    return {"run_id": run_id, "agent": agent, "path": path_of(step), "address": step.address}


def announcer(scope: Scope, child: Step | None = None) -> Callable[[LiveEvent], None]:
    execution = scope.execution
    fields: dict[str, Any] = {}

    def announce(event: LiveEvent) -> None:
        if execution.on_live_event and not scope.closed:
            if not fields:
                fields.update(origin(execution.info.run_id, child or scope.step))
            execution.on_live_event(replace(event, **fields))

    return announce
