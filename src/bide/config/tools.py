"""The entries of `tools`. Some of ADK's tools are middleware or settings here."""

import json
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from bide import Context, Middleware, Model, Settings, Tool, ToolCall, Toolset, tool
from bide.config import formats
from bide.config.permissions import Permissions
from bide.config.places import Place
from bide.config.reading import guessed
from bide.config.registry import is_function, make, makes
from bide.tools import ask_user, exit_loop

if TYPE_CHECKING:
    from bide.config.loading import Loader

Piece = Tool | Toolset | Middleware | Settings

_READY: dict[str, Piece] = {
    "exit_loop": exit_loop,
    "ask_user": ask_user,
    "google_search": Settings(server_tools=["web_search"]),
    "url_context": Settings(server_tools=["web_fetch"]),
    "google_maps_grounding": Settings(server_tools=[{"googleMaps": {}}]),
    "web_search": Settings(server_tools=["web_search"]),
    "web_fetch": Settings(server_tools=["web_fetch"]),
    "code_execution": Settings(server_tools=["code_execution"]),
}
_EXAMPLES_INTRODUCTION = "Here are examples of what a user may say, and how to respond."


def pieces_of(entry: formats.ToolEntry, place: Place, loader: "Loader", model: Model | None) -> list[Piece]:
    first, *rest = _pieces(entry, place, loader, model)
    if entry.confirm and not isinstance(first, Tool | Toolset):
        raise (place / "confirm").error(f"bide doesn't run {entry.name}, so it can't ask first.")
    if entry.confirm:
        first = tool(first, confirm=True) if isinstance(first, Tool) else first.confirmed()  # type: ignore[union-attr]
    return [first, *rest]


def _pieces(entry: formats.ToolEntry, place: Place, loader: "Loader", model: Model | None) -> list[Piece]:
    kind = formats.TOOL_ARGS.get(loader.built_in_name(entry.name))
    inner = place / "args"
    match args := kind and kind.read(entry.args, inner):
        case formats.AgentToolArgs():
            agent = loader.referenced(args.agent, inner / "agent", model)
            # ADK needs no description, but a tool does.
            described = agent if agent.description else agent.copy(description=agent.name)
            with (inner / "agent").blamed():
                is_answer = args.skip_summarization or args.agent.skip_summarization
                return [tool(described.as_tool(), return_directly=is_answer)]
        case formats.LongRunningArgs():
            started = single_tool(args.func.name, {}, inner / "func", inner, loader)
            return [started, _AwaitsResult(started.name)]
        case formats.ExampleArgs():
            text = "\n\n".join([_EXAMPLES_INTRODUCTION, *map(_example_text, args.examples)])
            return [Middleware(instruction=lambda ctx: text)]
        case formats.McpArgs():
            return [_mcp_toolset(args, inner, loader.permissions)]
    return [_named(entry.name, entry.args, place / "name", inner, loader)]


def single_tool(name: str, args: dict[str, Any], place: Place, args_place: Place, loader: "Loader") -> Tool:
    if not isinstance(found := _named(name, args, place, args_place, loader), Tool):
        raise place.error(f"{name!r} is not a single tool that bide runs.")
    return found


def _named(name: str, args: dict[str, Any], place: Place, args_place: Place, loader: "Loader") -> Piece:
    def fits(value: Any) -> bool:
        return isinstance(value, Tool | Toolset) or is_function(value) or makes(value, Tool, Toolset)

    built_in = [*_READY, *formats.TOOL_ARGS]
    found = _READY.get(loader.built_in_name(name)) or loader.registry.get(name, place, "a tool", fits, built_in)
    with place.blamed():
        if makes(found, Tool, Toolset):
            found = make(found, args, args_place)  # type: ignore[arg-type]
        elif args:
            raise args_place.error(f"{name!r} takes no args. Those are for a class, or a function `-> Tool`.")
        if isinstance(found, Tool):
            found.prepare()
        return found if isinstance(found, Piece) else tool(found)


class _AwaitsResult(Middleware):
    """The tool only starts some work. The run then pauses, and the answer is the call's result."""

    changes_output = False

    def __init__(self, name: str) -> None:
        self._name = name

    async def wrap_tool(self, ctx: Context, call: ToolCall, call_next: Callable[[ToolCall], Awaitable[Any]]) -> Any:
        result = await call_next(call)
        if call.name != self._name:
            return result
        return ctx.interrupt({"tool": call.name, "args": call.arguments, "started": result})


def _example_text(example: formats.Example) -> str:
    turns = [("user", example.input), *((content.role or "model", content) for content in example.output)]
    return "\n".join(
        f"[{role}] {part.text or json.dumps(guessed(part.model_dump(exclude_defaults=True)), ensure_ascii=False)}"
        for role, content in turns
        for part in content.parts
    )


def _mcp_toolset(args: formats.McpArgs, place: Place, permissions: Permissions) -> Toolset:
    args.one_of(place, "stdio_connection_params", "stdio_server_params", "streamable_http_connection_params")
    if stdio := args.stdio_connection_params:
        options = _command(stdio.server_params, place / "stdio_connection_params" / "server_params", permissions)
        options["connect_timeout"] = stdio.timeout
    elif http := args.streamable_http_connection_params:
        options = _address(http, place / "streamable_http_connection_params", permissions)
    else:
        assert args.stdio_server_params
        options = _command(args.stdio_server_params, place / "stdio_server_params", permissions)
    try:
        from bide.mcp import McpToolset
    except ImportError as error:
        raise place.error(str(error)) from None
    with place.blamed():
        toolset: Toolset = McpToolset(**{key: value for key, value in options.items() if value is not None})
    toolset = toolset.filtered(args.tool_filter) if args.tool_filter else toolset
    return toolset.prefixed(args.tool_name_prefix) if args.tool_name_prefix else toolset


def _command(server: formats.ServerParams, place: Place, permissions: Permissions) -> dict[str, Any]:
    permissions.to_start([server.command, *server.args], place / "command")
    for name in server.env:  # PATH or NODE_OPTIONS would change what an allowed command runs.
        permissions.to_use(name, place / "env" / name)
    return {
        "command": server.command,
        "args": [permissions.expanded(text, place / "args" / index) for index, text in enumerate(server.args)],
        "env": {name: permissions.expanded(text, place / "env" / name) for name, text in server.env.items()},
        "cwd": str((place / "cwd").path_to(server.cwd).resolve()),
    }


def _address(http: formats.HttpConnection, place: Place, permissions: Permissions) -> dict[str, Any]:
    permissions.to_reach(http.url, place / "url")
    return {
        "url": permissions.expanded(http.url, place / "url"),
        "headers": {name: permissions.expanded(text, place / "headers" / name) for name, text in http.headers.items()},
        "connect_timeout": http.timeout,
        "timeout": http.sse_read_timeout,
    }
