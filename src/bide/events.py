"""What a run reports as it goes. Deltas and `Retry` are live only; the rest are read from the journal."""

from datetime import datetime
from typing import Any, ClassVar, Literal

import msgspec
from msgspec import Struct

from bide.interrupts import Interrupt
from bide.messages import Message, ToolCall, ToolResult, Usage

Status = Literal["running", "paused", "completed", "failed", "cancelled", "crashed", "abandoned", "queued", "drained"]
FINISHED: tuple[Status, ...] = ("completed", "abandoned")


class _Event(Struct, frozen=True, kw_only=True, tag_field="type"):
    """`path` names the agents and nodes from the root down. `address` names the step, and survives a resume."""

    run_id: str = ""
    agent: str = ""
    path: tuple[str, ...] = ()
    address: str = ""

    def to_json(self) -> str:
        return msgspec.json.encode(self).decode()


class TextDelta(_Event, frozen=True, tag="text_delta"):
    type: ClassVar[Literal["text_delta"]] = "text_delta"
    text: str


class ReasoningDelta(_Event, frozen=True, tag="reasoning_delta"):
    type: ClassVar[Literal["reasoning_delta"]] = "reasoning_delta"
    text: str


class ToolCallDelta(_Event, frozen=True, tag="tool_call_delta"):
    """A piece of the JSON arguments of the reply's call number `index`, counted from 0."""

    type: ClassVar[Literal["tool_call_delta"]] = "tool_call_delta"
    text: str
    index: int = 0
    name: str = ""


class ToolDelta(_Event, frozen=True, tag="tool_delta"):
    """A chunk from a streaming tool."""

    type: ClassVar[Literal["tool_delta"]] = "tool_delta"
    text: str
    call_id: str = ""
    name: str = ""


class NodeDelta(_Event, frozen=True, tag="node_delta"):
    """A chunk from a streaming function in a graph: its text, or else its JSON."""

    type: ClassVar[Literal["node_delta"]] = "node_delta"
    text: str
    name: str = ""


class Retry(_Event, frozen=True, tag="retry"):
    """Attempt number `attempt` of a model call or node failed, so its deltas are void. The next is in `delay` s."""

    type: ClassVar[Literal["retry"]] = "retry"
    error: str
    attempt: int
    delay: float


class _Stored(_Event, frozen=True, kw_only=True):
    """`seq` counts the run's stored events from 1, across resumes."""

    seq: int
    time: datetime

    @property
    def id(self) -> str:
        return f"{self.run_id}:{self.seq}"


class RunStart(_Stored, frozen=True, tag="run_start"):
    type: ClassVar[Literal["run_start"]] = "run_start"
    resumed: bool = False


class RunEnd(_Stored, frozen=True, tag="run_end"):
    """The last event, whether the run completed, paused, failed, or was cancelled or drained."""

    type: ClassVar[Literal["run_end"]] = "run_end"
    status: Status
    error: str | None = None


class AgentStart(_Stored, frozen=True, tag="agent_start"):
    type: ClassVar[Literal["agent_start"]] = "agent_start"
    input: Any = None


class AgentEnd(_Stored, frozen=True, tag="agent_end"):
    type: ClassVar[Literal["agent_end"]] = "agent_end"
    output: Any = None
    error: str | None = None


class ModelStart(_Stored, frozen=True, tag="model_start"):
    """A request to a model. Under middleware, one reply may take several or none."""

    type: ClassVar[Literal["model_start"]] = "model_start"
    model: str = ""


class MessageEvent(_Stored, frozen=True, tag="message"):
    """A model's whole reply. `final` marks the agent's answer."""

    type: ClassVar[Literal["message"]] = "message"
    message: Message
    final: bool


class ModelEnd(_Stored, frozen=True, tag="model_end"):
    type: ClassVar[Literal["model_end"]] = "model_end"
    usage: Usage = Usage()
    finish_reason: str | None = None
    error: str | None = None


class ToolStart(_Stored, frozen=True, tag="tool_start"):
    """A call was taken up. Validation and confirmation come next, so the tool itself may never run."""

    type: ClassVar[Literal["tool_start"]] = "tool_start"
    call: ToolCall


class ToolEnd(_Stored, frozen=True, tag="tool_end"):
    """`result` is None if the call failed the run. `error` has the whole error, of which the model sees less."""

    type: ClassVar[Literal["tool_end"]] = "tool_end"
    call: ToolCall
    result: ToolResult | None
    error: str | None = None


class StepStart(_Stored, frozen=True, tag="step_start"):
    type: ClassVar[Literal["step_start"]] = "step_start"
    name: str


class StepEnd(_Stored, frozen=True, tag="step_end"):
    type: ClassVar[Literal["step_end"]] = "step_end"
    name: str
    output: Any = None
    error: str | None = None


class NodeStart(_Stored, frozen=True, tag="node_start"):
    """`kind` is such as `"function"` or `"model"`. Each item of a map has events too, with its index in `item`."""

    type: ClassVar[Literal["node_start"]] = "node_start"
    name: str
    kind: str
    item: int | None = None


class NodeEnd(_Stored, frozen=True, tag="node_end"):
    """An attempt that is retried has no end of its own."""

    type: ClassVar[Literal["node_end"]] = "node_end"
    name: str
    kind: str
    item: int | None = None
    output: Any = None
    error: str | None = None


class Branched(_Stored, frozen=True, tag="branched"):
    """The branches after the last node of `path` picked these nodes."""

    type: ClassVar[Literal["branched"]] = "branched"
    targets: list[str]


class StateChanged(_Stored, frozen=True, tag="state_changed"):
    """For an `append`, `value` is the list of new items."""

    type: ClassVar[Literal["state_changed"]] = "state_changed"
    key: str
    change: Literal["set", "append", "delete"]
    value: Any = None


class ArtifactChanged(_Stored, frozen=True, tag="artifact_changed"):
    """`version` is the one that was saved, or None if the artifact was deleted."""

    type: ClassVar[Literal["artifact_changed"]] = "artifact_changed"
    name: str
    version: int | None


class Transfer(_Stored, frozen=True, tag="transfer"):
    """`agent` hands the conversation to `target`."""

    type: ClassVar[Literal["transfer"]] = "transfer"
    target: str


class Interrupted(_Stored, frozen=True, tag="interrupted"):
    type: ClassVar[Literal["interrupted"]] = "interrupted"
    interrupt: Interrupt


class Answered(_Stored, frozen=True, tag="answered"):
    """`answer` is JSON: the value itself for an `input`, else such as `{"type": "reject", "reason": "…"}`."""

    type: ClassVar[Literal["answered"]] = "answered"
    interrupt_id: str
    answer: Any
    by: str | None = None


class Received(_Stored, frozen=True, tag="received"):
    """A message from `Runner.send` has joined the history."""

    type: ClassVar[Literal["received"]] = "received"
    message: Message


class Custom(_Stored, frozen=True, tag="custom"):
    type: ClassVar[Literal["custom"]] = "custom"
    data: Any


ModelDelta = TextDelta | ReasoningDelta | ToolCallDelta | Retry
LiveEvent = ModelDelta | ToolDelta | NodeDelta
StoredEvent = (
    RunStart
    | RunEnd
    | AgentStart
    | AgentEnd
    | ModelStart
    | MessageEvent
    | ModelEnd
    | ToolStart
    | ToolEnd
    | StepStart
    | StepEnd
    | NodeStart
    | NodeEnd
    | Branched
    | StateChanged
    | ArtifactChanged
    | Transfer
    | Interrupted
    | Answered
    | Received
    | Custom
)
Event = LiveEvent | StoredEvent


def event_from_json(text: str | bytes) -> Event:
    """The inverse of `event.to_json()`."""
    event: Event = msgspec.json.decode(text, type=Event)
    return event
