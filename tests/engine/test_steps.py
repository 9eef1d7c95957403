from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import json
import sys
from collections import Counter
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import pytest
from pydantic import BaseModel, SecretStr, ValidationError

from bide import Context, InvalidAnswer, Message, Outcome, Reject, Rejected, Rerun, Runner, UsageError
from bide.stores import Store
from tests.support import Crash, answer, custom


class Receipt(BaseModel):
    total: Decimal
    at: datetime


class DetailedReceipt(Receipt):
    note: str


@dataclasses.dataclass
class Point:
    x: int


class Declined(LookupError):
    def __init__(self, code: int, *, gateway: object) -> None:
        self.code, self.gateway = code, gateway

    def __str__(self) -> str:
        return f"{self.code} from {type(self.gateway).__name__}"


RECEIPT = Receipt(total=Decimal("1.50"), at=datetime(2027, 1, 4, tzinfo=UTC))


def returning(value: Any, annotation: Any, calls: list[Any]) -> Any:
    def fn() -> Any:
        calls.append(value)
        return value

    fn.__annotations__["return"] = annotation
    return fn


@pytest.mark.parametrize(
    ("value", "annotation"),
    [
        (RECEIPT, Receipt),
        ([Point(1)], list[Point]),
        ((1, "a"), tuple[int, str]),
        (b"\xff", bytes),
        (None, None),
        ({"a": [1]}, Any),
        (Message.user("hi"), Message),
    ],
)
async def test_a_result_is_rebuilt_from_its_annotation(store: Store, value: Any, annotation: Any) -> None:
    calls, seen = [], []

    async def run(ctx: Context, input: str) -> None:
        seen.append(await ctx.step("get", returning(value, annotation, calls)))
        ctx.interrupt("?")

    async with Runner(custom(run), store=store) as runner:
        await answer(runner, await runner.run("go"), None)
    assert (len(calls), seen, type(seen[1])) == (1, [value, value], type(value))


@pytest.mark.parametrize(
    ("value", "annotation", "outcome"),
    [
        (DetailedReceipt(**dict(RECEIPT), note="extra"), Receipt, RECEIPT),
        (SecretStr("hunter2"), SecretStr, SecretStr("**********")),
        (float("nan"), float, 1.5),
        (RECEIPT, Any, "plain"),
    ],
)
async def test_a_result_that_cannot_be_stored_pauses_for_an_outcome(value: Any, annotation: Any, outcome: Any) -> None:
    calls, seen = [], []

    async def run(ctx: Context, input: str) -> None:
        seen.append(await ctx.step("charge", returning(value, annotation, calls)))

    async with Runner(custom(run), store="memory") as runner:
        paused = await runner.run("go")
        [question] = paused.interrupts
        assert question.kind == "unknown_outcome" and "The result of step 'charge'" in question.info
        await answer(runner, paused, Outcome(outcome))
    assert (len(calls), seen) == (1, [outcome])


@pytest.mark.parametrize(("decision", "output", "runs"), [(Rerun(), 2, 2), (Outcome(7), 7, 1), (Reject("no"), -1, 1)])
async def test_a_person_decides_about_a_step_that_was_cut_off(
    store: Store, decision: Any, output: int, runs: int
) -> None:
    keys = []

    async def run(ctx: Context, input: str) -> int:
        def charge() -> int:
            keys.append(ctx.idempotency_key)
            if len(keys) == 1:
                raise Crash
            return len(keys)

        try:
            return await ctx.step("charge", charge)
        except Rejected:
            return -1

    async with Runner(custom(run), store=store) as runner:
        with pytest.raises(Crash):
            await runner.run("go", run_id="r")
        paused = await runner.resume("r")
        with pytest.raises(InvalidAnswer, match="integer"):
            await answer(runner, paused, Outcome("seven"))
        assert (await answer(runner, paused, decision)).output == output
    assert keys == keys[:1] * runs


def fail_validation() -> None:
    Receipt.model_validate({})


def raiser(error: Exception) -> Any:
    def fn() -> None:
        raise error

    return fn


@pytest.mark.parametrize(
    ("fn", "kind"),
    [
        (raiser(KeyError("sku")), KeyError),
        (raiser(Declined(402, gateway=object())), Declined),
        (raiser(ExceptionGroup("both", [KeyError("a"), OSError(2, "gone")])), ExceptionGroup),
        (lambda: open("/no/such/file"), FileNotFoundError),  # noqa: SIM115
        (lambda: json.loads("{"), json.JSONDecodeError),
        (fail_validation, ValidationError),
    ],
)
async def test_an_error_that_was_caught_is_raised_again_on_replay(fn: Any, kind: type[Exception]) -> None:
    calls, caught = [], []

    async def run(ctx: Context, input: str) -> None:
        try:
            await ctx.step("try", lambda: (calls.append(1), fn()))
        except kind as error:
            text = "" if kind is ValidationError else str(error)
            caught.append((text, getattr(error, "code", None), getattr(error, "errno", None)))
        ctx.interrupt("?")

    async with Runner(custom(run), store="memory") as runner:
        await answer(runner, await runner.run("go"), None)
    assert len(calls) == 1 and len(caught) == 2 and caught[0] == caught[1]


async def test_a_replayed_error_imports_nothing_and_falls_back_to_its_base() -> None:
    unloaded = type("Unloaded", (KeyError,), {"__module__": "this"})

    async def run(ctx: Context, input: str) -> str:
        try:
            await ctx.step("try", raiser(unloaded()))
        except KeyError as error:
            ctx.interrupt("?")
            return type(error).__name__
        return "not raised"

    async with Runner(custom(run), store="memory") as runner:
        paused = await runner.run("go")
        unloaded.__qualname__ = "Gone"
        assert (await answer(runner, paused, None)).output == "KeyError"
    assert "this" not in sys.modules


async def test_only_the_step_that_failed_the_run_runs_again(store: Store) -> None:
    calls: list[str] = []

    def act(name: str, failures: int = 0) -> None:
        calls.append(name)
        if calls.count(name) <= failures:
            raise OSError(name)

    async def run(ctx: Context, input: str) -> None:
        with contextlib.suppress(OSError):
            await ctx.step("optional", act, "optional", 9)
        try:
            await ctx.step("pay", act, "pay", 2)
        except OSError as error:
            ctx.state["status"] = "failed"
            await ctx.step("notify", act, "tell of failure")
            raise RuntimeError("payment failed") from error
        ctx.state["status"] = "paid"
        await ctx.step("notify", act, "tell of success")
        ctx.interrupt("?")

    async with Runner(custom(run), store=store) as runner:
        for attempt in runner.run("go", run_id="r"), runner.resume("r"):
            with pytest.raises(RuntimeError, match="payment failed"):
                await attempt
        assert (await answer(runner, await runner.resume("r"), None)).state == {"status": "paid"}
    assert calls == ["optional", "pay", "tell of failure", "pay", "pay", "tell of success"]


@pytest.mark.parametrize("then", ["returns", "raises", "takes a step"])
async def test_a_swallowed_pause_still_pauses(then: str) -> None:
    paid = []

    async def run(ctx: Context, input: str) -> None:
        try:
            ctx.interrupt("?")
        except BaseException:
            if then == "raises":
                raise RuntimeError("cleanup failed") from None
            if then == "returns":
                return
        await ctx.step("pay", paid.append, 1)

    async with Runner(custom(run), store="memory") as runner:
        paused = await runner.run("go")
        assert (paused.status, paid) == ("paused", [])
        await answer(runner, paused, None)
    assert paid == [1]


async def test_gathered_steps_finish_though_one_pauses(store: Store) -> None:
    calls, asked = Counter[str](), asyncio.Event()

    async def run(ctx: Context, input: str) -> list[str]:
        async def ask() -> str:
            asked.set()
            return ctx.interrupt("?", str)

        async def slow() -> str:
            await asked.wait()
            for _ in range(20):
                await asyncio.sleep(0)
            calls["slow"] += 1
            return "slow"

        return list(await asyncio.gather(ctx.step("work", slow), ctx.step("work", ask)))

    async with Runner(custom(run), store=store) as runner:
        paused = await runner.run("go")
        assert calls == {"slow": 1}
        assert (await answer(runner, paused, "asked")).output == ["slow", "asked"]
    assert calls == {"slow": 1}


async def test_a_scope_ends_only_when_its_children_have() -> None:
    done, tasks = [], []

    async def run(ctx: Context, input: str) -> None:
        tasks.append(asyncio.ensure_future(ctx.step("late", done.append, 1)))

    async with Runner(custom(run), store="memory") as runner:
        await runner.run("go")
    assert done == [1] and tasks[0].done()


async def test_a_step_from_another_task_points_to_map() -> None:
    async def run(ctx: Context, input: str) -> None:
        async def worker() -> None:
            await ctx.step("s", lambda: None)

        await asyncio.gather(worker(), worker())

    async with Runner(custom(run), store="memory") as runner:
        with pytest.raises(UsageError, match=r"ctx\.map"):
            await runner.run("go")


async def test_a_step_that_the_code_timed_out_times_out_on_replay_too() -> None:
    calls = []

    async def run(ctx: Context, input: str) -> str:
        async def hang() -> None:
            calls.append(1)
            deadline.reschedule(0)
            await asyncio.Event().wait()

        try:
            async with asyncio.timeout(None) as deadline:
                await ctx.step("hang", hang, idempotent=True)
        except TimeoutError:
            return ctx.interrupt("It timed out. What now?", str)
        return "no timeout"

    async with Runner(custom(run), store="memory") as runner:
        assert (await answer(runner, await runner.run("go"), "give up")).output == "give up"
    assert calls == [1]


async def test_arguments_that_are_not_stored_may_differ_on_resume() -> None:
    async def run(ctx: Context, input: str) -> None:
        await ctx.step("use", lambda *args: None, ctx.deps, object(), ctx, {"b", "a"}, RECEIPT)
        ctx.interrupt("?")

    async with Runner(custom(run), store="memory") as runner:
        paused = await runner.run("go", run_id="r", deps={"token": "old"})
        result = await runner.resume("r", {paused.interrupts[0].id: None}, deps={"token": "new"})
    assert result.status == "completed"


async def test_what_was_emitted_before_a_pause_is_not_emitted_again() -> None:
    async def run(ctx: Context, input: str) -> None:
        ctx.emit("before")
        ctx.interrupt("?")
        ctx.emit("after")

    async with Runner(custom(run), store="memory") as runner:
        await answer(runner, await runner.run("go", run_id="r"), None)
        assert [event.data async for event in runner.events("r") if event.type == "custom"] == ["before", "after"]
