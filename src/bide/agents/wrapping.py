"""An agent on its way through middleware."""

import asyncio
from typing import TYPE_CHECKING, Any

from bide.agents import history
from bide.agents.middleware import Stack
from bide.context import Context
from bide.engine.journal import Step
from bide.errors import UsageError

if TYPE_CHECKING:
    from bide.agents.visit import Output, Visit


class WrappedAgent:
    _entries = 0
    _outputs: tuple[Any, ...] = ()  # The agent's latest own output, if it has one.
    _latest: "Output | None" = None
    _exit: Step | None = None

    def __init__(self, visit: "Visit", ctx: Context[Any]) -> None:
        self._visit, self._ctx, self._scope, self._agent = visit, ctx, visit.scope, visit.seat.agent
        self._original = visit.input
        self._told: set[Step] = set()

    async def run(self, stack: Stack) -> Any:
        visit, scope = self._visit, self._scope
        await scope.execution.commit()
        output = await scope.settle_hooks(stack.run(self._ctx, self._enter, self._agent._input_value(self._original)))
        visit.was_overruled = (output,) != self._outputs
        # What the agent passed on from a child keeps that child's type, also after a hook has changed it.
        if (latest := self._latest) and not visit.exit:
            visit.exit = self._exit
            if type(output) is type(latest.value):
                visit.latest = latest._replace(value=output)
            elif visit.exit:
                visit.latest = latest._replace(value=output, source="")
        return output

    async def _enter(self, value: Any) -> Any:
        visit, scope = self._visit, self._scope
        if self._exit:
            return self._outputs[0]
        self._take_input(value)
        scope.begin_here()
        scope.hooks_follow = True
        try:
            output = await visit.run_agent(self._ctx)
        except asyncio.CancelledError as cancellation:
            skipped = scope.skipped()
            scope.cut([s for s in scope.step.children.values() if not (s.finished or s in skipped)], cancellation)
            raise
        except Exception:
            await scope.execution.commit()
            raise
        finally:
            scope.forks = scope.hooks_follow = False  # A graph's nodes are separate lines, but the hooks are one.
        if visit.exit and visit.latest:  # It takes effect once the hooks have seen the output.
            output, self._exit, visit.exit = visit.latest.value, visit.exit, None
        self._outputs = (output,)
        self._latest = visit.latest if visit.latest and visit.latest.value is output else None
        try:
            await scope.execution.commit()  # Hooks may take long.
        except asyncio.CancelledError:  # A timeout that comes now is too late, and a replay would not see it.
            if scope.execution.cancelled:
                raise
            await scope.execution.commit()
        return output

    def _take_input(self, value: Any) -> None:
        visit, agent, earlier = self._visit, self._agent, self._visit.input
        self._entries += 1
        if self._entries > 1 and not agent._can_rerun:
            raise UsageError(f"Middleware can run {agent.name!r} only once. To repeat it, use a LoopAgent.")
        visit.input = self._original if value == agent._input_value(self._original) else agent._store_input(value)
        if self._entries > 1 and agent._transfers:
            # A model that didn't know what it had done would do it again.
            said = list(visit.earlier_entries)
            for step in self._scope.step.children.values():
                if step.kind in ("model", "tool") and step not in self._told and self._scope.has_asked_for(step):
                    history.collect(step, said, self._scope.execution.environment.prompts)
                    self._told.add(step)
            visit.earlier_entries = (*said, *(visit.input.as_messages() if visit.input != earlier else ()))
        elif visit.input != earlier:
            visit.rewrites = (*visit.rewrites, (earlier, visit.input))
