"""Questions from tools, their answers, and going on from the store."""

import asyncio
import itertools
from datetime import date
from typing import Annotated, Any, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field

from bide import (
    Approve,
    Context,
    InvalidAnswer,
    ModelError,
    Reject,
    ReplayMismatch,
    RunBusy,
    RunFinished,
    Runner,
    RunNotFound,
    ToolCall,
    UnknownInterrupt,
    UnstorableValue,
    tool,
)
from bide.messages import Usage
from bide.tools import ask_user
from tests.support import answer, custom, requests_of, results_seen, scripted


def asker(kind: Any = Any, got: list | None = None, topics: str = "a"):
    def ask(topic: str, ctx: Context) -> Any:
        value = ctx.interrupt({"topic": topic}, answer=kind)
        if got is not None:
            got.append(value)
        return value

    return scripted([ToolCall("ask", {"topic": topic}) for topic in topics], "Done.", tools=[ask])


def payer(paid: list, *replies):
    pay = tool(lambda: paid.append(1), name="pay", confirm=True)
    return scripted(ToolCall("pay"), *replies or ["Done."], tools=[pay])


async def test_questions_asked_together_are_listed_together_and_each_gets_its_own_answer(store):
    agent = asker(str, topics="abc")
    runner = Runner(agent, store=store)
    paused = await runner.run("Go", run_id="r")
    questions = paused.interrupts
    assert [(each.kind, each.info, each.tool) for each in questions] == [("input", {"topic": t}, "ask") for t in "abc"]
    assert len({each.id for each in questions}) == 3 and questions[0].answer_schema == {"type": "string"}
    assert await Runner(asker(), store=store).get("r") == paused
    await runner.resume("r", {each.id: each.info["topic"].upper() for each in reversed(questions)})
    assert results_seen(agent) == ["A", "B", "C"]


async def test_answering_some_questions_advances_those_calls_and_leaves_the_rest_as_they_were(store):
    got = []
    runner = Runner(asker(str, got, "abc"), store=store)
    first, second, third = (await runner.run("Go", run_id="r")).interrupts
    assert ((await runner.resume("r", {second.id: "B"})).interrupts, got) == ([first, third], ["B"])
    with pytest.raises(UnknownInterrupt, match=second.id):
        await runner.resume("r", {first.id: "A", second.id: "again"})
    await runner.resume("r", {first.id: "A", third.id: "C"})
    assert (sorted(got), results_seen(runner.root)) == (["A", "B", "C"], ["A", "B", "C"])


@pytest.mark.parametrize("value", [False, 0, 0.0, "", [], {}, None, {"type": "approve"}, "own id"], ids=repr)
async def test_an_answer_that_looks_like_none_still_counts_and_arrives_unchanged(value, store):
    got = []
    runner = Runner(asker(got=got), store=store)
    paused = await runner.run("Go")
    value = {paused.interrupts[0].id: "inner"} if value == "own id" else value
    assert (await answer(runner, paused, value)).status == "completed"
    assert repr(got) == repr([value])


class Booking(BaseModel):
    day: date
    seat: Literal["aisle", "window"]


BOOKING = Booking(day=date(2031, 5, 1), seat="aisle")


@pytest.mark.parametrize("given", [BOOKING, {"day": "2031-05-01", "seat": "aisle"}], ids=["instance", "json"])
async def test_a_typed_answer_arrives_as_its_type(given, store):
    got = []
    runner = Runner(asker(Booking, got), store=store)
    await answer(runner, await runner.run("Go"), given)
    assert got == [BOOKING]


@pytest.mark.parametrize(
    ("kind", "wrong"),
    [
        (bool, "no"),
        (int, True),
        (str, None),
        (float, float("nan")),
        (str, "caf\udce9"),
        (Booking, {"day": "2031-05-01", "seat": "roof"}),
        (Any, Approve()),
        (Any, Reject()),
        (Any, object()),
    ],
)
async def test_one_answer_that_does_not_fit_changes_nothing(kind, wrong):
    runner = Runner(asker(kind), store="memory")
    paused = await runner.run("Go", run_id="r")
    with pytest.raises(InvalidAnswer, match=paused.interrupts[0].id):
        await answer(runner, paused, wrong)
    assert await runner.get("r") == paused


async def test_a_good_answer_is_not_used_if_one_sent_with_it_is_bad(store):
    runner = Runner(asker(int, topics="ab"), store=store)
    first, second = (paused := await runner.run("Go", run_id="r")).interrupts
    for answers, error in [
        ({first.id: 1, second.id: "two"}, InvalidAnswer),
        ({first.id: 1, "absent": 2}, UnknownInterrupt),
        ([1, 2], InvalidAnswer),
    ]:
        with pytest.raises(error):
            await runner.resume("r", answers)
    assert await runner.get("r") == paused


async def test_an_answer_that_only_python_can_refuse_opens_the_same_question_again(store):
    got = []
    runner = Runner(asker(date, got), store=store)
    paused = await runner.run("Go")
    [again] = (await answer(runner, paused, "2031-02-30")).interrupts
    assert (again.id, again.info, got) == (paused.interrupts[0].id, {"topic": "a"}, []) and "day" in again.error
    await answer(runner, paused, "2031-02-28")
    assert got == [date(2031, 2, 28)]


async def test_a_tool_may_ask_several_times_and_cannot_swallow_the_pause(store):
    async def form(ctx: Context) -> list:
        try:
            return [ctx.interrupt("Name?"), ctx.interrupt("Age?", answer=int)]
        except BaseException:
            return ["swallowed"]

    runner = Runner(scripted(ToolCall("form"), "Done.", tools=[form]), store=store)
    second = await answer(runner, await runner.run("Go"), "Ann")
    assert [question.info for question in second.interrupts] == ["Age?"]
    await answer(runner, second, 30)
    assert results_seen(runner.root) == ['["Ann",30]']


async def test_the_model_can_ask_the_user(store):
    runner = Runner(scripted(ToolCall("ask_user", {"question": "Which?"}), "Done.", tools=[ask_user]), store=store)
    paused = await runner.run("Go")
    assert paused.interrupts[0].info == "Which?"
    await answer(runner, paused, "The red one")
    assert results_seen(runner.root) == ["The red one"]


async def test_a_long_job_is_started_once_and_whoever_finishes_it_answers(store):
    jobs = []

    def submit(name: str) -> int:
        jobs.append(name)
        return 7

    async def export(name: str, ctx: Context) -> str:
        job = await ctx.step("submit", submit, name)
        return f"{job}: {ctx.interrupt({'job': job}, answer=str)}"

    runner = Runner(scripted(ToolCall("export", {"name": "sales"}), "Done.", tools=[export]), store=store)
    paused = await runner.run("Go")
    assert paused.interrupts[0].info == {"job": 7}
    await answer(runner, paused, "ready")
    assert (jobs, results_seen(runner.root)) == (["sales"], ["7: ready"])


async def test_a_paused_tool_gets_its_original_arguments_even_from_a_default_factory(store):
    numbers, seen = itertools.count(1), []

    def pay(ctx: Context, reference: int = Field(default_factory=lambda: next(numbers))) -> None:
        seen.append(reference)
        ctx.interrupt(f"Release payment {reference}?")

    runner = Runner(scripted(ToolCall("pay"), "Done.", tools=[pay]), store=store)
    await answer(runner, await runner.run("Go"), True)
    assert seen == [1, 1]


async def test_a_tool_that_has_begun_is_never_reported_as_not_run(store):
    reserved = []

    def free(seat: str) -> str:
        if seat in reserved:
            raise ValueError("taken")
        return seat

    async def book(seat: Annotated[str, AfterValidator(free)], ctx: Context) -> None:
        await ctx.step("reserve", lambda: reserved.append(seat))
        ctx.interrupt("Insurance?")

    runner = Runner(scripted(ToolCall("book", {"seat": "4A"}), "Done.", tools=[book]), store=store)
    result = await answer(runner, await runner.run("Go"), False)
    assert reserved == ["4A"]
    assert not any("did not run" in message.text for message in result.messages)


async def test_a_question_that_cannot_be_saved_is_an_error(store):
    async def ask(ctx, input):
        ctx.interrupt({"file": object()})

    with pytest.raises(UnstorableValue, match="info"):
        await Runner(custom(ask), store=store).run("Go")


async def test_an_approval_sent_again_is_told_that_the_run_has_moved_on(store):
    paid = []
    runner = Runner(payer(paid, ToolCall("pay"), "Done."), store=store)
    first = await runner.run("Go")
    second = await answer(runner, first, True)
    with pytest.raises(UnknownInterrupt):
        await answer(runner, first, True)
    await answer(runner, second, False)
    with pytest.raises(RunFinished):
        await answer(runner, second, True)
    with pytest.raises(RunFinished):
        await runner.resume(first.run_id)
    assert paid == [1]


async def test_of_many_callers_that_approve_at_once_one_wins(store):
    paid = []
    runner = Runner(payer(paid), store=store)
    paused = await runner.run("Go")
    outcomes = await asyncio.gather(*(answer(runner, paused, True) for _ in range(8)), return_exceptions=True)
    [winner] = [each for each in outcomes if not isinstance(each, RunBusy | RunFinished)]
    assert (winner.output, paid) == ("Done.", [1])


async def test_an_approval_after_the_run_was_abandoned_runs_nothing(store):
    paid = []
    runner = Runner(payer(paid), store=store)
    paused = await runner.run("Go", run_id="r")
    await runner.abandon("r")
    with pytest.raises(RunFinished, match="abandoned"):
        await answer(runner, paused, True)
    result = await runner.get("r")
    assert (result.status, result.interrupts, paid) == ("abandoned", [], [])


async def test_an_answer_for_another_run_is_unknown(store):
    one, other = Runner(payer([]), store=store), Runner(payer([]), store=store)
    [question] = (await one.run("Go", run_id="one")).interrupts
    await other.run("Go", run_id="other")
    with pytest.raises(UnknownInterrupt):
        await other.resume("other", {question.id: True})


async def test_an_unknown_run_or_another_root_is_named(store):
    paused = await Runner(payer([]), store=store).run("Go", run_id="r")
    stranger = Runner(scripted(name="stranger"), store=store)
    with pytest.raises(RunNotFound, match="'absent'"):
        await stranger.resume("absent")
    with pytest.raises(ReplayMismatch, match="'stranger'"):
        await answer(stranger, paused, True)
    assert await stranger.get("r") == paused


async def test_a_run_with_a_live_owner_is_busy(store):
    release = asyncio.Event()

    async def reply(request):
        await release.wait()
        return "Done."

    runner = Runner(scripted(reply), store=store)
    run = await runner.run("Go", run_id="r").start()
    with pytest.raises(RunBusy):
        await Runner(scripted(), store=store).resume("r")
    release.set()
    assert (await run).output == "Done."


async def test_a_failure_after_an_approval_resumes_at_the_model_call_and_usage_adds_up(store):
    paid = []
    runner = Runner(payer(paid, ModelError("Overloaded"), "Done."), store=store)
    with pytest.raises(ModelError):
        await answer(runner, await runner.run("Go", run_id="r"), True)
    failed = await runner.get("r")
    assert (failed.status, failed.interrupts) == ("failed", []) and "Overloaded" in failed.error
    result = await runner.resume("r")
    assert (result.output, result.error, result.usage, paid) == ("Done.", None, Usage(1 + 3, 2), [1])


async def test_a_deploy_with_new_instructions_and_tools_goes_on_with_the_same_history(store):
    paid = []
    paused = await Runner(payer(paid), store=store).run("Go")
    new = scripted("Done.", instruction="New.", tools=[ask_user, *payer(paid).tools.values()])
    assert ((await answer(Runner(new, store=store), paused, True)).output, paid) == ("Done.", [1])
    [request] = requests_of(new)
    assert (request.instruction, request.messages[1:3]) == ("New.", paused.messages)
