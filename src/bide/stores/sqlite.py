"""The default store: one SQLite file in WAL mode, synced at every commit, shared by this machine's processes."""

import contextlib
import os
import weakref
from collections.abc import Callable
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from msgspec.structs import replace

from bide.errors import RunBusy, RunExists, RunLost, RunNotFound, StoreError
from bide.events import Status
from bide.functions import in_thread
from bide.stores import owners, sqlite_file
from bide.stores.base import Batch, RunInfo, Store, StoredRun, When, holder_of, session_in_use, tightened
from bide.stores.sqlite_thread import SQLiteThread

_COLUMNS = "id, owner, run_id, session_id, turn, user_id, root, target, status, created"
_JOURNAL_OF = "journal WHERE id BETWEEN :id << 32 AND (:id << 32) + 0xFFFFFFFF"


class SQLiteStore(Store):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Resolved, so that a link or a later change of directory doesn't give one store two names.
        self.path = Path(path).expanduser().resolve()
        self._owners = self.path.with_name(self.path.name + "-owners")
        self._thread = SQLiteThread(self.path)
        weakref.finalize(self, self._thread.stop)

    async def create(self, info: RunInfo, owner: int, batch: Batch) -> None:
        def insert(db: Connection) -> int:
            if db.execute("SELECT 1 FROM runs WHERE run_id = ?", [info.run_id]).fetchone():
                raise RunExists(info.run_id)
            query = "SELECT coalesce(max(turn) + 1, 0) FROM runs WHERE session_id = ?"
            if db.execute(query, [info.session_id]).fetchone()[0] != info.turn:
                raise session_in_use(info.session_id)
            names = info.run_id or None, info.session_id, info.turn, info.user_id, info.root, info.target
            query = f"INSERT INTO runs ({_COLUMNS}) VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, 'running', ?)"
            return db.execute(query, [owner, *names, info.created.timestamp()]).lastrowid or 0

        await self._take(insert, info, owner, batch)

    async def claim(self, info: RunInfo, owner: int, batch: Batch) -> None:
        def update(db: Connection) -> int:
            id, previous, *_, status, _ = _find(db, info.run_id)
            if _has_batch(db, id, batch) or (status == "running" and owners.is_alive(self._owners, previous)):
                raise RunBusy(info.run_id)
            db.execute("UPDATE runs SET owner = ?, status = 'running', stop = NULL WHERE id = ?", [owner, id])
            return int(id)

        await self._take(update, info, owner, batch)

    async def _take(self, take: Callable[[Connection], int], info: RunInfo, owner: int, batch: Batch) -> None:
        def work(db: Connection) -> None:
            id = take(db)
            owners.hold(self._owners, owner)
            _write(db, id, info, batch)

        try:
            await self._thread.submit(work, writes=True)
        except Exception:
            owners.release(self._owners, owner)
            raise
        if batch.status:
            owners.release(self._owners, owner)

    async def append(self, info: RunInfo, owner: int, batch: Batch) -> bool:
        def work(db: Connection) -> bool:
            row = db.execute("SELECT id FROM runs WHERE run_id = ? AND owner = ?", [info.run_id, owner]).fetchone()
            if row is None:
                raise RunLost(info.run_id)
            if batch.expected and not _has_batch(db, row[0], batch):
                shared = _shared(db, info.user_id)
                if any(shared.get(key) != value for key, value in batch.expected.items()):
                    return False
            _write(db, row[0], info, batch)
            return True

        written = await self._thread.submit(work, writes=True)
        if batch.status:
            owners.release(self._owners, owner)
        return written

    async def release(self, owner: int) -> None:
        try:
            with contextlib.suppress(StoreError):  # Wait for a cancelled claim that may still be in the queue.
                await self._thread.submit(lambda db: None, writes=False)
        finally:
            owners.release(self._owners, owner)

    async def load(self, run_id: str) -> StoredRun:
        return await self._thread.submit(lambda db: self._stored(db, _find(db, run_id)), writes=False)

    async def load_session(self, session_id: str, before_turn: int | None = None) -> list[StoredRun]:
        def work(db: Connection) -> list[StoredRun]:
            query = f"SELECT {_COLUMNS} FROM runs WHERE session_id = ? AND turn < coalesce(?, turn + 1) ORDER BY turn"
            return [self._stored(db, row) for row in db.execute(query, [session_id, before_turn]).fetchall()]

        return await self._thread.submit(work, writes=False)

    async def list_runs(
        self, *, status: Status | None = None, session_id: str | None = None, user_id: str | None = None, limit: int
    ) -> list[RunInfo]:
        filters = {"status": "running" if status == "crashed" else status, "session_id": session_id, "user_id": user_id}
        where = "".join(f" AND {column} = :{column}" for column, value in filters.items() if value is not None)
        # Which running runs have crashed is known only once their owners have been looked at.
        most = -1 if filters["status"] == "running" else limit
        query = f"SELECT {_COLUMNS} FROM runs WHERE run_id IS NOT NULL{where} ORDER BY id DESC LIMIT {most:d}"

        def work(db: Connection) -> list[RunInfo]:
            found = (self._info(db, row) for row in db.execute(query, filters).fetchall())
            return list(islice((info for info in found if status in (None, info.status)), limit))

        return await self._thread.submit(work, writes=False)

    async def shared_state(self, user_id: str | None) -> dict[str, bytes]:
        return await self._thread.submit(lambda db: _shared(db, user_id), writes=False)

    async def request_stop(self, run_id: str, when: When) -> bool:
        def work(db: Connection) -> bool:
            live = self._info(db, _find(db, run_id)).status == "running"
            if live:
                (earlier,) = db.execute("SELECT stop FROM runs WHERE run_id = ?", [run_id]).fetchone()
                db.execute("UPDATE runs SET stop = ? WHERE run_id = ?", [tightened(earlier, when), run_id])
            return live

        return await self._thread.submit(work, writes=True)

    async def stop_requests(self) -> dict[str, When]:
        query = "SELECT run_id, stop FROM runs WHERE status = 'running' AND stop IS NOT NULL"
        return await self._thread.submit(lambda db: dict(db.execute(query)), writes=False)

    async def list_sessions(self, *, user_id: str | None = None, limit: int) -> list[RunInfo]:
        query = (
            f"SELECT {_COLUMNS} FROM runs WHERE turn = 0 AND user_id IS coalesce(?, user_id) ORDER BY id DESC LIMIT ?"
        )
        return await self._thread.submit(
            lambda db: [self._info(db, row) for row in db.execute(query, [user_id, limit]).fetchall()], writes=False
        )

    async def delete_session(self, session_id: str, *, turns: int | None = None) -> None:
        def work(db: Connection) -> None:
            rows = db.execute(f"SELECT {_COLUMNS} FROM runs WHERE session_id = ?", [session_id]).fetchall()
            if turns not in (None, len(rows)) or any(self._info(db, row).status == "running" for row in rows):
                raise session_in_use(session_id)
            db.executemany(f"DELETE FROM {_JOURNAL_OF}", [{"id": row[0]} for row in rows])
            db.execute("DELETE FROM runs WHERE session_id = ?", [session_id])

        await self._thread.submit(work, writes=True)

    async def prune(self, info: RunInfo, kept: bytes, *, delete_if_alone: bool) -> bool:
        def work(db: Connection) -> bool:
            query = "SELECT id FROM runs WHERE run_id = ? AND session_id = ? AND turn = ?"
            if (row := db.execute(query, [info.run_id, info.session_id, info.turn]).fetchone()) is None:
                return False
            db.execute(f"DELETE FROM {_JOURNAL_OF}", {"id": row[0]})
            query = "SELECT 1 FROM runs WHERE session_id = ? AND turn > 0"
            if delete_if_alone and not db.execute(query, [info.session_id]).fetchone():
                db.execute("DELETE FROM runs WHERE id = ?", row)
            else:
                db.execute("UPDATE runs SET run_id = NULL WHERE id = ?", row)
                _write(db, row[0], info, Batch(0, kept))
            return True

        return await self._thread.submit(work, writes=True)

    async def backup(self, destination: str | os.PathLike[str]) -> None:
        """Copy the store to a new file while it is in use. Copying the file by other means can lose commits."""
        await in_thread(lambda: sqlite_file.copy(self.path, Path(destination)))

    async def close(self) -> None:
        if thread := self._thread.stop():
            await in_thread(thread.join)

    def _info(self, db: Connection, row: Any) -> RunInfo:
        id, owner, run_id, session_id, turn, user_id, root, target, status, created = row
        info = RunInfo(
            run_id=run_id or "",
            session_id=session_id,
            turn=turn,
            user_id=user_id,
            root=root,
            target=target,
            status=status,
            created=datetime.fromtimestamp(created, UTC),
        )
        if status != "running" or owners.is_alive(self._owners, owner):
            return info
        # The owner may have ended the run properly since the row was read.
        again = db.execute(f"SELECT {_COLUMNS} FROM runs WHERE id = ?", [id]).fetchone()
        return replace(info, status="crashed") if again in (row, None) else self._info(db, again)

    def _stored(self, db: Connection, row: Any) -> StoredRun:
        info = self._info(db, row)
        batches = db.execute(f"SELECT records FROM {_JOURNAL_OF} ORDER BY id", {"id": row[0]})
        return StoredRun(info, [batch for (batch,) in batches])


def _find(db: Connection, run_id: str) -> Any:
    row = db.execute(f"SELECT {_COLUMNS} FROM runs WHERE run_id = ?", [run_id]).fetchone()
    if row is None:
        raise RunNotFound(run_id)
    return row


def _has_batch(db: Connection, id: int, batch: Batch) -> bool:
    return db.execute("SELECT 1 FROM journal WHERE id = ?", [id << 32 | batch.position]).fetchone() is not None


def _shared(db: Connection, user_id: str | None) -> dict[str, bytes]:
    return dict(db.execute("SELECT key, value FROM shared WHERE holder IN ('', ?)", [user_id]))


def _write(db: Connection, id: int, info: RunInfo, batch: Batch) -> None:
    row = id << 32 | batch.position, batch.records
    if not db.execute("INSERT OR IGNORE INTO journal VALUES (?, ?)", row).rowcount:
        return  # It was sent again.
    for key, value in batch.shared.items():
        if value is None:
            db.execute("DELETE FROM shared WHERE holder = ? AND key = ?", [holder_of(key, info.user_id), key])
        else:
            db.execute("REPLACE INTO shared VALUES (?, ?, ?)", [holder_of(key, info.user_id), key, value])
    if batch.status:
        db.execute("UPDATE runs SET status = ? WHERE id = ?", [batch.status, id])
