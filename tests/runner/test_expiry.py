"""Approvals with a name and a deadline."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from bide import InterruptExpired, RunBusy, Runner, StoreError, ToolCall, UsageError, tool
from bide.engine import records
from tests.runner.props import Outage, held_at, obedient, reaches, yes
from tests.support import results_seen, scripted
from tests.teams import Bank, Gate, pay

pytestmark = pytest.mark.usefixtures("hurried")
HOUR = timedelta(hours=1)


def paying(bank, ttl):
    return tool(bank.send, name="pay", confirm=True, confirm_ttl=ttl)


def an_hour_passes(monkeypatch):
    monkeypatch.setattr(records, "now", lambda now=records.now: now() + 3_600_001)


async def answers(runner, run_id):
    return [(event.by, event.answer["type"]) async for event in runner.events(run_id) if event.type == "answered"]


async def test_an_answer_in_time_is_stored_with_its_name_and_time(store):
    async with Runner(obedient(paying(bank := Bank(), HOUR)), store=store) as runner:
        paused = await runner.run("pay 5", run_id="r")
        assert HOUR * 0.9 < paused.interrupts[0].expires_at - datetime.now(UTC) <= HOUR
        assert (await runner.advance("r"), await store.due_runs("agent")) == (None, [])
        await runner.resume("r", yes(paused), by="ann")
        assert (bank.paid, await answers(runner, "r")) == ([5], [("ann", "approve")])


async def test_a_late_answer_changes_nothing_and_a_resume_rejects_the_call(store, monkeypatch):
    async with Runner(agent := obedient(paying(bank := Bank(), HOUR)), store=store) as runner:
        paused = await runner.run("pay 5", run_id="r")
        an_hour_passes(monkeypatch)
        for status in "paused", "completed":
            with pytest.raises(InterruptExpired):
                await runner.resume("r", yes(paused), by="ann")
            assert (await runner.info("r")).status == status
            if status == "paused":
                await runner.resume("r")
        assert (bank.paid, await answers(runner, "r")) == ([], [("bide:expiry", "reject")])
    assert "in time" in results_seen(agent)[0]


async def test_recovery_fires_each_expiry_once_and_leaves_the_others_open(store):
    bank = Bank()
    tools = [paying(bank, 0.001), tool(bank.send, name="later", confirm=True, confirm_ttl=HOUR)]
    agent = scripted([pay(1), ToolCall("later", {"amount": 2})], "done", tools=tools)
    paused = await Runner(agent, store=store).scoped("acme").run("go", run_id="r")
    async with Runner(agent, store=store, recover=True) as runner, Runner(agent, store=store, recover=True):
        view = runner.scoped("acme")
        while len((await reaches(view, "r", "paused")).interrupts) == 2:
            await asyncio.sleep(0.005)
        await reaches(view, "r", "paused")
        assert await store.due_runs("agent") == []
        assert (await view.resume("r", {paused.interrupts[1].id: True}, by="ann")).output == "done"
        assert (bank.paid, await answers(view, "r")) == ([2], [("bide:expiry", "reject"), ("ann", "approve")])


@pytest.mark.parametrize("winner", [0, 1], ids=["answer", "expiry"])
async def test_of_an_answer_and_an_expiry_that_race_one_counts(store, monkeypatch, winner):
    agent = obedient(paying(bank := Bank(), HOUR))
    paused = await Runner(agent, store=store).run("pay 5", run_id="r")
    gates = [Gate(), Gate()]
    one, two = [Runner(agent, store=held_at(store, "claim", gate)) for gate in gates]
    tasks = [asyncio.ensure_future(one.resume("r", yes(paused), by="ann"))]
    await gates[0].reached()
    an_hour_passes(monkeypatch)
    tasks.append(asyncio.ensure_future(two.advance("r")))
    await gates[1].reached()
    gates[winner].open()
    assert (await tasks[winner]).status == "completed"
    gates[1 - winner].open()
    [lost] = await asyncio.gather(tasks[1 - winner], return_exceptions=True)
    assert isinstance(lost, RunBusy) if winner else lost is None
    assert (bank.paid, await answers(one, "r")) == [([5], [("ann", "approve")]), ([], [("bide:expiry", "reject")])][
        winner
    ]


async def test_an_approval_that_was_stored_in_time_stands_after_the_deadline(store, monkeypatch):
    agent = obedient(paying(bank := Bank(), HOUR))
    paused = await Runner(agent, store=store).run("pay 5", run_id="r")
    with pytest.raises(StoreError):
        await Runner(agent, store=Outage(store, 3).store).resume("r", yes(paused))
    an_hour_passes(monkeypatch)
    assert ((await Runner(agent, store=store).advance("r")).output, bank.paid) == ("re: paid 5", [5])


@pytest.mark.parametrize("ttl", [0, -1, "soon", float("nan"), float("inf")])
def test_a_deadline_must_be_a_positive_time(ttl):
    with pytest.raises(UsageError):
        paying(Bank(), ttl)
