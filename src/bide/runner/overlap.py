"""Runs of one session that overlap in time, since one went alongside another: what each sees of the other."""

from msgspec import Raw

from bide.engine.execution import NO_BATCHES, Execution
from bide.engine.journal import Journal
from bide.engine.records import Noted, Record
from bide.events import FINISHED
from bide.runner.stored import SEEN, journal_of, seen_by, session_state, session_writes
from bide.stores import RunInfo, Store, StoredRun
from bide.values import encode


def note_of_seen(earlier: list[StoredRun], replaces_one: bool = False) -> list[Record]:
    seen = {run.info.turn: len(run.batches) for run in earlier if run.info.status not in FINISHED}
    return [Noted(SEEN, Raw(encode(seen)))] if seen or replaces_one else []


def catch_up(execution: Execution, earlier: list[StoredRun], later: list[StoredRun]) -> None:
    """What the runs beside a resumed one have written since is news to it, as another session's `user:` keys are."""
    own = execution.journal
    if not (later or seen_by(own)):
        return
    after = [Journal() if _is_waiting(run, journal := journal_of(run)) else journal for run in later]
    before = [journal_of(run) for run in earlier]
    beside = [before[turn] for turn in seen_by(own)] + after
    state, written = session_state([*before, own, *after])
    execution.outside = {write.key: state.get(write.key) for journal in beside for write in session_writes(journal)}
    own.not_before = written + 1


def _is_waiting(run: StoredRun, journal: Journal) -> bool:
    return not journal.has_begun and run.info.status not in FINISHED


async def is_pinned(store: Store, info: RunInfo) -> bool:
    """Whether an unfinished run needs this one, for its replay, as it was at a pause."""
    for run in await store.list_runs(session_id=info.session_id, limit=NO_BATCHES):
        is_open = run.turn > info.turn and run.status not in FINISHED
        if is_open and info.turn in seen_by(journal_of(await store.load(run.run_id))):
            return True
    return False
