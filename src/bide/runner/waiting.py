"""Standing by a queued run until its turn comes here, or until somebody else has ended its stretch."""

import contextlib
import functools
from typing import TYPE_CHECKING, Any

from bide.engine import failures
from bide.engine.execution import shared_now
from bide.engine.records import Failed
from bide.errors import BideError, RunBusy, StoreError
from bide.runner.control import Control
from bide.runner.following import FOLLOW_SECONDS, Follower
from bide.runner.opening import Stretch, open_stretch
from bide.runner.resuming import Takeover
from bide.runner.stored import LoadedRun, Result, result_of
from bide.stores.base import tightened

if TYPE_CHECKING:
    from bide.runner.runner import Runner


class Waiting:
    def __init__(self, runner: "Runner", queued: Stretch, control: Control, deps: Any) -> None:
        self._runner, self._control, self._info = runner, control, queued.execution.info
        self._takeover = Takeover(runner, self._info.run_id, deps=deps)
        self._follower = control.follower = Follower(runner.store, self._info)
        self._position, self._first_record = queued.execution.position, queued.first_record

    async def until_turn(self) -> Stretch | None:
        """The stretch, if it falls to this process. Otherwise there is a `result`."""
        control, follower, dispatcher = self._control, self._follower, self._runner._dispatcher
        await follower.fetch()
        while follower.position < self._position and follower.read():
            pass
        control.broadcast.attach(follower, self._first_record)
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(self._runner._active.queued(control, self._info))
            if dispatcher:
                await stack.enter_async_context(dispatcher.watch(self._info, follower.notify))
                await dispatcher.dispatch(self._info)
            control.set_opened()
            while not follower.stopped and (control.is_cancelled or not control.is_left):
                try:
                    if stretch := await self._look():
                        return stretch
                except StoreError as error:
                    if control.stops:
                        raise
                    await follower.sit_out(error)
        return None

    async def _look(self) -> Stretch | None:
        control, follower, is_remote = self._control, self._follower, self._runner.remote
        if control.stops:
            await self._pass_on_stop()
        elif not is_remote and follower.info.status != "running":
            with contextlib.suppress(RunBusy):
                return Stretch((await open_stretch(self._takeover)).execution, follower.committed)
        is_wanted = control.is_awaited or control.stops or control.broadcast.is_read
        if is_remote and not control.stops:  # The worker's notices come sooner than a poll, and in order.
            await follower.go_on(1, 2 if is_wanted else 30)
        else:
            await follower.go_on(0, FOLLOW_SECONDS if is_wanted else 1)
        return None

    async def _pass_on_stop(self) -> None:
        follower, when = self._follower, functools.reduce(tightened, self._control.stops)
        if not await self._runner.store.request_stop(self._info.run_id, when):
            with contextlib.suppress(RunBusy):
                await self._runner._mark(self._info, follower.position, "cancelled")

    async def result(self) -> Result:
        runner, journal = self._runner, self._follower.journal
        if (stopped := journal.stopped) and stopped.status == "failed":
            if isinstance(last := journal.records[-2], Failed) and last.step == 0:
                raise failures.rebuild(last.failure)
            raise BideError(stopped.error)
        run = await LoadedRun.load(runner.store, self._info.run_id, runner._prompts, self._follower.position)
        shared = await shared_now(runner.store, run.info, run.journal)
        return result_of(run.info, stopped.status if stopped else "running", run.journal, shared, runner.root)
