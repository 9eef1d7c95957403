"""Props for the tests of a runner in a service."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import pytest

from bide import Agent, Context, Result, Runner, Store, StoreError, ToolCall
from bide.testing import Request
from tests.support import Crash, scripted
from tests.teams import Gate, soon


def obedient(*tools: Any, name: str = "agent", **options: Any) -> Agent:
    """It calls the tool that the latest message names, as in "pay 5", and answers anything else with "re: <it>"."""

    def reply(request: Request) -> Any:
        last = request.messages[-1]
        word, _, amount = last.text.partition(" ")
        if last.role == "user" and word in [tool.name for tool in request.tools]:
            return ToolCall(word, {"amount": int(amount)} if amount else {})
        return f"re: {last.text}"

    return scripted(*[reply] * 100, name=name, tools=tools, **options)


async def die(ctx: Context) -> str:
    """Kills its process, unless that was given deps."""
    if ctx.deps is None:
        raise Crash
    return f"survived with {ctx.deps}"


async def crash(run: Awaitable[Any]) -> None:
    with pytest.raises(Crash):
        await run


def yes(paused: Result) -> dict[str, bool]:
    return {interrupt.id: True for interrupt in paused.interrupts}


async def statuses(runner: Runner, session_id: str = "s") -> list[str]:
    return [run.status for run in reversed(await runner.list_runs(session_id=session_id))]


async def talk(runner: Runner, session_id: str = "s") -> list[str]:
    return [message.text for message in (await runner.get_session(session_id)).messages if message.text]


async def reaches(runner: Runner, run_id: str, status: str) -> Result:
    async def poll() -> Result:
        while (await runner.info(run_id)).status != status:
            await asyncio.sleep(0.005)
        return await runner.get(run_id)

    result: Result = await soon(poll())
    return result


def intercepted(store: Store, before: Callable[[str], Awaitable[None]]) -> Store:
    """The same store as another process has it, where `before` gets the name of each call first."""

    def wrapped(name: str) -> Any:
        async def call(self: Store, *args: Any, **options: Any) -> Any:
            await before(name)
            return await getattr(store.scoped(self.tenant), name)(*args, **options)

        return call

    methods = {name: wrapped(name) for name in Store.__abstractmethods__}
    other: Store = type("Intercepted", (Store,), methods)()
    return other


def held_at(store: Store, method: str, gate: Gate) -> Store:
    async def before(name: str) -> None:
        if name == method:
            await gate.hold()

    return intercepted(store, before)


def meeting(store: Store, method: str, parties: int = 2) -> list[Store]:
    """Stores whose first calls of `method` wait for one another, so that all have decided before any writes."""
    barrier = asyncio.Barrier(parties)

    def party() -> Store:
        waits = [True]

        async def before(name: str) -> None:
            if name == method and waits and waits.pop():
                await soon(barrier.wait())

        return intercepted(store, before)

    return [party() for _ in range(parties)]


class Outage:
    """A store that fails once it has taken `after` more calls, until that is set to None."""

    def __init__(self, store: Store, after: int | None = None) -> None:
        self.after, self.calls, self.struck = after, list[str](), asyncio.Event()
        self.store = intercepted(store, self._before)

    async def _before(self, name: str) -> None:
        if name == "stop_requests":  # It comes by the clock.
            return
        self.calls.append(name)
        if self.after is not None and name != "release":
            self.after -= 1
            if self.after < 0:
                self.struck.set()
                raise StoreError("The store is down.")


@contextlib.asynccontextmanager
async def no_task_left() -> AsyncIterator[None]:
    def ours() -> "set[asyncio.Task[Any]]":
        return {task for task in asyncio.all_tasks() if "bide" in repr(task) and "stores" not in repr(task)}

    before = ours()
    yield
    assert ours() <= before
