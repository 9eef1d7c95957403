"""Whether a value of one declared type can make a value of another. What only might is checked as the graph runs."""

import enum
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from typing_extensions import is_protocol, is_typeddict

from bide.compose.annotations import Field, choices, class_of, fields_of
from bide.messages import Message

_DEEPEST = 6  # A recursive alias has no bottom.


def can_be_dict(annotation: Any) -> bool:
    return any((kind := class_of(choice)) is None or _related(kind, dict) for choice in choices(annotation))


def can_fit(given: Any, wanted: Any, *, alone: bool = False, depth: int = 0) -> bool:
    """`alone` means that nothing is merged in."""
    if given is wanted or depth == _DEEPEST:
        return True
    return any(_fits(one, other, alone, depth + 1) for one in choices(given) for other in choices(wanted))


def _fits(given: Any, wanted: Any, alone: bool, depth: int) -> bool:
    if get_origin(given) is get_origin(wanted) is Literal:
        return not set(get_args(given)).isdisjoint(get_args(wanted))
    have, want = class_of(given), class_of(wanted)
    if have is None or want is None or given == wanted:
        return True
    have_fields, want_fields = fields_of(given), fields_of(wanted)
    if (have_fields is not None and issubclass(want, Mapping)) or (
        want_fields is not None and issubclass(have, Mapping)
    ):
        return not alone or have_fields is None or want_fields is None or _fields_fit(have_fields, want_fields, depth)
    if have is Message and any(_fits(form, wanted, alone, depth) for form in (str, list[Message])):
        return True
    if not _related(have, want):
        is_wider = want in (float, complex) and issubclass(have, int | float)
        return is_wider or (issubclass(want, enum.Enum) and have in (str, int))
    parts, wanted_parts = (() if get_origin(each) is Literal else get_args(each) for each in (given, wanted))
    return len(parts) != len(wanted_parts) or all(
        can_fit(one, other, depth=depth) for one, other in zip(parts, wanted_parts, strict=True)
    )


def _fields_fit(have: dict[str, Field], want: dict[str, Field], depth: int) -> bool:
    return all(
        can_fit(have[name].annotation, field.annotation, depth=depth)
        if name in have
        else not field.required or any(alias in have for alias in field.aliases)
        for name, field in want.items()
    )


def _related(one: type, other: type) -> bool:
    one, other = (dict if is_typeddict(kind) else kind for kind in (one, other))
    if is_protocol(one):
        return True
    try:
        return issubclass(one, other) or issubclass(other, one)
    except TypeError:  # A protocol that classes can't be checked against.
        return True
