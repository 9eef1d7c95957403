"""The tool with which a model hands the conversation to another agent."""

from typing import Any

from bide.agents.base import Seat
from bide.agents.conversation import TRANSFER_TOOL
from bide.agents.payloads import CALL_OUTCOME
from bide.agents.prompts import Prompts
from bide.context import Context
from bide.errors import ToolError
from bide.tools import Tool
from bide.tools.base import Invoker


class TransferTool(Tool):
    """Made anew each time an agent is entered, since its targets depend on where that agent sits."""

    name, replayed = TRANSFER_TOOL, True

    def __init__(self, targets: dict[str, Seat], prompts: Prompts) -> None:
        self.description, self.run = prompts.transfer_tool, _TRANSFER.run
        choice = {"type": "string", "enum": list(targets)}
        self.schema = {"type": "object", "properties": {"agent_name": choice}, "required": ["agent_name"]}
        listed = (f"- {name}: {seat.agent.description}".removesuffix(": ") for name, seat in targets.items())
        self.instruction = "\n".join([prompts.transfer_targets, *listed])

    def prepare(self) -> Invoker:
        return _TRANSFER.prepare()


class _Transfer(Tool):
    """The part that all transfer tools share, so that it is prepared only once."""

    async def run(self, agent_name: str, ctx: Context[Any]) -> str:
        prompts, agent = ctx._execution.environment.prompts, ctx._visit.scope.step
        calls = [step for step in agent.children.values() if step.name == TRANSFER_TOOL]
        for step in calls + [inner for call in calls for inner in call.children.values() if inner.kind == "call"]:
            actions = step.result(CALL_OUTCOME).actions if step.output else None
            if actions and actions.transfer:
                raise ToolError(prompts.second_transfer.format(agent=actions.transfer))
        if agent_name not in (targets := ctx._visit.seat.targets()):
            problem = f"agent_name: {agent_name!r} is not one of {list(targets)}"
            raise ToolError(prompts.invalid_arguments.format(reason=problem))
        ctx.transfer(agent_name)
        return str(prompts.transferred.format(agent=agent_name))


_TRANSFER = _Transfer()
