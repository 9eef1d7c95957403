"""Waiting for tasks so that none outlives its waiter."""

import asyncio
from collections.abc import Collection, Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


async def wait_out(tasks: "Collection[asyncio.Task[Any]]", cancel: bool = False, *, forward: bool = True) -> None:
    """Wait until all tasks are done, come what may. A cancellation is forwarded to them, and raised afterwards."""
    cancellation = None
    while pending := [task for task in tasks if not task.done()]:
        for task in pending if cancel else ():
            if not task.cancelling():
                task.cancel()
        try:
            await asyncio.wait(pending)
        except asyncio.CancelledError as error:
            cancel, cancellation = forward, error
    if cancellation:
        raise cancellation


async def in_task(work: Coroutine[Any, Any, T], *, forward: bool = True) -> T:
    """Without `forward`, a cancellation doesn't reach the work, and is raised once that is done."""
    task = asyncio.create_task(work)
    try:
        await wait_out([task], forward=forward)
    except asyncio.CancelledError:
        if not task.cancelled():
            task.exception()  # Seen, so that asyncio doesn't log it.
        raise
    return task.result()
