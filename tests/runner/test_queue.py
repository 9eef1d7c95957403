"""Runs that wait for their turn in a session, and callers that start one at the same time."""

import asyncio
import itertools

import pytest

from bide import Context, RunExists, Runner, RunNotFound, SessionBusy, StoreError
from bide.runner import following
from tests.runner.props import (
    Outage,
    held_at,
    intercepted,
    meeting,
    no_task_left,
    obedient,
    reaches,
    statuses,
    talk,
    yes,
)
from tests.support import requests_of
from tests.teams import Bank, Gate, soon

pytestmark = pytest.mark.usefixtures("hurried")


async def queue(runner, text, **options):
    return await runner.run(text, run_id=text, session_id="s", if_busy="queue", **options).start()


async def test_queued_runs_go_one_at_a_time_in_order_and_each_sees_those_before(store):
    gate = Gate()
    async with no_task_left(), Runner(agent := obedient(gate.hold), store=store) as runner:
        handles = [await queue(runner, text) for text in ("hold", "b", "c", "d")]
        assert await statuses(runner) == ["running", "queued", "queued", "queued"]
        gate.open()
        assert [(await soon(handle)).output for handle in handles] == ["re: passed", "re: b", "re: c", "re: d"]
    assert [message.text for message in requests_of(agent)[-1].messages][3:] == [
        *("re: passed", "b", "re: b", "c", "re: c", "d")
    ]


async def test_queued_runs_survive_a_restart_and_two_recovering_runners_keep_their_order(store):
    async with no_task_left(), Runner(obedient(Bank().pay), store=store) as runner:
        paused = await runner.run("pay 5", session_id="s")
        handles = [await queue(runner, text) for text in "bcd"]
    assert [(await handle).status for handle in handles] == ["queued"] * 3
    agent = obedient(Bank().pay)
    async with Runner(agent, store=store, recover=True) as one, Runner(agent, store=store, recover=True):
        await one.resume(paused.run_id, yes(paused))
        await reaches(one, "d", "completed")
        assert await talk(one) == ["pay 5", "paid 5", "re: paid 5", "b", "re: b", "c", "re: c", "d", "re: d"]
    assert len(requests_of(agent)) == 4


async def test_a_watcher_of_a_queued_run_sees_each_stored_event_once_and_the_deltas(store):
    gate = Gate()
    async with Runner(obedient(gate.hold), store=store) as runner:
        await queue(runner, "hold")
        feed = aiter(await queue(runner, "b"))
        gate.open()
        events = [event async for event in feed]
        assert [event for event in events if hasattr(event, "seq")] == [e async for e in runner.events("b")]
    types = [event.type for event in events]
    assert (types.count("run_start"), types.count("run_end"), "text_delta" in types) == (1, 1, True)


async def test_recovery_leaves_a_queued_run_to_the_handle_that_has_its_deps(store):
    async def whose(ctx: Context) -> str:
        return ctx.deps

    async def before(name):
        if name == "due_runs" and gate.passed and next(sweeps) == 8:
            slow.open()
        if name == "list_runs" and not slow.entered:  # The handle's first look at its session.
            await slow.hold()

    sweeps, gate, slow = itertools.count(), Gate(), Gate()
    agent = obedient(gate.hold, whose)
    async with Runner(agent, store=intercepted(store, before), deps="the app's", recover=True) as runner:
        await queue(runner, "hold")
        handle = await queue(runner, "whose", deps="the caller's")
        await slow.reached()
        gate.open()
        assert (await soon(handle)).output == "re: the caller's"


async def test_a_handle_follows_its_run_when_another_process_takes_the_turn(store):
    blind = Gate()
    async with Runner(obedient(Bank().pay), store=store) as other:
        paused = await other.run("pay 5", session_id="s")
        async with Runner(agent := obedient(), store=held_at(store, "list_runs", blind)) as runner:
            handle = await queue(runner, "b")
            assert await other.advance("b") is None
            await other.resume(paused.run_id, yes(paused))
            assert (await other.advance("b")).output == "re: b"
            blind.open()
            assert ((await soon(handle)).output, requests_of(agent)) == ("re: b", [])


@pytest.mark.parametrize("how", ["handle", "cancel", "abandon", "awaiter"])
async def test_a_queued_run_that_is_stopped_never_executes_and_holds_nobody_up(store, how):
    gate = Gate()
    async with Runner(agent := obedient(gate.hold), store=store) as runner:
        _, b, c = [await queue(runner, text) for text in ("hold", "b", "c")]
        if how == "awaiter":
            task = asyncio.ensure_future(b)
            await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
        else:
            await (b.cancel() if how == "handle" else getattr(runner, how)("b"))
        assert (await soon(b)).status == ("abandoned" if how == "abandon" else "cancelled")
        assert (await statuses(runner))[::2] == ["running", "queued"]
        gate.open()
        assert (await soon(c)).output == "re: c"
        assert await statuses(runner) == ["completed", "abandoned", "completed"]
    assert len(requests_of(agent)) == 3


async def test_a_queued_run_that_was_cancelled_is_resumed_into_its_old_place(store):
    gate = Gate()
    async with Runner(obedient(gate.hold), store=store) as runner:
        _, b, c = [await queue(runner, text) for text in ("hold", "b", "c")]
        await b.cancel()
        await runner.resume("b").start()
        assert await statuses(runner) == ["running", "queued", "queued"]
        gate.open()
        await soon(c)
        assert (await talk(runner))[3:] == ["b", "re: b", "c", "re: c"]


async def test_replace_ends_the_whole_queue(store):
    async with Runner(agent := obedient(Bank().pay), store=store) as runner:
        await runner.run("pay 5", session_id="s")
        handles = [await queue(runner, text) for text in "bc"]
        with pytest.raises(SessionBusy):
            await runner.run("d", session_id="s")
        await runner.run("d", session_id="s", if_busy="replace")
        assert [(await soon(handle)).status for handle in handles] == ["abandoned"] * 2
        assert await statuses(runner) == ["abandoned"] * 3 + ["completed"]
    assert len(requests_of(agent)) == 2


async def test_a_run_that_is_pruned_as_it_is_replaced_does_not_fail_the_new_one(store):
    async def prune_first(name):
        if name == "load":
            await runner.prune()

    async with Runner(obedient(Bank().pay), store=store) as runner:
        await runner.run("pay 5", session_id="s")
        async with Runner(runner.root, store=intercepted(store, prune_first)) as other:
            assert (await other.run("b", session_id="s", if_busy="replace")).output == "re: b"


async def test_pruning_leaves_a_queue_alone_and_deleting_the_session_ends_it(store):
    async with Runner(obedient(Bank().pay), store=store) as runner:
        await runner.run("a", session_id="s")
        await runner.run("pay 5", session_id="s")
        handle = await queue(runner, "b")
        assert (await runner.prune(), await runner.prune_sessions()) == (1, 0)
        assert await statuses(runner) == ["paused", "queued"]
        await runner.delete_session("s")
        with pytest.raises(RunNotFound):
            await soon(handle)


async def test_a_request_that_is_sent_twice_is_queued_once(store):
    async with Runner(obedient(Bank().pay), store=store) as runner:
        await runner.run("pay 5", session_id="s")
        await queue(runner, "b")
        with pytest.raises(RunExists):
            await queue(runner, "b")


async def test_waiting_behind_a_paused_run_does_not_read_the_session_again_and_again(store):
    outage = Outage(store)
    async with Runner(obedient(Bank().pay), store=outage.store) as runner:
        await runner.run("pay 5", session_id="s")
        await queue(runner, "b")
        outage.calls.clear()
        assert await runner.advance("b") is None
        assert "load_session" not in outage.calls


@pytest.mark.parametrize("earlier", [None, "completed", "paused", "cancelled"])
@pytest.mark.parametrize("if_busy", ["error", "queue", "replace", "alongside"])
async def test_two_processes_start_a_turn_at_once(store, if_busy, earlier):
    runner = Runner(obedient(Bank().pay), store=store)
    if earlier:
        first = await runner.run("hi" if earlier == "completed" else "pay 5", session_id="s")
    if earlier == "cancelled":
        await runner.cancel(first.run_id)
    gate, agents = Gate(), [obedient(), obedient()]
    for agent in agents:  # Whoever wins is still running when the other one comes.
        agent.model._replies = [gate.then("done")]
    one, two = [Runner(agent, store=each) for agent, each in zip(agents, meeting(store, "create"), strict=True)]
    async with no_task_left(), one, two:
        handles = [each.run(text, session_id="s", if_busy=if_busy) for each, text in [(one, "x"), (two, "y")]]
        starts = [asyncio.ensure_future(handle.start()) for handle in handles]
        await soon(asyncio.wait(starts, return_when="FIRST_COMPLETED" if if_busy == "replace" else "ALL_COMPLETED"))
        assert (await statuses(runner)).count("running") <= 1
        if (earlier, if_busy) == ("paused", "queue"):
            await runner.resume(first.run_id, yes(first))
        gate.open()
        errors = [each for each in await asyncio.gather(*starts, return_exceptions=True) if isinstance(each, Exception)]
        await soon(asyncio.gather(*handles, return_exceptions=True))
    refused = 0 if if_busy != "error" else 2 if earlier == "paused" else 1
    assert [type(error) for error in errors] == [SessionBusy] * refused
    session = await runner.get_session("s")
    requests = [request for agent in agents for request in requests_of(agent)]
    order = [event.run_id for event in session.events]
    assert order == sorted(order, key=[run.run_id for run in session.runs].index)
    if if_busy in ("queue", "alongside"):
        assert (await talk(runner))[-4:] in (["x", "done", "y", "done"], ["y", "done", "x", "done"])
        assert sorted([message.text for message in each.messages].count("done") for each in requests) == [0, 1]
    if if_busy == "replace":
        assert (await statuses(runner))[-2:] in (["abandoned", "completed"], ["completed", "completed"])


async def test_a_queued_run_sits_out_a_restart_of_the_store(store):
    for calls in range(5):
        outage, session = Outage(store), {"session_id": f"s{calls}"}
        async with Runner(obedient(Bank().pay), store=store) as other, Runner(obedient(), store=outage.store) as runner:
            paused = await other.run("pay 5", **session)
            handle = await runner.run("b", if_busy="queue", **session).start()
            outage.after = calls
            await soon(outage.struck.wait())
            outage.after = None
            await other.resume(paused.run_id, yes(paused))
            assert (await soon(handle)).output == "re: b"


@pytest.mark.parametrize("gives_up", [False, True])
async def test_an_outage_holds_up_neither_closing_nor_for_ever_an_awaiter(store, monkeypatch, gives_up):
    monkeypatch.setattr(following, "OUTAGE_SECONDS", 0 if gives_up else 60)
    outage = Outage(store)
    runner = Runner(obedient(Bank().pay), store=outage.store)
    await runner.run("pay 5", session_id="s")
    handle = await queue(runner, "b")
    outage.after = 0
    await soon(outage.struck.wait())
    if not gives_up:
        await soon(runner.close())
    with pytest.raises(StoreError):
        await soon(handle)
    assert (await store.load("b")).info.status == "queued"


async def test_a_plain_run_makes_no_store_call_for_any_of_this(store):
    outage = Outage(store)
    async with Runner(obedient(), store=outage.store) as runner:
        await runner.run("hi")
    assert outage.calls == ["create", "shared_state", "append", "append"]
