"""Reading a run's journal as somebody else writes it."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from bide.engine.journal import Journal
from bide.engine.records import Stopped, decode_batch
from bide.engine.repeats import restored
from bide.errors import StoreError
from bide.events import LiveEvent
from bide.runner.projection import Projection
from bide.runner.stored import readable
from bide.stores import RunInfo, Store

FIRST_POLL_SECONDS = 0.02
FOLLOW_SECONDS = 0.25
RETRY_SECONDS = 0.5
OUTAGE_SECONDS = 60
Notify = Callable[[int, LiveEvent | None], None]
"""Takes the `seq` of the latest stored event, and a live event that came after it, if any."""


class Dispatcher(Protocol):
    """Hands runs to workers."""

    async def dispatch(self, run: RunInfo) -> None:
        """Have a worker advance the run. Doing so twice is harmless, and a run that is missed is found later."""

    async def dispatch_next(self, run: RunInfo) -> None:
        """The same for the first run that is queued in this one's session, if there is one."""

    def watch(self, run: RunInfo, notify: Notify) -> AbstractAsyncContextManager[None]:
        """While this is entered, call `notify` on this event loop as the worker goes on."""

    async def close(self) -> None: ...


class Follower:
    """Its journal grows a batch at a time, so that live events can be put in their places between stored ones."""

    on_commit: Callable[[], None] | None = None
    on_live_event: Callable[[LiveEvent], None] | None = None
    position = 0
    _is_asleep = False
    _failing_since: float | None = None

    def __init__(self, store: Store, info: RunInfo) -> None:
        self.info, self.journal, self._store = info, Journal(), store
        self._unread: deque[bytes] = deque()
        self._media: dict[bytes, bytes] = {}
        self._counter, self._seq = Projection(info, self.journal), 0
        self._notices: deque[tuple[int, LiveEvent | None]] = deque()
        self._woken, self._delay = asyncio.Event(), FIRST_POLL_SECONDS

    @property
    def committed(self) -> int:
        return len(self.journal.records)

    @property
    def stopped(self) -> Stopped | None:
        """The record that ends a stretch for good, unlike one that only hands the run on."""
        stopped = self.journal.stopped
        return stopped if stopped and stopped.status not in ("queued", "drained") else None

    async def fetch(self) -> None:
        run = await self._store.load(self.info.run_id, self.position + len(self._unread))
        self.info = run.info
        self._unread += run.batches

    async def sit_out(self, error: StoreError) -> None:
        """Wait a little for a store that is restarting, as the run may well do. If it stays away, raise the error."""
        time = asyncio.get_running_loop().time()
        self._failing_since = self._failing_since or time
        if time - self._failing_since >= OUTAGE_SECONDS:
            raise error
        await self._sleep(RETRY_SECONDS)

    def read(self) -> bool:
        """Add the next batch that was fetched, if there is one."""
        if not self._unread:
            return False
        with readable(self.info):
            self.journal.extend(decode_batch(next(restored([self._unread[0]], self._media))))
        self._unread.popleft()
        self.position, self._delay = self.position + 1, FIRST_POLL_SECONDS
        if self.on_commit:
            self.on_commit()
        return True

    def notify(self, seq: int, event: LiveEvent | None) -> None:
        self._notices.append((seq, event))
        if self._is_asleep:
            self.wake()

    def wake(self) -> None:
        self._woken.set()

    async def go_on(self, shortest: float, longest: float) -> None:
        """Wait for news, and read it, up to the end of the stretch. Quiet polls come ever more slowly."""
        await self._sleep(min(max(self._delay, shortest), longest))
        self._delay = min(self._delay * 1.5, longest)
        if not self._notices:
            await self.fetch()
            if shortest and self._unread:  # Notices are expected, and reading ahead of them would drop their deltas.
                await self._sleep(shortest)
            while not (self.stopped or self._notices) and self.read():
                pass
        while self._notices and not self.stopped:
            seq, event = self._notices.popleft()
            if await self._read_until(seq) and event and self.on_live_event:
                self.on_live_event(event)
        self._failing_since = None

    async def _sleep(self, seconds: float) -> None:
        self._is_asleep = True
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0 if self._notices else seconds):
                await self._woken.wait()
        self._woken.clear()
        self._is_asleep = False

    async def _read_until(self, seq: int) -> bool:
        """Returns whether it has got just that far. A live event that is overtaken has lost its place."""
        fetched = False
        while True:
            self._seq += sum(1 for _ in self._counter.until(self.committed))
            if self._seq >= seq or self.stopped:
                return self._seq == seq
            if not self.read():
                if fetched:
                    return False
                fetched = True
                await self.fetch()
