"""Checking a value against the type that a node declares, while the graph runs."""

import dataclasses
import functools
import typing
from collections import abc, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Annotated, Any, NotRequired, get_args, get_origin

from typing_extensions import TypedDict, is_protocol, is_typeddict

from bide.compose.annotations import class_of, classes_in, is_model, name_of
from bide.errors import UsageError
from bide.messages import Message
from bide.typed_dicts import for_pydantic, map_arguments
from bide.values import PLAIN, codec_for, describe, first_sentence

_UNCHECKED = object()
_COLLECTIONS = (abc.Iterable, abc.Collection, abc.Container, abc.Reversible)


class Expected:
    """Get one from `expected`, since they are costly to make."""

    def __init__(self, annotation: Any) -> None:
        self.annotation, self.name = annotation, name_of(annotation)
        self._validate: Any = None
        self.codec = PLAIN
        """For an answer that a person gives in a value's place."""
        if (checkable := _checkable(annotation)) in (Any, object):
            return
        from pydantic import ConfigDict, TypeAdapter

        try:
            # The tuple lets this configuration reach a dataclass or TypedDict.
            config = ConfigDict(arbitrary_types_allowed=True)
            adapter = TypeAdapter[Any](tuple[for_pydantic(checkable)], config=config)  # type: ignore[misc, arg-type]
            self._validate = adapter.validator.validate_python
        except Exception as error:
            why = first_sentence(error).rstrip(".")
            if any("<locals>" in kind.__qualname__ for kind in classes_in([annotation])):
                why += ". If a local class names another in a postponed annotation, move both to module level"
            raise UsageError(f"Values of type {self.name} can't be checked: {why}.") from error
        self._drops_keys = any(map(is_typeddict, classes_in([checkable], in_objects=False)))
        with suppress(Exception):
            self.codec = codec_for(annotation)

    def check(self, value: Any) -> Any:
        """The value as this type, or `ValueError`. A message counts as its text, and a record as its fields."""
        if self._validate is None:
            return value
        try:
            return self._validated(value)
        except ValueError as error:
            first = error
        for may_wrap in True, False:
            other, problem = value, first
            while faults := _convertible(problem):
                before, other, may_wrap = other, _converted(other, faults, may_wrap), False
                try:
                    return self._validated(other)
                except ValueError as error:
                    problem = error
                if other is before:
                    break
        found = describe(first).replace("0: ", "", 1).replace("; 0.", "; ").removeprefix("0.")
        raise ValueError(f"it is of type {type(value).__name__}, and doesn't fit {self.name}: {found}")

    def _validated(self, value: Any) -> Any:
        checked = self._validate((value,), by_name=True)[0]
        return _with_all_keys(value, checked) if self._drops_keys else checked


def _checkable(annotation: Any) -> Any:
    """Without what pydantic would refuse, or would turn into an iterator that can be read only once."""
    kind, arguments = class_of(annotation), get_args(annotation)
    if get_origin(annotation) is Annotated and any(each is _UNCHECKED for each in arguments):
        return Any
    if annotation in (typing.Never, typing.NoReturn, typing.Self) or (kind and is_protocol(kind)):
        return Any
    if annotation is typing.LiteralString:
        return str
    if kind in _COLLECTIONS:
        item: Any = _checkable(arguments[0]) if arguments else Any
        usual = list[item] | tuple[item, ...] | set[item] | frozenset[item] | dict[item, Any]
        return usual | str if item in (str, Any) else usual
    return map_arguments(annotation, _checkable)


def _convertible(error: Any) -> dict[int, set[str]]:
    """The messages and records that pydantic has refused, by their ids, with its words for why."""
    faults = defaultdict(set)
    for each in error.errors(include_url=False):
        if isinstance(each["input"], Message) or each["type"] == "dict_type":
            faults[id(each["input"])].add(each["type"])
    return faults


def _converted(value: Any, faults: dict[int, set[str]], may_wrap: bool) -> Any:
    """The same object if nothing in it can be converted."""
    if isinstance(value, Message) and id(value) in faults:
        return [value] if may_wrap and faults[id(value)] & {"list_type", "is_instance_of"} else value.text
    if type(value) not in (dict, list, tuple):
        return as_fields(value) if id(value) in faults else value
    old = list(value.values() if type(value) is dict else value)
    new = [_converted(item, faults, may_wrap) for item in old]
    if all(one is other for one, other in zip(old, new, strict=True)):
        return value
    return dict(zip(value, new, strict=True)) if type(value) is dict else type(value)(new)


def _with_all_keys(value: Any, checked: Any) -> Any:
    """A TypedDict would silently lose the keys that it doesn't name."""
    if value is checked or type(value) is not type(checked):
        return checked
    if type(value) is dict and checked.keys() <= value.keys():
        return {key: _with_all_keys(item, checked.get(key, item)) for key, item in value.items()}
    if type(value) in (list, tuple) and len(value) == len(checked):
        return type(value)(map(_with_all_keys, value, checked))
    return checked


def as_fields(value: Any) -> Any:
    """A pydantic model, dataclass or NamedTuple as a dict. Anything else stays as it is."""
    if dataclasses.is_dataclass(type(value)):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return value._asdict()
    return dict(value) if is_model(type(value)) else value


def expected(annotation: Any) -> Expected:
    try:
        return _cached(annotation)
    except TypeError:  # An annotation with unhashable metadata.
        return Expected(annotation)


_cached = functools.lru_cache(maxsize=512)(Expected)


def list_of(item: Any) -> Any:
    """The type of a list whose items are checked elsewhere."""
    return list[Annotated[item, _UNCHECKED]]


def named_values(required: Iterable[str], optional: Iterable[str]) -> Any:
    """The type of a dict that has these keys, and perhaps more."""
    return _named_values(tuple(sorted(required)), tuple(sorted(optional)))


@functools.lru_cache(maxsize=512)
def _named_values(required: tuple[str, ...], optional: tuple[str, ...]) -> Any:
    fields = dict.fromkeys(required, Any) | dict.fromkeys(optional, NotRequired[Any])
    kind = TypedDict("Values", fields)  # type: ignore[misc]
    kind.__pydantic_config__ = {"extra": "allow"}  # type: ignore[attr-defined]
    kind.__name__ = "{" + ", ".join(fields) + "}"
    return kind
