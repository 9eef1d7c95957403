"""A store that lasts as long as its process."""

import threading
from dataclasses import dataclass, field
from itertools import islice

from msgspec.structs import replace

from bide.errors import RunBusy, RunExists, RunLost, RunNotFound
from bide.events import FINISHED, Status
from bide.stores.base import Batch, RunInfo, Store, StoredRun, When, holder_of, session_in_use, tightened


@dataclass(slots=True)
class _Run:
    info: RunInfo
    owner: int = 0
    batches: list[bytes] = field(default_factory=list)


class MemoryStore(Store):
    """Keeps every session that has an unfinished run, and the `keep` other sessions that were used last."""

    def __init__(self, keep: int = 1000) -> None:
        self._keep = keep
        self._lock = threading.Lock()
        self._runs: dict[str, _Run] = {}
        self._sessions: dict[str, list[_Run]] = {}
        self._idle_sessions: dict[str, None] = {}
        self._live_owners: set[int] = set()
        self._stops: dict[str, When] = {}
        self._shared: dict[str, dict[str, bytes]] = {}

    async def create(self, info: RunInfo, owner: int, batch: Batch) -> None:
        with self._lock:
            if info.run_id in self._runs:
                raise RunExists(info.run_id)
            if len(self._sessions.get(info.session_id, ())) != info.turn:
                raise session_in_use(info.session_id)
            run = _Run(info)
            if info.run_id:
                self._runs[info.run_id] = run
            self._sessions.setdefault(info.session_id, []).append(run)
            self._idle_sessions.pop(info.session_id, None)
            self._take(run, owner, batch)

    async def claim(self, info: RunInfo, owner: int, batch: Batch) -> None:
        with self._lock:
            run = self._find(info.run_id)
            if run.owner in self._live_owners or len(run.batches) != batch.position:
                raise RunBusy(info.run_id)
            self._take(run, owner, batch)

    async def append(self, info: RunInfo, owner: int, batch: Batch) -> bool:
        with self._lock:
            run = self._runs.get(info.run_id)
            if run is None or run.owner != owner:
                raise RunLost(info.run_id)
            if batch.position < len(run.batches):
                return True
            for key, value in batch.expected.items():
                if self._shared.get(holder_of(key, info.user_id), {}).get(key) != value:
                    return False
            self._write(run, batch)
            return True

    async def release(self, owner: int) -> None:
        self._live_owners.discard(owner)

    async def load(self, run_id: str) -> StoredRun:
        with self._lock:
            return self._stored(self._find(run_id))

    async def load_session(self, session_id: str, before_turn: int | None = None) -> list[StoredRun]:
        with self._lock:
            return [self._stored(run) for run in self._sessions.get(session_id, [])[:before_turn]]

    async def list_runs(
        self, *, status: Status | None = None, session_id: str | None = None, user_id: str | None = None, limit: int
    ) -> list[RunInfo]:
        with self._lock:
            found = (
                info
                for info in map(self._info, reversed(self._runs.values()))
                if status in (None, info.status)
                and session_id in (None, info.session_id)
                and user_id in (None, info.user_id)
            )
            return list(islice(found, limit))

    async def shared_state(self, user_id: str | None) -> dict[str, bytes]:
        with self._lock:
            return self._shared.get("", {}) | self._shared.get(user_id or "", {})

    async def request_stop(self, run_id: str, when: When) -> bool:
        with self._lock:
            live = self._find(run_id).owner in self._live_owners
            if live:
                self._stops[run_id] = tightened(self._stops.get(run_id), when)
            return live

    async def stop_requests(self) -> dict[str, When]:
        with self._lock:
            return dict(self._stops)

    async def list_sessions(self, *, user_id: str | None = None, limit: int) -> list[RunInfo]:
        with self._lock:
            first_turns = (runs[0].info for runs in reversed(self._sessions.values()))
            return list(islice((info for info in first_turns if user_id in (None, info.user_id)), limit))

    async def delete_session(self, session_id: str, *, turns: int | None = None) -> None:
        with self._lock:
            runs = self._sessions.get(session_id, [])
            if turns not in (None, len(runs)) or any(run.owner in self._live_owners for run in runs):
                raise session_in_use(session_id)
            self._forget(session_id)

    async def prune(self, info: RunInfo, kept: bytes, *, delete_if_alone: bool) -> bool:
        with self._lock:
            if run := self._runs.pop(info.run_id, None):
                run.info, run.batches = replace(run.info, run_id=""), [kept]
                if delete_if_alone and len(self._sessions[info.session_id]) == 1:
                    self._forget(info.session_id)
            return run is not None

    def _find(self, run_id: str) -> _Run:
        if run_id not in self._runs:
            raise RunNotFound(run_id)
        return self._runs[run_id]

    def _info(self, run: _Run) -> RunInfo:
        crashed = run.info.status == "running" and run.owner not in self._live_owners
        return replace(run.info, status="crashed") if crashed else run.info

    def _stored(self, run: _Run) -> StoredRun:
        return StoredRun(self._info(run), list(run.batches))

    def _take(self, run: _Run, owner: int, batch: Batch) -> None:
        run.info, run.owner = replace(run.info, status="running"), owner
        self._live_owners.add(owner)
        self._stops.pop(run.info.run_id, None)
        self._write(run, batch)

    def _write(self, run: _Run, batch: Batch) -> None:
        run.batches.append(batch.records)
        for key, value in batch.shared.items():
            values = self._shared.setdefault(holder_of(key, run.info.user_id), {})
            if value is None:
                values.pop(key, None)
            else:
                values[key] = value
        if batch.status:
            run.info = replace(run.info, status=batch.status)
            self._live_owners.discard(run.owner)
            self._stops.pop(run.info.run_id, None)
        if batch.status in FINISHED:
            self._idle_sessions[run.info.session_id] = None
            if len(self._idle_sessions) > self._keep:
                self._forget(next(iter(self._idle_sessions)))

    def _forget(self, session_id: str) -> None:
        self._idle_sessions.pop(session_id, None)
        for run in self._sessions.pop(session_id, ()):
            self._runs.pop(run.info.run_id, None)
