"""Ready-made listeners: one that passes on only some events, and one that prints the steps."""

import sys
from collections.abc import Callable, Collection
from datetime import datetime
from typing import Any, get_args

from bide import UsageError
from bide import events as e

__all__ = ["StepLog", "only"]

Listener = Callable[[e.Event], Any]
_TYPES = frozenset(kind.type for kind in get_args(e.Event))
_Start = e.RunStart | e.AgentStart | e.NodeStart | e.StepStart | e.ModelStart | e.ToolStart
_End = e.RunEnd | e.AgentEnd | e.NodeEnd | e.StepEnd | e.ModelEnd | e.ToolEnd
MAX_CONTENT_CHARS = 200


def only(
    listener: Listener, *, within: str | Collection[str] | None = None, types: str | Collection[str] | None = None
) -> Listener:
    """The listener, for some events only.

    Args:
        listener: A sync or async function of one event.
        within: Names of agents or nodes, or parts of a path such as `"review/draft"`. Work nested in them counts.
        types: Such as `"tool_end"`.
    """
    places, wanted = _texts(within), _texts(types)
    if not callable(listener):
        raise UsageError(f"only() takes a function of one event, not {listener!r:.100}.")
    if wanted and (unknown := wanted - _TYPES):
        raise UsageError(f"No event has the type {min(unknown)!r}. The types are: {', '.join(sorted(_TYPES))}.")

    def filtered(event: e.Event) -> Any:
        if wanted is not None and event.type not in wanted:
            return None
        path = f"/{'/'.join(event.path)}/"
        return listener(event) if places is None or any(f"/{place}/" in path for place in places) else None

    return filtered


def _texts(given: str | Collection[str] | None) -> frozenset[str] | None:
    if given is None or isinstance(given, str):
        return None if given is None else frozenset([given])
    if not (isinstance(given, Collection) and all(isinstance(each, str) for each in given)):
        raise UsageError(f"`within` and `types` each take a name or a list of names, not {given!r:.100}.")
    return frozenset(given)


class StepLog:
    """A listener that writes a line when a run, agent, node, step, model call or tool call starts, asks or ends.

    Args:
        write: Takes each line, as `logger.info` does. The default prints to standard error.
        content: Whether to show inputs, replies and results too.
    """

    def __init__(self, write: Callable[[str], object] | None = None, *, content: bool = False) -> None:
        self._write = write or (lambda line: print(line, file=sys.stderr))
        self._content = content
        self._starts: dict[str, dict[str, datetime]] = {}  # By run, and then by address.

    def __call__(self, event: e.Event) -> None:
        if not isinstance(event, _Start | _End | e.Interrupted | e.Transfer | e.MessageEvent):
            return
        facts, content = _describe(event)
        if isinstance(event, _Start):
            self._starts.setdefault(event.run_id, {})[event.address] = event.time
        elif isinstance(event, _End):
            if start := self._starts.get(event.run_id, {}).pop(event.address, None):
                facts += f" in {(event.time - start).total_seconds():.3f} s"
            if event.error:
                facts += f", error: {event.error}"
            if isinstance(event, e.RunEnd) or not self._starts.get(event.run_id):
                self._starts.pop(event.run_id, None)
        if self._content and content is not None:
            facts += f" {content!r:.{MAX_CONTENT_CHARS}}"
        elif isinstance(event, e.MessageEvent):
            return
        line = " ".join(filter(None, [event.run_id, "/".join(event.path), event.type, facts.strip(" ,")]))
        # A model chooses some of this text, and must not start a line of its own.
        self._write("".join(char if char.isprintable() else repr(char)[1:-1] for char in line))


def _describe(event: e.Event) -> tuple[str, Any]:
    """What is always shown, and what only on request."""
    match event:
        case e.RunStart():
            return "resumed" if event.resumed else "", None
        case e.RunEnd():
            return event.status, None
        case e.AgentStart():
            return "", event.input
        case e.AgentEnd():
            return "", event.output
        case e.ModelStart():
            return event.model, None
        case e.ModelEnd():
            return f"{event.usage.input_tokens}+{event.usage.output_tokens} tokens", None
        case e.MessageEvent():
            return "", event.message.text or None
        case e.ToolStart():
            return event.call.name, event.call.arguments
        case e.ToolEnd():
            return event.call.name, event.result and event.result.text
        case e.StepStart() | e.NodeStart():
            return event.name, None
        case e.StepEnd() | e.NodeEnd():
            return event.name, event.output
        case e.Interrupted():
            return f"{event.interrupt.kind} {event.interrupt.id}", event.interrupt.info
        case e.Transfer():
            return event.target, None
    return "", None
