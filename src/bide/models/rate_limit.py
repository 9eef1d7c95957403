"""Making calls wait their turn, so that a provider need not refuse them."""

import asyncio
import contextlib
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable
from dataclasses import dataclass

from bide.errors import UsageError
from bide.models.base import Request, Responding, Response
from bide.values import encode

_CHARACTERS_PER_TOKEN = 4
_TOKENS_PER_MEDIUM = 1000


@dataclass(slots=True, eq=False)
class _Ticket:
    tokens: int
    loop: asyncio.AbstractEventLoop
    wakeup: asyncio.Event
    admitted_at: float | None = None


class RateLimit:
    """A cap on the requests and tokens of any minute, and on calls in flight. Calls wait, first come first served.

    Models, threads and event loops may share one. It counts for one process. A call's tokens are estimated before it
    is sent, and corrected when its reply reports them.
    """

    period = 60.0
    """The length of a minute, in seconds."""

    def __init__(
        self,
        *,
        requests_per_minute: int | None = None,
        tokens_per_minute: int | None = None,
        max_in_flight: int | None = None,
    ) -> None:
        limits = requests_per_minute, tokens_per_minute, max_in_flight
        if not any(limits) or not all(limit is None or (type(limit) is int and limit > 0) for limit in limits):
            raise UsageError("RateLimit needs requests_per_minute, tokens_per_minute or max_in_flight, of 1 or more.")
        self._max_requests, self._max_tokens, self._max_in_flight = limits
        # The garbage collector may close an abandoned call at any point, also while this thread has the lock.
        self._lock = threading.RLock()
        # A plain dict finds its first key ever more slowly as keys are taken from the front.
        self._waiting: OrderedDict[_Ticket, None] = OrderedDict()
        self._recent: deque[_Ticket] = deque()
        self._tokens = self._in_flight = 0

    async def _apply(self, attempt: Callable[[Request], Responding], request: Request) -> Responding:
        ticket = _Ticket(_estimate(request) if self._max_tokens else 0, asyncio.get_running_loop(), asyncio.Event())
        await self._admit(ticket)
        used = 0
        try:
            async with contextlib.aclosing(attempt(request)) as responding:
                async for item in responding:
                    if isinstance(item, Response):
                        used = item.reply.usage.input_tokens + item.reply.usage.output_tokens
                    yield item
        finally:
            with self._lock:
                self._in_flight -= 1
                if used and ticket.admitted_at is not None:
                    self._tokens += used - ticket.tokens
                    ticket.tokens = used
                self._wake_first()

    async def _admit(self, ticket: _Ticket) -> None:
        with self._lock:
            self._wake_first()  # The first's loop may have been closed since it was last woken.
            self._waiting[ticket] = None
        try:
            while True:
                with self._lock:
                    ticket.wakeup.clear()
                    wait = self._wait_for(ticket)
                    if wait == 0:
                        if self._max_requests or self._max_tokens:
                            ticket.admitted_at = time.monotonic()
                            self._recent.append(ticket)
                            self._tokens += ticket.tokens
                        self._in_flight += 1
                        return
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(wait):
                        await ticket.wakeup.wait()
        finally:
            with self._lock:
                self._waiting.pop(ticket, None)
                self._wake_first()

    def _wait_for(self, ticket: _Ticket) -> float | None:
        """Seconds until it is worth looking again, or None if only another call can make room."""
        now, recent = time.monotonic(), self._recent
        while recent and (recent[0].admitted_at or 0) + self.period <= now:
            self._tokens -= (old := recent.popleft()).tokens
            old.admitted_at = None
        if next(iter(self._waiting)) is not ticket or self._in_flight == self._max_in_flight:
            return None
        too_many_tokens = self._max_tokens and self._tokens + ticket.tokens > self._max_tokens
        # A call that is larger than the whole limit gets a minute to itself.
        if recent and (too_many_tokens or len(recent) == self._max_requests):
            return (recent[0].admitted_at or 0) + self.period - now
        return 0

    def _wake_first(self) -> None:
        while first := next(iter(self._waiting), None):
            try:
                first.loop.call_soon_threadsafe(first.wakeup.set)
                return
            except RuntimeError:  # Its loop was closed with the call still waiting.
                self._waiting.pop(first, None)


def _estimate(request: Request) -> int:
    texts = [message.text.encode(errors="replace") for message in request.messages]
    calls = [encode(call.arguments) for message in request.messages for call in message.tool_calls]
    tools = [encode([tool.description, tool.schema]) for tool in request.tools if hasattr(tool, "schema")]
    media = [medium for message in request.messages for medium in message.media]
    files = [medium.data for medium in media if medium.is_text and medium.data]
    written = sum(map(len, [*texts, *calls, *tools, *files])) // _CHARACTERS_PER_TOKEN
    return written + (len(media) - len(files)) * _TOKENS_PER_MEDIUM + (request.settings.max_tokens or 0)
