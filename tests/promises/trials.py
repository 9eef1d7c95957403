"""Running a tree to its end through pauses, failures, crashes and cancels, and comparing two such runs."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from bide import BaseAgent, Result, Run, RunLost, Runner, RunNotFound, Store
from bide import events as e
from bide.stores import Batch, RunInfo
from tests.promises.agents import build
from tests.promises.shapes import Node
from tests.promises.world import TAG_LENGTH, Flaky, World, tag_of
from tests.support import Crash

RUN_ID = "trial"
MOST_RESUMES = 200
Faults = dict[int, str]
"""By point: "crash", or the `when` of a cancel. Point 2n is just before the n-th write, and 2n + 1 just after it."""


@Store.register
class WatchedStore:
    """Awaits `at_write(owner)` before and after each write to the store that it wraps."""

    def __init__(self, store: Store, at_write: Callable[[int], Awaitable[None]]) -> None:
        self._store, self._at_write = store, at_write

    def __getattr__(self, name: str) -> Any:
        method = getattr(self._store, name)

        async def write(info: RunInfo, owner: int, batch: Batch) -> Any:
            await self._at_write(owner)
            written = await method(info, owner, batch)
            await self._at_write(owner)
            return written

        return write if name in ("create", "claim", "append") else method


class Story(NamedTuple):
    """All that must be the same however often a run was stopped."""

    calls: set[str]
    effects: dict[str, Any]
    questions: set[str]
    path: Counter[tuple[str, str]]
    output: Any
    state: dict[str, Any]
    history: list[Any]
    usage: Any


class Trial:
    story: Story

    def __init__(self, tree: Node, store: Store, seed: int, faults: Faults) -> None:
        self.world = World(seed)
        self.points = 0
        self.suffered: list[str] = []
        self._tree, self._store, self._faults = tree, store, faults
        self._root: BaseAgent | None = None
        self._cancels: list[asyncio.Task[Any]] = []
        self._ids: dict[tuple[str, str], str] = {}
        self._events: list[Any] = []
        self._last: Result | None = None

    async def play(self) -> "Trial":
        async with asyncio.timeout(60):
            for _ in range(MOST_RESUMES):
                result = await self._stretch()
                assert not self.world.problems, self.world.problems
                if result:
                    break
        assert result, "the run never ends"
        assert max(self.world.calls.values(), default=0) <= 1 + self._losses, "a call was made too often"
        self.story = Story(
            set(self.world.calls),
            self.world.effects,
            self.world.answered,
            Counter((event.type, event.address) for event in self._events if _is_on_path(event)),
            result.output,
            result.state | {"log": sorted(result.state["log"])},
            result.messages,
            result.usage,
        )
        return self

    def assert_same_as(self, unbroken: "Trial") -> None:
        for name, ours, theirs in zip(Story._fields, self.story, unbroken.story, strict=True):
            assert ours == theirs, f"the {name} changed:\n{ours}\nand unbroken:\n{theirs}"

    @property
    def _losses(self) -> int:
        """Only these faults may cut a call off. Any other cancel, a pause and a failure all wait for it."""
        return self.suffered.count("crash") + self.suffered.count("now")

    async def _stretch(self) -> Result | None:
        """Be one process, which knows only the store. Returns the result if it finds the run completed."""
        self._root = self._root or build(self._tree, self.world)
        async with Runner(self._root, store=WatchedStore(self._store, self._at_write)) as runner:
            try:
                stored = await runner.get(RUN_ID)
            except RunNotFound:
                self._run: Run = runner.run("Go.", run_id=RUN_ID, user_id="buyer", state={"log": []})
            else:
                assert self._last in (None, stored), "the stored result differs from the one returned"
                await self._read_events(runner)
                if stored.status == "completed":
                    return stored
                self._run = runner.resume(RUN_ID, self._some_answers(stored))
            try:
                self._last = await self._run
            except (Exception, Crash) as error:
                self._last = None
                if not (self.world.dead or isinstance(error, Flaky)):
                    raise
            await asyncio.gather(*self._cancels)
        self.world.dead = False
        return None

    async def _at_write(self, owner: int) -> None:
        if not self.world.dead:
            fault = self._faults.get(self.points)
            self.points += 1
            if fault:
                self.suffered.append(fault)
                self._root = None
            if fault == "crash":
                self.world.die()
                await self._store.release(owner)
            elif fault:
                self._cancels.append(asyncio.create_task(self._run.cancel(fault)))
            await self.world.take_time()
        if self.world.dead:
            raise RunLost(RUN_ID)

    async def _read_events(self, runner: Runner) -> None:
        self._events = [event async for event in runner.events(RUN_ID)]
        world, asked = self.world, {}
        for event in self._events:
            match event:
                case e.AgentStart():
                    world.features.add(world.kinds[event.agent])
                case e.MessageEvent():
                    world.finished.add(event.message.text)
                case e.ToolEnd():
                    world.finished.update([event.call.arguments.get("tag")] if event.result else [])
                    world.features.update(["agent tool"] if event.call.name in world.kinds else [])
                case e.NodeEnd() if event.name in world.kinds and not event.error:
                    world.finished.update([event.output[-TAG_LENGTH:]] if event.kind == "function" else [])
                    world.features.add(f"{world.kinds[event.name]} node")
                case e.StepEnd():
                    world.finished.add(event.name)
                case e.Interrupted() if event.interrupt.kind != "unknown_outcome":
                    asked[event.interrupt.id] = tag_of(event.interrupt)
                case e.Answered() if event.interrupt_id in asked:
                    world.answered.add(asked[event.interrupt_id])

    def _some_answers(self, stored: Result) -> dict[str, Any]:
        world, waiting = self.world, stored.interrupts
        assert waiting or stored.status != "paused", "it is paused, but asks nothing"
        for interrupt in waiting:
            tag = tag_of(interrupt)
            if interrupt.kind == "unknown_outcome":
                # A reader is also cut off when its stream pauses or fails.
                is_reader = world.kinds.get(interrupt.path[-1]) in ("reader", "relay")
                assert self._losses or is_reader, f"nothing cut off {tag}, but its outcome is unknown: {interrupt.info}"
            else:
                assert tag not in world.answered, f"{tag} was asked again"
                assert self._ids.setdefault((interrupt.kind, tag), interrupt.id) == interrupt.id, f"{tag} has a new id"
        chosen = world.random.sample(waiting, world.random.randint(stored.status == "paused", len(waiting)))
        world.features |= {stored.status, *["answered in part"] * (0 < len(chosen) < len(waiting))}
        return {interrupt.id: world.answer(interrupt) for interrupt in chosen}


def _is_on_path(event: Any) -> bool:
    """Not the errors that failed the run, which a crash may lose, nor state changes, whose merging is a race."""
    if isinstance(event, e.ToolEnd):
        return event.result is not None
    if isinstance(event, e.AgentEnd | e.ModelEnd | e.StepEnd | e.NodeEnd):
        return not event.error
    return isinstance(
        event, e.AgentStart | e.ModelStart | e.ToolStart | e.StepStart | e.NodeStart | e.Branched | e.Transfer
    )
