"""Executing the runs that remote runners hand over, and those that other workers have left."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from bide.engine.tasks import in_task, wait_out
from bide.errors import RunLost, RunNotFound, StoreError, UsageError
from bide.runner import Runner
from bide.stores import PostgresStore, Store

if TYPE_CHECKING:
    from bide.worker.queue import Queue

log = logging.getLogger("bide")
CONCURRENCY = 100
DRAIN_SECONDS = 25  # Kubernetes and ECS kill a process 30 s after SIGTERM.


def queue_for(store: Store) -> "Queue":
    if not isinstance(store, PostgresStore):
        raise UsageError(
            f"Workers and remote runners need PostgreSQL, not a {type(store).__name__}. "
            "Give both the same store, such as postgresql://user:password@host/database."
        )
    try:
        from bide.worker.queue import Queue
    except ImportError as error:
        raise UsageError("Workers need Procrastinate. Install it with `pip install 'bide[postgres]'`.") from error
    return Queue(store)


class Worker:
    """Executes the runs of `runner`'s root, for all tenants, with its plugins, listeners and `make_deps`.

    Args:
        runner: One on PostgreSQL. Whoever made it closes it.
        concurrency: How many runs may execute at once. Paused and queued ones don't count.
        drain_timeout: Seconds that runs get to reach a safe point when the worker stops.
    """

    def __init__(
        self, runner: Runner[Any], *, concurrency: int = CONCURRENCY, drain_timeout: float | None = DRAIN_SECONDS
    ) -> None:
        if not isinstance(runner, Runner):
            raise UsageError(f"A worker needs a Runner, not {runner!r:.100}.")
        if runner.remote or runner.recover or runner.store.tenant:
            raise UsageError(
                "A worker executes and recovers the runs of all tenants itself, "
                "so give it a runner that is not scoped, and has neither remote=True nor recover=True."
            )
        if not isinstance(concurrency, int) or concurrency < 1:
            raise UsageError(f"concurrency must be a whole number above 0, not {concurrency!r}.")
        self.runner, self.concurrency, self.drain_timeout = runner, concurrency, drain_timeout
        self._queue = queue_for(runner.store)
        self._publisher = self._queue.publisher(runner.root.name)
        self._has_run = False

    async def run(self, report: Callable[[str], object] = log.info) -> None:
        """Work until this is cancelled, and then drain the runner. `report` is told when each begins.

        A database that can't be used at the start raises `StoreError`. Later outages are waited out.
        """
        if self._has_run:
            raise UsageError("A worker runs once, since it drains its runner. Make a new Runner and Worker.")
        self._has_run, database = True, self._queue.database
        try:
            await self.runner.store.list_runs(limit=1)
            await database.ask("SELECT")
            report(f"Working on {self.runner.root.name}, up to {self.concurrency} runs at once")
            database.is_patient = True
            working = asyncio.create_task(self._queue.work(self.runner.root.name, self._advance, self.concurrency))
            try:
                await asyncio.shield(working)
            finally:
                database.is_patient = False
                await in_task(self._drain(working, report), forward=False)
        finally:
            await in_task(self._queue.close(), forward=False)

    async def _drain(self, working: "asyncio.Task[None]", report: Callable[[str], object]) -> None:
        working.cancel()
        report("Draining")
        await self.runner.drain(self.drain_timeout)
        await wait_out([working])
        if not working.cancelled():
            working.exception()  # It could not sign off, and so it will count as stalled.
        await self._publisher.flush()

    async def _advance(self, tenant: str, run_id: str) -> None:
        runner = self.runner.scoped(tenant) if tenant else self.runner
        publish = self._publisher.listener(self._queue.key(tenant, run_id))
        resting: tuple[str, ...] = ()
        try:
            if await runner.advance(run_id, listeners=[publish]) is None:
                resting = ("queued",)  # It is waiting for its turn.
        except (StoreError, RunLost) as error:
            log.warning("Run %r is left for a takeover. %s", run_id, error)
            return
        except Exception as error:
            log.warning("Run %r failed", run_id, exc_info=error)
            resting = ("queued", "crashed", "drained", "paused")  # Such as when `make_deps` has raised.
        with contextlib.suppress(StoreError, RunNotFound):  # A sweep does the same, a little later.
            run = await runner.info(run_id)
            if run.status in resting:
                await self._queue.rest(run)
            elif run.status == "drained":
                await self._queue.dispatch(run)
            elif run.status != "running":
                await self._queue.dispatch_next(run)
