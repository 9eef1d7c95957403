"""What an agent needs from a model."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, Protocol

from msgspec import Struct

from bide.events import ModelDelta
from bide.messages import Message


class Settings(Struct, frozen=True, kw_only=True):
    """Generation options. One that is left unset is not sent."""

    temperature: float | None = None
    top_p: float | None = None
    max_tokens: int | None = None
    stop: Sequence[str] | None = None
    seed: int | None = None
    tool_choice: Literal["auto", "none", "required"] | None = None
    extra_body: Mapping[str, Any] | None = None
    extra_headers: Mapping[str, str] | None = None


class ToolSpec(Protocol):
    """A tool as a model sees it. Every `Tool` is one. It must not change once it has been sent."""

    name: str
    description: str
    schema: dict[str, Any]


class Model(Protocol):
    """Anything that answers messages. It keeps nothing between calls, so concurrent runs can share it."""

    async def generate(
        self, messages: Sequence[Message], *, tools: Sequence[ToolSpec] = (), settings: Settings | None = None
    ) -> Message:
        """Return the whole assistant message, or raise `ModelError`."""
        ...


class ModelStream(Protocol):
    def __aiter__(self) -> AsyncIterator[ModelDelta]: ...

    async def reply(self) -> Message:
        """Read whatever is left, and return the whole message."""
        ...


class StreamingModel(Model, Protocol):
    """A model that can also hand over its reply as it writes it."""

    def stream(
        self, messages: Sequence[Message], *, tools: Sequence[ToolSpec] = (), settings: Settings | None = None
    ) -> AbstractAsyncContextManager[ModelStream]: ...
