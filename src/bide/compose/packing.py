"""Storing what passes between nodes, which may be typed values and messages in any mix.

A value is stored as its JSON and a shape. The shape is None for plain JSON, a class's name, a dict of shapes by key,
or a list: the name of a container or of another form, then its parts' shapes. A class's name is looked up only among
those that the graph declares, so a journal never causes an import.
"""

import datetime
import decimal
import inspect
import itertools
import pathlib
import uuid
import zoneinfo
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, get_args

import msgspec
from msgspec import Raw
from typing_extensions import is_protocol, is_typeddict

from bide.agents.payloads import Packed
from bide.compose.annotations import classes_in, is_model, name_of
from bide.compose.expected import as_fields, expected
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
        classes = classes_in([*_ALWAYS, *annotations]) | {type(pathlib.Path()): [pathlib.Path]}
        # A script's module has another name in each way of starting it, so only namesakes are told apart by theirs.
        uses = Counter(kind.__qualname__ for kind in classes)
        taken = Counter[str]()
        self._names: dict[type, list[str]] = {}
        self._annotations: dict[str, Any] = {}
        for kind, ways in classes.items():
            is_clear = kind.__module__.startswith("bide.") or uses[kind.__qualname__] == 1
            for annotation in ways if kind not in _CONTAINERS.values() else ():
                name = name_of(annotation) if get_args(annotation) else kind.__qualname__
                name = name if is_clear else f"{kind.__module__}.{name}"
                taken[name] += 1
                name = name if taken[name] == 1 else f"{name}#{taken[name]}"
                self._annotations[name] = annotation
                self._names.setdefault(kind, []).append(name)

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
            if kind in (set, frozenset):
                items.sort(key=encode)  # Its own order differs from one process to the next.
            each = [shape for _, shape in items]
            each = each[:1] if each and each.count(each[0]) == len(each) else each
            return [data for data, _ in items], None if kind is list and not any(each) else [kind.__name__, *each]
        if isinstance(value, Exception):
            failure = failures.store(value)
            return str(failure), ["error", decode(encode(failure))]
        if kind is datetime.datetime and isinstance(zone := value.tzinfo, zoneinfo.ZoneInfo) and zone.key:
            return value.isoformat(), ["zone", zone.key, value.fold]  # An offset alone forgets daylight saving.
        if kind not in self._names:
            raise UnstorableValue(
                f"{name} holds a {kind.__name__}, which no annotation in the graph names, so it could not be rebuilt. "
                "Annotate the return type, with a pydantic model, a dataclass or the like."
            )
        for shape in self._names[kind]:  # A generic class has a name for each set of arguments.
            try:
                return Raw(self._codec(shape).dump(value, name)), shape
            except UnstorableValue as error:
                refusal = error
        with suppress(Exception):  # Users' validators and __eq__ run here.
            if by_field := self._split_record(value, name, depth):
                return by_field
        raise refusal

    def _split_record(self, value: Any, name: str, depth: int) -> tuple[Any, Any] | None:
        """For one whose annotations say too little to rebuild it, such as a tuple in a field of type `Sequence`."""
        if (fields := as_fields(value)) is value:
            return None
        data, shapes = self._split(fields, name, depth)
        data, shape = decode(encode(data)), ["record", self._names[type(value)][0], shapes]
        if is_model(type(value)) and data != value.model_dump(mode="json", by_alias=False, round_trip=True):
            return None  # It hides or masks a field, which must stay out of the store.
        return (data, shape) if self._build(data, shape) == value else None

    def _build(self, data: Any, shape: Any) -> Any:
        match shape:
            case None:
                return data
            case str():
                return self._codec(shape).load(encode(data))
            case dict():
                return {key: self._build(item, shape.get(key)) for key, item in data.items()}
            case ["record", kind, shapes]:
                return expected(self._annotation(kind)).check(self._build(data, shapes))
            case ["zone", key, fold]:
                return datetime.datetime.fromisoformat(data).replace(tzinfo=zoneinfo.ZoneInfo(key), fold=fold)
            case ["error", failure]:
                return failures.rebuild(msgspec.json.decode(encode(failure), type=Failure))
        return _CONTAINERS[shape[0]](map(self._build, data, itertools.cycle(shape[1:])))

    def _annotation(self, name: str) -> Any:
        if name not in self._annotations:
            raise ValueError(f"the graph no longer names the class {name}")
        return self._annotations[name]

    def _codec(self, name: str) -> Codec:
        try:
            return codec_for(self._annotation(name))
        except UsageError as error:
            raise UnstorableValue(str(error)) from None


def check_storable(annotation: Any) -> None:
    """Raise `UsageError` if it names a class whose instances can't be stored."""
    for kind, ways in classes_in([annotation], in_objects=False).items():
        is_open = inspect.isabstract(kind) or is_protocol(kind) or issubclass(kind, Exception)
        if not (is_open or is_typeddict(kind) or kind in _CONTAINERS.values()):
            codec_for(ways[0])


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
