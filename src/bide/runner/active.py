"""The runs that one runner is executing now, and the requests from elsewhere to stop them."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from bide.engine.tasks import wait_out
from bide.errors import StoreError
from bide.functions import in_thread
from bide.runner.control import Control
from bide.runner.recovery import Recovery
from bide.stores import RunInfo, Store

if TYPE_CHECKING:
    from bide.runner.run import Run

POLL_SECONDS = 0.25


class _OnLoop:
    """One query asks for all the runs on an event loop, so idle runs cost nothing."""

    def __init__(self, store: Store) -> None:
        self.runs: set[Run] = set()
        self.queued: dict[tuple[str, str], set[Control]] = {}
        self.poll: asyncio.Task[None] | None = None
        self._store = store
        self._schedule()

    def _schedule(self) -> None:
        self.timer = asyncio.get_running_loop().call_later(POLL_SECONDS, self._start_poll)

    def _start_poll(self) -> None:
        if self.poll is None or self.poll.done():
            self.poll = asyncio.create_task(self._pass_on_requests())
        self._schedule()

    async def _pass_on_requests(self) -> None:
        runs = {run._control.execution.owner: run for run in self.runs if run._control.execution}
        with contextlib.suppress(StoreError):  # The runs meet that error at their next commit.
            for owner, when in (await self._store.stop_requests(runs) if runs else {}).items():
                runs[owner]._control.cancel(when)


class ActiveRuns:
    def __init__(self, store: Store) -> None:
        self.draining: tuple[float | None] | None = None  # The timeout, once the runner is drained.
        self.recovery: Recovery | None = None
        self.threads: list[threading.Thread] = []  # Of sync tools that timed out.
        self._store = store
        self._loops: dict[asyncio.AbstractEventLoop, _OnLoop] = {}

    def add(self, run: "Run") -> None:
        loop = asyncio.get_running_loop()
        if loop not in self._loops:
            self._loops[loop] = _OnLoop(self._store)
        self._loops[loop].runs.add(run)

    async def remove(self, run: "Run") -> None:
        loop = asyncio.get_running_loop()
        self.threads = [thread for thread in self.threads if thread.is_alive()]
        (here := self._loops[loop]).runs.remove(run)
        if not here.runs:
            del self._loops[loop]
            here.timer.cancel()
            if here.poll:
                await wait_out([here.poll], cancel=True)

    def here(self) -> "list[Run]":
        """The runs on the running event loop."""
        on_loop = self._loops.get(asyncio.get_running_loop())
        return list(on_loop.runs) if on_loop else []

    async def stop_all(self, stop: "Callable[[Run], None]", tenant: str) -> None:
        """Stop the runs on this event loop, of one tenant or else of all, and wait for them."""
        while runs := [run for run in self.here() if tenant in ("", run._runner.store.tenant)]:
            for run in runs:
                stop(run)
            await wait_out([run._launch() for run in runs], forward=False)

    def wake(self, moved: RunInfo) -> None:
        """The runs that are queued in a session may be next."""
        on_loop = self._loops.get(asyncio.get_running_loop())
        for control in on_loop.queued.get((moved.tenant, moved.session_id), ()) if on_loop else ():
            control.wake()

    @contextlib.contextmanager
    def queued(self, control: Control, info: RunInfo) -> Iterator[None]:
        by_session, key = self._loops[asyncio.get_running_loop()].queued, (info.tenant, info.session_id)
        by_session.setdefault(key, set()).add(control)
        try:
            yield
        finally:
            by_session[key].remove(control)
            if not by_session[key]:
                del by_session[key]

    async def join_threads(self) -> None:
        while self.threads:
            await in_thread(self.threads.pop().join, abandon=lambda thread: True)
