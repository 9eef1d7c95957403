"""The calls of one reply: how they run together, what they can reach, and calls whose outcome nobody knows."""

import asyncio
import contextvars
import itertools
import threading

import pytest
from pydantic import Field

from bide import (
    Approve,
    Context,
    InvalidAnswer,
    Outcome,
    OutcomeUnknown,
    Reject,
    Rerun,
    Runner,
    ToolCall,
    tool,
)
from tests.support import Crash, answer, requests_of, results_seen, scripted


async def test_calls_run_together_and_their_results_keep_the_order_of_the_calls(store):
    ended = [asyncio.Event() for _ in range(3)]

    async def wait(number: int) -> int:
        if number < 2:
            await asyncio.wait_for(ended[number + 1].wait(), 10)
        ended[number].set()
        return number

    agent = scripted([ToolCall("wait", {"number": n}, f"c{n}") for n in range(3)], "Done.", tools=[wait])
    await Runner(agent, store=store).run("Go")
    results = [result for message in requests_of(agent)[1].messages for result in message.tool_results]
    assert [(each.call_id, each.name, each.text) for each in results] == [(f"c{n}", "wait", str(n)) for n in range(3)]


async def test_one_by_one_no_call_starts_before_the_last_has_ended_or_been_approved(store):
    log = []

    @tool(confirm=lambda args: args["name"] == "b")
    async def work(name: str) -> None:
        log.append(f"<{name}")
        await asyncio.sleep(0)
        log.append(f"{name}>")

    agent = scripted([ToolCall("work", {"name": name}) for name in "abc"], "Done.", tools=[work], parallel_tools=False)
    runner = Runner(agent, store=store)
    paused = await runner.run("Go")
    assert log == ["<a", "a>"]
    await answer(runner, paused, True)
    assert log == ["<a", "a>", "<b", "b>", "<c", "c>"]


async def test_calls_with_no_id_or_a_repeated_one_get_ids_of_their_own():
    def whoami(ctx: Context) -> str:
        return ctx.call_id

    agent = scripted(
        [ToolCall("whoami", id=id) for id in ("", "x", "x")], ToolCall("whoami", id="x"), "", tools=[whoami]
    )
    await Runner(agent, store="memory").run("Go")
    ids = [call.id for message in requests_of(agent)[-1].messages for call in message.tool_calls]
    assert results_seen(agent) == ids and len(set(ids)) == 4 and ids[1] == "x"


async def test_an_unknown_tool_is_answered_with_those_that_exist():
    tools = [tool(lambda: None, name=name) for name in ("pay", "refund")]
    agent = scripted(ToolCall("steal"), "Sorry.", tools=tools, tool_errors="raise")
    assert (await Runner(agent, store="memory").run("Go")).output == "Sorry."
    [result] = requests_of(agent)[1].messages[-1].tool_results
    assert result.is_error and "'steal'" in result.text and "pay, refund" in result.text


async def test_many_plain_functions_block_together_with_the_callers_context_while_other_runs_go_on():
    tenant = contextvars.ContextVar("tenant")
    all_inside, other_ended = threading.Barrier(61), threading.Event()

    def meet() -> str:
        all_inside.wait(10)
        assert other_ended.wait(10)
        return tenant.get()

    tenant.set("acme")
    agent = scripted([ToolCall("meet")] * 60, "Done.", tools=[meet])
    run = await Runner(agent, store="memory").run("Go").start()
    await asyncio.to_thread(all_inside.wait, 10)
    other = Runner(scripted("Still here."), store="memory").run("Go")
    assert [event.text async for event in other if event.type == "text_delta"] == ["Still", " here."]
    other_ended.set()
    await run
    assert results_seen(agent) == ["acme"] * 60


@pytest.mark.parametrize("form", ["async", "sync"])
@pytest.mark.parametrize("error", [KeyError, asyncio.CancelledError])
async def test_one_failing_call_leaves_the_others_their_results_and_no_task_behind(error, form, store):
    failed = threading.Event()

    def fail() -> None:
        failed.set()
        raise error

    async def fail_in_loop() -> None:
        fail()

    def work() -> bool:
        return failed.wait(10)

    failing = tool(fail if form == "sync" else fail_in_loop, name="fail")
    agent = scripted([ToolCall("work"), ToolCall("fail"), ToolCall("work")], "Done.", tools=[work, failing])
    before = asyncio.all_tasks()
    assert (await Runner(agent, store=store).run("Go")).output == "Done."
    first, second, third = results_seen(agent)
    assert (first, third) == ("true", "true") and second.startswith("Error")
    assert asyncio.all_tasks() == before


async def test_a_tool_knows_where_it_is():
    def where(ctx: Context[str]) -> list:
        return [ctx.call_id, ctx.agent.name, ctx.run_id, ctx.session_id, ctx.user_id, ctx.deps]

    agent = scripted(ToolCall("where", id="c"), tools=[tool(where, return_directly=True)])
    result = await Runner(agent, store="memory", deps="db").run("Go", run_id="r", session_id="s", user_id="u")
    assert result.output == ["c", "agent", "r", "s", "u", "db"]


async def test_a_write_is_seen_at_once_by_a_call_beside_it_and_writes_to_different_keys_all_survive(store):
    written = threading.Barrier(2)

    def swap(mine: str, theirs: str, ctx: Context) -> str:
        ctx.state[mine] = mine.upper()
        written.wait(10)
        seen = ctx.state[theirs]
        written.wait(10)
        return seen

    agent = scripted([ToolCall("swap", {"mine": a, "theirs": b}) for a, b in ("ab", "ba")], "Done.", tools=[swap])
    result = await Runner(agent, store=store).run("Go", state={"given": 1})
    assert (results_seen(agent), result.state) == (["B", "A"], {"given": 1, "a": "A", "b": "B"})


class Bank:
    """Its first payment goes wrong after the money has moved."""

    def __init__(self, mishap: str, **options) -> None:
        self.mishap, self.payments = mishap, []
        pay = tool(self.pay, timeout=0.05 if mishap == "timeout" else None, **options)
        self.agent = scripted(ToolCall("pay", {"amount": 5}), "Done.", tools=[pay])

    async def pay(self, amount: int, ctx: Context) -> str:
        self.payments.append((amount, ctx.call_id, ctx.idempotency_key))
        if len(self.payments) > 1:
            return "Paid."
        if self.mishap == "timeout":
            await asyncio.Event().wait()
        raise Crash if self.mishap == "crash" else OutcomeUnknown("The line went dead.")

    async def settle(self, runner: Runner, run):
        if self.mishap != "crash":
            return await run
        with pytest.raises(Crash):
            await run
        assert (await runner.get(run.run_id)).status == "crashed"
        return await runner.resume(run.run_id)


MISHAPS = ["crash", "timeout", "raised"]


@pytest.mark.parametrize("mishap", MISHAPS)
@pytest.mark.parametrize(
    ("decision", "payments", "told"),
    [(Rerun(), 2, "Paid."), (Outcome({"receipt": 7}), 1, '{"receipt":7}'), (Reject("Too late"), 1, "Too late")],
    ids=["rerun", "outcome", "reject"],
)
async def test_a_person_decides_about_a_call_whose_outcome_is_unknown(mishap, decision, payments, told, store):
    bank = Bank(mishap)
    runner = Runner(bank.agent, store=store)
    paused = await bank.settle(runner, runner.run("Go", run_id="r"))
    [question] = paused.interrupts
    assert (question.kind, question.tool, question.args) == ("unknown_outcome", "pay", {"amount": 5})
    assert (await runner.resume("r")).interrupts == [question]
    assert (await answer(runner, paused, decision)).output == "Done."
    assert bank.payments == [bank.payments[0]] * payments
    assert results_seen(bank.agent)[0].endswith(told)


@pytest.mark.parametrize("wrong", [True, False, Approve(), "rerun", None, Rerun, Outcome(object())])
async def test_an_unknown_outcome_takes_no_other_answer(wrong):
    bank = Bank("raised")
    runner = Runner(bank.agent, store="memory")
    with pytest.raises(InvalidAnswer):
        await answer(runner, await runner.run("Go"), wrong)
    assert len(bank.payments) == 1


async def test_an_idempotent_call_is_simply_made_again_after_a_crash(store):
    bank = Bank("crash", idempotent=True)
    runner = Runner(bank.agent, store=store)
    assert (await bank.settle(runner, runner.run("Go"))).output == "Done."
    assert bank.payments == [bank.payments[0]] * 2


async def test_an_idempotent_call_that_times_out_is_an_error_result():
    bank = Bank("timeout", idempotent=True)
    assert (await Runner(bank.agent, store="memory").run("Go")).output == "Done."
    assert "timed out" in results_seen(bank.agent)[0]


@pytest.mark.parametrize("mishap", MISHAPS)
async def test_an_approval_is_no_licence_to_repeat_and_a_rerun_keeps_its_edit(mishap, store):
    bank = Bank(mishap, confirm=True)
    runner = Runner(bank.agent, store=store)
    [approval] = (await runner.run("Go", run_id="r")).interrupts
    paused = await bank.settle(runner, runner.resume("r", {approval.id: Approve(args={"amount": 3})}))
    assert [(each.kind, each.args) for each in paused.interrupts] == [("unknown_outcome", {"amount": 3})]
    assert (await answer(runner, paused, Rerun())).output == "Done."
    assert [amount for amount, *_ in bank.payments] == [3, 3]


async def test_a_rerun_that_goes_wrong_too_is_a_new_question(store):
    attempts = []

    def pay() -> None:
        attempts.append(1)
        raise OutcomeUnknown("The line went dead.")

    runner = Runner(scripted(ToolCall("pay"), tools=[pay]), store=store)
    first = await runner.run("Go")
    second = await answer(runner, first, Rerun())
    assert second.interrupts[0].id != first.interrupts[0].id
    assert (second.interrupts[0].info, len(attempts)) == ("The line went dead.", 2)


async def test_marking_a_tool_idempotent_later_does_not_answer_an_open_question(store):
    before, after = Bank("raised"), Bank("raised", idempotent=True)
    paused = await Runner(before.agent, store=store).run("Go", run_id="r")
    runner = Runner(scripted("Done.", tools=after.agent.tools.values()), store=store)
    assert (await runner.resume("r")).interrupts == paused.interrupts
    await answer(runner, paused, Outcome("It went through."))
    assert (after.payments, results_seen(runner.root)) == ([], ["It went through."])


async def test_a_plain_function_that_times_out_pauses_the_run_and_closing_the_runner_waits_for_it():
    release, ended = threading.Event(), []

    @tool(timeout=0.05)
    def pay() -> None:
        ended.append(release.wait(10))

    async with Runner(scripted(ToolCall("pay"), tools=[pay])) as runner:
        paused = await runner.run("Go")
        assert (paused.interrupts[0].kind, ended) == ("unknown_outcome", [])
        asyncio.get_running_loop().call_soon(release.set)
    assert ended == [True]


async def test_a_timeout_is_still_an_unknown_outcome_if_the_tools_clean_up_raises():
    @tool(timeout=0.01)
    async def pay() -> None:
        try:
            await asyncio.Event().wait()
        finally:
            raise ConnectionResetError("closed with a request in flight")

    result = await Runner(scripted(ToolCall("pay"), "I will try again.", tools=[pay]), store="memory").run("Go")
    assert [interrupt.kind for interrupt in result.interrupts] == ["unknown_outcome"]


async def test_an_unknown_outcome_raised_inside_a_task_group_still_pauses():
    async def wire() -> None:
        raise OutcomeUnknown("The line went dead.")

    async def pay() -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(wire())

    result = await Runner(scripted(ToolCall("pay"), "I will try again.", tools=[pay]), store="memory").run("Go")
    assert [interrupt.kind for interrupt in result.interrupts] == ["unknown_outcome"]


async def test_a_tool_that_returned_is_not_reported_as_failed_because_its_state_cannot_be_stored():
    def pay(ctx: Context) -> str:
        ctx.state["receipts"].append(object())
        return "Paid."

    agent = scripted(ToolCall("pay"), "I will try again.", tools=[pay])
    result = await Runner(agent, store="memory").run("Go", state={"receipts": []})
    assert [interrupt.kind for interrupt in result.interrupts] == ["unknown_outcome"]
    assert "receipts" in result.interrupts[0].info


async def test_each_call_of_each_run_has_its_own_idempotency_key():
    keys = []

    def pay(ctx: Context) -> None:
        keys.append(ctx.idempotency_key)

    for _ in range(2):
        agent = scripted([ToolCall("pay")] * 2, ToolCall("pay"), "Done.", tools=[pay])
        await Runner(agent, store="memory").run("Go", run_id="the same")
    assert len(set(keys)) == 6


async def test_a_repeated_call_gets_the_defaults_of_its_first_attempt(store):
    numbers, references = itertools.count(1), []

    @tool(idempotent=True)
    def pay(reference: int = Field(default_factory=lambda: next(numbers))) -> None:
        references.append(reference)
        if len(references) == 1:
            raise Crash

    runner = Runner(scripted(ToolCall("pay"), "Done.", tools=[pay]), store=store)
    with pytest.raises(Crash):
        await runner.run("Go", run_id="r")
    await runner.resume("r")
    assert references == [1, 1]


async def test_a_crash_leaves_only_the_unfinished_call_of_a_batch_in_doubt(store):
    logged, stored = [], asyncio.Event()

    async def pay() -> None:
        await asyncio.wait_for(stored.wait(), 10)
        raise Crash

    log = tool(lambda: logged.append(1), name="log")
    runner = Runner(scripted([ToolCall("pay"), ToolCall("log")], "Done.", tools=[pay, log]), store=store)
    with pytest.raises(Crash):
        await runner.run("Go", run_id="r", listeners=[lambda event: event.type == "tool_end" and stored.set()])
    await answer(runner, await runner.resume("r"), Outcome("Paid."))
    assert (results_seen(runner.root), logged) == (["Paid.", "null"], [1])


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_step_that_its_tools_timeout_cuts_off_has_an_unknown_outcome(idempotent):
    async def wire() -> str:
        await asyncio.Event().wait()

    @tool(timeout=0.1, idempotent=idempotent)
    async def pay(ctx: Context) -> str:
        return await ctx.step("wire", wire)

    result = await Runner(scripted(ToolCall("pay"), "I will try again.", tools=[pay]), store="memory").run("Go")
    assert [interrupt.kind for interrupt in result.interrupts] == ["unknown_outcome"]


async def test_a_thread_that_outlives_its_timeout_cannot_write_state(store):
    release, ended = threading.Event(), threading.Event()

    @tool(timeout=0.05, idempotent=True)
    def pay(ctx: Context) -> None:
        release.wait(10)
        try:
            ctx.state["paid"] = True
        finally:
            ended.set()

    def reply(request) -> str:
        release.set()
        assert ended.wait(10)
        return "Done."

    async with Runner(scripted(ToolCall("pay"), reply, tools=[pay]), store=store) as runner:
        assert (await runner.run("Go")).state == {}
