"""What declared types say: their fields, the classes in them, and whether one can fit another."""

import dataclasses
import enum
import sys
import typing
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from typing_extensions import is_typeddict

from bide.messages import Message

Path = tuple[str | int, ...]


class Field(NamedTuple):
    annotation: Any
    required: bool


def name_of(annotation: Any) -> str:
    if isinstance(annotation, type):
        return annotation.__name__
    return f"{annotation!r:.200}".replace("typing.", "").replace("bide.messages.", "")


def choices(annotation: Any) -> Iterator[Any]:
    """The members of a union, without aliases and metadata."""
    origin = get_origin(annotation)
    if origin in (Union, UnionType):
        for member in get_args(annotation):
            yield from choices(member)
    elif origin is Annotated:
        yield from choices(get_args(annotation)[0])
    elif inner := getattr(annotation, "__supertype__", None) or getattr(annotation, "__value__", None):
        yield from choices(inner)
    else:
        yield NoneType if annotation is None else annotation


def class_of(choice: Any) -> type | None:
    """None if it could be anything."""
    kind = get_origin(choice) or choice
    if kind is Literal:
        kinds = {type(value) for value in get_args(choice)}
        return kinds.pop() if len(kinds) == 1 else None
    return kind if isinstance(kind, type) and kind not in (Any, object) else None


def is_model(kind: type) -> bool:
    pydantic = sys.modules.get("pydantic.main")
    return pydantic is not None and issubclass(kind, pydantic.BaseModel)


def fields_of(kind: type) -> dict[str, Field] | None:
    """Those of a pydantic model, dataclass or TypedDict."""
    record: Any = kind
    if is_model(kind):
        return {name: Field(field.annotation, field.is_required()) for name, field in record.model_fields.items()}
    if is_typeddict(kind):
        required = {name: name in record.__required_keys__ for name in kind.__annotations__}
    elif dataclasses.is_dataclass(kind):
        required = {f.name: f.default is f.default_factory is dataclasses.MISSING for f in dataclasses.fields(kind)}
    else:
        return None
    hints = {}
    with suppress(NameError):
        hints = typing.get_type_hints(kind)
    return {name: Field(hints.get(name, Any), needed) for name, needed in required.items()}


def classes_in(annotations: Iterable[Any]) -> dict[type, Any]:
    """Each class that the annotations mention, in fields too, with the fullest annotation of it."""
    found: dict[type, Any] = {}
    waiting = list({id(each): each for each in annotations}.values())
    seen = set(map(id, waiting))
    for annotation in waiting:
        for choice in choices(annotation):
            inner = list(get_args(choice))
            if get_origin(choice) is Literal:
                inner = list(map(type, inner))
            elif (kind := class_of(choice)) and found.get(kind, kind) is kind:
                if kind not in found:
                    inner += [field.annotation for field in (fields_of(kind) or {}).values()]
                found[kind] = choice
            waiting += [each for each in inner if id(each) not in seen]
            seen.update(map(id, inner))
    return found


def field_type(annotation: Any, path: Path, *, reading: bool) -> Any:
    """The type at a path. Raises `LookupError` if the declared type can't have it."""
    for key in path:
        found = [each for choice in choices(annotation) for each in _member(choice, key, reading)]
        if not found:
            raise LookupError(f"{name_of(annotation)} has no field {key!r}")
        annotation = found[0] if len(found) == 1 else Any
    return annotation


def _member(choice: Any, key: str | int, reading: bool) -> list[Any]:
    kind, arguments = class_of(choice), get_args(choice)
    if kind is None:
        return [Any]
    if (fields := fields_of(kind)) is not None:
        if key in fields:
            return [fields[str(key)].annotation]
        if is_typeddict(kind):
            return []
        if getattr(kind, "model_config", {}).get("extra") == "allow":
            return [Any]
    if issubclass(kind, Mapping):
        return [arguments[-1] if arguments else Any]
    if reading and isinstance(key, int):
        return [arguments[0] if kind is list and arguments else Any] if issubclass(kind, list | tuple) else []
    return [Any] if reading and isinstance(key, str) and hasattr(kind, key) else []


def can_be_dict(annotation: Any) -> bool:
    return any((kind := class_of(choice)) is None or issubclass(kind, Mapping) for choice in choices(annotation))


def can_fit(given: Any, wanted: Any, *, alone: bool = False) -> bool:
    """False only if no value of the one type makes a value of the other. `alone` means that nothing is merged in."""
    return given is wanted or any(_fits(one, other, alone) for one in choices(given) for other in choices(wanted))


def _fits(given: Any, wanted: Any, alone: bool) -> bool:
    have, want = class_of(given), class_of(wanted)
    if have is None or want is None or given == wanted:
        return True
    if get_origin(given) is get_origin(wanted) is Literal:
        return not set(get_args(given)).isdisjoint(get_args(wanted))
    have_fields, want_fields = fields_of(have), fields_of(want)
    if (have_fields is not None and issubclass(want, Mapping)) or (
        want_fields is not None and issubclass(have, Mapping)
    ):
        if not alone or have_fields is None or want_fields is None:
            return True
        return all(
            can_fit(have_fields[name].annotation, field.annotation) if name in have_fields else not field.required
            for name, field in want_fields.items()
        )
    if have is Message and want is not Message:
        return want is str or _fits(list[Message], wanted, alone) or _related(have, want)
    if not _related(have, want):
        return (have, want) == (int, float) or (issubclass(want, enum.Enum) and have in (str, int))
    parts, wanted_parts = (() if get_origin(each) is Literal else get_args(each) for each in (given, wanted))
    return len(parts) != len(wanted_parts) or all(map(can_fit, parts, wanted_parts))


def _related(one: type, other: type) -> bool:
    try:
        return issubclass(one, other) or issubclass(other, one)
    except TypeError:  # A protocol or a TypedDict, which only a value can be checked against.
        return not (is_typeddict(one) or is_typeddict(other))
