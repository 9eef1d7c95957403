"""The figures in docs/storage.md: `python -m tests.stores.measure [RUNS]`. It starts its own servers."""

import asyncio
import itertools
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime, timedelta
from typing import Any

from bide import BaseAgent, Context, Runner
from bide.stores import Batch, MemoryStore, RunInfo, Store, open_store
from tests.servers import Postgres, Redis

STEPS = 1000


class Stepper(BaseAgent):
    async def run(self, ctx: Context, input: str) -> None:
        async def nothing() -> None: ...

        for _ in range(STEPS):
            await ctx.step("step", nothing)


async def milliseconds(call: Callable[[], Awaitable[Any]], times: int) -> tuple[float, float]:
    """The medians of wall time, and of this process's CPU time."""
    samples = []
    for _ in range(times):
        wall, cpu = time.perf_counter(), time.process_time()
        await call()
        samples.append((time.perf_counter() - wall, time.process_time() - cpu))
    wall, cpu = (1000 * statistics.median(column) for column in zip(*samples, strict=True))
    return wall, cpu


async def fill(store: Store, runs: int) -> None:
    """Runs of 1 kB, for 1,000 users. Of every 1,000, 100 are paused and one has failed. The first 10 are queued."""
    numbers, later = iter(range(runs)), datetime.now(UTC) + timedelta(days=1)

    async def write() -> None:
        for n in numbers:
            status: Any = "queued" if n < 10 else "failed" if n % 1000 == 1 else "completed" if n % 10 else "paused"
            run = RunInfo(run_id=f"r{n}", session_id=f"s{n}", user_id=f"u{n % 1000}", root="a", created=later)
            await store.create(run, n + 1, Batch(0, b"%1000d" % n, status, due=later))

    await asyncio.gather(*(write() for _ in range(64)))


async def measure(store: Store, runs: int) -> None:
    async with Runner(Stepper("stepper"), store=store) as runner:
        wall, cpu = await milliseconds(lambda: runner.run("Go."), 5)
    print(f"{type(store).__name__}\n  a step: {wall / STEPS:.3f} ms, of CPU {cpu / STEPS:.3f} ms")
    await fill(store, runs)
    users = itertools.count(100)
    calls = {
        "newest 50": lambda: store.list_runs(limit=50),
        "by common status": lambda: store.list_runs(status="completed", limit=50),
        "by rare status": lambda: store.list_runs(status="failed", limit=50),
        "by session": lambda: store.list_runs(session_id="s77", limit=50),
        "by user": lambda: store.list_runs(user_id="u7", limit=50),
        "by user and status": lambda: store.list_runs(user_id="u7", status="paused", limit=50),
        "of an empty tenant": lambda: store.scoped("new").list_runs(limit=50),
        "sessions of a user": lambda: store.list_sessions(user_id="u7", limit=50),
        "due_runs": lambda: store.due_runs("a"),
        "tenants": store.tenants,
        "load": lambda: store.load("r77"),
        "delete_user": lambda: store.delete_user(f"u{next(users)}"),
    }
    for name, call in calls.items():
        print(f"  {name}: {(await milliseconds(call, 3 if name == 'delete_user' else 15))[0]:.2f} ms", flush=True)
    await store.close()


if __name__ == "__main__":
    runs = int(sys.argv[1]) if sys.argv[1:] else 100_000
    with tempfile.TemporaryDirectory() as folder, Postgres() as postgres, Redis() as redis:
        asyncio.run(measure(MemoryStore(keep=2 * runs), runs))
        for url in f"sqlite:///{folder}/bide.db", postgres.new_url(), redis.new_url():
            asyncio.run(measure(open_store(url), runs))
