"""A stored run, read together with what its session held before it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Generic

import msgspec
from msgspec import Raw, Struct

from bide.agents import conversation, history
from bide.agents.base import BaseAgent, Seat, T_co
from bide.agents.live import path_of
from bide.agents.payloads import AGENT_OUTCOME, CALL, INPUT
from bide.agents.prompts import Prompts
from bide.agents.usage import Ledger
from bide.engine.journal import Journal, Question
from bide.engine.records import NULL, Ended, Failed, Failure, Kept, Record, Wrote
from bide.engine.repeats import shortened
from bide.engine.versions import Versions, is_shared
from bide.errors import ContextOverflow, StoreError, UnsupportedContent
from bide.events import FINISHED, Status
from bide.interrupts import Interrupt
from bide.messages import Message, Usage
from bide.stores import RunInfo, Store, StoredRun
from bide.values import decode, encode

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


def journal_of(run: StoredRun, state: dict[str, bytes] | None = None) -> Journal:
    try:
        return Journal.load(run.batches, state)
    except (msgspec.DecodeError, LookupError) as error:
        raise StoreError(
            f"The journal of run {run.info.run_id!r} is corrupt ({error}). Restore the store from a backup."
        ) from None


def messages_of(journal: Journal, prompts: Prompts | None = None) -> list[Message]:
    if isinstance(first := journal.records[0], Kept):
        return _decode_messages(first.messages)
    messages = history.collect(journal.root, list(INPUT.load(journal.opened.input).as_messages()), prompts)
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
            yield from writes


def remains_of(journal: Journal, prompts: Prompts) -> bytes:
    """What takes the place of a pruned run."""
    records: list[Record] = [Kept(Raw(encode(messages_of(journal, prompts))))]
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

    @classmethod
    def of(cls, journals: Iterable[Journal], prompts: Prompts) -> "Past":
        messages, versions = list[Message](), Versions({})
        for journal in journals:
            messages += messages_of(journal, prompts)
            for write in session_writes(journal):
                versions.add(write)
        return cls(messages, versions.snapshot())


@dataclass(slots=True)
class LoadedRun:
    info: RunInfo
    journal: Journal
    position: int
    past: Past

    @classmethod
    async def load(cls, store: Store, run_id: str, prompts: Prompts) -> "LoadedRun":
        run = await store.load(run_id)
        earlier = await store.load_session(run.info.session_id, run.info.turn) if run.info.turn else []
        past = Past.of(map(journal_of, earlier), prompts)
        return cls(run.info, journal_of(run, past.state), len(run.batches), past)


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
        outcome = journal.steps[1].result(AGENT_OUTCOME)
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
        tool=call.name if call else None,
        args=None if asked.args == NULL else decode(asked.args),
        call_id=call.id if call else None,
        error=asked.error,
    )
