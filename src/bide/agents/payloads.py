"""What agents, model calls, tool calls and nodes store as their steps' inputs and outputs."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any, get_args

from msgspec import Raw, Struct, convert

from bide.context import Actions
from bide.engine.records import NULL
from bide.messages import Media, Message, ToolCall
from bide.values import StructCodec, as_text, decode, encode


class Input(Struct, frozen=True, omit_defaults=True):
    """Messages, or else one JSON value, which a model reads as a user message. `shape` is as in `Packed`."""

    value: Raw = NULL
    messages: tuple[Message, ...] = ()
    shape: Any = None

    def as_messages(self) -> tuple[Message, ...]:
        return self.messages if self.value == NULL else (Message.user(as_text(self.value)),)

    def as_json(self) -> Any:
        return self.messages[-1].text if self.messages else decode(self.value)


class Entry(Struct, frozen=True, omit_defaults=True):
    """How an agent was entered.

    Attributes:
        input: None if it shares its caller's.
        declared: The code names it as a sub-agent, so a resume can check that it is still there.
        with_history: Though a tool gave it an input, it sees the conversation around that tool.
        route: It only passes the turn on, down this line of sub-agents.
        apart: It sees only its input, and its messages stay out of its caller's history.
    """

    input: Input | None = None
    declared: bool = False
    transfer: bool = False
    with_history: bool = False
    route: tuple[str, ...] = ()
    apart: bool = False


Source = str | Mapping[str, Any] | tuple[str, Any]
"""The agent whose type an output has; for a dict of outputs, a `Source` for each key; or a graph and a shape."""


class AgentOutcome(Struct, frozen=True, omit_defaults=True):
    """`spoken` means that the output is in no message yet, so it joins the history as one."""

    output: Raw
    source: Source
    spoken: bool = False
    exit: bool = False
    break_loop: bool = False

    @property
    def text(self) -> str:
        """The output as a model reads it."""
        if isinstance(self.source, tuple):
            return as_text(encode(_readable(decode(self.output), self.source[1])))
        return as_text(self.output)


_CONTENT = {kind.__name__: kind for kind in (Message, *get_args(Media))}


def _readable(data: Any, shape: Any) -> Any:
    """A graph's output, with the text of each message in its place, and the label of each image or file."""
    match shape, data:
        case str(), _ if shape in _CONTENT:
            part = convert(data, _CONTENT[shape])
            return part.text if isinstance(part, Message) else part.label
        case dict(), dict():
            return {key: _readable(item, shape.get(key)) for key, item in data.items()}
        case [_, *shapes], list():
            return list(map(_readable, data, cycle(shapes)))
    return data


class NodeEntry(Struct, frozen=True, array_like=True, omit_defaults=True):
    """What a node is, such as `"function"`, and its index if it is an item of a map."""

    kind: str
    item: int | None = None


class Packed(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A value that passes between nodes. `shape` says which parts of it were more than plain JSON."""

    json: Raw
    shape: Any = None


class Turn(Struct, frozen=True, array_like=True, omit_defaults=True):
    """A model call. `before` are messages that were added for it, and `correction` says why its answer won't do.

    `hidden` are the tools that it called although middleware had taken them out of the request.
    """

    reply: Message
    before: tuple[Message, ...] = ()
    correction: str = ""
    hidden: tuple[str, ...] = ()

    @property
    def is_final(self) -> bool:
        return not self.correction and self.reply.is_answer


class CallEntry(ToolCall, frozen=True, tag="tool_call"):
    """A call as it is stored. If it is `wrapped` in middleware, the tool runs in a child step, of kind `call`.

    A tool is `lent` if it is not among the agent's own, so a resume can't check beforehand that it is there.
    A `call` step that is `unchanged` has the arguments of its parent.
    """

    wrapped: bool = False
    lent: bool = False
    unchanged: bool = False


class CallOutcome(Struct, frozen=True, omit_defaults=True):
    """The model reads `note`, `value` and `media`. `error` is for people only."""

    value: Raw
    is_error: bool = False
    error: str | None = None
    note: str = ""
    actions: Actions | None = None
    media: tuple[Media, ...] = ()

    def as_message(self, call: ToolCall, author: str) -> Message:
        return Message.tool(call, self.note + as_text(self.value), *self.media, is_error=self.is_error, author=author)


INPUT, ENTRY, AGENT_OUTCOME = StructCodec(Input), StructCodec(Entry), StructCodec(AgentOutcome)
TURN, CALL, CALL_OUTCOME = StructCodec(Turn), StructCodec(ToolCall), StructCodec(CallOutcome)
NODE_ENTRY, PACKED, CALL_ENTRY = StructCodec(NodeEntry), StructCodec(Packed), StructCodec(CallEntry)
