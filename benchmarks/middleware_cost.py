"""What a tool turn costs under 0, 1 and 5 middleware that only pass calls on. The model is in the process."""

import asyncio
import statistics
import tempfile
import time
from itertools import pairwise
from typing import Any

from bide import Agent, Message, Middleware, Runner, ToolCall

TURNS, ROUNDS = 1000, 5


class Model:
    def __init__(self) -> None:
        self.times: list[float] = []

    async def generate(self, messages: Any, **options: Any) -> Message:
        self.times.append(time.process_time())
        turn = len(self.times)
        return Message.assistant(ToolCall("echo", {"text": "hi"}, f"c{turn}") if turn <= TURNS else "Done.")


async def echo(text: str) -> str:
    return text


async def pass_on(ctx: Any, value: Any, call_next: Any) -> Any:
    return await call_next(value)


async def measure(count: int, store: str) -> tuple[float, ...]:
    model = Model()
    middleware = [Middleware(wrap_agent=pass_on, wrap_model=pass_on, wrap_tool=pass_on) for _ in range(count)]
    agent = Agent("agent", model=model, tools=[echo], middleware=middleware, max_turns=TURNS + 1)
    async with Runner(agent, store=store) as runner:
        batches = (await runner.store.load((await runner.run("Go.")).run_id)).batches
    costs = [(later - earlier) * 1e6 for earlier, later in pairwise(model.times)]
    first, last = statistics.median(costs[:100]), statistics.median(costs[-100:])
    return first, last, len(batches) / TURNS, sum(map(len, batches)) / TURNS


async def main() -> None:
    print("store, middleware: CPU µs in the first and the last 100 turns, commits, bytes; all per turn")
    with tempfile.TemporaryDirectory() as folder:
        for store in "memory", f"sqlite:///{folder}/bide.db":
            for count in 0, 1, 5:
                rounds = [await measure(count, store) for _ in range(ROUNDS)]
                best = [round(min(column)) for column in zip(*rounds, strict=True)]
                print(f"{store.partition(':')[0]}, {count}:", *best)


if __name__ == "__main__":
    asyncio.run(main())
