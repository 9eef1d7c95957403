"""Calling a middleware's tools as a model would."""

from typing import Any

from bide import Middleware, Runner, ToolCall
from bide.stores import MemoryStore
from tests.support import results_seen, scripted


def call(name: str, /, **arguments: Any) -> ToolCall:
    return ToolCall(name, arguments)


async def told(middleware: Middleware, *replies: ToolCall | list[ToolCall]) -> list[str]:
    """The results of these calls."""
    agent = scripted(*replies, "Done.", middleware=[middleware], max_turns=len(replies) + 1)
    async with Runner(agent, store=MemoryStore()) as runner:
        assert (await runner.run("Go.")).status == "completed"
    return results_seen(agent)
