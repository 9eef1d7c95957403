"""Storing an exception, and raising it again on replay as a type that the same `except` catches."""

import contextlib
import functools
from typing import Any

from msgspec import Raw

from bide.engine.records import Failure
from bide.errors import UnstorableValue
from bide.values import PLAIN, decode, encode, text_of


def store(error: BaseException) -> Failure:
    types = [(kind.__module__, kind.__qualname__) for kind in type(error).__mro__ if issubclass(kind, Exception)]
    message = text_of(error)
    attributes = {name: raw for name, value in vars(error).items() if (raw := _plain(value)) and name != "__notes__"}
    members = [store(member) for member in error.exceptions] if isinstance(error, ExceptionGroup) else []
    return Failure(types, message, _plain(list(error.args)) or Raw(encode([message])), attributes, members)


def _plain(value: object) -> Raw | None:
    with contextlib.suppress(UnstorableValue):
        return Raw(PLAIN.dump(value, ""))
    return None


def rebuild(failure: Failure) -> Exception:
    """Only classes that this process has already loaded are used: a journal never causes an import."""
    loaded: list[type[Exception]] = [Exception]
    for kind in loaded:
        loaded += kind.__subclasses__()
    for module, name in failure.types:
        # The newest class of that name, even from another module: a script is `__main__` in only some processes.
        named = [kind for kind in loaded if kind.__qualname__ == name and "_replayed" not in vars(kind)]
        for kind in reversed([kind for kind in named if kind.__module__ == module] or named):
            with contextlib.suppress(Exception):
                return _instantiate(kind, failure)
    return Exception(failure.message)


def _instantiate(kind: Any, failure: Failure) -> Exception:
    error: Exception
    if failure.members:
        error = kind(failure.message.rpartition(" (")[0], [rebuild(member) for member in failure.members])
    elif hasattr(kind, "from_exception_data"):  # pydantic's ValidationError has no other constructor.
        error = kind.from_exception_data(failure.message, [])
    else:
        error = _without_init(kind, failure)
        with contextlib.suppress(Exception):
            if str(error) == failure.message:
                return error
        # Its text came from something that could not be stored.
        error = _without_init(_with_fixed_text(kind), failure)
        vars(error)["_text"] = failure.message
    return error


@functools.lru_cache(maxsize=256)
def _with_fixed_text(kind: type) -> type:
    members = {"__str__": lambda error: error._text, "__module__": kind.__module__, "_replayed": True}
    return type(kind.__name__, (kind,), members)


def _without_init(kind: Any, failure: Failure) -> Exception:
    args = decode(failure.args)
    error: Exception = kind.__new__(kind, *args)
    error.args = tuple(args)
    vars(error).update({name: decode(raw) for name, raw in failure.attributes.items()})
    return error
