"""Stopping a graph from outside, and what is left afterwards."""

import asyncio
import gc
import threading
import weakref
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import pytest

from bide import Context, Outcome, Runner, Store
from bide.compose import Map, NodeTimeout
from bide.engine.journal import Journal
from tests.compose.durable import LIMIT, RUN, Calls, Clock, Job, asked, beside, chain, forever, settle


class Held:
    """A node that waits until it is let go."""

    def __init__(self, count: int = 1) -> None:
        self.all_started, self.released, self._left = asyncio.Event(), asyncio.Event(), count

    async def hold(self, value: Any) -> Any:
        self._left -= 1
        if not self._left:
            self.all_started.set()
        await self.released.wait()
        return value


async def test_at_a_safe_point_running_nodes_and_items_finish_and_no_other_starts(store: Store) -> None:
    calls, held = Calls(), Held(3)
    line = chain("line", held.hold, calls.node("next"))
    job = Job(beside("flow", line=line, items=Map(held.hold, concurrency=2)), store)
    async with job.runner() as runner:
        run = await runner.run([1, 2, 3], run_id=RUN).start()
        await held.all_started.wait()
        cancel = asyncio.create_task(run.cancel())
        await settle()
        held.released.set()
        assert await cancel == "cancelled"

    ended = [(event.name, event.item) for event in await job.events("node_end")]
    assert (sorted(ended), calls) == ([("hold", None), ("items", 0), ("items", 1)], [])
    assert (await job.resume()).output == ["[1, 2, 3] next", [1, 2, 3]]


@pytest.mark.parametrize("how", ["now", "timeout", "another runner"])
async def test_nodes_that_are_stopped_are_treated_as_after_a_crash(store: Store, how: str) -> None:
    held = Held(2)
    job = Job(beside("flow", look=(held.hold, {"idempotent": True}), sub=chain("sub", held.hold)), store)
    async with job.runner() as runner, job.runner() as other:
        run = await runner.run("in", run_id=RUN).start()
        await held.all_started.wait()
        if how == "timeout":
            assert await run.cancel(timeout=0) == "timed_out"
        else:
            assert await (runner if how == "now" else other).cancel(RUN, "now") == "cancelled"
    held.released.set()

    assert asked(await job.resume()) == [("unknown_outcome", "flow/sub/hold")]
    assert (await job.answer(Outcome("told"))).output == ["in", "told"]


async def test_a_cancel_waits_for_a_thread_and_keeps_its_result(store: Store) -> None:
    calls, started, released = Calls(), threading.Event(), threading.Event()

    def pay(value: str) -> str:
        calls.append("pay")
        started.set()
        released.wait()
        return "paid"

    job = Job(chain("flow", pay, calls.node("next")), store)
    async with job.runner() as runner:
        run = await runner.run("in", run_id=RUN).start()
        await asyncio.to_thread(started.wait)
        cancel = asyncio.create_task(run.cancel("now"))
        await settle()
        released.set()
        assert (await cancel, calls) == ("cancelled", ["pay"])

    assert (await job.resume()).output == "paid next"
    assert calls == ["pay", "next"]


@pytest.mark.parametrize("ending", ["completed", "paused", "failed", "cancelled", "timed out"])
async def test_no_task_generator_or_memory_is_left(store: Store, ending: str) -> None:
    clock, reading, closed, journals = Clock(), asyncio.Event(), [], list[weakref.ref[Journal]]()

    async def speak(value: str, ctx: Context) -> AsyncIterator[str]:
        journals.append(weakref.ref(ctx._execution.journal))
        try:
            yield value
            await reading.wait()
            if ending == "paused":
                ctx.interrupt("Go on?")
            if ending == "failed":
                raise OSError
            if ending != "completed":
                await (clock.hang() if ending == "timed out" else forever())
        finally:
            closed.append("speak")

    async def listen(chunks: AsyncIterator[str]) -> AsyncIterator[str]:
        try:
            async for chunk in chunks:
                reading.set()
                yield chunk
        finally:
            closed.append("listen")

    item = chain("each", speak, listen, str, idempotent=True)
    flow = chain("flow", Map(item), timeout=LIMIT).compile()
    tasks = asyncio.all_tasks()
    async with Runner(flow, store=store) as runner:
        run = await runner.run(["in"]).start()
        await reading.wait()
        if ending == "cancelled":
            await run.cancel("now")
        with suppress(OSError, NodeTimeout):
            await run

        assert (asyncio.all_tasks(), sorted(closed)) == (tasks, ["listen", "speak"])
        del run
        await settle()
        gc.collect()
        assert [journal() for journal in journals] == [None]
