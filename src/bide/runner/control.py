"""What a handle shares with the code that executes or follows its run: the events, and the requests to stop."""

import asyncio
from typing import Any, Literal, get_args

from bide.engine.execution import Execution
from bide.errors import UsageError
from bide.runner.feed import Broadcast
from bide.runner.following import Follower
from bide.stores import When

Cancelled = Literal["cancelled", "timed_out", "finished"]


def check_when(when: When) -> None:
    if when not in get_args(When):
        raise UsageError(f"`when` is one of {', '.join(map(repr, get_args(When)))}, not {when!r}.")


class Control:
    execution: Execution | None = None  # Once this process owns the run.
    root_task: "asyncio.Task[Any] | None" = None
    follower: Follower | None = None  # While it is queued, or somebody else executes it.
    is_awaited = False
    is_cancelled = False  # Somebody asked for that, which outweighs a drain.
    is_drained = False
    is_left = False  # The runner is draining or closing, so a run that it only follows stays as it is.
    was_opened = False

    def __init__(self) -> None:
        self.broadcast = Broadcast()
        self.opened = asyncio.Event()  # Also set if the run couldn't be opened.
        self.stops: set[When] = set()

    def set_opened(self) -> None:
        self.was_opened = True
        self.opened.set()

    def attach(self, execution: Execution, first_record: int) -> None:
        self.execution, self.follower = execution, None
        self.broadcast.attach(execution, first_record)
        self.set_opened()
        for when in list(self.stops):
            self.stop(when)

    def wake(self) -> None:
        if self.follower:
            self.follower.wake()

    def cancel(self, when: When) -> None:
        self.is_cancelled = True
        self.stop(when)

    def stop(self, when: When) -> None:
        self.stops.add(when)
        self.wake()
        if execution := self.execution:
            if when != "now":
                execution.stop_at.update(["after_model", "after_tools"] if when == "safe_point" else [when])
            elif not execution.cancelled:
                execution.cancelled = True
                if self.root_task:
                    self.root_task.cancel()
