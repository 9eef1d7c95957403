"""A stored run, read together with what its session held before it."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import chain, pairwise
from typing import Any, Generic

import msgspec
from msgspec import Raw, Struct

from bide.agents import conversation, history
from bide.agents.base import BaseAgent, Seat, T_co
from bide.agents.live import path_of
from bide.agents.payloads import AGENT_OUTCOME, CALL, ENTRY, INPUT, MESSAGE
from bide.agents.prompts import Prompts
from bide.agents.usage import Ledger
from bide.engine.journal import Journal, Question
from bide.engine.records import NULL, OUTSIDE, Ended, Failed, Failure, Kept, Noted, Record, Wrote
from bide.engine.repeats import shortened
from bide.engine.versions import Versions, is_shared
from bide.errors import ContextOverflow, StoreError, UnsupportedContent
from bide.events import FINISHED, Status
from bide.interrupts import Interrupt
from bide.messages import Message, Usage
from bide.stores import RunInfo, Store, StoredRun
from bide.values import decode, encode

SEEN = "bide.seen"
"""A run that starts alongside paused ones notes how many batches each of their turns had. A replay sees just those."""
_decode_seen = msgspec.json.Decoder(dict[int, int]).decode
_decode_messages = msgspec.json.Decoder(list[Message]).decode


class Result(Struct, Generic[T_co], frozen=True, kw_only=True):
    """Where a run stands. `state` is its session's, `messages` are its own, and `usage` covers all its agents.

    `output` is None until the run is completed.
    """

    run_id: str
    session_id: str
    status: Status
    output: T_co
    interrupts: list[Interrupt]
    state: dict[str, Any]
    messages: list[Message]
    usage: Usage
    error: str | None = None


@contextmanager
def readable(info: RunInfo) -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, LookupError) as error:
        raise StoreError(
            f"The journal of run {info.run_id!r} is corrupt ({error}). Restore the store from a backup."
        ) from None


def journal_of(run: StoredRun) -> Journal:
    with readable(run.info):
        journal = Journal.load(run.batches)
    journal.inbox = run.inbox
    return journal


def messages_of(journal: Journal, prompts: Prompts | None = None) -> list[Message]:
    if isinstance(first := journal.records[0], Kept):
        return _decode_messages(first.messages)
    messages = history.collect(journal.root, list(INPUT.load(journal.opened.input).as_messages()), prompts)
    messages += history.sent_to(journal.root)
    if journal.stopped and journal.stopped.status == "abandoned":
        messages += map(MESSAGE.load, journal.inbox[journal.received :])
    if prompts and (refusal := _last_refusal(journal)):
        return conversation.without_unsendable(messages, prompts, too_long=refusal.is_a(ContextOverflow))
    return messages


def _last_refusal(journal: Journal) -> Failure | None:
    """The error of a run that ended on a request whose content its model would not take."""
    for record in reversed(journal.records):
        if isinstance(record, Ended | Failed) and journal.steps[record.step].kind == "model":
            if isinstance(record, Ended):
                break
            status = decode(record.failure.attributes.get("status", NULL))
            refused = status in (400, 413, 415, 422) or record.failure.is_a(UnsupportedContent, ContextOverflow)
            return record.failure if refused else None
    return None


def session_writes(journal: Journal) -> Iterable[Wrote]:
    """The writes that last as long as the session, and no longer."""
    for key, writes in journal.state.writes.items():
        if not is_shared(key) and not key.startswith("temp:"):
            yield from (write for write in writes if write.step != OUTSIDE)


def remains_of(journal: Journal, prompts: Prompts) -> bytes:
    """What takes the place of a pruned run."""
    records: list[Record] = [Kept(Raw(encode(messages_of(journal, prompts))))]
    records += [Noted(SEEN, journal.notes[SEEN])] if SEEN in journal.notes else []
    by_key: dict[str, list[Wrote]] = {}
    for write in session_writes(journal):
        if write.change != "append":
            by_key[write.key] = []
        by_key.setdefault(write.key, []).append(msgspec.structs.replace(write, step=0))
    return shortened(encode(records + [write for writes in by_key.values() for write in writes]), set())


@dataclass(slots=True)
class Past:
    """The messages and state that a session's runs have left."""

    messages: list[Message] = field(default_factory=list)
    state: dict[str, bytes] = field(default_factory=dict)
    written: int = 0  # The time of the latest write.

    @classmethod
    def of(cls, journals: Sequence[Journal], prompts: Prompts) -> "Past":
        """`journals` are by turn, from the first."""
        messages = list[Message]()
        for journal in journals:
            if isinstance(journal.records[0], Kept) or (journal.stopped and journal.stopped.status in FINISHED):
                messages += messages_of(journal, prompts)
            else:
                messages += conversation.paired(messages_of(journal), prompts._replace(not_run=prompts.pending))
        return cls(messages, *session_state(journals))


def session_state(journals: Iterable[Journal]) -> tuple[dict[str, bytes], int]:
    """The state that a session's turns leave, and the time of its latest write."""
    turns, starts = list[list[Wrote]](), list[int]()  # Where each group of turns that overlapped starts.
    for turn, journal in enumerate(journals):
        turns.append(list(session_writes(journal)))
        starts.append(turn)
        del starts[bisect_right(starts, min(seen_by(journal), default=turn)) :]
    groups = (turns[start:end] for start, end in pairwise([*starts, len(turns)]))
    versions, lists, written = Versions({}), set[str](), 0
    for write in chain.from_iterable(map(_by_time, groups)):
        if write.change == "append" and write.key not in lists:  # A run beside this one had replaced the list.
            write = msgspec.structs.replace(write, change="set")
        (lists.add if memoryview(write.value)[0] == ord("[") else lists.discard)(write.key)
        versions.add(write)
        written = max(written, write.time)
    return versions.snapshot(), written


def _by_time(turns: list[list[Wrote]]) -> list[Wrote]:
    """Runs that overlapped wrote in the order of time. Each one's writes of a key keep their order, on any clock."""
    if len(turns) == 1:
        return turns[0]
    timed = list[tuple[int, Wrote]]()
    for writes in turns:
        latest: dict[str, int] = {}
        for write in writes:
            latest[write.key] = time = max(latest.get(write.key, 0), write.time)
            timed.append((time, write))
    return [write for _, write in sorted(timed, key=lambda pair: pair[0])]


def seen_by(journal: Journal) -> dict[int, int]:
    return _decode_seen(journal.notes[SEEN]) if SEEN in journal.notes else {}


@dataclass(slots=True)
class LoadedRun:
    info: RunInfo
    journal: Journal
    position: int
    past: Past

    @classmethod
    async def load(cls, store: Store, run_id: str, prompts: Prompts, batches: int | None = None) -> "LoadedRun":
        """With `batches`, as it was when it had that many."""
        run = await store.load(run_id)
        earlier = await store.load_session(run.info.session_id, run.info.turn) if run.info.turn else []
        position = len(run.batches) if batches is None else batches
        return cls.of(run.info, journal_of(_first(run, position)), position, earlier, prompts)

    @classmethod
    def of(
        cls, info: RunInfo, journal: Journal, position: int, earlier: list[StoredRun], prompts: Prompts
    ) -> "LoadedRun":
        seen = seen_by(journal)
        past = Past.of([journal_of(_first(run, seen.get(turn))) for turn, run in enumerate(earlier)], prompts)
        journal.state.rebase(past.state)
        return cls(info, journal, position, past)


def _first(run: StoredRun, batches: int | None) -> StoredRun:
    return run if batches is None else msgspec.structs.replace(run, batches=run.batches[:batches])


def result_of(
    info: RunInfo, status: Status, journal: Journal, shared: dict[str, bytes | None], root: BaseAgent | None
) -> Result:
    """`shared` has the `user:` and `app:` keys that are newer in the store than in the journal."""
    state = {
        key: decode(value)
        for key, value in (journal.state.snapshot() | shared).items()
        if value is not None and not (status in FINISHED and key.startswith("temp:"))
    }
    output = None
    if status == "completed":
        first, *follow_ups = journal.root.children.values()
        outcome = first.result(AGENT_OUTCOME)
        for step in follow_ups:  # The agent whose answer it was has answered a late message too.
            speaker = (step.name, *ENTRY.load(step.started.input).route)[-1]
            if outcome.source == speaker and (answer := step.result(AGENT_OUTCOME)).source:
                outcome = answer
        typed = root is not None and root.name == info.root
        output = (Seat(root).codec_of(outcome.source).load if root and typed else decode)(outcome.output)
    return Result(
        run_id=info.run_id,
        session_id=info.session_id,
        status=status,
        output=output,
        interrupts=[] if status in FINISHED else [interrupt_of(question) for question in journal.open_questions()],
        state=state,
        messages=messages_of(journal),
        usage=sum((call.usage for call in Ledger(journal).calls()), Usage()),
        error=journal.stopped.error if journal.stopped else None,
    )


def interrupt_of(question: Question) -> Interrupt:
    asked, step = question.asked, question.step
    call = CALL.load(step.started.input) if step.kind in ("tool", "call") else None
    return Interrupt(
        id=asked.id,
        kind=asked.kind,
        info=decode(asked.info),
        path=path_of(step),
        address=step.address,
        answer_schema=decode(asked.schema),
        expires_at=None if asked.expires is None else datetime.fromtimestamp(asked.expires / 1000, UTC),
        tool=call.name if call else None,
        args=None if asked.args == NULL else decode(asked.args),
        call_id=call.id if call else None,
        error=asked.error,
    )
