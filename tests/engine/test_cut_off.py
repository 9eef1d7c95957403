"""Effects that a timeout, an error or a mismatch beside them cuts across are neither repeated nor hidden."""

import asyncio
import threading
from pathlib import Path

import pytest

from bide import Context, OutcomeUnknown, ParallelAgent, ReplayMismatch, Runner, ToolCall, UsageError, tool
from tests.engine.test_commits import WatchedStore
from tests.support import answer, custom, scripted


async def test_a_mismatch_in_one_branch_lets_a_payment_in_another_finish() -> None:
    paid, mismatched, step_name = [], asyncio.Event(), ["old"]

    @tool(confirm=True)
    async def pay(ctx: Context) -> None:
        paid.append(1)
        await mismatched.wait()
        ctx.state["paid"] = True

    async def other(ctx: Context, input: str) -> None:
        while step_name == ["new"] and not paid:
            await asyncio.sleep(0)
        try:
            await ctx.step(step_name[0], lambda: None)
        finally:
            if paid:
                mismatched.set()
        ctx.interrupt("?")

    root = ParallelAgent("both", [scripted(ToolCall("pay"), "done", tools=[pay]), custom(other)])
    async with Runner(root, store="memory") as runner:
        paused, step_name[0] = await runner.run("go", run_id="r"), "new"
        with pytest.raises(ReplayMismatch):
            await runner.resume("r", {each.id: True for each in paused.interrupts})
        step_name[0] = "old"
        assert ((await runner.resume("r")).state, paid) == ({"paid": True}, [1])


async def test_a_step_whose_timeout_failed_the_run_has_an_unknown_outcome() -> None:
    paid = []

    async def run(ctx: Context, input: str) -> None:
        async def pay() -> None:
            paid.append(1)
            deadline.reschedule(0)
            await asyncio.Event().wait()

        try:
            async with asyncio.timeout(None) as deadline:
                await ctx.step("pay", pay)
        finally:
            await ctx.step("log", lambda: None)

    async with Runner(custom(run), store="memory") as runner:
        with pytest.raises(TimeoutError):
            await runner.run("go", run_id="r")
        assert ([each.kind for each in (await runner.resume("r")).interrupts], paid) == (["unknown_outcome"], [1])


async def test_a_timeout_during_a_steps_commit_is_a_timeout_on_replay_too() -> None:
    deadlines = []

    def expire(batch) -> None:
        if b"receipt" in batch.records and deadlines:
            deadlines.pop().reschedule(0)

    async def run(ctx: Context, input: str) -> str:
        try:
            async with asyncio.timeout(None) as deadline:
                deadlines.append(deadline) if not store.written.count(b"receipt") else None
                await ctx.step("pay", lambda: "receipt")
        except TimeoutError:
            await ctx.step("fallback", lambda: None)
            return ctx.interrupt("?", str)
        return "in time"

    store = WatchedStore(before=expire)
    runner = Runner(custom(run), store=store)
    assert (await answer(runner, await runner.run("go"), "late")).output == "late"


async def test_a_deadline_that_passes_during_a_sync_step_still_stops_what_follows() -> None:
    done, cancelled = [], threading.Event()

    async def run(ctx: Context, input: str) -> None:
        loop = asyncio.get_running_loop()

        def slow() -> None:
            loop.call_soon_threadsafe(deadline.reschedule, 0)
            loop.call_soon_threadsafe(loop.call_soon, cancelled.set)
            cancelled.wait(30)
            done.append("slow")

        async with asyncio.timeout(None) as deadline:
            await ctx.step("slow", slow)
            await ctx.step("pay", done.append, "pay")

    async with Runner(custom(run), store="memory") as runner:
        with pytest.raises(TimeoutError):
            await runner.run("go", run_id="r")
        assert done == ["slow"]


async def test_a_siblings_error_does_not_hide_an_unknown_outcome() -> None:
    both_started = asyncio.Barrier(2)

    async def send(number: int) -> None:
        await both_started.wait()
        raise ValueError if number else OutcomeUnknown("No reply.")

    async def pay_all(ctx: Context) -> None:
        await ctx.map(lambda ctx, number: ctx.step("send", send, number), range(2))

    async with Runner(scripted(ToolCall("pay_all"), "done", tools=[pay_all]), store="memory") as runner:
        assert [each.info for each in (await runner.run("go")).interrupts] == ["No reply."]


async def test_a_pause_in_a_task_group_is_a_pause_and_its_cancelled_sibling_is_asked_about() -> None:
    started = asyncio.Event()

    async def run(ctx: Context, input: str) -> None:
        async def pay() -> None:
            started.set()
            await asyncio.Event().wait()

        async def ask() -> None:
            await started.wait()
            ctx.interrupt("?")

        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.step("pay", pay))
            group.create_task(ctx.step("ask", ask))

    async with Runner(custom(run), store="memory") as runner:
        again = await answer(runner, await runner.run("go"), None)
    assert again.interrupts[0].kind == "unknown_outcome"


async def test_gather_raises_the_same_error_on_replay() -> None:
    caught, second_failed = [], asyncio.Event()

    async def first() -> None:
        await second_failed.wait()
        for _ in range(10):
            await asyncio.sleep(0)
        raise OSError("first")

    async def second() -> None:
        second_failed.set()
        raise OSError("second")

    async def run(ctx: Context, input: str) -> None:
        try:
            await asyncio.gather(ctx.step("first", first), ctx.step("second", second))
        except OSError as error:
            caught.append(str(error))
        ctx.interrupt("?")

    async with Runner(custom(run), store="memory") as runner:
        await answer(runner, await runner.run("go"), None)
    assert caught == ["second", "second"]


@pytest.mark.parametrize("shape", [lambda n: {"pay": n, "invoice": Path("a.pdf")}, lambda n: {1: n}, lambda n: {n}])
async def test_a_change_in_any_value_with_a_json_form_is_noticed(shape) -> None:
    amounts = iter([100, 99_999])

    async def run(ctx: Context, input: str) -> None:
        ctx.interrupt(shape(next(amounts)), bool)

    async with Runner(custom(run), store="memory") as runner:
        [again] = (await answer(runner, await runner.run("go"), True)).interrupts
    assert "99999" in str(again.info)


async def test_a_tool_that_now_returns_early_does_not_drop_an_approved_call() -> None:
    payer = scripted(ToolCall("pay"), "paid", name="payer", tools=[tool(lambda: 1, name="pay", confirm=True)])
    delegates = iter([True, False])

    async def delegate(ctx: Context) -> None:
        if next(delegates):
            await ctx.run(payer, "Pay.")

    async with Runner(scripted(ToolCall("delegate"), "done", tools=[delegate]), store="memory") as runner:
        with pytest.raises(ReplayMismatch, match="payer"):
            await answer(runner, await runner.run("go"), True)


async def test_an_update_in_a_sync_tool_is_refused_not_forgotten() -> None:
    def count(ctx: Context) -> None:
        ctx.update("n", lambda n: 1)

    async with Runner(scripted(ToolCall("count"), tools=[count], tool_errors="raise"), store="memory") as runner:
        with pytest.raises(UsageError, match="Make this function async"):
            await runner.run("go")
