"""A real MCP server. As a script it speaks over stdio, and logs its process id and its calls to files."""

import asyncio
import os
import sys
from collections.abc import Callable
from pathlib import Path

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations


def append(path: Path, line: object) -> None:
    with path.open("a") as file:
        file.write(f"{line}\n")


def build(folder: Path, die: Callable[[], None]) -> MCPServer:
    server = MCPServer("shop", log_level="ERROR")

    @server.tool()
    async def add(a: int, b: int) -> int:
        """Add two numbers."""
        append(folder / "calls", "add")
        return a + b

    @server.tool()
    async def hold() -> str:
        append(folder / "calls", "hold")
        while not (folder / "go").exists():
            await asyncio.sleep(0.01)
        return "held"

    @server.tool(annotations=ToolAnnotations(read_only_hint=True))
    async def die_once() -> str:
        append(folder / "calls", "die_once")
        if not (folder / "died").exists():
            (folder / "died").touch()
            die()
            await asyncio.Event().wait()
        return "alive"

    @server.tool()
    async def environment() -> list[str]:
        return sorted(os.environ)

    @server.tool()
    async def whoami(ctx: Context, fail: bool = False) -> str:
        token = ctx.request_context.request.headers["authorization"]
        if fail:
            raise ToolError(f"{token} has expired")
        return token[-3:]

    @server.tool()
    async def grow(ctx: Context) -> str:
        server.add_tool(lambda: "new", name="grown")
        await ctx.notify_tools_changed()
        if ctx.request_context.protocol_version < "2026":
            await ctx.session.send_tool_list_changed()
        return "grew"

    return server


if __name__ == "__main__":
    here = Path(sys.argv[1])
    append(here / "pids", os.getpid())
    build(here, lambda: os._exit(1)).run()
