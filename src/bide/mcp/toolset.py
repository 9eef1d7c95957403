"""An MCP server's tools, as a toolset."""

import asyncio
import functools
import json
import logging
import os
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any
from weakref import WeakKeyDictionary

from mcp import types

from bide import Context, OutcomeUnknown, Tool, ToolError, Toolset, UsageError
from bide.helpers import redacted, resolved
from bide.mcp.connection import Connection, Failure, McpUnavailable
from bide.mcp.definitions import local_names, schema_to_check, schema_to_show
from bide.mcp.endpoints import Command, Url, checked_headers
from bide.mcp.pool import Headers, Pool
from bide.mcp.results import error_text, from_mcp
from bide.tools import Confirm

log = logging.getLogger("bide")
HeadersOf = Callable[[Context[Any]], Mapping[str, str] | Awaitable[Mapping[str, str]]]


class McpToolset(Toolset):
    """The tools of the server that `command` starts, or of the one at `url`. It connects when it is first used.

    Args:
        env: The command's variables. Of this process's it gets only a few, such as `PATH` and `HOME`.
        headers: For `url`: a dict, or a function of the context. Each set of headers has a connection of its own.
        confirm: Whether calls need approval: `True`, the names of some tools, or a predicate as for any tool.
        idempotent: `True`, or the names of the tools that may be sent again when a call is cut off.
        trust_hints: Also count as idempotent what the server marks as read-only or idempotent.
        timeout: Seconds for a call.
        connect_timeout: Seconds to connect, and again to list the tools.
        refresh_after: Seconds until the tools are listed again, if the server announces no change before.
        max_idle: How many unused connections to keep, if `headers` is a function.
    """

    refused_text = "Error: {error}"
    undelivered_text = "Error: the tool's server can't be reached, so the call was not made."
    cut_off_text = "Error: the tool's server gave no result."

    def __init__(
        self,
        *,
        command: str | os.PathLike[str] | None = None,
        args: Sequence[str | os.PathLike[str]] = (),
        env: Mapping[str, str] | None = None,
        cwd: str | os.PathLike[str] | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | HeadersOf | None = None,
        confirm: Confirm | Collection[str] = False,
        idempotent: bool | Collection[str] = False,
        trust_hints: bool = False,
        timeout: float | None = 300,
        connect_timeout: float = 60,
        refresh_after: float = 60,
        max_idle: int = 100,
    ) -> None:
        self._endpoint: Command | Url
        if command and not (url or headers):
            self._endpoint = Command(command, args, env or {}, cwd)
        elif url and not (command or args or env or cwd):
            self._endpoint = Url(url)
        else:
            raise UsageError("McpToolset takes a command, with args, env and cwd, or else a url, with headers.")
        if not (connect_timeout > 0 and refresh_after >= 0 and max_idle > 0):
            raise UsageError("connect_timeout and max_idle must be above 0, and refresh_after can't be below it.")
        self._headers = headers if callable(headers) else frozenset(checked_headers(headers or {}).items())
        self._confirm = confirm if callable(confirm) else _names("confirm", confirm)
        self._idempotent, self._trust_hints = _names("idempotent", idempotent), trust_hints
        self._timeout, self._connect_timeout, self._refresh_after = timeout, connect_timeout, refresh_after
        self._max_idle = max_idle if callable(headers) else None
        self._pools: dict[asyncio.AbstractEventLoop, Pool] = {}
        self._listed: WeakKeyDictionary[Connection, tuple[list[types.Tool], list[Tool]]] = WeakKeyDictionary()
        self._last_seen: dict[str, list[Tool]] = {}
        # Connections that list the same tool share one object.
        self._tool = functools.lru_cache(10_000)(self._make_tool)
        self._warn = functools.lru_cache(1000)(log.warning)
        self._build("mcp", "mcp", "", {}, False)  # Bad options are refused now, and not blamed on a server's tool.

    def __repr__(self) -> str:
        return f"<McpToolset {self._endpoint.label}>"

    async def get_tools(self, ctx: Context[Any]) -> list[Tool]:
        headers = await self._headers_of(ctx)
        if (tools := self._last_seen.get(ctx.run_id)) is not None:
            return tools
        for _ in range(2):
            with self._lend(headers, ctx) as connection:
                was_up = connection.is_up
                try:
                    return self._tools_of(connection, await connection.list_tools(self._refresh_after))
                except Failure as failure:
                    problem = str(failure)
                    if not (was_up and connection.retired):
                        break
        raise McpUnavailable(f"The MCP server {self._endpoint.label} is unavailable: {problem}.")

    async def close(self) -> None:
        """Close this event loop's connections once their calls have ended. It connects again if it is used again."""
        pool = self._pools.get(asyncio.get_running_loop())
        connections = list(pool.all) if pool else []
        # A run whose call is let finish must not start the server again only to write its answer.
        self._last_seen = {
            run_id: self._listed[each][1] for each in connections if each in self._listed for run_id in each.users
        }
        for connection in connections:
            connection.retire()
        if connections:
            await asyncio.wait([connection.task for connection in connections])

    async def _call(self, name: str, arguments: dict[str, Any], idempotent: bool, ctx: Context[Any]) -> Any:
        headers, was_sent = await self._headers_of(ctx), False
        self._last_seen.pop(ctx.run_id, None)
        for _ in range(2):
            with self._lend(headers, ctx) as connection:
                was_up = connection.is_up
                try:
                    result = await connection.call(name, arguments)
                except Failure as failure:
                    fate, problem = failure.fate, str(failure)
                else:
                    if result.is_error:
                        raise ToolError(redacted(error_text(result), connection.secrets) or self.cut_off_text)
                    return from_mcp(result)
            if fate == "refused":
                raise ToolError(self.refused_text.format(error=problem))
            if fate == "unknown" and not idempotent:
                raise OutcomeUnknown(
                    f"{name} got no result from the MCP server {self._endpoint.label}: {problem}. "
                    "It may have taken effect."
                )
            was_sent |= fate == "unknown"
            if not (was_up or was_sent):
                break
        log.warning("Tool %r of MCP server %s failed: %s.", name, self._endpoint.label, problem)
        raise ToolError(self.cut_off_text if was_sent else self.undelivered_text)

    async def _headers_of(self, ctx: Context[Any]) -> Headers:
        if not callable(self._headers):
            return self._headers
        return frozenset(checked_headers(await resolved(self._headers(ctx))).items())

    def _lend(self, headers: Headers, ctx: Context[Any]) -> AbstractContextManager[Connection]:
        loop = asyncio.get_running_loop()
        if loop not in self._pools:
            connect = functools.partial(Connection, self._endpoint, timeout=self._connect_timeout)
            self._pools[loop] = Pool(connect, self._max_idle, on_empty=lambda: self._pools.pop(loop))
        return self._pools[loop].lend(headers, ctx.run_id)

    def _tools_of(self, connection: Connection, definitions: list[types.Tool]) -> list[Tool]:
        known, tools = self._listed.get(connection, (None, []))
        if known is not definitions:
            by_name = {definition.name: definition for definition in definitions}
            names = local_names(by_name)
            made = (self._tool(local, by_name[name].model_dump_json()) for name, local in names.items())
            self._listed[connection] = definitions, (tools := [each for each in made if each])
            if isinstance(self._confirm, frozenset) and (strays := self._confirm - {*names, *names.values()}):
                self._warn("MCP server %s has no tool %r, which confirm names.", self._endpoint.label, min(strays))
        return tools

    def _make_tool(self, local_name: str, definition: str) -> Tool | None:
        given = json.loads(definition)
        hints = given["annotations"] or {}
        is_hinted = bool(hints.get("read_only_hint") or hints.get("idempotent_hint"))
        try:
            return self._build(local_name, given["name"], given["description"] or "", given["input_schema"], is_hinted)
        except (ValueError, TypeError, AttributeError, RecursionError) as error:  # A schema may hold anything.
            log.warning("Tool %r of MCP server %s is left out: %s", given["name"], self._endpoint.label, error)
            return None

    def _build(self, local_name: str, name: str, description: str, schema: dict[str, Any], is_hinted: bool) -> Tool:
        def selects(option: Any) -> Any:
            return not option.isdisjoint([name, local_name]) if isinstance(option, frozenset) else option

        idempotent = selects(self._idempotent) or (self._trust_hints and is_hinted)

        async def call(bide_arguments: dict[str, Any], ctx: Context[Any]) -> Any:
            return await self._call(name, bide_arguments, idempotent, ctx)

        made = Tool.from_schema(
            local_name,
            description or name,
            schema_to_check(schema),
            call,
            confirm=selects(self._confirm),
            idempotent=idempotent,
            timeout=self._timeout,
        )
        made.schema = schema_to_show(schema)
        return made


def _names(option: str, value: bool | Collection[str]) -> bool | frozenset[str]:
    if isinstance(value, str) or not isinstance(value, bool | Collection):
        raise UsageError(f"{option} is True, False or a list of tool names, not {value!r:.100}.")
    return value if isinstance(value, bool) else frozenset(value)
