"""Graphs under a runner's plugins, and calls in memory, which store only what somebody can read."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from typing import Any

import pytest

from bide import BaseAgent, Context, LimitReached, Middleware, Runner, Store
from bide.compose import END, START, Chain, Graph, InvalidInput, Map, RetryPolicy
from bide.middleware import Budget, BudgetExceeded
from bide.testing import ScriptedModel
from tests.support import custom


class Inputs(Middleware):
    def __init__(self) -> None:
        self.seen: list[tuple[str, Any, Any]] = []

    @contextmanager
    def observe(self, step: Any) -> Iterator[None]:
        at_start = step.input
        yield
        if step.kind == "node":
            self.seen.append((step.name, at_start, step.input))


async def double(number: int) -> int:
    return number * 2


async def test_an_observer_gets_a_nodes_input_once_it_is_whole() -> None:
    reading = asyncio.Event()

    async def spell(numbers: list[int]) -> AsyncIterator[str]:
        for number in numbers:
            yield str(number)
            await reading.wait()

    async def read(pieces: AsyncIterator[str]) -> str:
        reading.set()
        return "".join([piece async for piece in pieces])

    flow, inputs = Chain("flow").append(Map(double, concurrency=1)).append(spell).append(read).compile(), Inputs()
    await Runner(flow, store="memory", middleware=[inputs]).run([1, 2])
    assert inputs.seen == [
        ("double", 1, 1),
        ("double", 2, 2),
        ("double", [1, 2], [1, 2]),
        ("spell", [2, 4], [2, 4]),
        ("read", None, "24"),
    ]


async def test_an_observer_gets_none_for_an_input_that_is_wrong() -> None:
    flow, inputs = Chain("flow").append(lambda _: "two").append(double).compile(), Inputs()
    with pytest.raises(InvalidInput):
        await Runner(flow, store="memory", middleware=[inputs]).run("go")
    assert inputs.seen == [("function", "go", "go"), ("double", None, None)]


class MapsInCode(BaseAgent[Any]):
    def __init__(self, inner: BaseAgent[Any]) -> None:
        super().__init__("flow", sub_agents=[inner])

    async def run(self, ctx: Context[Any], input: Any) -> Any:
        async def each(ctx: Context[Any], item: str) -> Any:
            return await ctx.run(self.sub_agents[0], item)

        return await ctx.map(each, input, concurrency=2, on_error="collect")


@pytest.mark.parametrize("in_code", [False, True])
async def test_a_used_up_budget_is_neither_collected_nor_retried(store: Store, in_code: bool) -> None:
    model, events = ScriptedModel(*["ok"] * 5), []
    one = Chain("one").append(model, output_type=str, retries=RetryPolicy(wait=0)).compile()
    flow = MapsInCode(one) if in_code else Chain("flow").append(Map(one, concurrency=2, on_error="collect")).compile()
    runner = Runner(flow, store=store, middleware=[Budget(calls=2)], listeners=[lambda e: events.append(e.type)])
    with pytest.raises(BudgetExceeded):
        await runner.run(list("abcde"), run_id="r")
    assert "retry" not in events
    result = await Runner(flow, store=store, middleware=[Budget(calls=5)]).resume("r")
    assert (result.output, len(model.requests)) == (["ok"] * 5, 5)


async def test_an_item_whose_error_was_collected_does_not_run_again_when_a_limit_is_raised(store: Store) -> None:
    ran, limit = [], [True]

    async def work(item: str) -> str:
        ran.append(item)
        if item == "poison":
            raise ValueError(item)
        if limit:
            raise LimitReached(limit.pop())
        return item

    async def each(ctx: Context, item: str) -> str:
        return await ctx.step("work", work, item)

    async def run(ctx: Context, input: Any) -> str:
        return repr(await ctx.map(each, ["poison", "fine"], concurrency=1, on_error="collect"))

    runner = Runner(custom(run), store=store)
    with pytest.raises(LimitReached):
        await runner.run("Go", run_id="r")
    assert (await runner.resume("r")).output == "[ValueError('poison'), 'fine']"
    assert ran == ["poison", "fine", "fine"]


async def test_a_call_in_memory_lets_other_tasks_run() -> None:
    done = asyncio.Event()

    async def spin(number: int) -> int:
        asyncio.get_running_loop().call_soon(done.set)
        return number + 1

    graph = Graph("flow").add_node("spin", spin).add_edge(START, "spin")
    graph.add_branch("spin", lambda _: END if done.is_set() else "spin", [END, "spin"])
    assert await graph.compile(max_steps=1000).invoke(0) <= 100


async def test_a_listener_of_a_call_in_memory_hears_of_a_node_while_it_runs() -> None:
    heard = asyncio.Event()

    async def wait(text: str) -> str:
        await heard.wait()
        return text

    flow = Chain("flow").append(wait).compile()
    async with asyncio.timeout(10):
        assert await flow.invoke("hi", listeners=[lambda event: event.type == "node_start" and heard.set()]) == "hi"


async def test_a_call_in_memory_leaves_the_flow_durable(store: Store) -> None:
    async def look(_: str) -> list[str]:
        return [event.type async for event in runner.events("r")] if runner else []

    runner, flow = None, Chain("flow").append(look).compile()
    await flow.invoke("hi")
    runner = Runner(flow, store=store)
    assert "node_start" in (await runner.run("hi", run_id="r")).output
