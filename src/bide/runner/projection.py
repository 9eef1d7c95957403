"""Stored events, as a view of a journal's records. They are made only when somebody reads them."""

from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

from bide import events as e
from bide.agents.live import origin
from bide.agents.payloads import AGENT_OUTCOME, CALL, CALL_OUTCOME, ENTRY, INPUT, MESSAGE, NODE_ENTRY, PACKED, TURN
from bide.agents.usage import billed_for, is_request
from bide.engine import records as r
from bide.engine.journal import Journal, Question, Step
from bide.messages import Usage
from bide.runner.stored import interrupt_of
from bide.stores import RunInfo
from bide.values import decode


class Projection:
    _is_queued = False

    def __init__(self, info: RunInfo, journal: Journal) -> None:
        self._info, self._journal = info, journal
        self._read = self._seq = self._time = 0

    def until(self, end: int) -> Iterator[e.StoredEvent]:
        """The events of the records before `end` that no earlier call has given."""
        while self._read < end:
            record = self._journal.records[self._read]
            self._read += 1
            self._time = getattr(record, "time", self._time)
            yield from self._events(record)

    def _at(self, step: Step) -> dict[str, Any]:
        """The common fields of the next event."""
        self._seq += 1
        fields = origin(self._info.run_id, step)
        if step.parent is None:
            fields |= {"agent": self._info.root, "path": (self._info.root,)}
        return fields | {"seq": self._seq, "time": datetime.fromtimestamp(self._time / 1000, UTC)}

    def _events(self, record: r.Record) -> Iterator[e.StoredEvent]:
        journal, steps = self._journal, self._journal.steps
        match record:
            case r.Started():
                yield from self._start(steps[record.step])
            case r.Ended():
                yield from self._end(steps[record.step])
            case r.Failed(retried=False):
                yield from self._failure(steps[record.step], record.failure)
            case r.Wrote() if record.step != r.OUTSIDE:
                yield e.StateChanged(record.key, record.change, decode(record.value), **self._at(steps[record.step]))
            case r.Asked():
                step = steps[record.step]
                yield e.Interrupted(interrupt_of(Question(step, record)), **self._at(step))
            case r.Answered():
                step = journal.questions[record.id].step
                yield e.Answered(record.id, decode(record.answer), record.by, **self._at(step))
            case r.Emitted():
                yield e.Custom(decode(record.data), **self._at(steps[record.step]))
            case r.Received():
                yield e.Received(MESSAGE.load(record.message), **self._at(steps[record.step]))
            case r.Stopped(status="queued"):
                self._is_queued = True  # To a watcher, the stretch goes on when the run is taken up.
            case r.Opened() | r.Resumed():
                if not self._is_queued:
                    yield e.RunStart(isinstance(record, r.Resumed), **self._at(journal.root))
                self._is_queued = False
            case r.Stopped():
                self._is_queued = False
                yield e.RunEnd(record.status, record.error, **self._at(journal.root))

    def _start(self, step: Step) -> Iterator[e.StoredEvent]:
        assert step.parent
        match step.kind:
            case "agent":
                entry = ENTRY.load(step.started.input)
                if entry.transfer and not ENTRY.load(step.parent.started.input).route:
                    yield e.Transfer(step.name, **self._at(step.parent))
                input = entry.input if step.parent.parent else INPUT.load(self._journal.opened.input)
                yield e.AgentStart(input and input.as_json(), **self._at(step))
            case _ if is_request(step):
                yield e.ModelStart(decode(step.started.input), **self._at(step))
            case "tool":
                yield e.ToolStart(CALL.load(step.started.input), **self._at(step))
            case "step":
                yield e.StepStart(step.name, **self._at(step))
            case "node":
                yield e.NodeStart(*_node(step), **self._at(step))

    def _end(self, step: Step) -> Iterator[e.StoredEvent]:
        output = step.output
        assert output is not None
        match step.kind:
            case "agent":
                yield e.AgentEnd(decode(AGENT_OUTCOME.load(output).output), **self._at(step))
            case "model" | "request" | "generate":
                turn = TURN.load(output)
                if step.kind == "model":
                    yield e.MessageEvent(turn.reply, turn.is_final, **self._at(step))
                if is_request(step):
                    # If a deploy has put middleware around it, its children have the tokens.
                    usage = Usage() if step.children else turn.reply.usage
                    yield e.ModelEnd(usage, turn.reply.finish_reason, **self._at(step))
            case "tool":
                call, outcome = CALL.load(step.started.input), CALL_OUTCOME.load(output)
                yield e.ToolEnd(call, outcome.as_message(call, "").tool_results[0], outcome.error, **self._at(step))
            case "step":
                yield e.StepEnd(step.name, decode(output), **self._at(step))
            case "node":
                yield e.NodeEnd(*_node(step), decode(PACKED.load(output).json), **self._at(step))
            case "branch":
                yield e.Branched(decode(output), **self._at(step))
            case "artifact" if step.name in ("save_artifact", "delete_artifact"):
                yield e.ArtifactChanged(decode(step.started.input), decode(output), **self._at(step))
            case "swap":
                yield e.StateChanged(step.name, "set", decode(output), **self._at(step))

    def _failure(self, step: Step, failure: r.Failure) -> Iterator[e.StoredEvent]:
        error = str(failure)
        match step.kind:
            case "agent":
                yield e.AgentEnd(error=error, **self._at(step))
            case _ if is_request(step):
                yield e.ModelEnd(billed_for(failure), error=error, **self._at(step))
            case "tool":
                yield e.ToolEnd(CALL.load(step.started.input), None, error, **self._at(step))
            case "step":
                yield e.StepEnd(step.name, error=error, **self._at(step))
            case "node":
                yield e.NodeEnd(*_node(step), error=error, **self._at(step))


def _node(step: Step) -> tuple[str, str, int | None]:
    entry = NODE_ENTRY.load(step.started.input)
    return step.name, entry.kind, entry.item
