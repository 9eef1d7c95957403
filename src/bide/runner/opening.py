"""Opening a stretch of a run: what a start and a resume have in common."""

from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from bide.agents.payloads import INPUT, TURN
from bide.agents.usage import Ledger
from bide.agents.visit import Environment
from bide.engine.execution import Execution
from bide.engine.records import Record, Stopped, now
from bide.errors import UsageError
from bide.functions import resolved
from bide.models.base import RunMemory
from bide.runner.settings import load_settings
from bide.runner.stored import LoadedRun
from bide.stores import Batch, RunInfo

if TYPE_CHECKING:
    from bide.runner.runner import Runner


class Opening(Protocol):
    deps: Any

    async def prepare(self) -> Execution:
        """An execution whose journal has the new records, none of which is stored yet. They may end in `queued`."""
        ...

    async def write(self, info: RunInfo, owner: int, batch: Batch) -> None: ...


class TurnTaken(Exception):
    """Another run took the session's next turn first, so this one is to be prepared again."""


class Stretch(NamedTuple):
    """`first_record` is the first that its watchers have yet to see."""

    execution: Execution
    first_record: int


async def open_stretch(opening: Opening) -> Stretch:
    while True:
        execution = await opening.prepare()
        stretch = Stretch(execution, execution.committed)
        try:
            await execution.acquire(opening.write)
        except TurnTaken:
            continue
        return stretch


def check_deps(runner: "Runner", deps: Any) -> None:
    if runner.remote and deps is not None:
        raise UsageError("deps are never stored, so they can't reach a worker. Give its runner a make_deps.")


async def execution_of(runner: "Runner", run: LoadedRun, deps: Any, records: list[Record], waits: bool) -> Execution:
    execution, journal = Execution(runner.store, run.info, run.journal, run.position), run.journal
    journal.extend(records)
    if waits or runner.remote:
        journal.add(Stopped(now(), "queued"))
        return execution
    if deps is None and runner.make_deps:
        deps = await resolved(runner.make_deps(run.info))
    run.past.messages += INPUT.load(journal.opened.input).as_messages()
    execution.environment = Environment(
        deps=runner.deps if deps is None else deps,
        stream=runner.stream,
        prompts=runner._prompts,
        hide_transfers=runner.hide_transfers,
        max_transfers=runner.max_transfers,
        global_instruction=runner.root.global_instruction,
        history=run.past.messages,
        settings=load_settings(journal.options),
        ledger=Ledger(journal),
        plugins=runner.middleware,
        on_visit=runner._note_resources,
        models=RunMemory(
            lambda: (step.result(TURN).reply for step in journal.steps[::-1] if step.kind == "model" and step.output)
        ),
    )
    return execution
