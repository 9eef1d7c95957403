"""What an agent needs from a model, and the one way in which any model is called."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, aclosing
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, Self

from msgspec import Struct
from msgspec.structs import replace

from bide.errors import ModelError, UsageError
from bide.events import ModelDelta
from bide.messages import Message, scrubbed
from bide.models.settings import NO_SETTINGS, Settings
from bide.values import scrub

OutputMode = Literal["tool", "guided", "native"]
"""How a model is held to a schema: by a tool; by a server that enforces but doesn't show it; by one that does both."""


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


@dataclass(slots=True)
class RunMemory:
    """Which model last worked for each `Failover` of a run. `earlier` gives the stored replies, the newest first."""

    earlier: Callable[[], Iterable[Message]] = tuple
    worked: dict[object, Model] = field(default_factory=dict)


class Request(Struct, frozen=True):
    messages: Sequence[Message]
    tools: Sequence[ToolSpec] = ()
    settings: Settings = NO_SETTINGS
    stream: bool = False
    memory: RunMemory | None = None


class Response(Struct, frozen=True):
    """`kept` are messages that a retry added to the request, and that belong in the history before the reply."""

    reply: Message
    kept: tuple[Message, ...] = ()


class Destination(Struct, frozen=True):
    """Where a request went. `provider` is such as `"openai"`, `"vertex"` or `"azure_openai"`, or empty if unknown."""

    model: str
    provider: str = ""
    host: str | None = None
    port: int | None = None


Responding = AsyncGenerator[list[ModelDelta] | Response, None]
"""Deltas in batches as they come, then the response."""


class BaseModel(ABC):
    """The models that come with bide. Whole and streamed replies take one path."""

    async def generate(
        self, messages: Sequence[Message], *, tools: Sequence[ToolSpec] = (), settings: Settings | None = None
    ) -> Message:
        """Return the whole assistant message, or raise `ModelError`."""
        return await _Stream(self._respond(_request(messages, tools, settings, stream=False))).reply()

    def stream(
        self, messages: Sequence[Message], *, tools: Sequence[ToolSpec] = (), settings: Settings | None = None
    ) -> AbstractAsyncContextManager[ModelStream]:
        """Hand over the reply as it is written. A `Retry` voids the deltas before it."""
        return _Stream(self._respond(_request(messages, tools, settings, stream=True)))

    @abstractmethod
    def output_mode(self, schema: Mapping[str, Any], with_tools: bool) -> OutputMode:
        """How this model can be held to the schema."""

    @abstractmethod
    def _respond(self, request: Request) -> Responding: ...


def respond(model: Model, request: Request) -> Responding:
    """Call any model."""
    kind = type(model)
    # A subclass that overrides a public method expects to be called through it.
    if isinstance(model, BaseModel) and (kind.generate, getattr(kind, "stream")) == _PUBLIC:  # noqa: B009
        return model._respond(request)
    return _respond_in_public(model, request)


_PUBLIC = BaseModel.generate, BaseModel.stream


async def _respond_in_public(model: Any, request: Request) -> Responding:
    options = {"tools": request.tools, "settings": None if request.settings is NO_SETTINGS else request.settings}
    if request.stream and hasattr(model, "stream"):
        async with model.stream(request.messages, **options) as stream:
            async for delta in stream:
                yield [replace(delta, text=scrub(delta.text)) if hasattr(delta, "text") else delta]
            reply = await stream.reply()
    else:
        reply = await model.generate(request.messages, **options)
    if not isinstance(reply, Message) or reply.role != "assistant":
        raise ModelError(f"The model {name_of(model)} must return an assistant Message, not {reply!r:.100}.")
    yield Response(scrubbed(reply))


def output_mode_of(model: Model, schema: Mapping[str, Any], with_tools: bool) -> OutputMode:
    ask = getattr(model, "output_mode", None)
    return ask(schema, with_tools) if ask else "tool"


def name_of(model: Model) -> str:
    return str(getattr(model, "name", type(model).__name__))


def destination_of(model: Model, label: str | None) -> Destination:
    """`label` is the `model` of its reply, if there was one."""
    ask = getattr(model, "_destination", None)
    return ask(label) if ask else Destination(name_of(model))


def _request(
    messages: Sequence[Message], tools: Sequence[ToolSpec], settings: Settings | None, stream: bool
) -> Request:
    if not isinstance(messages, Sequence) or not all(isinstance(message, Message) for message in messages):
        raise UsageError("A model takes a list of messages, such as [Message.user('Hi')].")
    if not isinstance(settings, Settings | None):
        raise UsageError(f"settings must be a bide.Settings, not a {type(settings).__name__}.")
    return Request(messages, tools, settings or NO_SETTINGS, stream)


class _Stream:
    def __init__(self, responding: Responding) -> None:
        self._outcome: Message | Exception | None = None
        self._deltas = self._flatten(responding)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._deltas.aclose()

    def __aiter__(self) -> AsyncIterator[ModelDelta]:
        return self._deltas

    async def reply(self) -> Message:
        async for _ in self._deltas:
            pass
        if isinstance(self._outcome, Message):
            return self._outcome
        raise self._outcome or UsageError("This stream was closed before its end. Await reply() inside `async with`.")

    async def _flatten(self, responding: Responding) -> AsyncGenerator[ModelDelta, None]:
        try:
            async with aclosing(responding):
                async for item in responding:
                    if isinstance(item, Response):
                        self._outcome = item.reply
                    else:
                        for delta in item:
                            yield delta
        except Exception as error:
            self._outcome = error
            raise
