"""Agents that run their sub-agents in a fixed pattern: in order, at once, or in rounds."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from bide.agents.base import BaseAgent
from bide.agents.instructions import Instruction
from bide.agents.middleware import Middleware
from bide.agents.payloads import ENTRY, Input
from bide.agents.visit import Output
from bide.context import Context
from bide.errors import UsageError


class _Workflow(BaseAgent):
    _speaks = _can_rerun = False

    def __init__(
        self,
        name: str,
        sub_agents: Sequence[BaseAgent],
        *,
        description: str = "",
        global_instruction: Instruction = "",
        middleware: Sequence[Middleware] = (),
    ) -> None:
        super().__init__(name, description, sub_agents, middleware=middleware)
        self.global_instruction = global_instruction

    @cached_property
    def _takes(self) -> Any:
        return self.sub_agents[0]._takes if self.sub_agents else Any

    def _load_input(self, input: Input) -> None:
        """Each sub-agent gets the input as it is stored."""

    async def _run_in_order(self, ctx: Context[Any], rounds: int | None) -> Any:
        visit = ctx._visit
        entries = (
            (step, ENTRY.load(step.started.input)) for step in ctx._scope.step.children.values() if step.kind == "agent"
        )
        for agent in self._schedule(
            [step.name for step, entry in entries if entry.declared and not entry.transfer], rounds
        ):
            child = visit.child(ctx._scope, agent)
            earlier = visit.latest
            output = visit.adopt(child, await child.run())
            if visit.break_loop and not visit.exit and output == "" and earlier:
                visit.latest = earlier  # It only said to stop, so what it approved of is the output.
            if visit.exit or visit.break_loop:
                break
        return visit.latest and visit.latest.value

    def _schedule(self, recorded: list[str], rounds: int | None) -> Iterator[BaseAgent]:
        """The recorded order comes first, so that a deploy which adds or moves an agent repeats and skips none."""
        round, done = 1, set[str]()
        for name in recorded:
            if name in done:
                round, done = round + 1, set()
            done.add(name)
            yield self._tree[name]
        while self.sub_agents and (rounds is None or round <= rounds):
            yield from (agent for agent in self.sub_agents if agent.name not in done)
            round, done = round + 1, set()


class SequentialAgent(_Workflow):
    """Runs its sub-agents once, in order, and outputs what the last one did. Each sees the earlier ones' messages."""

    async def run(self, ctx: Context[Any], input: Any) -> Any:
        return await self._run_in_order(ctx, rounds=1)


class LoopAgent(_Workflow):
    """Repeats its sub-agents until one leaves the loop, or for `max_iterations` rounds. None means no limit."""

    def __init__(
        self,
        name: str,
        sub_agents: Sequence[BaseAgent],
        max_iterations: int | None = 10,
        *,
        description: str = "",
        global_instruction: Instruction = "",
        middleware: Sequence[Middleware] = (),
    ) -> None:
        super().__init__(
            name, sub_agents, description=description, global_instruction=global_instruction, middleware=middleware
        )
        if max_iterations is not None and max_iterations < 1:
            raise UsageError(f"max_iterations of {name!r} must be 1 or more, or None for no limit.")
        self.max_iterations = max_iterations

    async def run(self, ctx: Context[Any], input: Any) -> Any:
        ctx._visit.is_loop = True
        output = await self._run_in_order(ctx, self.max_iterations)
        ctx._visit.break_loop = False
        return output


class ParallelAgent(_Workflow):
    """Runs its sub-agents at once, and outputs a dict of their outputs by name. They share state, but not messages."""

    async def run(self, ctx: Context[Any], input: Any) -> Any:
        visit = ctx._visit
        children = {agent.name: visit.child(ctx._scope, agent) for agent in self.sub_agents}
        outcomes = dict(zip(children, await ctx._scope.join([child.run for child in children.values()]), strict=True))
        outputs = {name: visit.adopt(children[name], outcome) for name, outcome in outcomes.items()}
        if not visit.exit:
            visit.latest = Output(outputs, {name: outcome.source for name, outcome in outcomes.items()})
        return outputs
