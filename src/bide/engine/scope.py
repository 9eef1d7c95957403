"""The engine's one primitive: run this coroutine at this address, unless the journal has its result."""

import asyncio
import hashlib
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from contextvars import ContextVar
from enum import IntEnum
from typing import Any, TypeVar

from msgspec import Raw

from bide.engine import failures
from bide.engine.execution import Execution, Pause, SafePoint
from bide.engine.journal import Step
from bide.engine.records import NULL, Ended, Failed, Started, Suspended, now
from bide.engine.state import State
from bide.engine.tasks import in_task, wait_out
from bide.errors import ReplayMismatch, UsageError
from bide.values import Codec

T = TypeVar("T")
MAX_DEPTH = 400
_BIDES_OWN = ("model", "request", "tool", "call", "node", "branch", "gate")

# Weak, because pooled connections keep a copy of the context in which they were opened.
current: "ContextVar[weakref.ref[Scope]]" = ContextVar("bide_scope")


class Paused(IntEnum):
    NO = 0
    FOR_ANSWER = 1
    FOR_STOP = 2


class Scope:
    """A step as it executes: one line of execution, whose children get their addresses in the order called."""

    task: "asyncio.Task[Any] | None" = None
    position = 0  # How many steps and answers the code has asked for.
    _marks_passed = 0  # The same, without optional steps.
    paused = Paused.NO
    halting = False  # One child failed, so the others stop at their next safe point.
    forks = False  # Its children are separate lines of execution, so one that pauses holds up no other.
    retry_if: Callable[[Exception], bool] | None = None
    _held_cancellation = False  # It came while a thread ran, and is raised once that thread's result is recorded.
    attempting = False  # This execution has begun the step's effect.
    hooks_follow = False  # They may yet ask for the steps that the code inside them has not.
    closed = False
    args: dict[str, Any] | None = None  # Shown with its questions.
    subject: Any = None  # What it works on, for whoever observes it.
    reported: Exception | None = None  # The error that its result stands for, for whoever observes it.
    _state: State | None = None
    own_kinds: tuple[str, ...] = _BIDES_OWN  # The children that bide asks for here, and users' code doesn't.
    _dropped: tuple[Step, ...] = ()
    _cut: tuple[Step, ...] = ()
    _top: tuple[Mapping[str, int], int] = {}, 0
    _replays: "list[tuple[int, asyncio.Future[None]]] | None" = None

    def __init__(self, execution: Execution, step: Step, parent: "Scope | None" = None) -> None:
        self.execution, self.step, self.parent = execution, step, parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.observe: Callable[[Scope], AbstractContextManager[None]] | None = parent.observe if parent else None
        self._counts: dict[str, int] = {}
        self._unfinished: set[Scope] = set()
        self._raised: list[tuple[BaseException, Step]] = []

    @property
    def state(self) -> State:
        if self._state is None:
            self._state = State(self)
        return self._state

    @property
    def replaying(self) -> bool:
        """Whether the code has been past this point before."""
        return self._marks_passed < len(self.step.marks)

    @property
    def idempotency_key(self) -> str:
        name = f"{self.execution.journal.opened.nonce}/{self.step.address}"
        return hashlib.blake2b(name.encode(), digest_size=16).hexdigest()

    def child(self, kind: str, name: str, input: Raw = NULL, digest: str = "", *, ordered: bool = False) -> "Scope":
        """Take the next address under this name. Users' code is `ordered`: it must ask for what it asked before."""
        if self.execution.cancelled:
            raise asyncio.CancelledError
        if self.depth == MAX_DEPTH:
            raise UsageError(f"Agents and steps are nested over {MAX_DEPTH} deep at {name!r}. End the recursion.")
        self.before_mark()
        key = self.next_key(name)
        step = self.step.children.get(key)
        while step and step.optional and (step.kind, step.started.digest) != (kind, digest):
            step = self.step.children.get(key := self.next_key(name))
        self.pass_mark(None if step and step.optional else key, ordered)
        if step is None:
            journal, count = self.execution.journal, self._counts[name] - 1
            journal.add(Started(len(journal.steps), now(), self.step.id, kind, name, count, input, digest))
            step = journal.steps[-1]
        elif (step.kind, step.started.digest) != (kind, digest):
            raise self.mismatch(f"{key} with other arguments than the first time")
        self._unfinished.add(scope := Scope(self.execution, step, self))
        return scope

    def again(self, child: Step) -> "Scope":
        """Enter an unfinished child once more, as a resume would."""
        self._unfinished.add(scope := Scope(self.execution, child, self))
        return scope

    def rewind(self) -> None:
        """Go back to the top, as a resume would."""
        self._counts, self._marks_passed, self.paused = dict(self._top[0]), self._top[1], Paused.NO

    def begin_here(self) -> None:
        """`rewind` goes back no further than this, since the hooks before it are not executed again."""
        self._top = dict(self._counts), self._marks_passed

    def next_key(self, name: str) -> str:
        count = self._counts.get(name, 0)
        self._counts[name] = count + 1
        return f"{name}:{count}"

    def before_mark(self) -> None:
        """Bring the journal up to date before the code asks for a step or an answer."""
        self.check_active()
        if self._cut:
            self._go_past_cut()
        if self._state is not None:
            self._state.save()
            self._state.record_reads()

    def pass_mark(self, key: str | None, ordered: bool) -> None:
        if key and ordered and self.replaying and (expected := self.step.marks[self._marks_passed]) != key:
            # Middleware that a deploy has added takes its steps ahead of those that bide asked for.
            recorded = self.step.children.get(expected)
            if recorded is None or recorded.kind not in self.own_kinds:
                raise self.mismatch(f"{key} where it first asked for {expected}")
        self.position += 1
        self._marks_passed += bool(key)
        for step in self._dropped:
            # The code cancelled this child and went on, which is what a timeout does. A replay must go on too.
            self.execution.journal.add(Failed(step.id, now(), failures.store(TimeoutError()), [], cut_off=True))
        self._dropped = ()

    def hold_cancellation(self, thread: object) -> bool:
        """For `in_thread`: wait for the thread."""
        self._held_cancellation = True
        return False

    def drop(self, child: Step, cancellation: asyncio.CancelledError) -> None:
        """Note that the code, not the run, cancelled a child."""
        self._dropped += (child,)
        self._raised.append((cancellation, child))

    def cut(self, children: Sequence[Step], cancellation: asyncio.CancelledError) -> None:
        """Note that a hook's `call_next` was cancelled. That matters only if the hook goes on, as after a timeout."""
        self._cut += tuple(children)
        self._raised += [(cancellation, child) for child in children]

    async def settle_hooks(self, hooks: Awaitable[T], keeps_result: bool = False) -> T:
        """A `call_next` that has its result holds a cancellation back. Unless it was the hook's, it is raised here."""
        cancellations = self.task.cancelling() if self.task else 0
        try:
            value = await self.settle(hooks)
        except Exception:
            self._go_past_cut()
            raise
        self._go_past_cut()
        if not keeps_result and self.task and self.task.cancelling() > cancellations:
            raise asyncio.CancelledError
        return value

    async def await_for_hook(self, child: "Scope", work: Awaitable[object]) -> None:
        """Await a child for `call_next`. A timeout that comes too late must not make the hook repeat it."""
        try:
            await work
        except asyncio.CancelledError as cancellation:
            if not child.step.finished:
                self.cut([child.step], cancellation)
            if child.step.output is None or self.execution.cancelled:
                raise
            await self.execution.commit()

    def _go_past_cut(self) -> None:
        """A person settles the effects that were under way. If there are none, a replay must see the timeout too."""
        cut, self._cut = self._cut, ()
        self._dropped = tuple(step for step in self._dropped if step not in cut)
        if doubts := [doubt for step in cut for doubt in step.outermost_doubts()]:
            for doubt in doubts:
                if doubt.ask_outcome and not doubt.is_asking:
                    with suppress(Pause):
                        doubt.ask_outcome()
            raise self.pause(Paused.FOR_ANSWER if all(doubt.is_asking for doubt in doubts) else Paused.FOR_STOP)
        for step in cut:
            self.give_up(step, TimeoutError())

    def give_up(self, step: Step, error: Exception) -> None:
        """End an unfinished step, and all below it."""
        below = [child for child in step.children.values() if not child.finished]
        for child in below:
            self.give_up(child, error)
        self.execution.journal.add(Failed(step.id, now(), failures.store(error), [s.id for s in below], cut_off=True))

    def check_nothing_skipped(self, but: Step | None = None) -> None:
        """Code that ends sooner than before must not drop a call that is under way."""
        for step in self.skipped() if self.step.children and not self.hooks_follow else ():
            if step is not but:
                raise self.mismatch(f"nothing more where it first asked for {step.key}")

    def skipped(self) -> list[Step]:
        """The unfinished children that the code has not asked for this time."""
        return [
            step
            for step in self.step.children.values()
            if not (step.finished or step.optional or self.has_asked_for(step))
        ]

    def has_asked_for(self, child: Step) -> bool:
        return child.started.count < self._counts.get(child.name, 0)

    def mismatch(self, what: str) -> Pause:
        self.execution.abort(
            ReplayMismatch(
                f"{self.step.address} now asks for {what}, so it was stopped. Resume with the code that started "
                "the run, and put whatever varies, such as the time or a random id, in a step."
            )
        )
        return self.pause(Paused.FOR_STOP)

    def pause(self, why: Paused) -> Pause:
        """The scope stays paused even if the code swallows what this returns."""
        self.paused = max(self.paused, why)
        return Pause()

    def check_active(self) -> None:
        if self.closed:
            raise UsageError(f"{self.step.address} has ended, so its context can't be used any more.")
        if (self.paused and not self.forks) or self.execution.lost:
            raise self.pause(self.paused or Paused.FOR_STOP)

    def safe_point(self, point: SafePoint | None = None) -> None:
        """Stop here if asked to. With no `point`, this is a place where any kind of stop may happen."""
        execution = self.execution
        if execution.cancelled:
            raise asyncio.CancelledError
        asked = execution.error or (point in execution.stop_at if point else execution.stop_at)
        scope = self if asked or execution.branches else None
        # Inside an effect no place is safe: unwinding it would mean running it again.
        while scope and not scope.step.in_doubt:
            if (scope.halting and not self.replaying) or (asked and scope.parent is None):
                raise self.pause(Paused.FOR_STOP)
            scope = scope.parent

    def run(self, body: "Callable[[Scope], Awaitable[T]]", codec: Codec) -> Awaitable[T]:
        """Execute the step, or replay its end. The record is committed with whatever is committed next."""
        # Now and then a new task gives a new stack, which keeps deep trees within Python's recursion limit.
        return in_task(self._run(body, codec)) if self.depth % 32 == 0 else self._run(body, codec)

    async def _run(self, body: "Callable[[Scope], Awaitable[T]]", codec: Codec) -> T:
        step, parent = self.step, self.parent
        assert parent
        if parent.closed:
            raise UsageError(f"{step.address} was first awaited after {parent.step.address} had ended.")
        self.task = asyncio.current_task()
        token = current.set(weakref.ref(self))
        try:
            if step.finished:
                if len(parent._unfinished) > 1 and step.kind != "item" and not parent.forks:
                    await parent._replay_in_turn(step)
                if step.failed:
                    raise failures.rebuild(step.failed.failure)
                return self.reload(lambda: step.result(codec))  # type: ignore[no-any-return]
            if step.waiting:
                raise self.pause(Paused.FOR_ANSWER)
            if self.observe:
                with self.observe(self):
                    return await self._execute(body, codec)
            return await self._execute(body, codec)
        except Pause:
            parent.pause(self.paused or Paused.FOR_STOP)
            raise
        except Exception as error:
            if step.finished:  # An attempt that is retried causes nothing, and its traceback would hold much.
                parent._raised.append((error, step))
            raise
        finally:
            self.closed, self._state = True, None  # Its copies may be large.
            parent._unfinished.discard(self)
            current.reset(token)
            if self._held_cancellation:
                raise asyncio.CancelledError

    def _replay_in_turn(self, child: Step) -> "asyncio.Future[None]":
        """Children that are replayed together end in the order in which they first did."""

        def release() -> None:
            waiting, self._replays = self._replays or [], None
            for _, turn in sorted(waiting, key=lambda pair: pair[0]):
                if not turn.done():
                    turn.set_result(None)

        if self._replays is None:
            self._replays = []
            self.execution.loop.call_soon(release)
        self._replays.append((child.ended_at, turn := self.execution.loop.create_future()))
        return turn

    def reload(self, load: Callable[[], T]) -> T:
        """Rebuild this step's stored result, whose type a deploy may have changed."""
        try:
            return load()
        except ValueError as error:
            raise self.mismatch(f"its stored result as a type that it doesn't fit ({type(error).__name__})") from None

    async def _execute(self, body: "Callable[[Scope], Awaitable[T]]", codec: Codec) -> T:
        step, journal = self.step, self.execution.journal
        try:
            value = await self.settle(body(self))
            output = codec.dump(value, f"The result of {step.name}")
        except Pause:
            if not step.in_doubt:
                journal.add(Suspended(step.id, self.paused == Paused.FOR_ANSWER))
            raise
        except Exception as error:
            self.fail(error)
            raise
        if step.output is None:  # An atomic update has ended itself.
            raw = Raw(output)
            for child in reversed(step.children.values()) if len(output) > 64 else ():
                if child.output == raw:
                    journal.add(Ended(step.id, now(), NULL, child.id))
                    break
            else:
                journal.add(Ended(step.id, now(), raw))
        step.value = value
        return value

    async def settle(self, work: Awaitable[T]) -> T:
        """Await users' code and all that it started, save its state changes, and uphold a pause that it hid."""
        try:
            try:
                value = await work
            except BaseException as error:
                if self._unfinished:
                    await self._await_children(cancel=isinstance(error, asyncio.CancelledError))
                raise
            if self._unfinished:
                await self._await_children(cancel=False)
        except (Exception, BaseExceptionGroup, asyncio.CancelledError) as error:
            cancelled = self.execution.cancelled or (self.task and self.task.cancelling())
            if isinstance(error, asyncio.CancelledError) and cancelled:
                raise
            # A child's error outweighs a pause, unless that would hide an effect whose outcome is unknown.
            in_doubt = self.paused and any(step.is_asking for step in self.step.doubts_below())
            if self.paused and (self.execution.error or in_doubt or not (self.forks or self._causes(error))):
                raise Pause from None
            self.paused = Paused.NO
            self.save_state(final=True)
            if isinstance(error, asyncio.CancelledError):
                raise RuntimeError(f"{self.step.name} raised CancelledError, but was not cancelled") from error
            raise
        if self.paused:
            raise Pause
        self.save_state(final=True)
        return value

    def save_state(self, final: bool = False) -> None:
        if self._state is not None and not self.paused:
            self._state.save(final)

    def save_callers_state(self) -> None:
        """A step's function may change a value that its caller had read, and won't be replayed to do so again."""
        if self.parent and self.parent._state is not None:
            self.parent._state.save(writer=self.state)

    def accept(self, error: Exception) -> None:
        """A child's error stands as its result, whatever fails the run later."""
        self._raised = [pair for pair in self._raised if pair[0] is not error]

    def failed_child(self, error: BaseException) -> Step | None:
        """The child that raised this very error."""
        return next((step for raised, step in self._raised if raised is error), None)

    def fail(self, error: Exception) -> None:
        journal, retried = self.execution.journal, bool(self.retry_if and self.retry_if(error))
        cut_off = self.step.in_doubt and not self.attempting  # Only a new attempt's error says how the effect went.
        with journal.state.lock:
            journal.add(Failed(self.step.id, now(), failures.store(error), self._causes(error), cut_off, retried))
            journal.extend(journal.undoing() if retried else ())

    def raise_error_beside(self, child: Step) -> None:
        """Raise the error of a sibling that failed after this child had started, if any."""
        for error, step in sorted(self._raised, key=lambda raised: raised[1].id):
            if isinstance(error, Exception) and (step.ended_before or 0) > child.id:
                raise error

    def _causes(self, error: BaseException) -> list[int]:
        """The child whose error this is or wraps, and those that failed while it ran."""
        chain = [error]
        for link in chain:
            for raised, step in self._raised:
                if raised is link:
                    return [other.id for _, other in self._raised if (other.ended_before or 0) > step.id]
            wrapped = link.exceptions if isinstance(link, ExceptionGroup) else [link.__cause__ or link.__context__]
            chain += [inner for inner in wrapped if inner and inner not in chain]
        return []

    async def _await_children(self, cancel: bool) -> None:
        for _ in range(2):  # A child that was just handed to a task gets to begin, also on a new stack.
            await asyncio.sleep(0)
        await wait_out({child.task for child in self._unfinished if child.task}, cancel)

    async def join(self, branches: Sequence[Callable[[], Awaitable[T]]]) -> list[T]:
        """Run branches at once, each to its own end or pause. After an error, the rest stop at a safe point."""
        if len(branches) == 1:
            return [await branches[0]()]
        execution, left = self.execution, len(branches)
        results: list[Any] = [None] * left
        errors: dict[int, BaseException] = {}

        async def follow(index: int) -> None:
            nonlocal left
            try:
                try:
                    results[index] = await branches[index]()
                except (Exception, Pause) as error:
                    errors[index] = error
                    self.halting = self.halting or isinstance(error, Exception)
                left -= 1
                if left:
                    await execution.commit()
            except BaseException as error:
                errors[-1], self.halting = error, True

        execution.branches += 1
        try:
            await wait_out([asyncio.create_task(follow(index)) for index in range(left)])
        finally:
            execution.branches -= 1
            self.halting = False
        if errors:
            raise errors[min(errors, key=lambda index: (isinstance(errors[index], Pause), index))]
        return results
