"""Encodes each message and tool once, and keeps the JSON for as long as the object lives."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec import Raw
from msgspec.json import encode

from bide.errors import UsageError
from bide.messages import Message
from bide.models.base import ToolSpec


def encode_messages(messages: Sequence[Message], dialect: str, convert: Callable[[Message], list[object]]) -> list[Raw]:
    """The JSON of each message's items, of which it may have none. Equal `dialect`s must convert alike."""

    def first_time(message: Message) -> Raw:
        raw = message.__dict__[dialect] = Raw(encode(convert(message))[1:-1])
        return raw

    return [raw for message in messages if (raw := message.__dict__.get(dialect) or first_time(message))]


class ToolEncoder:
    """Keyed by identity, as a tool need not be hashable, and a renamed copy of one must not inherit its JSON."""

    def __init__(self, convert: Callable[[ToolSpec], object]) -> None:
        self._convert = convert
        self._known: dict[int, Raw] = {}

    def __call__(self, tools: Sequence[ToolSpec]) -> list[Raw]:
        return [self._known.get(id(tool)) or self._first_time(tool) for tool in tools]

    def _first_time(self, tool: ToolSpec) -> Raw:
        getattr(tool, "prepare", lambda: None)()  # A Tool subclass works out its schema when it is first used.
        if not hasattr(tool, "schema"):
            raise UsageError(f"A model takes tools with a name and a schema. Wrap {tool!r:.100} in bide.tool.")
        raw = Raw(encode(self._convert(tool)))
        # A tool that takes no weak reference is encoded every time.
        with suppress(TypeError):
            weakref.finalize(tool, self._known.pop, id(tool), None)
            self._known[id(tool)] = raw
        return raw
