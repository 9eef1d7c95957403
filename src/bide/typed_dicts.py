"""On Python 3.11 pydantic refuses `typing.TypedDict`, which is the one that people import."""

import sys
import typing
from collections.abc import Callable
from functools import reduce
from operator import or_
from types import GenericAlias, UnionType
from typing import Any


def for_pydantic(annotation: Any) -> Any:
    """The annotation, with each such class replaced by an equal one from `typing_extensions`."""
    return _converted(annotation, {}) if sys.version_info < (3, 12) else annotation


def map_arguments(annotation: Any, change: Callable[[Any], Any]) -> Any:
    """A generic type or a union, with each of its arguments changed."""
    given = getattr(annotation, "__args__", ()) if typing.get_origin(annotation) else ()
    arguments = tuple(map(change, given))
    if all(new is old for new, old in zip(arguments, given, strict=True)):
        return annotation
    if isinstance(annotation, UnionType):
        return reduce(or_, arguments)
    if isinstance(annotation, GenericAlias):
        return GenericAlias(typing.cast(type, annotation.__origin__), arguments)
    return annotation.copy_with(arguments)


def _converted(annotation: Any, copies: dict[type, Any]) -> Any:
    if typing.is_typeddict(annotation):
        return copies.get(annotation) or _copy(annotation, copies)
    annotation = map_arguments(annotation, lambda argument: _converted(argument, copies))
    if typing.is_typeddict(origin := typing.get_origin(annotation)):
        return GenericAlias(_converted(origin, copies), typing.get_args(annotation))
    return annotation


def _copy(original: Any, copies: dict[type, Any]) -> Any:
    from typing_extensions import TypedDict

    try:
        fields = typing.get_type_hints(original, localns={original.__name__: original}, include_extras=True)
    except NameError:
        return original  # pydantic says what to do.
    # Made before its fields are converted, since they may refer to it.
    copy = copies[original] = TypedDict(original.__name__, fields)  # type: ignore[operator]
    copy.__annotations__ = {name: _converted(field, copies) for name, field in fields.items()}
    copy.__required_keys__, copy.__optional_keys__ = original.__required_keys__, original.__optional_keys__
    copy.__doc__, copy.__parameters__ = original.__doc__, getattr(original, "__parameters__", ())
    if config := getattr(original, "__pydantic_config__", None):
        copy.__pydantic_config__ = config
    return copy
