"""Gives up on a server that makes no progress, with one timer for a whole request."""

import asyncio
from collections.abc import Callable

_GRACE = 0.01


class Watchdog:
    """Calls `interrupt` once it has run for `seconds` without a pause."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.interrupt: Callable[[], object] = lambda: None
        self._loop = asyncio.get_running_loop()
        self._deadline: float | None = None
        self._timer: asyncio.TimerHandle | None = None

    def pause(self) -> None:
        """There is progress. The time that its reader takes doesn't count."""
        self._deadline = None

    def run(self) -> None:
        """Start the clock afresh if it is paused. The timer stays as it is, and finds that out when it fires."""
        if self._deadline is None:
            self._deadline = self._loop.time() + self.seconds
        self._timer = self._timer or self._loop.call_at(self._deadline, self._check, False)

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _check(self, is_last_look: bool) -> None:
        self._timer = None
        if self._deadline is None:
            return
        is_overdue = self._loop.time() >= self._deadline
        if is_overdue and is_last_look:
            self.interrupt()
        else:
            # Past the deadline it looks once more: if the loop was blocked, the data may be here but still unread.
            self._timer = self._loop.call_at(max(self._deadline, self._loop.time() + _GRACE), self._check, is_overdue)
