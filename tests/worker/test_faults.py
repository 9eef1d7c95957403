import asyncio
import signal
from pathlib import Path

from bide import Runner
from bide.stores import PostgresStore, RunInfo
from bide.worker import Worker, dispatcher_for
from tests.servers import Postgres
from tests.worker import app
from tests.worker.fleet import Fleet, until


async def test_a_dead_workers_runs_are_taken_over(postgres: Postgres, tmp_path: Path) -> None:
    with Fleet(postgres, tmp_path, lease=1) as fleet:
        async with Runner(app.agent, store=fleet.url, remote=True) as remote:
            first = fleet.start()
            safe, unsafe = await remote.run("hold a").start(), await remote.run("pay b").start()
            assert await fleet.reached("a") == await fleet.reached("b") == first
            fleet.workers[first].kill()
            second = fleet.start()
            fleet.open("a")
            assert (await safe).output == f"{second} by {second}"
            assert [each.kind for each in (await unsafe).interrupts] == ["unknown_outcome"]
            assert fleet.visitors("b") == [first]
            await until(lambda: not fleet.ask_queue("SELECT 1 FROM @.procrastinate_jobs WHERE task_name = 'advance'"))


async def test_sigterm_hands_runs_on_at_a_safe_point(postgres: Postgres, tmp_path: Path) -> None:
    with Fleet(postgres, tmp_path, lease=600) as fleet:
        async with Runner(app.agent, store=fleet.url, remote=True) as remote:
            first = fleet.start()
            run = await remote.run("hold a").start()
            await fleet.reached("a")
            fleet.workers[first].send_signal(signal.SIGTERM)
            await until(lambda: "Draining" in fleet.log)
            fleet.open("a")
            assert await asyncio.to_thread(fleet.workers[first].wait, 30) == 0
            assert fleet.ask_queue("SELECT status FROM @.procrastinate_jobs WHERE task_name = 'advance'") == [("todo",)]
            second = fleet.start()
            assert (await run).output == f"{first} by {second}"
            assert "rror" not in fleet.log


async def test_workers_and_watchers_outlive_a_restart(tmp_path: Path) -> None:
    with Postgres("-c", "fsync=off") as server, Fleet(server, tmp_path, lease=600) as fleet:
        async with Runner(app.agent, store=fleet.url, remote=True) as remote:
            fleet.start()
            held = await remote.run("hold a").start()
            await fleet.reached("a")
            await asyncio.to_thread(server.restart, crash=True)
            assert (await remote.run("say back")).output == "back"
            await until(lambda: len(server.ask("SELECT 1 FROM pg_stat_activity WHERE query LIKE 'LISTEN%'")) == 2)
            fleet.open("a")
            assert (await held).status == "completed"
            fleet.open("long")
            deltas = [event.text async for event in remote.run("long") if event.type == "text_delta"]
            assert deltas == app.LONG_TEXT


async def test_many_create_the_queue_at_once(postgres: Postgres, caplog) -> None:
    store = PostgresStore(postgres.new_url())
    async with Runner(app.agent, store=store) as runner:
        run = await runner.info((await runner.run("say hi")).run_id)
    dispatchers = [dispatcher_for(store) for _ in range(8)]  # Each has its own thread and connections.
    await asyncio.gather(*(each.dispatch(run) for each in dispatchers))
    await asyncio.gather(store.close(), *(each.close() for each in dispatchers))
    assert "will wait for a worker" not in caplog.text


async def test_a_worker_gets_over_being_struck_off_and_deps_that_fail(postgres: Postgres, tmp_path: Path) -> None:
    outcomes = [OSError("The pool is down."), "deps"]

    def make_deps(run: RunInfo) -> object:
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    fleet, reports = Fleet(postgres, tmp_path, lease=0.3), []
    local = Runner(app.agent, store=fleet.url, make_deps=make_deps)
    async with local, Runner(app.agent, store=fleet.url, remote=True) as remote:
        working = asyncio.create_task(Worker(local).run(reports.append))
        await until(lambda: reports and fleet.ask_queue("DELETE FROM @.procrastinate_workers RETURNING id"))
        assert (await remote.run("whoami")).output.startswith("deps by")
        working.cancel()
        await asyncio.wait([working])
