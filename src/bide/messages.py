"""Messages: what goes to a model and what comes back."""

from functools import cached_property
from typing import Any, Literal, Self

from msgspec import Struct, structs

from bide.blocks import (
    Audio,
    BaseMedia,
    Block,
    Citation,
    File,
    Image,
    Media,
    Reasoning,
    ServerToolCall,
    ServerToolResult,
    Text,
    ToolCall,
    ToolResult,
    Video,
)
from bide.errors import UsageError
from bide.values import Annotatable, scrub

__all__ = [
    "Audio",
    "Block",
    "Citation",
    "File",
    "Image",
    "Media",
    "Message",
    "Reasoning",
    "ServerToolCall",
    "ServerToolResult",
    "Text",
    "ToolCall",
    "ToolResult",
    "Usage",
    "Video",
    "as_texts",
]

_NO_ANSWER = frozenset(["length", "context_overflow", "content_filter", "refusal", "error", "pause", "malformed_call"])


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
class Message(Annotatable, frozen=True, omit_defaults=True, dict=True):
    """One turn of a conversation. A `tool` message holds one `ToolResult`.

    Attributes:
        finish_reason: Why a reply ended. Whole replies have `"stop"` or `"tool_calls"`. After `"pause"` (in the
            provider's own tools) or `"malformed_call"`, the model is to be asked again. `"length"`,
            `"context_overflow"`, `"content_filter"`, `"refusal"` and `"error"` mark a reply that is no answer.
            Anything else is a provider's own word.
        finish_detail: The provider's own words for an ending that is not normal.
        author: The agent that wrote the message or made the call.
        model: Which of a `Failover`'s models wrote it.
    """

    role: Literal["system", "user", "assistant", "tool"]
    content: tuple[Block, ...] = ()
    finish_reason: str | None = None
    usage: Usage = Usage()
    author: str | None = None
    model: str | None = None
    finish_detail: str = ""

    @classmethod
    def system(cls, text: str) -> Self:
        return cls("system", (Text(text),))

    @classmethod
    def user(cls, *content: str | Block) -> Self:
        return cls("user", tuple(map(_block, content)))

    @classmethod
    def assistant(cls, *content: str | Block) -> Self:
        return cls("assistant", tuple(map(_block, content)))

    @classmethod
    def tool(cls, call: ToolCall, text: str, *media: Media, is_error: bool = False, author: str | None = None) -> Self:
        return cls("tool", (ToolResult(call.id, call.name, text, is_error, media),), author=author)

    @property
    def text(self) -> str:
        """The text, or the tool's result. Reasoning is no part of it."""
        return "".join([block.text for block in self.content if isinstance(block, Text | ToolResult)])

    @property
    def reasoning(self) -> str:
        return "".join([block.text for block in self.content if isinstance(block, Reasoning)])

    @property
    def media(self) -> list[Media]:
        """Its images, audio, video and files, or those of the tool's result."""
        blocks = (b for block in self.content for b in (block.media if isinstance(block, ToolResult) else [block]))
        return [block for block in blocks if isinstance(block, BaseMedia)]

    @property
    def citations(self) -> list[Citation]:
        return [block for block in self.content if isinstance(block, Citation)]

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls that are to be run here, so not those that the provider ran."""
        return [block for block in self.content if isinstance(block, ToolCall)]

    @property
    def tool_results(self) -> list[ToolResult]:
        return [block for block in self.content if isinstance(block, ToolResult)]

    # A rewritten history is checked at every turn, which these make quick.
    @cached_property
    def _opens(self) -> tuple[str | None, ...]:
        """What `_answers` must be for this message and for those that follow it."""
        return () if self.role == "tool" else (None, *[call.id for call in self.tool_calls])

    @cached_property
    def _answers(self) -> str | None:
        results = self.tool_results
        return None if self.role != "tool" else results[0].call_id if len(results) == 1 else ""

    @property
    def is_answer(self) -> bool:
        """Whether this reply ends its agent's work: it is whole, calls no tool, and is more than reasoning."""
        if self.finish_reason in _NO_ANSWER or self.tool_calls:
            return False
        return bool(self.text or self.media) or not any(isinstance(block, Reasoning) for block in self.content)


def scrubbed(value: Any) -> Any:
    """Text, blocks or messages with their lone surrogates spelt out, so that they can be stored and sent."""
    if isinstance(value, str):
        return value if (text := scrub(value)) == value else text
    if type(value) in (list, tuple):
        return type(value)(map(scrubbed, value))
    if type(value) is dict:
        return {scrubbed(key): scrubbed(item) for key, item in value.items()}
    if isinstance(value, Annotatable):
        fields = structs.asdict(value)
        return value if (clean := scrubbed(fields)) == fields else structs.replace(value, **clean)
    return value


def as_texts(value: Any, with_media: bool = False) -> Any:
    """The value with each message, also in a dict or list, replaced by its text, or by a list of that and its media."""
    if type(value) is dict:
        return {key: as_texts(item, with_media) for key, item in value.items()}
    if type(value) is list:
        return [as_texts(item, with_media) for item in value]
    if not isinstance(value, Message):
        return value
    return [*filter(None, [value.text]), *value.media] if with_media and value.media else value.text


def _block(item: str | Block) -> Block:
    if isinstance(item, str):
        return Text(item)
    if not isinstance(item, Block):
        raise UsageError(
            f"A message holds text and content blocks, not a {type(item).__name__}. "
            "For a file, use Image, Audio, Video or File with from_path, from_bytes or from_url."
        )
    return item
