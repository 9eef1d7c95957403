"""A time limit on users' code, which may have had an effect by the time that it is stopped."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from typing import TypeVar

from bide.engine.scope import Scope
from bide.errors import OutcomeUnknown

T = TypeVar("T")


class Deadline:
    _timeout: asyncio.Timeout | None = None

    def __init__(self, scope: Scope, seconds: float) -> None:
        self._scope, self._seconds = scope, seconds

    async def run(self, work: Awaitable[T], repeatable: bool, failure: Callable[[], Exception]) -> T:
        """When time is up, raise `failure()` if no effect is in doubt, and else `OutcomeUnknown`."""
        try:
            async with asyncio.timeout(self._seconds) as self._timeout:
                return await work
        except Exception:  # Whatever its clean-up raises, it has timed out.
            if not self.expired:
                raise
        step = self._scope.step
        if repeatable and not any(step.doubts_below()):
            raise failure()
        raise OutcomeUnknown(
            f"{step.name} timed out after {self._seconds:g} s. It may have taken effect, or still do so."
        )

    @property
    def expired(self) -> bool:
        return bool(self._timeout and self._timeout.expired())

    def abandon(self, thread: threading.Thread) -> bool:
        """A call that timed out may never return, so only closing the runner waits for its thread."""
        if not self.expired:
            return self._scope.hold_cancellation(thread)
        self._scope.execution.abandoned_threads.append(thread)
        return True
