"""Stores on a server. Each method is a procedure there: `postgres.sql` and `redis.lua` define the same ones."""

import contextlib
import secrets
import weakref
from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from bide.errors import RunBusy, RunExists, RunLost, RunNotFound, UsageError
from bide.events import Status
from bide.functions import in_thread
from bide.stores.address import Address
from bide.stores.base import Batch, FileInfo, Folder, RunInfo, Store, StoredRun, When, session_in_use, too_late
from bide.stores.link import Link, Rows, Server

_OPTIONS = "lease", "timeout", "connections"
PAGE = 1000


class NetworkStore(Store):
    is_local = False

    def __init__(self, server: Server, lease: float, timeout: float, connections: int) -> None:
        self.lease = lease
        self._link = Link(server, lease, timeout, connections)
        weakref.finalize(self, self._link.stop).atexit = False

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._link.server.name}>"

    async def create(self, info: RunInfo, owner: int, batch: Batch) -> None:
        run = info.run_id or None, info.session_id, info.turn, info.user_id, info.root, info.target
        values = self.tenant, *run, info.created.timestamp(), *self._writing(owner, batch)
        self._outcome(await self._link.take(owner, "create_run", *values), info, owner, batch)

    async def claim(self, info: RunInfo, owner: int, batch: Batch) -> None:
        rows = await self._link.take(owner, "continue_run", True, *self._continuing(info, owner, batch))
        self._outcome(rows, info, owner, batch)

    async def append(self, info: RunInfo, owner: int, batch: Batch) -> int | None:
        rows = await self._link.call("continue_run", False, *self._continuing(info, owner, batch))
        return self._outcome(rows, info, owner, batch)

    def _writing(self, owner: int, batch: Batch) -> tuple[Any, ...]:
        due = batch.wakes_at and batch.wakes_at.timestamp()
        if batch.status in (None, "queued", "drained"):
            due = 0.0  # As soon as it has no live owner.
        return owner, self.lease, batch.records, batch.status, due, *_columns(batch.shared)

    def _continuing(self, info: RunInfo, owner: int, batch: Batch) -> tuple[Any, ...]:
        conditions = batch.position, batch.inbox_size, *_columns(batch.expected)
        return self.tenant, info.run_id, *conditions, *self._writing(owner, batch)

    def _outcome(self, rows: Rows, info: RunInfo, owner: int, batch: Batch) -> int | None:
        """The server answers with the size of the inbox, or with a word for why it wrote nothing."""
        if (outcome := _text(rows[0][0])) == "unmet":
            return None
        if batch.status or not outcome.isdigit():
            self._link.owners.discard(owner)
        if outcome == "turn taken":
            raise session_in_use(info.session_id)
        _check(outcome, info.run_id)
        return int(outcome)

    async def release(self, owner: int) -> None:
        await self._link.release(owner)

    async def load(self, run_id: str, after: int = 0) -> StoredRun:
        if not (rows := await self._call("load_run", run_id, after)):
            raise RunNotFound(run_id)
        return _stored(rows[0])

    async def post(self, run_id: str, message: bytes) -> None:
        token = secrets.randbits(63)  # By which the server knows a second sending.
        _check(_text((await self._call("post", run_id, message, token))[0][0]), run_id)

    async def load_session(self, session_id: str, before_turn: int | None = None) -> list[StoredRun]:
        return [_stored(row) for row in await self._call("load_session", session_id, before_turn)]

    async def list_runs(
        self, *, status: Status | None = None, session_id: str | None = None, user_id: str | None = None, limit: int
    ) -> list[RunInfo]:
        return await self._list(False, status, session_id, user_id, limit=limit)

    async def list_sessions(self, *, user_id: str | None = None, limit: int) -> list[RunInfo]:
        return await self._list(True, None, None, user_id, limit=limit)

    async def _list(self, *filters: Any, limit: int) -> list[RunInfo]:
        """Page by page, so that a long listing neither runs out of time nor holds the server up."""
        found: list[RunInfo] = []
        before = None
        while size := min(limit - len(found), PAGE):
            rows = await self._call("list_runs", *filters, before, size)
            found += map(_info, rows)
            if len(rows) < size:
                break
            before = int(rows[-1][0])
        return found

    async def shared_state(self, user_id: str | None) -> dict[str, bytes]:
        return {_text(key): value for key, value in await self._call("shared_state", user_id)}

    async def request_stop(self, run_id: str, when: When) -> bool:
        _check(outcome := _text((await self._call("request_stop", run_id, when))[0][0]), run_id)
        return bool(outcome == "asked")

    async def stop_requests(self, owners: Collection[int]) -> dict[int, When]:
        rows = await self._link.call("stop_requests", list(owners)) if owners else ()
        return {int(owner): _text(when) for owner, when in rows}

    async def due_runs(self, root: str) -> list[RunInfo]:
        rows = sorted(await self._link.call("due_runs", root), key=lambda row: int(row[0]))
        return sorted(map(_info, rows), key=lambda info: info.created)

    async def tenants(self) -> list[str]:
        return sorted(_text(tenant) for (tenant,) in await self._link.call("tenants"))

    async def delete_session(self, session_id: str, *, turns: int | None = None) -> None:
        if await self._call("delete_session", session_id, turns):
            raise session_in_use(session_id)

    async def delete_user(self, user_id: str) -> None:
        if busy := await self._call("delete_user", user_id):
            raise session_in_use(_text(busy[0][0]))

    async def prune(self, info: RunInfo, kept: bytes, *, delete_if_alone: bool) -> bool:
        return bool(await self._call("prune", info.run_id, info.session_id, info.turn, kept, delete_if_alone))

    async def save_file(self, folder: Folder, name: str, media_type: str, data: bytes, key: str) -> int:
        return int((await self._call("save_file", *_place(folder), name, media_type, data, key.encode()))[0][0])

    async def load_file(self, folder: Folder, name: str, version: int | None = None) -> tuple[FileInfo, bytes] | None:
        for number, media_type, data in await self._call("load_file", *_place(folder), name, version):
            return FileInfo(name, int(number), _text(media_type), len(data)), data
        return None

    async def list_files(self, folder: Folder) -> list[FileInfo]:
        rows = await self._call("list_files", *_place(folder))
        files = (FileInfo(_text(name), int(version), _text(kind), int(size)) for name, version, kind, size in rows)
        return sorted(files, key=lambda file: (file.name, file.version))

    async def delete_file(self, folder: Folder, name: str) -> None:
        await self._call("delete_file", *_place(folder), name)

    async def close(self) -> None:
        """While runs are going it stays open, since their leases need the heartbeat."""
        if not self._link.owners and (thread := self._link.stop()):
            await in_thread(thread.join)

    async def _call(self, procedure: str, *arguments: Any) -> Rows:
        return await self._link.call(procedure, self.tenant, *arguments)


class PostgresStore(NetworkStore):
    """Runs in a schema of a PostgreSQL database. Each option may also be given in the URL, as `?schema=support`.

    Args:
        schema: Created at the first call. The default is `bide`.
        lease: Seconds without a heartbeat after which a run counts as crashed. The default is 15.
        timeout: Seconds that one call may take, with its retries. The default is 10.
        connections: How many calls may be under way at once. The default is 8, and the heartbeat may open one more.

    Attributes:
        conninfo: The URL without these options, for other connections to the database. It may hold a password.
    """

    def __init__(
        self,
        url: str,
        *,
        schema: str | None = None,
        lease: float | None = None,
        timeout: float | None = None,
        connections: int | None = None,
    ) -> None:
        with _needs("postgres"):
            from bide.stores.postgres import Postgres
        address = Address(url, ["postgresql", "postgres"], ["schema", *_OPTIONS])
        self.conninfo = address.url
        self.schema = address.text("schema", schema, "bide", "[a-z_][a-z0-9_]{0,62}")
        lease, timeout, connections = _limits(address, lease, timeout, connections)
        super().__init__(Postgres(address, self.schema, timeout), lease, timeout, connections)


class RedisStore(NetworkStore):
    """Runs in one Redis server. Each option may also be given in the URL, as `?prefix=support`.

    `lease`, `timeout` and `connections` are as for `PostgresStore`.

    Args:
        prefix: Every key starts with it and a colon. The default is `bide`.
        durable: False accepts a server that doesn't sync each write to disk, and so may repeat effects after a crash.
    """

    def __init__(
        self,
        url: str,
        *,
        prefix: str | None = None,
        durable: bool | None = None,
        lease: float | None = None,
        timeout: float | None = None,
        connections: int | None = None,
    ) -> None:
        with _needs("redis"):
            from bide.stores.redis import Redis
        address = Address(url, ["redis", "rediss"], ["prefix", "durable", *_OPTIONS])
        self.prefix = address.text("prefix", prefix, "bide", "[A-Za-z0-9_.-]+")
        if durable is None:
            durable = address.text("durable", None, "true", "true|false") == "true"
        super().__init__(Redis(address, self.prefix, durable), *_limits(address, lease, timeout, connections))


@contextlib.contextmanager
def _needs(extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UsageError(f"This store needs a driver. Install it with `pip install 'bide[{extra}]'`.") from error


def _limits(
    address: Address, lease: float | None, timeout: float | None, connections: int | None
) -> tuple[float, float, int]:
    number = address.number
    return number("lease", lease, 15.0), number("timeout", timeout, 10.0), number("connections", connections, 8)


def _check(outcome: str, run_id: str) -> None:
    refusals = {"exists": RunExists, "missing": RunNotFound, "busy": RunBusy, "lost": RunLost, "finished": too_late}
    if outcome in refusals:
        raise refusals[outcome](run_id)


def _text(value: Any) -> Any:
    return value.decode() if isinstance(value, bytes) else value


def _columns(values: dict[str, bytes | None]) -> tuple[Any, Any]:
    return ([*map(str.encode, values)], [*values.values()]) if values else (None, None)


def _place(folder: Folder) -> tuple[str, str]:
    return folder.session_id or "", folder.user_id or ""


def _info(row: Sequence[Any]) -> RunInfo:
    tenant, run_id, session_id, turn, user_id, root, target, status, created = map(_text, row[1:10])
    return RunInfo(
        run_id=run_id or "",
        session_id=session_id,
        turn=int(turn),
        user_id=user_id,
        root=root,
        target=target,
        status=status,
        created=datetime.fromtimestamp(float(created), UTC),
        tenant=tenant,
    )


def _stored(row: Sequence[Any]) -> StoredRun:
    return StoredRun(_info(row), row[10], row[11])
