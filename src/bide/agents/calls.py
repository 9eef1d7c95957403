"""A reply's tool calls as steps: through middleware to their tools, and what the model is told of an error."""

import logging
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from typing import Any, Literal

from msgspec import Raw
from msgspec.structs import replace

from bide.agents.base import missing
from bide.agents.confirming import Confirming, edit_note
from bide.agents.conversation import ANSWER_TOOL
from bide.agents.live import announcer
from bide.agents.middleware import SKIPPED
from bide.agents.payloads import CALL, CALL_ENTRY, CALL_OUTCOME, CallEntry, CallOutcome
from bide.agents.prompts import Prompts
from bide.agents.toolbox import Toolbox
from bide.context import Actions, Context
from bide.engine import failures
from bide.engine.journal import Step
from bide.engine.scope import Scope
from bide.engine.steps import stored
from bide.errors import BideError, CallRejected, ToolError
from bide.events import LiveEvent
from bide.messages import Media, ToolCall
from bide.schemas import result_json, to_json
from bide.tools import Tool
from bide.values import as_text, decode, encode, scrub

log = logging.getLogger("bide")
ToolErrors = Literal["type", "show", "raise"]
Announce = Callable[[LiveEvent], None]


class Calls:
    """Runs the calls of one model's replies. If `errors` is None, no model made the call, so every refusal raises."""

    _cut_off = False
    _hidden: Collection[str] = ()

    def __init__(self, ctx: Context[Any], toolbox: Toolbox, errors: ToolErrors | None, parallel: bool) -> None:
        self._scope, self._visit, self._toolbox = ctx._scope, ctx._visit, toolbox
        self._errors, self._parallel, self._stack = errors, parallel, ctx._visit.stack("tool")
        self._prompts: Prompts = ctx._execution.environment.prompts

    async def run(
        self, calls: list[ToolCall], cut_off: bool = False, hidden: Collection[str] = ()
    ) -> list[CallOutcome]:
        self._cut_off, self._hidden = cut_off, hidden
        if len(calls) > 1 and self._parallel:
            started = [partial(self._start(call).run, partial(self._call, call), CALL_OUTCOME) for call in calls]
            return await self._scope.join(started)
        return [await self._start(call).run(partial(self._call, call), CALL_OUTCOME) for call in calls]

    def _start(self, call: ToolCall) -> Scope:
        is_lent = call.name not in self._toolbox.declared
        # A typed answer is a reply, whether or not its model needs a tool to give it.
        is_wrapped = bool(self._stack) and call.name != ANSWER_TOOL
        # The reply has its signature.
        entry = CallEntry(call.name, call.arguments, call.id, call.malformed, is_wrapped, is_lent)
        return self._scope.child("tool", call.name, Raw(encode(entry)))

    async def _call(self, call: ToolCall, scope: Scope) -> CallOutcome:
        # A call keeps the form that it began in, whatever middleware a deploy has added or removed.
        is_new = scope.step.id >= scope.execution.first_new_step
        wrapped = _Wrapped(self, call, scope) if (self._stack or not is_new) and _is_wrapped(scope.step) else None
        try:
            outcome = await (wrapped.run() if wrapped else self._execute(call, None, scope))
        except Exception as error:
            if (told := self._explain(wrapped.source_of(error) if wrapped else scope.step, error)) is None:
                raise
            whole = None if isinstance(error, CallRejected) else told
            if not isinstance(error, ToolError | CallRejected):
                log.warning("Tool %r of agent %r failed", call.name, self._visit.seat.agent.name, exc_info=error)
                whole = str(failures.store(error))
            if scope.observe and whole:
                scope.reported = error
            outcome = CallOutcome(Raw(encode(told)), is_error=True, error=whole)
        inner = wrapped.latest if wrapped else scope.step
        note = edit_note(inner, self._prompts) if inner and inner.questions else ""
        return replace(outcome, note=note) if note else outcome

    def _explain(self, source: Step | None, error: Exception) -> str | None:
        """`source` is the step of the tool that raised it. An error of middleware's own has none."""
        if self._errors and isinstance(error, ToolError | CallRejected):
            return scrub(str(error))
        # An agent inside a tool fails the run, which can then be resumed inside it with nothing repeated.
        if self._errors in ("raise", None) or source is None or (source.children and not source.attempts):
            return None
        shown = str(failures.store(error)) if self._errors == "show" else type(error).__name__
        return self._prompts.tool_failed.format(error=shown)

    async def _execute(self, call: ToolCall, announce: Announce | None, scope: Scope) -> CallOutcome:
        prompts = self._prompts
        tool = self._toolbox.fixed.get(call.name) or await self._lent(call.name, scope)
        if tool is None or call.name in self._hidden:
            known = [name for name in self._toolbox.fixed | (self._toolbox.current or {}) if name not in self._hidden]
            refusal = prompts.hidden_tool if tool else prompts.unknown_tool
            raise ToolError(refusal.format(tool=call.name, tools=", ".join(known) or "none"))
        if call.malformed is not None:
            raise ToolError(prompts.malformed_arguments.format(text=call.malformed[:1000]))
        if self._cut_off:
            raise ToolError(prompts.reply_cut_off)
        confirming = Confirming(tool, call, Context(scope, self._visit, call.id), prompts)
        return await confirming.run(self._errors == "type", announce)

    async def _lent(self, name: str, scope: Scope) -> Tool | None:
        toolbox, execution, step = self._toolbox, scope.execution, scope.step
        if (tools := toolbox.current) is None:
            await execution.commit()
            siblings = reversed(self._scope.step.children.values())
            asked = next((each for each in siblings if each.kind == "model"), None)
            try:
                tools = await toolbox.refresh(Context(scope, self._visit, read_only=True), asked)
            except Exception as error:
                failure = BideError(f"A toolset of {toolbox.owner!r} failed: {failures.store(error)}. Resume the run.")
                failure.__cause__ = error
                raise execution.abort(failure) from error
        if name not in tools and (step.attempts or step.questions or step.children):
            raise execution.abort(missing(f"the tool {name!r}", toolbox.owner))
        return tools.get(name)


def _is_wrapped(step: Step) -> bool:
    return bool(CALL_ENTRY.load(step.started.input).wrapped)


class _Wrapped:
    """One call on its way through middleware. Each time that reaches the tool is a step of its own."""

    latest: Step | None = None
    _outcome: CallOutcome | None = None

    def __init__(self, calls: Calls, call: ToolCall, scope: Scope) -> None:
        self._calls, self._call, self._scope, self._stack = calls, call, scope, calls._stack
        self._announce = announcer(scope)
        self._held: list[LiveEvent] = []

    def source_of(self, error: Exception) -> Step | None:
        step = self._scope.failed_child(error)
        return step if step and step.kind == "call" and not (step.failed and step.failed.cut_off) else None

    async def run(self) -> CallOutcome:
        scope = self._scope
        ctx: Context[Any] = Context(scope, self._calls._visit, self._call.id)
        ctx._explain = lambda error: self._calls._explain(self.source_of(error), error)
        ctx._inner_actions = lambda: self._outcome.actions if self._outcome else None
        await scope.execution.commit()  # Hooks may take long, and the model's reply is not stored yet.
        try:
            hooks = self._stack.run(ctx, self._enter, CALL.load(scope.step.started.input))
            result = await scope.settle_hooks(hooks, keeps_result=True)
        except Exception as error:
            if ctx.explain(error) is not None:
                await self._end_skipped()
            raise
        await self._end_skipped()
        scope.check_nothing_skipped()
        inner, actions = self._outcome, ctx._actions
        if inner and inner.actions:
            own = actions or Actions()
            actions = Actions(
                *(getattr(own, name) or getattr(inner.actions, name) for name in Actions.__struct_fields__)
            )
        if inner and _is_same(result, _result_of(inner)):
            for delta in self._held:
                self._announce(delta)
            return replace(inner, actions=actions)
        media: list[Media] = []
        return CallOutcome(Raw(result_json(result, media)), actions=actions, media=tuple(media))

    async def _enter(self, call: ToolCall) -> Any:
        arguments = to_json(call.arguments, f"The arguments that middleware gave {call.name!r}")
        is_same = arguments == encode(CALL.load(self._scope.step.started.input).arguments)
        malformed = None if call.arguments else call.malformed
        entry = CallEntry(call.name, {} if is_same else decode(arguments), self._call.id, malformed, unchanged=is_same)
        scope = self._scope.child("call", "call", Raw(encode(entry)))
        self.latest = scope.step
        held: list[LiveEvent] = []
        await self._scope.await_for_hook(scope, self._run(scope, held))
        outcome: CallOutcome = scope.step.result(CALL_OUTCOME)
        self._outcome, self._held = outcome, held
        return _result_of(outcome)

    async def _run(self, scope: Scope, held: list[LiveEvent]) -> CallOutcome:
        # What was recorded runs, so no hook can change a call after a person has seen it.
        call = CALL.load(scope.step.started.input)
        if CALL_ENTRY.load(scope.step.started.input).unchanged:
            call = replace(call, arguments=CALL.load(self._scope.step.started.input).arguments)
        announce = held.append if self._stack.holds_deltas else self._announce
        return await stored(scope, partial(scope.run, partial(self._calls._execute, call, announce), CALL_OUTCOME))

    async def _end_skipped(self) -> None:
        """A hook that skips a call which it had begun, as after a deploy, must not hide its effect."""
        for step in self._scope.skipped():
            if step.kind == "call" and step.outermost_doubts():
                with suppress(CallRejected):
                    await self._run(self._scope.again(step), [])
            elif step.kind == "call":
                self._scope.give_up(step, BideError(SKIPPED))


def _result_of(outcome: CallOutcome) -> Any:
    if outcome.media:
        return [as_text(outcome.value), *outcome.media]
    try:
        return decode(outcome.value)
    except (ValueError, RecursionError):  # Too deep or too long a number to be read back.
        return as_text(outcome.value)


def _is_same(result: Any, original: Any) -> bool:
    return type(result) is type(original) and bool(result == original)
