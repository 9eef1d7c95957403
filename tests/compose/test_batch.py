"""Large maps and long cycles: a kill repeats nothing that had finished, and storage is linear."""

import asyncio
import signal
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import pytest

from bide import Agent, Context, Runner
from bide.compose import END, START, Graph, Map
from bide.events import NodeEnd
from bide.stores import MemoryStore
from bide.testing import ScriptedModel
from tests.compose import batch
from tests.compose.durable import RUN, Job, chain

SIZE = 20_000


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
async def test_a_batch_that_is_killed_halfway_repeats_no_finished_item_and_collects_its_poison(tmp_path: Path) -> None:
    command = sys.executable, "-m", "tests.compose.batch", str(tmp_path), str(SIZE)
    process = await asyncio.create_subprocess_exec(*command, cwd=Path(__file__).parents[2])
    assert await process.wait() == -signal.SIGKILL

    async with Runner(batch.build(ledger := tmp_path / "ledger"), store=f"sqlite:///{tmp_path}/bide.db") as runner:
        finished = {event.item async for event in runner.events(batch.RUN) if isinstance(event, NodeEnd)}
        result = await runner.resume(batch.RUN)

    calls = Counter(map(int, ledger.read_text().split()))
    repeated = {item for item, count in calls.items() if count > 1}
    assert abs(len(finished) - SIZE // 2) <= batch.CONCURRENCY
    assert (len(calls), repeated & finished) == (SIZE, set())
    assert 1 <= len(repeated) <= batch.CONCURRENCY
    expected = [ValueError(item) if batch.is_poison(item) else 2 * item for item in range(SIZE)]
    assert list(map(repr, result.output)) == list(map(repr, expected))


async def note(value: Any, ctx: Context) -> Any:
    ctx.state.setdefault("log", []).append("x" * 50)
    return value


def sized(shape: str, size: int) -> tuple[Any, Any]:
    if shape == "cycle":
        graph = Graph("flow").add_node("note", note).add_node("add", lambda count: count + 1)
        graph.add_edge(START, "note").add_edge("note", "add")
        return graph.add_branch("add", lambda count: END if count == size else "note", ["note", END]), 0
    agent = Agent("agent", model=ScriptedModel(*["Done."] * size))
    item = {"functions": note, "subgraphs": chain("each", note, note), "agents": agent}[shape]
    return chain("flow", Map(item)), ["item"] * size


@pytest.mark.parametrize("shape", ["cycle", "functions", "subgraphs", "agents"])
async def test_storage_is_linear(shape: str) -> None:
    async def stored(size: int) -> int:
        flow, input = sized(shape, size)
        await Job(flow, store := MemoryStore()).run(input)
        return sum(map(len, (await store.load(RUN)).batches))

    assert await stored(100) < 10.5 * await stored(10)


async def test_a_resume_stores_only_what_its_answer_sets_going() -> None:
    async def growth(size: int) -> int:
        job = Job(chain("flow", Map(chain("each", note, pause_before=True))), MemoryStore())
        first, *_ = (await job.run(["item"] * size)).interrupts
        before = len((await job.store.load(RUN)).batches)
        await job.resume({first.id: True})
        return sum(map(len, (await job.store.load(RUN)).batches[before:]))

    assert await growth(200) < 1.1 * await growth(2)
