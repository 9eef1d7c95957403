"""Procrastinate's way to PostgreSQL. It is the store's kind of link, with its time limits and retries."""

import asyncio
import contextlib
import hashlib
import logging
import weakref
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from typing import Any

import psycopg
from procrastinate.connector import BaseAsyncConnector, BaseConnector, Notify
from procrastinate.schema import SchemaManager
from procrastinate.sync_psycopg_connector import wrap_exceptions
from psycopg.rows import dict_row
from psycopg.types.json import JsonbDumper

from bide.errors import StoreError
from bide.functions import in_thread
from bide.stores import PostgresStore
from bide.stores.link import Link, Rows, Server

log = logging.getLogger("bide")
CONNECTIONS = 3
RETRY_SECONDS = 0.25
PING_SECONDS = 10
PRIVATE_CHANNEL = "(SELECT md5(value || %(channel)s) FROM secret)"
"""Any role may listen to any channel, so this one has a name that only those who can read the schema know."""

_SETTINGS = """
    SET search_path = {schema};
    SET statement_timeout = {milliseconds};
    SET default_transaction_isolation = 'read committed';
    SET synchronous_commit = off;  -- The journal has the truth, and the sweep makes up for a lost job.
    SET enable_seqscan = off;  -- A plan that was made while the queue was empty is kept as it grows.
    SET jit = off
"""
_CREATION = """
    SELECT pg_advisory_xact_lock(hashtext('bide'), hashtext('{schema}'));
    DO $creation$ BEGIN
        IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '{schema}') THEN
            CREATE SCHEMA {schema};
            EXECUTE $statements$ {statements} $statements$;
            CREATE TABLE secret AS SELECT gen_random_uuid()::text AS value;
        END IF;
    END $creation$
"""


def digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:24]


class _QueueServer(Server):
    """The store's server, where a procedure is any one statement."""

    def __init__(self, server: Server, store_schema: str, timeout: float) -> None:
        self.name, self.passwords, self._server = server.name, server.passwords, server
        statements = SchemaManager.get_schema()
        # Jobs can be made again from the runs, so another version of the tables starts afresh and needs no migration.
        schema = f"{store_schema[:48]}_jobs_{digest(store_schema, statements)[:8]}"
        self._settings = _SETTINGS.format(schema=schema, milliseconds=min(int(timeout * 1000) + 1, 2**31 - 1))
        self._creation = _CREATION.format(schema=schema, statements=statements)

    async def connect(self) -> Any:
        return await self._server.connect()

    async def prepare(self, connection: psycopg.AsyncConnection[Any]) -> None:
        connection.adapters.register_dumper(dict, JsonbDumper)
        await connection.execute(self._settings)
        await connection.execute(self._creation)

    async def call(self, connection: psycopg.AsyncConnection[Any], procedure: str, arguments: Sequence[Any]) -> Rows:
        """Its one row has the answer: a list of dicts, or a refusal, which is no reason to drop the connection."""
        try:
            cursor = await connection.cursor(row_factory=dict_row).execute(procedure, *arguments)
        except (psycopg.IntegrityError, psycopg.errors.RaiseException) as refusal:
            return [[refusal]]
        return [[await cursor.fetchall() if cursor.description else []]]

    async def disconnect(self, connection: Any) -> None:
        await self._server.disconnect(connection)

    def may_pass(self, error: Exception) -> bool:
        return self._server.may_pass(error)


class Database(BaseAsyncConnector):
    """Any thread and event loop may call it. Every call is one statement, so a frozen process holds no lock."""

    is_patient = False
    """Whether to sit out an outage of any length. Procrastinate's worker would stop at its first error."""

    def __init__(self, store: PostgresStore) -> None:
        link = store._link
        self._server = _QueueServer(link.server, store.schema, link.timeout)
        self._link = Link(self._server, link.lease, link.timeout, CONNECTIONS)
        self._is_down = False
        weakref.finalize(self, self._link.stop).atexit = False

    async def ask(self, query: str, **arguments: Any) -> list[dict[str, Any]]:
        ((answer,),) = await self._link.call(query, arguments)
        if isinstance(answer, Exception):
            with wrap_exceptions():
                raise answer
        return list(answer)

    async def execute_query_all_async(self, query: str, **arguments: Any) -> list[dict[str, Any]]:
        while True:
            try:
                rows = await self.ask(query, **arguments)
            except StoreError as error:
                if not self.is_patient:
                    raise
                if not self._is_down:
                    log.warning("The worker is waiting for its queue. %s", error)
                self._is_down = True
                await asyncio.sleep(RETRY_SECONDS)
            else:
                self._is_down = False
                return rows

    async def execute_query_one_async(self, query: str, **arguments: Any) -> dict[str, Any]:
        return (await self.execute_query_all_async(query, **arguments))[0]

    async def execute_query_async(self, query: str, **arguments: Any) -> None:
        await self.execute_query_all_async(query, **arguments)

    async def listen_notify(self, on_notification: Notify, channels: Iterable[str]) -> None:
        async with contextlib.aclosing(self.listen(list(channels), lambda: None)) as notifications:
            async for each in notifications:
                await on_notification(channel=each.channel, payload=each.payload)

    async def listen(
        self, channels: list[str], on_attempt: Callable[[], None], *, private: bool = False
    ) -> AsyncGenerator[psycopg.Notify, None]:
        """For ever, on a connection of its own. What is sent while that is broken is missed."""
        while True:
            connection = None
            try:
                names = channels
                if private:
                    names = [(await self.ask(f"SELECT {PRIVATE_CHANNEL}", channel=each))[0]["md5"] for each in channels]
                async with asyncio.timeout(self._link.timeout):
                    connection = await self._server.connect()
                while True:
                    async with asyncio.timeout(self._link.timeout):  # Saying it again finds a dead connection.
                        await connection.execute("; ".join(f'LISTEN "{name}"' for name in names))
                    on_attempt()
                    async with contextlib.aclosing(connection.notifies(timeout=PING_SECONDS)) as notifications:
                        async for each in notifications:
                            yield each
            except (psycopg.Error, StoreError, TimeoutError):
                if (task := asyncio.current_task()) and task.cancelling():  # The driver has raised its own.
                    raise asyncio.CancelledError from None
                on_attempt()
            finally:
                if connection:
                    await self._server.disconnect(connection)
            await asyncio.sleep(RETRY_SECONDS)

    def get_sync_connector(self) -> BaseConnector:
        return self

    async def close_async(self) -> None:
        if thread := self._link.stop():
            await in_thread(thread.join)
