"""An agent as another agent's tool."""

from typing import Any

from bide.agents.base import BaseAgent
from bide.context import Context
from bide.errors import ToolError, UsageError
from bide.messages import as_texts
from bide.schemas import as_object
from bide.tools import Tool


class AgentTool(Tool):
    _agent: BaseAgent
    replayed = True

    def __init__(self, agent: BaseAgent, include_history: bool) -> None:
        if not agent.description:
            raise UsageError(f"{agent.name!r} needs a description to be a tool: that is how a model chooses it.")
        self._agent, self.name, self.description = agent, agent.name, agent.description
        self._include_history = include_history
        self.schema, self._wrapped = as_object(agent.input_schema(), "request")
        self.prepare()

    async def run(self, ctx: Context[Any], **arguments: Any) -> Any:
        request = arguments["request"] if self._wrapped else arguments
        try:
            visit = ctx._visit.child(ctx._scope, self._agent, request, with_history=self._include_history)
        except UsageError as error:  # A validator of its input type has refused.
            raise ToolError(str(error)) from None
        return as_texts(visit.load(await visit.run()), with_media=True)
