"""Time per turn and stored bytes in a run of 1,000 turns, with each middleware that is meant for long runs."""

import asyncio
import statistics
import time
from itertools import pairwise

from bide import Agent, Message, Runner, ToolCall, tool
from bide.messages import Usage
from bide.middleware import Budget, Reduce, Reflect, Summarize, ToolSearch, Trim

TURNS, RUNS = 1000, 5


async def fetch() -> str:
    """Get a page."""
    return "x" * 400


class Worker:
    def __init__(self) -> None:
        self.times: list[float] = []

    async def generate(self, messages, *, tools=(), settings=None) -> Message:
        self.times.append(time.process_time())
        reply = Message.assistant(ToolCall("fetch") if len(self.times) <= TURNS else "Done.")
        return Message("assistant", reply.content, usage=Usage(50 * len(messages), 5))


class Writer:
    async def generate(self, messages, *, tools=(), settings=None) -> Message:
        return Message.assistant("A summary. " * 100)


CASES = {
    "none": [],
    "Summarize": [Summarize(Writer(), max_tokens=2000)],
    "Reduce": [Reduce(max_tokens=2000)],
    "both": [Reduce(max_tokens=1500), Summarize(Writer(), max_tokens=2000)],
    "ToolSearch": [ToolSearch([tool(fetch, name=f"tool_{number}") for number in range(1000)])],
    "Trim": [Trim(40)],
    "Reflect": [Reflect()],
    "Budget": [Budget(tokens=10**12, per="app", period="day")],
}


async def measure(middleware) -> tuple[float, float, int]:
    model = Worker()
    agent = Agent("agent", model=model, tools=[fetch], middleware=middleware, max_turns=TURNS + 1)
    async with Runner(agent, store="memory") as runner:
        result = await runner.run("Go.")
        stored = sum(map(len, (await runner.store.load(result.run_id)).batches))
    turns = [(later - earlier) * 1000 for earlier, later in pairwise(model.times)]
    return statistics.mean(turns[:100]), statistics.mean(turns[-100:]), stored // TURNS


if __name__ == "__main__":
    print("middleware   ms, first 100   ms, last 100   bytes a turn")
    for name, middleware in CASES.items():
        runs = [asyncio.run(measure(middleware)) for _ in range(RUNS)]
        first, last, stored = map(statistics.median, zip(*runs, strict=True))
        print(f"{name:12} {first:13.2f} {last:14.2f} {stored:14}")
