"""A toolset's connections on one event loop: one for each set of headers."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from bide.mcp.connection import Connection

IDLE_SECONDS = 300.0
Headers = frozenset[tuple[str, str]]


class Pool:
    """With no `max_idle`, a connection stays until it is closed: the server may hold state for it."""

    def __init__(
        self, connect: Callable[[Mapping[str, str]], Connection], max_idle: int | None, on_empty: Callable[[], object]
    ) -> None:
        self.newest: dict[Headers, Connection] = {}
        self.all: set[Connection] = set()  # With those that are closing.
        self._connect, self._max_idle, self._on_empty = connect, max_idle, on_empty
        self._idle: dict[Connection, asyncio.TimerHandle] = {}  # The longest idle first.

    @contextmanager
    def lend(self, headers: Headers, run_id: str) -> Iterator[Connection]:
        connection = self.newest.get(headers)
        if connection is None or connection.retired:
            self.newest[headers] = made = connection = self._connect(dict(headers))
            self.all.add(made)
            made.task.add_done_callback(lambda _: self._forget(headers, made))
        self._wake(connection)
        connection.users.append(run_id)
        try:
            yield connection
        finally:
            connection.users.remove(run_id)
            if not connection.users:
                self._rest(connection)

    def _rest(self, connection: Connection) -> None:
        if not connection.is_up:
            connection.retire()
        elif self._max_idle is not None:
            self._idle[connection] = asyncio.get_running_loop().call_later(IDLE_SECONDS, connection.retire)
            if len(self._idle) > self._max_idle:
                self._wake(oldest := next(iter(self._idle)))
                oldest.retire()

    def _wake(self, connection: Connection) -> None:
        if timer := self._idle.pop(connection, None):
            timer.cancel()

    def _forget(self, headers: Headers, connection: Connection) -> None:
        self._wake(connection)
        self.all.remove(connection)
        if self.newest.get(headers) is connection:
            del self.newest[headers]
        if not self.all:
            self._on_empty()
