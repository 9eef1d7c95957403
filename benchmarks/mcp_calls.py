"""Tool calls a second through an agent with an `McpToolset`, and through the bare `mcp` client."""

import asyncio
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import AsyncExitStack

from mcp import Client, StdioServerParameters
from mcp.server.mcpserver import MCPServer

from bide import Agent, Message, Runner, ToolCall
from bide.mcp import McpToolset

CALLS, TURNS, ROUNDS = 400, 20, 3
ARGUMENTS = {"a": 1, "b": 2}


async def add(a: int, b: int) -> int:
    return a + b


class Adding:
    """A model that takes no time."""

    async def generate(self, messages, **options) -> Message:
        return Message.assistant(ToolCall("add", ARGUMENTS) if len(messages) < 2 * TURNS else "Done.")


async def rate(run, concurrency: int) -> tuple[float, float]:
    """Calls a second, and this process's CPU for each, in milliseconds."""
    start, cpu = time.perf_counter(), time.process_time()
    for _ in range(CALLS // TURNS // concurrency):
        await asyncio.gather(*(run() for _ in range(concurrency)))
    return CALLS / (time.perf_counter() - start), (time.process_time() - cpu) * 1000 / CALLS


async def compare(name: str, server: StdioServerParameters | str, toolset: McpToolset) -> None:
    async with AsyncExitStack() as stack:
        client = await stack.enter_async_context(Client(server, validate_tool_results=False))
        folder = stack.enter_context(tempfile.TemporaryDirectory())

        async def bare() -> None:
            for _ in range(TURNS):
                await client.call_tool("add", ARGUMENTS)

        runs = [bare]
        for store in ("memory", f"sqlite:///{folder}/runs.db"):
            agent = Agent("adder", model=Adding(), tools=[toolset], max_turns=TURNS + 1)
            runner = await stack.enter_async_context(Runner(agent, store=store, stream=False))

            async def through_bide(runner: Runner = runner) -> None:
                assert [message.text for message in (await runner.run("Add.")).messages].count("3") == TURNS

            runs.append(through_bide)
        for concurrency in (1, 20):
            rounds = [[await rate(run, concurrency) for run in runs] for _ in range(ROUNDS)]
            medians = (map(statistics.median, zip(*column, strict=True)) for column in zip(*rounds, strict=True))
            cells = (f"{calls:,.0f} ({cpu:.1f} ms)" for calls, cpu in medians)
            print(f"| {name} | {concurrency} | {' | '.join(cells)} |", flush=True)


async def main() -> None:
    print("| transport | at once | bare client | bide, memory | bide, SQLite |")
    command = {"command": sys.executable, "args": [__file__, "stdio"]}
    await compare("stdio", StdioServerParameters(**command), McpToolset(**command))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        with subprocess.Popen([sys.executable, __file__, str(listener.fileno())], pass_fds=[listener.fileno()]) as http:
            try:
                await compare("HTTP", url, McpToolset(url=url))
            finally:
                http.kill()


def serve(where: str) -> None:
    import uvicorn

    server = MCPServer("adder", log_level="ERROR")
    server.add_tool(add)
    if where == "stdio":
        server.run()
    else:
        config = uvicorn.Config(server.streamable_http_app(), log_level="error")
        uvicorn.Server(config).run([socket.socket(fileno=int(where))])


if __name__ == "__main__":
    serve(sys.argv[1]) if sys.argv[1:] else asyncio.run(main())
