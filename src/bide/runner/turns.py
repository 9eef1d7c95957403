"""Taking turns in a session: which earlier runs hold a new one up, and which it closes."""

import contextlib
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

from bide.engine.journal import Journal
from bide.errors import RunBusy, RunFinished, RunNotFound, SessionBusy, SessionNotFound
from bide.events import FINISHED
from bide.stores import RunInfo, Store, StoredRun

if TYPE_CHECKING:
    from bide.runner.archive import Archive

IfBusy = Literal["error", "queue", "replace", "alongside"]
ALONGSIDE = "bide.alongside"
"""The note of a run that need not wait for paused ones."""


def mode_of(journal: Journal) -> IfBusy:
    """How a stored run that has not begun takes its turn."""
    return "alongside" if ALONGSIDE in journal.notes else "queue"


def blocker(earlier: Iterable[RunInfo], if_busy: IfBusy) -> RunInfo | None:
    """The first run that must move on before a later one can start."""
    holding = ("running", "crashed", "drained", "queued", *(() if if_busy == "alongside" else ("paused",)))
    return next((info for info in earlier if info.status in holding), None)


def busy(run: RunInfo) -> SessionBusy:
    error = SessionBusy(
        f"Session {run.session_id!r} is busy with the {run.status} run {run.run_id!r}. "
        "Resume that run or abandon it, or pass if_busy='queue', 'alongside' or 'replace'."
    )
    error.run = run
    return error


async def take_turn(archive: "Archive", earlier: list[StoredRun], if_busy: IfBusy) -> RunInfo | None:
    """Abandon the runs that a new one ends, and update `earlier`. Returns the run that it must wait for, if any."""
    while True:
        if if_busy != "replace" and (holder := blocker((run.info for run in earlier), if_busy)):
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
            with contextlib.suppress(RunBusy, RunFinished, RunNotFound):  # It has just moved on.
                if if_busy == "replace":
                    await archive.abandon(info.run_id)
                else:
                    await archive._mark(info, len(earlier[index].batches), "abandoned")
            earlier[index] = await _reloaded(archive.store, info)


async def _reloaded(store: Store, info: RunInfo) -> StoredRun:
    try:
        return await store.load(info.run_id)
    except RunNotFound:  # It was pruned as soon as it had ended, or else its session was deleted.
        turns = await store.load_session(info.session_id, info.turn + 1)
        if len(turns) <= info.turn:
            raise SessionNotFound(info.session_id) from None
        return turns[info.turn]
