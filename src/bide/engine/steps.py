"""The steps that users' code asks for: a function call, a map over items, an atomic update, a question."""

import asyncio
import random
import weakref
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from msgspec import Raw

from bide.engine import failures, questions
from bide.engine.execution import Pause
from bide.engine.journal import Step
from bide.engine.records import Ended, now
from bide.engine.scope import Scope
from bide.engine.state import check_key
from bide.engine.tasks import in_task
from bide.engine.versions import is_shared
from bide.errors import LimitReached, OutcomeUnknown, UnstorableValue, UsageError
from bide.functions import annotation_of, in_thread, is_async, resolved
from bide.values import PLAIN, Codec, check_name, codec_for, decode, digest

T = TypeVar("T")
_update_locks = weakref.WeakValueDictionary[tuple[object, ...], asyncio.Lock]()


def own_line(scope: Scope, awaited: bool) -> Scope:
    """Refuse a call from a task other than the scope's own, where the order of calls would be a race."""
    try:
        task = asyncio.current_task()
    except RuntimeError:  # This is a sync function's thread.
        if awaited:
            raise UsageError(
                "ctx.step, ctx.run, ctx.map, ctx.update and ctx.artifacts must be awaited. Make this function async."
            ) from None
        return scope
    if task is not scope.task and not scope.closed:
        raise UsageError(
            "ctx.step, ctx.run and ctx.interrupt can't be called from another task, because a resumed run could "
            "take them in another order. Use ctx.map, or call them here and gather what they return."
        )
    return scope


async def stored(scope: Scope, run: Callable[[], Awaitable[T]]) -> T:
    """Run a step for users' code, which sees its result or its error only once that is stored."""
    try:
        result = await run()
    except Exception:
        await scope.execution.commit()
        raise
    await scope.execution.commit()
    if scope.execution.cancelled:
        raise asyncio.CancelledError
    return result


async def committed(scope: Scope, run: Callable[[], Awaitable[T]]) -> T:
    """`stored`, for a step that a replay must also see cancelled, if the code cancelled it and went on."""
    try:
        return await stored(scope, run)
    except asyncio.CancelledError as cancellation:
        if scope.parent and not scope.execution.cancelled:
            scope.parent.drop(scope.step, cancellation)
        raise


def call(parent: Scope, name: str, fn: Callable[..., Any], args: Sequence[Any], idempotent: bool) -> Awaitable[Any]:
    check_name(name, "A step's name")
    if not callable(fn):
        raise UsageError(f"ctx.step takes a function and then its arguments, not a {type(fn).__name__}.")
    codec = codec_for(annotation_of(fn, "return"))
    # Dependencies are never stored, and may differ on resume.
    storable = [None if arg is parent.execution.environment.deps else arg for arg in args]

    async def effect() -> Any:
        bound = partial(fn, *args)
        value = await resolved(bound() if is_async(fn) else await in_thread(bound, scope.hold_cancellation))
        try:
            scope.save_callers_state()
            return _as_replayed(value, codec, f"step {name!r}")
        except UnstorableValue as error:
            raise OutcomeUnknown(f"{error} The step did run: answer with its Outcome.") from error

    async def body(scope: Scope) -> Any:
        if outcome := questions.known_outcome(scope, codec, idempotent):
            return _as_replayed(outcome.value, codec, f"step {name!r}")
        return await questions.attempt(scope, effect, codec)

    parent.safe_point()
    scope = parent.child("step", name, digest=digest(storable), ordered=True)
    return committed(scope, lambda: scope.run(body, codec))


def _as_replayed(value: Any, codec: Codec, name: str) -> Any:
    """The first execution gets just what a replay will."""
    return codec.load(codec.dump(value, f"The result of {name}"))


def interrupt(scope: Scope, info: Any, answer: Any) -> Any:
    codec = codec_for(answer)
    scope.before_mark()
    scope.pass_mark(key := scope.next_key("?input"), ordered=True)
    return questions.ask(scope, key, "input", info, codec.schema, codec.load, digest([info]))


class _ItemResults:
    """A map stores no output of its own: its items have theirs."""

    def __init__(self, step: Step, item_codec: Codec) -> None:
        self._step, self._item_codec = step, item_codec

    def dump(self, value: Any, name: str) -> bytes:
        return b"null"

    def load(self, raw: bytes | Raw) -> list[Any]:
        items = self._step.children.values()
        return [failures.rebuild(s.failed.failure) if s.failed else s.result(self._item_codec) for s in items]

    def schema(self) -> dict[str, Any]:
        return {}


def map_items(
    parent: Scope,
    fn: Callable[[Scope, Any], Awaitable[Any]],
    codec: Codec,
    items: list[Any],
    concurrency: int,
    collect: bool,
) -> Awaitable[list[Any]]:
    async def apply(index: int, scope: Scope) -> Any:
        value = await scope.settle(fn(scope, items[index]))
        scope.check_nothing_skipped()
        if index == 0:  # Looking after every item would take quadratic time.
            _refuse_changes_by_items(parent)
        return _as_replayed(value, codec, f"item {index}")

    async def body(scope: Scope) -> list[Any]:
        scopes = [scope.child("item", "item") for _ in items]

        def run(index: int) -> Awaitable[Any]:
            return committed(scopes[index], partial(scopes[index].run, partial(apply, index), codec))

        try:
            return await for_each(scope, run, len(items), concurrency, collect)
        finally:
            _refuse_changes_by_items(parent)

    scope = parent.child("map", "map", digest=digest(items), ordered=True)
    return committed(scope, lambda: scope.run(body, _ItemResults(scope.step, codec)))


async def for_each(
    scope: Scope, run: Callable[[int], Awaitable[Any]], count: int, concurrency: int, collect: bool
) -> list[Any]:
    """The results of `run(0)`, `run(1)` and so on, which begin in that order. With `collect`, errors are results."""
    results: list[Any] = [None] * count
    waiting = iter(range(count))

    async def work() -> None:
        for index in waiting:
            scope.safe_point()
            try:
                results[index] = await run(index)
            except Pause:
                await scope.execution.commit()  # It has paused the map too, but the other items go on.
            except Exception as error:
                if not collect or isinstance(error, LimitReached):
                    raise
                scope.accept(error)
                results[index] = error

    await scope.join([work] * min(concurrency, count))
    return results


def check_map(concurrency: int, on_error: str) -> None:
    if concurrency < 1 or on_error not in ("raise", "collect"):
        raise UsageError("A map needs a concurrency of 1 or more, and an on_error of 'raise' or 'collect'.")


def _refuse_changes_by_items(caller: Scope) -> None:
    if keys := caller.state.changed_in_place():
        raise caller.execution.abort(
            UsageError(
                f"state[{keys[0]!r}] was changed in place by an item of ctx.map, which a resume would lose. "
                "Use the item's own ctx.state, or return the value."
            )
        )


def update(parent: Scope, key: str, fn: Callable[[Any], Any], default: Any) -> Awaitable[Any]:
    execution = parent.execution
    check_key(key, execution.info.user_id)

    async def in_run(scope: Scope) -> Any:
        with execution.journal.state.lock:
            scope.state[key] = value = fn(scope.state.get(key, default))
        return value

    async def in_store(scope: Scope) -> Any:
        initial, backoff = PLAIN.dump(default, "The default"), 0.002
        while True:
            old = (await execution.store.shared_state(execution.info.user_id)).get(key)
            new = PLAIN.dump(fn(decode(old or initial)), f"state[{key!r}]")
            if await in_task(execution.commit_swap(key, old, Ended(scope.step.id, now(), Raw(new))), forward=False):
                return decode(new)
            await asyncio.sleep(random.uniform(0, backoff := min(backoff * 2, 0.5)))

    async def in_turn(scope: Scope) -> Any:
        """Runs of one process that all raced for a key would take quadratic time."""
        await execution.commit()
        owner = execution.info.user_id if key.startswith("user:") else None
        async with _update_locks.setdefault((execution.loop, execution.info.tenant, owner, key), asyncio.Lock()):
            return await in_store(scope)

    shared = is_shared(key)
    scope = parent.child("swap" if shared else "update", key, ordered=True)
    return committed(scope, lambda: scope.run(in_turn if shared else in_run, PLAIN))
