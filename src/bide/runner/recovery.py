"""Taking over the runs that nobody drives: crashed, drained and queued ones, and those with an expired approval."""

import asyncio
import contextlib
import contextvars
import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bide.engine.tasks import wait_out
from bide.errors import StoreError
from bide.stores import RunInfo

if TYPE_CHECKING:
    from bide.runner.runner import Runner

log = logging.getLogger("bide")
SWEEP_SECONDS = 0.5
LONGEST_REST_SECONDS = 10
MOST_AT_ONCE = 100


@dataclass(slots=True)
class _Tried:
    """A run that is due. One that can't be taken, as when it waits for its turn, is tried ever more rarely."""

    run: RunInfo
    rest: float = SWEEP_SECONDS / 2
    again_at: float = 0
    complaint: str = ""


class Recovery:
    def __init__(self, runner: "Runner") -> None:
        self._runner = runner
        self._tried: dict[tuple[str, str], _Tried] = {}
        self._taking: dict[tuple[str, str], asyncio.Task[None]] = {}
        self._woken = asyncio.Event()
        # It may be started by one tenant's request, whose context variables are not for the runs of others.
        self._task = asyncio.create_task(self._sweep_for_ever(), name="bide-recovery", context=contextvars.Context())

    @property
    def is_alive(self) -> bool:
        return not self._task.done()

    @property
    def is_here(self) -> bool:
        return self._task.get_loop() is asyncio.get_running_loop()

    async def stop(self) -> None:
        """Take no more runs. Those that were taken go on."""
        self._task.cancel()  # Even if its own timeout has just done so, which `wait_out` would take for enough.
        await wait_out([self._task])

    async def finish(self) -> None:
        await wait_out(list(self._taking.values()), forward=False)

    def session_moved(self, run: RunInfo) -> None:
        for tried in self._tried.values():
            if tried.run.status == "queued" and tried.run.session_id == run.session_id:
                tried.again_at = 0
                self._woken.set()

    async def _sweep_for_ever(self) -> None:
        complaint = ""
        while True:
            try:
                self._take(await self._runner.store.due_runs(self._runner.root.name))
                complaint = ""
            except StoreError as error:
                if complaint != (complaint := str(error)):
                    log.warning("Runs can't be recovered for now: %s", error)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(SWEEP_SECONDS):
                    await self._woken.wait()
            self._woken.clear()

    def _take(self, due: list[RunInfo]) -> None:
        tenant, now = self._runner.store.tenant, asyncio.get_running_loop().time()
        runs = {(run.tenant, run.run_id): run for run in due if tenant in ("", run.tenant)}
        self._tried = {key: self._tried.get(key) or _Tried(run) for key, run in runs.items()}
        # A handle takes its own run's turn, since only it has that run's deps and listeners.
        held = {(run._runner.store.tenant, run.run_id) for run in self._runner._active.here()} if runs else set()
        for key, tried in self._tried.items():
            if (
                key not in self._taking
                and key not in held
                and tried.again_at <= now
                and len(self._taking) < MOST_AT_ONCE
            ):
                tried.rest = min(tried.rest * 2, LONGEST_REST_SECONDS)
                tried.again_at = now + tried.rest
                self._taking[key] = asyncio.create_task(self._advance(key, tried))

    async def _advance(self, key: tuple[str, str], tried: _Tried) -> None:
        try:
            await (self._runner.scoped(key[0]) if key[0] else self._runner).advance(key[1])
        except Exception as error:
            if tried.complaint != str(error):
                tried.complaint = str(error)
                log.warning("Run %r was due to go on, but failed", key[1], exc_info=error)
        finally:
            was_full = len(self._taking) == MOST_AT_ONCE
            del self._taking[key]
        if was_full:
            self._woken.set()
