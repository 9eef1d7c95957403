"""Resuming a run, with answers or unasked: checking that it can go on, and making the records for that."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from msgspec import Raw

from bide.agents.base import BaseAgent, Seat, missing
from bide.agents.routing import check_resumable
from bide.engine.execution import NO_BATCHES, Execution
from bide.engine.journal import Journal
from bide.engine.questions import check_answer
from bide.engine.records import Answered, Ended, Record, Resumed, Stopped, now
from bide.errors import (
    BideError,
    InterruptExpired,
    InvalidAnswer,
    ReplayMismatch,
    RunBusy,
    RunNotFound,
    UnknownInterrupt,
)
from bide.interrupts import Reject
from bide.runner.opening import check_deps, execution_of
from bide.runner.overlap import catch_up, note_of_seen
from bide.runner.settings import RunSettings, dump_settings
from bide.runner.stored import SEEN, LoadedRun, journal_of
from bide.runner.turns import blocker, mode_of, take_turn
from bide.stores import Batch, RunInfo, StoredRun
from bide.values import check_name, encode

if TYPE_CHECKING:
    from bide.runner.runner import Runner

EXPIRY = "bide:expiry"
"""Who is said to have rejected an approval that expired."""
_MOST_RECOVERIES = 5


class NotDue(RunBusy):
    """The run needs nobody to take it over."""


@dataclass(slots=True)
class Resume:
    runner: "Runner"
    run_id: str
    answers: Mapping[str, Any] = field(default_factory=dict)
    by: str | None = None
    deps: Any = None
    settings: RunSettings | None = None

    async def write(self, info: RunInfo, owner: int, batch: Batch) -> None:
        await self.runner.store.claim(info, owner, batch)

    async def prepare(self) -> Execution:
        runner = self.runner
        if self.by is not None:
            check_name(self.by, "by")
        check_deps(runner, self.deps)
        info = await runner.info(self.run_id)
        await self._check_first(info)
        session = await runner.store.load_session(info.session_id)
        if info.turn >= len(session) or session[info.turn].info.run_id != self.run_id:
            raise RunNotFound(self.run_id)
        earlier, stored, later = session[: info.turn], session[info.turn], session[info.turn + 1 :]
        info, journal = stored.info, journal_of(stored)
        await self._check_status(stored, journal)
        _check_code(runner.root, info, journal)
        answers, options = self._answers(journal), dump_settings(self.settings, runner.root)
        waits, notes = False, list[Record]()
        if not journal.has_begun:  # It may have been queued, and has yet to take its turn.
            waits = bool(await take_turn(runner, earlier, mode_of(journal)))
            notes = [] if waits else note_of_seen(earlier, replaces_one=journal.notes.pop(SEEN, None) is not None)
        self._check_turn(waits)
        run = LoadedRun.of(info, journal, len(stored.batches), earlier, runner._prompts)
        records = [*journal.resumption(options), *notes, *answers]
        execution = await execution_of(runner, run, self.deps, records, waits)
        catch_up(execution, earlier, later)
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
        if info.status == "queued" and info.turn:
            runs = await self.runner.store.list_runs(session_id=info.session_id, limit=NO_BATCHES)
            if blocker(earlier := [run for run in runs if run.turn < info.turn], "queue"):
                journal = journal_of(await self.runner.store.load(self.run_id))
                self._check_turn(not journal.has_begun and bool(blocker(earlier, mode_of(journal))))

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


def _check_code(root: BaseAgent, info: RunInfo, journal: Journal) -> None:
    if info.root != root.name:
        raise ReplayMismatch(
            f"Run {info.run_id!r} was started by {info.root!r}, not {root.name!r}. Resume it with that agent."
        )
    for step in journal.root.children.values():
        if not step.finished:
            if (seat := Seat(root).find(step.name)) is None:
                raise missing(f"the agent {step.name!r}", root.name)
            check_resumable(seat, step)


def _fruitless_resumes(journal: Journal) -> int:
    """A run that kills its process must not take down every process in turn, for ever."""
    latest = takewhile(lambda record: not isinstance(record, Ended | Stopped), reversed(journal.records))
    return sum(isinstance(record, Resumed) for record in latest)
