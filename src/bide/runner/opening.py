"""What comes before a run executes: checking the request, and making the records that start or resume it."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import takewhile
from typing import TYPE_CHECKING, Any, Protocol, get_args

from msgspec import Raw

from bide.agents.base import Seat, missing
from bide.agents.payloads import INPUT, TURN
from bide.agents.routing import check_resumable
from bide.agents.usage import Ledger
from bide.agents.visit import Environment
from bide.engine.execution import NO_BATCHES, Execution
from bide.engine.journal import Journal
from bide.engine.questions import check_answer
from bide.engine.records import Answered, Ended, Noted, Opened, Record, Resumed, Stopped, now
from bide.engine.state import initial_writes
from bide.errors import (
    BideError,
    InterruptExpired,
    InvalidAnswer,
    ReplayMismatch,
    RunBusy,
    RunExists,
    RunNotFound,
    SessionBusy,
    SessionNotFound,
    UnknownInterrupt,
    UsageError,
)
from bide.events import FINISHED
from bide.functions import resolved
from bide.interrupts import Reject
from bide.models.base import RunMemory
from bide.runner.settings import RunSettings, dump_settings, load_settings
from bide.runner.stored import SEEN, LoadedRun, Past, journal_of, session_writes
from bide.runner.turns import IfBusy, blocker, busy, take_turn
from bide.stores import Batch, RunInfo, StoredRun
from bide.values import check_name, encode

if TYPE_CHECKING:
    from bide.runner.runner import Runner

EXPIRY = "bide:expiry"
"""Who is said to have rejected an approval that expired."""
_ALONGSIDE = "bide.alongside"
_MOST_RECOVERIES = 5


class Opening(Protocol):
    deps: Any

    async def prepare(self) -> Execution:
        """An execution whose journal has the new records, none of which is stored yet. They may end in `queued`."""
        ...

    async def write(self, info: RunInfo, owner: int, batch: Batch) -> None: ...


class TurnTaken(Exception):
    """Another run took the session's next turn first, so this one is to be prepared again."""


class NotDue(RunBusy):
    """The run needs nobody to take it over."""


async def _execution(runner: "Runner", run: LoadedRun, deps: Any, records: list[Record], waits: bool) -> Execution:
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


def _note_of_seen(earlier: list[StoredRun]) -> list[Record]:
    seen = {run.info.turn: len(run.batches) for run in earlier if run.info.status not in FINISHED}
    return [Noted(SEEN, Raw(encode(seen)))] if seen else []


@dataclass(slots=True)
class Start:
    runner: "Runner"
    input: Any
    run_id: str
    session_id: str | None
    user_id: str | None
    state: Mapping[str, Any]
    deps: Any
    settings: RunSettings | None
    if_busy: IfBusy

    _records: list[Record] | None = None

    async def write(self, info: RunInfo, owner: int, batch: Batch) -> None:
        try:
            await self.runner.store.create(info, owner, batch)
        except SessionBusy:
            if self.if_busy == "error":
                raise
            raise TurnTaken from None

    async def prepare(self) -> Execution:
        runner = self.runner
        records = self._records = self._records or await self._opening_records()
        earlier = await runner.store.load_session(self.session_id) if self.session_id else []
        if earlier and earlier[0].info.user_id != self.user_id:
            raise SessionNotFound(earlier[0].info.session_id)
        holder = None
        if any(run.info.status not in FINISHED for run in earlier):
            await self._check_id_is_free()
            if (holder := await take_turn(runner, earlier, self.if_busy)) and self.if_busy == "error":
                raise busy(holder)
        info = RunInfo(
            run_id=self.run_id,
            session_id=self.session_id or secrets.token_hex(12),
            turn=len(earlier),
            user_id=self.user_id,
            root=runner.root.name,
            target=runner.target,
            created=datetime.now(UTC),
            tenant=runner.store.tenant,
        )
        waits = bool(holder or runner.remote)
        run = LoadedRun.of(info, Journal(), 0, [] if waits else earlier, runner._prompts)
        return await _execution(runner, run, self.deps, records if waits else records + _note_of_seen(earlier), waits)

    async def _opening_records(self) -> list[Record]:
        root = self.runner.root
        for name in "run_id", "session_id", "user_id":
            if getattr(self, name) is not None:
                check_name(getattr(self, name), name)
        if self.if_busy not in get_args(IfBusy):
            raise UsageError(f"if_busy is 'error', 'queue', 'replace' or 'alongside', not {self.if_busy!r}.")
        _check_deps(self.runner, self.deps)
        input = root._store_input(await self.runner._admitted(self.input))
        stored, options = Raw(INPUT.dump(input, "The input")), dump_settings(self.settings, root)
        opened = Opened(now(), secrets.token_hex(8), stored, self.session_id is not None, options)
        notes = [Noted(_ALONGSIDE, Raw(b"true"))] if self.if_busy == "alongside" else []
        return [opened, *notes, *initial_writes(self.state, self.user_id)]

    async def _check_id_is_free(self) -> None:
        """A request that is sent twice must not abandon the run that it started the first time."""
        try:
            await self.runner.store.load(self.run_id)
        except RunNotFound:
            return
        raise RunExists(self.run_id)


def _check_deps(runner: "Runner", deps: Any) -> None:
    if runner.remote and deps is not None:
        raise UsageError("deps are never stored, so they can't reach a worker. Give its runner a make_deps.")


@dataclass(slots=True)
class Resume:
    runner: "Runner"
    run_id: str
    answers: Mapping[str, Any]
    by: str | None
    deps: Any
    settings: RunSettings | None

    async def write(self, info: RunInfo, owner: int, batch: Batch) -> None:
        await self.runner.store.claim(info, owner, batch)

    async def prepare(self) -> Execution:
        runner, root = self.runner, self.runner.root
        check_name(self.run_id, "run_id")
        if self.by is not None:
            check_name(self.by, "by")
        _check_deps(runner, self.deps)
        info = (await runner.store.load(self.run_id, NO_BATCHES)).info
        await self._check_first(info)
        session = await runner.store.load_session(info.session_id)
        if info.turn >= len(session) or session[info.turn].info.run_id != self.run_id:
            raise RunNotFound(self.run_id)
        earlier, stored, later = session[: info.turn], session[info.turn], session[info.turn + 1 :]
        info, journal = stored.info, journal_of(stored)
        await self._check_status(stored, journal)
        if info.root != root.name:
            raise ReplayMismatch(
                f"Run {info.run_id!r} was started by {info.root!r}, not {root.name!r}. Resume it with that agent."
            )
        answers, options = self._answers(journal), dump_settings(self.settings, root)
        for step in journal.root.children.values():
            if not step.finished:
                if (seat := Seat(root).find(step.name)) is None:
                    raise missing(f"the agent {step.name!r}", root.name)
                check_resumable(seat, step)
        waits, notes = False, []
        if not journal.root.children:  # It may have been queued, and has yet to take its turn.
            waits = bool(await take_turn(runner, earlier, "alongside" if _ALONGSIDE in journal.notes else "queue"))
            notes = [] if waits else _note_of_seen(earlier)
            journal.notes.pop(SEEN, None)
        self._check_turn(waits)
        run = LoadedRun.of(info, journal, len(stored.batches), earlier, runner._prompts)
        execution = await _execution(runner, run, self.deps, [*journal.resumption(options), *notes, *answers], waits)
        # What runs alongside it have written since is news to it, as another session's `user:` keys are.
        if keys := {
            write.key for run in later if run.info.status != "queued" for write in session_writes(journal_of(run))
        }:
            state = Past.of(map(journal_of, session), runner._prompts).state
            execution.outside = {key: state.get(key) for key in keys}
        return execution

    async def _check_first(self, info: RunInfo) -> None:
        """What can be told without reading the session."""

    async def _check_status(self, run: StoredRun, journal: Journal) -> None:
        if not isinstance(self.answers, Mapping):
            raise InvalidAnswer("Give answers as a dict by interrupt id, such as {interrupt.id: Approve()}.")
        for id in self.answers:
            if (question := journal.questions.get(id)) and (question.is_overdue or question.by == EXPIRY):
                raise InterruptExpired(
                    f"Interrupt {id!r} of run {self.run_id!r} has expired, so it counts as rejected."
                )
        run.info.check_resumable()

    def _check_turn(self, waits: bool) -> None:
        """It may wait in the session's queue."""

    def _answers(self, journal: Journal) -> list[Answered]:
        waiting = {question.asked.id: question for question in journal.open_questions()}
        for id in self.answers:
            if id not in waiting:
                why = "is no longer open" if id in journal.questions else "was never asked"
                raise UnknownInterrupt(
                    f"Interrupt {id!r} of run {self.run_id!r} {why}. Open now: {', '.join(waiting) or 'none'}."
                )
        given = [Answered(id, now(), check_answer(waiting[id], answer), self.by) for id, answer in self.answers.items()]
        expired = Raw(encode(Reject(self.runner._prompts.expired)))
        overdue = [id for id, question in waiting.items() if question.is_overdue and id not in self.answers]
        return given + [Answered(id, now(), expired, EXPIRY) for id in overdue]


class Takeover(Resume):
    """A resume that nobody has asked for. It raises `NotDue` unless the run is waiting for just that."""

    async def _check_first(self, info: RunInfo) -> None:
        if info.status not in ("crashed", "drained", "queued", "paused"):
            raise NotDue(self.run_id)
        if info.status == "queued" and info.turn:  # Whether it may go alongside a paused one is in its journal.
            runs = await self.runner.store.list_runs(session_id=info.session_id, limit=NO_BATCHES)
            is_new = not (await self.runner.store.load(self.run_id, 1)).batches
            if is_new and blocker((run for run in runs if run.turn < info.turn), alongside=True):
                raise NotDue(self.run_id)

    async def _check_status(self, run: StoredRun, journal: Journal) -> None:
        status = run.info.status
        is_overdue = status == "paused" and any(question.is_overdue for question in journal.open_questions())
        if not (is_overdue or status in ("crashed", "drained", "queued")):
            raise NotDue(self.run_id)
        if status == "crashed" and _fruitless_resumes(journal) >= _MOST_RECOVERIES:
            problem = f"Run {self.run_id!r} crashed {_MOST_RECOVERIES} times in a row at one place. Resume it by hand."
            await self.runner._mark(run.info, len(run.batches), "failed", problem)
            raise BideError(problem)

    def _check_turn(self, waits: bool) -> None:
        if waits:
            raise NotDue(self.run_id)


def _fruitless_resumes(journal: Journal) -> int:
    """A run that kills its process must not take down every process in turn, for ever."""
    latest = takewhile(lambda record: not isinstance(record, Ended | Stopped), reversed(journal.records))
    return sum(isinstance(record, Resumed) for record in latest)
