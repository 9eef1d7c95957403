"""An agent's `output_type`: the schema that its model is held to, and reading the answer as that type."""

import re
from typing import Any

from bide.agents.conversation import ANSWER_TOOL
from bide.errors import UsageError
from bide.messages import Message, ServerToolCall, ServerToolResult, Text
from bide.models.schemas import rewritten
from bide.schemas import as_object
from bide.tools import Tool
from bide.values import codec_for, decode, describe, encode, first_sentence

_KEY = "response"
_NOT_JSON = "it is not JSON"
_FENCED = re.compile(r"```\w*\s(.*?)```", re.DOTALL)


class OutputType:
    """Its methods raise `ValueError` for an answer that doesn't fit. It is also the parameters of its `tool`."""

    vary = False

    def __init__(self, annotation: Any) -> None:
        self.name = annotation.__name__ if isinstance(annotation, type) else f"{annotation!r:.200}"
        try:
            self.codec = codec_for(annotation)
            schema = self.codec.schema()
        except UsageError:
            raise
        except Exception as error:  # pydantic has several, such as for a written schema or an undefined name.
            advice = "Give a type that has a JSON form, such as a pydantic model"
            raise UsageError(f"{self.name} can't be an output_type: {first_sentence(error)}. {advice}.") from error
        # Titles only repeat the names, and cost tokens.
        untitled = rewritten(schema, lambda node: {k: v for k, v in node.items() if k != "title"})
        self.schema, self._wrapped = as_object(untitled, _KEY)
        self.schema_text = encode(self.schema).decode()
        self.tool = _AnswerTool(self)

    def problem(self, reply: Message) -> str:
        """What is wrong with the answer in a reply, if it has one."""
        calls = [call for call in reply.tool_calls if call.name == ANSWER_TOOL]
        if any(call.malformed is not None for call in calls):
            return _NOT_JSON
        try:
            values = [self.of_json(call.arguments) for call in calls]
            values += [self.of_reply(reply)] if reply.is_answer else []
        except ValueError as error:
            return describe(error)
        for value in values:  # A type that can't be stored is no fault of the model's, and must not strand the run.
            self.codec.dump(value, "The answer")
        return ""

    def of_reply(self, reply: Message) -> Any:
        pieces: list[str] = []
        for block in reply.content:
            if isinstance(block, ServerToolCall | ServerToolResult):
                pieces.clear()  # What came before only announced it.
            elif isinstance(block, Text):
                pieces.append(block.text)
        return self.of_text("".join(pieces))

    def of_text(self, text: str) -> Any:
        text = text.strip()
        if text.startswith("<think>"):
            text = text.partition("</think>")[2].strip()
        if text[:1] not in '{["' and len(fenced := _FENCED.findall(text)) == 1:
            text = fenced[0]
        try:
            data = decode(text)
        except (ValueError, RecursionError):
            raise ValueError(_NOT_JSON) from None
        return self.of_json(data)

    def of_json(self, data: Any) -> Any:
        is_wrapped = self._wrapped and isinstance(data, dict) and data.keys() == {_KEY}
        return self.codec.load(encode(data[_KEY] if is_wrapped else data))

    def of_result(self, result: Any) -> Any:
        """A tool's result, which may be JSON in a string."""
        try:
            return self.codec.load(encode(result))
        except ValueError:
            if not isinstance(result, str):
                raise
        return self.of_text(result)

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        self.of_json(arguments)
        return {}

    def show(self, values: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
        return arguments


class _AnswerTool(Tool):
    name, return_directly, replayed = ANSWER_TOOL, True, True

    def __init__(self, output: OutputType) -> None:
        self._parameters = output
        self.prepare()

    async def run(self) -> str:
        """Give your final answer. Call this last, on its own, once you have all that you need."""
        return "OK"
