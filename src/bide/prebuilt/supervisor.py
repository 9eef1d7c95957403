"""A team in which one agent decides who works next."""

from collections.abc import Sequence
from typing import Any

from bide import Agent, BaseAgent, Context, Middleware, TooManyTransfers, UsageError


class Supervisor(BaseAgent):
    """`lead` transfers to a worker, and goes on when that has finished, until it answers without a transfer.

    Args:
        lead: It chooses among the workers by their descriptions. Its own sub-agents are workers too.
        workers: Any agents, graphs or supervisors. They can't transfer to each other.
        description: The default is that of `lead`.
        max_rounds: How often `lead` is entered at most.
    """

    def __init__(
        self,
        name: str,
        lead: Agent[Any],
        workers: Sequence[BaseAgent] = (),
        *,
        description: str = "",
        max_rounds: int = 100,
        middleware: Sequence[Middleware] = (),
    ) -> None:
        if not isinstance(lead, Agent):
            raise UsageError(f"The lead of {name!r} must be an Agent, since its model chooses the workers.")
        if not (isinstance(workers, Sequence) and (workers := [*lead.sub_agents, *workers])) or max_rounds < 1:
            raise UsageError(f"{name!r} needs a list of one or more workers, and max_rounds of 1 or more.")
        self.lead = lead.copy(sub_agents=[_confined(worker) for worker in workers], hand_over_to=None)
        super().__init__(name, description or lead.description, [self.lead], middleware=middleware)
        self.max_rounds, self.input_type = max_rounds, lead.input_type
        self.global_instruction, self.hand_over_to = lead.global_instruction, lead.hand_over_to

    async def run(self, ctx: Context[Any], input: Any) -> Any:
        # If workers handed over to the lead, each round would nest deeper, and a worker's own transfer would end it.
        for _ in range(self.max_rounds):
            output = await ctx.run(self.lead)
            if ctx.last_agent == self.lead.name:
                return output
        raise TooManyTransfers(
            f"{self.name!r} hit its limit: {self.lead.name!r} had no answer after {self.max_rounds} rounds. "
            "Raise max_rounds and resume."
        )


def _confined(worker: BaseAgent) -> BaseAgent:
    """Only a model agent can transfer up or sideways."""
    return worker.copy(transfer_to_parent=False, transfer_to_peers=False) if isinstance(worker, Agent) else worker
