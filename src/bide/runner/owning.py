"""Executing a stretch of a run that this process has claimed, and saving how it ends."""

import asyncio
import logging
from typing import TYPE_CHECKING

from bide.agents.base import BaseAgent
from bide.agents.middleware import hook
from bide.agents.visit import PLACE_NOTES
from bide.engine import failures
from bide.engine.execution import Execution, Pause, shared_now
from bide.engine.records import Stopped, now
from bide.engine.scope import Paused, Scope
from bide.events import Status
from bide.functions import resolved
from bide.runner import entering
from bide.runner.control import Control
from bide.runner.opening import Stretch
from bide.runner.stored import Result, result_of

if TYPE_CHECKING:
    from bide.runner.runner import Runner

log = logging.getLogger("bide")


async def own(runner: "Runner", stretch: Stretch, control: Control) -> Result:
    execution = stretch.execution
    try:
        execution.outside |= await shared_now(execution.store, execution.info, execution.journal)
        control.attach(*stretch)
        while True:
            status, error = await _execute(runner.root, execution, control)
            if await execution.finish(Stopped(now(), status, _summary(error) if error else None)):
                break
    finally:
        runner._active.threads += execution.abandoned_threads
        if execution.lost or not execution.journal.stopped:
            execution.lost = True
            await execution.store.release(execution.owner)
        runner._session_moved(execution.info)
        if control.execution and runner.middleware:
            await _after_run(runner, execution)
    if failure := execution.error or error:
        raise failure
    status = "cancelled" if status == "drained" else status  # It is so here, though it goes on elsewhere.
    return result_of(execution.info, status, execution.journal, execution.outside, runner.root)


async def _execute(root: BaseAgent, execution: Execution, control: Control) -> tuple[Status, Exception | None]:
    scope = Scope(execution, execution.journal.root)

    async def enter() -> BaseException | None:
        try:
            await entering.enter(scope, root)
        except BaseException as error:
            return error
        return None

    control.root_task = task = asyncio.create_task(enter())
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError:  # The event loop is shutting down.
            control.stop("now")
    ending = asyncio.CancelledError() if task.cancelled() else task.result()
    if execution.error:
        return "failed", execution.error
    if isinstance(ending, Exception):
        scope.fail(ending)
        return "failed", ending
    if isinstance(ending, Pause | asyncio.CancelledError):
        if control.is_drained and not control.is_cancelled:
            return "paused" if isinstance(ending, Pause) and scope.paused == Paused.FOR_ANSWER else "drained", None
        return "paused" if isinstance(ending, Pause) and not control.stops else "cancelled", None
    if ending:
        raise ending  # Such as SystemExit. The run is left as after a crash.
    return "completed", None


def _summary(error: Exception) -> str:
    where = [note for note in getattr(error, "__notes__", ()) if note.startswith(PLACE_NOTES)]
    return "\n".join([str(failures.store(error)), *where])


async def _after_run(runner: "Runner", execution: Execution) -> None:
    info, journal = execution.info, execution.journal
    status = journal.stopped.status if journal.stopped and not execution.lost else "crashed"
    for plugin in reversed(runner.middleware):
        if after_run := hook(plugin, "after_run"):
            try:
                await resolved(after_run(result_of(info, status, journal, execution.outside, runner.root)))
            except Exception:
                log.exception("The after_run of %s failed", type(plugin).__name__)
