import asyncio
from datetime import timedelta

import pytest

from bide import Context, ModelError, Runner, RunNotFound, SessionNotFound, ToolCall
from bide.runner import Archive
from tests.support import custom, requests_of, results_seen, scripted
from tests.teams import Bank, Gate, asked, pay, resume, run, seen, transfer


async def stored_bytes(store, session_id):
    return b"".join(batch for turn in await store.load_session(session_id) for batch in turn.batches)


async def test_only_completed_and_abandoned_runs_are_pruned_and_the_rest_go_on(store):
    bank, gate, archive = Bank(), Gate(), Archive(store)
    await run(scripted("done"), store, run_id="completed")
    for run_id in "abandoned", "cancelled", "paused":
        paused = await run(payer := bank.payer(), store, run_id=run_id)
    await archive.abandon("abandoned")
    await archive.cancel("cancelled")
    with pytest.raises(ModelError):
        await run(scripted(), store, run_id="failed")

    async with Runner(scripted(gate.then("done")), store=store) as runner:
        running = await runner.run("go", run_id="running").start()
        assert (await archive.prune(timedelta(days=1)), await archive.prune(), await archive.prune()) == (0, 2, 0)
        gate.open()
        assert (await running).output == "done"

    assert {info.run_id for info in await archive.list_runs()} == {"cancelled", "paused", "failed", "running"}
    assert len(await archive.list_sessions()) == 4
    with pytest.raises(RunNotFound):
        await archive.get("completed")
    assert ((await resume(payer, store, paused, True)).output, bank.paid) == ("payer done", [5])


async def test_a_pruned_runs_own_data_is_gone_and_its_session_keeps_messages_and_state(store):
    async def work(ctx: Context, input):
        ctx.state["temp:card"] = await ctx.step("look up", lambda: "private")
        ctx.emit("private")
        ctx.state["draft"] = "private"
        ctx.state["draft"] = ctx.state["user:last"] = input
        ctx.state.setdefault("log", []).append(input)
        ctx.state["unfinished"] = True
        if input == "c":
            del ctx.state["unfinished"]
        return input.upper()

    archive = Archive(store)
    for text in "abc":
        await run(custom(work), store, text, session_id="s", user_id="ann")
    before = await archive.get_session("s")
    assert b"private" in await stored_bytes(store, "s")

    assert await archive.prune() == 3
    after = await archive.get_session("s", user_id="ann")
    assert b"private" not in await stored_bytes(store, "s")
    assert after.state == before.state == {"draft": "c", "user:last": "c", "log": ["a", "b", "c"]}
    assert (after.messages, after.created, after.runs, after.events) == (before.messages, before.created, [], [])
    with pytest.raises(SessionNotFound):
        await run(custom(work), store, session_id="s", user_id="bob")


async def test_a_paused_turn_resumes_unchanged_after_the_earlier_turns_are_pruned(store):
    async def note(ctx: Context, input):
        before = list(ctx.state.setdefault("log", []))
        ctx.state["log"].append(input)
        if input == "c":
            ctx.interrupt("Go on?")
        return before

    for text in "abc":
        result = await run(custom(note), store, text, session_id="s")
    assert await Archive(store).prune() == 2
    result = await resume(custom(note), store, result, "yes")
    assert (result.output, result.state) == (["a", "b"], {"log": ["a", "b", "c"]})


async def test_the_next_turn_has_the_history_and_the_agent_that_it_had_before_the_prune(store):
    bank = Bank()
    billing = scripted([ToolCall("send", {"amount": 1}), pay()], "2", name="billing", tools=[bank.send, bank.pay])
    async with Runner(desk := scripted(transfer("billing"), sub_agents=[billing]), store=store) as runner:
        await runner.abandon((await runner.run("first", session_id="s")).run_id)
        assert await runner.prune() == 1
        assert (await runner.run("second", session_id="s")).output == "2"

    finished, closed = results_seen(billing)
    assert (seen(billing)[0], finished, asked(desk)) == ("first", "paid 1", [1]) and "not run" in closed


async def test_a_session_that_was_created_or_continued_survives_without_a_chosen_name(store):
    agent, archive = scripted("1", "2", "3", "4", instruction="{team}"), Archive(store)
    created = await archive.create_session(state={"team": "ops"})
    continued = await run(agent, store, "first", state={"team": "sales"})
    await run(agent, store, "second", session_id=continued.session_id)
    assert await archive.prune() == 2

    for session in created, continued:
        await run(agent, store, "next", session_id=session.session_id)
    assert [request.instruction for request in requests_of(agent)[2:]] == ["ops", "sales"]
    assert seen(agent) == ["first", "1", "second", "2", "next"]


async def test_two_prunes_at_once_count_each_run_once(store):
    for n in range(5):
        await run(scripted("done"), store, session_id=f"s{n % 2}")
    assert sum(await asyncio.gather(Archive(store).prune(), Archive(store).prune())) == 5
    assert len((await Archive(store).get_session("s0")).messages) == 6
