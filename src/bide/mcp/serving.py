"""An agent as an MCP server's tool."""

import asyncio
import contextlib
import functools
import hmac
import logging
import os
import secrets
import shlex
import socket
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from importlib.metadata import version
from typing import Any, TextIO, cast

import anyio
from mcp import MCPError, stdio_server, types
from mcp.server import Server, ServerRequestContext

from bide import Result, Run, Runner, RunNotFound, UsageError
from bide.helpers import as_object, in_thread, schema_problem, with_digest
from bide.mcp.definitions import local_names
from bide.mcp.results import to_mcp
from bide.stores import SQLiteStore

log = logging.getLogger("bide")
_RUN_PREFIX = "mcp-"
_RUN_ID = {"type": "object", "properties": {"run_id": {"type": "string"}}, "required": ["run_id"]}


class McpServer:
    """Offers a runner's root as a tool, and a second tool that reads a run's result.

    Each call is a run in a new session. No tool answers a pause, so the calling model can't approve its own request.
    """

    default_description = "Give a task to {agent}, and get its result."
    result_description = "Get the result of a run of {tool} that had not finished. It changes nothing."
    paused_text = (
        "Run {run_id} is not finished. It waits for a person:\n{questions}\n"
        "You can't answer this, and must not start the task again. Tell the user. {how}\n"
        "Afterwards, call {result_tool} with this run_id."
    )
    stopped_text = "Run {run_id} is {status}, and may have done part of its work. {how}"
    running_text = "Run {run_id} is still running. Call {result_tool} again later."
    abandoned_text = "Run {run_id} was abandoned, and may have done part of its work."
    unknown_run_text = "There is no such run."
    invalid_text = "Invalid arguments: {problem}"
    by_command_text = "A person can continue it in their own terminal, with: {command}"
    by_application_text = "A person can continue it in the application that runs this server."

    def __init__(self, runner: Runner) -> None:
        root = runner.root
        self._runner, self._runs = runner, set[Run]()
        self._schema, self._is_wrapped = as_object(root.input_schema(), "request")
        self._tool = name = local_names([root.name])[root.name]
        self._result_tool = f"{name}_result" if len(name) <= 57 else with_digest(f"result_{name}", name)
        self.server: Server[Any] = Server(
            root.name, version=version("bide"), on_list_tools=self._list_tools, on_call_tool=self._call_tool
        )
        """The `mcp` package's server, for a transport of your own."""

    async def serve_stdio(self) -> None:
        """Serve until standard input ends. Whatever else this process prints goes to standard error, for good."""
        source, sink = reserve_stdio()

        async def serve() -> None:
            async with stdio_server(cast(Any, _lines_of(source)), anyio.wrap_file(sink)) as (incoming, outgoing):
                await self.server.run(incoming, outgoing, self.server.create_initialization_options())

        scope = anyio.CancelScope()
        await self._serve(_within(scope, serve()), scope.cancel)

    async def serve_http(self, port: int, token: str, on_ready: Callable[[str], object] = lambda url: None) -> None:
        """Serve on loopback, until cancelled, to clients that send this bearer token. Port 0 picks a free one."""
        import uvicorn

        class Embedded(uvicorn.Server):
            @contextlib.contextmanager
            def capture_signals(self) -> Iterator[None]:
                yield

        if len(token) < 16 or not (token.isascii() and token.isprintable()) or " " in token:
            raise UsageError("The token must be 16 or more ASCII characters, with no spaces.")
        app = _requiring(token, self.server.streamable_http_app())
        http = Embedded(uvicorn.Config(app, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=2))
        with socket.create_server(("127.0.0.1", port)) as listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            on_ready(f"http://127.0.0.1:{listener.getsockname()[1]}/mcp")
            await self._serve(http.serve([listener]), lambda: setattr(http, "should_exit", True))

    async def _serve(self, work: Coroutine[Any, Any, None], stop: Callable[[], None]) -> None:
        """A cancellation first stops the runs at a safe point, while their callers can still be told."""
        serving = asyncio.create_task(work)
        try:
            await asyncio.shield(serving)
        finally:
            try:
                await asyncio.gather(*(run.cancel() for run in self._runs))
            finally:
                stop()
                await asyncio.wait([serving])

    async def _list_tools(self, ctx: ServerRequestContext[Any], params: Any) -> types.ListToolsResult:
        root = self._runner.root
        description = root.description or self.default_description.format(agent=root.name)
        reader = types.Tool(
            name=self._result_tool,
            description=self.result_description.format(tool=self._tool),
            input_schema=_RUN_ID,
            annotations=types.ToolAnnotations(read_only_hint=True),
        )
        starter = types.Tool(name=self._tool, description=description, input_schema=self._schema)
        return types.ListToolsResult(tools=[starter, reader])

    async def _call_tool(
        self, ctx: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if params.name not in (self._tool, self._result_tool):
            raise MCPError(types.INVALID_PARAMS, f"Unknown tool: {params.name}")
        arguments = params.arguments or {}
        if problem := schema_problem(self._schema if params.name == self._tool else _RUN_ID, arguments):
            return _text(self.invalid_text.format(problem=problem), is_error=True)
        if params.name == self._result_tool:
            return await self._read(arguments["run_id"])
        try:
            input = arguments["request"] if self._is_wrapped else arguments
            run = self._runner.run(input, run_id=_RUN_PREFIX + secrets.token_hex(8))
            return self._report(await self._execute(run, ctx))
        except UsageError as error:  # A validator of its input type has refused.
            return _text(self.invalid_text.format(problem=error), is_error=True)

    async def _execute(self, run: Run, ctx: ServerRequestContext[Any]) -> Result:
        self._runs.add(run)
        try:
            count = 0
            async for event in run:
                if event.type in ("run_start", "model_start", "tool_start", "node_start"):
                    # It keeps a client's timeout from running out, and names the run.
                    await ctx.session.report_progress(count := count + 1, message=f"{run.run_id}: {event.type}")
            return await run
        except Exception as error:
            with contextlib.suppress(RunNotFound):
                result = await self._runner.get(run.run_id)
                log.warning("Run %s failed", run.run_id, exc_info=error)
                return result
            raise
        finally:
            with anyio.CancelScope(shield=True):
                if await run.cancel() != "finished":
                    log.warning("Run %s was stopped, since its caller left. %s", run.run_id, self._how(run.run_id))
            self._runs.remove(run)

    async def _read(self, run_id: str) -> types.CallToolResult:
        """The store may hold runs that are none of a client's business."""
        with contextlib.suppress(RunNotFound, UsageError):
            if run_id.startswith(_RUN_PREFIX) and (await self._runner.info(run_id)).root == self._runner.root.name:
                return self._report(await self._runner.get(run_id))
        return _text(self.unknown_run_text, is_error=True)

    def _report(self, result: Result) -> types.CallToolResult:
        if result.status == "completed":
            report = to_mcp(result.output)
        else:
            # An error's message may hold anything, so it stays in the log and the store.
            texts = {"paused": self.paused_text, "running": self.running_text, "abandoned": self.abandoned_text}
            text = texts.get(result.status, self.stopped_text).format(
                run_id=result.run_id,
                status=result.status,
                questions="\n".join(f"- {interrupt.info}" for interrupt in result.interrupts),
                how=self._how(result.run_id),
                result_tool=self._result_tool,
            )
            report = _text(text, is_error=result.status not in ("paused", "running"))
        report.meta = {"bide/run_id": result.run_id, "bide/status": result.status}
        return report

    def _how(self, run_id: str) -> str:
        """The command asks the person in place. With `--approve`, a model that has a shell could just run it."""
        store = self._runner.store
        if not (isinstance(store, SQLiteStore) and self._runner.target):
            return self.by_application_text
        tenant = ["--tenant", store.tenant] if store.tenant else []
        command = shlex.join(["bide", "resume", run_id, "--store", f"sqlite:///{store.path}", *tenant])
        return self.by_command_text.format(command=command)


@functools.cache
def reserve_stdio() -> tuple[TextIO, TextIO]:
    """Standard input and output, for the protocol alone. Other code, and any child, gets nothing and standard error."""
    sys.stdout.flush()
    source = os.fdopen(os.dup(0), encoding="utf-8", errors="replace", closefd=False)
    sink = os.fdopen(os.dup(1), "w", encoding="utf-8", newline="\n", closefd=False)
    with open(os.devnull) as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return source, sink


async def _lines_of(source: TextIO) -> AsyncIterator[str]:
    """The `mcp` package's own reader can't be cancelled until the next line comes."""
    while line := await in_thread(source.readline, abandon=lambda thread: True):
        yield line


async def _within(scope: anyio.CancelScope, work: Coroutine[Any, Any, None]) -> None:
    with scope:
        await work


def _requiring(token: str, app: Any) -> Any:
    async def guarded(scope: Any, receive: Any, send: Any) -> None:
        scheme, _, given = dict(scope.get("headers", ())).get(b"authorization", b"").partition(b" ")
        is_known = scheme.lower() == b"bearer" and hmac.compare_digest(given, token.encode())
        # A GET opens a stream for news, of which there is none, and would hold up a shutdown.
        if scope["type"] == "lifespan" or (is_known and scope["method"] != "GET"):
            await app(scope, receive, send)
        else:
            status, header = (405, (b"allow", b"POST, DELETE")) if is_known else (401, (b"www-authenticate", b"Bearer"))
            await send({"type": "http.response.start", "status": status, "headers": [header]})
            await send({"type": "http.response.body"})

    return guarded


def _text(text: str, is_error: bool) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=is_error)
