"""What an agent needs from a model."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, Protocol

from msgspec import Struct
from msgspec.structs import asdict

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

    def __rich_repr__(self) -> list[tuple[str, Any]]:
        # A header may hold a key.
        shown = asdict(self) | {"extra_headers": self.extra_headers and dict.fromkeys(self.extra_headers, "***")}
        return [(name, value) for name, value in shown.items() if value is not None]

    def __repr__(self) -> str:
        return f"Settings({', '.join(f'{name}={value!r}' for name, value in self.__rich_repr__())})"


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
