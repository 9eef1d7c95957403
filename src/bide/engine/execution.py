"""One stretch of a run in one process: it owns the run, commits its records, and knows when it must stop."""

import asyncio
import contextlib
import itertools
import secrets
import threading
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, Literal

from msgspec import Raw
from msgspec.structs import replace

from bide.engine.journal import Journal, Step
from bide.engine.records import OUTSIDE, Ended, Received, Record, Stopped, Wrote, assignment, now
from bide.engine.repeats import shortened
from bide.engine.versions import is_shared
from bide.errors import BideError, RunLost, StoreError
from bide.events import LiveEvent
from bide.stores.base import Batch, RunInfo, Store
from bide.values import encode

SafePoint = Literal["after_model", "after_tools"]
NO_BATCHES = 2**31 - 1  # As `after`, it loads only a run's status and inbox.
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
    _finishing = False

    def __init__(self, store: Store, info: RunInfo, journal: Journal, position: int) -> None:
        self.store, self.info, self.journal = store, info, journal
        self.owner = secrets.randbits(62) + 1
        self.committed, self.first_new_step = len(journal.records), len(journal.steps)
        self.inbox_size = len(journal.inbox)  # Each commit brings it up to date.
        self.loop = asyncio.get_running_loop()
        self.stop_at: set[SafePoint] = set()
        self.outside: dict[str, bytes | None] = {}  # Shared keys as the store has them, until each is first used.
        self.abandoned_threads: list[threading.Thread] = []
        self.position = position
        self._unconfirmed: tuple[Batch, int] | None = None
        self._lock = asyncio.Lock()
        self._checkpoints = itertools.count(1)
        self._flusher: asyncio.Task[None] | None = None

    async def acquire(self, write: Callable[[RunInfo, int, Batch], Any]) -> None:
        """Take the run with the records added so far. `write` is the store's `create` or `claim`."""
        batch, end = self._take_batch()
        try:
            await write(self.info, self.owner, batch)
        except BaseException:
            await self.store.release(self.owner)  # The write may have gone through.
            raise
        self.position, self.committed = batch.position + 1, end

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
        if self.branches or self.position % 64 == 0:
            await asyncio.sleep(0)
        async with self._lock:
            await self._commit_until(target)

    async def commit_swap(self, key: str, old: bytes | None, ended: Ended) -> bool:
        """End a step and set a shared key to its output in one transaction, if the key still holds `old`.

        It must not be cancelled: nobody would know whether the batch was written.
        """
        async with self._lock:
            await self._commit_until(len(self.journal.records))
            batch = Batch(self.position, encode([ended]), shared={key: bytes(ended.output)}, expected={key: old})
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

    async def receive(self, step: Step) -> None:
        """Give a step the messages in the run's inbox that no other has taken."""
        try:
            inbox = (await self.store.load(self.info.run_id, NO_BATCHES)).inbox
        except StoreError as error:
            self.error, self.lost = error, True
            raise Pause from None
        self.journal.extend([Received(step.id, now(), Raw(message)) for message in inbox[self.journal.received :]])

    async def finish(self, stopped: Stopped) -> bool:
        """Returns False, and stays the owner, if the run would complete with messages in its inbox."""
        self._finishing = True
        if self._flusher:
            await self._flusher
        with contextlib.suppress(Pause):
            async with self._lock:
                if self._unconfirmed:
                    await self._commit_until(self._unconfirmed[1])
                batch, end = self._take_batch(stopped)
                if not await self._append(batch):
                    self._finishing, self.inbox_size = False, self.journal.received + 1
                    return False
                self.journal.add(stopped)
                self._confirm(end)
        return True

    def _start_flush(self) -> None:
        if not self._finishing and (self._flusher is None or self._flusher.done()):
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

    def _take_batch(self, *last: Stopped) -> tuple[Batch, int]:
        journal, state = self.journal, self.journal.state
        with state.lock:
            records: list[Record] = [*journal.records[self.committed :], *last]
            shared = {
                record.key: state.current(record.key)
                for record in records
                if type(record) is Wrote and record.step != OUTSIDE and is_shared(record.key)
            }
        status = stopped.status if type(stopped := records[-1]) is Stopped else None
        # A batch that may be refused must not count its media as stored.
        data = shortened(encode(records), set(journal.stored_media) if last else journal.stored_media)
        batch = Batch(self.position, data, status, shared)
        if last and status == "completed":
            batch = replace(batch, inbox_size=journal.received)
        elif status == "paused" and (times := [q.asked.expires for q in journal.open_questions() if q.asked.expires]):
            batch = replace(batch, due=datetime.fromtimestamp(min(times) / 1000, UTC))
        return batch, self.committed + len(records)

    async def _append(self, batch: Batch) -> bool:
        delays = iter(COMMIT_RETRY_DELAYS)
        while not self.lost:
            try:
                if (inbox_size := await self.store.append(self.info, self.owner, batch)) is None:
                    return False
                self.inbox_size = inbox_size
                return True
            except (StoreError, RunLost) as error:
                if isinstance(error, StoreError) and (delay := next(delays, None)) is not None:
                    await asyncio.sleep(delay)
                else:
                    self.error, self.lost = error, True
        raise Pause

    def _confirm(self, end: int) -> None:
        self.position, self.committed = self.position + 1, end
        if self.on_commit:
            self.on_commit()
