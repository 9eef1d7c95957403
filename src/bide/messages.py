"""Messages and their content blocks: what goes to a model and what comes back."""

from typing import Any, Literal, Self

import msgspec
from msgspec import Struct

from bide.errors import UnstorableValue
from bide.values import MAX_DEPTH, check_plain

_decode_arguments = msgspec.json.Decoder(dict[str, Any]).decode


class _Block(Struct, frozen=True, omit_defaults=True, tag_field="type"):
    pass


class Text(_Block, frozen=True, tag="text"):
    text: str


class Reasoning(_Block, frozen=True, tag="reasoning"):
    """A model's thinking. `opaque` holds signatures and the like, which go back only to `provider`."""

    text: str
    provider: str = ""
    opaque: Any = None


class ToolCall(_Block, frozen=True, tag="tool_call"):
    """A model's request to run a tool. If its arguments were no JSON object, `malformed` has what it wrote."""

    name: str
    arguments: dict[str, Any] = {}
    id: str = ""
    malformed: str | None = None

    @classmethod
    def parse(cls, name: str, arguments: str, id: str = "") -> Self:
        """Make a call from arguments that are still JSON text. No text means no arguments."""
        try:
            parsed = _decode_arguments(arguments.strip() or "{}")
            if len(arguments) > 2 * MAX_DEPTH:
                check_plain(parsed, name)  # What is nested too deeply might be stored, but not read back.
            return cls(name, parsed, id)
        except (msgspec.DecodeError, RecursionError, UnstorableValue):
            return cls(name, {}, id, malformed=arguments)


class ToolResult(_Block, frozen=True, tag="tool_result"):
    call_id: str
    name: str
    text: str
    is_error: bool = False


Block = Text | Reasoning | ToolCall | ToolResult


class Usage(Struct, frozen=True, omit_defaults=True):
    """Token counts. Input includes the cached tokens, and output includes the reasoning tokens."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
        )


# The instance dict lets a model keep its encoding of the message for later requests.
class Message(Struct, frozen=True, omit_defaults=True, dict=True):
    """One turn of a conversation. A `tool` message holds one `ToolResult`.

    `finish_reason` is `"stop"`, `"tool_calls"`, `"length"`, `"content_filter"`, `"refusal"` or a provider's own
    word. `author` is the agent that wrote the message or made the call.
    """

    role: Literal["system", "user", "assistant", "tool"]
    content: tuple[Block, ...] = ()
    finish_reason: str | None = None
    usage: Usage = Usage()
    author: str | None = None

    @classmethod
    def system(cls, text: str) -> Self:
        return cls("system", (Text(text),))

    @classmethod
    def user(cls, *content: str | Block) -> Self:
        return cls("user", _blocks(content))

    @classmethod
    def assistant(cls, *content: str | Block) -> Self:
        return cls("assistant", _blocks(content))

    @classmethod
    def tool(cls, call: ToolCall, text: str, *, is_error: bool = False, author: str | None = None) -> Self:
        return cls("tool", (ToolResult(call.id, call.name, text, is_error),), author=author)

    @property
    def text(self) -> str:
        """The text, or the tool's result. Reasoning is no part of it."""
        return "".join([block.text for block in self.content if isinstance(block, Text | ToolResult)])

    @property
    def reasoning(self) -> str:
        return "".join([block.text for block in self.content if isinstance(block, Reasoning)])

    @property
    def tool_calls(self) -> list[ToolCall]:
        return [block for block in self.content if isinstance(block, ToolCall)]

    @property
    def tool_results(self) -> list[ToolResult]:
        return [block for block in self.content if isinstance(block, ToolResult)]

    @property
    def is_answer(self) -> bool:
        """Whether this reply ends its agent's work: it calls no tool, and is more than reasoning."""
        return not self.tool_calls and (bool(self.text) or not self.reasoning)


def _blocks(content: tuple[str | Block, ...]) -> tuple[Block, ...]:
    return tuple(Text(item) if isinstance(item, str) else item for item in content)
