"""Prompt templates, models, tools and agents as nodes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from bide.agents import asking, conversation, replies
from bide.agents.base import BaseAgent, Seat, missing
from bide.agents.calls import Calls, ToolErrors
from bide.agents.live import announcer
from bide.agents.payloads import TURN, Turn
from bide.agents.routing import check_call, check_resumable
from bide.agents.toolbox import Toolbox, tools_by_name
from bide.agents.visit import Environment
from bide.compose.calling import Call
from bide.compose.expected import as_fields, named_values
from bide.compose.parts import Work
from bide.engine.journal import Step
from bide.engine.scope import Scope
from bide.errors import InvalidGraph, InvalidInput, UsageError
from bide.events import ModelDelta, Retry, TextDelta
from bide.functions import annotation_of
from bide.messages import Block, Message, Text, ToolCall, as_texts
from bide.models import Model, Settings, resolve_model
from bide.models.base import Request, RunMemory
from bide.models.settings import NO_SETTINGS
from bide.schemas import to_json
from bide.templates import PromptTemplate
from bide.tools import Tool
from bide.values import decode, describe

Tools = Sequence[Tool | Callable[..., Any]]


class _Named(Work):
    """It takes values by name. If it needs just one, that may come bare."""

    def _take_values(self, required: Iterable[str], known: Iterable[str]) -> None:
        self._required = set(required)
        if len(self._required) > 1:
            self.takes = named_values(self._required, set(known) - self._required)

    def _values(self, call: Call) -> dict[str, Any]:
        value = call.inflow.value()
        fields = as_fields(value)
        if isinstance(fields, Mapping) and self._required <= fields.keys():
            return dict(fields)
        if isinstance(value, Mapping) and self._required:
            raise InvalidInput(f"The input of {call.node.name!r} lacks {min(self._required - value.keys())!r}.")
        return dict.fromkeys(self._required, value)


class Prompt(_Named):
    kind = name = "prompt"
    gives = list[Message]

    def __init__(self, template: PromptTemplate) -> None:
        self._template = template
        self._take_values(template.variables, template.optional_variables)

    async def run(self, call: Call) -> Any:
        values = self._values(call)
        return self._template.format({k: v.text if isinstance(v, Message) else v for k, v in values.items()})


class Generate(Work):
    """A model as a node, with tools that it may call or settings of its own. A bare model needs no such wrapper."""

    kind = name = "model"
    takes, gives, gives_stream = str | Message | Block | list[Message] | list[str | Block], Message, True

    def __init__(self, model: Model | str, *, tools: Tools = (), settings: Settings | None = None) -> None:
        self._model, self._settings = resolve_model(model), settings or NO_SETTINGS
        self._tools = list(tools_by_name(self.name, tools).values())

    async def run(self, call: Call) -> Any:
        turn: Turn = await asking.model_step(call.scope, self._model, call.visit.stack("model")).run(
            partial(self._ask, call), TURN
        )
        if call.outlet.stream:
            rest = tuple(block for block in turn.reply.content if not isinstance(block, Text))
            call.outlet.put(replace(turn.reply, content=rest))
        return turn.reply

    async def _ask(self, call: Call, scope: Scope) -> Turn:
        environment: Environment = scope.execution.environment
        name, announce = call.node.name, announcer(scope)

        def pass_on(delta: ModelDelta) -> None:
            announce(delta)
            if isinstance(delta, Retry):
                call.outlet.void()
            elif isinstance(delta, TextDelta) and call.outlet.is_read:
                call.outlet.put(Message("assistant", (Text(delta.text),)))

        messages = conversation.paired(
            conversation.with_call_ids(_as_request(call.inflow.value())), environment.prompts
        )
        known = environment.models
        memory = RunMemory(lambda: (reply for reply in known.earlier() if reply.author == name), known.worked)
        settings = environment.settings_for(call.scope.step, self._settings)
        await scope.execution.commit()
        request = Request(messages, self._tools, settings, environment.stream, memory)

        def judge(turn: Turn) -> Turn:
            replies.check_whole(name, turn.reply, may_correct=False)
            return Turn(replies.signed(turn.reply, name, {c.id for message in messages for c in message.tool_calls}))

        return await asking.ask(scope, call.visit, self._model, request, pass_on, judge)


def _as_request(input: Any) -> list[Message]:
    items = input if isinstance(input, list) else [input]
    if not items:
        raise InvalidInput("A model can't be asked with no messages.")
    if isinstance(input, Message):
        return [_as_question(input)]
    return items if isinstance(items[0], Message) else [Message.user(*items)]


def _as_question(message: Message) -> Message:
    """One model's reply is the next one's prompt."""
    return Message.user(*filter(None, [message.text]), *message.media) if message.role == "assistant" else message


class _Calling(Work):
    _tools: dict[str, Tool]

    def agents(self) -> Iterable[BaseAgent]:
        return [tool._agent for tool in self._tools.values() if tool._agent]

    def check_child(self, step: Step) -> None:
        assert step.parent
        if not step.finished:
            check_call(step, self._tools, step.parent.name)


class CallTool(_Calling, _Named):
    kind = "tool"

    def __init__(self, tool: Tool) -> None:
        self._parameters = tool.prepare().parameters
        self.name, self._tools = tool.name, {tool.name: tool}
        self._take_values(tool.schema.get("required", ()), tool.schema.get("properties", ()))
        if (returned := annotation_of(tool.run, "return")) in (str, int, float, bool):
            self.gives = returned

    async def run(self, call: Call) -> Any:
        arguments = decode(to_json(as_texts(self._values(call)), f"The input of {call.node.name!r}", InvalidInput))
        if not call.scope.step.children:
            try:
                self._parameters.validate(arguments)
            except ValueError as error:
                raise InvalidInput(f"The input of {call.node.name!r} is wrong: {describe(error)}.") from None
        request = ToolCall(self.name, arguments, f"call_{call.context().idempotency_key[:16]}")
        [outcome] = await Calls(call.context(), Toolbox(call.node.name, self._tools), None, False).run([request])
        return [decode(outcome.value), *outcome.media] if outcome.media else decode(outcome.value)


class RunTools(_Calling):
    """Runs the tool calls in a model's reply, as an agent does. It outputs that reply and then the results."""

    kind = name = "tools"
    takes, gives = Message, list[Message]

    def __init__(self, tools: Tools, *, tool_errors: ToolErrors = "type") -> None:
        if tool_errors not in ("type", "show", "raise"):
            raise InvalidGraph("tool_errors is 'type', 'show' or 'raise'.")
        self._tools, self._errors = tools_by_name(self.name, tools), tool_errors

    async def run(self, call: Call) -> Any:
        reply: Message = call.inflow.value()
        reply = conversation.with_call_ids([reply])[0]
        outcomes = await Calls(call.context(), Toolbox(call.node.name, self._tools), self._errors, True).run(
            reply.tool_calls
        )
        results = [
            outcome.as_message(each, call.node.name) for each, outcome in zip(reply.tool_calls, outcomes, strict=True)
        ]
        prompts = call.scope.execution.environment.prompts
        return [reply, *(conversation.capped(result, conversation.MAX_RESULT_CHARS, prompts) for result in results)]


class RunAgent(Work):
    kind = "agent"

    def __init__(self, agent: BaseAgent, include_history: bool) -> None:
        agent._check_as_root()
        self.agent, self._include_history = agent, include_history
        self.name, self.takes, self.gives = agent.name, agent._takes, agent._gives

    async def run(self, call: Call) -> Any:
        input = self._input(call.inflow.value())
        try:
            # The graph's own input is in the history already.
            is_known = self._include_history and self.agent._store_input(input) == call.visit.input
            visit = call.visit.child(
                call.scope, self.agent, None if is_known else input, with_history=self._include_history
            )
        except UsageError as error:
            raise InvalidInput(str(error)) from None
        return visit.load(await visit.run())

    def _input(self, value: Any) -> Any:
        if isinstance(value, Message):
            return _as_question(value)
        is_messages = isinstance(value, list) and all(isinstance(item, Message) for item in value)
        return "" if value is None else value if is_messages else as_texts(value)

    def types(self) -> Iterable[Any]:
        return [each for agent in self.agent._tree.values() for each in agent._types()]

    def agents(self) -> Iterable[BaseAgent]:
        return [self.agent]

    def paths(self) -> Iterable[str]:
        return [self.name]

    def check_child(self, step: Step) -> None:
        assert step.parent
        if step.name != self.name:
            raise missing(f"the agent {step.name!r}", step.parent.name)
        if not step.finished:
            check_resumable(Seat(self.agent), step)
