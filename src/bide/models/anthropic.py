"""Requests in Anthropic's Messages protocol."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any
from urllib.parse import quote

from bide.models.anthropic_history import History
from bide.models.anthropic_reply import MessagesDecoder
from bide.models.base import OutputMode, Request, ToolSpec
from bide.models.encoding import ToolEncoder, deferral, server_tools, tool_choice, with_tool_search
from bide.models.failures import unsupported
from bide.models.http import HttpModel
from bide.models.providers import ANTHROPIC, Endpoint
from bide.models.schemas import Schema, Unfit, closed, is_recursive, narrowed, rewritten
from bide.models.settings import Settings

_VERSION = re.compile(r"claude\D*(?:(\d\d?)(?:[-.](\d\d?))?(?!\d))?", re.IGNORECASE)
_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8000, "high": 16_000, "xhigh": 20_000, "max": 24_000}
_CHOICES = {"auto": "auto", "none": "none", "required": "any"}
_BINDING_BETA = "thinking-binding-controls-2026-08-01"
_SERVER_TOOLS = {
    name: {"type": f"{name}_{date}", "name": name}
    for name, date in (("web_search", 20250305), ("web_fetch", 20250910), ("code_execution", 20250825))
}
_TOOL_SEARCH = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
_KEYWORDS = {"type", "title", "description", "properties", "required", "additionalProperties", "items", "enum", "const"}
_KEYWORDS |= {"anyOf", "allOf", "$ref", "$defs", "definitions"}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid")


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
        history = History(request.messages, self._signer(endpoint))
        hosted = with_tool_search(server_tools(settings, _SERVER_TOOLS), request.tools, _TOOL_SEARCH)
        tools = [*_encode_tools(request.tools), *hosted]
        choice = self._tool_choice(*tool_choice(request, bool(tools)))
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

    def _tool_choice(self, mode: str | None, name: str | None) -> dict[str, str] | None:
        if (name or mode == "required") and self._version > (5, 0) and "haiku" not in self.name:
            raise unsupported(f"tool_choice={name or mode!r}, as this model can't be made to call a tool")
        return {"type": "tool", "name": name} if name else {"type": _CHOICES[mode]} if mode else None

    def _format(self, schema: Mapping[str, Any]) -> dict[str, Any]:
        advice = "Give the agent an output_type instead, for which a tool is used where it must be."
        if self._version <= (4, 0) and _VERSION.search(self.name):
            raise unsupported("a response_schema before Claude 4.1", advice)
        if not (fitted := _fitted(schema)):
            raise unsupported("a response_schema that is recursive, free-form or too complex", advice)
        return {"type": "json_schema", "schema": fitted}

    def _generation(self, settings: Settings, history: History, forced: bool) -> dict[str, Any]:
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
    schema = {"type": "object"} | tool.schema
    return {"name": tool.name, "description": tool.description, "input_schema": schema, **deferral(tool)}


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
    except Unfit:
        return None
    return fitted if optional <= 24 and unions <= 16 and not is_recursive(fitted) else None
