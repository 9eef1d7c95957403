"""PostgreSQL through psycopg. Every call is one statement, so a client that freezes holds no lock."""

import contextlib
import logging
import socket
from collections.abc import Sequence
from importlib import resources
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from bide.stores.address import Address, malformed
from bide.stores.link import Rows, Server

MIGRATIONS = [resources.files(__package__).joinpath("postgres.sql").read_text("utf-8")]
"""The n-th brings a schema to format n."""
logger = logging.getLogger("bide")

_SETTINGS = """
    SET statement_timeout = {milliseconds};
    SET default_transaction_isolation = 'read committed';
    SET enable_seqscan = off;  -- A plan that was made while a table was small is kept as it grows.
    SET jit = off;
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'
"""
_MIGRATION = """
    SELECT pg_advisory_xact_lock(hashtext('bide'), hashtext('{name}'));
    DO $migration$ BEGIN
        IF NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = '{name}') THEN
            CREATE SCHEMA @;
        END IF;
        CREATE TABLE IF NOT EXISTS @.bide_format AS SELECT 0 AS version;
        IF (SELECT version FROM @.bide_format) = {format} - 1 THEN
            EXECUTE $statements$ {statements} $statements$;
            UPDATE @.bide_format SET version = {format};
        END IF;
    END $migration$
"""


class _Connection(psycopg.AsyncConnection[Any]):
    async def cancel_safe(self, *, timeout: float = 0) -> None:
        """When time is up, psycopg would ask the server to stop and wait for that. But the server may be frozen."""
        with contextlib.suppress(OSError), socket.socket(fileno=socket.dup(self.fileno())) as wire:
            wire.shutdown(socket.SHUT_RDWR)


class Postgres(Server):
    def __init__(self, address: Address, schema: str, timeout: float) -> None:
        self.name, self.passwords = address.name, address.passwords
        self._schema, self._timeout = schema, timeout
        self._has_warned = False
        try:
            given = conninfo_to_dict(address.url)
        except (psycopg.Error, ValueError):
            given = None
        if given is None:
            raise malformed("postgresql")
        defaults = {"fallback_application_name": "bide", "keepalives_idle": 30}
        self._parameters: dict[str, Any] = defaults | given | {"client_encoding": "utf8"}

    async def connect(self) -> _Connection:
        return await _Connection.connect(autocommit=True, **self._parameters)

    async def prepare(self, connection: _Connection) -> None:
        async def ask(query: str) -> Any:
            return (await (await connection.execute(self._in_schema(query))).fetchall())[0]

        await connection.execute(_SETTINGS.format(milliseconds=min(int(self._timeout * 1000) + 1, 2**31 - 1)))
        exists, syncs = await ask("SELECT to_regclass('@.bide_format') IS NOT NULL, current_setting('fsync')::bool")
        (found,) = await ask("SELECT version FROM @.bide_format") if exists else (0,)
        self.check_format(found, len(MIGRATIONS))
        for format, statements in enumerate(MIGRATIONS[found:], found + 1):
            migration = _MIGRATION.format(name=self._schema, format=format, statements=statements)
            await connection.execute(self._in_schema(migration))
        if not syncs and not self._has_warned:
            self._has_warned = True
            logger.warning("The store %s has fsync off, so a power cut can lose runs and repeat effects.", self.name)

    async def call(self, connection: _Connection, procedure: str, arguments: Sequence[Any]) -> Rows:
        query = f'SELECT * FROM "{self._schema}".{procedure}({", ".join(["%s"] * len(arguments))})'
        return await (await connection.execute(query, arguments, binary=True)).fetchall()

    async def disconnect(self, connection: _Connection) -> None:
        await connection.close()

    def may_pass(self, error: Exception) -> bool:
        # A broken connection, a deadlock, or a server that is stopping or starting.
        return isinstance(error, psycopg.OperationalError) and (error.sqlstate or "08").startswith(("08", "40", "57P"))

    def _in_schema(self, statements: str) -> str:
        return statements.replace("@", f'"{self._schema}"')
