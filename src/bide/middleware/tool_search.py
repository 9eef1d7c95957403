"""Hiding many tools until the model looks for them."""

import re
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from pydantic import Field

from bide import Context, Middleware, ModelRequest, Tool, Toolset, UsageError, tool

Tools = Sequence[Tool | Toolset | Callable[..., Any]]
_NAME_PART = re.compile(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*|\d+")


class ToolSearch(Middleware):
    """Tells the model only the names of these tools. Those that it finds with `tool_search` it can then call.

    Args:
        tools: Functions, `Tool`s and `Toolset`s. Don't also give them to the agent.
        native: Whether to leave the search to the provider. One that has no tool search is sent all the tools.
    """

    changes_output = False
    names_text = "These tools can be called once you have loaded them with `tool_search`: {names}"
    description = (
        "Load tools, so that you can call them from your next reply on. `query` is either keywords, of which one "
        "written as +word must match, or select:name,name for tools whose names you know."
    )

    def __init__(self, tools: Tools, *, native: bool = False) -> None:
        if not isinstance(tools, Sequence) or isinstance(tools, str):
            raise UsageError("ToolSearch takes a list of tools and toolsets.")
        self._pool, self._native = _Pool(tools, deferred=native), native
        search = tool(self._search, name="tool_search", description=self.description, replayed=True)
        self.tools = [self._pool] if native else [search, self._pool]

    async def before_model(self, ctx: Context[Any], request: ModelRequest) -> ModelRequest | None:
        if self._native or not (names := [each.name for each in await self._pool.get_tools(ctx)]):
            return None
        hidden = set(names).difference(ctx.state.get(ctx.conversation_key("found_tools"), ()))
        return request.replace(
            instruction=f"{request.instruction}\n\n{self.names_text.format(names=', '.join(names))}".lstrip(),
            tools=[each for each in request.tools if each.name not in hidden],
        )

    async def _search(
        self, ctx: Context[Any], query: str, max_results: Annotated[int, Field(ge=1)] = 5
    ) -> dict[str, list[str]]:
        matches = _matches(await self._pool.get_tools(ctx), query.strip(), max_results)
        await ctx.update(ctx.conversation_key("found_tools"), lambda found: list(dict.fromkeys(found + matches)), [])
        return {"matches": matches}


class _Pool(Toolset):
    def __init__(self, tools: Tools, deferred: bool) -> None:
        self._toolsets = [each for each in tools if isinstance(each, Toolset)]
        self._deferred = deferred
        self._own = [self._made(each) for each in tools if not isinstance(each, Toolset)]
        self._lent: dict[str, tuple[object, Tool]] = {}

    async def get_tools(self, ctx: Context[Any]) -> list[Tool]:
        tools = list(self._own)
        for toolset in self._toolsets:
            for given in await toolset.get_tools(ctx):
                # A model encodes each Tool object only once.
                name = getattr(given, "name", None) or getattr(given, "__name__", "")
                if name not in self._lent or self._lent[name][0] is not given:
                    self._lent[name] = given, self._made(given)
                tools.append(self._lent[name][1])
        return tools

    def _made(self, given: Tool | Callable[..., Any]) -> Tool:
        if hasattr(given, "as_tool"):
            raise UsageError(f"{given!r} is an agent. Pass its .as_tool().")
        return tool(given, deferred=self._deferred)

    async def close(self) -> None:
        for toolset in self._toolsets:
            await toolset.close()


def _matches(tools: Sequence[Tool], query: str, limit: int) -> list[str]:
    if query.startswith("select:"):
        known = {each.name for each in tools}
        wanted = (name.strip() for name in query.removeprefix("select:").split(","))
        return [name for name in dict.fromkeys(wanted) if name in known]
    words = [(word.removeprefix("+"), word.startswith("+")) for word in query.lower().split() if word != "+"]
    ranked = []
    for each in tools:
        scores = [(_score(word, each), is_required) for word, is_required in words]
        if all(score for score, is_required in scores if is_required) and (total := sum(s for s, _ in scores)):
            ranked.append((-total, each.name))
    return [name for _, name in sorted(ranked)[:limit]]


def _score(word: str, candidate: Tool) -> int:
    if word not in candidate.name.lower():
        return 2 if word in candidate.description.lower() else 0
    parts = [part.lower() for part in _NAME_PART.findall(candidate.name)]
    return 10 if word in parts else 5 if any(word in part for part in parts) else 3
