"""Tools that are known only while a run goes."""

import hashlib
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from typing import Any

from bide.context import Context
from bide.errors import UsageError
from bide.functions import resolved
from bide.tools.base import Confirm, Tool, tool

Tools = Sequence[Tool | Callable[..., Any]]
Selection = Collection[str] | Callable[[Tool, Context[Any]], bool]


class Toolset:
    """Gives tools before each model call. Pass a function of the context, or subclass it and write `get_tools`.

    The context is read-only. Return the same `Tool` objects each time, since a new one must be prepared anew.
    """

    def __init__(self, get_tools: Callable[[Context[Any]], Tools | Awaitable[Tools]]) -> None:
        self._get_tools = get_tools

    async def get_tools(self, ctx: Context[Any]) -> Tools:
        tools: Tools = await resolved(self._get_tools(ctx))
        return tools

    async def close(self) -> None:
        """Free what it holds on this event loop. It may be used again afterwards."""

    def filtered(self, keep: Selection) -> "Toolset":
        """Only the tools with these names, or those for which `keep(tool, ctx)` is true."""
        selects = _selector(keep)
        return _Derived(self, lambda each, ctx: {} if selects(each, ctx) else None)

    def prefixed(self, prefix: str) -> "Toolset":
        """Its tools under the names `prefix_name`. One that gets too long is cut, and ends in a digest."""

        def renamed(each: Tool, ctx: Context[Any]) -> dict[str, Any]:
            name = f"{prefix.removesuffix('_')}_{each.name}"
            return {"name": name if len(name) <= 64 else with_digest(name, name)}

        return _Derived(self, renamed)

    def confirmed(self, confirm: Confirm = True, only: Selection | None = None) -> "Toolset":
        """Its tools, or `only` some of them, with this `confirm` in place of their own."""
        selects = _selector(only)
        return _Derived(self, lambda each, ctx: {"confirm": confirm} if selects(each, ctx) else {})


def with_digest(name: str, original: str) -> str:
    """A tool name of at most 64 characters, which differs for each `original`."""
    return f"{name[:55]}_{hashlib.sha256(original.encode()).hexdigest()[:8]}"


def _selector(selection: Selection | None) -> Callable[[Tool, Context[Any]], bool]:
    if isinstance(selection, str):
        raise UsageError(f"Give a list of tool names, such as [{selection!r}], or a function of (tool, ctx).")
    if callable(selection):
        return selection
    names = None if selection is None else frozenset(selection)
    return lambda each, ctx: names is None or each.name in names


def as_tool(given: Tool | Callable[..., Any]) -> Tool:
    if hasattr(given, "as_tool"):
        raise UsageError(f"{given!r} is an agent. Pass its .as_tool() as a tool, or list it in sub_agents.")
    made = given if isinstance(given, Tool) else tool(given)
    made.prepare()
    return made


async def tools_of(toolset: Toolset, ctx: Context[Any]) -> list[Tool]:
    given = await toolset.get_tools(ctx)
    if not isinstance(given, Iterable) or isinstance(given, str):
        raise UsageError(f"A toolset must give a list of tools, not {given!r:.100}.")
    return [as_tool(each) for each in given]


class _Derived(Toolset):
    """`options` gives a tool's new options, or None to leave it out."""

    def __init__(self, source: Toolset, options: Callable[[Tool, Context[Any]], dict[str, Any] | None]) -> None:
        self._source, self._options = source, options
        self._copies: dict[str, tuple[Tool, dict[str, Any], Tool]] = {}

    async def get_tools(self, ctx: Context[Any]) -> Tools:
        tools = []
        for each in await tools_of(self._source, ctx):
            if options := self._options(each, ctx):
                if self._copies.get(each.name, ())[:2] != (each, options):
                    self._copies[each.name] = each, options, tool(each, **options)
                tools.append(self._copies[each.name][2])
            elif options is not None:
                tools.append(each)
        return tools

    async def close(self) -> None:
        await self._source.close()
