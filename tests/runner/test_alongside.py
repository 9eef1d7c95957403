"""The talk goes on while an approval is pending."""

import contextlib
import itertools

import pytest

from bide import Context, Reject, Runner, SessionBusy, tool
from bide.engine import records, state
from tests.runner.props import Outage, crash, intercepted, obedient, statuses, talk, yes
from tests.support import Crash, assert_valid, requests_of, results_seen
from tests.teams import Bank, Gate, soon

pytestmark = pytest.mark.usefixtures("hurried")
BESIDE = {"session_id": "s", "if_busy": "alongside"}


@tool(confirm=True)
async def refund(amount: int, ctx: Context) -> str:
    return await spend(amount, ctx)


async def spend(amount: int, ctx: Context) -> str:
    ctx.state["balance"] -= amount
    ctx.state["log"].append(amount)
    return f"left {ctx.state['balance']}"


async def quote(ctx: Context) -> str:
    before = ctx.state["balance"]
    ctx.interrupt(f"It is {before}. Go on?", answer=bool)
    return f"was {before}"


async def with_refund(runner):
    return await runner.run("refund 10", session_id="s", state={"balance": 100, "log": []})


@pytest.mark.parametrize(("answer", "outcome"), [(True, "paid 5"), (Reject("Too late"), "Too late")])
async def test_the_model_sees_the_call_as_pending_and_later_its_outcome(store, answer, outcome):
    async with Runner(agent := obedient(Bank().pay), store=store) as runner:
        paused = await runner.run("pay 5", session_id="s")
        assert (await runner.run("well?", **BESIDE)).output == "re: well?"
        assert "pending" in results_seen(agent)[0]
        assert (await runner.get(paused.run_id)).interrupts == paused.interrupts
        await runner.resume(paused.run_id, {paused.interrupts[0].id: answer}, by="ann")
        await runner.run("now?", session_id="s")
        [result] = results_seen(agent)
        assert outcome in result
        assert (await talk(runner))[-4:] == ["well?", "re: well?", "now?", "re: now?"]


async def test_it_waits_for_a_running_run_only_until_that_pauses(store):
    gate, bank = Gate(), Bank()
    agent = obedient(bank.pay)
    agent.model._replies = [lambda request: gate.then(agent.model._replies[1](request))(request), *agent.model._replies]
    async with Runner(agent, store=store) as runner:
        await runner.run("pay 5", session_id="s").start()
        handle = await runner.run("well?", **BESIDE).start()
        assert await statuses(runner) == ["running", "queued"]
        gate.open()
        assert (await soon(handle)).output == "re: well?"
        assert await statuses(runner) == ["paused", "completed"]
        with pytest.raises(SessionBusy, match="paused"):
            await runner.run("more", session_id="s")


@pytest.mark.parametrize("clock", ["true", "stopped", "backward"])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
async def test_no_write_is_lost_in_whatever_order_pending_runs_are_approved(store, monkeypatch, order, clock):
    if clock != "true":
        for module in records, state:
            monkeypatch.setattr(module, "now", itertools.count(10**12, -1000 * (clock == "backward")).__next__)
    async with Runner(agent := obedient(refund, spend), store=store) as runner:
        pending = [await with_refund(runner), *[await runner.run(f"refund {n}", **BESIDE) for n in (20, 30)]]
        log = []
        for index in order:
            await runner.run("spend 1", **BESIDE)
            log += [1, 10 * (index + 1)]
            done = await runner.resume(pending[index].run_id, yes(pending[index]))
            assert done.state == (await runner.get_session("s")).state == {"balance": 100 - sum(log), "log": log}
        await runner.prune()
        assert (await runner.run("hi", session_id="s")).state == {"balance": 37, "log": log}
    requests_of(agent)


@pytest.mark.parametrize("prunes", [False, True])
async def test_a_replay_sees_the_earlier_run_as_it_was(store, prunes):
    async with Runner(agent := obedient(refund, quote), store=store) as runner:
        first, second = await with_refund(runner), await runner.run("quote", **BESIDE)
        await runner.resume(first.run_id, yes(first))
        if prunes:
            assert await runner.prune() == 0
        assert (await runner.resume(second.run_id, yes(second))).output == "re: was 100"
        assert "pending" in results_seen(agent)[0]
        assert await runner.prune() == 2


async def test_a_run_that_crashed_before_it_began_replays_what_it_saw_when_it_did(store):
    async def before(name):
        if name == "shared_state":
            raise Crash

    async with Runner(obedient(refund, quote), store=store) as runner:
        first = await with_refund(runner)
        await crash(Runner(runner.root, store=intercepted(store, before)).run("quote", run_id="q", **BESIDE))
        await runner.resume(first.run_id, yes(first))
        second = await runner.resume("q")
        assert (await runner.resume("q", yes(second))).output == "re: was 90"


async def test_a_resumed_run_does_not_see_the_state_of_one_that_is_still_queued(store):
    async with Runner(obedient(refund), store=store) as runner:
        first = await with_refund(runner)
        await runner.run("spend", **BESIDE, state={"balance": 50})
        last = await runner.run("hi", session_id="s", if_busy="queue", state={"balance": 0}).start()
        assert (await runner.resume(first.run_id, yes(first))).output == "re: left 40"
        assert (await soon(last)).state["balance"] == 0


async def test_an_approval_that_comes_while_the_talk_is_running_leaves_a_valid_history(store):
    gate, bank = Gate(), Bank()
    async with Runner(agent := obedient(bank.pay, gate.hold), store=store) as runner:
        paused = await runner.run("pay 5", session_id="s")
        beside = await runner.run("hold", **BESIDE).start()
        await gate.reached()
        await runner.send(paused.run_id, "pay 6")  # Its second call gets an id without knowing of the one beside it.
        again = await runner.resume(paused.run_id, yes(paused))
        await runner.resume(paused.run_id, yes(again))
        gate.open()
        await beside
        await runner.run("now?", session_id="s")
    assert results_seen(agent) == ["paid 5", "paid 6", "passed"]
    ids = [call.id for message in requests_of(agent)[-1].messages for call in message.tool_calls]
    assert len(set(ids)) == 3


@pytest.mark.parametrize("how", ["abandon", "cancel", "replace"])
async def test_ending_the_pending_run_closes_its_call(store, how):
    async with Runner(agent := obedient((bank := Bank()).pay), store=store) as runner:
        paused = await runner.run("pay 5", session_id="s")
        await runner.run("well?", **BESIDE)
        if how != "replace":
            await getattr(runner, how)(paused.run_id)
        await runner.run("forget it", session_id="s", if_busy="replace" if how == "replace" else "error")
        assert await statuses(runner) == ["abandoned", "completed", "completed"]
    assert "not run" in results_seen(agent)[0] and not bank.paid


async def test_a_store_that_fails_at_any_call_leaves_the_approval_open(store):
    for calls in range(7):
        session = {"session_id": f"s{calls}"}
        async with Runner(obedient((bank := Bank()).pay), store=store) as runner:
            paused = await runner.run("pay 5", **session)
            with pytest.raises(Exception, match="down") if calls < 6 else contextlib.nullcontext():
                await Runner(runner.root, store=Outage(store, calls).store).run("hi", **BESIDE | session)
            await runner.resume(paused.run_id, yes(paused))
            assert_valid((await runner.get_session(f"s{calls}")).messages)
            assert bank.paid == [5] and "running" not in await statuses(runner, f"s{calls}")


async def test_between_two_that_are_running_the_last_write_wins_and_appends_survive(store):
    async def slow(ctx: Context) -> str:
        await gate.hold()
        return await spend(1, ctx)

    gate = Gate()
    async with Runner(obedient(refund, slow), store=store) as runner:
        paused = await with_refund(runner)
        beside = await runner.run("slow", **BESIDE).start()
        await gate.reached()
        await runner.resume(paused.run_id, yes(paused))
        gate.open()
        await beside
        state = (await runner.get_session("s")).state
    assert (state["balance"] in (90, 99), sorted(state["log"])) == (True, [1, 10])
