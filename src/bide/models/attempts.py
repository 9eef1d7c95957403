"""One model call as a series of attempts: the loop that retries and failover share."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing

from msgspec import Struct
from msgspec.structs import asdict, replace

from bide.errors import ModelError, UsageError
from bide.events import ModelDelta, ReasoningDelta, Retry, TextDelta, ToolCallDelta
from bide.messages import Block, Message, Reasoning, Text, ToolCall, Usage
from bide.models.base import Model, Request, Responding, Response
from bide.models.settings import Settings


class Attempt(Struct, frozen=True):
    """One try of a model call. `number` counts from 1."""

    number: int
    model: Model
    messages: Sequence[Message]
    settings: Settings
    reply: Message


class FailedAttempt(Attempt, frozen=True):
    """`reply` is what had been streamed before the error, if anything."""

    error: ModelError


class Again(Struct, frozen=True, kw_only=True):
    """A decision to try again, and what to change.

    Attributes:
        wait: Seconds until then, in place of the usual backoff.
        messages: The input of the next attempt only.
        keep: Messages to append to the input. They stay for later attempts, and in an agent's history.
        settings: They override the call's own, for the rest of its attempts.
        model: The model to go on with, in a `Failover`.
        reason: What the `Retry` event says, and the error if a reply is rejected for the last time.
    """

    wait: float | None = None
    messages: Sequence[Message] | None = None
    keep: Sequence[Message] = ()
    settings: Settings | None = None
    model: Model | None = None
    reason: str = ""

    def __post_init__(self) -> None:
        if not (self.wait is None or (isinstance(self.wait, int | float) and 0 <= self.wait < math.inf)):
            raise UsageError(f"Again takes a wait of 0 seconds or more, not {self.wait!r}.")
        for given in self.keep, self.messages or ():
            if not isinstance(given, Sequence) or not all(isinstance(message, Message) for message in given):
                raise UsageError("Again takes lists of messages, such as keep=[Message.user('Be brief.')].")
        if not isinstance(self.settings, Settings | None):
            raise UsageError(f"Again takes a bide.Settings, not a {type(self.settings).__name__}.")


async def attempts(
    model: Model,
    request: Request,
    make: Callable[[Model, Request], Responding],
    judge: Callable[[Attempt], Awaitable[Again | None]],
    judges_replies: bool = False,
) -> Responding:
    """Make attempts for as long as `judge` says `Again`. A cancel or a pause is no `ModelError`, so it passes."""
    number, wasted, sent = 0, Usage(), request
    kept: tuple[Message, ...] = ()
    while True:
        number += 1
        batches: list[list[ModelDelta]] = []
        try:
            async with aclosing(make(model, sent)) as responding:
                async for item in responding:
                    if isinstance(item, Response):
                        response = item
                    else:
                        batches.append(item)
                        yield item
        except ModelError as error:
            wasted += Usage(**error.tokens)
            reply = error.reply or _partial(batches)
            attempt: Attempt = FailedAttempt(number, model, sent.messages, sent.settings, reply, error)
            again = await _judged(judge, attempt, wasted)
            reason = str(error)
        else:
            attempt = Attempt(number, model, sent.messages, sent.settings, response.reply)
            again = await _judged(judge, attempt, wasted + response.reply.usage) if judges_replies else None
            wasted += response.reply.usage
            reason = "The reply was rejected."
        if again is None:
            if number > 1:
                response = Response(replace(response.reply, usage=wasted), kept + response.kept)
            yield response
            return
        kept += tuple(again.keep)
        request = replace(
            request, messages=[*request.messages, *again.keep], settings=request.settings | again.settings
        )
        sent = request if again.messages is None else replace(request, messages=[*again.messages, *again.keep])
        model = again.model or model
        yield [Retry(again.reason or reason, number, again.wait or 0)]
        await asyncio.sleep(again.wait or 0)


async def _judged(judge: Callable[[Attempt], Awaitable[Again | None]], attempt: Attempt, billed: Usage) -> Again | None:
    """Raises the attempt's error, or the judge's own, if the call ends in one."""
    try:
        again = await judge(attempt)
        if again is None and isinstance(attempt, FailedAttempt):
            raise attempt.error
    except ModelError as error:
        if billed != Usage():
            error.tokens = asdict(billed)
        raise
    return again


def _partial(batches: list[list[ModelDelta]]) -> Message:
    deltas: list[ModelDelta] = []
    for delta in (delta for batch in batches for delta in batch):
        deltas.append(delta)
        if isinstance(delta, Retry):
            deltas.clear()
    calls: dict[tuple[int, str], list[str]] = {}
    for delta in deltas:
        if isinstance(delta, ToolCallDelta):
            calls.setdefault((delta.index, delta.name), []).append(delta.text)
    reasoning = "".join([delta.text for delta in deltas if isinstance(delta, ReasoningDelta)])
    text = "".join([delta.text for delta in deltas if isinstance(delta, TextDelta)])
    blocks: list[Block] = [block for block in (Reasoning(reasoning), Text(text)) if block.text]
    blocks += [ToolCall.parse(name, "".join(pieces)) for (_, name), pieces in calls.items()]
    return Message("assistant", tuple(blocks), "error")
