"""Nothing outlives its owner."""

import asyncio
import contextlib
import gc
import os
import threading
import tracemalloc
import weakref
from pathlib import Path
from typing import Any

import pytest

from bide import Agent, Context, Runner, ToolCall, tool
from bide.stores import SQLiteStore
from tests.mock_openai import MockOpenAI
from tests.support import scripted

counts_files = pytest.mark.skipif(not os.path.isdir("/proc/self/fd"), reason="counts open files through /proc")


class Deps:
    pass


def resources() -> tuple[int, int, int]:
    gc.collect()
    return len(asyncio.all_tasks()), threading.active_count(), len(os.listdir("/proc/self/fd"))


async def one_run(store: SQLiteStore, ending: str) -> list[weakref.ref[Any]]:
    started = asyncio.Event()

    async def work(ctx: Context) -> str:
        ctx.state["data"] = "x" * 10_000
        started.set()
        if ending == "cancelled":
            await asyncio.Event().wait()
        return "ok"

    agent, deps = scripted(ToolCall("work"), "done" if ending == "completed" else OSError(), tools=[work]), Deps()
    runner = Runner(agent, store=store, listeners=[lambda event: None])
    run = await runner.run("go", deps=deps).start()
    if ending == "cancelled":
        await started.wait()
        await run.cancel("now")
    with contextlib.suppress(OSError):
        await run
    assert (await runner.get(run.run_id)).status == ending
    return [weakref.ref(each) for each in (agent, deps, run)]


@counts_files
async def test_a_thousand_ended_runs_leave_nothing_behind(tmp_path: Path) -> None:
    store = SQLiteStore(tmp_path / "s.db")

    async def batch(size: int) -> None:
        endings = ["completed", "failed", "cancelled"] * (size // 3)
        references = await asyncio.gather(*(one_run(store, ending) for ending in endings))
        gc.collect()
        assert not [alive for each in references for reference in each if (alive := reference())]

    await batch(900)
    before = resources()
    tracemalloc.start()
    try:
        await batch(102)
        await asyncio.sleep(0)
        assert resources() == before
        assert tracemalloc.get_traced_memory()[0] < 102 * 2_000  # Each run held over 10,000 bytes.
    finally:
        tracemalloc.stop()
        await store.close()


@counts_files
async def test_closing_the_runner_ends_its_runs_threads_and_connections() -> None:
    started = asyncio.Event()

    async def hang() -> None:
        started.set()
        await asyncio.Event().wait()

    before = resources()
    with MockOpenAI(ToolCall("in_thread"), ToolCall("hang")) as server:
        agent = Agent("agent", model=server.model(), tools=[hang, tool(lambda: 1, name="in_thread")])
        async with Runner(agent, listeners=[lambda event: None]) as runner:
            run = await runner.run("go").start()
            await started.wait()
    assert resources() == before
    assert (await run).status == "cancelled"


async def test_a_pooled_connection_does_not_keep_the_run_that_opened_it() -> None:
    with MockOpenAI("hi") as server:
        async with Runner(Agent("agent", model=server.model()), store="memory") as runner:
            deps = Deps()
            await runner.run("go", deps=deps)
            reference = weakref.ref(deps)
            del deps
            await asyncio.sleep(0)
            gc.collect()
            assert reference() is None


async def test_sixty_sync_calls_run_at_once() -> None:
    everyone = threading.Barrier(60, timeout=30)
    agent = scripted([ToolCall("meet")] * 60, "done", tools=[tool(lambda: everyone.wait(), name="meet")])
    async with Runner(agent, store="memory") as runner:
        result = await runner.run("go")
    assert sorted(int(message.text) for message in result.messages if message.role == "tool") == list(range(60))


def test_a_script_needs_no_async_with() -> None:
    before = threading.active_count()
    assert Runner(scripted("hi")).run_sync("go").output == "hi"
    assert threading.active_count() == before
