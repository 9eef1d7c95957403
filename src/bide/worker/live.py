"""News of runs, from workers to watchers, by LISTEN and NOTIFY. Watchers also poll, so only deltas can be lost.

A run's batch is a JSON list of `[seq, live event or null]`, cut into payloads of `run batch index count piece`.
"""

import asyncio
import contextlib
import json
import secrets
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from bide.engine.tasks import wait_out
from bide.errors import StoreError
from bide.events import Event, LiveEvent
from bide.runner.feed import Listener
from bide.runner.following import Notify
from bide.worker.database import PRIVATE_CHANNEL, Database

BATCH_SECONDS = 0.02
PIECE = 7800  # A payload is under 8,000 bytes.
MOST_WAITING = 50_000
_Notice = tuple[int, LiveEvent | None]


class Publisher:
    """One statement at a time carries the news of all runs, so it keeps their order, and no run waits for it."""

    def __init__(self, database: Database, channel: str) -> None:
        self._database, self._channel = database, channel
        self._waiting: dict[str, list[_Notice]] = {}
        self._deltas = 0
        self._sender: asyncio.Task[None] | None = None

    def listener(self, key: str) -> Listener:
        seq = 0

        def publish(event: Event) -> None:
            nonlocal seq
            notices = self._waiting.setdefault(key, [])
            if notices and notices[-1][1] is None:
                notices.pop()  # The next one says as much.
            if not isinstance(event, LiveEvent):
                seq = event.seq
            self._deltas += (is_sent := isinstance(event, LiveEvent) and self._deltas < MOST_WAITING)
            notices.append((seq, event if is_sent else None))  # type: ignore[arg-type]
            if self._sender is None or self._sender.done():
                self._sender = asyncio.create_task(self._send())

        return publish

    async def flush(self) -> None:
        await wait_out([self._sender] if self._sender else [])

    async def _send(self) -> None:
        while self._waiting:
            waiting, self._waiting, self._deltas = self._waiting, {}, 0
            payloads = [payload for key, notices in waiting.items() for payload in _payloads(key, notices)]
            query = f"SELECT count(pg_notify({PRIVATE_CHANNEL}, payload)) FROM unnest(%(payloads)s::text[]) payload"
            with contextlib.suppress(StoreError):
                await self._database.ask(query, channel=self._channel, payloads=payloads)
            await asyncio.sleep(BATCH_SECONDS)


def _payloads(key: str, notices: list[_Notice]) -> Iterator[str]:
    text, batch = json.dumps(msgspec.to_builtins(notices), separators=(",", ":")), secrets.token_hex(4)  # All ASCII.
    starts = range(0, len(text), PIECE)
    return (f"{key} {batch} {index} {len(starts)} {text[at : at + PIECE]}" for index, at in enumerate(starts))


@dataclass(slots=True)
class _Watched:
    watchers: list[Notify] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    last_batch: str = ""

    def take(self, payload: str) -> None:
        batch, index, count, piece = payload.split(" ", 3)
        self.pieces = [piece] if index == "0" else [*self.pieces, piece]
        if len(self.pieces) == int(count) and batch != self.last_batch:  # A retried statement sends it twice.
            self.last_batch = batch
            notices: Any = msgspec.convert(json.loads("".join(self.pieces)), list[_Notice])
            for notify in self.watchers:
                for notice in notices:
                    notify(*notice)


class Subscriber:
    """One connection for all the runs that are watched on an event loop."""

    def __init__(self, database: Database, channel: str) -> None:
        self._watched: dict[str, _Watched] = {}
        self._tried = asyncio.Event()
        self.task = asyncio.create_task(self._listen(database, channel), name="bide-watch")

    @contextlib.asynccontextmanager
    async def watch(self, key: str, notify: Notify) -> AsyncIterator[None]:
        watchers = self._watched.setdefault(key, _Watched()).watchers
        watchers.append(notify)
        try:
            await self._tried.wait()
            yield
        finally:
            watchers.remove(notify)
            if not watchers:
                del self._watched[key]

    async def _listen(self, database: Database, channel: str) -> None:
        try:
            async with contextlib.aclosing(database.listen([channel], self._tried.set, private=True)) as notifications:
                async for each in notifications:
                    key, _, payload = each.payload.partition(" ")
                    if watched := self._watched.get(key):
                        with contextlib.suppress(ValueError):  # Such as a kind of delta from a newer bide.
                            watched.take(payload)
        finally:
            self._tried.set()
