"""A model call as a step. Under middleware, each real request is a step of its own inside it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec import Raw
from msgspec.structs import replace

from bide.agents import conversation, replies
from bide.agents.middleware import SKIPPED, ModelRequest, Stack
from bide.agents.payloads import TURN, Turn
from bide.context import Context
from bide.engine.records import NULL
from bide.engine.scope import Scope
from bide.engine.steps import committed, stored
from bide.errors import BideError, InvalidOutput, ModelError, UsageError
from bide.events import ModelDelta, Retry, TextDelta
from bide.messages import Message
from bide.models import Model, Settings, ToolSpec, resolve_model
from bide.models.base import Request, name_of
from bide.models.settings import NO_SETTINGS
from bide.values import digest, encode

if TYPE_CHECKING:
    from collections.abc import Sequence

    from bide.agents.visit import Visit

OnDelta = Callable[[ModelDelta], None]


def model_step(scope: Scope, model: Model, stack: Stack) -> Scope:
    """A step that makes a request itself has its model's name as its input."""
    return scope.child("model", "model", NULL if stack else Raw(encode(name_of(model))))


async def ask(
    scope: Scope, visit: "Visit", model: Model, request: Request, on_delta: OnDelta, judge: Callable[[Turn], Turn]
) -> Turn:
    """`judge` raises `ModelError` for a reply that won't do."""
    stack = visit.stack("model", own_hooks=scope.step.kind == "model")
    if not (stack or scope.step.started.input == NULL):
        return judge(await _receive(model, request, on_delta, scope))
    while True:
        is_replay, position = scope.replaying, scope.position
        try:
            turn = await _Wrapped(scope, request, on_delta, stack).run(Context(scope, visit), model)
        except InvalidOutput as error:
            if is_replay and scope.position > position and not scope.failed_child(error):
                continue  # A hook has refused the recorded replies again, so the resume asks for new ones.
            raise
        try:
            return judge(turn)
        except ModelError:
            if not is_replay:  # Otherwise this is the reply that failed the run, and the resume asks again.
                raise


def generate(
    parent: Scope,
    visit: "Visit",
    model: Model | str,
    messages: "Sequence[Message]",
    tools: "Sequence[ToolSpec]",
    settings: Settings | None,
) -> Awaitable[Message]:
    """`ctx.generate`."""
    if isinstance(messages, str) or not all(isinstance(message, Message) for message in messages):
        raise UsageError("A model takes a list of messages, such as [Message.user('Hi')].")
    resolved, request = resolve_model(model), Request(list(messages), tools, settings or NO_SETTINGS)

    def judge(turn: Turn) -> Turn:
        replies.check_whole(parent.step.address, turn.reply, may_correct=False)
        return turn

    async def body(scope: Scope) -> Turn:
        await scope.execution.commit()
        return await ask(scope, visit, resolved, request, lambda delta: None, judge)

    async def reply() -> Message:
        return (await scope.run(body, TURN)).reply

    parent.safe_point()
    fingerprint = digest([[message.text for message in messages]])
    entry = NULL if visit.guards else Raw(encode(name_of(resolved)))
    scope = parent.child("generate", "generate", entry, fingerprint, ordered=True)
    return committed(scope, reply)


async def _receive(model: Model, request: Request, on_delta: OnDelta, scope: Scope) -> Turn:
    if scope.observe:
        scope.subject = _as_seen(request, model)
    response = await replies.receive(model, request, on_delta)
    return Turn(response.reply, response.kept)


def _as_seen(request: Request, model: Model) -> ModelRequest:
    messages = request.messages
    count = int(bool(messages) and messages[0].role == "system")
    instruction = messages[0].text if count else ""
    return ModelRequest(instruction, list(messages[count:]), list(request.tools), request.settings, model)


@dataclass(slots=True, eq=False)
class _Sent:
    """One request of a hook's. Several may be under way at once."""

    tools: "Sequence[ToolSpec]"
    deltas: list[ModelDelta] = field(default_factory=list)
    turn: Turn | None = None


class _Wrapped:
    """One model call on its way through middleware."""

    _shown: _Sent | None = None  # The request whose deltas readers have seen.

    def __init__(self, scope: Scope, request: Request, on_delta: OnDelta, stack: Stack) -> None:
        self._scope, self._request, self._on_delta, self._stack = scope, request, on_delta, stack
        self._prompts = scope.execution.environment.prompts
        self._sent: list[_Sent] = []
        assert scope.step.parent
        self._author = scope.step.parent.name if scope.step.kind == "model" else None

    async def run(self, ctx: Context[Any], model: Model) -> Turn:
        scope = self._scope
        reply: Message = await scope.settle_hooks(self._stack.run(ctx, self._send, _as_seen(self._request, model)))
        for step in scope.skipped():
            if step.kind == "request":
                scope.give_up(step, BideError(SKIPPED))
        scope.check_nothing_skipped()
        answered = [(sent, sent.turn) for sent in reversed(self._sent) if sent.turn]
        chosen = [(sent, turn) for sent, turn in answered if turn.reply.content == reply.content]
        self._show(chosen[0][0] if chosen else None, reply)
        if not answered:
            return Turn(reply)
        sent, turn = (chosen or answered)[0]
        # A tool that middleware has hidden can't be called, unless by middleware itself.
        made = {call.name for call in turn.reply.tool_calls}
        hidden = made & {spec.name for spec in self._request.tools} - {spec.name for spec in sent.tools}
        return Turn(reply, turn.before, hidden=tuple(sorted(hidden)))

    def _show(self, source: _Sent | None, reply: Message) -> None:
        """Leave readers with the deltas of this reply, and of no other."""
        if source and source is self._shown:
            return
        self._void("Middleware replaced the reply.")
        whole = [TextDelta(reply.text)] if self._request.stream and reply.text else []
        for delta in (source and source.deltas) or whole:
            self._on_delta(delta)

    async def _send(self, seen: ModelRequest) -> Message:
        model, request = resolve_model(seen.model), self._rebuilt(seen)
        scope = self._scope.child("request", "request", Raw(encode(name_of(model))))
        self._void("Middleware asked again.")
        self._sent.append(sent := _Sent(request.tools))

        async def body(scope: Scope) -> Turn:
            await scope.execution.commit()
            turn = await _receive(model, request, partial(self._take, sent), scope)
            # As it will be in the history, so that it is stored once.
            return replace(turn, reply=replies.signed(turn.reply, self._author, set())) if self._author else turn

        await self._scope.await_for_hook(scope, stored(scope, partial(scope.run, body, TURN)))
        assert scope.step.output
        sent.turn = scope.step.result(TURN)
        reply: Message = TURN.load(scope.step.output).reply  # A copy, so that a change in place is noticed.
        return reply

    def _rebuilt(self, seen: ModelRequest) -> Request:
        original = self._request
        if not (isinstance(seen.instruction, str) and isinstance(seen.settings, Settings)):
            raise UsageError("A request's instruction must be text, and its settings a bide.Settings.")
        if added := {spec.name for spec in seen.tools} - {spec.name for spec in original.tools}:
            raise UsageError(f"Middleware added the tool {min(added)!r} to a request. List it in its `tools` instead.")
        system = [each for each in original.messages[:1] if each.role == "system"]
        messages = list(seen.messages)
        if messages != original.messages[len(system) :]:
            messages = conversation.made_valid(messages, self._prompts)
        if seen.instruction != (system[0].text if system else ""):
            system = [Message.system(seen.instruction)] if seen.instruction else []
        settings, offered = seen.settings, {spec.name for spec in seen.tools}
        if settings.tool_choice in {spec.name for spec in original.tools} - offered:
            settings = replace(settings, tool_choice=None)
        return replace(original, messages=system + messages, tools=list(seen.tools), settings=settings)

    def _take(self, sent: _Sent, delta: ModelDelta) -> None:
        is_live = sent is self._sent[-1] and not self._stack.holds_deltas
        if isinstance(delta, Retry):
            sent.deltas = []
            if self._shown in (None, sent):
                self._shown = None
                self._on_delta(delta)
        else:
            sent.deltas.append(delta)
            if is_live:
                self._shown = sent
                self._on_delta(delta)

    def _void(self, why: str) -> None:
        if self._shown:
            self._on_delta(Retry(why, len(self._sent), 0))
        self._shown = None
