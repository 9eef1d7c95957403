"""The tools that one entry into an agent can call."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from bide.agents.conversation import ANSWER_TOOL, TRANSFER_TOOL
from bide.context import Context
from bide.engine.journal import Step
from bide.errors import UsageError
from bide.tools import Tool, Toolset
from bide.tools.toolset import as_tool, tools_of

GivenTools = Sequence[Tool | Toolset | Callable[..., Any]]


def tools_by_name(owner: str, tools: Iterable[Any], taken: Iterable[str] = ()) -> dict[str, Tool]:
    """Toolsets are left out."""
    if isinstance(tools, Tool | Toolset) or callable(tools):
        raise UsageError(f"Give {owner!r} its tools in a list.")
    named: dict[str, Tool] = {}
    reserved = {*taken, TRANSFER_TOOL, ANSWER_TOOL}
    for made in (as_tool(given) for given in tools if not isinstance(given, Toolset)):
        if made.name in named or made.name in reserved:
            raise UsageError(f"{owner!r} has two tools named {made.name!r}. Rename one with tool(fn, name=...).")
        named[made.name] = made
    return named


def toolsets_in(tools: Iterable[Any]) -> list[Toolset]:
    return [each for each in tools if isinstance(each, Toolset)]


class Toolbox:
    """`declared` are the owner's own tools, which a resume can check for. The others are lent."""

    def __init__(self, owner: str, declared: dict[str, Tool], lent: GivenTools = ()) -> None:
        self.owner, self.declared, self.toolsets = owner, declared, toolsets_in(lent)
        self.fixed = declared | tools_by_name(owner, lent, declared) if lent else declared
        self.current: dict[str, Tool] | None = None if self.toolsets else {}
        """What the toolsets gave for the latest model call. None if that was not made in this process."""

    def forget(self) -> None:
        self.current = None if self.toolsets else self.current

    async def refresh(self, ctx: Context[Any], as_for: Step | None = None) -> dict[str, Tool]:
        """`as_for` is an earlier model call, whose tools are wanted although the state has changed since."""
        if as_for and ctx._fixed_state is not None:
            ctx._fixed_state.look_back_to(as_for.started)
        given = [each for toolset in self.toolsets for each in await tools_of(toolset, ctx)]
        ctx._check_unchanged()
        self.current = tools_by_name(self.owner, given, self.fixed)
        return self.current
