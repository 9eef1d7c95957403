import asyncio
from collections import Counter

import pytest
from pydantic import BaseModel

from bide import Context, Runner, UsageError
from bide.stores import Store
from tests.support import Crash, answer, custom


async def test_results_keep_their_order_and_the_concurrency_is_capped() -> None:
    running, peak, three_running = 0, 0, asyncio.Event()

    async def item(ctx: Context, number: int) -> tuple[int, int]:
        nonlocal running, peak
        peak = max(peak, running := running + 1)
        if running == 3:
            three_running.set()
        await three_running.wait()
        for _ in range(10 - number):
            await asyncio.sleep(0)
        running -= 1
        return number, number * 2

    async def run(ctx: Context, input: str) -> list[tuple[int, int]]:
        assert await ctx.map(item, []) == []
        results = await ctx.map(item, range(10), concurrency=3)
        ctx.interrupt("?")
        return results

    async with Runner(custom(run), store="memory") as runner:
        result = await answer(runner, await runner.run("go"), None)
    assert (result.output, peak) == ([(number, number * 2) for number in range(10)], 3)


@pytest.mark.parametrize("concurrency", [1, 16])
async def test_items_pause_and_resume_alone(store: Store, concurrency: int) -> None:
    entered = Counter[int]()

    async def item(ctx: Context, number: int) -> str:
        entered[number] += 1
        return ctx.interrupt(number, str) if number % 2 else "free"

    async def run(ctx: Context, input: str) -> list[str]:
        return await ctx.map(item, range(4), concurrency=concurrency)

    async with Runner(custom(run), store=store) as runner:
        one, three = (await runner.run("go", run_id="r")).interrupts
        assert (one.info, three.info) == (1, 3)
        assert (await runner.resume("r", {three.id: "c"})).interrupts == [one]
        assert (await runner.resume("r", {one.id: "a"})).output == ["free", "a", "free", "c"]
    assert entered == {0: 1, 1: 2, 2: 1, 3: 2}


async def test_collected_errors_come_back_in_place_on_replay_too() -> None:
    calls, seen = [], []

    async def item(ctx: Context, number: int) -> float:
        calls.append(number)
        return 1 / number

    async def run(ctx: Context, input: str) -> None:
        seen.append(repr(await ctx.map(item, [1, 0, 2], on_error="collect")))
        ctx.interrupt("?")

    async with Runner(custom(run), store="memory") as runner:
        await answer(runner, await runner.run("go"), None)
    assert (calls, seen) == ([1, 0, 2], ["[1.0, ZeroDivisionError('division by zero'), 0.5]"] * 2)


@pytest.mark.parametrize("ending", [OSError, Crash])
async def test_a_map_that_broke_off_goes_on_with_no_finished_item_repeated(store: Store, ending: type) -> None:
    calls = Counter[int]()

    async def work(number: int) -> int:
        calls[number] += 1
        if number == 20 and calls[number] == 1:
            raise ending
        return number

    async def item(ctx: Context, number: int) -> int:
        return await ctx.step("work", work, number, idempotent=True)

    async def run(ctx: Context, input: str) -> int:
        return sum(await ctx.map(item, range(100), concurrency=4))

    async with Runner(custom(run), store=store) as runner:
        with pytest.raises(ending):
            await runner.run("go", run_id="r")
        assert len(calls) < 50
        assert (await runner.resume("r")).output == sum(range(100))
    assert calls == Counter([*range(100), 20])


@pytest.mark.parametrize("options", [{"concurrency": 0}, {"on_error": "ignore"}])
async def test_bad_options_are_refused(options: dict) -> None:
    async def run(ctx: Context, input: str) -> None:
        await ctx.map(run, [1], **options)

    async with Runner(custom(run), store="memory") as runner:
        with pytest.raises(UsageError, match="A map needs"):
            await runner.run("go")


async def test_a_result_passed_on_to_a_step_is_the_same_argument_on_replay() -> None:
    class Order(BaseModel):
        number: int
        note: str = ""

    async def item(ctx: Context, number: int) -> Order:
        return Order(number=number)

    async def run(ctx: Context, input: str) -> None:
        await ctx.step("ship", lambda orders: None, await ctx.map(item, [1]))
        ctx.interrupt("?")

    async with Runner(custom(run), store="memory") as runner:
        assert (await answer(runner, await runner.run("go"), None)).status == "completed"
