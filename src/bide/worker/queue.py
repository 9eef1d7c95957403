"""Jobs on Procrastinate. One only says "advance this run", so it may be delivered twice, late or never."""

import asyncio
import contextlib
import logging
import re
import sys
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager

from msgspec.structs import replace
from procrastinate import App
from procrastinate.exceptions import AlreadyEnqueued, ConnectorException
from procrastinate.jobs import Job, Status
from procrastinate.manager import JobManager

from bide.engine.tasks import wait_out
from bide.errors import StoreError
from bide.runner.following import Notify
from bide.stores import PostgresStore, RunInfo
from bide.worker.database import RETRY_SECONDS, Database, digest
from bide.worker.live import Publisher, Subscriber

log = logging.getLogger("bide")
_NEW, _OVERDUE, _SWEEP = range(3)  # Priorities.
_RESTING = " resting"


class _Jobs(JobManager):
    async def finish_job(self, job: Job, status: Status, delete_job: bool) -> None:
        with contextlib.suppress(ConnectorException, StoreError):  # A sweep has cleared it as stalled, or will.
            await super().finish_job(job, status, delete_job)


class Queue:
    """The jobs of one store. Each root has a Procrastinate queue of its own."""

    def __init__(self, store: PostgresStore) -> None:
        self._store, self.database = store, Database(store)
        self._app = App(connector=self.database)
        self._app.job_manager = _Jobs(self.database)
        self._subscribers: dict[tuple[asyncio.AbstractEventLoop, str], Subscriber] = {}

    async def dispatch(self, run: RunInfo) -> None:
        try:
            if run.status == "drained":
                await self._defer(run, _OVERDUE)
            else:  # The caller's `run` may be from before it was queued.
                await self._defer(replace(run, status="queued"), _NEW)
        except StoreError as error:
            log.warning("Run %r is stored, and will wait for a worker to find it. %s", run.run_id, error)

    async def dispatch_next(self, run: RunInfo) -> None:
        with contextlib.suppress(StoreError):
            store = self._store.scoped(run.tenant)
            if queued := await store.list_runs(status="queued", session_id=run.session_id, limit=sys.maxsize):
                await self.dispatch(queued[-1])

    async def rest(self, run: RunInfo) -> None:
        """Keep sweeps off a run that is due but can't go on, and try it again later."""
        await self._defer(run, _NEW, 2 * self._store.lease)

    def watch(self, run: RunInfo, notify: Notify) -> AbstractAsyncContextManager[None]:
        place = asyncio.get_running_loop(), run.root
        if place not in self._subscribers:
            self._subscribers[place] = Subscriber(self.database, self._name(run.root))
            self._subscribers[place].task.add_done_callback(lambda _: self._subscribers.pop(place))
        return self._subscribers[place].watch(self.key(run.tenant, run.run_id), notify)

    def publisher(self, root: str) -> Publisher:
        return Publisher(self.database, self._name(root))

    def key(self, tenant: str, run_id: str) -> str:
        return digest(tenant, run_id)

    async def close(self) -> None:
        loop = asyncio.get_running_loop()
        await wait_out([each.task for place, each in list(self._subscribers.items()) if place[0] is loop], cancel=True)
        await self.database.close_async()

    async def work(self, root: str, advance: Callable[[str, str], Awaitable[None]], concurrency: int) -> None:
        """Once it is cancelled it takes no more jobs, and waits for those that it has."""
        name, lease = self._name(root), self._store.lease

        async def sweep(timestamp: int) -> None:
            try:
                await self._sweep(root)
            except StoreError as error:
                log.warning("Runs can't be recovered for now. %s", error)

        self._app.task(name="advance")(advance)
        task = self._app.task(name="sweep", queue=name, queueing_lock=name, priority=_SWEEP)(sweep)
        self._app.periodic(cron=f"* * * * * */{2 if lease > 5 else 1}", periodic_id=name)(task)
        while True:
            try:
                await self._app.run_worker_async(
                    queues=[name],
                    concurrency=concurrency,
                    delete_jobs="always",
                    install_signal_handlers=False,
                    update_heartbeat_interval=lease / 2,
                    stalled_worker_timeout=3600,  # One that is struck off takes no jobs until all of its own are done.
                    abort_job_polling_interval=3600,  # Runs are cancelled through the store.
                )
            except ConnectorException as error:
                log.warning("The worker registers again. %s", str(error.__cause__).partition("\n")[0])
            if (current := asyncio.current_task()) and current.cancelling():
                return
            await asyncio.sleep(RETRY_SECONDS)

    async def _sweep(self, root: str) -> None:
        name, jobs = self._name(root), self._app.job_manager
        query = "SELECT queueing_lock FROM procrastinate_jobs WHERE status = 'todo' AND queue_name = %(name)s"
        waiting = {row["queueing_lock"].removesuffix(_RESTING) for row in await self.database.ask(query, name=name)}
        for run in await self._store.due_runs(root):
            if self._lock(run) not in waiting:
                await self._defer(run, _OVERDUE)
        for job in await jobs.get_stalled_jobs(queue=name, seconds_since_heartbeat=2 * self._store.lease):
            await jobs.finish_job(job, Status.FAILED, delete_job=True)

    async def _defer(self, run: RunInfo, priority: int, delay: float = 0) -> None:
        job = self._app.configure_task(
            "advance",
            queue=self._name(run.root),
            queueing_lock=self._lock(run) + (_RESTING if delay else ""),
            priority=priority,
            schedule_in={"milliseconds": round(delay * 1000)} if delay else None,
        )
        with contextlib.suppress(AlreadyEnqueued):
            await job.defer_async(tenant=run.tenant, run_id=run.run_id)

    def _lock(self, run: RunInfo) -> str:
        """With the status, so that a crashed run doesn't wait for a stale job at the back of the queue."""
        return f"{self.key(run.tenant, run.run_id)} {run.status}"

    def _name(self, root: str) -> str:
        """Channels are named after it. They are shared by the whole database, and their names are short."""
        return f"{re.sub('[^A-Za-z0-9_]', '_', root)[:20]}-{digest(self._store.schema, root)[:16]}"
