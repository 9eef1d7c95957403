"""Events on their way to the readers of a live run. A slow reader never holds the run up."""

import asyncio
import contextlib
import logging
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from bide.engine.execution import Execution
from bide.errors import UsageError
from bide.events import Event, NodeDelta, ReasoningDelta, TextDelta, ToolCallDelta, ToolDelta
from bide.functions import resolved
from bide.runner.following import Follower
from bide.runner.projection import Projection

log = logging.getLogger("bide")
Listener = Callable[[Event], Any]
MAX_LAG = 10_000
_Delta = TextDelta | ReasoningDelta | ToolCallDelta | ToolDelta | NodeDelta


class Feed:
    """One reader's queue. Past `MAX_LAG` events, its deltas are merged."""

    def __init__(self) -> None:
        self._events: deque[Event] = deque()
        self._limit = MAX_LAG
        self._wakeup: asyncio.Future[None] | None = None
        self._closed = False
        self._error: BaseException | None = None

    def put(self, event: Event) -> None:
        self._events.append(event)
        if len(self._events) > self._limit:
            self._events = _merged(self._events)
            self._limit = len(self._events) + max(MAX_LAG, len(self._events))
        if self._wakeup:
            self._wake()

    def close(self, error: BaseException | None) -> None:
        """The reader gets the error after the last event."""
        self._closed, self._error = True, error
        self._wake()

    def _wake(self) -> None:
        if self._wakeup and not self._wakeup.done():
            self._wakeup.set_result(None)
        self._wakeup = None

    def __aiter__(self) -> "Feed":
        return self

    async def __anext__(self) -> Event:
        while not self._events:
            if self._closed:
                raise self._error or StopAsyncIteration
            self._wakeup = asyncio.get_running_loop().create_future()
            await self._wakeup
        return self._events.popleft()


def _merged(events: Iterable[Event]) -> deque[Event]:
    """Join the deltas of each stream, up to the next event of another kind."""
    groups: list[list[Any]] = []
    open_groups: dict[object, list[Any]] = {}
    for event in events:
        if not isinstance(event, _Delta):
            open_groups.clear()
            groups.append([event])
        elif (stream := (event.type, event.address, getattr(event, "index", 0))) in open_groups:
            open_groups[stream].append(event)
        else:
            groups.append(open_groups.setdefault(stream, [event]))
    return deque(
        replace(group[0], text="".join(delta.text for delta in group)) if len(group) > 1 else group[0]
        for group in groups
    )


class Broadcast:
    """Hands a run's events to its feeds. While there are none, no event is made."""

    def __init__(self) -> None:
        self._feeds: list[weakref.ref[Feed]] = []  # A reader that leaves its loop lets go of its feed.
        self._execution: Execution | Follower | None = None
        self._projection: Projection | None = None
        self._first_record = 0
        self._closed = False
        self._error: BaseException | None = None

    def attach(self, execution: Execution | Follower, first_record: int) -> None:
        self._execution, self._first_record = execution, first_record
        for feed in self._live_feeds():
            self._catch_up(feed)

    def feed(self) -> Feed:
        feed = Feed()
        self._feeds.append(weakref.ref(feed))
        self._catch_up(feed)
        if self._closed:
            feed.close(self._error)
        return feed

    def close(self, error: BaseException | None) -> None:
        self._closed, self._error = True, error
        for feed in self._live_feeds():
            feed.close(error)

    @property
    def is_read(self) -> bool:
        return bool(self._live_feeds())

    def _live_feeds(self) -> list[Feed]:
        return [feed for reference in self._feeds if (feed := reference())]

    def _catch_up(self, feed: Feed) -> None:
        """A feed that comes late gets the stored events that it missed."""
        if execution := self._execution:
            self._projection = Projection(execution.info, execution.journal)
            for _ in self._projection.until(self._first_record):
                pass  # They are counted, so that `seq` goes on from the run's earlier stretches.
            for event in self._projection.until(execution.committed):
                feed.put(event)
            execution.on_commit, execution.on_live_event = self._publish_stored, self._publish

    def _publish_stored(self) -> None:
        assert self._projection and self._execution
        self._feeds = [reference for reference in self._feeds if reference()]
        if not self._feeds:
            self._execution.on_commit = self._execution.on_live_event = None
            return
        for event in self._projection.until(self._execution.committed):
            self._publish(event)

    def _publish(self, event: Event) -> None:
        for reference in self._feeds:
            if feed := reference():
                feed.put(event)


def checked(listeners: Sequence[Listener]) -> tuple[Listener, ...]:
    if not isinstance(listeners, Sequence) or not all(map(callable, listeners)):
        raise UsageError(f"listeners must be a list of functions of one event, not {listeners!r:.100}.")
    return tuple(listeners)


async def call_listener(listener: Listener, feed: Feed) -> None:
    with contextlib.suppress(Exception):  # The run's own error is for whoever awaits the run.
        async for event in feed:
            try:
                await resolved(listener(event))
            except (Exception, asyncio.CancelledError):
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                log.exception("A listener failed on a %s event", event.type)
