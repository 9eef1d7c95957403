"""Storing what passes between nodes, which may be typed values and messages in any mix.

A value is stored as its JSON and a shape. The shape is None for plain JSON, a class's name, a dict of shapes by key,
or a list: the name of a container, then its items' shapes. A name is looked up only among the classes that the graph
declares, so a journal never causes an import.
"""

import datetime
import decimal
import itertools
import pathlib
import uuid
from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Raw

from bide.agents.payloads import Packed
from bide.compose.annotations import classes_in
from bide.engine import failures
from bide.engine.records import Failure
from bide.errors import InvalidInput, UnstorableValue, UsageError
from bide.messages import Block, Message
from bide.values import MAX_DEPTH, Codec, check_plain, codec_for, decode, describe, encode, is_plain

NO_CHUNKS = Packed(Raw(b"null"), ["no chunks"])
"""What a node leaves if it streams nothing."""
_CONTAINERS: dict[str, Any] = {kind.__name__: kind for kind in (list, tuple, set, frozenset, dict)}
_TIMES = [datetime.datetime, datetime.date, datetime.time, datetime.timedelta]
_ALWAYS = [Message, Block, bytes, decimal.Decimal, uuid.UUID, *_TIMES]


class Packer:
    def __init__(self, annotations: Iterable[Any]) -> None:
        classes = classes_in([*_ALWAYS, *annotations]) | {type(pathlib.Path()): pathlib.Path}
        # A script's module has another name in each way of starting it, so only namesakes are told apart by theirs.
        uses = Counter(kind.__qualname__ for kind in classes)
        self._names: dict[type, str] = {}
        self._annotations: dict[str, Any] = {}
        for kind, annotation in classes.items():
            is_ours = kind.__module__.startswith("bide.")
            name = kind.__qualname__ if is_ours or uses[kind.__qualname__] == 1 else repr(kind)
            if kind not in _CONTAINERS.values() and name not in self._annotations:
                self._names[kind], self._annotations[name] = name, annotation

    def pack(self, value: Any, name: str) -> Packed:
        if is_plain(value):
            return Packed(Raw(encode(value)))
        data, shape = self._split(value, name, 0)
        return Packed(Raw(encode(data)), shape)

    def unpack(self, packed: Packed) -> Any:
        """A new copy each time."""
        if packed.shape is None:
            return decode(packed.json)
        if packed.shape == NO_CHUNKS.shape:
            raise InvalidInput("a value is needed, but the stream before it was empty")
        try:
            return self._build(decode(packed.json), packed.shape)
        except ValueError as error:
            raise InvalidInput(f"its stored value no longer fits its type: {describe(error)}") from None

    def _split(self, value: Any, name: str, depth: int) -> tuple[Any, Any]:
        kind = type(value)
        if depth == MAX_DEPTH:
            raise UnstorableValue(f"{name} is nested over {MAX_DEPTH} levels deep.")
        if kind in (str, int, float, bool) or value is None:
            check_plain(value, name)
            return value, None
        if kind is dict and all(type(key) is str and is_plain(key) for key in value):
            parts = {key: self._split(item, name, depth + 1) for key, item in value.items()}
            shapes = {key: shape for key, (_, shape) in parts.items() if shape is not None}
            return {key: data for key, (data, _) in parts.items()}, shapes or None
        if _CONTAINERS.get(kind.__name__) is kind:
            items = [self._split(item, name, depth + 1) for item in (value.items() if kind is dict else value)]
            each = [shape for _, shape in items]
            each = each[:1] if each and each.count(each[0]) == len(each) else each
            return [data for data, _ in items], None if kind is list and not any(each) else [kind.__name__, *each]
        if isinstance(value, Exception):
            failure = failures.store(value)
            return str(failure), ["error", decode(encode(failure))]
        if kind not in self._names:
            raise UnstorableValue(
                f"{name} holds a {kind.__name__}, which no annotation in the graph names, so it could not be rebuilt. "
                "Annotate the return type, with a pydantic model, a dataclass or the like."
            )
        return Raw(self._codec(self._names[kind]).dump(value, name)), self._names[kind]

    def _build(self, data: Any, shape: Any) -> Any:
        match shape:
            case None:
                return data
            case str():
                return self._codec(shape).load(encode(data))
            case dict():
                return {key: self._build(item, shape.get(key)) for key, item in data.items()}
            case ["error", failure]:
                return failures.rebuild(msgspec.json.decode(encode(failure), type=Failure))
        return _CONTAINERS[shape[0]](map(self._build, data, itertools.cycle(shape[1:])))

    def _codec(self, name: str) -> Codec:
        if name not in self._annotations:
            raise ValueError(f"the graph no longer names the class {name}")
        try:
            return codec_for(self._annotations[name])
        except UsageError as error:
            raise UnstorableValue(str(error)) from None


class Shaped:
    """The codec of a graph's output, once its shape is known."""

    def __init__(self, packer: Packer, shape: Any) -> None:
        self._packer, self._shape = packer, shape

    def dump(self, value: Any, name: str) -> bytes:
        return bytes(self._packer.pack(value, name).json)

    def load(self, raw: bytes | Raw) -> Any:
        return self._packer.unpack(Packed(Raw(raw), self._shape))

    def schema(self) -> dict[str, Any]:
        return {}
