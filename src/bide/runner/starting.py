"""Starting a run: checking the request, taking a turn in its session, and making its first records."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, get_args

from msgspec import Raw

from bide.agents.payloads import INPUT
from bide.engine.execution import NO_BATCHES, Execution
from bide.engine.journal import Journal
from bide.engine.records import Noted, Opened, Record, now
from bide.engine.state import initial_writes
from bide.errors import RunExists, RunNotFound, SessionBusy, SessionNotFound, UsageError
from bide.events import FINISHED
from bide.runner.opening import TurnTaken, check_deps, execution_of
from bide.runner.overlap import note_of_seen
from bide.runner.settings import RunSettings, dump_settings
from bide.runner.stored import LoadedRun
from bide.runner.turns import ALONGSIDE, IfBusy, busy, take_turn
from bide.stores import Batch, RunInfo
from bide.values import check_name

if TYPE_CHECKING:
    from bide.runner.runner import Runner


@dataclass(slots=True)
class Start:
    runner: "Runner"
    input: Any
    run_id: str
    session_id: str | None
    user_id: str | None
    state: Mapping[str, Any]
    deps: Any
    settings: RunSettings | None
    if_busy: IfBusy

    _records: list[Record] | None = None

    async def write(self, info: RunInfo, owner: int, batch: Batch) -> None:
        try:
            await self.runner.store.create(info, owner, batch)
        except SessionBusy:
            if self.if_busy == "error":
                raise
            raise TurnTaken from None

    async def prepare(self) -> Execution:
        runner = self.runner
        records = self._records = self._records or await self._opening_records()
        earlier = await runner.store.load_session(self.session_id) if self.session_id else []
        if earlier and earlier[0].info.user_id != self.user_id:
            raise SessionNotFound(earlier[0].info.session_id)
        holder = None
        if any(run.info.status not in FINISHED for run in earlier):
            await self._check_id_is_free()
            if (holder := await take_turn(runner, earlier, self.if_busy)) and self.if_busy == "error":
                raise busy(holder)
        info = RunInfo(
            run_id=self.run_id,
            session_id=self.session_id or secrets.token_hex(12),
            turn=len(earlier),
            user_id=self.user_id,
            root=runner.root.name,
            target=runner.target,
            created=datetime.now(UTC),
            tenant=runner.store.tenant,
        )
        waits = bool(holder or runner.remote)
        earlier = [] if waits else earlier  # It reads them when its turn comes.
        run, notes = LoadedRun.of(info, Journal(), 0, earlier, runner._prompts), note_of_seen(earlier)
        if notes:
            run.journal.not_before = run.past.written + 1
        return await execution_of(runner, run, self.deps, records + notes, waits)

    async def _opening_records(self) -> list[Record]:
        root = self.runner.root
        for name in "run_id", "session_id", "user_id":
            if getattr(self, name) is not None:
                check_name(getattr(self, name), name)
        if self.if_busy not in get_args(IfBusy):
            raise UsageError(f"if_busy is 'error', 'queue', 'replace' or 'alongside', not {self.if_busy!r}.")
        check_deps(self.runner, self.deps)
        input = root._store_input(await self.runner._admitted(self.input))
        stored, options = Raw(INPUT.dump(input, "The input")), dump_settings(self.settings, root)
        opened = Opened(now(), secrets.token_hex(8), stored, self.session_id is not None, options)
        notes = [Noted(ALONGSIDE, Raw(b"true"))] if self.if_busy == "alongside" else []
        return [opened, *notes, *initial_writes(self.state, self.user_id)]

    async def _check_id_is_free(self) -> None:
        """A request that is sent twice must not abandon the run that it started the first time."""
        try:
            await self.runner.store.load(self.run_id, NO_BATCHES)
        except RunNotFound:
            return
        raise RunExists(self.run_id)
