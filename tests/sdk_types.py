"""Checks a request body against the types in a vendor's SDK.

pydantic alone would pass too much: it ignores unknown keys, converts values, and never looks into an `Iterable`.
"""

import base64
import collections.abc
import enum
import json
import sys
from datetime import datetime
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, Union, get_args, get_origin

from pydantic import BaseModel
from typing_extensions import get_type_hints, is_typeddict

_LISTS = (list, collections.abc.Iterable, collections.abc.Sequence)


def assert_fits(body: Any, sdk_type: Any) -> None:
    """`sdk_type` is a TypedDict, a pydantic model (whose fields go by their aliases), or a list or union of those."""
    if misfit := _misfit(body, sdk_type, ("body",)):
        raise AssertionError(f"{'.'.join(misfit[0])} {misfit[1]}")


Misfit = tuple[tuple[str, ...], str] | None


def _misfit(value: Any, kind: Any, path: tuple[str, ...]) -> Misfit:
    kind = getattr(kind, "__value__", kind)
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (Annotated, Required, NotRequired):
        return _misfit(value, arguments[0], path)
    if origin in (Union, UnionType):
        misfits = [_misfit(value, option, path) for option in arguments]
        # The option whose tag matches, and that got furthest, is the one that was meant.
        return max(misfits, key=lambda m: len(m[0]) - 2 * (m[0][-1] in ("type", "role"))) if all(misfits) else None
    if isinstance(value, list) and (origin in _LISTS or getattr(origin, "__name__", "") == "SequenceNotStr"):
        return _first(_misfit(item, arguments[0], (*path, str(i))) for i, item in enumerate(value))
    if isinstance(value, dict) and origin in (dict, collections.abc.Mapping):
        return _first(_misfit(item, arguments[1], (*path, key)) for key, item in value.items())
    if isinstance(value, dict) and (is_typeddict(kind) or (isinstance(kind, type) and issubclass(kind, BaseModel))):
        return _object_misfit(value, kind, path)
    return None if _is_a(value, kind) else (path, f"is {json.dumps(value)[:200]}, not {str(kind)[:300]}")


def _object_misfit(value: dict[str, Any], kind: Any, path: tuple[str, ...]) -> Misfit:
    fields, required, others = _fields(kind)
    for key in sorted(value, key=lambda key: key not in ("type", "role")):
        if key not in fields and others is None:
            return (*path, key), f"is no key of {kind.__name__}"
        if misfit := _misfit(value[key], fields.get(key, others), (*path, key)):
            return misfit
    return _first(((*path, key), f"is required by {kind.__name__}") for key in sorted(required - value.keys()))


@cache
def _fields(kind: Any) -> tuple[dict[str, Any], set[str], Any]:
    """The type of each key, the required keys, and the type of any other key if there may be one."""
    if not is_typeddict(kind):
        kind.model_rebuild()
        named = {field.alias or name: field for name, field in kind.model_fields.items()}
        return {k: f.annotation for k, f in named.items()}, {k for k, f in named.items() if f.is_required()}, None
    hints = get_type_hints(kind, vars(sys.modules[kind.__module__]), include_extras=True)
    required = {key for key, hint in hints.items() if get_origin(hint) is Required}
    others = getattr(kind, "__extra_items__", None)
    return hints, required, others if isinstance(others, type) or get_origin(others) else None


def _is_a(value: Any, kind: Any) -> bool:
    if kind in (Any, object):
        return True
    if get_origin(kind) is Literal:
        return any(type(value) is type(option) and value == option for option in get_args(kind))
    if isinstance(kind, enum.EnumType):
        return isinstance(value, str) and value.upper() in [member.value.upper() for member in kind]
    if kind is bytes:
        return isinstance(value, str) and _is_base64(value)
    return type(value) in {float: (int, float), datetime: (str,), None: (NoneType,)}.get(kind, (kind,))


def _is_base64(text: str) -> bool:
    try:
        base64.b64decode(text.replace("-", "+").replace("_", "/") + "=" * (-len(text) % 4), validate=True)
    except ValueError:
        return False
    return True


def _first(misfits: collections.abc.Iterable[Misfit]) -> Misfit:
    return next(filter(None, misfits), None)
