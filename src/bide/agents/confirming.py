"""Deciding whether one call of a tool may run, and on what: validation, approval, and an earlier attempt."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from msgspec import Raw
from msgspec.structs import replace

from bide.agents.invocation import Invocation
from bide.agents.payloads import CallOutcome
from bide.agents.prompts import Prompts
from bide.context import Actions, Context
from bide.engine import questions
from bide.engine.journal import Step
from bide.engine.records import NULL
from bide.errors import CallRejected, Rejected, ToolError
from bide.events import LiveEvent
from bide.interrupts import Approve, Reject
from bide.messages import Media, ToolCall
from bide.tools import Tool
from bide.tools.base import predicate_of
from bide.values import PLAIN, decode, describe, encode

_CONFIRM = "?confirm"


def edit_note(step: Step, prompts: Prompts) -> str:
    """What the model is told if a person changed the call's arguments."""
    if (question := step.questions.get(_CONFIRM)) and question.answer is not None:
        decision, shown = questions.decode_decision(question.answer), decode(question.asked.args)
        if isinstance(decision, Approve) and (arguments := shown | (decision.args or {})) != shown:
            return prompts.edited.format(arguments=encode(arguments).decode())
    return ""


class Confirming:
    """Raises `ToolError` for bad arguments, and `CallRejected`."""

    def __init__(self, tool: Tool, call: ToolCall, ctx: Context[Any], prompts: Prompts) -> None:
        self._tool, self._invoker, self._call = tool, tool.prepare(), call
        self._ctx, self._scope, self._prompts = ctx, ctx._scope, prompts

    async def run(self, hides_errors: bool, announce: Callable[[LiveEvent], None] | None) -> CallOutcome:
        tool, scope, prompts = self._tool, self._scope, self._prompts
        step, parameters = scope.step, self._invoker.parameters
        scope.args = decode(step.pinned_args) or self._call.arguments
        if question := step.questions.get(_CONFIRM):
            self._take_arguments(decode(question.asked.args), question.answer)
        try:
            if known := questions.known_outcome(scope, PLAIN, tool.idempotent):
                return self._outcome(encode(known.value))
        except Rejected as rejection:
            raise self._rejected(str(rejection)) from None
        # A question that was asked stands, whatever the tool says now. A call that has begun is past asking.
        asks = bool(question)
        if not question:
            try:
                values = parameters.validate(scope.args)
            except ValueError as error:
                text = prompts.interrupted + prompts.reason if step.attempts else prompts.invalid_arguments
                raise ToolError(text.format(reason=describe(error))) from None
            asks = bool(tool.confirm) and not step.attempts and await self._needs_approval(values)
            if asks or parameters.vary:
                scope.args = parameters.show(values, scope.args)
        if asks:
            decision = questions.ask(scope, _CONFIRM, "confirm", self._hint(), lambda: tool.schema, self._accept)
            if isinstance(decision, Reject):
                raise self._rejected(decision.reason)
            values = decision
        invocation = Invocation(tool, self._call, values, self._ctx, announce)
        if tool.replayed:
            return self._outcome(await scope.settle(invocation.result()), invocation.media)
        pinned = Raw(encode(scope.args)) if parameters.vary and not asks else NULL
        result = await questions.attempt(scope, partial(invocation.effect, hides_errors), PLAIN, pinned)
        return self._outcome(result, invocation.media)

    def _hint(self) -> str:
        summary = self._tool.description.partition("\n")[0]
        return f"{self._tool.name} needs approval. {summary}".strip()

    def _take_arguments(self, shown: dict[str, Any], answer: Raw | None) -> None:
        """What runs is what the person saw, with their edits."""
        decision = None if answer is None else questions.decode_decision(answer)
        self._shown = self._scope.args = shown
        if isinstance(decision, Approve) and decision.args is not None:
            still_taken = self._tool.schema.get("properties", {})
            self._scope.args = {name: value for name, value in shown.items() if name in still_taken} | decision.args

    def _accept(self, answer: Raw) -> Reject | dict[str, Any]:
        if isinstance(decision := questions.decode_decision(answer), Reject):
            return decision
        approved, self._scope.args = self._scope.args or {}, self._shown  # If it is refused, the same is asked again.
        values = self._invoker.parameters.validate(approved)
        self._scope.args = approved
        return values

    async def _needs_approval(self, values: dict[str, Any]) -> bool:
        ctx: Context[Any] = Context(self._scope, self._ctx._visit, self._call.id, read_only=True)
        verdict = predicate_of(self._tool)(dict(values), ctx)
        if inspect.isawaitable(verdict):
            try:
                await self._scope.execution.commit()  # It may take long, and the model's reply is not stored yet.
                verdict = await verdict
            finally:
                if inspect.iscoroutine(verdict):
                    verdict.close()
        ctx._check_unchanged()
        return bool(verdict)

    def _rejected(self, reason: str) -> CallRejected:
        text = self._prompts.outcome_rejected if self._scope.step.attempts else self._prompts.rejected
        return CallRejected(text + (self._prompts.reason.format(reason=reason) if reason else ""))

    def _outcome(self, result: bytes, media: Sequence[Media] = ()) -> CallOutcome:
        actions = self._ctx._actions
        if self._tool.return_directly:
            actions = replace(actions or Actions(), return_directly=True)
        return CallOutcome(Raw(result), actions=actions, media=tuple(media))
