"""A handle on one stretch of a run: await it, watch it or cancel it."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any, Generic

from bide.agents.base import T_co
from bide.engine.tasks import wait_out
from bide.events import Event
from bide.runner.control import Cancelled, Control, check_when
from bide.runner.feed import Listener, call_listener
from bide.runner.opening import Opening, open_stretch
from bide.runner.owning import own
from bide.runner.resuming import Takeover
from bide.runner.stored import Result
from bide.runner.waiting import Waiting
from bide.stores import When

if TYPE_CHECKING:
    from bide.runner.runner import Runner

log = logging.getLogger("bide")
LISTENER_GRACE_SECONDS = 1


class Run(Generic[T_co]):
    """It starts when it is first awaited or iterated, or by `start`. Leaving an `async for` doesn't stop it."""

    def __init__(self, runner: "Runner", run_id: str, opening: Opening, listeners: Sequence[Listener]) -> None:
        self.run_id = run_id
        self._runner, self._opening, self._listeners = runner, opening, listeners
        self._control = Control()
        self._driver: asyncio.Task[None] | None = None
        self._saved = asyncio.Event()
        self._timed_out = self._given_up = False
        self._result: Result | None = None
        self._error: BaseException | None = None

    def __del__(self) -> None:
        if self._driver is None:
            log.warning("Run %r was never awaited, iterated or started, so nothing happened.", self.run_id)

    async def start(self) -> "Run[T_co]":
        """Return once the run's start, or its answers, are stored."""
        self._launch()
        await self._control.opened.wait()
        if not self._control.was_opened and self._error:
            raise self._error
        return self

    def __await__(self) -> Generator[Any, None, Result[T_co]]:
        return self._wait().__await__()

    def __aiter__(self) -> AsyncIterator[Event]:
        feed = self._control.broadcast.feed()
        self._launch()
        self._control.wake()
        return feed

    async def cancel(self, when: When = "safe_point", timeout: float | None = 30) -> Cancelled:
        """Stop the run, and return once that is saved. After `timeout` seconds it stops `"now"`.

        Returns `"cancelled"`, `"timed_out"` if it had to stop now, or `"finished"` if it had stopped by itself.
        """
        check_when(when)
        if self._saved.is_set():
            return "finished"
        self._control.cancel(when)
        self._launch()
        if timeout is not None:
            self._after(timeout, self._time_out)  # The deadline holds even if this caller goes away.
        await self._saved.wait()
        if not (self._result and self._result.status == "cancelled"):
            return "finished"
        return "timed_out" if self._timed_out else "cancelled"

    async def _wait(self) -> Result:
        driver, self._control.is_awaited = self._launch(), True
        self._control.wake()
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
            self._runner._add(self)
        return self._driver

    def _drain(self, timeout: float | None) -> None:
        """Stop at a safe point, for another process to take over."""
        self._control.is_drained = self._control.is_left = True
        self._control.stop("safe_point")
        if timeout is not None:
            self._after(timeout, self._time_out)

    def _leave(self) -> None:
        """The runner is closing. A run that it only follows stays as it is."""
        self._control.is_left = True
        # Nobody here asked for a run that was taken over, so nobody would resume it.
        self._control.is_drained |= isinstance(self._opening, Takeover)
        self._give_up()

    def _give_up(self) -> None:
        """Stop now, and give listeners only a moment to catch up."""
        self._control.stop("now")
        self._given_up = True
        if self._saved.is_set() and self._driver and not self._driver.done():
            self._after(LISTENER_GRACE_SECONDS, self._driver.cancel)  # It passes that on to them.

    def _after(self, seconds: float, action: Callable[[], object]) -> None:
        """Do something later, unless the run is over by then."""
        driver = self._launch()
        timer = driver.get_loop().call_later(seconds, action)
        driver.add_done_callback(lambda _: timer.cancel())

    def _time_out(self) -> None:
        self._timed_out = self._timed_out or "now" not in self._control.stops
        self._control.stop("now")

    async def _drive(self) -> None:
        """It outlives a cancellation of the agents' task, so that the run's end is always saved."""
        feeds = [(listener, self._control.broadcast.feed()) for listener in self._listeners]
        listening = [asyncio.create_task(call_listener(*pair)) for pair in feeds]
        try:
            self._result = await self._run_stretch()
        except BaseException as error:
            self._error = error
        finally:
            self._control.opened.set()
            self._saved.set()
            self._control.broadcast.close(self._error)
            if self._given_up:
                self._give_up()
            with contextlib.suppress(asyncio.CancelledError):
                await wait_out(listening)
            await self._runner._active.remove(self)

    async def _run_stretch(self) -> Result:
        stretch = await open_stretch(self._opening)
        if stretch.execution.journal.stopped:  # It is queued.
            waiting = Waiting(self._runner, stretch, self._control, self._opening.deps)
            if (turn := await waiting.until_turn()) is None:
                return await waiting.result()
            stretch = turn
        return await own(self._runner, stretch, self._control)
