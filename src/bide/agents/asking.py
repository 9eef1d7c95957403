"""A model call as a step. Under middleware, each real request is a step of its own inside it."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec import Raw
from msgspec.structs import replace

from bide.agents import conversation, replies
from bide.agents.middleware import ModelRequest, Stack
from bide.agents.payloads import TURN, Turn
from bide.context import Context
from bide.engine.records import NULL
from bide.engine.scope import Scope
from bide.engine.steps import committed, stored
from bide.errors import ModelError, UsageError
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
    stack = visit.stack("model")
    if not (stack or scope.step.started.input == NULL):
        return judge(await _receive(model, request, on_delta, scope))
    while True:
        is_replay = scope.replaying
        turn = await _Wrapped(scope, request, on_delta, stack).run(Context(scope, visit), model)
        try:
            return judge(turn)
        except ModelError:
            if not is_replay:  # Otherwise this is the reply that failed the run, and the resume asks again.
                raise


def generate(
    parent: Scope,
    model: Model | str,
    messages: "Sequence[Message]",
    tools: "Sequence[ToolSpec]",
    settings: Settings | None,
) -> Awaitable[Message]:
    """`ctx.generate`."""
    if isinstance(messages, str) or not all(isinstance(message, Message) for message in messages):
        raise UsageError("A model takes a list of messages, such as [Message.user('Hi')].")
    resolved, request = resolve_model(model), Request(list(messages), tools, settings or NO_SETTINGS)

    async def body(scope: Scope) -> Turn:
        await scope.execution.commit()
        turn = await _receive(resolved, request, lambda delta: None, scope)
        replies.check_whole(parent.step.address, turn.reply, may_correct=False)
        return turn

    async def reply() -> Message:
        return (await scope.run(body, TURN)).reply

    parent.safe_point()
    fingerprint = digest([[message.text for message in messages]])
    scope = parent.child("generate", "generate", Raw(encode(name_of(resolved))), fingerprint, ordered=True)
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


class _Wrapped:
    """One model call on its way through middleware."""

    _latest: Turn | None = None

    def __init__(self, scope: Scope, request: Request, on_delta: OnDelta, stack: Stack) -> None:
        self._scope, self._request, self._on_delta, self._stack = scope, request, on_delta, stack
        self._prompts = scope.execution.environment.prompts
        self._deltas: list[ModelDelta] = []  # Those of the latest request, whether they are held or were shown.
        self._offered = request.tools

    async def run(self, ctx: Context[Any], model: Model) -> Turn:
        reply: Message = await self._stack.run(ctx, self._send, _as_seen(self._request, model))
        for step in self._scope.skipped():
            step.optional |= step.kind == "request"
        self._scope.check_nothing_skipped()
        latest = self._latest
        if not (self._deltas and latest and latest.reply.content == reply.content):
            self._void("Middleware replaced the reply.")
            if self._request.stream and reply.text:
                self._on_delta(TextDelta(reply.text))
        elif self._stack.holds_deltas:
            for delta in self._deltas:
                self._on_delta(delta)
        # A tool that middleware has hidden can't be called, unless by middleware itself.
        made = {call.name for call in latest.reply.tool_calls} if latest else set()
        hidden = made & {spec.name for spec in self._request.tools} - {spec.name for spec in self._offered}
        return Turn(reply, latest.before if latest else (), hidden=tuple(sorted(hidden)))

    async def _send(self, seen: ModelRequest) -> Message:
        model, request = resolve_model(seen.model), self._rebuilt(seen)
        self._void("Middleware asked again.")
        self._offered = request.tools

        async def body(scope: Scope) -> Turn:
            await scope.execution.commit()
            return await _receive(model, request, self._take, scope)

        scope = self._scope.child("request", "request", Raw(encode(name_of(model))))
        self._latest = await stored(scope, partial(scope.run, body, TURN))
        return self._latest.reply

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
        return replace(original, messages=system + messages, tools=list(seen.tools), settings=seen.settings)

    def _take(self, delta: ModelDelta) -> None:
        if isinstance(delta, Retry):
            self._deltas = []
        else:
            self._deltas.append(delta)
        if isinstance(delta, Retry) or not self._stack.holds_deltas:
            self._on_delta(delta)

    def _void(self, why: str) -> None:
        if self._deltas and not self._stack.holds_deltas:
            self._on_delta(Retry(why, 1, 0))
        self._deltas = []
