"""One connection to a server, and what is known of a request that failed on it."""

import asyncio
import contextvars
import logging
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any, Literal, Self

import anyio
import httpx2
from mcp import Client, MCPError, types
from mcp.client.subscriptions import SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError
from pydantic import ValidationError

from bide import BideError
from bide.helpers import redacted
from bide.mcp.endpoints import Command, Exchange, Url, exchange

log = logging.getLogger("bide")
MAX_PAGES = 1000
STOP_SECONDS = 8.0  # More than the `mcp` package takes to kill a server.
Fate = Literal["undelivered", "refused", "unknown"]


class McpUnavailable(BideError):
    """An MCP server could not be started, reached or asked for its tools. The run can be resumed."""


class Failure(Exception):
    """A request got no result. Its text holds no secret."""

    def __init__(self, fate: Fate, text: str) -> None:
        super().__init__(text)
        self.fate = fate


class Connection:
    """A task of its own enters and leaves the client, which anyio allows to no other. Any task may send requests."""

    def __init__(self, endpoint: Command | Url, headers: Mapping[str, str], timeout: float) -> None:
        self.secrets = endpoint.secrets(headers)
        self.users: list[str] = []  # The runs that wait for it.
        self.retired = False
        self._endpoint, self._headers, self._timeout = endpoint, headers, timeout
        self._client: Client | None = None
        self._problem = "it was closed"
        self._settled, self._listing = asyncio.Event(), asyncio.Lock()
        self._listed_at, self._changes = -math.inf, 0
        self.definitions: list[types.Tool] | None = None
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + timeout)
        self.task = _Owner(self._own(), name="bide-mcp", context=contextvars.Context())
        self.task.stop = self._scope.cancel

    @property
    def is_up(self) -> bool:
        return self._client is not None and not self.retired

    def retire(self) -> None:
        """Take no new users, and close once the last has left."""
        self.retired = True
        if not self.users:
            self._scope.cancel()

    def is_fresh(self, seconds: float) -> bool:
        return self.is_up and time.monotonic() - self._listed_at < seconds

    async def list_tools(self, max_age: float) -> list[types.Tool]:
        client = await self._connected()
        async with self._listing:
            if self.definitions is None or not self.is_fresh(max_age):
                changes = self._changes
                with self._request():
                    async with asyncio.timeout(self._timeout):
                        self.definitions = await _all_pages(client)
                self._listed_at = time.monotonic() if changes == self._changes else -math.inf
            return self.definitions

    async def call(self, name: str, arguments: dict[str, Any]) -> types.CallToolResult:
        client = await self._connected()
        with self._request():
            return await client.call_tool(name, arguments)

    async def _connected(self) -> Client:
        await self._settled.wait()
        if self._client is None:
            raise Failure("undelivered", self._problem)
        return self._client

    @contextmanager
    def _request(self) -> Iterator[None]:
        token = exchange.set(current := Exchange(self.secrets))
        try:
            yield
        except Exception as error:
            fate = _fate(error, current.response)
            if fate == "undelivered" or isinstance(error, ConnectionClosedError):
                self.retire()
            elif isinstance(error, MCPError):
                self._note_change()  # The tool may be gone.
            raise Failure(fate, self._describe(error, current.response)) from None
        finally:
            exchange.reset(token)

    def _describe(self, error: BaseException, response: httpx2.Response | None) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error.__cause__, httpx2.RequestError):
            error = error.__cause__
        if isinstance(error, ValidationError):
            text = "its reply doesn't follow the protocol"
        elif isinstance(error, OSError) and error.strerror:
            text = error.strerror  # Without the command line.
        else:
            text = str(error) or type(error).__name__
        status = f"HTTP {response.status_code}: " if response and response.status_code >= 300 else ""
        return status + redacted(text, self.secrets)[:2000].rstrip(".")

    async def _own(self) -> None:
        exchange.set(current := Exchange(self.secrets))
        try:
            with self._scope:
                self._problem = f"it did not answer within {self._timeout:g} s"
                async with Client(self._transport(), cache=None, validate_tool_results=False) as client:
                    await self._hold(client)
        except Exception as error:
            self._problem = self._describe(error, current.response)
        finally:
            self._lose()
            self._settled.set()

    async def _hold(self, client: Client) -> None:
        async with AsyncExitStack() as stack:
            changes = None
            tools = client.server_capabilities.tools
            # An older server announces changes unasked.
            if tools and tools.list_changed and client.protocol_version in types.version.MODERN_PROTOCOL_VERSIONS:
                with suppress(MCPError, SubscriptionLost):
                    changes = await stack.enter_async_context(client.listen(tools_list_changed=True))
            self._client, self._problem, self._scope.deadline = client, "the connection was lost", math.inf
            self._settled.set()
            if changes and changes.honored.tools_list_changed:
                with suppress(SubscriptionLost):
                    async for _ in changes:  # `_see` has noted it.
                        pass
                if isinstance(self._endpoint, Url):
                    self.retire()  # The server may have been replaced.
            await anyio.sleep_forever()

    @asynccontextmanager
    async def _transport(self) -> AsyncIterator[Any]:
        async with self._endpoint.open(self._headers, self._timeout) as (incoming, outgoing):
            yield _Watched(incoming, self._see, self._lose), outgoing

    def _see(self, message: types.JSONRPCMessage) -> None:
        if isinstance(message, types.JSONRPCNotification) and message.method == "notifications/tools/list_changed":
            self._note_change()
        elif isinstance(message, types.JSONRPCResponse) and isinstance(tools := message.result.get("tools"), list):
            # The client would refuse the whole page for one bad entry.
            page = message.result
            page["tools"] = [entry for entry in map(_essentials, tools) if self._is_readable(page, entry)]

    def _is_readable(self, page: dict[str, Any], entry: dict[str, Any]) -> bool:
        try:
            if self._client:
                types.methods.validate_server_result(
                    "tools/list", self._client.protocol_version, page | {"tools": [entry]}
                )
        except ValidationError as error:
            if place := next((each["loc"][2:] for each in error.errors() if each["loc"][:1] == ("tools",)), None):
                name, label = entry.get("name"), self._endpoint.label
                log.warning("Tool %r of MCP server %s is left out: its %s is invalid.", name, label, place[0])
                return False
        return True

    def _note_change(self) -> None:
        self._listed_at = -math.inf
        self._changes += 1

    def _lose(self) -> None:
        self._client = None
        self.retire()


class _Owner(asyncio.Task[None]):
    """`asyncio.run` ends by cancelling all tasks, which would cut short the stopping of a server's process."""

    stop: Callable[[], None]

    def cancel(self, msg: Any = None) -> bool:
        if msg is not None:  # It is from anyio, which respects a shield.
            return super().cancel(msg)
        self.get_loop().call_soon(self.stop)  # It needs a running loop.
        # anyio waits for ever for a task of its own that was cancelled before it began.
        self.get_loop().call_later(STOP_SECONDS, super().cancel)
        return not self.done()


class _Watched:
    """The stream of a server's messages. Seeing its end tells a call that is never sent from one that is cut off."""

    def __init__(self, stream: Any, see: Callable[[types.JSONRPCMessage], None], end: Callable[[], None]) -> None:
        self._stream, self._see, self._end = stream, see, end

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        item = await anext(self._stream)
        if not isinstance(item, Exception):
            self._see(item.message)
        return item

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._end()
        await self._stream.aclose()


def _essentials(entry: Any) -> dict[str, Any]:
    """What bide reads of a tool. Servers often leave the type out of a schema, or have none for no arguments."""
    given = entry if isinstance(entry, dict) else {}
    kept = {key: given[key] for key in ("name", "description", "annotations") if given.get(key) is not None}
    schema = given.get("inputSchema") or {}
    return kept | {"inputSchema": {"type": "object"} | schema if isinstance(schema, dict) else schema}


async def _all_pages(client: Client) -> list[types.Tool]:
    tools: list[types.Tool] = []
    cursor = None
    for _ in range(MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if not (cursor := page.next_cursor):
            return tools
    raise ValueError(f"its list of tools goes on after {MAX_PAGES} pages")


def _fate(error: Exception, response: httpx2.Response | None) -> Fate:
    """Only a request that provably never reached a tool is `undelivered`, since that is sent again."""
    if not isinstance(error, MCPError):
        return "unknown"
    if isinstance(cause := error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout):
        return "undelivered" if cause.request.method == "POST" else "unknown"  # A GET resumes a broken reply.
    if isinstance(error, ConnectionClosedError):
        return "unknown"
    if response:
        if response.status_code in (400, 404) and "mcp-session-id" in response.request.headers:
            return "undelivered"  # The server has forgotten the session.
        if response.is_client_error:
            return "refused"
        kind = response.headers.get("content-type", "").lower()
        if response.status_code != 200 or not kind.startswith(("application/json", "text/event-stream")):
            return "unknown"  # As when a gateway gives up waiting.
    # The client makes some of these up, and a proxy passes on its own.
    is_cut_off = error.code == types.CONNECTION_CLOSED and error.message.startswith(("SSE ", "Connection closed"))
    return "unknown" if is_cut_off or error.code in (types.REQUEST_TIMEOUT, types.PARSE_ERROR) else "refused"
