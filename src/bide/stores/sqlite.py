"""The default store: one SQLite file in WAL mode, synced at every commit, shared by this machine's processes."""

import contextlib
import os
import time
import weakref
from collections.abc import Callable, Collection
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path
from sqlite3 import Connection
from typing import Any

from msgspec.structs import replace

from bide.errors import RunBusy, RunExists, RunLost, RunNotFound, StoreError
from bide.events import FINISHED, Status
from bide.functions import in_thread
from bide.stores import owners, sqlite_file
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
from bide.stores.sqlite_thread import SQLiteThread

_COLUMNS = "id, owner, status, inbox_size, tenant, run_id, session_id, turn, user_id, root, target, created"
_OF_RUN = "WHERE id BETWEEN (:id << 32) + :after AND (:id << 32) + 0xFFFFFFFF"
_IN_FOLDER = "WHERE tenant = ? AND session_id = ? AND user_id = ?"


class SQLiteStore(Store):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        # Resolved, so that a link or a later change of directory doesn't give one store two names.
        self.path = Path(path).expanduser().resolve()
        self._owners = sqlite_file.owners_of(self.path)
        self._thread = SQLiteThread(self.path)
        weakref.finalize(self, self._thread.stop)

    async def create(self, info: RunInfo, owner: int, batch: Batch) -> None:
        def insert(db: Connection) -> int:
            if db.execute("SELECT 1 FROM runs WHERE tenant = ? AND run_id = ?", [self.tenant, info.run_id]).fetchone():
                raise RunExists(info.run_id)
            if self._turns(db, info.session_id) != info.turn:
                raise session_in_use(info.session_id)
            names = self.tenant, info.run_id or None, info.session_id, info.turn, info.user_id, info.root, info.target
            query = f"INSERT INTO runs ({_COLUMNS}) VALUES (NULL, ?, 'running', 0, ?, ?, ?, ?, ?, ?, ?, ?)"
            return db.execute(query, [owner, *names, info.created.timestamp()]).lastrowid or 0

        await self._take(insert, info, owner, batch)

    async def claim(self, info: RunInfo, owner: int, batch: Batch) -> None:
        def update(db: Connection) -> int:
            id, previous, status, inbox_size, *_ = self._find(db, info.run_id)
            taken = _has_batch(db, id, batch) or (status == "running" and self._is_alive(previous))
            if taken or not batch.holds(inbox_size, self._shared(db, info.user_id)):
                raise RunBusy(info.run_id)
            query = "UPDATE runs SET owner = ?, status = 'running', stop = NULL, due = NULL WHERE id = ?"
            db.execute(query, [owner, id])
            return int(id)

        await self._take(update, info, owner, batch)

    async def _take(self, take: Callable[[Connection], int], info: RunInfo, owner: int, batch: Batch) -> None:
        def work(db: Connection) -> None:
            id = take(db)
            owners.hold(self._owners, owner)
            self._write(db, id, info, batch)

        try:
            await self._thread.submit(work, writes=True)
        except Exception:
            owners.release(self._owners, owner)
            raise
        if batch.status:
            owners.release(self._owners, owner)

    async def append(self, info: RunInfo, owner: int, batch: Batch) -> int | None:
        def work(db: Connection) -> int | None:
            query = "SELECT id, status, inbox_size FROM runs WHERE tenant = ? AND run_id = ? AND owner = ?"
            if (row := db.execute(query, [self.tenant, info.run_id, owner]).fetchone()) is None:
                raise RunLost(info.run_id)
            id, status, inbox_size = row
            if status == "running" and batch.holds(
                inbox_size, self._shared(db, info.user_id) if batch.expected else {}
            ):
                self._write(db, id, info, batch)
            elif not _has_batch(db, id, batch):
                if status != "running":
                    raise RunLost(info.run_id)
                return None
            return int(inbox_size)

        inbox_size = await self._thread.submit(work, writes=True)
        if batch.status and inbox_size is not None:
            owners.release(self._owners, owner)
        return inbox_size

    async def release(self, owner: int) -> None:
        try:
            with contextlib.suppress(StoreError):  # Wait for a cancelled claim that may still be in the queue.
                await self._thread.submit(lambda db: None, writes=False)
        finally:
            owners.release(self._owners, owner)

    async def load(self, run_id: str, after: int = 0) -> StoredRun:
        return await self._thread.submit(lambda db: self._stored(db, self._find(db, run_id), after), writes=False)

    async def post(self, run_id: str, message: bytes) -> None:
        def work(db: Connection) -> None:
            id, _, status, inbox_size, *_ = self._find(db, run_id)
            if status in FINISHED:
                raise too_late(run_id)
            db.execute("INSERT INTO inbox VALUES (?, ?)", [id << 32 | inbox_size, message])
            db.execute("UPDATE runs SET inbox_size = inbox_size + 1 WHERE id = ?", [id])

        await self._thread.submit(work, writes=True)

    async def load_session(self, session_id: str, before_turn: int | None = None) -> list[StoredRun]:
        return await self._thread.submit(
            lambda db: [self._stored(db, row) for row in self._session(db, session_id)[:before_turn]], writes=False
        )

    async def list_runs(
        self, *, status: Status | None = None, session_id: str | None = None, user_id: str | None = None, limit: int
    ) -> list[RunInfo]:
        return await self._list("run_id IS NOT NULL", status, session_id, user_id, limit)

    async def list_sessions(self, *, user_id: str | None = None, limit: int) -> list[RunInfo]:
        return await self._list("turn = 0", None, None, user_id, limit)

    async def _list(
        self, where: str, status: Status | None, session_id: str | None, user_id: str | None, limit: int
    ) -> list[RunInfo]:
        stored = "running" if status == "crashed" else status
        given = {"session_id": session_id, "user_id": user_id, "status": stored, "tenant": self.tenant}
        filters = {column: value for column, value in given.items() if value is not None}
        where += "".join(f" AND {column} = :{column}" for column in filters)
        # SQLite has no statistics to choose by, so it is told to use the index of the narrowest filter.
        index = f"INDEXED BY runs_by_{next(iter(filters)).removesuffix('_id')}"
        if self.tenant:
            where += " AND tenant != ''"
        elif len(filters) == 1:
            index = "NOT INDEXED"
        # Which running runs have crashed is known only once their owners have been looked at.
        most = -1 if stored == "running" else limit
        query = f"SELECT {_COLUMNS} FROM runs {index} WHERE {where} ORDER BY id DESC LIMIT {most:d}"

        def work(db: Connection) -> list[RunInfo]:
            found = (self._info(db, row) for row in db.execute(query, filters).fetchall())
            return list(islice((info for info in found if status in (None, info.status)), limit))

        return await self._thread.submit(work, writes=False)

    async def shared_state(self, user_id: str | None) -> dict[str, bytes]:
        return await self._thread.submit(lambda db: self._shared(db, user_id), writes=False)

    async def request_stop(self, run_id: str, when: When) -> bool:
        def work(db: Connection) -> bool:
            row = self._find(db, run_id)
            if live := self._info(db, row).status == "running":
                (earlier,) = db.execute("SELECT stop FROM runs WHERE id = ?", [row[0]]).fetchone()
                db.execute("UPDATE runs SET stop = ? WHERE id = ?", [tightened(earlier, when), row[0]])
            return live

        return await self._thread.submit(work, writes=True)

    async def stop_requests(self, owners: Collection[int]) -> dict[int, When]:
        asking = set(owners)

        def work(db: Connection) -> dict[int, When]:
            rows = db.execute("SELECT owner, stop FROM runs WHERE status = 'running' AND stop IS NOT NULL").fetchall()
            return {owner: when for owner, when in rows if owner in asking and self._is_alive(owner)}

        return await self._thread.submit(work, writes=False)

    async def due_runs(self, root: str) -> list[RunInfo]:
        query = f"""
            SELECT {_COLUMNS} FROM runs WHERE status IN ('running', 'drained', 'queued') AND root = :root UNION ALL
            SELECT {_COLUMNS} FROM runs WHERE due <= :now AND root = :root"""

        def work(db: Connection) -> list[RunInfo]:
            rows = sorted(db.execute(query, {"root": root, "now": time.time()}), key=lambda row: (row[-1], row[0]))
            found = ((row[2], self._info(db, row)) for row in rows)
            return [info for stored, info in found if stored != "running" or info.status == "crashed"]

        return await self._thread.submit(work, writes=False)

    async def tenants(self) -> list[str]:
        query = "SELECT DISTINCT tenant FROM runs ORDER BY tenant"
        return await self._thread.submit(lambda db: [tenant for (tenant,) in db.execute(query)], writes=False)

    async def delete_session(self, session_id: str, *, turns: int | None = None) -> None:
        def work(db: Connection) -> None:
            if turns not in (None, self._turns(db, session_id)):
                raise session_in_use(session_id)
            self._delete_sessions(db, [session_id])

        await self._erase(work, rewrite=turns is None)

    async def delete_user(self, user_id: str) -> None:
        def work(db: Connection) -> None:
            user = self.tenant, user_id
            query = "SELECT session_id FROM runs INDEXED BY runs_by_user WHERE tenant = ? AND user_id = ? AND turn = 0"
            self._delete_sessions(db, [session_id for (session_id,) in db.execute(query, user)])
            db.execute("DELETE FROM shared WHERE tenant = ? AND holder = ?", user)
            db.execute("DELETE FROM files WHERE tenant = ? AND user_id = ?", user)

        await self._erase(work, rewrite=True)

    async def _erase(self, delete: Callable[[Connection], object], *, rewrite: bool) -> None:
        await self._thread.submit(delete, writes=True)
        await self._thread.submit(lambda db: sqlite_file.scrub(db, self.path, rewrite=rewrite), writes=False)

    async def prune(self, info: RunInfo, kept: bytes, *, delete_if_alone: bool) -> bool:
        def work(db: Connection) -> bool:
            query = "SELECT id FROM runs WHERE tenant = ? AND run_id = ? AND session_id = ? AND turn = ?"
            if (row := db.execute(query, [self.tenant, info.run_id, info.session_id, info.turn]).fetchone()) is None:
                return False
            if delete_if_alone and self._turns(db, info.session_id) == 1:
                self._delete_sessions(db, [info.session_id])
            else:
                _empty(db, row[0])
                db.execute("UPDATE runs SET run_id = NULL, inbox_size = 0 WHERE id = ?", row)
                self._write(db, row[0], info, Batch(0, kept))
            return True

        return await self._thread.submit(work, writes=True)

    async def save_file(self, folder: Folder, name: str, media_type: str, data: bytes, key: str) -> int:
        def work(db: Connection) -> int:
            file = *self._place(folder), name
            versions = dict(db.execute(f"SELECT key, version FROM files {_IN_FOLDER} AND name = ?", file))
            if key not in versions:
                versions[key] = len(versions) + 1
                # The padding pushes the data onto pages of its own, so that erasing it needs no rewrite of the store.
                query = "INSERT INTO files SELECT ?, ?, ?, ?, ?, ?, ?, zeroblob(page_size), ? FROM pragma_page_size"
                db.execute(query, [*file, versions[key], key, media_type, data])
            return int(versions[key])

        return await self._thread.submit(work, writes=True)

    async def load_file(self, folder: Folder, name: str, version: int | None = None) -> tuple[FileInfo, bytes] | None:
        query = f"""SELECT version, media_type, data FROM files {_IN_FOLDER} AND name = ?
            AND version = coalesce(?, version) ORDER BY version DESC LIMIT 1"""
        values = *self._place(folder), name, version
        row = await self._thread.submit(lambda db: db.execute(query, values).fetchone(), writes=False)
        return (FileInfo(name, row[0], row[1], len(row[2])), row[2]) if row else None

    async def list_files(self, folder: Folder) -> list[FileInfo]:
        query = f"SELECT name, version, media_type, length(data) FROM files {_IN_FOLDER} ORDER BY name, version"
        return await self._thread.submit(
            lambda db: [FileInfo(*row) for row in db.execute(query, self._place(folder))], writes=False
        )

    async def delete_file(self, folder: Folder, name: str) -> None:
        query = f"DELETE FROM files {_IN_FOLDER} AND name = ?"
        await self._erase(lambda db: db.execute(query, [*self._place(folder), name]).close(), rewrite=False)

    async def backup(self, destination: str | os.PathLike[str]) -> None:
        """Copy the store to a new file while it is in use. Copying the file by other means can lose commits."""
        await in_thread(lambda: sqlite_file.copy(self.path, Path(destination)))

    async def close(self) -> None:
        if thread := self._thread.stop():
            await in_thread(thread.join)

    def _is_alive(self, owner: int) -> bool:
        return owners.is_alive(self._owners, owner)

    def _place(self, folder: Folder) -> tuple[str, str, str]:
        return self.tenant, folder.session_id or "", folder.user_id or ""

    def _find(self, db: Connection, run_id: str) -> Any:
        query = f"SELECT {_COLUMNS} FROM runs WHERE tenant = ? AND run_id = ?"
        if (row := db.execute(query, [self.tenant, run_id]).fetchone()) is None:
            raise RunNotFound(run_id)
        return row

    def _session(self, db: Connection, session_id: str) -> list[Any]:
        query = f"SELECT {_COLUMNS} FROM runs WHERE tenant = ? AND session_id = ? ORDER BY turn"
        return db.execute(query, [self.tenant, session_id]).fetchall()

    def _turns(self, db: Connection, session_id: str) -> int:
        query = "SELECT coalesce(max(turn) + 1, 0) FROM runs WHERE tenant = ? AND session_id = ?"
        return int(db.execute(query, [self.tenant, session_id]).fetchone()[0])

    def _shared(self, db: Connection, user_id: str | None) -> dict[str, bytes]:
        query = "SELECT key, value FROM shared WHERE tenant = ? AND holder IN ('', ?)"
        return dict(db.execute(query, [self.tenant, user_id]))

    def _info(self, db: Connection, row: Any) -> RunInfo:
        id, owner, status, _, tenant, run_id, session_id, turn, user_id, root, target, created = row
        info = RunInfo(
            run_id=run_id or "",
            session_id=session_id,
            turn=turn,
            user_id=user_id,
            root=root,
            target=target,
            status=status,
            created=datetime.fromtimestamp(created, UTC),
            tenant=tenant,
        )
        if status != "running" or self._is_alive(owner):
            return info
        # The owner may have ended the run properly since the row was read.
        again = db.execute(f"SELECT {_COLUMNS} FROM runs WHERE id = ?", [id]).fetchone()
        return replace(info, status="crashed") if again in (row, None) else self._info(db, again)

    def _stored(self, db: Connection, row: Any, after: int = 0) -> StoredRun:
        info = self._info(db, row)
        query = f"SELECT records FROM journal {_OF_RUN} ORDER BY id"
        batches = [batch for (batch,) in db.execute(query, {"id": row[0], "after": after})]
        # Read last, so that it has every message that the batches speak of.
        inbox = db.execute(f"SELECT message FROM inbox {_OF_RUN} ORDER BY id", {"id": row[0], "after": 0})
        return StoredRun(info, batches, [message for (message,) in inbox])

    def _write(self, db: Connection, id: int, info: RunInfo, batch: Batch) -> None:
        row = id << 32 | batch.position, batch.records
        if not db.execute("INSERT OR IGNORE INTO journal VALUES (?, ?)", row).rowcount:
            return  # It was sent again.
        for key, value in batch.shared.items():
            place = self.tenant, holder_of(key, info.user_id), key
            if value is None:
                db.execute("DELETE FROM shared WHERE tenant = ? AND holder = ? AND key = ?", place)
            else:
                db.execute("REPLACE INTO shared VALUES (?, ?, ?, ?)", [*place, value])
        if batch.status:
            due = batch.wakes_at and batch.wakes_at.timestamp()
            db.execute("UPDATE runs SET status = ?, due = ? WHERE id = ?", [batch.status, due, id])

    def _delete_sessions(self, db: Connection, session_ids: list[str]) -> None:
        rows = [row for session_id in session_ids for row in self._session(db, session_id)]
        for row in rows:
            if (info := self._info(db, row)).status == "running":
                raise session_in_use(info.session_id)
        for row in rows:
            _empty(db, row[0])
        for table in "runs", "files":
            query = f"DELETE FROM {table} WHERE tenant = ? AND session_id = ?"
            db.executemany(query, [(self.tenant, session_id) for session_id in session_ids])


def _has_batch(db: Connection, id: int, batch: Batch) -> bool:
    return db.execute("SELECT 1 FROM journal WHERE id = ?", [id << 32 | batch.position]).fetchone() is not None


def _empty(db: Connection, id: int) -> None:
    for table in "journal", "inbox":
        db.execute(f"DELETE FROM {table} {_OF_RUN}", {"id": id, "after": 0})
