"""A model that says what it is told to."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

from bide.errors import ModelError
from bide.events import ModelDelta, ReasoningDelta, TextDelta, ToolCallDelta
from bide.functions import resolved
from bide.messages import Block, Message, Reasoning, Text, ToolCall, Usage, scrubbed
from bide.models import Settings, ToolSpec
from bide.values import encode


@dataclass(frozen=True)
class Request:
    """One call of the model. `messages` includes the system message."""

    messages: list[Message]
    tools: list[ToolSpec]
    settings: Settings | None

    @property
    def instruction(self) -> str:
        return "\n\n".join(message.text for message in self.messages if message.role == "system")


Reply: TypeAlias = str | Block | Sequence[str | Block] | Message | Exception


class ScriptedModel:
    """Answers with the given replies in order, and keeps its `requests`.

    A reply is a text, a `ToolCall`, a list of those, a whole `Message`, an exception to raise, or a sync or async
    function from the `Request` to any of these. Each reply counts the request's messages as input tokens and its own
    blocks as output tokens.
    """

    def __init__(self, *replies: Reply | Callable[[Request], Reply | Awaitable[Reply]]) -> None:
        self._replies = replies
        self.requests: list[Request] = []

    async def generate(
        self, messages: Sequence[Message], *, tools: Sequence[ToolSpec] = (), settings: Settings | None = None
    ) -> Message:
        self.requests.append(request := Request(list(messages), list(tools), settings))
        if len(self.requests) > len(self._replies):
            raise ModelError(f"ScriptedModel has {len(self._replies)} replies, and was asked for one more.")
        reply: Any = self._replies[len(self.requests) - 1]
        reply = await resolved(reply(request)) if callable(reply) else reply
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, Message):
            return reply
        parts = reply if isinstance(reply, list | tuple) else [reply]
        content = Message.assistant(*map(_parsed, parts)).content
        finish_reason = "tool_calls" if any(isinstance(block, ToolCall) for block in content) else "stop"
        return Message("assistant", content, finish_reason, Usage(len(messages), len(content)))

    @asynccontextmanager
    async def stream(
        self, messages: Sequence[Message], *, tools: Sequence[ToolSpec] = (), settings: Settings | None = None
    ) -> AsyncIterator["_WordByWord"]:
        yield _WordByWord(await self.generate(messages, tools=tools, settings=settings))


def _parsed(part: Any) -> Any:
    """Arguments may be given as JSON text, broken or not, as a real model writes them."""
    if isinstance(part, ToolCall) and isinstance(part.arguments, str):
        return ToolCall.parse(part.name, part.arguments, part.id)
    return part


class _WordByWord:
    def __init__(self, message: Message) -> None:
        self._message = message

    async def __aiter__(self) -> AsyncIterator[ModelDelta]:
        for block in self._message.content:
            if isinstance(block, Text | Reasoning):
                for word in re.findall(r"\s*\S+|\s+", block.text):
                    yield TextDelta(word) if isinstance(block, Text) else ReasoningDelta(word)
        for index, call in enumerate(self._message.tool_calls):
            yield ToolCallDelta(call.malformed or encode(scrubbed(call.arguments)).decode(), index, call.name)

    async def reply(self) -> Message:
        return self._message
