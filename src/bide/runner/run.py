"""A handle on one stretch of a run: await it, watch it or cancel it."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, get_args

from bide.agents.base import Seat, T_co
from bide.agents.middleware import hook
from bide.agents.payloads import INPUT, Entry
from bide.agents.routing import route_of_next_turn
from bide.agents.visit import PLACE_NOTES, Visit
from bide.engine import failures
from bide.engine.execution import Execution, Pause, shared_now
from bide.engine.records import Stopped, now
from bide.engine.scope import Scope
from bide.engine.tasks import wait_out
from bide.errors import UsageError
from bide.events import Event, Status
from bide.functions import resolved
from bide.runner.feed import Broadcast, Listener, call_listener
from bide.runner.stored import Result, result_of
from bide.stores import When

if TYPE_CHECKING:
    from bide.runner.opening import Opening
    from bide.runner.runner import Runner

log = logging.getLogger("bide")
LISTENER_GRACE_SECONDS = 1
Cancelled = Literal["cancelled", "timed_out", "finished"]


def check_when(when: When) -> None:
    if when not in get_args(When):
        raise UsageError(f"`when` is one of {', '.join(map(repr, get_args(When)))}, not {when!r}.")


def _summary(error: Exception) -> str:
    where = [note for note in getattr(error, "__notes__", ()) if note.startswith(PLACE_NOTES)]
    return "\n".join([str(failures.store(error)), *where])


class Run(Generic[T_co]):
    """It starts when it is first awaited or iterated, or by `start`. Leaving an `async for` doesn't stop it."""

    def __init__(self, runner: "Runner", run_id: str, opening: "Opening", listeners: Sequence[Listener]) -> None:
        self.run_id = run_id
        self._runner, self._opening, self._listeners = runner, opening, listeners
        self._broadcast = Broadcast()
        self._driver: asyncio.Task[None] | None = None
        self._root: asyncio.Task[Any] | None = None
        self._execution: Execution | None = None
        self._opened, self._saved = asyncio.Event(), asyncio.Event()
        self._stops: set[When] = set()
        self._timed_out = self._given_up = False
        self._result: Result | None = None
        self._error: BaseException | None = None

    def __del__(self) -> None:
        if self._driver is None:
            log.warning("Run %r was never awaited, iterated or started, so nothing happened.", self.run_id)

    async def start(self) -> "Run[T_co]":
        """Return once the run's start, or its answers, are stored."""
        self._launch()
        await self._opened.wait()
        if self._execution is None and self._error:
            raise self._error
        return self

    def __await__(self) -> Generator[Any, None, Result[T_co]]:
        return self._wait().__await__()

    def __aiter__(self) -> AsyncIterator[Event]:
        feed = self._broadcast.feed()
        self._launch()
        return feed

    async def cancel(self, when: When = "safe_point", timeout: float | None = 30) -> Cancelled:
        """Stop the run, and return once that is saved. After `timeout` seconds it stops `"now"`.

        Returns `"cancelled"`, `"timed_out"` if it had to stop now, or `"finished"` if it had stopped by itself.
        """
        check_when(when)
        if self._saved.is_set():
            return "finished"
        self._stop(when)
        self._launch()
        if timeout is not None:
            self._after(timeout, self._time_out)  # The deadline holds even if this caller goes away.
        await self._saved.wait()
        if not (self._result and self._result.status == "cancelled"):
            return "finished"
        return "timed_out" if self._timed_out else "cancelled"

    async def _wait(self) -> Result:
        driver = self._launch()
        try:
            await asyncio.shield(driver)
        except asyncio.CancelledError:
            self._give_up()
            await wait_out([driver], forward=False)
            raise
        if self._result is None:
            raise self._error or asyncio.CancelledError
        return self._result

    def _launch(self) -> "asyncio.Task[None]":
        if self._driver is None:
            self._driver = asyncio.create_task(self._drive(), name=f"bide-run-{self.run_id}")
            self._runner._active.add(self)
        return self._driver

    def _give_up(self) -> None:
        """Stop now, and give listeners only a moment to catch up."""
        self._stop("now")
        self._given_up = True
        if self._saved.is_set() and self._driver and not self._driver.done():
            self._after(LISTENER_GRACE_SECONDS, self._driver.cancel)  # It passes that on to them.

    def _after(self, seconds: float, action: Callable[[], object]) -> None:
        """Do something later, unless the run is over by then."""
        driver = self._launch()
        timer = driver.get_loop().call_later(seconds, action)
        driver.add_done_callback(lambda _: timer.cancel())

    def _time_out(self) -> None:
        self._timed_out = self._timed_out or "now" not in self._stops
        self._stop("now")

    def _stop(self, when: When) -> None:
        self._stops.add(when)
        if execution := self._execution:
            if when != "now":
                execution.stop_at.update(["after_model", "after_tools"] if when == "safe_point" else [when])
            elif not execution.cancelled:
                execution.cancelled = True
                if self._root:
                    self._root.cancel()

    async def _drive(self) -> None:
        """It outlives a cancellation of the agents' task, so that the run's end is always saved."""
        feeds = [(listener, self._broadcast.feed()) for listener in self._listeners]
        listening = [asyncio.create_task(call_listener(*pair)) for pair in feeds]
        try:
            await self._own()
        except BaseException as error:
            self._error = error
        finally:
            self._opened.set()
            self._saved.set()
            self._broadcast.close(self._error)
            if self._given_up:
                self._give_up()
            with contextlib.suppress(asyncio.CancelledError):
                await wait_out(listening)
            await self._runner._active.remove(self)

    async def _own(self) -> None:
        execution = await self._opening.prepare()
        first_record = execution.committed
        try:
            await execution.acquire(self._opening.write)
            execution.outside = await shared_now(execution.store, execution.info, execution.journal)
            self._execution = execution
            self._broadcast.attach(execution, first_record)
            self._opened.set()
            for when in list(self._stops):
                self._stop(when)
            status, error = await self._execute(execution)
            await execution.finish(Stopped(now(), status, _summary(error) if error else None))
        finally:
            self._runner._active.threads += execution.abandoned_threads
            if execution.lost or execution.committed < len(execution.journal.records) or not execution.journal.stopped:
                execution.lost = True
                await execution.store.release(execution.owner)
            if self._execution and self._runner.middleware:
                await self._after_run(execution)
        if failure := execution.error or error:
            raise failure
        self._result = result_of(execution.info, status, execution.journal, execution.outside, self._runner.root)

    async def _after_run(self, execution: Execution) -> None:
        stopped, root = execution.journal.stopped, self._runner.root
        status = stopped.status if stopped and not execution.lost else "crashed"
        for plugin in reversed(self._runner.middleware):
            if after_run := hook(plugin, "after_run"):
                try:
                    await resolved(
                        after_run(result_of(execution.info, status, execution.journal, execution.outside, root))
                    )
                except Exception:
                    log.exception("The after_run of %s failed", type(plugin).__name__)

    async def _execute(self, execution: Execution) -> tuple[Status, Exception | None]:
        scope, root = Scope(execution, execution.journal.root), self._runner.root

        async def enter() -> BaseException | None:
            try:
                entry = Entry(route=route_of_next_turn(root, execution.environment.history))
                await Visit(None, scope, Seat(root), entry, INPUT.load(execution.journal.opened.input)).run()
            except BaseException as error:
                return error
            return None

        self._root = task = asyncio.create_task(enter())
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError:  # The event loop is shutting down.
                self._stop("now")
        ending = asyncio.CancelledError() if task.cancelled() else task.result()
        if execution.error:
            return "failed", execution.error
        if isinstance(ending, Exception):
            scope.fail(ending)
            return "failed", ending
        if isinstance(ending, Pause | asyncio.CancelledError):
            return "paused" if isinstance(ending, Pause) and not self._stops else "cancelled", None
        if ending:
            raise ending  # Such as SystemExit. The run is left as after a crash.
        return "completed", None
