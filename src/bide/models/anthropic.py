"""Requests in Anthropic's Messages protocol."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from graphlib import CycleError, TopologicalSorter
from typing import Any
from urllib.parse import quote
from zlib import crc32

from msgspec import Raw, Struct
from msgspec.json import encode
from msgspec.structs import replace

from bide.messages import (
    Block,
    Citation,
    Media,
    Message,
    Reasoning,
    ServerToolCall,
    ServerToolResult,
    Text,
    ToolCall,
    ToolResult,
)
from bide.models.anthropic_reply import MessagesDecoder
from bide.models.base import OutputMode, Request, ToolSpec
from bide.models.encoding import ToolEncoder, cannot_take, encode_messages, server_tools
from bide.models.failures import unsupported
from bide.models.http import HttpModel
from bide.models.providers import ANTHROPIC, Endpoint
from bide.models.schemas import Schema, Unfit, closed, narrowed, rewritten
from bide.models.settings import Settings

_VERSION = re.compile(r"claude\D*(?:(\d\d?)(?:[-.](\d\d?))?(?!\d))?", re.IGNORECASE)
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8000, "high": 16_000, "xhigh": 20_000, "max": 24_000}
_CHOICES = {"auto": "auto", "none": "none", "required": "any"}
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_SERVER_TOOLS = {
    name: {"type": f"{name}_{date}", "name": name}
    for name, date in (("web_search", 20250305), ("web_fetch", 20250910), ("code_execution", 20250825))
}
_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_KEYWORDS = {"type", "title", "description", "properties", "required", "additionalProperties", "items", "enum", "const"}
_KEYWORDS |= {"anyOf", "allOf", "$ref", "$defs", "definitions"}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid")
_REF = re.compile(r'"\$ref":"(.*?)"')
_GO_ON = Raw(b'{"type":"text","text":"Continue."}')


class Anthropic(HttpModel):
    """A model behind Anthropic's Messages API, there, on Vertex AI or on a compatible server.

    Without `base_url` it uses ANTHROPIC_BASE_URL and ANTHROPIC_API_KEY. That key is never sent to another server.
    """

    protocol, default_provider = "anthropic", ANTHROPIC

    @cached_property
    def _version(self) -> tuple[int, int]:
        """Claude 4.6 takes the most settings, so it stands for an unknown Claude. Other servers imitate Claude 4."""
        if not (found := _VERSION.search(self.name)):
            return 4, 0
        return (int(found[1]), int(found[2] or 0)) if found[1] else (4, 6)

    def _headers(self, key: str) -> dict[str, str]:
        beta = _BINDING_BETA if self._version > (5, 0) else ""
        headers = {"anthropic-version": "2023-06-01", "anthropic-beta": beta, "x-api-key": key}
        return {name: value for name, value in headers.items() if value}

    def _decoder(self, endpoint: Endpoint) -> MessagesDecoder:
        return MessagesDecoder(self._signer(endpoint))

    def _output_mode(self, endpoint: Endpoint, schema: Mapping[str, Any], with_tools: bool) -> OutputMode:
        return "native" if self._version > (4, 0) and _fitted(schema) else "tool"

    def _encode(self, endpoint: Endpoint, request: Request) -> tuple[str, dict[str, Any]]:
        settings = request.settings
        history = _History(request.messages, self._signer(endpoint))
        tools = [*_encode_tools(request.tools), *server_tools(settings, _SERVER_TOOLS)]
        choice = self._tool_choice(settings.tool_choice) if tools and settings.tool_choice else None
        forced = choice is not None and choice["type"] in ("any", "tool")
        body = history.fields(bool(settings.cache)) | self._generation(settings, history, forced)
        if settings.response_schema is not None:
            body.setdefault("output_config", {})["format"] = self._format(settings.response_schema)
        optional = {"tools": tools, "tool_choice": choice, "stop_sequences": settings.stop, "stream": request.stream}
        body |= {name: value for name, value in optional.items() if value}
        if not endpoint.vertex:
            return "/v1/messages", {"model": self.name, **body}
        method = "streamRawPredict" if request.stream else "rawPredict"
        return f"/models/{quote(self.name, safe='@')}:{method}", {"anthropic_version": "vertex-2023-10-16", **body}

    def _tool_choice(self, choice: str) -> dict[str, str]:
        if choice not in ("auto", "none") and self._version > (5, 0) and "haiku" not in self.name:
            raise unsupported(f"tool_choice={choice!r}, as this model can't be made to call a tool")
        return {"type": _CHOICES[choice]} if choice in _CHOICES else {"type": "tool", "name": choice}

    def _format(self, schema: Mapping[str, Any]) -> dict[str, Any]:
        advice = "Give the agent an output_type instead, for which a tool is used where it must be."
        if self._version <= (4, 0) and _VERSION.search(self.name):
            raise unsupported("a response_schema before Claude 4.1", advice)
        if not (fitted := _fitted(schema)):
            raise unsupported("a response_schema that is recursive, free-form or too complex", advice)
        return {"type": "json_schema", "schema": fitted}

    def _generation(self, settings: Settings, history: "_History", forced: bool) -> dict[str, Any]:
        """The token limit, thinking and sampling, each of which restricts the next."""
        version = self._version
        effort = settings.reasoning_effort if version >= (3, 7) else None
        budget = _BUDGETS.get(effort or "", 0)
        room = 4096 if version < (3, 5) else 8000 if version < (4, 5) else 16_000
        fields: dict[str, Any] = {"max_tokens": settings.max_tokens or room + budget}
        if effort and version >= (4, 6) and (budget or version >= (5, 0)):  # From 5 on, not all can stop thinking.
            nearest = {"none": "low", "minimal": "low", "xhigh": "high" if version == (4, 6) else "xhigh"}
            fields["thinking"] = {"type": "adaptive", "display": "summarized"}
            fields["output_config"] = {"effort": nearest.get(effort, effort)}
        elif budget and not forced and history.can_think and fields["max_tokens"] > 1024:
            share = max(1024, settings.max_tokens // 2) if settings.max_tokens else budget
            fields["thinking"] = {"type": "enabled", "budget_tokens": min(budget, share)}
        elif effort:
            fields["thinking"] = {"type": "disabled"}
        if version > (5, 0) and history.has_thinking and _keeps_beta(settings):
            # These models tie thinking to all that came before it. A changed instruction would end the session.
            binding = {"prefix_mismatch_behavior": "drop_block"}
            fields.setdefault("thinking", {"type": "adaptive"})["block_binding"] = binding
        if (thinking := (settings.extra_body or {}).get("thinking")) is not None:
            fields["thinking"] = thinking  # Merged with ours, it would mix the fields of two types.
        if version < (4, 7) and fields.get("thinking") in (None, {"type": "disabled"}):
            fields |= _sampling(settings, both=version <= (4, 0))
        return fields


def _keeps_beta(settings: Settings) -> bool:
    """Whether the user's own list of betas, which replaces ours, leaves ours in."""
    headers = settings.extra_headers or {}
    return all(_BINDING_BETA in value for name, value in headers.items() if name.lower() == "anthropic-beta")


def _sampling(settings: Settings, both: bool) -> dict[str, float]:
    """`both` says whether the model takes `top_p` beside a temperature."""
    temperature = settings.temperature and min(settings.temperature, 1.0)
    top_p = settings.top_p if both or temperature is None else None
    options = {"temperature": temperature, "top_p": top_p, "top_k": settings.top_k}
    return {name: value for name, value in options.items() if value is not None}


@ToolEncoder
def _encode_tools(tool: ToolSpec) -> object:
    return {"name": tool.name, "description": tool.description, "input_schema": {"type": "object"} | tool.schema}


class _Turn(Struct):
    role: str
    content: list[Raw]


class _History:
    """The messages as alternating turns that begin with the user's, each with its tool results first."""

    def __init__(self, messages: Sequence[Message], signer: str) -> None:
        self._signer = signer
        self._system: list[Raw] = []
        self._turns: list[_Turn] = []
        self._paused = False
        self._results = 0
        self._container = ""
        self.has_thinking = self._began_thinking = False
        for message in self._paired(_with_unique_ids(messages)):
            if raws := encode_messages((message,), signer, _blocks):
                self._add(message, raws[0])
        if not self._paused:
            self._prompt()

    @property
    def can_think(self) -> bool:
        """Whether a budget may be given: a turn that is under way must have begun with thinking."""
        return self._began_thinking or not (self._paused or self._results)

    def fields(self, cache: bool) -> dict[str, Any]:
        if cache:
            # The mark where the last request ended finds its entry, however many blocks have come since.
            earlier = [turn.content for turn in self._turns[-3:-1] if turn.role == "user"]
            for blocks in filter(None, [self._system, *earlier, self._turns[-1].content]):
                blocks[-1] = Raw(bytes(blocks[-1])[:-1] + b',"cache_control":{"type":"ephemeral"}}')
        fields = {"system": self._system, "messages": self._turns, "container": self._container}
        return {name: value for name, value in fields.items() if value}

    def _paired(self, messages: Sequence[Message]) -> list[Message]:
        """Turn into text each server call or result that lacks the other, unless the call is still to be run."""
        calls: dict[str, int] = {}
        results: dict[str, int] = {}
        pending: set[str] = set()
        for index, message in enumerate(messages):
            if message.role == "user":
                pending, self._container = set(), ""
            elif message.role == "assistant":
                own = [b for b in message.content if not isinstance(b, ToolResult) and b.provider == self._signer]
                if not any(isinstance(block, ToolCall) for block in own):  # Code that calls a tool is still running.
                    pending = set()
                goes_on = own and (message.finish_reason == "pause" or message.tool_calls)
                for block in own:
                    if isinstance(block, ServerToolCall):
                        calls[block.id] = index
                        self._container = (block.opaque or {}).get("container", self._container)
                        if goes_on:
                            pending.add(block.id)
                    elif isinstance(block, ServerToolResult) and block.call_id:
                        results[block.call_id] = index
                        pending.discard(block.call_id)
        if not pending:  # A container expires, so it is named only for a call that waits for it.
            self._container = ""
        paired = list(messages)
        lone = (calls.keys() ^ results.keys()) - pending
        for index in {calls[id] if id in calls else results[id] for id in lone}:
            paired[index] = replace(paired[index], content=tuple(_disowned(b, lone) for b in paired[index].content))
        return paired

    def _add(self, message: Message, raw: Raw) -> None:
        if message.role == "system":
            self._system.append(raw)
            return
        if message.role == "assistant":
            thinks = [type(block) is Reasoning and block.provider == self._signer for block in message.content]
            self.has_thinking |= any(thinks)
            if not self._paused:
                self._prompt()
                if not self._results:
                    self._began_thinking = thinks[0]
            self._turn("assistant").append(raw)
        elif message.role == "tool":
            self._turn("user").insert(self._results, raw)
            self._results += 1
        else:
            self._turn("user").append(raw)
        self._paused = message.finish_reason == "pause" and all(
            block.provider == self._signer for block in message.content if isinstance(block, ServerToolCall)
        )

    def _prompt(self) -> None:
        """The model answers only a user. It would take an assistant's last words as the start of its own."""
        if not (content := self._turn("user")):
            content.append(_GO_ON)

    def _turn(self, role: str) -> list[Raw]:
        if not self._turns or self._turns[-1].role != role:
            self._turns.append(_Turn(role, []))
            self._results = 0
        return self._turns[-1].content


def _disowned(block: Block, ids: set[str]) -> Block:
    match block:
        case ServerToolCall(id=id) | ServerToolResult(call_id=id) if id in ids:
            return replace(block, provider="")
    return block


def _with_unique_ids(messages: Sequence[Message]) -> Sequence[Message]:
    """Some providers give calls no ids, or count them from 0 in each turn. Results are matched in order."""
    ids = [block.id for message in messages for block in message.content if type(block) is ToolCall]
    if len(set(ids)) == len(ids):
        return messages
    calls: dict[str, int] = {}
    results: dict[str, int] = {}

    def numbered(id: str, seen: dict[str, int]) -> str:
        seen[id] = seen.get(id, 0) + 1
        return id if seen[id] == 1 else f"{id}#{seen[id]}"

    def renamed(block: Block) -> Block:
        if isinstance(block, ToolCall):
            return replace(block, id=numbered(block.id, calls))
        return replace(block, call_id=numbered(block.call_id, results)) if isinstance(block, ToolResult) else block

    contents = [tuple(map(renamed, message.content)) for message in messages]
    return [m if new == m.content else replace(m, content=new) for m, new in zip(messages, contents, strict=True)]


def _blocks(message: Message) -> list[dict[str, Any]]:
    items: list[dict[str, Any]] = []
    for block in message.content:
        text = items[-1] if items and items[-1]["type"] == "text" else None
        if isinstance(block, Text):
            if block.text.strip():
                items.append({"type": "text", "text": block.text})
            elif text:  # No block may be blank.
                text["text"] += block.text
        elif isinstance(block, Citation):
            if text and block.opaque:
                text.setdefault("citations", []).append(block.opaque | {"cited_text": block.quote})
        elif item := _block(block, message.role):
            items.append(item)
    while items and items[-1]["type"] in ("thinking", "redacted_thinking"):  # Nor may thinking end a message.
        items.pop()
    return items


def _block(block: Reasoning | ToolCall | ToolResult | ServerToolCall | ServerToolResult | Media, role: str) -> Any:
    match block:
        case Reasoning(opaque={"signature": signature}) if "type" not in block.opaque:
            return {"type": "thinking", "thinking": block.text, "signature": signature}
        case Reasoning() | ServerToolResult():
            return block.opaque
        case ToolCall():
            call = {"type": "tool_use", "id": _safe(block.id), "name": _safe(block.name), "input": block.arguments}
            return call | (block.opaque or {})
        case ServerToolCall():
            rest = {name: value for name, value in (block.opaque or {}).items() if name != "container"}
            return {"type": "server_tool_use", "id": block.id, "name": block.name, "input": block.arguments} | rest
        case ToolResult():
            return _result(block)
    if role == "assistant":
        raise cannot_take(block, "in an assistant message")
    return _media(block)


def _result(result: ToolResult) -> dict[str, Any]:
    item: dict[str, Any] = {"type": "tool_result", "tool_use_id": _safe(result.call_id)}
    text = result.text
    if result.is_error and result.media:  # What is flagged as an error must be text alone, and not empty.
        text = f"Error: {text}"
    elif result.is_error:
        item["is_error"], text = True, text if text.strip() else "Error"
    content = [{"type": "text", "text": text}] * bool(text.strip()) + [*map(_media, result.media)]
    return item | {"content": content} if content else item


def _media(media: Media) -> dict[str, Any]:
    source: dict[str, Any] = {"type": "base64", "media_type": media.media_type, "data": media.data}
    if media.is_text and media.data:
        source = {"type": "text", "media_type": "text/plain", "data": media.data.decode()}
    elif media.media_type not in (*_IMAGE_TYPES, "application/pdf", "") or media.kind in ("audio", "video"):
        raise cannot_take(media)
    elif media.url.lower().startswith(("http://", "https://")):
        source = {"type": "url", "url": media.url}
    elif media.url or not media.media_type:
        raise cannot_take(media)
    if media.kind == "image":
        return {"type": "image", "source": source}
    return {"type": "document", "source": source} | ({"title": media.name[:500]} if media.name else {})


def _safe(name: str) -> str:
    """A foreign call's id or name in the characters allowed here. The checksum keeps unlike ones apart."""
    safe = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)
    return name if safe == name and 0 < len(name) <= 128 else f"{safe[:48]}_{crc32(name.encode()):08x}"


def _fitted(schema: Mapping[str, Any]) -> Schema | None:
    """The schema in the subset that is enforced, or None if it has no such form."""
    optional = unions = 0

    def fit(node: Schema) -> Schema:
        nonlocal optional, unions
        kind = node.get("type")
        if (kind == "array" and not node.get("items")) or (isinstance(kind, list) and {"object", "array"} & {*kind}):
            raise Unfit
        if "prefixItems" in node or any(isinstance(v, list | dict) for v in [node.get("const"), *node.get("enum", ())]):
            raise Unfit
        also = {"format"} if node.get("format") in _FORMATS else {"minItems"} if node.get("minItems") == 1 else set()
        node = narrowed(closed(node), _KEYWORDS | also)
        optional += len(node.get("properties", {}).keys() - node.get("required", ()))
        unions += "anyOf" in node or isinstance(kind, list)
        return node

    try:
        fitted = rewritten(schema, fit)
        parts = {"#": fitted}
        for key in ("$defs", "definitions"):
            parts |= {f"#/{key}/{name}": part for name, part in fitted.get(key, {}).items()}
        TopologicalSorter({ref: _REF.findall(encode(part).decode()) for ref, part in parts.items()}).prepare()
    except (Unfit, CycleError):
        return None
    return fitted if optional <= 24 and unions <= 16 else None
