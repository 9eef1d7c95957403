"""How many tokens a request has, without a tokenizer, and what else the pieces that shorten one share."""

import json
from collections.abc import Awaitable, Callable, Sequence

from bide import Message, ModelRequest, UsageError
from bide.helpers import resolved
from bide.messages import Reasoning, ServerToolCall, ServerToolResult, Text, ToolCall, ToolResult

CHARS_PER_TOKEN = 4
MEDIA_TOKENS = 1500  # About what a large image costs.
PINNED = "(pinned)"
"""The `author` of a message that middleware puts before the history, and that is never trimmed or summarized."""
TokenCounter = Callable[[ModelRequest], int | Awaitable[int]]


def estimate_tokens(request: ModelRequest) -> int:
    """The usage reported with the latest reply, plus 4 characters a token for what is newer, or else for all."""
    messages = request.messages
    for index in reversed(range(len(messages))):
        if messages[index].role == "assistant":
            if (usage := messages[index].usage).input_tokens:
                return usage.input_tokens + usage.output_tokens + tokens_of(messages[index + 1 :])
            break
    tools = sum(len(each.name) + len(each.description) + len(as_json(each.schema)) for each in request.tools)
    return (len(request.instruction) + tools) // CHARS_PER_TOKEN + tokens_of(messages)


def tokens_of(messages: Sequence[Message]) -> int:
    chars = 0
    for message in messages:
        for block in message.content:
            if isinstance(block, Text | Reasoning | ToolResult | ServerToolResult):
                chars += len(block.text)
            elif isinstance(block, ToolCall | ServerToolCall):
                chars += len(block.name) + len(as_json(block.arguments))
        for media in message.media:
            chars += len(media.data) if media.is_text else MEDIA_TOKENS * CHARS_PER_TOKEN
    return -(-chars // CHARS_PER_TOKEN)


def without_usage(messages: Sequence[Message]) -> list[Message]:
    """For a history that has changed since the latest reply, whose usage would now mislead the estimate."""
    changed = list(messages)
    for index in reversed(range(len(changed))):
        if (reply := changed[index]).role == "assistant":
            changed[index] = Message("assistant", reply.content, reply.finish_reason, author=reply.author)
            break
    return changed


def is_pinned(message: Message) -> bool:
    return message.role == "system" or message.author == PINNED


async def counted(counter: TokenCounter, request: ModelRequest) -> int:
    tokens: int = await resolved(counter(request))
    return tokens


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"), default=str)


def check_counts(least: int, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (type(count) is not int or count < least):
            raise UsageError(f"{name} must be a whole number of {least} or more, not {count!r}.")
