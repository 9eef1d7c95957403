"""Reading a run's events from another process, as they come."""

import asyncio

import pytest

from bide import Runner, RunNotFound, StoreError, tool
from bide.runner import Archive, following
from tests.runner.props import Outage, crash, die, no_task_left, obedient, yes
from tests.teams import Bank, Gate, soon

pytestmark = pytest.mark.usefixtures("hurried")


async def rest_of(events):
    return [event async for event in events]


async def until(events, type):
    seen = [await soon(anext(events))]
    while seen[-1].type != type:
        seen.append(await soon(anext(events)))
    return seen


async def test_it_gives_each_event_once_and_ends_where_the_run_stops(store):
    gate, archive = Gate(), Archive(store)
    async with no_task_left(), Runner(obedient(gate.hold, Bank().pay), store=store) as runner:
        await runner.run("hold", run_id="r").start()
        seen = await until(events := archive.events("r", follow=True), "tool_start")
        await runner.send("r", "pay 5")
        gate.open()
        seen += await soon(rest_of(events))
        assert seen[-1].status == "paused"
        await runner.resume("r", yes(await runner.get("r"))).start()
        seen += await soon(rest_of(archive.events("r", after=seen[-1].seq, follow=True)))
        assert (seen, seen[-1].status) == (await rest_of(archive.events("r")), "completed")
        assert await soon(rest_of(archive.events("r", after=seen[-1].seq, follow=True))) == []


async def test_it_follows_a_queued_run_through_its_turn(store):
    async with Runner(obedient(Bank().pay), store=store) as runner:
        paused = await runner.run("pay 5", session_id="s")
        await runner.run("b", run_id="b", session_id="s", if_busy="queue").start()
        await until(events := Archive(store).events("b", follow=True), "run_start")
        await runner.resume(paused.run_id, yes(paused))
        assert [event.status for event in await soon(rest_of(events)) if event.type == "run_end"] == ["completed"]


async def test_it_waits_out_a_crash_only_on_a_runner_that_expects_a_takeover(store):
    agent = obedient(tool(die, idempotent=True))
    await crash(Runner(agent, store=store).run("die", run_id="r"))
    assert (await soon(rest_of(Archive(store).events("r", follow=True))))[-1].type == "tool_start"
    await until(events := Runner(agent, store=store, recover=True).events("r", follow=True), "tool_start")
    rest = asyncio.ensure_future(rest_of(events))
    await Runner(agent, store=store, deps="luck").advance("r")
    assert (await soon(rest))[-1].status == "completed"


@pytest.mark.parametrize("lasts", [False, True])
async def test_it_sits_out_an_outage_unless_that_lasts(store, monkeypatch, lasts):
    monkeypatch.setattr(following, "OUTAGE_SECONDS", 0 if lasts else 60)
    gate, outage = Gate(), Outage(store)
    async with Runner(obedient(gate.hold), store=store) as runner:
        await runner.run("hold", run_id="r").start()
        await until(events := Archive(outage.store).events("r", follow=True), "tool_start")
        outage.after, rest = 0, asyncio.gather(rest_of(events), return_exceptions=True)
        await soon(outage.struck.wait())
        outage.after = None
        gate.open()
        [ending] = await soon(rest)
        assert isinstance(ending, StoreError) if lasts else ending[-1].status == "completed"


async def test_it_raises_when_the_run_is_deleted(store):
    async with Runner(obedient(Bank().pay), store=store) as runner:
        await runner.run("pay 5", session_id="s")
        await runner.run("b", run_id="b", session_id="s", if_busy="queue").start()
        await until(events := runner.events("b", follow=True), "run_start")
        await runner.delete_session("s")
        with pytest.raises(RunNotFound):
            await soon(rest_of(events))


async def test_a_corrupt_journal_is_named():
    async with Runner(obedient(), store="memory") as runner:
        await runner.run("hi", run_id="r")
        runner.store._own.runs["r"].batches[1] = b"[oops"
        with pytest.raises(StoreError, match="corrupt"):
            await rest_of(runner.events("r"))
