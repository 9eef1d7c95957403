"""Requests in Gemini's generateContent protocol, at Google's own API or on Vertex AI."""

import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote

from msgspec import Struct

from bide.blocks import BaseMedia
from bide.messages import Block, Media, Message, Reasoning, ServerToolCall, ServerToolResult, Text, ToolCall, ToolResult
from bide.models.base import OutputMode, Request, ToolSpec
from bide.models.encoding import (
    ToolEncoder,
    as_plain_text,
    encode_each,
    encode_messages,
    portable,
    server_tools,
    tool_choice,
)
from bide.models.failures import Failure, unsupported
from bide.models.gemini_reply import SIGNATURE, GeminiDecoder
from bide.models.http import HttpModel
from bide.models.providers import GEMINI, Endpoint
from bide.models.schemas import Schema, is_recursive, narrowed, rewritten
from bide.models.settings import Settings

Json = dict[str, Any]

_BEFORE_GEMINI_3 = re.compile(r"gemini-[12]\.|gemma-[123]")
_THINKS_MINIMALLY = re.compile(r"gemini-3(\.[1-6])?-flash")
_BUDGETS = {"none": 0, "minimal": 512, "low": 2048, "medium": 8192}
_OPTIONS = {
    "temperature": "temperature",
    "top_p": "topP",
    "top_k": "topK",
    "max_tokens": "maxOutputTokens",
    "stop": "stopSequences",
    "seed": "seed",
}
_SERVER_TOOLS: dict[str, Json] = {
    "web_search": {"googleSearch": {}},
    "web_fetch": {"urlContext": {}},
    "code_execution": {"codeExecution": {}},
}
_KEYWORDS = {
    *("$id", "$defs", "$ref", "$anchor", "type", "format", "title", "description", "enum", "minimum", "maximum"),
    *("anyOf", "items", "prefixItems", "minItems", "maxItems"),
    *("properties", "additionalProperties", "required", "propertyOrdering"),
}
_RESULT_MEDIA_TYPES = ("image/png", "image/jpeg", "image/webp", "application/pdf")
_PLACEHOLDER_SIGNATURE = b"skip_thought_signature_validator"
_NAME_TO_ESCAPE = re.compile(r"^(?=_*[0-9.:-])")
_NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_.:-]")
_USERS_TURN = {"role": "user", "parts": [{"text": "Continue."}]}


class Gemini(HttpModel):
    """A model behind Google's Gemini API, or on Vertex AI.

    `base_url` comes without a version, as in google-genai.
    """

    protocol, default_provider = "gemini", GEMINI

    @property
    def _is_old(self) -> bool:
        return bool(_BEFORE_GEMINI_3.search(self.name))

    def _headers(self, key: str) -> dict[str, str]:
        return {"x-goog-api-key": key} if key else {}

    def _output_mode(self, endpoint: Endpoint, schema: Mapping[str, Any], with_tools: bool) -> OutputMode:
        # Gemini unrolls only some cycles in a schema, and only so far.
        return "tool" if (with_tools and self._is_old) or is_recursive(schema) else "native"

    def _encode(self, endpoint: Endpoint, request: Request) -> tuple[str, Json]:
        settings = request.settings
        history = _History(self._signer(endpoint), self._is_old, endpoint.vertex)
        body: Json = {"contents": history.contents(request.messages)}
        if instruction := history.instruction(request.messages):
            body["systemInstruction"] = {"parts": instruction}
        body |= self._tools(endpoint, request)
        if config := self._generation_config(request):
            body["generationConfig"] = config
        if settings.safety:
            body["safetySettings"] = [{"category": name, "threshold": at} for name, at in settings.safety.items()]
        method = "streamGenerateContent?alt=sse" if request.stream else "generateContent"
        return f"{'' if endpoint.vertex else '/v1beta'}/{_resource(self.name)}:{method}", body

    def _decoder(self, endpoint: Endpoint) -> GeminiDecoder:
        return GeminiDecoder(self._signer(endpoint))

    def _tools(self, endpoint: Endpoint, request: Request) -> Json:
        tools = server_tools(request.settings, _SERVER_TOOLS)
        if self._is_old and request.tools and any(tool in _SERVER_TOOLS.values() for tool in tools):
            raise unsupported("server tools together with other tools", "Use Gemini 3 or later, or two agents.")
        config: Json = {}
        # Without it, Gemini refuses them beside functions. Vertex doesn't ask for it.
        if tools and not self._is_old and not endpoint.vertex:
            config["includeServerSideToolInvocations"] = True
        if choice := _tool_choice(request):
            config["functionCallingConfig"] = choice
        if request.tools:
            tools.insert(0, {"functionDeclarations": _encode_tools(request.tools)})
        return {key: value for key, value in (("tools", tools), ("toolConfig", config)) if value}

    def _generation_config(self, request: Request) -> Json:
        settings = request.settings
        config = {key: value for name, key in _OPTIONS.items() if (value := getattr(settings, name)) is not None}
        if thinking := self._thinking(settings):
            config["thinkingConfig"] = thinking
        # Gemini refuses a schema beside a forced call, where there is no text for it to shape.
        if settings.response_schema is not None and settings.tool_choice in (None, "auto", "none"):
            if self._is_old and (request.tools or settings.server_tools) and not self._fixed_output_mode:
                raise unsupported("a response schema together with tools", "Use Gemini 3 or later, or two agents.")
            config["responseMimeType"] = "application/json"
            config["responseJsonSchema"] = rewritten(settings.response_schema, _fitted)
        return config

    def _thinking(self, settings: Settings) -> Json:
        effort = settings.reasoning_effort
        if effort is None or (self._is_old and "gemini-2.5" not in self.name):  # Those before can't think.
            return {}
        config: Json = {} if effort == "none" else {"includeThoughts": True}
        if self._is_old:
            least, most = (128, 32768) if "-pro" in self.name else (0, 24576)
            return config | {"thinkingBudget": max(least, _BUDGETS.get(effort, most))}
        if effort in ("none", "minimal"):
            return config | {"thinkingLevel": "MINIMAL" if _THINKS_MINIMALLY.search(self.name) else "LOW"}
        has_level = effort == "low" or (effort == "medium" and "gemini-3-pro" not in self.name)
        return config | {"thinkingLevel": effort.upper() if has_level else "HIGH"}


def _resource(name: str) -> str:
    if ".." in name.split("/"):
        raise Failure(f"{name!r} is not the name of a model. Write it like gemini-3-flash-preview.")
    return quote(name if name.startswith(("models/", "tunedModels/")) else f"models/{name}")


def _tool_choice(request: Request) -> Json:
    mode, name = tool_choice(request, bool(request.tools))
    if name:
        return {"mode": "ANY", "allowedFunctionNames": [_wire_name(name)]}
    # AUTO is the default, and is refused beside server tools.
    return {} if mode in (None, "auto") else {"mode": "NONE" if mode == "none" else "ANY"}


@ToolEncoder
def _encode_tools(tool: ToolSpec) -> object:
    if _NOT_IN_A_NAME.search(tool.name):
        raise unsupported(f"the tool name {tool.name!r}", "Use only letters, digits, '_' and '-'.")
    return {"name": _wire_name(tool.name), "description": tool.description, "parametersJsonSchema": tool.schema}


def _wire_name(name: str) -> str:
    """A name must begin with a letter or `_`. The decoder takes off the `_` that is added here."""
    return _NAME_TO_ESCAPE.sub("_", _NOT_IN_A_NAME.sub("_", name))[:128] or "_"


def _fitted(node: Schema) -> Schema:
    values = [node["const"]] if "const" in node else node.get("enum", ())
    can_list = all(type(value) in (str, int, float) for value in values)
    return narrowed(node, _KEYWORDS if can_list else _KEYWORDS - {"enum"})


class _History(Struct, frozen=True):
    """Turns messages into contents. Each message keeps the JSON of its parts, so that neighbours can be joined."""

    signer: str
    is_old: bool
    vertex: bool

    def instruction(self, messages: Sequence[Message]) -> Sequence[object]:
        return encode_messages([message for message in messages if message.role == "system"], self.signer, self._parts)

    def contents(self, messages: Sequence[Message]) -> list[Json]:
        """The results of a turn must share one content, with nothing else in it, and calls must follow a user's."""
        variant = " old" * self.is_old + " vertex" * self.vertex
        contents: list[Json] = []
        role = ""
        for message, raw in zip(messages, encode_each(messages, self.signer, self._parts, variant), strict=True):
            if not raw or message.role == "system":
                continue
            if message.role != role:
                role, parts = message.role, [raw]
                contents.append({"role": "model" if role == "assistant" else "user", "parts": parts})
            else:
                parts.append(raw)
            results: Any = message.content if role == "tool" else ()
            if results and any(result.media for result in results):
                media = encode_messages([message], self.signer, self._after_results, f"{variant}+")
                if media and contents[-1]["parts"] is parts:
                    contents.append({"role": "user", "parts": []})
                contents[-1]["parts"] += media
        if not contents or contents[0]["role"] == "model":
            contents.insert(0, _USERS_TURN)
        if contents[-1]["role"] == "model":
            contents.append(_USERS_TURN)
        return contents

    def _parts(self, message: Message) -> list[Json]:
        parts = [part for block in message.content if (part := self._part(block))]
        if all(part.get("thought") or part.get("text") == "" for part in parts):
            return []
        # Of parallel calls only the first is signed. This one is foreign, or the signed one was removed.
        if not self.is_old and (first := next((part for part in parts if "functionCall" in part), None)):
            first.setdefault(SIGNATURE, _PLACEHOLDER_SIGNATURE)
        return parts

    def _part(self, block: Block) -> Json | None:
        if isinstance(block, ToolResult):
            return self._result(block)
        kept: Json = block.opaque or {}
        match block:
            case Text() if block.text or kept:
                return {"text": block.text} | kept
            case Reasoning() if SIGNATURE in kept:
                return {"text": block.text, "thought": True} | kept
            case ToolCall():
                return {"functionCall": _identity(block.name, block.id) | {"args": block.arguments}} | kept
            case BaseMedia():
                return ({"text": as_plain_text(block)} if _is_text(block) and not kept else self._media(block)) | kept
            case ServerToolCall() if "executableCode" in kept:
                return kept | {"executableCode": kept["executableCode"] | block.arguments}
            case ServerToolResult() if "codeExecutionResult" in kept:
                output = {"output": block.text} if block.text else {}
                return kept | {"codeExecutionResult": kept["codeExecutionResult"] | output}
            case ServerToolCall() | ServerToolResult() if kept and self.is_old:  # These parts came with Gemini 3.
                text = portable(Message.assistant(block), "").text
                return {"text": text} if text else None
            case ServerToolCall() | ServerToolResult():
                return kept
        return None

    def _result(self, result: ToolResult) -> Json:
        text = "\n\n".join(filter(None, [result.text, *(as_plain_text(m) for m in result.media if _is_text(m))]))
        response = _identity(result.name, result.call_id)
        response["response"] = {"error" if result.is_error else "output": text}
        if parts := [self._media(media) for media in result.media if self._fits_in_result(media)]:
            response["parts"] = parts
        return {"functionResponse": response}

    def _after_results(self, message: Message) -> list[Json]:
        """The media that a result has no room for."""
        return [
            part
            for result in message.tool_results
            for media in result.media
            if not (_is_text(media) or self._fits_in_result(media))
            for part in ({"text": f"{media.label} from {result.name} ({result.call_id}):"}, self._media(media))
        ]

    def _fits_in_result(self, media: Media) -> bool:
        return not self.is_old and media.media_type in _RESULT_MEDIA_TYPES

    def _media(self, media: Media) -> Json:
        if media.data:
            return {"inlineData": {"mimeType": media.media_type, "data": media.data}}
        if media.media_type:
            return {"fileData": {"mimeType": media.media_type, "fileUri": media.url}}
        if self.vertex:
            raise unsupported(f"{media.label} by a URL that doesn't show its type", "Pass media_type to from_url.")
        return {"fileData": {"fileUri": media.url}}


def _identity(name: str, id: str) -> Json:
    return {"name": _wire_name(name), "id": id} if id else {"name": _wire_name(name)}


def _is_text(media: Media) -> bool:
    """Gemini refuses many types of text as files, but reads them all as text."""
    return media.is_text and not media.url
