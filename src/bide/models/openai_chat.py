"""Requests in the Chat Completions protocol, which OpenAI and most other servers speak."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from msgspec.json import encode

from bide.messages import Message, Reasoning, ToolCall
from bide.models.base import OutputMode, Request, ToolSpec
from bide.models.encoding import ToolEncoder, encode_messages
from bide.models.http import HttpModel
from bide.models.openai_chat_reply import ChatDecoder
from bide.models.providers import DEEPSEEK, OPENAI, Endpoint

_OPENAI_HOSTS = ("api.openai.com", ".azure.com")
_OPENAI_REASONING_MODEL = re.compile(r"gpt-[5-9]|o\d")


class OpenAIChat(HttpModel):
    """A model behind OpenAI's Chat Completions API, or any server compatible with it.

    Without `base_url` it uses OPENAI_BASE_URL and OPENAI_API_KEY. That key is never sent to another server.
    """

    protocol, default_provider = "openai-chat", OPENAI

    def _headers(self, key: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {key}"} if key else {}

    def _output_mode(self, endpoint: Endpoint, schema: Mapping[str, Any], with_tools: bool) -> OutputMode:
        return "tool"

    def _encode(self, endpoint: Endpoint, request: Request) -> tuple[str, dict[str, Any]]:
        messages, tools, settings, stream = request.messages, request.tools, request.settings, request.stream
        provider = self._signer(endpoint)
        # In thinking mode DeepSeek wants the field on every call, also on one that another model made.
        pad_reasoning = self._provider is DEEPSEEK or endpoint.host == "api.deepseek.com"
        convert = partial(_items, provider, pad_reasoning)
        body: dict[str, object] = {
            "model": self.name,
            "messages": encode_messages(messages, provider, convert, " padded" * pad_reasoning),
        }
        if tools:
            body["tools"] = _encode_tools(tools)
            if settings.tool_choice:
                body["tool_choice"] = settings.tool_choice
        for option in ("temperature", "top_p", "stop", "seed"):
            if (value := getattr(settings, option)) is not None:
                body[option] = value
        if settings.max_tokens is not None:
            # OpenAI's reasoning models refuse the old name, and many other servers ignore the new one.
            is_openai = endpoint.host.endswith(_OPENAI_HOSTS) or _OPENAI_REASONING_MODEL.match(self.name)
            body["max_completion_tokens" if is_openai else "max_tokens"] = settings.max_tokens
        if stream:
            body["stream"] = True
            # Mistral reports usage unasked, and refuses fields that it doesn't know.
            if endpoint.host != "api.mistral.ai":
                body["stream_options"] = {"include_usage": True}
        return "/chat/completions", body

    def _decoder(self, endpoint: Endpoint) -> ChatDecoder:
        return ChatDecoder(self._signer(endpoint))


@ToolEncoder
def _encode_tools(tool: ToolSpec) -> object:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
    return {"type": "function", "function": function}


def _items(provider: str, pad_reasoning: bool, message: Message) -> list[object]:
    if message.role == "tool":
        return [{"role": "tool", "tool_call_id": item.call_id, "content": item.text} for item in message.tool_results]
    if message.role != "assistant":
        return [{"role": message.role, "content": message.text}]
    item: dict[str, Any] = {"role": "assistant", "content": message.text or None}
    if calls := message.tool_calls:
        item["tool_calls"] = [_call(call) for call in calls]
        if pad_reasoning:
            item["reasoning_content"] = ""
    elif not item["content"]:
        return []
    for block in message.content:
        if isinstance(block, Reasoning) and block.provider == provider and block.opaque:
            _return_reasoning(item, block)
    return [item]


def _call(call: ToolCall) -> dict[str, object]:
    function = {"name": call.name, "arguments": encode(call.arguments).decode()}
    return {"id": call.id, "type": "function", "function": function}


def _return_reasoning(item: dict[str, Any], reasoning: Reasoning) -> None:
    """Put the reasoning and its signatures back where `ChatDecoder` found them."""
    field = reasoning.opaque.get("field")
    if field == "thinking":
        thinking = {"type": "thinking", "thinking": [{"type": "text", "text": reasoning.text}]}
        item["content"] = [thinking, {"type": "text", "text": item["content"]}] if item["content"] else [thinking]
    elif field:
        item[field] = reasoning.text
    item.update(reasoning.opaque.get("message", ()))
    for call, extra in zip(item.get("tool_calls", ()), reasoning.opaque.get("calls", ()), strict=False):
        if extra:
            call["extra_content"] = extra
