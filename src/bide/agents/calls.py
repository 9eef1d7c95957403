"""A tool call, from the model's request to its result: validate, confirm, run, and report what went wrong."""

import inspect
import logging
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

from msgspec import Raw
from msgspec.structs import replace

from bide.agents.invocation import Invocation
from bide.agents.payloads import CALL_OUTCOME, CallOutcome
from bide.agents.prompts import Prompts
from bide.context import Actions, Context
from bide.engine import failures, questions
from bide.engine.records import NULL
from bide.engine.scope import Scope
from bide.errors import Rejected, ToolError
from bide.interrupts import Approve, Reject
from bide.messages import Media, ToolCall
from bide.tools import Tool
from bide.tools.base import predicate_of
from bide.values import PLAIN, decode, describe, encode, scrub

log = logging.getLogger("bide")
_CONFIRM = "?confirm"
ToolErrors = Literal["type", "show", "raise"]


class Calls:
    """Runs the calls of one model's replies. If `errors` is None, no model made the call, so every refusal raises."""

    def __init__(self, ctx: Context[Any], tools: dict[str, Tool], errors: ToolErrors | None, parallel: bool) -> None:
        self._scope, self._visit, self._tools = ctx._scope, ctx._visit, tools
        self._errors, self._parallel = errors, parallel
        self._prompts: Prompts = ctx._execution.environment.prompts

    async def run(self, calls: list[ToolCall], cut_off: bool) -> list[CallOutcome]:
        if len(calls) > 1 and self._parallel:
            started = [
                partial(self._start(call).run, partial(self._call, call, cut_off), CALL_OUTCOME) for call in calls
            ]
            return await self._scope.join(started)
        return [await self._start(call).run(partial(self._call, call, cut_off), CALL_OUTCOME) for call in calls]

    def _start(self, call: ToolCall) -> Scope:
        unsigned = replace(call, provider="", opaque=None) if call.provider else call  # The reply has its signature.
        return self._scope.child("tool", call.name, Raw(encode(unsigned)))

    async def _call(self, call: ToolCall, cut_off: bool, scope: Scope) -> CallOutcome:
        prompts, tool = self._prompts, self._tools.get(call.name)
        if tool is None:
            return _refusal(prompts.unknown_tool.format(tool=call.name, tools=", ".join(self._tools) or "none"))
        if call.malformed is not None:
            return _refusal(prompts.malformed_arguments.format(text=call.malformed[:1000]))
        if cut_off:
            return _refusal(prompts.reply_cut_off)
        attempt = _Call(tool, call, Context(scope, self._visit, call.id), prompts)
        try:
            outcome = await attempt.run(hides_errors=self._errors == "type")
        except ToolError as error:
            outcome = _refusal(scrub(str(error)))
        except Exception as error:
            # An agent inside a tool fails the run, which can then be resumed inside it with nothing repeated.
            if self._errors in ("raise", None) or (tool._replayed and scope.step.children):
                raise
            log.warning("Tool %r of agent %r failed", call.name, self._visit.seat.agent.name, exc_info=error)
            whole = str(failures.store(error))
            shown = whole if self._errors == "show" else type(error).__name__
            outcome = _refusal(prompts.tool_failed.format(error=shown), whole)
        if outcome.is_error and self._errors is None:
            raise (ToolError if outcome.error else Rejected)(decode(outcome.value))
        return replace(outcome, note=attempt.note) if attempt.note else outcome


def _refusal(text: str, error: str | None = None) -> CallOutcome:
    return CallOutcome(Raw(encode(text)), is_error=True, error=error or text)


class _Call:
    note = ""

    def __init__(self, tool: Tool, call: ToolCall, ctx: Context[Any], prompts: Prompts) -> None:
        self._tool, self._invoker, self._call = tool, tool.prepare(), call
        self._ctx, self._scope, self._prompts = ctx, ctx._scope, prompts

    async def run(self, hides_errors: bool) -> CallOutcome:
        tool, scope, prompts = self._tool, self._scope, self._prompts
        step, parameters = scope.step, self._invoker.parameters
        scope.args = decode(step.pinned_args) or self._call.arguments
        if question := step.questions.get(_CONFIRM):
            self._take_arguments(decode(question.asked.args), question.answer)
        try:
            if known := questions.known_outcome(scope, PLAIN, tool.idempotent):
                return self._outcome(encode(known.value))
        except Rejected as rejection:
            return self._rejected(str(rejection))
        # A question that was asked stands, whatever the tool says now. A call that has begun is past asking.
        asks = bool(question)
        if not question:
            try:
                values = parameters.validate(scope.args)
            except ValueError as error:
                text = prompts.interrupted + prompts.reason if step.attempts else prompts.invalid_arguments
                return _refusal(text.format(reason=describe(error)))
            asks = bool(tool.confirm) and not step.attempts and await self._needs_approval(values)
            if asks or parameters.vary:
                scope.args = parameters.show(values, scope.args)
        if asks:
            decision = questions.ask(scope, _CONFIRM, "confirm", self._hint(), lambda: tool.schema, self._accept)
            if isinstance(decision, Reject):
                return self._rejected(decision.reason)
            values = decision
        invocation = Invocation(tool, self._call, values, self._ctx)
        if tool._replayed:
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
            if self._scope.args != shown:
                self.note = self._prompts.edited.format(arguments=encode(self._scope.args).decode())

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

    def _rejected(self, reason: str) -> CallOutcome:
        text = self._prompts.outcome_rejected if self._scope.step.attempts else self._prompts.rejected
        told = text + (self._prompts.reason.format(reason=reason) if reason else "")
        return CallOutcome(Raw(encode(told)), is_error=True)

    def _outcome(self, result: bytes, media: Sequence[Media] = ()) -> CallOutcome:
        actions = self._ctx._actions
        if self._tool.return_directly:
            actions = replace(actions or Actions(), return_directly=True)
        return CallOutcome(Raw(result), actions=actions, media=tuple(media))
