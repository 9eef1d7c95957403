"""Checking a value against the type that a node declares, while the graph runs."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NotRequired

from typing_extensions import TypedDict

from bide.compose.annotations import class_of, is_model, name_of
from bide.errors import UsageError
from bide.messages import Message, as_texts
from bide.typed_dicts import for_pydantic
from bide.values import PLAIN, codec_for, describe, first_sentence


class Expected:
    """Get one from `expected`, since they are costly to make."""

    def __init__(self, annotation: Any) -> None:
        self.annotation, self.name = annotation, name_of(annotation)
        self._validate: Any = None
        self.codec = PLAIN
        """For an answer that a person gives in a value's place."""
        if annotation in (Any, object):
            return
        from pydantic import ConfigDict, TypeAdapter

        try:
            # The tuple lets this configuration reach a dataclass or TypedDict.
            config = ConfigDict(arbitrary_types_allowed=True)
            adapter = TypeAdapter[Any](tuple[for_pydantic(annotation)], config=config)  # type: ignore[misc, arg-type]
            self._validate = adapter.validator.validate_python
        except Exception as error:
            raise UsageError(f"Values of type {self.name} can't be checked: {first_sentence(error)}.") from error
        with suppress(UsageError):
            self.codec = codec_for(annotation)

    def check(self, value: Any) -> Any:
        """The value as this type, or `ValueError`. A message counts as its text, and a record as its fields."""
        if self._validate is None:
            return value
        try:
            return self._validate((value,), by_name=True)[0]
        except ValueError as error:
            problem = describe(error).replace("0: ", "", 1).replace("; 0.", "; ").removeprefix("0.")
        for other in _other_forms(value, self.annotation):
            with suppress(ValueError):
                return self._validate((other,), by_name=True)[0]
        raise ValueError(f"it is of type {type(value).__name__}, and doesn't fit {self.name}: {problem}")


def _other_forms(value: Any, annotation: Any) -> Iterator[Any]:
    if isinstance(value, Message):
        yield [value]
    if (fields := as_fields(value)) is not value and issubclass(class_of(annotation) or dict, dict):
        yield (value := fields)
    yield as_texts(value)


def as_fields(value: Any) -> Any:
    """A pydantic model or dataclass as a dict. Anything else stays as it is."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(value) if is_model(type(value)) else value


def expected(annotation: Any) -> Expected:
    try:
        return _cached(annotation)
    except TypeError:  # An annotation with unhashable metadata.
        return Expected(annotation)


_cached = functools.lru_cache(maxsize=512)(Expected)


def named_values(required: Iterable[str], optional: Iterable[str]) -> Any:
    """The type of a dict that has these keys, and perhaps more."""
    fields = dict.fromkeys(sorted(required), Any) | dict.fromkeys(sorted(optional), NotRequired[Any])
    kind = TypedDict("Values", fields)  # type: ignore[misc]
    kind.__pydantic_config__ = {"extra": "allow"}  # type: ignore[attr-defined]
    kind.__name__ = "{" + ", ".join(fields) + "}"
    return kind
