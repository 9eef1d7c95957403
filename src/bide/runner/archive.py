"""Reading and managing stored runs and sessions. None of it needs the agents' code."""

import asyncio
import contextlib
import copy
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, Generic, Self, get_args

from msgspec import Raw, Struct

from bide.agents.base import BaseAgent, T_co
from bide.agents.prompts import PROMPTS, Language
from bide.artifacts import Artifacts
from bide.engine.execution import NO_BATCHES, Execution, shared_now
from bide.engine.journal import Journal
from bide.engine.records import Kept, Stopped, now
from bide.engine.state import initial_writes
from bide.errors import (
    RunBusy,
    RunFinished,
    RunNotFound,
    SessionBusy,
    SessionExists,
    SessionNotFound,
    StoreError,
    UsageError,
)
from bide.events import FINISHED, Status, StoredEvent
from bide.messages import Message
from bide.runner.control import Cancelled, check_when
from bide.runner.following import FOLLOW_SECONDS, Follower
from bide.runner.overlap import is_pinned
from bide.runner.projection import Projection
from bide.runner.stored import LoadedRun, Past, Result, journal_of, remains_of, result_of
from bide.stores import RunInfo, Store, StoredRun, When, open_store
from bide.values import check_name, decode

_EVERYTHING = 2**62


class SessionInfo(Struct, frozen=True):
    session_id: str
    user_id: str | None
    created: datetime


class Session(SessionInfo, frozen=True):
    """A conversation. A pruned run leaves its messages and state here, but not its events."""

    state: dict[str, Any]
    messages: list[Message]
    runs: list[RunInfo]
    events: list[StoredEvent]


class Archive(Generic[T_co]):
    """The runs and sessions in a store. A `Runner` is one too, which can also execute them."""

    root: BaseAgent | None = None
    _is_view = _expects_takeover = False

    def __init__(self, store: Store | str | None = None, *, language: Language = "en") -> None:
        if language not in PROMPTS:
            raise UsageError(f"language is 'en' or 'zh', not {language!r}.")
        self._prompts = PROMPTS[language]
        self._owns_store = not isinstance(store, Store)
        self.store = store if isinstance(store, Store) else open_store(store)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the store, unless it was passed in as an object."""
        if self._owns_store and not self._is_view:
            await self.store.close()

    def scoped(self, tenant: str) -> Self:
        """One that sees only this tenant's runs, sessions, state and files. It is cheap, and needs no closing."""
        check_name(tenant, "A tenant")
        if self.store.tenant not in ("", tenant):
            raise UsageError(f"This is scoped to the tenant {self.store.tenant!r}, and can reach no other.")
        view = copy.copy(self)
        view.store, view._is_view = self.store.scoped(tenant), True
        return view

    async def get(self, run_id: str) -> Result[T_co]:
        run = await self._load(run_id)
        shared = await shared_now(self.store, run.info, run.journal)
        return result_of(run.info, run.info.status, run.journal, shared, self.root)

    async def info(self, run_id: str) -> RunInfo:
        """The run as it is listed."""
        check_name(run_id, "run_id")
        return (await self.store.load(run_id, NO_BATCHES)).info

    async def list_runs(
        self,
        *,
        status: Status | None = None,
        session_id: str | None = None,
        user_id: str | None = None,
        limit: int = 100,
    ) -> list[RunInfo]:
        """Newest first."""
        if status not in (None, *get_args(Status)):
            raise UsageError(f"status is one of {', '.join(get_args(Status))}, not {status!r}.")
        return await self.store.list_runs(status=status, session_id=session_id, user_id=user_id, limit=max(limit, 0))

    async def events(self, run_id: str, after: int = 0, follow: bool = False) -> AsyncIterator[StoredEvent]:
        """The run's stored events whose `seq` is above `after`. With `follow`, also those to come, until it stops."""
        follower = Follower(self.store, await self.info(run_id))
        projection = Projection(follower.info, follower.journal)
        going = ("running", "queued", *(("drained", "crashed") if self._expects_takeover else ()))
        await follower.fetch()
        while True:
            while follower.read():
                pass
            for event in projection.until(follower.committed):
                if event.seq > after:
                    yield event
            if not follow or follower.stopped or follower.info.status not in going:
                return
            try:
                await follower.go_on(0, FOLLOW_SECONDS)
            except StoreError as error:
                await follower.sit_out(error)

    async def cancel(self, run_id: str, when: When = "safe_point", timeout: float | None = 30) -> Cancelled:
        """As `Run.cancel`, from any process. One that is not running is marked cancelled. It can still be resumed."""
        check_when(when)
        check_name(run_id, "run_id")
        deadline, timed_out, was_running = time.monotonic() + (timeout or 0), False, False
        while True:
            timed_out = timeout is not None and when != "now" and time.monotonic() >= deadline and was_running
            if await self.store.request_stop(run_id, "now" if timed_out else when):
                was_running = True
                await asyncio.sleep(0.05)
                continue
            run = await self.store.load(run_id)
            if run.info.status in ("paused", "crashed", "queued", "drained"):
                try:
                    await self._mark(run.info, len(run.batches), "cancelled")
                except RunBusy:
                    continue
                return "cancelled"
            if run.info.status == "cancelled" and was_running:
                return "timed_out" if timed_out else "cancelled"
            if run.info.status != "running":
                return "finished"

    async def abandon(self, run_id: str) -> None:
        """Close an unfinished run for good and free its session. If it is running, it stops at a safe point first."""
        check_name(run_id, "run_id")
        while (run := await self.store.load(run_id)).info.status != "abandoned":
            if run.info.status == "completed":
                raise RunFinished(f"Run {run_id!r} is completed, so there is nothing to abandon.")
            with contextlib.suppress(RunBusy):  # Somebody has just resumed it.
                if run.info.status == "running":
                    await self.cancel(run_id)
                else:
                    await self._mark(run.info, len(run.batches), "abandoned")

    async def prune(self, older_than: timedelta = timedelta(0)) -> int:
        """Delete the runs that were completed or abandoned at least that long ago, and return how many.

        Their sessions keep their messages and state, except a session that nobody named or continued.
        Unless this is scoped, it and `prune_sessions` cover all tenants.
        """
        cutoff, pruned = datetime.now(UTC) - older_than, 0
        runs = [
            run
            for status in FINISHED
            for run in await self.store.list_runs(status=status, limit=_EVERYTHING)
            if run.created <= cutoff
        ]
        for start in range(0, len(runs), 64):  # Together, so that they share a commit.
            pruned += sum(await asyncio.gather(*(self._prune(run, cutoff) for run in runs[start : start + 64])))
        return pruned + sum([await other.prune(older_than) for other in await self._of_other_tenants()])

    async def prune_sessions(self, older_than: timedelta = timedelta(0)) -> int:
        """Delete the sessions that have no run left and no turn that recent, and return how many."""
        cutoff, deleted = datetime.now(UTC) - older_than, 0
        for first in await self.store.list_sessions(limit=_EVERYTHING):
            idle = not first.run_id and first.created <= cutoff
            turns = await self.store.load_session(first.session_id) if idle else []
            if turns and all(not turn.info.run_id and turn.info.created <= cutoff for turn in turns):
                with contextlib.suppress(SessionBusy):  # It has just been continued.
                    await self.store.delete_session(first.session_id, turns=len(turns))
                    deleted += 1
        return deleted + sum([await other.prune_sessions(older_than) for other in await self._of_other_tenants()])

    async def create_session(
        self, session_id: str | None = None, *, user_id: str | None = None, state: Mapping[str, Any] | None = None
    ) -> Session:
        """Only needed to set state before the first run, which otherwise creates its session."""
        session_id = secrets.token_hex(12) if session_id is None else session_id
        check_name(session_id, "session_id")
        if user_id is not None:
            check_name(user_id, "user_id")
        info = RunInfo(
            run_id="",
            session_id=session_id,
            user_id=user_id,
            root="",
            created=datetime.now(UTC),
            tenant=self.store.tenant,
        )
        execution = Execution(self.store, info, Journal(), 0)
        writes = initial_writes(state or {}, user_id)
        execution.journal.extend([Kept(Raw(b"[]")), *writes, Stopped(now(), "completed")])
        try:
            await execution.acquire(self.store.create)
        except SessionBusy:
            raise SessionExists(session_id) from None
        return await self.get_session(session_id)

    async def get_session(
        self, session_id: str, *, user_id: str | None = None, last: int | None = None, since: datetime | None = None
    ) -> Session:
        """With `user_id`, it must be that user's. `last` and `since` narrow its events."""
        runs = await self._session_of(session_id, user_id)
        first, journals = runs[0].info, [journal_of(run) for run in runs]
        past = Past.of(journals, self._prompts)
        state = past.state | await self.store.shared_state(first.user_id)
        events = [
            event
            for run, journal in zip(runs, journals, strict=True)
            if run.info.run_id and last != 0
            for event in _events_of(run.info, journal)
            if since is None or event.time.timestamp() >= since.timestamp()
        ]
        return Session(
            session_id,
            first.user_id,
            first.created,
            state={key: decode(value) for key, value in state.items()},
            messages=past.messages,
            runs=[run.info for run in runs if run.info.run_id],
            events=events[-last:] if last else events,
        )

    async def list_sessions(self, *, user_id: str | None = None, limit: int = 100) -> list[SessionInfo]:
        """Newest first."""
        first_turns = await self.store.list_sessions(user_id=user_id, limit=max(limit, 0))
        return [SessionInfo(turn.session_id, turn.user_id, turn.created) for turn in first_turns]

    def artifacts(self, session_id: str | None = None, *, user_id: str | None = None) -> Artifacts:
        """A session's files. With `user_id`, it must be that user's. With that alone, just the `user:` files."""
        if session_id is not None or user_id is None:
            check_name(session_id, "session_id")
        if user_id is not None:
            check_name(user_id, "user_id")
        return Artifacts(self.store, session_id, user_id)

    async def delete_session(self, session_id: str, *, user_id: str | None = None) -> None:
        """Delete it with all its runs. With `user_id`, it must be that user's."""
        await self._session_of(session_id, user_id, turns=1)
        await self.store.delete_session(session_id)

    async def delete_user(self, user_id: str) -> None:
        """Erase the user's sessions, runs, `user:` keys and files. Raises `SessionBusy` if a run is live."""
        check_name(user_id, "user_id")
        await self.store.delete_user(user_id)

    async def tenants(self) -> list[str]:
        """The names that `scoped` has stored sessions under."""
        return [name for name in await self.store.tenants() if name and self.store.tenant in ("", name)]

    async def _of_other_tenants(self) -> list[Self]:
        return [] if self.store.tenant else [self.scoped(name) for name in await self.tenants()]

    async def _session_of(self, session_id: str, user_id: str | None, turns: int | None = None) -> list[StoredRun]:
        check_name(session_id, "session_id")
        runs = await self.store.load_session(session_id, turns)
        if not runs or user_id not in (None, runs[0].info.user_id):
            raise SessionNotFound(session_id)
        return runs

    async def _load(self, run_id: str) -> LoadedRun:
        check_name(run_id, "run_id")
        return await LoadedRun.load(self.store, run_id, self._prompts)

    async def _mark(self, info: RunInfo, position: int, status: Status, error: str | None = None) -> None:
        """Give a run that nobody owns a new status, unless it has changed since it had that many batches."""
        execution = Execution(self.store, info, Journal(), position)
        execution.journal.add(Stopped(now(), status, error))
        await execution.acquire(self.store.claim)
        self._session_moved(info)

    def _session_moved(self, run: RunInfo) -> None:
        """A run has stopped, so one that is queued behind it may be next."""

    async def _prune(self, info: RunInfo, cutoff: datetime) -> bool:
        try:
            journal = journal_of(await self.store.load(info.run_id))
        except RunNotFound:  # Another caller was faster.
            return False
        if journal.stopped is None or journal.stopped.time > cutoff.timestamp() * 1000:
            return False
        was_paused = any(isinstance(record, Stopped) and record.status == "paused" for record in journal.records)
        if was_paused and await is_pinned(self.store, info):
            return False
        unnamed = not journal.opened.named_session
        return await self.store.prune(info, remains_of(journal, self._prompts), delete_if_alone=unnamed)


def _events_of(info: RunInfo, journal: Journal) -> list[StoredEvent]:
    return list(Projection(info, journal).until(len(journal.records)))
