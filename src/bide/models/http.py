"""What all models behind HTTP share: one attempt, from the encoded request to the decoded reply."""

import asyncio
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Unpack, get_args

import msgspec
from msgspec.structs import replace

from bide.errors import IncompleteReply, ModelError, UsageError
from bide.events import ModelDelta
from bide.messages import Message
from bide.models.base import Destination, OutputMode, Request, Responding, Response
from bide.models.decoding import SurrogateMender
from bide.models.failures import Failure, secrets_in
from bide.models.providers import AnyServer, Endpoint, Provider, Secret, SignIn
from bide.models.retry import RetryingModel, RetryOptions
from bide.models.settings import merged
from bide.models.sse import EventSplitter
from bide.models.watchdog import Watchdog

if TYPE_CHECKING:
    from bide.models.transport import Transport


class Decoder(Protocol):
    """Builds one reply. Its methods raise `Failure`."""

    ended: bool
    """The last event has come."""

    @property
    def finished(self) -> bool:
        """Whether the reply is whole, though more events may follow."""

    def feed(self, data: bytes) -> list[ModelDelta] | None:
        """Take the JSON of one stream event, or of a whole reply. None means that it only keeps the line alive."""

    def reply(self) -> Message:
        """The message, provided that it was finished."""


class HttpModel(RetryingModel):
    """A protocol subclasses this with its headers, a request encoder and a reply decoder.

    The environment is read at the first request. `RetryingModel` has the other options.

    Args:
        name: The provider's name for the model.
        base_url: What it is in that vendor's SDK.
        api_key: The default is the provider's usual variable, which no other server is given.
        timeout: The longest wait, in seconds, for a whole reply or for the next piece of a streamed one.
            Keep-alives are no pieces.
        connect_timeout: The longest wait for a connection.
        output_mode: How it is held to an agent's `output_type`, if not as bide would guess.
        provider: Where it is hosted, such as `Azure()` or `Vertex()`.
    """

    protocol: ClassVar[str]
    default_provider: ClassVar[Provider]
    max_reply_bytes = 2**27

    def __init__(
        self,
        name: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        timeout: float = 600,
        connect_timeout: float = 10,
        output_mode: OutputMode | None = None,
        provider: Provider | None = None,
        **options: Unpack[RetryOptions],
    ) -> None:
        super().__init__(**options)
        if not name or not timeout > 0 or not connect_timeout > 0:
            raise UsageError("A model needs a name, and timeouts above 0.")
        if output_mode not in (None, *get_args(OutputMode)):
            raise UsageError(f"output_mode is 'native', 'guided' or 'tool', not {output_mode!r}.")
        if not all(isinstance(text, str | None) for text in (base_url, api_key)):
            raise UsageError("base_url and api_key must be of type str.")
        self._provider = provider or self.default_provider
        if not isinstance(self._provider, Provider):
            raise UsageError("provider must be one such as Azure() or Vertex(). For a server's URL, pass base_url.")
        if self.protocol not in (self._provider.protocols or [self.protocol]):
            raise UsageError(f"{type(provider).__name__} hosts no model that speaks as {type(self).__name__} does.")
        self.name = name
        self._timeout, self._connect_timeout = timeout, connect_timeout
        self._url_and_key = Secret((base_url, api_key))
        self._fixed_output_mode = output_mode
        self._located: tuple[Endpoint, Transport] | None = None

    def output_mode(self, schema: Mapping[str, Any], with_tools: bool) -> OutputMode:
        try:
            return self._fixed_output_mode or self._output_mode(self._endpoint(), schema, with_tools)
        except Failure:  # The request will report it, where a Failover can go on.
            return "tool"

    @abstractmethod
    def _headers(self, key: str) -> dict[str, str]: ...

    @abstractmethod
    def _encode(self, endpoint: Endpoint, request: Request) -> tuple[str, dict[str, Any]]:
        """Return the request's path, below the base URL, and its body."""

    @abstractmethod
    def _decoder(self, endpoint: Endpoint) -> Decoder: ...

    @abstractmethod
    def _output_mode(self, endpoint: Endpoint, schema: Mapping[str, Any], with_tools: bool) -> OutputMode: ...

    def _signer(self, endpoint: Endpoint) -> str:
        """The `provider` of the blocks that this model writes. Only it gets their signatures back."""
        return f"{self.protocol}@{endpoint.host}:{endpoint.port}"

    def _destination(self, label: str | None) -> Destination:
        provider = self.default_provider if isinstance(self._provider, AnyServer) else self._provider
        address = (self._located[0].host, self._located[0].port) if self._located else (None, None)
        return Destination(self.name, provider.prefix.lower(), *address)

    def _endpoint(self) -> Endpoint:
        if self._located:
            return self._located[0]
        return self._provider.locate(*self._url_and_key.value, self.protocol, self.name)

    def _locate(self) -> "tuple[Endpoint, Transport]":
        if self._located is None:
            endpoint = self._endpoint()
            from bide.models.transport import Transport

            key, header = endpoint.key, endpoint.key_header
            headers = self._headers("" if header else key)
            if key and header:
                headers[header] = f"Bearer {key}" if header == "Authorization" else key
            self._located = endpoint, Transport(endpoint, headers, self._connect_timeout, self.max_reply_bytes)
        return self._located

    async def _attempt(self, request: Request) -> Responding:
        deltas: list[ModelDelta] = []
        headers = Secret(request.settings.extra_headers or {})
        try:
            # Signing in comes first, as it may tell the provider a part of the address.
            if sign_in := self._endpoint().sign_in:
                headers = Secret({**(await self._signed_in(sign_in)).value, **headers.value})
            endpoint, transport = self._locate()
            path, body = self._body(endpoint, request)
            decoder, mender, watchdog = self._decoder(endpoint), SurrogateMender(), Watchdog(self._timeout)
            splitter = EventSplitter() if request.stream else _WholeBody()
            async with aclosing(transport.post(path, body, headers.value, decoder, watchdog)) as response:
                async for chunk in response:
                    for data in splitter.feed(chunk):
                        if (news := decoder.feed(mender.mend(data))) is not None:
                            deltas += news
                            watchdog.pause()
                    if deltas and request.stream:
                        yield deltas
                        deltas = []
            outcome: Response | ModelError = Response(decoder.reply())
        except Failure as failure:
            outcome = self._error(failure, secrets_in(headers.value))
            body = chunk = data = b""  # They may hold a key, and some tracebacks show local variables.
        if isinstance(outcome, Response):
            yield outcome
            return
        if deltas and request.stream:
            yield deltas
        # Raised out here, the error has no link to aiohttp's, which carries the request's headers.
        raise outcome

    async def _signed_in(self, sign_in: SignIn) -> Secret[Mapping[str, str]]:
        try:
            async with asyncio.timeout(self._timeout):
                return await sign_in()
        except TimeoutError:
            raise Failure(f"No token came within {self._timeout:g} s.", retryable=True) from None

    def _body(self, endpoint: Endpoint, request: Request) -> tuple[str, bytes]:
        if request.messages and (last := request.messages[-1]).finish_reason == "pause":
            # Only the provider that paused can go on from there. Another would take it for a finished turn.
            signer = self._signer(endpoint)
            if not any(getattr(block, "provider", "") == signer for block in last.content):
                request = replace(request, messages=[*request.messages, Message.user("Continue.")])
        try:
            path, body = self._encode(endpoint, request)
            extra = request.settings.extra_body
            return path, msgspec.json.encode(merged(body, extra) if extra else body)
        except (TypeError, ValueError, RecursionError) as error:
            advice = "Check the messages, the tools' schemas and extra_body."
            raise Failure("The request can't be written as JSON", str(error), advice=advice) from None

    def _error(self, failure: Failure, secrets: list[str]) -> ModelError:
        source = self.name
        if self._located:
            endpoint, transport = self._located
            source += f" at {endpoint.host}:{endpoint.port}"
            secrets += transport.secrets
        wait = f" The server asks to wait {failure.retry_after:g} s." if failure.retry_after else ""
        message = f"Model {source}: {failure.describe(secrets)}{wait}"
        error = failure.kind(
            message, status=failure.status, retryable=failure.retryable, retry_after=failure.retry_after
        )
        if isinstance(error, IncompleteReply):
            error.reason = "content_filter"
        return error


class _WholeBody:
    """Makes one event of a response that isn't streamed."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []

    def feed(self, chunk: bytes) -> list[bytes]:
        self._chunks.append(chunk)
        return [] if chunk else [b"".join(self._chunks)]
