"""Answering a tool's failure with advice, so that the model tries something else."""

import logging
from collections.abc import Awaitable, Callable
from typing import Any, Literal

from bide import BideError, Context, Middleware, Rejected, ToolCall, ToolError, UsageError
from bide.middleware.tokens import as_json, check_counts

log = logging.getLogger("bide")


class TooManyFailures(BideError):
    """A tool failed more often in a row than `Reflect` allows. A resume calls it again."""


class Reflect(Middleware):
    """Adds advice to the error that the model is told. It never runs a tool again itself.

    Args:
        max_retries: How many failures of a tool in a row get advice to try again.
        on_limit: After those, the model is told to `"stop"` using the tool, or `"raise"` fails the run.
        per: Whether failures are counted in each `"run"`, or in the whole `"app"`.
    """

    changes_output = False
    retry_text = (
        "{error}\n\nThe call of `{tool}` with {arguments} failed. That was attempt {attempt} of {attempts}. "
        "Don't repeat it as it is. Work out what went wrong, then change the arguments or your approach."
    )
    stop_text = (
        "{error}\n\n`{tool}` has failed {attempt} times in a row, last with {arguments}. Don't use it again for this "
        "task. Find another way, or tell the user what can't be done."
    )

    def __init__(
        self, max_retries: int = 3, *, on_limit: Literal["stop", "raise"] = "stop", per: Literal["run", "app"] = "run"
    ) -> None:
        check_counts(0, max_retries=max_retries)
        if on_limit not in ("stop", "raise") or per not in ("run", "app"):
            raise UsageError("on_limit is 'stop' or 'raise', and per is 'run' or 'app'.")
        self.max_retries, self.on_limit, self.per = max_retries, on_limit, per

    async def wrap_tool(
        self, ctx: Context[Any], call: ToolCall, call_next: Callable[[ToolCall], Awaitable[Any]]
    ) -> Any:
        # The model may have made the name up, and a key must be short and printable.
        key = f"{'app' if self.per == 'app' else 'temp'}:failures:{ascii(call.name[:64])[1:-1]:.200}"
        try:
            result = await call_next(call)
        except Exception as error:
            if isinstance(error, Rejected) or (told := ctx.explain(error)) is None:
                raise
            attempt = await ctx.update(key, lambda count: count + 1, 0)
            if attempt > self.max_retries and self.on_limit == "raise":
                raise TooManyFailures(f"The tool {call.name!r} failed {attempt} times in a row. {told}") from error
            if not isinstance(error, ToolError):
                log.warning("Tool %r of agent %r failed", call.name, ctx.agent.name, exc_info=error)
            text = self.stop_text if attempt > self.max_retries else self.retry_text
            arguments = (call.malformed or as_json(call.arguments))[:1000]
            raise ToolError(
                text.format(
                    error=told, tool=call.name, arguments=arguments, attempt=attempt, attempts=self.max_retries + 1
                )
            ) from error
        if self.per == "app" or ctx.state.get(key):  # What this run has read of an `app:` key may be out of date.
            ctx.state[key] = 0
        return result
