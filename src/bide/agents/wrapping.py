"""An agent on its way through middleware."""

from typing import TYPE_CHECKING, Any

from bide.agents.middleware import Stack
from bide.context import Context
from bide.errors import OutcomeUnknown, UsageError

if TYPE_CHECKING:
    from bide.agents.visit import Visit


async def run_wrapped(visit: "Visit", ctx: Context[Any], stack: Stack) -> Any:
    agent, scope, original, rewrites = visit.seat.agent, visit.scope, visit.input, visit.rewrites
    outputs: list[Any] = []
    entries = 0

    async def innermost(value: Any) -> Any:
        nonlocal entries
        if (entries := entries + 1) > 1 and not agent._can_rerun:
            raise UsageError(f"Middleware can run {agent.name!r} only once. To repeat it, use a LoopAgent.")
        check_no_doubt()
        visit.input = original if value == agent._input_value(original) else agent._store_input(value)
        visit.rewrites = rewrites if visit.input is original else (*rewrites, (original, visit.input))
        try:
            outputs.append(await agent.run(ctx, agent._load_input(visit.input)))
        except Exception:
            await scope.execution.commit()
            raise
        await scope.execution.commit()  # Hooks may take long.
        return outputs[-1]

    def check_no_doubt() -> None:
        """A hook that cuts the agent off, as with a timeout, must not hide an effect that was under way."""
        if entries > 1 or not outputs:
            for step in scope.step.doubts_below():
                if step.executed and not scope.paused:
                    raise OutcomeUnknown(f"{step.address} was cut off, and may have taken effect. Resume the run.")

    await scope.execution.commit()
    output = await stack.run(ctx, innermost, agent._input_value(original))
    check_no_doubt()
    visit.was_overruled = not outputs or output != outputs[-1]
    return output
