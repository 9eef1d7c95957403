"""Requests in the Chat Completions protocol, which OpenAI and most other servers speak."""

import base64
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import groupby
from typing import Any

from msgspec.json import encode

from bide.blocks import BaseMedia
from bide.messages import Media, Message, Reasoning, Text, ToolCall, ToolResult
from bide.models.base import Request, ToolSpec
from bide.models.encoding import (
    ToolEncoder,
    as_plain_text,
    cannot_take,
    encode_messages,
    made_by_assistant,
    safe_name,
    server_tools,
    tool_choice,
    url_of,
    with_unique_ids,
)
from bide.models.openai_chat_reply import ChatDecoder
from bide.models.openai_common import REASONING_MODEL, OpenAIModel, fitted_id, image_url
from bide.models.providers import Endpoint
from bide.models.settings import NO_SETTINGS, Settings

# These two ask for a search by a field of the request, and not by a tool.
_OPENAI_SEARCH: dict[str, Any] = {"web_search_options": {}}
_DASHSCOPE_SEARCH = {"enable_search": True}
_SERVER_TOOLS: dict[str, dict[str, dict[str, Any]]] = {
    "openai": {"web_search": _OPENAI_SEARCH},
    "dashscope": {"web_search": _DASHSCOPE_SEARCH},
    "groq": {"web_search": {"type": "browser_search"}, "code_execution": {"type": "code_interpreter"}},
    "openrouter": {"web_search": {"type": "openrouter:web_search"}, "web_fetch": {"type": "openrouter:web_fetch"}},
}
_NO_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class OpenAIChat(OpenAIModel):
    """A model behind OpenAI's Chat Completions API, or any server compatible with it.

    Without `base_url` it uses OPENAI_BASE_URL and OPENAI_API_KEY. That key is never sent to another server.
    """

    protocol = "openai-chat"

    def _decoder(self, endpoint: Endpoint) -> ChatDecoder:
        return ChatDecoder(self._signer(endpoint))

    def _encode(self, endpoint: Endpoint, request: Request) -> tuple[str, dict[str, Any]]:
        body: dict[str, Any] = {"model": self.name, "messages": self._history.encode(request.messages)}
        if request.tools:
            body["tools"] = _encode_tools(request.tools)
        if request.settings is not NO_SETTINGS:
            self._add_sampling(body, request.settings)
            self._add_features(body, request)
        if request.stream:
            body["stream"] = True
            # Mistral reports usage unasked, and refuses fields that it doesn't know.
            if self._vendor != "mistral":
                body["stream_options"] = {"include_usage": True}
        return "/chat/completions", body

    @cached_property
    def _history(self) -> "_History":
        # Mistral's chat template checks the ids, wherever its models are served.
        is_mistral = self._vendor == "mistral" or re.search("[sx]tral", self.name)
        id_rule = ("[A-Za-z0-9]{9}", 9) if is_mistral else (".{1,40}", 40) if self._by_openai else None
        return _History(self._signer(self._endpoint()), self._vendor, self._at_openai, id_rule)

    def _add_sampling(self, body: dict[str, Any], settings: Settings) -> None:
        vendor = self._vendor
        # OpenAI's reasoning models refuse the old name, and many other servers ignore the new one.
        limit = "max_completion_tokens" if self._at_openai or REASONING_MODEL.match(self.name) else "max_tokens"
        effort = self._effort(settings.reasoning_effort)
        options = {
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "top_k": None if self._by_openai or vendor in ("gemini", "groq", "mistral") else settings.top_k,
            "stop": settings.stop or None,
            "random_seed" if vendor == "mistral" else "seed": None if vendor == "gemini" else settings.seed,
            limit: settings.max_tokens,
            "reasoning_effort": "xhigh" if effort == "max" and self._by_openai else effort,
        }
        body |= {name: value for name, value in options.items() if value is not None}

    def _add_features(self, body: dict[str, Any], request: Request) -> None:
        settings = request.settings
        for tool in server_tools(settings, _SERVER_TOOLS.get(self._vendor, {})):
            if tool in (_OPENAI_SEARCH, _DASHSCOPE_SEARCH):
                body |= tool
            else:
                body.setdefault("tools", []).append(tool)
        mode, name = tool_choice(request, "tools" in body)
        if mode or name:
            body["tool_choice"] = mode or {"type": "function", "function": {"name": name}}
        if settings.response_schema is not None:
            body["response_format"] = {"type": "json_schema", "json_schema": self._format(settings.response_schema)}
        if settings.cache and self._vendor == "openrouter" and self.name.startswith("anthropic/"):
            body["cache_control"] = {"type": "ephemeral"}


@ToolEncoder
def _encode_tools(tool: ToolSpec) -> object:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
    return {"type": "function", "function": function}


class _History:
    """Writes messages as one server takes them."""

    def __init__(self, signer: str, vendor: str, at_openai: bool, id_rule: tuple[str, int] | None) -> None:
        self._signer, self._vendor, self._at_openai, self._id_rule = signer, vendor, at_openai, id_rule
        self._variant = f" {vendor} {id_rule}"

    def encode(self, messages: Sequence[Message]) -> list[Any]:
        messages = with_unique_ids(messages)
        items: list[Any] = encode_messages(messages, self._signer, self._items, self._variant)
        turns: Sequence[Any] = messages  # Encoding has shown that tool messages hold only results.
        if not [result for turn in turns if turn.role == "tool" for result in turn.content if result.media]:
            return items
        # A tool message holds only text, and nothing may come between a turn's results.
        items = []
        for is_tool, group in groupby(messages, lambda message: message.role == "tool"):
            alike = list(group)
            items += encode_messages(alike, self._signer, self._items, self._variant)
            if is_tool and (parts := encode_messages(alike, self._signer, self._media, f"{self._variant} media")):
                items.append({"role": "user", "content": parts})
        return items

    def _items(self, message: Message) -> list[Any]:
        if message.role == "tool":
            return [self._result(result) for result in message.tool_results]
        if message.role == "assistant":
            return self._assistant(message)
        if len(message.content) == 1 and type(text := message.content[0]) is Text:
            return [{"role": message.role, "content": text.text}]
        if not message.media:
            return [{"role": message.role, "content": message.text}]
        parts = self._parts(block for block in message.content if isinstance(block, Text | Media))
        if all(part["type"] == "text" for part in parts):  # Servers without media may take no list.
            return [{"role": "user", "content": "\n\n".join([part["text"] for part in parts])}]
        return [{"role": "user", "content": parts}]

    def _id(self, id: str) -> str:
        return fitted_id(id, *self._id_rule) if self._id_rule else id

    def _result(self, result: ToolResult) -> dict[str, Any]:
        text = result.text
        if result.media:
            shown = [as_plain_text(media) if _is_inline(media) else f"{media.label} follows." for media in result.media]
            text = "\n\n".join(filter(None, [text, *shown]))
        return {"role": "tool", "tool_call_id": self._id(result.call_id), "content": text}

    def _media(self, message: Message) -> list[Any]:
        return [
            part
            for result in message.tool_results
            for media in result.media
            if not _is_inline(media)
            for part in self._parts(
                [Text(f"{media.label} from {result.name}, call {self._id(result.call_id)}:"), media]
            )
        ]

    def _assistant(self, message: Message) -> list[Any]:
        # The model's own speech is in the text already.
        media = [block for block in message.content if isinstance(block, BaseMedia) and block.opaque is None]
        text = message.text or " ".join([block.label for block in media])
        item: dict[str, Any] = {"role": "assistant", "content": text or None}
        if calls := message.tool_calls:
            item["tool_calls"] = [self._call(call) for call in calls]
            # Both want to see their own thinking on every call, also on one that another model made.
            if self._vendor == "deepseek":
                item["reasoning_content"] = ""
            elif self._vendor == "gemini":
                item["tool_calls"][0].setdefault("extra_content", _NO_SIGNATURE)
        elif not text:
            return []
        for block in message.content:
            if isinstance(block, Reasoning) and block.opaque:
                _return_reasoning(item, block)
        return [{"role": "user", "content": self._parts(made_by_assistant(media))}, item] if media else [item]

    def _call(self, call: ToolCall) -> dict[str, Any]:
        name = safe_name(call.name) if self._id_rule else call.name  # Servers that check ids check names too.
        function = {"name": name, "arguments": encode(call.arguments).decode()}
        item = {"id": self._id(call.id), "type": "function", "function": function}
        return item if call.opaque is None else item | {"extra_content": call.opaque}

    def _parts(self, blocks: Iterable[Text | Media]) -> list[dict[str, Any]]:
        return [self._part(block) for block in blocks if not isinstance(block, Text) or block.text]

    def _part(self, block: Text | Media) -> dict[str, Any]:
        if isinstance(block, Text) or _is_inline(block):
            return {"type": "text", "text": block.text if isinstance(block, Text) else as_plain_text(block)}
        if block.kind == "image":
            return {"type": "image_url", "image_url": {"url": image_url(block, self._at_openai)}}
        if block.kind == "video" and not self._at_openai:
            return {"type": "video_url", "video_url": {"url": url_of(block)}}
        if block.kind == "audio" and block.data:
            format = block.media_type.removeprefix("audio/").replace("mpeg", "mp3")
            if format in ("wav", "mp3") or not self._at_openai:
                # DashScope alone wants a data URL here.
                data = url_of(block) if self._vendor == "dashscope" else base64.b64encode(block.data).decode()
                return {"type": "input_audio", "input_audio": {"data": data, "format": format}}
        if block.media_type == "application/pdf":
            if self._vendor == "mistral":
                return {"type": "document_url", "document_url": url_of(block)}
            if block.data or self._vendor == "openrouter":
                return {"type": "file", "file": {"filename": block.name or "file.pdf", "file_data": url_of(block)}}
        raise cannot_take(block)


def _is_inline(media: Media) -> bool:
    return media.is_text and not media.url


def _return_reasoning(item: dict[str, Any], reasoning: Reasoning) -> None:
    """Put the reasoning and its signatures back where `ChatDecoder` found them."""
    field = reasoning.opaque.get("field")
    if field == "thinking":
        thinking = {"type": "thinking", "thinking": [{"type": "text", "text": reasoning.text}]}
        item["content"] = [thinking, {"type": "text", "text": item["content"]}] if item["content"] else [thinking]
    elif field:
        item[field] = reasoning.text
    item.update(reasoning.opaque.get("message", ()))
