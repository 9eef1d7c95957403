"""Reading and calling users' functions, sync or async."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import sys
import threading
import typing
from collections.abc import Callable
from types import FrameType, SimpleNamespace
from typing import Any

from bide.errors import UsageError


def layers(fn: Any) -> list[Any]:
    """`fn`, then what it wraps, through partials and decorators."""
    inner = fn.func if isinstance(fn, functools.partial) else getattr(fn, "__wrapped__", None)
    return [fn, *layers(inner)] if inner else [fn]


def underlying(fn: Callable[..., Any]) -> Any:
    """The function whose name, annotations and docstring describe `fn`."""
    innermost = layers(fn)[-1]
    if inspect.isroutine(innermost):
        return innermost
    return layers(getattr(innermost, "__init__" if inspect.isclass(innermost) else "__call__"))[-1]


def annotation_of(fn: Callable[..., Any], name: str) -> Any:
    """The resolved annotation of a parameter or of `"return"`, and `Any` if there is none."""
    source = underlying(fn)
    written = getattr(source, "__annotations__", {}).get(name, Any)
    if isinstance(written, type) or written is Any:
        return written
    holder = SimpleNamespace(__annotations__={name: written})
    try:
        names = _enclosing_names(source)
        for owner in reversed(type(fn.__self__).__mro__) if inspect.ismethod(fn) else ():
            names |= {key: value for key, value in vars(owner).items() if isinstance(value, type)}
        hints = typing.get_type_hints(holder, source.__globals__, names, include_extras=True)
    except NameError as error:
        raise UsageError(
            f"The annotation of {name!r} in {source.__qualname__} can't be resolved: {error}. "
            "Define or import that name at module level."
        ) from None
    return hints[name]


def _enclosing_names(fn: Any) -> dict[str, Any]:
    """Postponed annotations may name what is local to the functions around `fn`, which are often still running."""
    names: dict[str, Any] = {}
    if "<locals>" not in fn.__qualname__:
        return names
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # Not assigned yet.
            names[name] = cell.cell_contents
    frame: FrameType | None = sys._getframe()
    while frame:
        if fn.__qualname__.startswith(frame.f_code.co_qualname + ".<locals>"):
            names = dict(frame.f_locals) | names
        frame = frame.f_back
    return names


def is_async(fn: Callable[..., Any]) -> bool:
    """Whether calling `fn` only makes a coroutine or an async generator."""
    return any(inspect.iscoroutinefunction(f) or inspect.isasyncgenfunction(f) for f in (fn, type(fn).__call__))


async def in_thread(fn: Callable[[], Any], abandon: Callable[[threading.Thread], bool] | None = None) -> Any:
    """Run `fn` in a thread of its own, so that no pool's size makes calls wait for each other.

    A thread can't be stopped, so a cancellation waits for it and keeps its result, unless `abandon` takes it over.
    """
    loop, done = asyncio.get_running_loop(), asyncio.Event()
    context = contextvars.copy_context()
    results: list[Any] = []
    errors: list[BaseException] = []

    def work() -> None:
        try:
            results.append(context.run(fn))
        except BaseException as error:
            errors.append(error)
        with contextlib.suppress(RuntimeError):  # The loop closed after this thread was abandoned.
            loop.call_soon_threadsafe(done.set)

    thread = threading.Thread(target=work, name="bide-call", daemon=True)
    thread.start()
    while not done.is_set():
        try:
            await done.wait()
        except asyncio.CancelledError:
            if abandon and abandon(thread):
                raise
    thread.join()
    if errors:
        raise errors.pop()
    return results[0]


async def resolved(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
