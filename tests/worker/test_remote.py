"""A remote runner and one healthy worker. The lease is long, so a run that rests is never tried again by itself."""

import asyncio
from collections.abc import AsyncIterator, Iterator

import pytest

from bide import Approve, Runner
from bide.errors import InterruptExpired, ModelError
from bide.worker import Worker, dispatcher_for
from tests.servers import Postgres
from tests.worker import app
from tests.worker.fleet import Fleet, until


@pytest.fixture(scope="module")
def fleet(postgres: Postgres, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Fleet]:
    with Fleet(postgres, tmp_path_factory.mktemp("fleet"), lease=600) as fleet:
        fleet.start("--concurrency", "3")
        yield fleet


@pytest.fixture
async def remote(fleet: Fleet) -> AsyncIterator[Runner]:
    async with Runner(app.agent, store=fleet.url, remote=True) as runner:
        yield runner


async def test_a_run_executes_in_the_worker_with_its_tenant_and_deps(fleet: Fleet, remote: Runner) -> None:
    runs = [remote.scoped(tenant).run("whoami", run_id="same", user_id="ann") for tenant in ("acme", "zeta")]
    [pid] = fleet.workers
    assert [each.output for each in await asyncio.gather(*runs)] == [f"acme/ann by {pid}", f"zeta/ann by {pid}"]


async def test_a_watcher_gets_every_delta_in_its_place(fleet: Fleet, remote: Runner) -> None:
    run, kinds, texts = remote.run("long"), [], []
    async for event in run:
        if event.type == "text_delta":
            texts.append(event.text)
        if texts == app.LONG_TEXT:
            fleet.open("long")
        if kinds[-1:] != [event.type]:
            kinds.append(event.type)
    assert texts == app.LONG_TEXT
    stored = [event.type async for event in remote.events(run.run_id)]
    assert kinds == [*stored[: (at := stored.index("model_start") + 1)], "text_delta", *stored[at:]]
    assert stored.count("run_start") == stored.count("run_end") == 1


async def test_watchers_of_quick_runs_miss_no_delta(remote: Runner) -> None:
    async def streamed(text: str) -> str:
        return "".join([event.text async for event in remote.run(f"say {text}") if event.type == "text_delta"])

    texts = [f"hello\0{n}" for n in range(30)]
    assert await asyncio.gather(*map(streamed, texts)) == texts


async def test_deltas_go_by_no_channel_whose_name_could_be_guessed(fleet: Fleet, remote: Runner) -> None:
    await remote.run("say hello")
    query = "SELECT query FROM pg_stat_activity WHERE query LIKE 'LISTEN %' AND query NOT LIKE '%procrastinate%'"
    channels = {row[0].split('"')[1] for row in fleet.server.ask(query)}
    assert channels and remote._dispatcher._name(app.agent.name) not in channels


async def test_paused_runs_hold_no_worker_and_resume(remote: Runner) -> None:
    paused = await asyncio.gather(*(remote.run(f"refund {n}") for n in range(8)))
    assert {each.status for each in paused} == {"paused"}
    done = await asyncio.gather(*(remote.resume(p.run_id, {p.interrupts[0].id: Approve()}, by="max") for p in paused))
    assert [each.output.split()[1] for each in done] == list("01234567")


async def test_a_failure_reaches_the_caller(remote: Runner) -> None:
    with pytest.raises(ModelError, match="broken"):
        await (run := remote.run("fail"))
    assert (await remote.get(run.run_id)).status == "failed"


async def test_cancel_stops_a_run_in_the_worker(fleet: Fleet, remote: Runner) -> None:
    run = await remote.run("hold cancelled").start()
    await fleet.reached("cancelled")
    assert await run.cancel("now") == "cancelled"
    assert (await run).status == "cancelled"
    fleet.open("cancelled")
    assert (await remote.resume(run.run_id)).status == "completed"


async def test_send_steers_and_a_second_job_is_harmless(fleet: Fleet, remote: Runner) -> None:
    run = await remote.run("pay steered").start()
    await fleet.reached("steered")
    dispatcher = dispatcher_for(remote.store)
    await dispatcher.dispatch(await remote.info(run.run_id))
    await dispatcher.close()
    await remote.run("say that job has been fetched")
    await remote.send(run.run_id, "say changed")
    fleet.open("steered")
    assert (await run).output == "changed"
    assert len(fleet.visitors("steered")) == 1


@pytest.mark.parametrize("freed_by", ["answer", "abandon"])
async def test_queued_runs_take_their_turns(fleet: Fleet, remote: Runner, freed_by: str) -> None:
    first = await remote.run("refund x", session_id=freed_by)
    later = [await remote.run(f"say {n}", session_id=freed_by, if_busy="queue").start() for n in range(2)]
    resting = f"SELECT 1 FROM @.procrastinate_jobs WHERE scheduled_at > now() AND args->>'run_id' = '{later[0].run_id}'"
    await until(lambda: fleet.ask_queue(resting))
    if freed_by == "answer":
        await remote.resume(first.run_id, {first.interrupts[0].id: Approve()})
    else:
        await remote.abandon(first.run_id)
    async with asyncio.timeout(30):
        await asyncio.gather(*later)
    said = [message.text for message in (await remote.get_session(freed_by)).messages]
    assert said[-4:] == ["say 0", "0", "say 1", "1"]


async def test_sweeps_fire_expiries_and_make_up_for_lost_jobs(fleet: Fleet, remote: Runner) -> None:
    paused = await remote.run("hurry x")
    async with Runner(app.agent, store=fleet.url) as leaving:
        await leaving.drain()
        never_dispatched = await leaving.run("say found")
    await until(lambda: remote.list_runs(status="completed", session_id=paused.session_id))
    await until(lambda: remote.list_runs(status="completed", session_id=never_dispatched.session_id))
    with pytest.raises(InterruptExpired):
        await remote.resume(paused.run_id, {paused.interrupts[0].id: Approve()})


async def test_roots_share_a_database_and_a_worker_can_be_a_task(fleet: Fleet, remote: Runner) -> None:
    async with Runner(app.other, store=fleet.url, remote=True) as other, Runner(app.other, store=fleet.url) as local:
        run = await other.run("say mine").start()
        await remote.run("say later")
        assert (await other.info(run.run_id)).status == "queued"
        working = asyncio.create_task(Worker(local, concurrency=1).run())
        assert (await run).output == "mine"
        working.cancel()
        await asyncio.wait([working])
    assert "ReplayMismatch" not in fleet.log


async def test_closing_leaves_the_run_going_and_one_connection_listens(fleet: Fleet, remote: Runner) -> None:
    listening = "SELECT 1 FROM pg_stat_activity WHERE query LIKE 'LISTEN %' AND query NOT LIKE '%procrastinate%'"
    runs = [await remote.run("hold left").start() for _ in range(2)]
    await until(lambda: len(fleet.server.ask(listening)) == 1)
    await remote.close()
    await until(lambda: not fleet.server.ask(listening))
    fleet.open("left")
    for run in runs:
        assert [event async for event in remote.events(run.run_id, follow=True)][-1].status == "completed"


def test_run_sync_works_again_and_again(fleet: Fleet) -> None:
    remote = Runner(app.agent, store=fleet.url, remote=True)
    assert [remote.run_sync(f"say {n}").output for n in "ab"] == ["a", "b"]
