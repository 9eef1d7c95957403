"""Retrying one model: when, how often, and how long to wait."""

import random
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypedDict, Unpack

from msgspec.structs import replace

from bide.errors import ReplyRejected, UsageError
from bide.functions import resolved
from bide.models.attempts import Again, Attempt, FailedAttempt, attempts
from bide.models.base import BaseModel, Model, OutputMode, Request, Responding, name_of, output_mode_of, respond
from bide.models.rate_limit import RateLimit
from bide.models.settings import Settings

Verdict = bool | Again | None
_MAX_BACKOFF = 8
_MAX_RETRY_AFTER = 120


class RetryOptions(TypedDict, total=False):
    max_retries: int
    retry_if: Callable[[FailedAttempt], Verdict | Awaitable[Verdict]] | None
    reject_if: Callable[[Attempt], Verdict | Awaitable[Verdict]] | None
    rate_limit: RateLimit | None
    settings: Settings | None


class RetryingModel(BaseModel):
    """A subclass makes one attempt, and this makes as many as it takes.

    Args:
        max_retries: N retries are at most N + 1 attempts.
        retry_if: Decides on each failure: True, False, an `Again`, or None for the usual rule. If it raises, that
            is the call's error.
        reject_if: Sees each whole reply, and returns True or an `Again` to discard it and retry.
        rate_limit: Every attempt waits for room in it.
        settings: This model's own. Those of a call override them.
    """

    name: str
    backoff = 0.5
    """Seconds before the first retry. It doubles with each further one."""

    def __init__(
        self,
        *,
        max_retries: int = 2,
        retry_if: Callable[[FailedAttempt], Verdict | Awaitable[Verdict]] | None = None,
        reject_if: Callable[[Attempt], Verdict | Awaitable[Verdict]] | None = None,
        rate_limit: RateLimit | None = None,
        settings: Settings | None = None,
    ) -> None:
        if type(max_retries) is not int or max_retries < 0:
            raise UsageError("A model needs a max_retries of 0 or more.")
        if not all(predicate is None or callable(predicate) for predicate in (retry_if, reject_if)):
            raise UsageError("retry_if and reject_if must be functions of an attempt.")
        if not (isinstance(rate_limit, RateLimit | None) and isinstance(settings, Settings | None)):
            raise UsageError("rate_limit must be a bide.models.RateLimit, and settings a bide.Settings.")
        self.max_retries, self.retry_if, self.reject_if = max_retries, retry_if, reject_if
        self.rate_limit, self.settings = rate_limit, settings

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    @abstractmethod
    def _attempt(self, request: Request) -> Responding: ...

    def _respond(self, request: Request) -> Responding:
        if self.settings:
            request = replace(request, settings=self.settings | request.settings)
        return attempts(self, request, self._within_limit, self._judge, judges_replies=bool(self.reject_if))

    def _within_limit(self, model: Model, request: Request) -> Responding:
        return self.rate_limit._apply(self._attempt, request) if self.rate_limit else self._attempt(request)

    async def _judge(self, attempt: Attempt) -> Again | None:
        asked_wait = None
        if isinstance(attempt, FailedAttempt):
            asked_wait = attempt.error.retry_after
            verdict = await resolved(self.retry_if(attempt)) if self.retry_if else None
            if verdict is None:
                verdict = attempt.error.retryable and (asked_wait or 0) <= _MAX_RETRY_AFTER
        else:
            verdict = self.reject_if and await resolved(self.reject_if(attempt))
        if not verdict:
            return None
        again = verdict if isinstance(verdict, Again) else Again()
        if again.model:
            raise UsageError("A retry goes to the same model. To go on with another, use Failover.")
        if attempt.number <= self.max_retries:
            waits = again.wait, asked_wait, self._backoff(attempt.number)
            return replace(again, wait=next(wait for wait in waits if wait is not None))
        if isinstance(attempt, FailedAttempt):
            return None
        error = ReplyRejected(f"Model {self.name}: reject_if refused its last reply. {again.reason}".rstrip())
        error.reply = attempt.reply
        raise error

    def _backoff(self, number: int) -> float:
        return min(self.backoff * 2.0 ** min(number - 1, 32), _MAX_BACKOFF) * random.uniform(0.75, 1)


class Retrying(RetryingModel):
    """Gives a model of your own the retries, predicates and rate limit that bide's models have."""

    def __init__(self, model: Model, **options: Unpack[RetryOptions]) -> None:
        if isinstance(model, str | RetryingModel):
            raise UsageError("That model retries by itself. Pass these options to its class, or to resolve_model.")
        if isinstance(model, type) or not callable(getattr(model, "generate", None)):
            raise UsageError(f"Retrying takes an object with a generate method, not a {type(model).__name__}.")
        super().__init__(**options)
        self.model, self.name = model, name_of(model)

    def output_mode(self, schema: Mapping[str, Any], with_tools: bool) -> OutputMode:
        return output_mode_of(self.model, schema, with_tools)

    def _attempt(self, request: Request) -> Responding:
        return respond(self.model, request)
