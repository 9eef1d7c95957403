"""What comes before a run executes: checking the request, and making the records that start or resume it."""

import secrets
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, Literal, Protocol

from msgspec import Raw

from bide.agents.base import Seat
from bide.agents.payloads import INPUT, TURN
from bide.agents.routing import check_resumable
from bide.agents.usage import Ledger
from bide.agents.visit import Environment
from bide.engine.execution import Execution
from bide.engine.journal import Journal
from bide.engine.questions import check_answer
from bide.engine.records import Answered, Opened, Record, now
from bide.engine.state import initial_writes
from bide.errors import (
    InvalidAnswer,
    ReplayMismatch,
    RunBusy,
    RunExists,
    RunFinished,
    RunNotFound,
    SessionBusy,
    SessionNotFound,
    UnknownInterrupt,
    UsageError,
)
from bide.events import FINISHED
from bide.functions import resolved
from bide.models.base import RunMemory
from bide.runner.settings import RunSettings, dump_settings, load_settings
from bide.runner.stored import LoadedRun, Past, journal_of
from bide.stores import Batch, RunInfo
from bide.values import check_name

if TYPE_CHECKING:
    from bide.runner.runner import Runner

IfBusy = Literal["error", "replace"]


class Opening(Protocol):
    async def prepare(self) -> Execution:
        """An execution whose journal has the new records, none of which is stored yet."""
        ...

    @property
    def write(self) -> Callable[[RunInfo, int, Batch], Awaitable[None]]: ...


def _execution(runner: "Runner", run: LoadedRun, deps: Any, records: list[Record]) -> Execution:
    execution, journal = Execution(runner.store, run.info, run.journal, run.position), run.journal
    journal.extend(records)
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

    @property
    def write(self) -> Callable[[RunInfo, int, Batch], Awaitable[None]]:
        return self.runner.store.create

    async def prepare(self) -> Execution:
        root = self.runner.root
        for name in "run_id", "session_id", "user_id":
            if getattr(self, name) is not None:
                check_name(getattr(self, name), name)
        if self.if_busy not in ("error", "replace"):
            raise UsageError(f"if_busy is 'error' or 'replace', not {self.if_busy!r}.")
        given = self.input
        for plugin in self.runner.middleware:
            if (other := await resolved(plugin.before_run(given))) is not None:
                given = other
        input = root._store_input(given)
        stored, options = Raw(INPUT.dump(input, "The input")), dump_settings(self.settings, root)
        opened = Opened(now(), secrets.token_hex(8), stored, self.session_id is not None, options)
        writes = initial_writes(self.state, self.user_id)
        turn, past = await self._join(self.session_id) if self.session_id else (0, Past())
        info = RunInfo(
            run_id=self.run_id,
            session_id=self.session_id or secrets.token_hex(12),
            turn=turn,
            user_id=self.user_id,
            root=root.name,
            target=self.runner.target,
            created=datetime.now(UTC),
        )
        past.messages += input.as_messages()
        run = LoadedRun(info, Journal(state=past.state), 0, past)
        return _execution(self.runner, run, self.deps, [opened, *writes])

    async def _join(self, session_id: str) -> tuple[int, Past]:
        """Close the session's unfinished run, if that is allowed, and read what the session holds."""
        runner = self.runner
        runs = await runner.store.load_session(session_id)
        if runs and runs[0].info.user_id != self.user_id:
            raise SessionNotFound(session_id)
        if runs and (last := runs[-1].info).status not in FINISHED:
            await self._check_id_is_free()
            if self.if_busy == "error" and last.status not in ("cancelled", "failed"):
                raise self._busy(last)
            try:
                if self.if_busy == "replace":
                    await runner.abandon(last.run_id)
                else:
                    await runner._mark(runs[-1], "abandoned")
            except RunBusy:
                raise self._busy(last) from None
            except RunFinished:
                pass  # It completed before it could be stopped.
            runs[-1] = await runner.store.load(last.run_id)
        return len(runs), Past.of(map(journal_of, runs), runner._prompts)

    async def _check_id_is_free(self) -> None:
        """A request that is sent twice must not abandon the run that it started the first time."""
        try:
            await self.runner.store.load(self.run_id)
        except RunNotFound:
            return
        raise RunExists(self.run_id)

    def _busy(self, run: RunInfo) -> SessionBusy:
        return SessionBusy(
            f"Session {run.session_id!r} is busy with the {run.status} run {run.run_id!r}. "
            "Resume that run or abandon it, or pass if_busy='replace'."
        )


@dataclass(slots=True)
class Resume:
    runner: "Runner"
    run_id: str
    answers: Mapping[str, Any]
    by: str | None
    deps: Any
    settings: RunSettings | None

    @property
    def write(self) -> Callable[[RunInfo, int, Batch], Awaitable[None]]:
        return self.runner.store.claim

    async def prepare(self) -> Execution:
        root = self.runner.root
        if self.by is not None:
            check_name(self.by, "by")
        run = await self.runner._load(self.run_id)
        info, journal = run.info, run.journal
        info.check_resumable()
        if info.root != root.name:
            raise ReplayMismatch(
                f"Run {info.run_id!r} was started by {info.root!r}, not {root.name!r}. Resume it with that agent."
            )
        answers = self._check_answers(journal)
        for step in journal.root.children.values():
            if not step.finished:
                check_resumable(Seat(root), step)
        run.past.messages += INPUT.load(journal.opened.input).as_messages()
        options = dump_settings(self.settings, root)
        return _execution(self.runner, run, self.deps, [*journal.resumption(options), *answers])

    def _check_answers(self, journal: Journal) -> list[Answered]:
        if not isinstance(self.answers, Mapping):
            raise InvalidAnswer("Give answers as a dict by interrupt id, such as {interrupt.id: Approve()}.")
        waiting = {question.asked.id: question for question in journal.open_questions()}
        for id in self.answers:
            if id not in waiting:
                why = "is no longer open" if id in journal.questions else "was never asked"
                raise UnknownInterrupt(
                    f"Interrupt {id!r} of run {self.run_id!r} {why}. Open now: {', '.join(waiting) or 'none'}."
                )
        return [Answered(id, now(), check_answer(waiting[id], answer), self.by) for id, answer in self.answers.items()]
