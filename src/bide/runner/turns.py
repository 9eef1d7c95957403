"""Taking turns in a session: which earlier runs hold a new one up, and which it closes."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

from bide.errors import RunBusy, RunFinished, SessionBusy
from bide.events import FINISHED
from bide.stores import RunInfo, StoredRun

if TYPE_CHECKING:
    from bide.runner.archive import Archive

IfBusy = Literal["error", "queue", "replace", "alongside"]


def blocker(earlier: Iterable[RunInfo], alongside: bool) -> RunInfo | None:
    """The first run that must move on before a later one can start."""
    holding = ("running", "crashed", "drained", "queued", *(() if alongside else ("paused",)))
    return next((info for info in earlier if info.status in holding), None)


def busy(run: RunInfo) -> SessionBusy:
    return SessionBusy(
        f"Session {run.session_id!r} is busy with the {run.status} run {run.run_id!r}. "
        "Resume that run or abandon it, or pass if_busy='queue', 'alongside' or 'replace'."
    )


async def take_turn(archive: "Archive", earlier: list[StoredRun], if_busy: IfBusy) -> RunInfo | None:
    """Abandon the runs that a new one ends, and update `earlier`. Returns the run that it must wait for, if any."""
    while True:
        if if_busy != "replace" and (holder := blocker((run.info for run in earlier), if_busy == "alongside")):
            return holder
        ending = [
            index
            for index, run in enumerate(earlier)
            if run.info.status not in FINISHED and (if_busy == "replace" or run.info.status != "paused")
        ]
        if not ending:
            return None
        for index in reversed(ending):  # The last first, or a queued one would start as its elder ends.
            info = earlier[index].info
            try:
                if if_busy == "replace":
                    await archive.abandon(info.run_id)
                else:
                    await archive._mark(info, len(earlier[index].batches), "abandoned")
            except (RunBusy, RunFinished):
                pass  # It has just been resumed, or has completed.
            earlier[index] = await archive.store.load(info.run_id)
