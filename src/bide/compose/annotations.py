"""What declared types say: their names, their fields and the classes in them."""

import dataclasses
import sys
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, Required, TypeVar, Union, get_args, get_origin

from typing_extensions import get_type_hints, is_protocol, is_typeddict

Path = tuple[str | int, ...]


class Field(NamedTuple):
    annotation: Any
    required: bool
    aliases: tuple[str, ...] = ()


def name_of(annotation: Any) -> str:
    """As it was probably written."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return name_of(arguments[0])
    if origin in (Union, UnionType):
        return " | ".join(map(name_of, arguments))
    if origin and arguments:
        return f"{name_of(origin)}[{', '.join(map(name_of, arguments)):.200}]"
    if annotation is NoneType or annotation is ...:
        return "..." if annotation is ... else "None"
    return getattr(annotation, "__name__", None) or repr(annotation)


def choices(annotation: Any) -> Iterator[Any]:
    """The members of a union, without aliases and metadata. A type variable stands for its bound."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        members = arguments
    elif origin is Annotated:
        members = arguments[:1]
    elif isinstance(annotation, TypeVar):
        members = annotation.__constraints__ or (annotation.__bound__ or Any,)
    elif isinstance(annotation, typing.NewType):
        members = (annotation.__supertype__,)
    elif type(origin or annotation).__name__ == "TypeAliasType":
        members = (_filled(annotation.__value__, annotation.__type_params__, arguments),)
    else:
        yield NoneType if annotation is None else annotation
        return
    for member in members:
        yield from choices(member)


def _filled(annotation: Any, variables: Sequence[Any], arguments: Sequence[Any]) -> Any:
    """With these arguments in place of these type variables."""
    given = dict(zip(variables, arguments, strict=False))
    if isinstance(annotation, TypeVar):
        return given.get(annotation, annotation)
    if given and get_origin(annotation) and (own := getattr(annotation, "__parameters__", ())):
        return annotation[tuple(given.get(variable, variable) for variable in own)]
    return annotation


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


def fields_of(choice: Any) -> dict[str, Field] | None:
    """Those of a pydantic model, dataclass, TypedDict or NamedTuple."""
    record: Any = class_of(choice)
    if record is None:
        return None
    if is_model(record):
        return {
            name: Field(info.annotation, info.is_required(), _aliases(info.validation_alias))
            for name, info in record.model_fields.items()
        }
    if is_typeddict(record):
        # With postponed annotations, the class itself doesn't see Required and NotRequired.
        marks = {name: get_origin(hint) for name, hint in _hints(record, include_extras=True).items()}
        required = {
            name: marks.get(name) is Required
            or (marks.get(name) is not NotRequired and name in record.__required_keys__)
            for name in record.__annotations__
        }
    elif dataclasses.is_dataclass(record):
        required = {
            field.name: field.init and field.default is field.default_factory is dataclasses.MISSING
            for field in dataclasses.fields(record)
        }
    elif issubclass(record, tuple) and hasattr(record, "_fields"):
        required = {name: name not in record._field_defaults for name in record._fields}
    else:
        return None
    hints, variables = _hints(record), getattr(record, "__parameters__", ())
    return {
        name: Field(_filled(hints.get(name, Any), variables, get_args(choice)), needed)
        for name, needed in required.items()
    }


def _hints(kind: Any, include_extras: bool = False) -> dict[str, Any]:
    with suppress(NameError):
        return get_type_hints(kind, localns={kind.__name__: kind}, include_extras=include_extras)
    return {}


def _aliases(alias: Any) -> tuple[str, ...]:
    """The keys that pydantic reads a field from: one, a choice of them, or the start of a path."""
    if hasattr(alias, "choices"):
        return tuple(key for choice in alias.choices for key in _aliases(choice))
    return () if alias is None else (alias if isinstance(alias, str) else alias.path[0],)


def classes_in(annotations: Iterable[Any], *, in_objects: bool = True) -> dict[type, list[Any]]:
    """Each class that the annotations mention, in fields too, with each way in which it is written."""
    found: dict[type, dict[str, Any]] = {}
    waiting = list({id(each): each for each in annotations}.values())
    seen = set(map(id, waiting))
    for annotation in waiting:
        for choice in choices(annotation):
            inner = list(get_args(choice))
            if get_origin(choice) is Literal:
                inner = list(map(type, inner))
            elif kind := class_of(choice):
                if kind not in found and (in_objects or is_typeddict(kind)):
                    inner += [field.annotation for field in (fields_of(kind) or {}).values()]
                found.setdefault(kind, {})[repr(choice)] = choice
            for each in inner:
                if id(each) not in seen:
                    seen.add(id(each))
                    waiting.append(each)
    return {kind: list(written.values()) for kind, written in found.items()}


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
    if (fields := fields_of(choice)) is not None:
        for name, field in fields.items():
            if key == name or (not reading and key in field.aliases):
                return [field.annotation if key == name else Any]
        if is_typeddict(kind):
            return []
        if getattr(kind, "model_config", {}).get("extra") == "allow":
            return [Any]
    if issubclass(kind, Mapping):
        return [arguments[1] if len(arguments) == 2 else Any]
    if not reading:
        return []
    if isinstance(key, int):
        return [arguments[0] if kind in (list, Sequence) and arguments else Any] if hasattr(kind, "__getitem__") else []
    return [Any] if hasattr(kind, key) or is_protocol(kind) else []
