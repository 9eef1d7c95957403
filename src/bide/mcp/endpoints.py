"""The two ways to reach a server, and what must not be shown of them."""

import logging
import os
import re
import ssl
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, TextIO, cast

import httpx2
from mcp import StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client

from bide import UsageError
from bide.helpers import MAX_MEDIA_BYTES, redacted, secrets_in

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


@dataclass(repr=False)
class Exchange:
    """The work in hand. The `mcp` package hides HTTP from its caller, but passes the caller's context down to it."""

    secrets: Sequence[str]
    response: httpx2.Response | None = None


exchange: ContextVar[Exchange | None] = ContextVar("bide_mcp_exchange", default=None)


class Command:
    def __init__(
        self,
        command: str | os.PathLike[str],
        args: Sequence[str | os.PathLike[str]],
        env: Mapping[str, str],
        cwd: str | os.PathLike[str] | None,
    ) -> None:
        if isinstance(args, str) or not all(isinstance(each, str | os.PathLike) for each in args):
            raise UsageError("An MCP server's args are a list of strings, with one for each argument.")
        if unfit := [name for name, value in env.items() if not isinstance(value, str)]:
            raise UsageError(f"The variable {unfit[0]!r} of an MCP server's env must be a string.")
        command, words = os.fspath(command), [os.fspath(each) for each in args]
        self._parameters = StdioServerParameters(
            command=command, args=words, env=dict(env), cwd=os.fspath(cwd) if cwd else None
        )
        options = dict(pairwise(words)) | dict(word.split("=", 1) for word in words if "=" in word)
        self._secrets = _secrets_among(env) + secrets_in({k: v for k, v in options.items() if k.startswith("-")})
        # A whole command line, given by mistake, may hold a key.
        self.label = os.path.basename(command if os.path.exists(command) else command.partition(" ")[0])

    def secrets(self, headers: Mapping[str, str]) -> list[str]:
        return self._secrets

    def open(self, headers: Mapping[str, str], connect_timeout: float) -> AbstractAsyncContextManager[Any]:
        # In a notebook, sys.stderr has no descriptor for a child to write to.
        return stdio_client(self._parameters, errlog=cast(TextIO, sys.__stderr__))


class Url:
    def __init__(self, url: str) -> None:
        try:
            self._url = parsed = httpx2.URL(url)
        except (httpx2.InvalidURL, TypeError):
            parsed = httpx2.URL()
        if parsed.scheme not in ("http", "https") or not parsed.host:
            raise UsageError("An MCP server's url must be like https://example.com/mcp.")
        self.label = f"{parsed.scheme}://{parsed.netloc.decode()}"
        # Some hosts put the key in the path.
        keys = [part for part in parsed.path.split("/") if len(part) >= 16]
        raw = [parsed.userinfo.decode(), parsed.query.decode()]
        self._secrets = [parsed.password, *raw, *keys, *_secrets_among(dict(parsed.params))]

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        """Loading the certificates takes far longer than the rest of connecting."""
        return httpx2.create_ssl_context()

    def secrets(self, headers: Mapping[str, str]) -> list[str]:
        return self._secrets + _secrets_among(headers)

    @asynccontextmanager
    async def open(self, headers: Mapping[str, str], connect_timeout: float) -> AsyncIterator[Any]:
        async with (
            httpx2.AsyncClient(
                headers=dict(headers),
                verify=self._tls,
                timeout=httpx2.Timeout(None, connect=connect_timeout),
                limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
                event_hooks={"response": [_note_response]},
            ) as http,
            streamable_http_client(
                str(self._url),
                http_client=http,
                max_sse_event_size=2 * MAX_MEDIA_BYTES,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams


def checked_headers(headers: Any) -> dict[str, str]:
    """The HTTP library's own complaint would quote the value."""
    if not isinstance(headers, Mapping):
        raise UsageError(f"An MCP server's headers must be a dict, not a {type(headers).__name__}.")
    for name, value in headers.items():
        if not (isinstance(name, str) and _HEADER_NAME.fullmatch(name)):
            raise UsageError("The name of an MCP server's header must be one word, such as Authorization.")
        if not (isinstance(value, str) and value.isascii() and value.strip().isprintable()):
            raise UsageError(f"The header {name} of an MCP server must be one line of ASCII text.")
    return {name.lower(): value.strip() for name, value in headers.items()}


def _secrets_among(fields: Mapping[str, str]) -> list[str]:
    """Any long value may be one, whatever its name."""
    words = (value.rpartition(" ")[2] for value in fields.values())
    return [*secrets_in(fields), *(word for word in words if len(word) >= 8)]


async def _note_response(response: httpx2.Response) -> None:
    # Our answers to a server's own requests, which have no method, are sent in the same context.
    if (current := exchange.get()) and b'"method"' in b"".join(cast(Any, response.request.stream))[:100]:
        current.response = response


def _without_secrets(record: logging.LogRecord) -> bool:
    if current := exchange.get():
        text = logging.Formatter().format(record)
        record.msg, record.args, record.exc_info, record.exc_text = redacted(text, current.secrets), (), None, None
    return True


# These log whole URLs and messages.
for _name in ("httpx2", "httpcore2.http11", "mcp.client.streamable_http", "mcp.client.stdio"):
    logging.getLogger(_name).addFilter(_without_secrets)
