"""Servers for the tests, over both transports."""

import asyncio
import json
import os
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import uvicorn
from mcp import types
from mcp.server import Server

from bide import Agent, Runner, ToolCall, Toolset
from bide.mcp import McpToolset
from tests.mcp_tools.server import build
from tests.support import results_seen, scripted

PATIENCE = 30
ADD = ToolCall("add", {"a": 1, "b": 2})


async def until(condition: Callable[[], Any]) -> None:
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.005)


def caller(toolset: Toolset, *calls: ToolCall) -> Agent:
    return scripted(*calls, "Done.", tools=[toolset])


async def told(toolset: Toolset, *calls: ToolCall, **options: Any) -> list[str]:
    """What a model is told of these calls, in a run that leaves the toolset open."""
    agent = caller(toolset, *calls)
    result = await Runner(agent, store="memory").run("Go.", **options)
    assert result.status == "completed", result.interrupts
    return results_seen(agent)


class Shop:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def lines(self, name: str) -> list[str]:
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []

    @property
    def calls(self) -> list[str]:
        return self.lines("calls")

    def let_go(self) -> None:
        (self.folder / "go").touch()


class StdioShop(Shop):
    def toolset(self, **options: Any) -> McpToolset:
        script = Path(__file__).with_name("server.py")
        return McpToolset(command=sys.executable, args=[script, self.folder], **options)

    @property
    def alive(self) -> list[int]:
        return [pid for pid in map(int, self.lines("pids")) if _exists(pid)]

    async def restart(self) -> None:
        [pid] = self.alive
        os.kill(pid, 9)
        await until(lambda: not self.alive)


def _exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


class HttpShop(Shop):
    """In a thread. With `sessions` it speaks only the older protocol. `statuses` are what a gateway says to methods."""

    def __init__(self, folder: Path, sessions: bool = False, server: Server | None = None) -> None:
        super().__init__(folder)
        self.methods: list[str] = []
        self.statuses = {"server/discover": 400} if sessions else {}
        self._given, self._port = server, 0
        self.start()

    def toolset(self, **options: Any) -> McpToolset:
        return McpToolset(**{"url": self.url} | options)

    def start(self) -> None:
        listener = socket.create_server(("127.0.0.1", self._port))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self._port}/mcp"
        self._app = (self._given or build(self.folder, self._hang_up)).streamable_http_app()
        config = uvicorn.Config(self._gateway, interface="asgi3", log_config=None, log_level="critical", ws="none")
        self._http, ready = uvicorn.Server(config), threading.Event()

        async def main_loop() -> None:
            self._loop, self._stopping = asyncio.get_running_loop(), asyncio.Event()
            ready.set()
            await self._stopping.wait()
            self._http.servers[0].close()
            self._hang_up()
            await asyncio.gather(*self._http.server_state.tasks, return_exceptions=True)

        self._http.main_loop = main_loop
        self._thread = threading.Thread(target=self._http.run, args=([listener],), daemon=True)
        self._thread.start()
        assert ready.wait(PATIENCE)

    def stop(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stopping.set)
            self._thread.join()

    async def restart(self) -> None:
        self.stop()
        self.start()

    def _hang_up(self) -> None:
        for connection in list(self._http.server_state.connections):
            connection.transport.abort()
        for task in self._http.server_state.tasks:
            task.cancel()

    async def _gateway(self, scope: Any, receive: Any, send: Any) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        held = [await receive()]
        while held[-1].get("more_body"):
            held.append(await receive())
        self.methods.append(
            method := json.loads(b"".join(part.get("body", b"") for part in held) or "{}").get("method")
        )

        async def again() -> Any:
            return held.pop(0) if held else await receive()

        if method not in self.statuses:
            return await self._app(scope, again, send)
        await send({"type": "http.response.start", "status": self.statuses[method]})
        await send({"type": "http.response.body"})


def plain_server(pages: list[list[dict[str, Any]]], result: Callable[[str, Any], dict[str, Any]]) -> Server:
    """It lists these entries as they are, valid or not."""

    async def list_tools(ctx: Any, params: Any) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[])

    async def paging(ctx: Any, call_next: Any) -> Any:
        reply = await call_next(ctx)
        if ctx.method != "tools/list":
            return reply
        page = int((ctx.params or {}).get("cursor") or 0)
        return reply | {"tools": pages[page]} | ({"nextCursor": str(page + 1)} if page + 1 < len(pages) else {})

    async def call_tool(ctx: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
        return types.CallToolResult.model_validate({"content": []} | result(params.name, params.arguments))

    server = Server("plain", on_list_tools=list_tools, on_call_tool=call_tool, get_tool_input_schema=lambda name: None)
    server.middleware.append(paging)
    return server
