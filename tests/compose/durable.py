"""What the tests of pausing, retrying, cancelling and resuming graphs share."""

import asyncio
from collections.abc import Callable
from typing import Any

from bide import BaseAgent, Result, Runner, Store
from bide.compose import END, START, Chain, Graph, Passthrough, RetryPolicy

RUN = "run"
LIMIT = 1000
"""A timeout that only `Clock.expire` reaches."""


class Job:
    """One run, each stretch of which has a new runner that knows only the store."""

    def __init__(self, root: Any, store: Store) -> None:
        self.root: BaseAgent = root if isinstance(root, BaseAgent) else root.compile()
        self.store = store

    def runner(self) -> Runner:
        return Runner(self.root, store=self.store)

    async def run(self, input: Any, **options: Any) -> Result:
        async with self.runner() as runner:
            return await runner.run(input, run_id=RUN, **options)

    async def resume(self, answers: dict[str, Any] | None = None) -> Result:
        async with self.runner() as runner:
            return await runner.resume(RUN, answers)

    async def answer(self, answer: Any) -> Result:
        """Answer the only interrupt."""
        [interrupt] = (await self.get()).interrupts
        return await self.resume({interrupt.id: answer})

    async def get(self) -> Result:
        async with self.runner() as runner:
            return await runner.get(RUN)

    async def events(self, type: str) -> list[Any]:
        async with self.runner() as runner:
            return [event async for event in runner.events(RUN) if event.type == type]

    def deployed(self, root: Any) -> "Job":
        return Job(root, self.store)


class Calls(list[str]):
    def node(self, name: str, *errors: BaseException, meet: asyncio.Barrier | None = None) -> Callable[[Any], Any]:
        """A function that notes its call, raises these errors in turn, and then adds its name to its input.

        Its first call waits for the others that `meet`.
        """
        left = list(errors)

        async def run(value: Any) -> Any:
            self.append(name)
            if meet and self.count(name) == 1:
                await meet.wait()
            if left:
                raise left.pop(0)
            return f"{value} {name}"

        run.__name__ = name
        return run


class Clock:
    """Moves the event loop's time on, so that a timeout comes just where a test wants it."""

    def __init__(self) -> None:
        self._loop, self._ahead = asyncio.get_running_loop(), 0
        real = self._loop.time
        self._loop.time = lambda: real() + self._ahead

    def expire(self) -> None:
        """From a thread, this returns once the timeout's cancellation has been delivered."""
        self._ahead += LIMIT
        if not asyncio._get_running_loop():
            asyncio.run_coroutine_threadsafe(settle(), self._loop).result()

    async def hang(self) -> None:
        self.expire()
        await forever()


async def forever() -> None:
    await asyncio.Event().wait()


async def settle() -> None:
    """Let every task get as far as it can without the disk or a timer."""
    for _ in range(50):
        await asyncio.sleep(0)


def attempts(count: int, **options: Any) -> RetryPolicy:
    return RetryPolicy(count, wait=0, **options)


def chain(name: str, *nodes: Any, **options: Any) -> Chain:
    """All the nodes get the options."""
    built = Chain(name)
    for node in nodes:
        built.append(node, **options)
    return built


def beside(name: str, **lines: Any) -> Graph:
    """Nodes that run at once, into a list. Each is a node, or a node and its options."""
    graph = Graph(name).add_node("all", Passthrough(), merge=list).add_edge("all", END)
    for key, line in lines.items():
        node, options = line if isinstance(line, tuple) else (line, {})
        graph.add_node(key, node, **options).add_edge(START, key).add_edge(key, "all")
    return graph


def asked(result: Result) -> list[tuple[str, str]]:
    return [(interrupt.kind, "/".join(interrupt.path)) for interrupt in result.interrupts]
