"""A node that runs on each item of a list."""

import asyncio
from collections import Counter
from typing import Any

import pytest

from bide import Agent, Approve, Context, Outcome, Reject, Rejected, Store
from bide.compose import Chain, InvalidInput, Map
from bide.testing import ScriptedModel
from tests.compose.durable import Calls, Job, asked, attempts, beside, chain, settle
from tests.support import Crash


async def test_results_keep_the_order_of_the_items_and_no_more_run_than_the_cap(store: Store) -> None:
    running, counts, ended = set(), [], [asyncio.Event() for _ in range(6)]

    async def square(item: int) -> int:
        running.add(item)
        if item % 3 < 2:
            await ended[item + 1].wait()
        await settle()
        counts.append(len(running))
        running.remove(item)
        ended[item].set()
        return item * item

    job = Job(chain("flow", Map(square, concurrency=3)), store)

    assert (await job.run(list(range(6)))).output == [0, 1, 4, 9, 16, 25]
    assert max(counts) == 3
    assert [event.item for event in await job.events("node_start")] == [None, *range(6)]


async def test_an_empty_list_gives_an_empty_list_and_maps_nest() -> None:
    assert await chain("flow", Map(str)).compile().invoke([]) == []
    assert await chain("flow", Map(Map(abs))).compile().invoke([[-1, 2], [], [-3]]) == [[1, 2], [], [3]]


async def test_each_item_has_its_own_retries(store: Store) -> None:
    tries = Counter[int]()

    def stumble(item: int) -> int:
        tries[item] += 1
        if tries[item] <= item:
            raise OSError(item)
        return item

    job = Job(chain("flow", Map(stumble, on_error="collect"), retries=attempts(3)), store)

    assert repr((await job.run([0, 1, 2, 3])).output) == "[0, 1, 2, OSError(3)]"
    assert tries == {0: 1, 1: 2, 2: 3, 3: 3}


async def test_each_item_pauses_alone_and_holds_no_place(store: Store) -> None:
    calls = Calls()

    def ask(item: str, ctx: Context) -> str:
        return item if item == "free a" else ctx.interrupt(item, str)

    job = Job(chain("flow", Map(chain("each", calls.node("a"), ask, calls.node("b")), concurrency=1)), store)
    paused = await job.run(["x", "y", "free"])
    x, y = paused.interrupts
    assert (asked(paused), x.info, y.info) == ([("input", "flow/each/ask")] * 2, "x a", "y a")

    assert (await job.resume({y.id: "Y"})).interrupts == [x]
    assert calls == ["a", "a", "a", "b", "b"]
    assert (await job.answer("X")).output == ["X b", "Y b", "free a b"]


@pytest.mark.parametrize("where", ["pause_before", "pause_after"])
async def test_each_item_is_approved_replaced_or_rejected_alone(store: Store, where: str) -> None:
    job = Job(chain("flow", Map(lambda item: item, on_error="collect"), **{where: True}), store)
    first, second, third = (await job.run([1, 2, 3])).interrupts

    assert (await job.resume({third.id: Reject("No."), first.id: True})).interrupts == [second]
    *passed, rejected = (await job.answer(Approve({"value": 20}))).output
    assert (passed, type(rejected)) == ([1, 20], Rejected)


async def test_a_final_failure_stops_the_rest_and_a_resume_repeats_only_that_item(store: Store) -> None:
    seen, failed = [], asyncio.Event()

    async def work(item: int) -> int:
        seen.append(item)
        if item == 1 and not failed.is_set():
            failed.set()
            raise OSError
        await failed.wait()
        return item

    job = Job(chain("flow", Map(work, concurrency=2)), store)
    with pytest.raises(OSError):
        await job.run([0, 1, 2, 3])
    assert 3 not in seen

    assert (await job.resume()).output == [0, 1, 2, 3]
    assert sorted(seen) == [0, 1, 1, 2, 3]


async def test_collected_errors_reach_the_next_node_also_after_a_pause(store: Store) -> None:
    def invert(item: int) -> float:
        return 1 / item

    def kinds(results: list[float | Exception]) -> list[str]:
        return [type(result).__name__ for result in results]

    job = Job(Chain("flow").append(Map(invert, on_error="collect")).append(kinds, pause_before=True), store)
    await job.run([1, 0])

    assert (await job.answer(True)).output == ["float", "ZeroDivisionError"]


async def test_an_item_of_the_wrong_type_fails_only_itself() -> None:
    def double(item: int) -> int:
        return 2 * item

    good, bad = await chain("flow", lambda value: [1, "text"], Map(double, on_error="collect")).compile().invoke(0)

    assert (good, type(bad)) == (2, InvalidInput)


@pytest.mark.parametrize("retried", [False, True])
async def test_an_error_is_not_collected_while_an_effect_beside_it_is_in_doubt(store: Store, retried: bool) -> None:
    calls = Calls()
    bad = calls.node("bad", *[OSError()] * 9)
    line = chain("line", calls.node("a"), calls.node("pay", Crash()))

    async def wait(value: Any) -> Any:
        while "pay" not in calls:
            await asyncio.sleep(0)
        return await bad(value)

    item = beside("each", bad=wait, line=line)
    job = Job(chain("flow", Map(item, on_error="collect"), retries=attempts(1 + retried)), store)
    with pytest.raises(Crash):
        await job.run(["in"])

    assert asked(await job.resume()) == [("unknown_outcome", "flow/each/line/pay")]
    assert repr((await job.answer(Outcome("paid"))).output) == "[OSError()]"
    assert calls.count("pay") == 1


async def test_an_agent_that_gets_the_history_does_not_see_other_items(store: Store) -> None:
    model = ScriptedModel("About x.", "About y.")
    item = Chain("each").append(Agent("agent", model=model), include_history=True)

    await Job(chain("flow", Map(item, concurrency=1)), store).run(["x", "y"])

    assert [message.text for message in model.requests[1].messages] == ['["x","y"]', "y"]
