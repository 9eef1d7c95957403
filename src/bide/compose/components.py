"""Prompt templates, tools and agents as nodes."""

from collections.abc import Iterable, Mapping
from typing import Any

from bide.agents import conversation, history
from bide.agents.base import BaseAgent, Seat, missing
from bide.agents.calls import Calls, ToolErrors
from bide.agents.payloads import Input
from bide.agents.routing import check_call, check_resumable
from bide.agents.toolbox import Toolbox, tools_by_name
from bide.compose.calling import Call
from bide.compose.expected import as_fields, named_values
from bide.compose.generate import Tools, as_question
from bide.compose.parts import Work
from bide.engine.journal import Step
from bide.errors import InvalidGraph, InvalidInput, UsageError
from bide.functions import annotation_of
from bide.messages import Block, Media, Message, ToolCall, as_texts
from bide.schemas import result_json, to_json
from bide.templates import History, PromptTemplate
from bide.tools import Tool
from bide.values import as_text, decode, describe


class _Named(Work):
    """It takes values by name. If it needs just one, or knows just one, that may come bare."""

    _one_is_dict = False

    def _take_values(self, required: Iterable[str], known: Iterable[str]) -> None:
        self._required, self._known = set(required), {*required, *known}
        if len(self._required) > 1:
            self.takes = named_values(self._required, self._known - self._required)

    def _values(self, call: Call) -> dict[str, Any]:
        value = call.inflow.value()
        fields = as_fields(value)
        if isinstance(fields, Mapping) and self._required <= fields.keys():
            return dict(fields)
        if isinstance(value, Mapping) and not self._one_is_dict:
            raise InvalidInput(f"The input of {call.node.name!r} lacks {min(self._required - value.keys())!r}.")
        has_one_option = len(self._known) == 1 and value is not None
        return dict.fromkeys(self._known if has_one_option else self._required, value)


class Prompt(_Named):
    kind = name = "prompt"
    gives = list[Message]

    def __init__(self, template: PromptTemplate) -> None:
        self._template = template
        self._histories = {part.name for part in template._parts if isinstance(part, History)}
        self._take_values(template.variables, template.optional_variables)

    async def run(self, call: Call) -> Any:
        return self._template.format({name: self._filling(name, value) for name, value in self._values(call).items()})

    def _filling(self, name: str, value: Any) -> Any:
        if name in self._histories:
            return [value] if isinstance(value, Message) else value
        return as_texts(value, with_media=True) if isinstance(value, Message) else value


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
        self._parameters, properties = tool.prepare().parameters, tool.schema.get("properties")
        self._takes_nothing = properties == {}
        self.name, self._tools = tool.name, {tool.name: tool}
        self._take_values(tool.schema.get("required", ()), properties or ())
        self._one_is_dict = any(_may_be_object((properties or {}).get(name)) for name in self._required)
        if (returned := annotation_of(tool.run, "return")) in (str, int, float, bool):
            self.gives = returned

    async def run(self, call: Call) -> Any:
        values = {} if self._takes_nothing else self._values(call)
        arguments = decode(to_json(as_texts(values), f"The input of {call.node.name!r}", InvalidInput))
        if not call.scope.step.children:
            try:
                self._parameters.validate(arguments)
            except ValueError as error:
                raise InvalidInput(f"The input of {call.node.name!r} is wrong: {describe(error)}.") from None
        request = ToolCall(self.name, arguments, f"call_{call.context().idempotency_key[:16]}")
        [outcome] = await Calls(call.context(), Toolbox(call.node.name, self._tools), None, False).run([request])
        return [decode(outcome.value), *outcome.media] if outcome.media else decode(outcome.value)


def _may_be_object(schema: Any) -> bool:
    return not isinstance(schema, dict) or schema.get("type", "object") == "object"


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
            is_known = self._include_history and self._is_in_history(self.agent._store_input(input), call)
            visit = call.visit.child(
                call.scope, self.agent, None if is_known else input, with_history=self._include_history
            )
        except UsageError as error:
            raise InvalidInput(str(error)) from None
        return visit.load(await visit.run())

    def _input(self, value: Any) -> Any:
        if isinstance(value, Message):
            return as_question(value)
        if isinstance(value, list) and all(isinstance(item, Message | Block | str) for item in value):
            return value if len({isinstance(item, Message) for item in value}) < 2 else as_texts(value)
        if self.takes in (Any, str) and not isinstance(value, str | Block | None):
            media: list[Media] = []
            text = as_text(result_json(as_texts(value, with_media=True), media))
            if media:
                return Message.user(text, *media)
        return "" if value is None else as_texts(value)

    def _is_in_history(self, input: Input, call: Call) -> bool:
        """Whether it is the graph's own input or, for a model, what another agent has just said."""
        if (input.value, input.messages) == (call.visit.input.value, call.visit.input.messages):
            return True
        if not self.agent._transfers or input.messages:
            return False
        for last in history.visible_to(call.scope.step, (), call.scope.execution.environment.prompts)[-1:]:
            return last.role == "assistant" and last.author != self.name and last.text == as_text(input.value)
        return False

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
