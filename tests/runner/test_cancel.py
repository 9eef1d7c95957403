import asyncio
import sys
from contextlib import asynccontextmanager
from threading import Event

import pytest

from bide import (
    Agent,
    Context,
    LoopAgent,
    Outcome,
    ParallelAgent,
    Rerun,
    Runner,
    RunNotFound,
    SequentialAgent,
    ToolCall,
    UsageError,
    tool,
)
from bide.runner import Archive
from bide.stores import SQLiteStore
from tests.mock_openai import PATIENCE, MockOpenAI, Raw, chunk, error
from tests.support import custom, events_of, results_seen, scripted
from tests.teams import Bank, Gate, asked, pay, resume, run, soon

HOLD, SEND = ToolCall("hold"), ToolCall("send", {"amount": 1})
SAFE_MODES = ["after_model", "after_tools", "safe_point"]
CANCEL_SCRIPT = """
import asyncio, sys
from bide.runner import Archive

async def main(run_id, when, timeout):
    async with Archive() as archive:
        print(await archive.cancel(run_id, when, float(timeout)), end="")

asyncio.run(main(*sys.argv[1:]))
"""


async def ask_to(cancelling):
    """Make the request, and return the task that waits for its outcome."""
    task = asyncio.ensure_future(cancelling)
    await asyncio.sleep(0)
    return task


async def cancel_at(gate, handle, when="safe_point"):
    """Cancel while the gate holds the run, and then let it go on."""
    await handle.start()
    await gate.reached()
    outcome = await ask_to(handle.cancel(when))
    gate.open()
    return await outcome


async def from_another_process(run_id, when, timeout):
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", CANCEL_SCRIPT, run_id, when, str(timeout), stdout=asyncio.subprocess.PIPE
    )
    return (await process.communicate())[0].decode()


@pytest.fixture(params=["same runner", "another runner", "another process"])
async def owner(request, tmp_path):
    """Gives a runner for a root, and a `cancel` for its run "r", which returns once that runner has heard of it."""
    heard, caller = asyncio.Event(), request.param

    class WatchedStore(SQLiteStore):
        async def stop_requests(self, owners):
            if requests := await super().stop_requests(owners):
                heard.set()
            return requests

    @asynccontextmanager
    async def own(root):
        async def cancel(when, timeout=PATIENCE):
            if caller == "same runner":
                return await ask_to(runner.cancel("r", when, timeout))
            elsewhere = from_another_process if caller == "another process" else other.cancel
            outcome = await ask_to(elsewhere("r", when, timeout))
            await soon(heard.wait())
            return outcome

        async with Runner(root, store=store) as runner, Runner(root) as other:
            yield runner, cancel

    store = WatchedStore(tmp_path / "default.db")
    yield own
    await store.close()


@pytest.mark.parametrize(
    ("during", "when", "calls", "paid"),
    [
        ("model", "after_model", 1, []),
        ("model", "safe_point", 1, []),
        ("model", "after_tools", 1, [1]),
        ("tool", "after_tools", 1, []),
        ("tool", "safe_point", 1, []),
        ("tool", "after_model", 2, []),
    ],
)
async def test_each_safe_mode_stops_where_it_says_and_a_resume_repeats_nothing(owner, during, when, calls, paid):
    gate, bank = Gate(), Bank()
    replies = [gate.then(SEND)] if during == "model" else [HOLD, SEND]
    agent = scripted(*replies, "done", tools=[gate.hold, bank.send])
    async with owner(agent) as (runner, cancel):
        handle = await runner.run("go", run_id="r").start()
        await gate.reached()
        outcome = await cancel(when)
        gate.open()
        assert (await outcome, (await runner.get("r")).status) == ("cancelled", "cancelled")
        assert ((await handle).status, asked(agent), bank.paid) == ("cancelled", [calls], paid)

        assert (await runner.resume("r")).output == "done"
    assert (gate.entered, bank.paid) == (1, [1])


@pytest.mark.parametrize(
    ("when", "timeout", "expected"), [("now", PATIENCE, "cancelled"), ("safe_point", 0.01, "timed_out")]
)
async def test_a_tool_that_is_stopped_now_or_by_the_timeout_has_an_unknown_outcome(owner, when, timeout, expected):
    gate = Gate()
    agent = scripted(HOLD, "done", tools=[gate.hold])
    async with owner(agent) as (runner, cancel):
        await runner.run("go", run_id="r").start()
        await gate.reached()
        assert await (await cancel(when, timeout)) == expected

        [question] = (await runner.resume("r")).interrupts
        assert (question.kind, question.tool) == ("unknown_outcome", "hold")
        assert (await runner.resume("r", {question.id: Outcome("it passed")})).output == "done"
    assert (gate.entered, gate.passed, results_seen(agent)) == (1, 0, ["it passed"])


async def test_a_run_that_ends_by_itself_first_is_reported_as_finished(owner):
    gate = Gate()
    async with owner(scripted(gate.then("done"))) as (runner, cancel):
        handle = await runner.run("go", run_id="r").start()
        await gate.reached()
        outcome = await cancel("safe_point")
        gate.open()
        assert (await outcome, (await handle).output) == ("finished", "done")
        assert (await handle.cancel(), await runner.cancel("r")) == ("finished", "finished")


async def test_cancelling_now_closes_the_stream_and_stores_no_half_reply(store):
    bank, call = Bank(), {"index": 0, "id": "c", "function": {"name": "send", "arguments": '{"amount": 1}'}}
    with MockOpenAI(Raw([chunk(tool_calls=[call]), chunk(content="Half")], then="hang"), "Whole.") as server:
        async with Runner(Agent("agent", model=server.model(), tools=[bank.send]), store=store) as runner:
            handle, events = runner.run("go", run_id="r"), []
            async for event in handle:
                events.append(event)
                if event.type == "text_delta":
                    assert await handle.cancel("now") == "cancelled"
            assert await asyncio.to_thread(server.requests[0].closed.wait, PATIENCE)
            assert (events[-1].type, events[-1].status, events[-1].error) == ("run_end", "cancelled", None)
            assert [message.text for message in (await runner.get("r")).messages] == ["go"]
            assert [message.text for message in (await runner.resume("r")).messages] == ["go", "Whole."]
    assert bank.paid == []


async def test_cancelling_now_ends_the_wait_before_a_retry():
    with MockOpenAI(error(429, headers={"Retry-After": "50"})) as server:
        async with Runner(Agent("agent", model=server.model()), store="memory") as runner:
            handle = runner.run("go")
            await anext(event async for event in handle if event.type == "retry")
            assert await soon(handle.cancel("now")) == "cancelled"
    assert len(server.requests) == 1


async def test_cancelling_now_closes_a_streaming_tool_and_an_idempotent_one_runs_again(store):
    gate, closed = Gate(), []

    @tool(idempotent=True)
    async def tail():
        try:
            yield "a "
            yield await gate.hold()
        finally:
            closed.append(gate.passed)

    agent = scripted(ToolCall("tail"), "done", tools=[tail])
    async with Runner(agent, store=store) as runner:
        assert await cancel_at(gate, runner.run("go", run_id="r"), "now") == "cancelled"
        assert closed == [0]
        await runner.resume("r")
    assert results_seen(agent) == ["a passed"]


async def test_cancelling_now_waits_for_a_sync_tool_and_keeps_its_result(store):
    began, go_on, calls = Event(), Event(), []

    def wire() -> str:
        began.set()
        calls.append(go_on.wait(PATIENCE))
        return "wired"

    agent = scripted(ToolCall("wire"), "done", tools=[wire])
    async with Runner(agent, store=store) as runner:
        handle = await runner.run("go", run_id="r").start()
        await asyncio.to_thread(began.wait, PATIENCE)
        outcome = await ask_to(handle.cancel("now"))
        assert (await runner.get("r")).status == "running"
        go_on.set()
        assert (await outcome, asked(agent)) == ("cancelled", [1])
        await runner.resume("r")
    assert (calls, results_seen(agent)) == ([True], ["wired"])


async def test_cancelling_now_keeps_the_calls_of_the_batch_that_had_finished(store):
    gate, bank = Gate(), Bank()
    agent = scripted([HOLD, SEND], "done", tools=[gate.hold, bank.send])
    async with Runner(agent, store=store) as runner:
        handle = runner.run("go")
        await anext(event async for event in handle if event.type == "tool_end")
        await handle.cancel("now")
    gate.open()
    await resume(agent, store, await resume(agent, store, await handle), Rerun())
    assert (bank.paid, results_seen(agent)) == ([1], ["passed", "paid 1"])


async def test_code_that_swallows_a_cancel_takes_no_further_step(store):
    gate, bank = Gate(), Bank()

    async def stubborn(ctx: Context, input):
        try:
            await ctx.step("wait", gate.hold, idempotent=True)
        except BaseException:
            await ctx.step("refund", bank.send, -1)
        return "done"

    async with Runner(custom(stubborn), store=store) as runner:
        assert await cancel_at(gate, runner.run("go", run_id="r"), "now") == "cancelled"
        assert (await runner.resume("r")).output == "done"
    assert bank.paid == []


@pytest.mark.parametrize(("later", "expected"), [({"timeout": 0.01}, "timed_out"), ({"when": "now"}, "cancelled")])
@pytest.mark.parametrize("order", [1, -1], ids=["tighter last", "tighter first"])
async def test_repeated_requests_only_tighten(later, expected, order):
    gate = Gate()
    async with Runner(scripted(HOLD, tools=[gate.hold]), store="memory") as runner:
        handle = await runner.run("go").start()
        await gate.reached()
        outcomes = await soon(
            asyncio.gather(*(handle.cancel(**options) for options in [{"timeout": None}, later][::order]))
        )
    assert (outcomes, gate.passed) == ([expected] * 2, 0)


async def test_a_looser_request_from_elsewhere_does_not_replace_a_tighter_one(store):
    gate = Gate()
    async with Runner(scripted(HOLD, tools=[gate.hold]), store=store) as runner:
        handle = await runner.run("go", run_id="r").start()
        await gate.reached()
        await store.request_stop("r", "safe_point")
        await store.request_stop("r", "after_model")
        owner = handle._control.execution.owner
        assert await store.stop_requests([owner]) == {owner: "safe_point"}


@pytest.mark.parametrize("when", SAFE_MODES)
@pytest.mark.parametrize(
    "root_of",
    [
        lambda first, second: SequentialAgent("root", [first, second]),
        lambda first, second: LoopAgent("root", [first, second], max_iterations=1),
        lambda first, second: SequentialAgent("root", [first, ParallelAgent("fork", [second, scripted("x")])]),
    ],
    ids=["sequence", "loop", "parallel"],
)
async def test_workflows_stop_between_their_children(root_of, when):
    gate = Gate()
    first, second = scripted(gate.then("1"), name="first"), scripted("2", name="second")
    async with Runner(root_of(first, second), store="memory") as runner:
        assert await cancel_at(gate, runner.run("go", run_id="r"), when) == "cancelled"
        assert asked(first, second) == [1, 0]
        assert ((await runner.resume("r")).status, asked(first, second)) == ("completed", [1, 1])


async def test_each_nested_agent_stops_at_its_own_safe_point_and_resumes_there(store):
    in_tool, in_model, bank = Gate(), Gate(), Bank()
    inner = scripted(HOLD, "inner done", name="inner", description="Helps.", tools=[in_tool.hold])
    outer = scripted(ToolCall("inner", {"request": "go"}), "outer done", name="outer", tools=[inner.as_tool()])
    beside = scripted(in_model.then(SEND), "beside done", name="beside", tools=[bank.send])
    async with Runner(ParallelAgent("root", [outer, beside]), store=store) as runner:
        handle = await runner.run("go", run_id="r").start()
        await in_tool.reached()
        await in_model.reached()
        outcome = await ask_to(handle.cancel())
        in_tool.open()
        in_model.open()
        assert (await outcome, asked(outer, inner, beside), bank.paid) == ("cancelled", [1, 1, 1], [])
        assert (await runner.resume("r")).output == {"outer": "outer done", "beside": "beside done"}
    assert (in_tool.entered, bank.paid) == (1, [1])


async def test_a_custom_agent_stops_before_its_next_step_or_item(store):
    gate, bank = Gate(), Bank()

    async def item(ctx: Context, amount: int) -> str:
        await ctx.step("check", gate.hold)
        return await ctx.step("pay", bank.send, amount)

    async with Runner(custom(lambda ctx, input: ctx.map(item, [1, 2], concurrency=1)), store=store) as runner:
        assert await cancel_at(gate, runner.run("go", run_id="r")) == "cancelled"
        assert (gate.passed, bank.paid) == (1, [])
        assert (await runner.resume("r")).output == ["paid 1", "paid 2"]
    assert gate.entered == 2


@pytest.mark.parametrize("when", ["now", *SAFE_MODES])
async def test_an_endless_loop_that_never_waits_can_be_cancelled(when):
    async def spin(ctx: Context, input): ...

    async with Runner(LoopAgent("loop", [custom(spin)], max_iterations=None), store="memory") as runner:
        handle = runner.run("go")
        await anext(event async for event in handle if event.type == "agent_end")
        assert await handle.cancel(when) == "cancelled"


async def test_a_pause_that_is_raised_during_a_cancel_shows_up_again_on_resume(store):
    gate, bank = Gate(), Bank()
    agent = scripted(gate.then(pay()), "done", tools=[bank.pay])
    async with Runner(agent, store=store) as runner:
        assert await cancel_at(gate, runner.run("go", run_id="r"), "after_tools") == "cancelled"
        paused = await runner.resume("r")
    assert (paused.status, bank.paid) == ("paused", [])
    assert ((await resume(agent, store, paused, True)).output, bank.paid) == ("done", [5])


@pytest.mark.parametrize("when", ["now", "safe_point"])
async def test_an_approval_survives_a_cancel_that_comes_before_its_call(store, when):
    bank = Bank()
    paused = await run(agent := bank.payer(), store)
    async with Runner(agent, store=store) as runner:
        assert await runner.resume(paused.run_id, {paused.interrupts[0].id: True}).cancel(when) == "cancelled"
        assert bank.paid == []
        assert ((await runner.resume(paused.run_id)).output, bank.paid) == ("payer done", [5])


async def test_a_paused_run_can_be_cancelled_without_its_code_and_still_be_resumed(store):
    bank = Bank()
    paused = await run(agent := bank.payer(), store)
    assert await Archive(store).cancel(paused.run_id) == "cancelled"
    assert (await Archive(store).get(paused.run_id)).status == "cancelled"
    assert (await resume(agent, store, paused)).interrupts == paused.interrupts


@pytest.mark.parametrize("how", ["task", "runner"])
async def test_cancelling_the_awaiting_task_or_closing_the_runner_cancels_now(store, how):
    gate = Gate()
    runner = Runner(scripted(HOLD, tools=[gate.hold]), store=store)
    waiting = asyncio.ensure_future(runner.run("go", run_id="r"))
    await gate.reached()
    if how == "task":
        waiting.cancel()
        with pytest.raises(asyncio.CancelledError):
            await waiting
    else:
        await runner.close()
        assert (await waiting).status == "cancelled"
    assert ((await runner.get("r")).status, gate.passed) == ("cancelled", 0)


async def test_a_cancel_stops_only_its_own_run(store):
    gate = Gate()
    async with Runner(scripted(gate.then("done"), gate.then("done")), store=store) as runner:
        first, second = await runner.run("1").start(), await runner.run("2").start()
        await Archive(store).cancel(first.run_id, "now")
        gate.open()
        assert [(await handle).status for handle in (first, second)] == ["cancelled", "completed"]


async def test_a_listener_can_cancel_its_own_run():
    gate = Gate()

    async def budget(event):
        if event.type == "model_start":
            await runner.cancel(event.run_id, "now")

    async with Runner(scripted(gate.then("done")), store="memory", listeners=[budget]) as runner:
        events = await soon(events_of(runner.run("go")))
    assert events[-1].status == "cancelled"


async def test_an_unknown_run_or_mode_is_refused(store):
    async with Runner(scripted("done"), store=store) as runner:
        with pytest.raises(RunNotFound):
            await runner.cancel("nothing")
        with pytest.raises(UsageError, match="safe_point"):
            await runner.run("go").cancel("soon")
