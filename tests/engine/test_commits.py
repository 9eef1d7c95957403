"""When records reach the store, how many there are, and what happens when the store fails."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

import pytest

from bide import Context, Runner, SequentialAgent, StoreError, ToolCall, tool
from bide.engine import execution
from bide.stores import Batch, MemoryStore, RunInfo
from tests.support import custom, scripted


class WatchedStore(MemoryStore):
    def __init__(self, before: Callable[[Batch], Any] | None = None, after: Callable[[Batch], Any] | None = None):
        super().__init__()
        self.before, self.after = before, after
        self.written = b""

    async def append(self, info: RunInfo, owner: int, batch: Batch) -> bool:
        if self.before:
            self.before(batch)
        await asyncio.sleep(0)
        written = await super().append(info, owner, batch)
        self.written += batch.records
        if self.after:
            self.after(batch)
        await asyncio.sleep(0)
        return written


def fail(batch: Batch) -> None:
    raise StoreError("The disk is full.")


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(execution, "COMMIT_RETRY_DELAYS", (0, 0))


async def stored(turns: int, calls: int) -> list[bytes]:
    async def note(text: str, ctx: Context) -> str:
        ctx.state["notes"].append(text)
        return text

    agent = scripted(*[[ToolCall("note", {"text": "x" * 100})] * calls] * turns, "done", tools=[note], max_turns=999)
    async with Runner(agent, store="memory") as runner:
        await runner.run("go", run_id="r", state={"notes": []})
        return (await runner.store.load("r")).batches


@pytest.mark.parametrize("calls", [1, 5])
async def test_a_tool_turn_costs_one_commit_and_at_most_one_for_each_call(calls: int) -> None:
    assert len(await stored(11, calls)) - len(await stored(1, calls)) <= 10 * (1 + calls)


async def test_twice_the_turns_store_twice_the_bytes() -> None:
    short, long = [sum(map(len, await stored(turns, 1))) for turns in (100, 200)]
    assert 1.9 < long / short < 2.1


async def test_a_step_is_stored_as_started_before_it_runs_and_as_ended_before_it_returns() -> None:
    store, seen = WatchedStore(), []

    async def pay() -> str:
        seen.append(b'["try",' in store.written)
        return "receipt-1"

    async def run(ctx: Context, input: str) -> None:
        await ctx.step("pay", pay)
        seen.append(b"receipt-1" in store.written)

    await Runner(custom(run), store=store).run("go")
    assert seen == [True, True]


async def test_a_finished_call_is_stored_while_its_neighbour_still_runs() -> None:
    stored = asyncio.Event()
    store = WatchedStore(after=lambda batch: b"receipt-1" in batch.records and stored.set())

    async def quick() -> str:
        return "receipt-1"

    async def slow() -> None:
        await stored.wait()

    agent = scripted([ToolCall("slow"), ToolCall("quick")], "done", tools=[slow, quick])
    async with asyncio.timeout(30):
        assert (await Runner(agent, store=store).run("go")).output == "done"


@pytest.mark.parametrize("when", ["before", "after"])
async def test_a_commit_that_fails_once_is_retried_and_written_once(when: str) -> None:
    failed = set()

    def fail_once(batch: Batch) -> None:
        if batch.position not in failed:
            failed.add(batch.position)
            fail(batch)

    agent = scripted(ToolCall("pay"), "done", tools=[tool(lambda: "paid", name="pay")])
    runner = Runner(agent, store=WatchedStore(**{when: fail_once}))
    result = await runner.run("go")
    assert (result.output, await runner.get(result.run_id)) == ("done", result)


async def test_a_failing_store_stops_the_run_whatever_the_code_catches() -> None:
    store, paid = WatchedStore(before=fail), []

    async def run(ctx: Context, input: str) -> None:
        for number in range(2):
            with contextlib.suppress(BaseException):
                await ctx.step("pay", paid.append, number)

    runner = Runner(custom(run), store=store)
    with pytest.raises(StoreError, match="disk is full"):
        await runner.run("go", run_id="r")
    assert (paid, (await runner.get("r")).status) == ([], "crashed")
    store.before = None
    assert ((await runner.resume("r")).status, paid) == ("completed", [0, 1])


@pytest.mark.parametrize("when", ["before", "after"])
async def test_a_cancel_during_the_commit_that_starts_a_call_leaves_no_doubt(when: str) -> None:
    paid, cancels = [], []

    def cancel(batch: Batch) -> None:
        if b'["try",' in batch.records and not cancels:
            cancels.append(waiter.cancel())

    agent = scripted(ToolCall("pay"), "done", tools=[tool(lambda: paid.append(1), name="pay")])
    store = WatchedStore(before=cancel)
    runner = Runner(agent, store=store)
    if when == "after":
        store.before, store.after = None, lambda batch: b'["try",' in batch.records and run._control.stop("now")
    run = runner.run("go", run_id="r")
    waiter = asyncio.ensure_future(run)
    await asyncio.wait([waiter])
    store.after = None
    assert ((await runner.get("r")).status, paid) == ("cancelled", [])
    assert ((await runner.resume("r")).output, paid) == ("done", [1])


async def test_a_reply_is_stored_before_the_next_agents_code_runs() -> None:
    store = WatchedStore()

    async def look(ctx: Context, input: str) -> bool:
        return b"the reply" in store.written

    root = SequentialAgent("both", [scripted("the reply"), custom(look)])
    assert (await Runner(root, store=store).run("go")).output is True


async def test_a_run_that_never_waits_can_still_be_cancelled() -> None:
    async def nothing() -> None:
        pass

    async def run(ctx: Context, input: str) -> None:
        for _ in range(10_000):
            await ctx.step("nothing", nothing)

    started = await Runner(custom(run), store="memory").run("go").start()
    assert await started.cancel() == "cancelled"
