"""Requests in OpenAI's Responses protocol. The server stores nothing, so each one holds the whole history."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from msgspec.json import encode

from bide.messages import Block, Image, Media, Message, Reasoning, ServerToolCall, Text, ToolCall, ToolResult
from bide.models.base import Request, ToolSpec
from bide.models.encoding import (
    ToolEncoder,
    as_plain_text,
    cannot_take,
    deferral,
    encode_messages,
    made_by_assistant,
    portable,
    safe_name,
    server_tools,
    tool_choice,
    url_of,
    with_tool_search,
    with_unique_ids,
)
from bide.models.failures import unsupported
from bide.models.openai_common import PLAIN_MODEL, REASONING_MODEL, OpenAIModel, fitted_id, image_url
from bide.models.openai_responses_reply import ResponsesDecoder
from bide.models.providers import Endpoint

Item = dict[str, Any]
_SERVER_TOOLS: dict[str, Item] = {
    "web_search": {"type": "web_search"},
    "code_execution": {"type": "code_interpreter", "container": {"type": "auto"}},
}
# What these tools gave is left out of a reply unless it is asked for, and so would be missing from the history.
_RESULTS = {"code_interpreter": "code_interpreter_call.outputs", "file_search": "file_search_call.results"}


class OpenAIResponses(OpenAIModel):
    """A model behind OpenAI's Responses API, or a server compatible with it.

    Without `base_url` it uses OPENAI_BASE_URL and OPENAI_API_KEY. That key is never sent to another server.
    """

    protocol = "openai-responses"

    def _decoder(self, endpoint: Endpoint) -> ResponsesDecoder:
        return ResponsesDecoder(self._signer(endpoint))

    def _signer(self, endpoint: Endpoint) -> str:
        # A model that doesn't reason refuses the encrypted reasoning of one that does.
        return super()._signer(endpoint) + ("/plain" if PLAIN_MODEL.match(self.name) else "")

    def _encode(self, endpoint: Endpoint, request: Request) -> tuple[str, dict[str, Any]]:
        settings = request.settings
        if settings.stop:
            raise unsupported("stop strings", "Use OpenAIChat, or leave them out.")
        instructions, items = self._input(with_unique_ids(request.messages), self._signer(endpoint))
        hosted = with_tool_search(server_tools(settings, _SERVER_TOOLS), request.tools, {"type": "tool_search"})
        tools = [*_encode_tools(request.tools), *hosted]
        mode, name = tool_choice(request, bool(tools))
        effort, schema = self._effort(settings.reasoning_effort), settings.response_schema
        body = {
            "model": self.name,
            "instructions": instructions or None,
            "input": items,
            "store": False,
            "include": self._include(hosted, effort) or None,
            "tools": tools or None,
            "tool_choice": {"type": "function", "name": name} if name else mode,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "max_output_tokens": settings.max_tokens,
            "reasoning": effort and {"effort": effort} | ({} if effort == "none" else {"summary": "auto"}),
            "text": None if schema is None else {"format": {"type": "json_schema", **self._format(schema)}},
            "stream": request.stream or None,
        }
        return "/responses", {name: value for name, value in body.items() if value is not None}

    def _include(self, hosted: list[Mapping[str, Any]], effort: str | None) -> list[str]:
        # Asking a model that doesn't reason is an error, and the name of an Azure deployment may say nothing.
        reasons = effort or REASONING_MODEL.match(self.name) if self._vendor == "azure" else True
        include = [name for kind, name in _RESULTS.items() if any(tool.get("type") == kind for tool in hosted)]
        return ["reasoning.encrypted_content", *include] if reasons and not PLAIN_MODEL.match(self.name) else include

    def _input(self, messages: Sequence[Message], signer: str) -> tuple[str, list[Any]]:
        if messages and messages[0].role == "system":
            items = encode_messages(messages[1:], signer, self._items, self._vendor)
            if items:  # The input may not be empty.
                return portable(messages[0], signer).text, items
        return "", encode_messages(messages, signer, self._items, self._vendor)

    def _items(self, message: Message) -> list[Item]:
        if message.role == "tool":
            return [self._result(result) for result in message.tool_results]
        if message.role != "assistant":
            blocks = (block for block in message.content if isinstance(block, Text | Media))
            return [{"role": message.role, "content": self._parts(blocks) if message.media else message.text}]
        items = _paired([item for block in message.content if (item := _item(block))])
        if not (media := [block for block in message.media if block.opaque is None]):
            return items
        labels = {"role": "assistant", "content": " ".join([block.label for block in media])}
        return [{"role": "user", "content": self._parts(made_by_assistant(media))}, *(items or [labels])]

    def _result(self, result: ToolResult) -> Item:
        output = self._parts([Text(result.text), *result.media]) if result.media else result.text
        return {"type": "function_call_output", "call_id": _call_id(result.call_id), "output": output}

    def _parts(self, blocks: Iterable[Text | Media]) -> list[Item]:
        return [self._part(block) for block in blocks if not isinstance(block, Text) or block.text]

    def _part(self, block: Text | Media) -> Item:
        if isinstance(block, Text) or (block.is_text and block.data):
            return {"type": "input_text", "text": block.text if isinstance(block, Text) else as_plain_text(block)}
        if block.kind == "image":
            return {"type": "input_image", "image_url": image_url(block, self._at_openai), "detail": "auto"}
        if block.kind == "audio" and block.data:
            return {"type": "input_audio", "audio_url": url_of(block)}
        if block.kind != "file":
            raise cannot_take(block)
        if block.url:
            return {"type": "input_file", "file_url": block.url}
        from mimetypes import guess_extension

        name = block.name or f"file{guess_extension(block.media_type) or ''}"
        return {"type": "input_file", "filename": name, "file_data": url_of(block)}


@ToolEncoder
def _encode_tools(tool: ToolSpec) -> object:
    # Left unsaid, strict is true, and every optional parameter becomes required.
    function = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
    return {"type": "function", **function, "strict": False, **deferral(tool)}


def _call_id(id: str) -> str:
    return fitted_id(id, ".{1,64}", 40)


def _item(block: Block) -> Item | None:
    """The output item that `ResponsesDecoder` made the block from. Citations and results are part of another's."""
    match block:
        case Text():
            return {"role": "assistant", "content": block.text, **(block.opaque or {})}
        case ToolCall():
            call = {"type": "function_call", "call_id": _call_id(block.id), "name": safe_name(block.name)}
            return {**call, "arguments": encode(block.arguments).decode(), **(block.opaque or {})}
        case Reasoning(opaque=dict(opaque)):
            return _reasoning(block.text, opaque)
        case ServerToolCall(opaque=dict(opaque)):
            return opaque | ({"action": block.arguments} if "action" in opaque else block.arguments)
        case Image(opaque=dict(opaque)):
            return opaque | {"result": base64.b64encode(block.data).decode()}
    return None


def _reasoning(text: str, opaque: Item) -> Item:
    """Cut the text into its parts again, of which `opaque` has the lengths."""
    item: Item = {"type": "reasoning", "summary": []} | opaque
    end = 0
    for field, kind in (("summary", "summary_text"), ("content", "reasoning_text")):
        if field in opaque:
            item[field] = [{"type": kind, "text": text[end : (end := end + length)]} for length in opaque[field]]
    return item


def _paired(items: list[Item]) -> list[Item]:
    """Reasoning is refused without the item that followed it, and an item's id without the reasoning before it."""
    following: Item | None = None
    for item in reversed(items):
        if item.get("type") == "reasoning":
            next_id = item.pop("before", None)
            if not following or following.get("id") != next_id:
                item.clear()
        following = item
    paired: list[Item] = []
    after_reasoning = False
    for item in items:
        if not item or item.get("type") == "reasoning":
            after_reasoning = bool(item)
        elif not after_reasoning and item.get("type") in (None, "function_call"):
            item.pop("id", None)
        if item:
            paired.append(item)
    return _tidied(paired)


def _tidied(items: list[Item]) -> list[Item]:
    """Give messages their form. Without ids, neighbouring text is one message, and none stands after a call."""
    if not any("id" in item or item.get("type") == "reasoning" for item in items):
        items.sort(key=lambda item: item.get("type") == "function_call")
    tidy: list[Item] = []
    for loose, group in groupby(items, lambda item: "type" not in item and "id" not in item and [item.get("phase")]):
        alike = list(group)
        if not loose:
            tidy += [item if "type" in item else _output_message(item) for item in alike]
        elif text := "".join([item["content"] for item in alike]):
            tidy.append(alike[0] | {"content": text})
    return tidy


def _output_message(item: Item) -> Item:
    part = {"type": "output_text", "text": item["content"], "annotations": []}
    return item | {"type": "message", "status": "completed", "content": [part]}
