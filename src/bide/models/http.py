"""What all models behind HTTP share: the retry loop, and one code path for whole and streamed replies."""

import asyncio
import random
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, aclosing
from typing import TYPE_CHECKING, ClassVar, Protocol, Self

import msgspec

from bide.errors import ModelError, UsageError
from bide.events import ModelDelta, Retry
from bide.messages import Message
from bide.models.base import ModelStream, Settings, ToolSpec
from bide.models.failures import Failure, secrets_in
from bide.models.providers import Endpoint, Provider
from bide.models.sse import EventSplitter

if TYPE_CHECKING:
    from bide.models.transport import Transport

_NO_SETTINGS = Settings()
_MAX_BACKOFF = 8
_MAX_RETRY_AFTER = 120


class Decoder(Protocol):
    """Builds one reply. Its methods raise `Failure`."""

    ended: bool
    """The last event has come."""

    @property
    def finished(self) -> bool:
        """Whether the reply is whole, though more events may follow."""

    def feed(self, data: bytes) -> list[ModelDelta]:
        """Take the JSON of one stream event, or of a whole reply."""

    def reply(self) -> Message:
        """The message, provided that it was finished."""


class HttpModel(ABC):
    """A protocol subclasses this with its headers, a request encoder and a reply decoder.

    `timeout` is the longest silence, in seconds, to put up with. The environment is read at the first request.
    """

    default_provider: ClassVar[Provider]
    backoff = 0.5
    """Seconds before the first retry. It doubles with each further one."""
    max_reply_bytes = 2**27

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        max_retries: int = 2,
        timeout: float = 600,
        provider: Provider | None = None,
    ) -> None:
        if not name or max_retries < 0 or not timeout > 0:
            raise UsageError("A model needs a name, a max_retries of 0 or more, and a timeout above 0.")
        self.name = name
        self.max_retries = max_retries
        self._timeout = timeout
        self._base_url = base_url
        self._api_key = api_key
        self._provider = provider or self.default_provider
        self._located: tuple[Endpoint, Transport] | None = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    async def generate(
        self, messages: Sequence[Message], *, tools: Sequence[ToolSpec] = (), settings: Settings | None = None
    ) -> Message:
        """Return the whole assistant message, or raise `ModelError`."""
        return await _Call(self, messages, tools, settings or _NO_SETTINGS, stream=False).reply()

    def stream(
        self, messages: Sequence[Message], *, tools: Sequence[ToolSpec] = (), settings: Settings | None = None
    ) -> AbstractAsyncContextManager[ModelStream]:
        """Hand over the reply as it is written. A `Retry` voids the deltas before it."""
        return _Call(self, messages, tools, settings or _NO_SETTINGS, stream=True)

    @abstractmethod
    def _headers(self, key: str) -> dict[str, str]: ...

    @abstractmethod
    def _encode(
        self,
        endpoint: Endpoint,
        messages: Sequence[Message],
        tools: Sequence[ToolSpec],
        settings: Settings,
        stream: bool,
    ) -> tuple[str, dict[str, object]]:
        """Return the request's path, below the base URL, and its body."""

    @abstractmethod
    def _decoder(self, endpoint: Endpoint) -> Decoder: ...

    def _locate(self) -> "tuple[Endpoint, Transport]":
        if self._located is None:
            endpoint = self._provider.locate(self._base_url, self._api_key)
            from bide.models.transport import Transport

            headers = self._headers(endpoint.key)
            self._located = endpoint, Transport(endpoint, headers, self._timeout, self.max_reply_bytes)
        return self._located


class _Call:
    """One model call, with all of its attempts."""

    def __init__(
        self, model: HttpModel, messages: Sequence[Message], tools: Sequence[ToolSpec], settings: Settings, stream: bool
    ) -> None:
        self._model = model
        self._settings = settings
        self._outcome: Message | ModelError | None = None
        self._deltas = self._run(messages, tools, stream)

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

    async def _run(
        self, messages: Sequence[Message], tools: Sequence[ToolSpec], stream: bool
    ) -> AsyncGenerator[ModelDelta, None]:
        model, attempt = self._model, 0
        while True:
            attempt += 1
            try:
                endpoint, transport = model._locate()
                path, body = self._request(endpoint, messages, tools, stream)
                decoder = model._decoder(endpoint)
                splitter = EventSplitter() if stream else _WholeBody()
                response = transport.post(path, body, self._settings.extra_headers, decoder)
                async with aclosing(response):
                    async for chunk in response:
                        for data in splitter.feed(chunk):
                            for delta in decoder.feed(data):
                                yield delta
                self._outcome = decoder.reply()
                return
            except Failure as failure:
                error, delay = self._error(failure), self._delay(failure, attempt)
            # Raised out here, the error has no link to aiohttp's, which carries the request's headers.
            if delay is None:
                self._outcome = error
                raise error
            yield Retry(str(error), attempt, delay)
            await asyncio.sleep(delay)

    def _request(
        self, endpoint: Endpoint, messages: Sequence[Message], tools: Sequence[ToolSpec], stream: bool
    ) -> tuple[str, bytes]:
        try:
            path, body = self._model._encode(endpoint, messages, tools, self._settings, stream)
            body.update(self._settings.extra_body or ())
            return path, msgspec.json.encode(body)
        except (TypeError, ValueError, RecursionError) as error:
            advice = "Check the messages, the tools' schemas and extra_body."
            raise Failure("The request can't be written as JSON", str(error), advice=advice) from None

    def _delay(self, failure: Failure, attempt: int) -> float | None:
        """Seconds until the next attempt, or None if there will be none."""
        if not failure.retryable or attempt > self._model.max_retries:
            return None
        if failure.retry_after is not None:
            return failure.retry_after if failure.retry_after <= _MAX_RETRY_AFTER else None
        return min(self._model.backoff * 2.0 ** min(attempt - 1, 32), _MAX_BACKOFF) * random.uniform(0.75, 1)

    def _error(self, failure: Failure) -> ModelError:
        source, secrets = self._model.name, secrets_in(self._settings.extra_headers or {})
        if self._model._located:
            endpoint, transport = self._model._located
            source += f" at {endpoint.host}:{endpoint.port}"
            secrets += transport.secrets
        wait = f" The server asks to wait {failure.retry_after:g} s." if failure.retry_after else ""
        message = f"Model {source}: {failure.describe(secrets)}{wait}"
        return ModelError(message, status=failure.status, retryable=failure.retryable)


class _WholeBody:
    """Makes one event of a response that isn't streamed."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def feed(self, chunk: bytes) -> list[bytes]:
        self._chunks.append(chunk)
        return [] if chunk else [b"".join(self._chunks)]
