"""Seeing a tool as a model does."""

from typing import Any

from bide import Runner, ToolCall
from bide.messages import ToolResult
from bide.models import ToolSpec
from tests.support import requests_of, scripted


async def spec_of(given: Any) -> ToolSpec:
    agent = scripted("Done.", tools=[given])
    await Runner(agent, store="memory").run("Go")
    [spec] = requests_of(agent)[0].tools
    return spec


async def result_of(given: Any, arguments: dict[str, Any] | str = "{}", **options: Any) -> ToolResult:
    """What the model is told of one call, after which the run must go on to its end."""
    agent = scripted(lambda request: ToolCall(request.tools[0].name, arguments), "Done.", tools=[given], **options)
    assert (await Runner(agent, store="memory").run("Go")).output == "Done."
    [result] = requests_of(agent)[1].messages[-1].tool_results
    return result
