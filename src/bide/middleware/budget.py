"""Capping what a run, a user or a tenant spends on models."""

import re
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from typing import Any, Literal

from bide import Context, LimitReached, Message, Middleware, ModelError, ModelRequest, UsageError
from bide.messages import Usage
from bide.middleware.tokens import check_counts, estimate_tokens, tokens_of

Period = Literal["hour", "day", "week", "month"]
_PERIODS = {"hour": "%Y-%m-%dT%H", "day": "%Y-%m-%d", "week": "%G-W%V", "month": "%Y-%m", None: ""}
_UNSPENT = {"period": "", "calls": 0, "tokens": 0, "cost": 0}
_counting: ContextVar[tuple[str, ...]] = ContextVar("bide_budgets", default=())


@dataclass(frozen=True)
class Price:
    """For a million tokens, in any one currency. Without `cached`, cached tokens cost as much as other input."""

    input: float
    output: float
    cached: float | None = None

    def __post_init__(self) -> None:
        if not all(map(_is_amount, (self.input, self.output, self.cached or 0))):
            raise UsageError(f"A price must be a number of 0 or more: {self}.")

    def of(self, usage: Usage) -> float:
        saved = 0 if self.cached is None else usage.cached_tokens * (self.input - self.cached)
        return (usage.input_tokens * self.input - saved + usage.output_tokens * self.output) / 1e6


class BudgetExceeded(LimitReached):
    """A model call was not made, since `spent` has reached the `limit` of this `unit`. `key` holds the counts."""

    def __init__(self, key: str, unit: str, spent: float, limit: float, period: str) -> None:
        advice = f"Resume the run after {period}, or" if period else "Resume the run"
        super().__init__(f"{key} is used up: {unit} {spent:.10g} of {limit:.10g}. {advice} with a higher limit.")
        self.key, self.unit, self.spent, self.limit = key, unit, spent, limit


class Budget(Middleware):
    """Fails the run, resumably, in place of a model call that would begin at or over a limit.

    It covers its agent and all that runs inside it, or as a plugin the whole run.

    Args:
        tokens: Input and output together.
        calls: Model calls. A model's own retries are part of one call.
        cost: By `prices`.
        prices: By the model's name, such as `"gpt-5"`.
        per: Who has this much: each `"run"`, each `"user"`, the whole `"app"`, or each key that a function of the
            context gives, such as a tenant.
        period: The count begins anew with each one, by the calendar. The default is never.
        name: Keeps it apart from another budget that has the same `per` and `period`.
        clock: Gives the time, and so the time zone of the periods.
    """

    changes_output = False

    def __init__(
        self,
        *,
        tokens: int | None = None,
        calls: int | None = None,
        cost: float | None = None,
        prices: Mapping[str, Price] | None = None,
        per: Literal["run", "user", "app"] | Callable[[Context[Any]], str] = "run",
        period: Period | None = None,
        name: str = "budget",
        clock: Callable[[], datetime] = lambda: datetime.now(UTC),
    ) -> None:
        check_counts(0, tokens=tokens, calls=calls)
        given = {"calls": calls, "tokens": tokens, "cost": cost}
        self.limits = {unit: limit for unit, limit in given.items() if limit is not None}
        if not (self.limits and _is_amount(cost or 0)):
            raise UsageError("A budget needs tokens, calls or cost, of 0 or more.")
        if (cost is not None and not prices) or not all(isinstance(each, Price) for each in (prices or {}).values()):
            raise UsageError("To count cost, give prices such as {'gpt-5': Price(input=1.25, output=10)}.")
        if not (callable(per) or per in ("run", "user", "app")) or period not in _PERIODS:
            raise UsageError("per is 'run', 'user', 'app' or a function, and period 'hour', 'day', 'week' or 'month'.")
        self.prices, self.per, self.period, self.name, self.clock = dict(prices or {}), per, period, name, clock

    async def wrap_request(
        self, ctx: Context[Any], request: ModelRequest, call_next: Callable[[ModelRequest], Awaitable[Message]]
    ) -> Message:
        key, model = self._key(ctx), str(getattr(request.model, "name", type(request.model).__name__))
        if (place := f"{ctx.idempotency_key} {key}") in _counting.get():
            raise UsageError(f"Two budgets would count one call in {key}. Use one object, or give one a name.")
        self._cost(model, Usage())  # A missing price is found before anything is spent.
        await ctx.update(key, partial(self._admitted, key), _UNSPENT)
        token = _counting.set((*_counting.get(), place))
        try:
            reply = await call_next(request)
        except ModelError as error:
            if (billed := Usage(**error.tokens)) != Usage():
                # In a step of its own, or a resume would take this for the charge of the reply that it then gets.
                await ctx.step("charge", partial(self._charge, ctx, key, model), billed, idempotent=True)
            raise
        finally:
            _counting.reset(token)
        # A server that reports no usage is not free.
        usage = reply.usage if reply.usage.input_tokens else Usage(estimate_tokens(request), tokens_of([reply]))
        await self._charge(ctx, key, reply.model or model, usage)
        return reply

    def _key(self, ctx: Context[Any]) -> str:
        name = f"{self.name}:{self.period or 'total'}"
        if not callable(self.per):
            return f"temp:{name}:{ctx.agent.name}" if self.per == "run" else f"{self.per}:{name}"
        if not (isinstance(holder := self.per(ctx), str) and holder):
            raise UsageError(f"The `per` of a budget must return a name, not {holder!r:.100}.")
        return f"app:{name}:{holder}"

    def _current(self, spent: dict[str, Any]) -> dict[str, Any]:
        """One key serves all periods. A process whose clock is behind doesn't take it back to an earlier one."""
        period = self.clock().strftime(_PERIODS[self.period])
        return spent if spent["period"] >= period else _UNSPENT | {"period": period}

    def _admitted(self, key: str, spent: dict[str, Any]) -> dict[str, Any]:
        """Raising inside the update makes a resume look at the store again."""
        spent = self._current(spent)
        for unit, limit in self.limits.items():
            if spent[unit] >= limit:
                raise BudgetExceeded(key, unit, spent[unit], limit, spent["period"])
        return spent | {"calls": spent["calls"] + 1}

    async def _charge(self, ctx: Context[Any], key: str, model: str, usage: Usage) -> None:
        tokens, cost = usage.input_tokens + usage.output_tokens, self._cost(model, usage)

        def charged(spent: dict[str, Any]) -> dict[str, Any]:
            spent = self._current(spent)
            return spent | {"tokens": spent["tokens"] + tokens, "cost": round(spent["cost"] + cost, 12)}

        await ctx.update(key, charged, _UNSPENT)

    def _cost(self, model: str, usage: Usage) -> float:
        """A `Failover` is named "a or b", and numbers models of one name. Until one replies, the dearest counts."""
        if not self.prices:
            return 0
        names = [name if name in self.prices else re.sub(r" \(\d+\)$", "", name) for name in model.split(" or ")]
        if unpriced := [name for name in names if name not in self.prices]:
            raise UsageError(f"The budget has no price for the model {unpriced[0]!r}. Add it to prices, and resume.")
        return max(self.prices[name].of(usage) for name in names)


def _is_amount(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < float("inf")
