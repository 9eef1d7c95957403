"""A program for the tests to run and kill: `python -m tests.promises.worker FOLDER AGENT ACTION [ARGUMENT]`.

FOLDER has its store's URL and the log of its effects. Before its first write it prints `ready` and waits for
a line. In the end it prints the status of its run, or the name of the error that it got.
"""

import asyncio
import itertools
import os
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bide import (
    Agent,
    BaseAgent,
    BideError,
    Context,
    Interrupt,
    Message,
    Outcome,
    ParallelAgent,
    Rerun,
    Runner,
    RunNotFound,
    SequentialAgent,
    ToolCall,
    tool,
)
from bide.stores import open_store
from tests.promises.trials import WatchedStore
from tests.promises.world import tag_of
from tests.support import assert_valid

RUN_ID = "order"


class Ledger:
    """Effects as lines of a file. Each is one system call, so a kill can't leave half of one."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "ledger"
        self._path.touch()

    def add(self, tag: str) -> str:
        time.sleep(0.001)  # An effect takes a while, so that kills land on both sides of it.
        with self._path.open("ab", buffering=0) as file:
            file.write(f"{tag}\n".encode())
        time.sleep(0.001)
        return f"did {tag}"

    def read(self) -> list[str]:
        return self._path.read_text().splitlines()

    def answer(self, interrupt: Interrupt) -> Any:
        if interrupt.kind != "unknown_outcome":
            return True
        return Outcome(f"did {tag}") if (tag := tag_of(interrupt)) in self.read() else Rerun()


class Planner:
    """A model that makes the calls of one turn after another, and then lists their results."""

    def __init__(self, *turns: Sequence[tuple[str, str]]) -> None:
        self._turns = turns

    async def generate(self, messages: Sequence[Message], *, tools: Any = (), settings: Any = None) -> Message:
        assert_valid(messages)
        own = list(itertools.takewhile(lambda message: message.role != "user", reversed(messages)))[::-1]
        turn = sum(message.role == "assistant" for message in own)
        if turn == len(self._turns):
            return Message.assistant(", ".join(message.text for message in own if message.role == "tool"))
        return Message.assistant(*[ToolCall(name, {"tag": tag}, tag) for name, tag in self._turns[turn]])


class Shipper(BaseAgent):
    def __init__(self, ledger: Ledger) -> None:
        super().__init__("shipper")
        self._ledger = ledger

    async def run(self, ctx: Context, input: str) -> list[str]:
        async def ship(ctx: Context, tag: str) -> str:
            ctx.state.setdefault("shipped", []).append(tag)
            return await ctx.step(tag, self._ledger.add, tag)

        return await ctx.map(ship, [f"parcel{number}" for number in range(20)], concurrency=2)


def build(name: str, ledger: Ledger) -> BaseAgent:
    def agent(name: str, *turns: Sequence[tuple[str, str]]) -> Agent:
        options: dict[str, Any] = {"write": {}, "pay": {"confirm": True}, "look": {"idempotent": True}}
        return Agent(name, model=Planner(*turns), tools=[tool(ledger.add, name=key, **options[key]) for key in options])

    if name == "payer":
        return agent(name, [("pay", "payment")])
    if name == "three_tools":
        return agent(name, [("write", "first")], [("look", "second")], [("write", "third")])
    clerks = [
        agent(clerk, *[[("write", f"{clerk}{n}a"), ("write", f"{clerk}{n}b")] for n in range(10)]) for clerk in "xy"
    ]
    return SequentialAgent(name, [ParallelAgent("clerks", clerks), build("payer", ledger), Shipper(ledger)])


async def finish(runner: Runner, ledger: Ledger) -> str:
    """Start the run or pick it up, and give true answers until it is completed."""
    try:
        result = await runner.get(RUN_ID)
    except RunNotFound:
        result = await runner.run("Go.", run_id=RUN_ID)
    while result.status != "completed":
        result = await runner.resume(RUN_ID, {each.id: ledger.answer(each) for each in result.interrupts})
    return result.status


async def main(folder: str, name: str, action: str, argument: str = "") -> str:
    ledger, store, points = Ledger(Path(folder)), open_store(Path(folder, "url").read_text()), itertools.count()

    async def at_write(owner: int) -> None:
        point = next(points)
        if action == "die_at" and point == int(argument):
            os.kill(os.getpid(), signal.SIGKILL)
        if point == 0:  # It has read the store and decided what to write, so every rival does that on the same facts.
            print("ready", flush=True)
            sys.stdin.readline()

    runner = Runner(build(name, ledger), store=WatchedStore(store, at_write))
    try:
        if action == "approve":
            return (await runner.resume(RUN_ID, {argument: True})).status
        if action == "talk":
            return (await runner.run(argument, session_id="chat")).status
        return await finish(runner, ledger)
    except BideError as error:
        return type(error).__name__
    finally:
        await runner.close()
        await store.close()


if __name__ == "__main__":
    print(ending := asyncio.run(main(*sys.argv[1:])))
    if ending == "completed":
        sys.stdin.read()  # A test that means to kill it must find it alive.
