"""A run's records, folded into a tree of steps. Live runs and loaded ones go through the same fold."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from bide.engine import records as r
from bide.engine.repeats import restored
from bide.engine.versions import Versions, is_shared
from bide.values import Codec, decode


class Step:
    """What the journal says of one step. Defaults are on the class, as most steps never change most of them."""

    output: Raw | None = None
    value: Any = None  # The output, once decoded.
    failed: r.Failed | None = None
    ended_before: int | None = None  # The number of the first step that started after this one ended.
    ended_at = marks_at_failure = 0
    attempts = retries = 0
    pinned_args = r.NULL
    received: tuple[Raw, ...] = ()  # From the inbox.
    in_doubt = False  # Its effect was begun, and nothing says how that went.
    executed = idempotent = False  # Not stored: they are known once its effect has been reached in this process.
    ask_outcome: Callable[[], object] | None = None  # Not stored: set if its effect was cancelled in this process.
    waiting = False
    optional = False  # It ran in reaction to an error that has since been taken back.

    def __init__(self, started: r.Started, parent: "Step | None") -> None:
        self.id, self.kind, self.name, self.started = started.step, started.kind, started.name, started
        self.key = f"{started.name}:{started.count}"
        self.parent = parent
        self.children: dict[str, Step] = {}
        self.questions: dict[str, Question] = {}
        self.marks: list[str] = []  # The keys of its children and of its own questions, in the order asked for.

    @property
    def finished(self) -> bool:
        return self.ended_before is not None

    def result(self, codec: Codec) -> Any:
        if self.value is None and self.output is not None:
            self.value = codec.load(self.output)
        return self.value

    def lineage(self) -> "list[Step]":
        """The steps from the outermost down to this one, without the run itself."""
        chain, step = [], self
        while step.parent:
            chain.append(step)
            step = step.parent
        return chain[::-1]

    def doubts_below(self) -> "Iterator[Step]":
        """The steps below it that only a person can settle."""
        for child in self.children.values():
            if not child.finished:
                yield from [child] if child.in_doubt and (child.is_asking or not child.idempotent) else []
                yield from child.doubts_below()

    def outermost_doubts(self) -> "list[Step]":
        """Itself if only a person can settle it, and else the first such step on each way down."""
        if self.in_doubt and (self.is_asking or not self.idempotent):
            return [self]
        return [doubt for child in self.children.values() if not child.finished for doubt in child.outermost_doubts()]

    @property
    def is_asking(self) -> bool:
        return any(question.answer is None for question in self.questions.values())

    @property
    def address(self) -> str:
        return "/".join(step.key for step in self.lineage())


@dataclass(slots=True)
class Question:
    step: Step
    asked: r.Asked
    answer: Raw | None = None
    by: str | None = None

    @property
    def is_overdue(self) -> bool:
        return self.answer is None and self.asked.expires is not None and self.asked.expires <= r.now()

    @property
    def was_rejected(self) -> bool:
        return self.asked.kind != "input" and self.answer is not None and decode(self.answer)["type"] == "reject"


class Journal:
    opened: r.Opened
    options = r.NULL
    stopped: r.Stopped | None = None
    inbox: Sequence[bytes] = ()  # As it was when the run was loaded.
    received = 0
    not_before = 0  # New writes are dated after those of the runs beside this one, whatever the clock says.

    def __init__(self, records: Iterable[r.Record] = (), state: dict[str, bytes] | None = None) -> None:
        self.records: list[r.Record] = []
        self.root = Step(r.Started(0, 0, 0, "run", "", 0, r.NULL, ""), None)
        self.steps = [self.root]
        self.questions: dict[str, Question] = {}
        self.state = Versions(state or {})
        # By step, then by (at, key): the versions it read, and the (version, checksum) of what it wrote.
        self.reads: dict[int, dict[tuple[int, str], list[int]]] = {}
        self.writes: dict[int, dict[tuple[int, str], list[tuple[int, int]]]] = {}
        self.notes: dict[str, Raw] = {}
        self.stored_media: set[bytes] = set()
        self._before_failure: dict[str, int] = {}
        self.extend(records)

    @classmethod
    def load(cls, batches: Iterable[bytes], state: dict[str, bytes] | None = None) -> "Journal":
        media: dict[bytes, bytes] = {}
        journal = cls((record for batch in restored(batches, media) for record in r.decode_batch(batch)), state)
        journal.stored_media.update(media)
        return journal

    def extend(self, records: Iterable[r.Record]) -> None:
        for record in records:
            self.add(record)

    @property
    def has_begun(self) -> bool:
        return bool(self.root.children)

    def add(self, record: r.Record) -> None:
        if self.not_before and isinstance(record, r.Wrote) and record.time < self.not_before:
            record = replace(record, time=self.not_before)
        self.records.append(record)
        self.fold(record)

    def fold(self, record: r.Record) -> None:
        steps = self.steps
        match record:
            case r.Started():
                parent = steps[record.parent]
                steps.append(step := Step(record, parent))
                parent.children[step.key] = step
                parent.marks.append(step.key)
            case r.Ended():
                step = steps[record.step]
                step.output = steps[record.same_as].output if record.same_as else record.output
                step.ended_before, step.ended_at = len(steps), len(self.records)
            case r.Attempted():
                step = steps[record.step]
                step.attempts += 1
                step.in_doubt, step.pinned_args = True, record.args
            case r.Suspended():
                steps[record.step].in_doubt, steps[record.step].waiting = False, record.for_answer
            case r.Failed():
                step = steps[record.step]
                step.failed, step.ended_before, step.ended_at = record, len(steps), len(self.records)
                step.in_doubt &= record.cut_off
                step.marks_at_failure = len(step.parent.marks) if step.parent else 0
                step.retries = step.retries + 1 if record.retried else 0
                if record.retried:
                    self._forget_reactions(dict(self._take_back(step)))
            case r.Wrote():
                if record.step == 0:
                    self._before_failure.pop(record.key, None)
                writes = self.writes.setdefault(record.step, {}).setdefault((record.at, record.key), [])
                writes.append((self.state.add(record), record.checksum))
            case r.Read():
                for key, version in record.seen:
                    self.reads.setdefault(record.step, {}).setdefault((record.at, key), []).append(version)
            case r.Asked():
                step = steps[record.step]
                if record.kind == "input" and record.key not in step.marks:
                    step.marks.append(record.key)
                step.questions[record.key] = self.questions[record.id] = Question(step, record)
            case r.Answered():
                self.questions[record.id].answer, self.questions[record.id].by = record.answer, record.by
                for step in self.questions[record.id].step.lineage():
                    step.waiting = False
            case r.Received():
                steps[record.step].received += (record.message,)
                self.received += 1
            case r.Noted():
                self.notes[record.key] = record.value
            case r.Opened():
                self.opened, self.options = record, record.options
            case r.Resumed():
                self.stopped = None
                self.options = self.options if record.options == r.NULL else record.options
            case r.Stopped():
                self.stopped = record
                if record.status == "failed":
                    self._forget_reactions(dict(self._take_back(self.root)))

    def _take_back(self, step: Step) -> Iterator[tuple[int, int]]:
        """Forget the errors that failed the run, so that a resume executes those steps again.

        Yields each step that passed an error on, and how many marks it had by then.
        """
        if step.failed is None:
            return
        causes = [self.steps[cause] for cause in step.failed.causes]
        step.failed, step.ended_before = None, None if step.output is None else step.ended_before
        for question in step.questions.values():
            if question.was_rejected:  # It opens again, since that answer could only fail the run once more.
                question.answer = None
        # What the code did in reaction to the error no longer binds it to one path. A graph reacts to no error.
        if causes and causes[0].kind not in ("node", "gate", "branch"):
            kept = min(cause.marks_at_failure for cause in causes)
            for key in step.marks[kept:]:
                if key in step.children:
                    step.children[key].optional = True
            del step.marks[kept:]
            yield step.id, kept
        for cause in causes:
            yield from self._take_back(cause)

    def _forget_reactions(self, kept: dict[int, int]) -> None:
        """What `except` and `finally` wrote last is undone on resume, since they then run again or not at all."""
        for key in dict.fromkeys(key for step in kept for _, key in self.writes.get(step, ())):
            version = len(writes := self.state.writes[key])
            while version and not is_shared(key) and (last := writes[version - 1]).at >= kept.get(last.step, math.inf):
                for accesses in self.reads, self.writes:
                    accesses.get(last.step, {}).pop((last.at, key), None)
                self._before_failure[key] = version = version - 1

    def resumption(self, options: Raw) -> list[r.Record]:
        """The records with which the run goes on."""
        return [r.Resumed(r.now(), options), *self.undoing()]

    def undoing(self) -> list[r.Wrote]:
        """The writes that undo the reactions to an error that was taken back."""
        return [r.assignment(0, key, self.state.value(key, version)) for key, version in self._before_failure.items()]

    def open_questions(self) -> list[Question]:
        """The unanswered questions that something still waits for, in the order of their steps' calls."""
        found = [
            question
            for question in self.questions.values()
            if question.answer is None and not any(step.finished for step in question.step.lineage())
        ]
        return sorted(found, key=lambda question: [step.id for step in question.step.lineage()])
