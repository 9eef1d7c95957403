"""A model as a node."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from bide.agents import asking, conversation, replies
from bide.agents.live import announcer
from bide.agents.payloads import TURN, Turn
from bide.agents.prompts import Prompts
from bide.agents.toolbox import tools_by_name
from bide.agents.visit import Environment
from bide.compose.calling import Call
from bide.compose.parts import Work
from bide.engine.scope import Scope
from bide.errors import InvalidGraph, InvalidInput, TooManyTurns
from bide.events import ModelDelta, Retry, TextDelta
from bide.messages import Media, Message, Text, Usage
from bide.models import Model, Settings, resolve_model
from bide.models.base import Request, RunMemory
from bide.models.settings import NO_SETTINGS
from bide.tools import Tool

Tools = Sequence[Tool | Callable[..., Any]]
_MAX_CALLS = 20


class Generate(Work):
    """A model as a node, with tools that it may call or settings of its own. A bare model needs no such wrapper."""

    kind = name = "model"
    takes = str | Message | Text | Media | list[Message] | list[str | Text | Media]
    gives, gives_stream = Message, True

    def __init__(self, model: Model | str, *, tools: Tools = (), settings: Settings | None = None) -> None:
        if not isinstance(settings, Settings | None):
            raise InvalidGraph(f"The settings of a model node must be a bide.Settings, not {settings!r:.100}.")
        self._model, self._settings = resolve_model(model), settings or NO_SETTINGS
        self._tools = list(tools_by_name(self.name, tools).values())

    async def run(self, call: Call) -> Any:
        """A provider that pauses in its own tools is asked again, and the parts make one reply."""
        asked, parts = _as_request(call.inflow.value(), call.scope.execution.environment.prompts), list[Message]()
        for _ in range(_MAX_CALLS):
            streamed: list[str] = []
            step = asking.model_step(call.scope, self._model, call.visit.stack("model"))
            turn = await step.run(partial(self._ask, call, asked + parts, streamed), TURN)
            parts.append(reply := turn.reply)
            if streamed or call.outlet.stream or reply.finish_reason == "pause":
                rest = tuple(block for block in reply.content if not (streamed and isinstance(block, Text)))
                call.outlet.put(replace(reply, content=rest))
            if reply.finish_reason != "pause":
                content = tuple(block for part in parts for block in part.content)
                return replace(reply, content=content, usage=sum((part.usage for part in parts), Usage()))
            call.scope.safe_point("after_model")
        raise TooManyTurns(f"The provider of {call.node.name!r} paused its reply {_MAX_CALLS} times in a row.")

    async def _ask(self, call: Call, messages: list[Message], streamed: list[str], scope: Scope) -> Turn:
        environment: Environment = scope.execution.environment
        name, announce, known = call.node.name, announcer(scope), environment.models

        def pass_on(delta: ModelDelta) -> None:
            announce(delta)
            if isinstance(delta, Retry):
                call.outlet.void()
            elif isinstance(delta, TextDelta) and call.outlet.is_read:
                streamed.append(delta.text)
                call.outlet.put(Message("assistant", (Text(delta.text),)))

        memory = RunMemory(lambda: (reply for reply in known.earlier() if reply.author == name), known.worked)
        settings = environment.settings_for(call.scope.step, self._settings)
        await scope.execution.commit()
        request = Request(messages, self._tools, settings, environment.stream, memory)

        def judge(turn: Turn) -> Turn:
            replies.check_whole(name, turn.reply, may_correct=False)
            return Turn(replies.signed(turn.reply, name, {c.id for message in messages for c in message.tool_calls}))

        return await asking.ask(scope, call.visit, self._model, request, pass_on, judge)


def _as_request(input: Any, prompts: Prompts) -> list[Message]:
    items = input if isinstance(input, list) else [as_question(input) if isinstance(input, Message) else input]
    messages = items if all(isinstance(item, Message) for item in items) else [Message.user(*items)]
    if not any(message.content for message in messages):
        raise InvalidInput("A model can't be asked with no messages, or with a reply that has no text or media.")
    return conversation.made_valid(messages, prompts)


def as_question(message: Message) -> Message:
    """One model's reply is the next one's prompt."""
    return Message.user(*filter(None, [message.text]), *message.media) if message.role == "assistant" else message
