import asyncio
import dataclasses
import enum
import heapq
import threading
from collections import defaultdict
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import pytest
from pydantic import SecretStr

from bide import Approve, Context, Outcome, ParallelAgent, Runner, ToolCall, UnstorableValue, UsageError, tool
from bide.events import StateChanged
from bide.stores import Store
from tests.support import Crash, answer, custom, events_of, scripted


class Level(enum.StrEnum):
    HIGH = "high"


@dataclasses.dataclass
class Point:
    x: int


CYCLE: list[Any] = []
CYCLE.append(CYCLE)
UNSTORABLE = [
    *({"nested": [Level.HIGH]}, Point(1), datetime.now(UTC), b"bytes", (1, 2), {1}, {1: "a"}, defaultdict(list)),
    *(float("nan"), [float("inf")], SecretStr("hunter2"), object(), "\ud800", CYCLE),
]


async def test_json_values_come_back_equal_and_of_the_same_types(store: Store) -> None:
    values = {"none": None, "yes": True, "big": 2**70, "whole": 1.0, "text": "北京\x00", "deep": {"a": [{"b": []}]}}

    async def run(ctx: Context, input: str) -> str:
        ctx.state.update(values)
        ctx.interrupt("?")
        return repr(dict(ctx.state))

    async with Runner(custom(run), store=store) as runner:
        assert (await answer(runner, await runner.run("go"), None)).output == repr(values)


@pytest.mark.parametrize("value", UNSTORABLE, ids=lambda value: type(value).__name__)
@pytest.mark.parametrize("how", ["initial", "assigned", "appended"])
async def test_a_value_that_would_change_is_refused_by_name(value: Any, how: str) -> None:
    async def run(ctx: Context, input: str) -> None:
        if how == "assigned":
            ctx.state["risky"] = value
        ctx.state["risky"].append(value)

    async with Runner(custom(run), store="memory") as runner:
        with pytest.raises(UnstorableValue, match=r"state\['risky'\]") as caught:
            await runner.run("go", state={"risky": value if how == "initial" else [0]})
    assert "hunter2" not in str(caught.value)


async def test_changes_made_in_place_are_saved(store: Store) -> None:
    def change(ctx: Context) -> None:
        heapq.heappush(ctx.state["heap"], 1)
        ctx.state.setdefault("log", []).append("a")
        ctx.state["deep"]["inner"]["n"] = 2
        ctx.state["mine"] = mine = {"a": 1}
        mine["b"] = 2
        del ctx.state["gone"]

    async with Runner(scripted(ToolCall("change"), "done", tools=[change]), store=store) as runner:
        await runner.run("go", run_id="r", state={"heap": [5], "deep": {"inner": {"n": 1}}, "gone": 1})
        state = (await runner.get("r")).state
    assert state == {"heap": [1, 5], "deep": {"inner": {"n": 2}}, "log": ["a"], "mine": {"a": 1, "b": 2}}


async def test_a_change_made_in_place_is_saved_though_the_tool_then_fails() -> None:
    def change(ctx: Context) -> None:
        ctx.state["log"].append("tried")
        raise OSError

    async with Runner(scripted(ToolCall("change"), "done", tools=[change]), store="memory") as runner:
        assert (await runner.run("go", state={"log": []})).state == {"log": ["tried"]}


async def test_appending_stores_only_what_is_new() -> None:
    async def run(ctx: Context, input: str) -> None:
        ctx.state["log"].append(2)
        await ctx.step("between", lambda: None)
        ctx.state["log"] = [*ctx.state["log"], 3, 4]
        ctx.state["log"] += [5]
        ctx.state["log"] = [12, 3]

    async with Runner(custom(run), store="memory") as runner:
        events = await events_of(runner.run("go", state={"log": [1]}))
    changes = [(event.change, event.value) for event in events if isinstance(event, StateChanged)]
    assert changes == [("set", [1]), ("append", [2]), ("append", [3, 4]), ("append", [5]), ("set", [12, 3])]


async def test_code_that_runs_again_sees_what_it_saw_and_writes_once(store: Store) -> None:
    seen = []
    asked = asyncio.Event()

    async def ask(ctx: Context, input: str) -> None:
        ctx.state["runs"] += 1
        ctx.state["token"] = len(seen)
        (log := ctx.state["log"]).append("before")
        seen.append((ctx.state["price"], "late" in ctx.state, sorted(ctx.state)))
        asked.set()
        ctx.interrupt("?")
        log.append("after")
        seen.append(ctx.state["price"])

    async def change(ctx: Context, input: str) -> None:
        await asked.wait()
        ctx.state.update(price=2, late=True)
        ctx.state["log"].append("other")

    async with Runner(ParallelAgent("both", [custom(ask, "ask"), custom(change, "change")]), store=store) as runner:
        paused = await runner.run("go", state={"runs": 0, "price": 1, "log": []})
        result = await answer(runner, paused, None)
    first = (1, False, ["log", "price", "runs", "token"])
    assert seen == [first, first, 2]
    assert result.state == {"runs": 1, "price": 2, "log": ["before", "other", "after"], "token": 0, "late": True}


async def test_a_step_that_uses_its_callers_context_or_values_does_not_confuse_a_replay() -> None:
    async def run(ctx: Context, input: str) -> None:
        log = ctx.state["log"]

        def work() -> None:
            ctx.state["n"] += 1
            log.append("step")

        await ctx.step("work", work)
        ctx.state["n"] += 10
        ctx.interrupt("?")
        ctx.state["n"] += 100
        log.append("end")

    async with Runner(custom(run), store="memory") as runner:
        result = await answer(runner, await runner.run("go", state={"n": 0, "log": []}), None)
    assert result.state == {"n": 111, "log": ["step", "end"]}


async def test_a_second_attempt_writes_once_and_its_own_values_count() -> None:
    receipts = iter(["first", "second"])

    @tool(idempotent=True)
    async def charge(ctx: Context) -> None:
        ctx.state["count"] += 1
        ctx.state["receipt"] = receipt = next(receipts)
        await ctx._execution.commit()  # As when a call beside it ends.
        if receipt == "first":
            raise Crash

    async with Runner(scripted(ToolCall("charge"), "done", tools=[charge]), store="memory") as runner:
        with pytest.raises(Crash):
            await runner.run("go", run_id="r", state={"count": 0})
        assert (await runner.resume("r")).state == {"count": 1, "receipt": "second"}


@pytest.mark.parametrize("how", ["in place", "assigned"])
@pytest.mark.parametrize("initial", [{}, {"items": [], "by": {}}])
async def test_parallel_additions_all_survive(how: str, initial: dict[str, Any]) -> None:
    all_have_read = threading.Barrier(3, timeout=30)

    def add(item: str, ctx: Context) -> None:
        if how == "in place":
            items, by = ctx.state.setdefault("items", []), ctx.state.setdefault("by", {})
            all_have_read.wait()
            items.append(item)
            by[item] = 1
        else:
            items, by = ctx.state.get("items", []), ctx.state.get("by", {})
            all_have_read.wait()
            ctx.state.update(items=[*items, item], by=by | {item: 1})

    agent = scripted([ToolCall("add", {"item": item}) for item in "abc"], "done", tools=[add])
    async with Runner(agent, store="memory") as runner:
        state = (await runner.run("go", state=initial)).state
    assert (sorted(state["items"]), state["by"]) == (["a", "b", "c"], {"a": 1, "b": 1, "c": 1})


async def test_a_write_based_on_a_stale_read_pauses_instead_of_losing_an_update() -> None:
    async def spend(amount: int, ctx: Context) -> None:
        balance = ctx.state["balance"]
        ctx.interrupt("Sure?")
        ctx.state["balance"] = balance - amount

    agent = scripted([ToolCall("spend", {"amount": 10}), ToolCall("spend", {"amount": 10})], "done", tools=[spend])
    async with Runner(agent, store="memory") as runner:
        paused = await runner.run("go", run_id="r", state={"balance": 100})
        conflict = await runner.resume("r", {each.id: True for each in paused.interrupts})
        [question] = conflict.interrupts
        assert (question.kind, conflict.state) == ("unknown_outcome", {"balance": 90})
        assert "state['balance'] was changed by agent:0/spend:0" in question.info
        assert (await answer(runner, conflict, Outcome("not booked"))).status == "completed"


async def test_approved_tools_read_the_state_of_now_whatever_their_predicate_saw() -> None:
    @tool(confirm=lambda args, ctx: ctx.state["balance"] < 1000)
    async def spend(amount: int, ctx: Context) -> None:
        ctx.state["balance"] -= amount

    agent = scripted([ToolCall("spend", {"amount": 10}), ToolCall("spend", {"amount": 20})], "done", tools=[spend])
    async with Runner(agent, store="memory") as runner:
        paused = await runner.run("go", run_id="r", state={"balance": 100})
        assert (await runner.resume("r", {each.id: Approve() for each in paused.interrupts})).state == {"balance": 70}


async def test_an_assignment_after_a_childs_write_is_no_conflict() -> None:
    async def child(ctx: Context, input: str) -> None:
        ctx.state.update(n=5, log=["child"])

    async def run(ctx: Context, input: str) -> None:
        assert (ctx.state["n"], ctx.state["log"]) == (0, [])
        await ctx.run(custom(child, "child"))
        ctx.state.update(n=1, log=["reset"])

    async with Runner(custom(run), store="memory") as runner:
        assert (await runner.run("go", state={"n": 0, "log": []})).state == {"n": 1, "log": ["reset"]}


async def test_a_copy_that_a_later_read_replaced_is_still_saved() -> None:
    async def child(ctx: Context, input: str) -> None:
        ctx.state["log"].append("child")

    async def run(ctx: Context, input: str) -> None:
        early = ctx.state["log"]
        await ctx.run(custom(child, "child"))
        assert ctx.state["log"] == ["child"]
        early.append("parent")

    async with Runner(custom(run), store="memory") as runner:
        assert (await runner.run("go", state={"log": []})).state == {"log": ["child", "parent"]}


async def test_a_context_is_of_no_use_after_its_call() -> None:
    kept = []

    async def keep(ctx: Context) -> None:
        kept.append(ctx)

    async with Runner(scripted(ToolCall("keep"), "done", tools=[keep]), store="memory") as runner:
        await runner.run("go")
    with pytest.raises(UsageError, match="has ended"):
        kept[0].state["late"] = 1


@pytest.mark.parametrize(("key", "why"), [("user:paid", "Start the run with a user_id"), ("paid", "type Decimal")])
async def test_a_write_that_is_refused_after_the_effect_pauses_so_that_the_model_cannot_retry(key, why) -> None:
    async def pay(ctx: Context) -> None:
        ctx.state[key] = Decimal(5)

    async with Runner(scripted(ToolCall("pay"), "done", tools=[pay]), store="memory") as runner:
        [question] = (await runner.run("go")).interrupts
    assert question.kind == "unknown_outcome" and why in question.info


async def test_a_steps_change_to_its_callers_value_is_saved_though_a_sibling_has_paused() -> None:
    async def run(ctx: Context, input: str) -> None:
        log = ctx.state["log"]

        async def ask() -> None:
            log.append(ctx.interrupt("?", str))

        await asyncio.gather(ctx.step("ask", ask), ctx.step("note", log.append, "noted"))

    async with Runner(custom(run), store="memory") as runner:
        result = await answer(runner, await runner.run("go", state={"log": []}), "asked")
    assert result.state == {"log": ["noted", "asked"]}


@pytest.mark.parametrize("changer", [0, 1])
async def test_a_map_item_may_not_change_its_callers_value(changer: int) -> None:
    async def run(ctx: Context, input: str) -> None:
        log = ctx.state["log"]

        async def item(ctx: Context, number: int) -> None:
            log.append(number) if number == changer else ctx.interrupt("?")

        await ctx.map(item, range(2))

    async with Runner(custom(run), store="memory") as runner:
        with pytest.raises(UsageError, match=r"state\['log'\] was changed in place by an item"):
            await runner.run("go", state={"log": []})


async def test_a_write_in_finally_is_applied_once_though_the_run_fails_and_resumes() -> None:
    errors = [OSError()]

    def charge() -> None:
        if errors:
            raise errors.pop()

    async def run(ctx: Context, input: str) -> None:
        ctx.state["budget"] -= 10
        try:
            await ctx.step("charge", charge)
            await ctx.step("ship", lambda: None)
        except OSError:
            await ctx.step("alert", lambda: None)
            await ctx.step("page", lambda: None)
            ctx.state["failed"] = True
            raise
        finally:
            await ctx.step("log", lambda: None)
            ctx.state["budget"] += 10

    async with Runner(custom(run), store="memory") as runner:
        with pytest.raises(OSError):
            await runner.run("go", run_id="r", state={"budget": 100})
        assert (await runner.get("r")).state == {"budget": 100, "failed": True}
        assert (await runner.resume("r")).state == {"budget": 100}
