"""A store that lasts as long as its process."""

import threading
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import islice

from msgspec.structs import replace

from bide.errors import RunBusy, RunExists, RunLost, RunNotFound
from bide.events import FINISHED, Status
from bide.stores.base import (
    Batch,
    FileInfo,
    Folder,
    RunInfo,
    Store,
    StoredRun,
    When,
    holder_of,
    session_in_use,
    tightened,
    too_late,
)


@dataclass(slots=True)
class _Run:
    info: RunInfo
    owner: int = 0
    due: datetime | None = None
    batches: list[bytes] = field(default_factory=list)
    inbox: list[bytes] = field(default_factory=list)


_Versions = dict[str, tuple[FileInfo, bytes]]  # By key, oldest first.


@dataclass(slots=True)
class _Tenant:
    runs: dict[str, _Run] = field(default_factory=dict)
    sessions: dict[str, list[_Run]] = field(default_factory=dict)
    shared: dict[str, dict[str, bytes]] = field(default_factory=dict)
    # By session, then by user and name.
    files: dict[str | None, dict[tuple[str | None, str], _Versions]] = field(default_factory=dict)


class MemoryStore(Store):
    """Keeps every session that has an unfinished run, and the `keep` other sessions that were used last."""

    def __init__(self, keep: int = 1000) -> None:
        self._keep = keep
        self._lock = threading.Lock()
        self._tenants: defaultdict[str, _Tenant] = defaultdict(_Tenant)
        self._idle_sessions: dict[tuple[str, str], None] = {}
        self._live_owners: dict[int, When | None] = {}  # With what was asked of each.

    @property
    def _own(self) -> _Tenant:
        return self._tenants[self.tenant]

    async def create(self, info: RunInfo, owner: int, batch: Batch) -> None:
        with self._lock:
            if info.run_id in self._own.runs:
                raise RunExists(info.run_id)
            if len(self._own.sessions.get(info.session_id, ())) != info.turn:
                raise session_in_use(info.session_id)
            run = _Run(info)
            if info.run_id:
                self._own.runs[info.run_id] = run
            self._own.sessions.setdefault(info.session_id, []).append(run)
            self._idle_sessions.pop((self.tenant, info.session_id), None)
            self._take(run, owner, batch)

    async def claim(self, info: RunInfo, owner: int, batch: Batch) -> None:
        with self._lock:
            run = self._find(info.run_id)
            if run.owner in self._live_owners or len(run.batches) != batch.position or not self._allows(run, batch):
                raise RunBusy(info.run_id)
            self._take(run, owner, batch)

    async def append(self, info: RunInfo, owner: int, batch: Batch) -> int | None:
        with self._lock:
            run = self._own.runs.get(info.run_id)
            if run is None or run.owner != owner:
                raise RunLost(info.run_id)
            if batch.position >= len(run.batches):
                if run.info.status != "running":
                    raise RunLost(info.run_id)
                if not self._allows(run, batch):
                    return None
                self._write(run, batch)
            return len(run.inbox)

    async def release(self, owner: int) -> None:
        with self._lock:
            self._live_owners.pop(owner, None)

    async def load(self, run_id: str, after: int = 0) -> StoredRun:
        with self._lock:
            return self._stored(self._find(run_id), after)

    async def post(self, run_id: str, message: bytes) -> None:
        with self._lock:
            if (run := self._find(run_id)).info.status in FINISHED:
                raise too_late(run_id)
            run.inbox.append(message)

    async def load_session(self, session_id: str, before_turn: int | None = None) -> list[StoredRun]:
        with self._lock:
            return [self._stored(run) for run in self._own.sessions.get(session_id, [])[:before_turn]]

    async def list_runs(
        self, *, status: Status | None = None, session_id: str | None = None, user_id: str | None = None, limit: int
    ) -> list[RunInfo]:
        with self._lock:
            runs = self._own.runs.values() if session_id is None else self._own.sessions.get(session_id, [])
            found = (
                info
                for info in map(self._info, reversed(runs))
                if info.run_id and status in (None, info.status) and user_id in (None, info.user_id)
            )
            return list(islice(found, limit))

    async def shared_state(self, user_id: str | None) -> dict[str, bytes]:
        with self._lock:
            return self._shared(user_id)

    async def request_stop(self, run_id: str, when: When) -> bool:
        with self._lock:
            if live := (owner := self._find(run_id).owner) in self._live_owners:
                self._live_owners[owner] = tightened(self._live_owners[owner], when)
            return live

    async def stop_requests(self, owners: Collection[int]) -> dict[int, When]:
        with self._lock:
            return {owner: when for owner in owners if (when := self._live_owners.get(owner))}

    async def due_runs(self, root: str) -> list[RunInfo]:
        now = datetime.now(UTC)
        with self._lock:
            found = [
                info
                for tenant in self._tenants.values()
                for run in tenant.runs.values()
                if (info := self._info(run)).root == root
                and (info.status in ("crashed", "drained", "queued") or (run.due and run.due <= now))
            ]
        return sorted(found, key=lambda info: info.created)

    async def tenants(self) -> list[str]:
        with self._lock:
            return sorted(name for name, tenant in self._tenants.items() if tenant.sessions)

    async def list_sessions(self, *, user_id: str | None = None, limit: int) -> list[RunInfo]:
        with self._lock:
            first_turns = (self._info(runs[0]) for runs in reversed(self._own.sessions.values()))
            return list(islice((info for info in first_turns if user_id in (None, info.user_id)), limit))

    async def delete_session(self, session_id: str, *, turns: int | None = None) -> None:
        with self._lock:
            if turns not in (None, len(self._own.sessions.get(session_id, ()))):
                raise session_in_use(session_id)
            self._erase([session_id])

    async def delete_user(self, user_id: str) -> None:
        with self._lock:
            self._erase([id for id, runs in self._own.sessions.items() if runs[0].info.user_id == user_id])
            self._own.shared.pop(user_id, None)
            for files in self._own.files.values():
                for key in [key for key in files if key[0] == user_id]:
                    del files[key]

    async def prune(self, info: RunInfo, kept: bytes, *, delete_if_alone: bool) -> bool:
        with self._lock:
            run = self._own.runs.get(info.run_id)
            if run is None or (run.info.session_id, run.info.turn) != (info.session_id, info.turn):
                return False
            del self._own.runs[info.run_id]
            run.info, run.batches, run.inbox = replace(run.info, run_id=""), [kept], []
            if delete_if_alone and len(self._own.sessions[info.session_id]) == 1:
                self._forget(self.tenant, info.session_id)
            return True

    async def save_file(self, folder: Folder, name: str, media_type: str, data: bytes, key: str) -> int:
        with self._lock:
            versions = self._own.files.setdefault(folder.session_id, {}).setdefault((folder.user_id, name), {})
            return versions.setdefault(key, (FileInfo(name, len(versions) + 1, media_type, len(data)), data))[0].version

    async def load_file(self, folder: Folder, name: str, version: int | None = None) -> tuple[FileInfo, bytes] | None:
        with self._lock:
            versions = self._own.files.get(folder.session_id, {}).get((folder.user_id, name), {})
            return next((file for file in reversed(versions.values()) if version in (None, file[0].version)), None)

    async def list_files(self, folder: Folder) -> list[FileInfo]:
        with self._lock:
            files = self._own.files.get(folder.session_id, {})
            own = sorted(key for key in files if key[0] == folder.user_id)
            return [info for key in own for info, _ in files[key].values()]

    async def delete_file(self, folder: Folder, name: str) -> None:
        with self._lock:
            self._own.files.get(folder.session_id, {}).pop((folder.user_id, name), None)

    def _find(self, run_id: str) -> _Run:
        if run_id not in self._own.runs:
            raise RunNotFound(run_id)
        return self._own.runs[run_id]

    def _info(self, run: _Run) -> RunInfo:
        crashed = run.info.status == "running" and run.owner not in self._live_owners
        return replace(run.info, status="crashed") if crashed else run.info

    def _stored(self, run: _Run, after: int = 0) -> StoredRun:
        return StoredRun(self._info(run), run.batches[after:], list(run.inbox))

    def _shared(self, user_id: str | None) -> dict[str, bytes]:
        return self._own.shared.get("", {}) | self._own.shared.get(user_id or "", {})

    def _allows(self, run: _Run, batch: Batch) -> bool:
        return batch.holds(len(run.inbox), self._shared(run.info.user_id) if batch.expected else {})

    def _take(self, run: _Run, owner: int, batch: Batch) -> None:
        run.info, run.owner, run.due = replace(run.info, status="running", tenant=self.tenant), owner, None
        self._live_owners[owner] = None
        self._write(run, batch)

    def _write(self, run: _Run, batch: Batch) -> None:
        run.batches.append(batch.records)
        for key, value in batch.shared.items():
            values = self._own.shared.setdefault(holder_of(key, run.info.user_id), {})
            if value is None:
                values.pop(key, None)
            else:
                values[key] = value
        if batch.status:
            run.info, run.due = replace(run.info, status=batch.status), batch.wakes_at
            self._live_owners.pop(run.owner, None)
        turns = self._own.sessions[run.info.session_id] if batch.status in FINISHED else ()
        if turns and all(each.info.status in FINISHED for each in turns):
            self._idle_sessions[self.tenant, run.info.session_id] = None
            if len(self._idle_sessions) > self._keep:
                self._forget(*next(iter(self._idle_sessions)))

    def _erase(self, session_ids: list[str]) -> None:
        for session_id in session_ids:
            if any(run.owner in self._live_owners for run in self._own.sessions.get(session_id, ())):
                raise session_in_use(session_id)
        for session_id in session_ids:
            self._forget(self.tenant, session_id)

    def _forget(self, tenant: str, session_id: str) -> None:
        self._idle_sessions.pop((tenant, session_id), None)
        self._tenants[tenant].files.pop(session_id, None)
        for run in self._tenants[tenant].sessions.pop(session_id, ()):
            self._tenants[tenant].runs.pop(run.info.run_id, None)
