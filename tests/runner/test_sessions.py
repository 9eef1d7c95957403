import asyncio
import sys
from asyncio.subprocess import PIPE

import pytest

from bide import (
    Context,
    ModelError,
    RunBusy,
    RunExists,
    RunFinished,
    Runner,
    RunNotFound,
    SessionBusy,
    SessionExists,
    SessionNotFound,
    ToolCall,
    UsageError,
)
from bide.runner import Archive
from tests.support import Crash, custom, requests_of, results_seen, scripted
from tests.teams import Bank, Gate, asked, pay, resume, run, seen, soon

SEND = ToolCall("send", {"amount": 1})
RACING_TURN = """
import asyncio, sys
from bide import Agent, Runner, SessionBusy
from bide.testing import ScriptedModel

async def reply(request):
    print("won", flush=True)
    await asyncio.to_thread(input)
    return "answer " + sys.argv[1]

runner = Runner(Agent("agent", model=ScriptedModel(reply)))
print("ready", flush=True)
input()
try:
    runner.run_sync("question " + sys.argv[1], session_id="s")
except SessionBusy:
    print("busy")
"""


def texts(holder):
    return [message.text for message in holder.messages]


async def test_runs_of_one_session_are_one_conversation_with_one_state(store):
    agent = scripted("1", "2", "3", instruction="{last?}", output_key="last")
    first = await run(agent, store, "first", state={"team": "ops"})
    second = await run(agent, store, "second", session_id=first.session_id, state={"desk": 4})
    assert (seen(agent), requests_of(agent)[1].instruction) == (["first", "1", "second"], "1")
    assert (texts(second), second.state) == (["second", "2"], {"team": "ops", "desk": 4, "last": "2"})
    assert texts(await Archive(store).get_session(first.session_id)) == ["first", "1", "second", "2"]

    stranger = await run(agent, store, "third")
    assert (seen(agent), stranger.state) == (["third"], {"last": "3"})


async def test_a_paused_turn_resumes_with_the_sessions_history_and_state(store):
    bank = Bank()
    agent = scripted("1", pay(), "2", tools=[bank.pay], instruction="{team}")
    await run(agent, store, "first", session_id="s", state={"team": "ops"})
    await resume(agent, store, await run(agent, store, "second", session_id="s"), True)
    assert (seen(agent), requests_of(agent)[-1].instruction) == (["first", "1", "second", "", "paid 5"], "ops")


async def test_a_session_can_be_created_with_state_read_listed_and_deleted(store):
    async with Runner(scripted("1", instruction="{team}"), store=store) as runner:
        generated = await runner.create_session(user_id="ann")
        await runner.create_session("s", user_id="ann", state={"team": "ops"})
        await runner.create_session("other", user_id="bob")
        result = await runner.run("first", session_id="s", user_id="ann")

        session = await runner.get_session("s", user_id="ann")
        assert (session.user_id, session.state, texts(session)) == ("ann", {"team": "ops"}, ["first", "1"])
        assert [info.run_id for info in session.runs] == [info.run_id for info in await runner.list_runs()]
        assert [info.session_id for info in await runner.list_sessions(user_id="ann")] == ["s", generated.session_id]

        await runner.delete_session("s", user_id="ann")
        with pytest.raises(SessionNotFound):
            await runner.get_session("s")
        with pytest.raises(RunNotFound):
            await runner.get(result.run_id)
        assert (await runner.create_session("s")).state == {}


async def test_a_duplicate_session_id_is_refused_and_changes_nothing(store):
    await run(scripted("1"), store, session_id="s", state={"app:rate": 1})
    with pytest.raises(SessionExists):
        await Archive(store).create_session("s", state={"app:rate": 2})
    assert (await Archive(store).get_session("s")).state == {"app:rate": 1}


async def test_another_users_session_can_not_be_read_deleted_continued_or_replaced(store):
    async with Runner(Bank().payer(), store=store) as runner:
        paused = await runner.run("go", session_id="s", user_id="ann")
        for attempt in (
            lambda: runner.get_session("s", user_id="bob"),
            lambda: runner.delete_session("s", user_id="bob"),
            lambda: runner.run("hi", session_id="s", user_id="bob", if_busy="replace"),
            lambda: runner.run("hi", session_id="s", if_busy="replace"),
        ):
            with pytest.raises(SessionNotFound):
                await attempt()
        assert await runner.get(paused.run_id) == paused


async def test_a_read_can_ask_for_the_last_events_or_those_since_a_time(store):
    async with Runner(scripted("1", "2"), store=store) as runner:
        for text in "first", "second":
            await runner.run(text, session_id="s")
        events = (await runner.get_session("s")).events
        assert [event.message.text for event in events if event.type == "message"] == ["1", "2"]
        assert (await runner.get_session("s", last=3)).events == events[-3:]
        assert (await runner.get_session("s", last=0)).events == []
        since = events[-1].time
        assert (await runner.get_session("s", since=since)).events == [e for e in events if e.time >= since]


async def test_a_deleted_sessions_approval_can_not_be_used_and_a_running_session_is_not_deleted(store):
    gate, bank = Gate(), Bank()
    async with Runner(agent := scripted(gate.then(pay()), tools=[bank.pay]), store=store) as runner:
        handle = await runner.run("go", session_id="s").start()
        with pytest.raises(SessionBusy):
            await runner.delete_session("s")
        gate.open()
        paused = await handle
        await runner.delete_session("s")
    with pytest.raises(RunNotFound):
        await resume(agent, store, paused, True)


async def test_a_new_message_is_refused_while_an_approval_is_open_and_the_pause_stays_intact(store):
    bank = Bank()
    paused = await run(agent := bank.payer(), store, session_id="s", run_id="po-1")
    with pytest.raises(SessionBusy, match="po-1"):
        await run(agent, store, "hello?", session_id="s", state={"app:rate": 1})
    result = await resume(agent, store, paused, True)
    assert (result.state, bank.paid, seen(agent)) == ({}, [5], ["go", "", "paid 5"])


@pytest.mark.parametrize("how", ["replace", "abandon"])
async def test_a_closed_approval_never_runs_the_model_is_told_and_a_late_answer_is_refused(store, how):
    bank = Bank()
    agent = scripted([pay(), SEND], "new answer", tools=[bank.pay, bank.send])
    async with Runner(agent, store=store) as runner:
        paused = await runner.run("go", session_id="s", state={"temp:x": 1, "kept": 1})
        if how == "abandon":
            await runner.abandon(paused.run_id)
        result = await runner.run("never mind", session_id="s", if_busy="error" if how == "abandon" else "replace")
        old = await runner.get(paused.run_id)
    with pytest.raises(RunFinished, match="abandoned"):
        await resume(agent, store, paused, True)

    closed, finished = results_seen(agent)
    assert "not run" in closed and (finished, bank.paid) == ("paid 1", [1])
    assert (old.status, old.interrupts, result.output, result.state) == ("abandoned", [], "new answer", {"kept": 1})


async def test_a_replaced_agent_tool_that_had_paid_is_not_reported_as_not_run(store):
    bank = Bank()
    inner = scripted(SEND, pay(), name="inner", description="Pays.", tools=[bank.send, bank.pay])
    agent = scripted(ToolCall("inner", {"request": "go"}), "new answer", tools=[inner.as_tool()])
    for text in "go", "never mind":
        await run(agent, store, text, session_id="s", if_busy="replace")
    assert "may or may not have taken effect" in results_seen(agent)[0]


@pytest.mark.parametrize(("when", "told"), [("after_model", "not run"), ("now", "may or may not have taken effect")])
async def test_a_new_message_abandons_a_cancelled_run_and_closes_its_open_call(store, when, told):
    gate, call = Gate(), ToolCall("hold")
    agent = scripted(call if when == "now" else gate.then(call), "new answer", tools=[gate.hold])
    async with Runner(agent, store=store) as runner:
        handle = await runner.run("go", session_id="s").start()
        await gate.reached()
        if when == "after_model":
            asyncio.get_running_loop().call_soon(gate.open)
        await handle.cancel(when)
        assert (await runner.run("next", session_id="s")).output == "new answer"
        assert (await runner.get(handle.run_id)).status == "abandoned"
    assert told in results_seen(agent)[0] and gate.entered == 1


async def test_a_new_message_abandons_a_failed_run_and_keeps_its_finished_steps(store):
    agent = scripted(SEND, ModelError("down"), "new answer", tools=[Bank().send])
    async with Runner(agent, store=store) as runner:
        with pytest.raises(ModelError):
            await runner.run("go", session_id="s", run_id="r")
        await runner.run("next", session_id="s")
        with pytest.raises(RunFinished):
            await runner.resume("r")
    assert seen(agent) == ["go", "", "paid 1", "next"]


async def test_a_crashed_run_holds_its_session_until_it_is_replaced(store):
    async def send(amount: int) -> str:
        raise Crash

    agent = scripted(SEND, "new answer", tools=[send])
    with pytest.raises(Crash):
        await run(agent, store, session_id="s")
    with pytest.raises(SessionBusy, match="crashed"):
        await run(agent, store, "next", session_id="s")
    await run(agent, store, "next", session_id="s", if_busy="replace")
    assert "interrupted" in results_seen(agent)[0]


async def test_replacing_a_running_run_lets_its_tool_finish_first(store):
    gate = Gate()
    agent = scripted(ToolCall("hold"), "new answer", tools=[gate.hold])
    async with Runner(agent, store=store) as runner:
        old = await runner.run("go", session_id="s").start()
        await gate.reached()
        with pytest.raises(SessionBusy, match=old.run_id):
            await runner.run("next", session_id="s")

        cancel = runner.cancel

        def cancel_then_open(*arguments):
            asyncio.get_running_loop().call_soon(gate.open)
            return cancel(*arguments)

        runner.cancel = cancel_then_open
        assert (await runner.run("next", session_id="s", if_busy="replace")).output == "new answer"
        assert ((await old).status, (await runner.get(old.run_id)).status) == ("cancelled", "abandoned")
    assert seen(agent) == ["go", "", "passed", "next"]


async def test_a_replacing_request_that_is_refused_abandons_nothing(store):
    async with Runner(Bank().payer(), store=store) as runner:
        paused = await runner.run("go", session_id="s", run_id="r")
        for error, options in (RunExists, {"run_id": "r"}), (UsageError, {"state": {"user:name": "Ann"}}):
            with pytest.raises(error):
                await runner.run("go", session_id="s", if_busy="replace", **options)
        assert await runner.get("r") == paused


async def test_abandoning_twice_is_harmless_and_a_completed_or_unknown_run_is_refused(store):
    paused, completed = await run(Bank().payer(), store), await run(scripted("done"), store)
    archive = Archive(store)
    for _ in range(2):
        await archive.abandon(paused.run_id)
    with pytest.raises(RunFinished):
        await archive.abandon(completed.run_id)
    with pytest.raises(RunNotFound):
        await archive.abandon("nothing")
    assert [info.status for info in await archive.list_runs()] == ["completed", "abandoned"]


@pytest.mark.parametrize("head_start", range(4))
async def test_an_approval_that_races_with_an_abandon_never_pays_after_it(store, head_start):
    bank = Bank()
    paused = await run(agent := bank.payer(), store)

    async def abandon():
        for _ in range(head_start):
            await asyncio.sleep(0)
        await Archive(store).abandon(paused.run_id)
        return list(bank.paid)

    _, paid_by_then = await asyncio.gather(resume(agent, store, paused, True), abandon(), return_exceptions=True)
    stored = await Archive(store).get(paused.run_id)
    assert (stored.status, bank.paid) == (
        ("completed", [5]) if isinstance(paid_by_then, RunBusy | RunFinished) else ("abandoned", paid_by_then)
    )


async def test_of_turns_that_start_at_once_one_runs_and_the_rest_are_refused(store):
    gate = Gate()
    async with Runner(agent := scripted(gate.then("1")), store=store) as runner:
        starts = [runner.run(str(n), session_id="s").start() for n in range(8)]
        outcomes = await asyncio.gather(*starts, return_exceptions=True)
        gate.open()
        [winner] = [outcome for outcome in outcomes if not isinstance(outcome, SessionBusy)]
        assert texts(await winner) == texts(await runner.get_session("s"))
    assert asked(agent) == [1]


async def test_of_two_processes_that_start_a_turn_at_once_one_is_refused():
    async def next_lines():
        return [(await soon(process.stdout.readline())).decode().strip() for process in processes]

    processes = [
        await asyncio.create_subprocess_exec(sys.executable, "-c", RACING_TURN, name, stdin=PIPE, stdout=PIPE)
        for name in "01"
    ]
    try:
        await next_lines()
        for process in processes:
            process.stdin.write(b"\n")
        said = await next_lines()
    finally:
        await asyncio.gather(*(process.communicate(b"\n") for process in processes))

    assert sorted(said) == ["busy", "won"]
    async with Runner(agent := scripted("ok")) as runner:
        await runner.run("next", session_id="s")
    assert seen(agent) == [f"question {said.index('won')}", f"answer {said.index('won')}", "next"]


async def test_a_turn_reads_its_session_once(store, monkeypatch):
    reads = []

    def counted(name):
        read = getattr(store, name)
        monkeypatch.setattr(store, name, lambda *arguments: reads.append(name) or read(*arguments))

    async def echo(ctx: Context, input):
        return input

    for _ in range(5):
        await run(custom(echo), store, session_id="s")
    counted("load")
    counted("load_session")
    await run(custom(echo), store, session_id="s")
    assert reads == ["load_session"]
