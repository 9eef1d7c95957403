"""One stretch of a run in one process: it owns the run, commits its records, and knows when it must stop."""

import asyncio
import contextlib
import itertools
import secrets
import threading
from collections.abc import Callable
from typing import Any, Literal

from bide.engine.journal import Journal
from bide.engine.records import OUTSIDE, Ended, Record, Stopped, Wrote, assignment
from bide.engine.repeats import shortened
from bide.engine.versions import is_shared
from bide.errors import BideError, RunLost, StoreError
from bide.events import LiveEvent
from bide.stores.base import Batch, RunInfo, Store
from bide.values import encode

SafePoint = Literal["after_model", "after_tools"]
COMMIT_RETRY_DELAYS = (0.1, 0.5)


class Pause(BaseException):
    """Unwinds a run that can't go on for now. It is no `Exception`, so `except Exception` lets it pass."""


async def shared_now(store: Store, info: RunInfo, journal: Journal) -> dict[str, bytes | None]:
    """The shared keys as the store has them. None marks one that the journal knows, but that is gone."""
    return {key: None for key in journal.state.writes if is_shared(key)} | await store.shared_state(info.user_id)


class Execution:
    environment: Any  # Whatever the layers above need for this run.
    on_commit: Callable[[], None] | None = None
    on_live_event: Callable[[LiveEvent], None] | None = None  # Both are None while nobody watches.
    error: BideError | None = None  # It stops the run, and users' code gets no chance to catch it.
    lost = False  # Nothing more can be written.
    resumable = True  # False if its store goes away with the call.
    cancelled = False
    branches = 0

    def __init__(self, store: Store, info: RunInfo, journal: Journal, position: int) -> None:
        self.store, self.info, self.journal = store, info, journal
        self.owner = secrets.randbits(62) + 1
        self.committed, self.first_new_step = len(journal.records), len(journal.steps)
        self.loop = asyncio.get_running_loop()
        self.stop_at: set[SafePoint] = set()
        self.outside: dict[str, bytes | None] = {}  # Shared keys as the store has them, until each is first used.
        self.abandoned_threads: list[threading.Thread] = []
        self._position = position
        self._unconfirmed: tuple[Batch, int] | None = None
        self._lock = asyncio.Lock()
        self._checkpoints = itertools.count(1)
        self._flusher: asyncio.Task[None] | None = None

    async def acquire(self, write: Callable[[RunInfo, int, Batch], Any]) -> None:
        """Take the run with the records added so far. `write` is the store's `create` or `claim`."""
        batch, end = self._take_batch()
        await write(self.info, self.owner, batch)
        self._position, self.committed = batch.position + 1, end

    def refresh(self, key: str) -> None:
        """Note a shared key's value in the journal before it is used, so that a replay can see it too."""
        if key in self.outside and (value := self.outside.pop(key)) != self.journal.state.current(key):
            self.journal.add(assignment(OUTSIDE, key, value))

    async def checkpoint(self) -> None:
        """Commit for whoever resumes or watches the run. If nobody can, only let other tasks have a turn."""
        if self.resumable or self.on_commit:
            await self.commit()
        elif next(self._checkpoints) % 64 == 0:
            await asyncio.sleep(0)

    def abort(self, error: BideError) -> Pause:
        self.error = self.error or error
        return Pause()

    async def commit(self) -> None:
        """Return once every record added so far is in the store."""
        target = len(self.journal.records)
        if self.committed == target:
            return
        # Other branches get to share the batch, and a run that never has to wait doesn't starve its event loop.
        if self.branches or self._position % 64 == 0:
            await asyncio.sleep(0)
        async with self._lock:
            await self._commit_until(target)

    async def commit_swap(self, key: str, old: bytes | None, ended: Ended) -> bool:
        """End a step and set a shared key to its output in one transaction, if the key still holds `old`.

        It must not be cancelled: nobody would know whether the batch was written.
        """
        async with self._lock:
            await self._commit_until(len(self.journal.records))
            batch = Batch(self._position, encode([ended]), shared={key: bytes(ended.output)}, expected={key: old})
            if not await self._append(batch):
                return False
            with self.journal.state.lock:
                self.journal.records.insert(self.committed, ended)
                self.journal.fold(ended)
                self.outside[key] = bytes(ended.output)
            self._confirm(self.committed + 1)
            return True

    def commit_soon(self) -> None:
        """Commit without waiting for it. Any thread may call this."""
        self.loop.call_soon_threadsafe(self._start_flush)

    async def finish(self, stopped: Stopped) -> None:
        self.journal.add(stopped)
        if self._flusher:
            await self._flusher
        await self._flush()

    def _start_flush(self) -> None:
        if self.journal.stopped is None and (self._flusher is None or self._flusher.done()):
            self._flusher = self.loop.create_task(self._flush())

    async def _flush(self) -> None:
        with contextlib.suppress(Pause):
            while self.committed < len(self.journal.records):
                await self.commit()

    async def _commit_until(self, target: int) -> None:
        while self.committed < target:
            # If the caller is cancelled, the next one sends the same batch again, which stores treat as a no-op.
            batch, end = self._unconfirmed = self._unconfirmed or self._take_batch()
            await self._append(batch)
            self._unconfirmed = None
            self._confirm(end)

    def _take_batch(self) -> tuple[Batch, int]:
        state = self.journal.state
        with state.lock:
            records: list[Record] = self.journal.records[self.committed :]
            shared = {
                record.key: state.current(record.key)
                for record in records
                if type(record) is Wrote and record.step != OUTSIDE and is_shared(record.key)
            }
        status = last.status if type(last := records[-1]) is Stopped else None
        data = shortened(encode(records), self.journal.stored_media)
        return Batch(self._position, data, status, shared), self.committed + len(records)

    async def _append(self, batch: Batch) -> bool:
        delays = iter(COMMIT_RETRY_DELAYS)
        while not self.lost:
            try:
                return await self.store.append(self.info, self.owner, batch)
            except (StoreError, RunLost) as error:
                if isinstance(error, StoreError) and (delay := next(delays, None)) is not None:
                    await asyncio.sleep(delay)
                else:
                    self.error, self.lost = error, True
        raise Pause

    def _confirm(self, end: int) -> None:
        self._position, self.committed = self._position + 1, end
        if self.on_commit:
            self.on_commit()
