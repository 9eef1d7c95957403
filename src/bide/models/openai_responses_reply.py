"""Replies in OpenAI's Responses protocol. Deltas are only passed on: the reply is made of finished items."""

from collections import Counter
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from bide.blocks import media_of
from bide.events import ModelDelta, ReasoningDelta, TextDelta, ToolCallDelta
from bide.messages import Block, Message, Reasoning, ServerToolCall, ServerToolResult, Text, ToolCall, Usage
from bide.models.decoding import event_reader, storable
from bide.models.failures import garbled, reported, unsupported
from bide.models.openai_common_reply import Source, TokenDetails, decoded

_DELTAS: dict[str, type[TextDelta | ReasoningDelta | ToolCallDelta]] = {
    "response.output_text.delta": TextDelta,
    "response.refusal.delta": TextDelta,
    "response.reasoning_summary_text.delta": ReasoningDelta,
    "response.reasoning_text.delta": ReasoningDelta,
    "response.function_call_arguments.delta": ToolCallDelta,
}
_ENDINGS = ("response.completed", "response.incomplete", "response.failed")
_CUT_OFF = {
    **dict.fromkeys(["max_output_tokens", "max_tokens", "max_messages", "reasoning_deadline_exceeded"], "length"),
    "content_filter": "content_filter",
}
_ARGUMENTS = ("code", "queries", "server_label", "name", "arguments")


class _Event(Struct):
    """A whole reply has no `type`. What differs between kinds of event is read once the kind is known."""

    type: str | None = None
    output_index: int | None = None
    delta: Any = None
    item: Raw = Raw()
    response: Raw = Raw()


class _Usage(Struct):
    input_tokens: int | None = None
    output_tokens: int | None = None
    input_tokens_details: TokenDetails | None = None
    output_tokens_details: TokenDetails | None = None


class _Incomplete(Struct):
    reason: str | None = None


class _Response(Struct):
    status: str | None = None
    output: list[Raw] | None = None
    usage: _Usage | None = None
    incomplete_details: _Incomplete | None = None
    error: Any = None
    message: Any = None


class _Head(Struct):
    """What any kind of item may have."""

    type: str
    id: str | None = None
    status: str | None = None
    call_id: str | None = None
    name: str | None = None


class _Part(Struct):
    text: str | None = None
    refusal: str | None = None
    annotations: list[Source] | None = None


class _Item(Struct):
    """A message, reasoning or function call."""

    role: str | None = None
    phase: str | None = None
    content: list[_Part] | None = None
    summary: list[_Part] | None = None
    encrypted_content: str | None = None
    signature: str | None = None
    format: str | None = None
    arguments: str | dict[str, Any] | None = None
    namespace: str | None = None


_read_event = event_reader(_Event)
_read_response = event_reader(_Response)
_read_head = event_reader(_Head)
_read_item = event_reader(_Item)
_read_fields = event_reader(dict[str, Any])


class ResponsesDecoder:
    def __init__(self, provider: str) -> None:
        self._provider = provider
        # All by `output_index`, as an item's id may change from one event to the next.
        self._begun: dict[int | None, _Head] = {}
        self._done: dict[int | None, list[Block]] = {}
        self._heads: dict[int | None, _Head] = {}
        self._streamed: set[int | None] = set()
        self._call_numbers: dict[int | None, int] = {}
        self._reply: Message | None = None
        self._refused = self.ended = False

    @property
    def finished(self) -> bool:
        return self.ended

    def feed(self, data: bytes) -> list[ModelDelta] | None:
        if self.ended or data == b"[DONE]":
            return None
        event = _read_event(data)
        kind, index = event.type, event.output_index
        if delta_kind := _DELTAS.get(kind or ""):
            if not isinstance(event.delta, str):
                raise garbled(f"{kind} has no text")
            return [self._delta(delta_kind, event.delta, index)] if event.delta else None
        if kind == "response.output_item.added":
            self._begun[index] = _read_head(bytes(event.item))
            return []
        if kind == "response.output_item.done":
            return self._finish_item(index, bytes(event.item))
        if kind in _ENDINGS:
            return self._end(bytes(event.response), kind.removeprefix("response."))
        if kind in ("error", "response.error"):
            raise reported(_read_fields(data))
        if not kind:
            return self._end(data, "")
        return None if kind in ("keepalive", "ping", "response.in_progress", "response.queued") else []

    def reply(self) -> Message:
        if self._reply is None:
            raise garbled("it ended before the model had finished")
        return self._reply

    def _delta(
        self, kind: type[TextDelta | ReasoningDelta | ToolCallDelta], text: str, index: int | None
    ) -> ModelDelta:
        self._streamed.add(index)
        if kind is not ToolCallDelta:
            return kind(text)
        head = self._begun.get(index) or self._heads.get(index)
        number = self._call_numbers.setdefault(index, len(self._call_numbers))
        return ToolCallDelta(text, number, (head and head.name) or "")

    def _finish_item(self, index: int | None, data: bytes) -> list[ModelDelta]:
        """Also gives the deltas of an item that had none."""
        head = self._heads[index] = _read_head(data)
        begun = self._begun.get(index, head)
        if begun.name not in (None, "", head.name) or begun.call_id not in (None, "", head.call_id):
            raise garbled("the pieces of a tool call disagree on its id or name")
        blocks = self._done[index] = self._blocks(head, data)
        if index in self._streamed:
            return []
        match blocks[0]:
            case Text(text=text) | Reasoning(text=text) if text:
                return [self._delta(TextDelta if head.type == "message" else ReasoningDelta, text, index)]
            case ToolCall() as call:
                return [
                    self._delta(ToolCallDelta, call.malformed or msgspec.json.encode(call.arguments).decode(), index)
                ]
        return []

    def _end(self, data: bytes, ending: str) -> list[ModelDelta] | None:
        response = _read_response(data)
        status = ending if ending in ("incomplete", "failed") else response.status or ending
        if response.error or status == "failed" or (response.message and response.output is None):
            raise reported({"error": response.error or response.message or "it failed, with no reason given"})
        if not status and response.output is None:
            return None
        if status not in ("completed", "incomplete", ""):
            raise garbled(f"it has the status {status!r}")
        deltas: list[ModelDelta] = []
        # The last event repeats the items, but some servers leave them out of it, and others send them only there.
        if len(response.output or ()) > len(self._done):
            self._done, self._heads = {}, {}
            for index, item in enumerate(response.output or ()):
                deltas += self._finish_item(index, bytes(item))
        order = sorted(self._done, key=lambda index: index or 0)
        blocks = _linked([block for index in order for block in self._done[index]])
        why = (response.incomplete_details and response.incomplete_details.reason) or ""
        reason = _CUT_OFF.get(why, "error") if status == "incomplete" else self._finish_reason(blocks)
        detail = why if reason == "error" else ""
        self._reply = Message("assistant", blocks, reason, _count(response.usage), finish_detail=detail)
        self.ended = True
        return deltas

    def _finish_reason(self, blocks: tuple[Block, ...]) -> str:
        heads = self._heads.values()
        if len(heads) < max(len(self._begun), len(self._streamed)):
            raise garbled("an item was never finished")
        uses = Counter(head.call_id for head in heads)
        for head in heads:
            # A tool that the server ran has its output among the items.
            unanswered = head.type != "function_call" and head.call_id and uses[head.call_id] == 1
            if unanswered or head.type == "mcp_approval_request":
                raise unsupported(f"the model's {head.type}, which waits for the client", "Use a function tool for it.")
        if self._refused:
            return "refusal"
        if any(head.status == "incomplete" and head.type in ("message", "function_call") for head in heads):
            return "length"
        return "tool_calls" if any(isinstance(block, ToolCall) for block in blocks) else "stop"

    def _blocks(self, head: _Head, data: bytes) -> list[Block]:
        if head.type not in ("message", "reasoning", "function_call"):
            return _server_tool(head, storable(_read_fields(data)), self._provider)
        item, provider = _read_item(data), self._provider
        if head.type == "reasoning":
            return [_reasoning(head, item, provider)]
        opaque = _given(id=head.id, phase=item.phase, namespace=item.namespace)
        if head.type == "function_call":
            if not head.name:
                raise garbled("a tool call has no name")
            arguments = item.arguments or ""
            text = arguments if isinstance(arguments, str) else msgspec.json.encode(arguments).decode()
            return [ToolCall.parse(head.name, text, head.call_id or "", provider=provider, opaque=opaque)]
        if item.role not in (None, "assistant"):
            raise garbled(f"it has the role {item.role!r}")
        parts = item.content or []
        self._refused |= any(part.refusal is not None and not part.text for part in parts)
        text = "".join([part.text or part.refusal or "" for part in parts])
        cited = [source.citation(part.text or "", provider) for part in parts for source in part.annotations or ()]
        return [Text(text, provider=provider, opaque=opaque), *cited]


def _given(**fields: Any) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value}


def _reasoning(head: _Head, item: _Item, provider: str) -> Reasoning:
    summary, content = ([part.text or "" for part in parts or ()] for parts in (item.summary, item.content))
    signed = _given(encrypted_content=item.encrypted_content, signature=item.signature)
    opaque = _given(id=head.id, format=item.format, summary=list(map(len, summary)), content=list(map(len, content)))
    # With no more than an id and a summary, the server would look for an item that it never stored.
    return Reasoning(
        "".join(summary + content), provider=provider, opaque=opaque | signed if signed or content else None
    )


def _server_tool(head: _Head, item: dict[str, Any], provider: str) -> list[Block]:
    name, id = head.type.removesuffix("_call"), head.id or ""
    item.pop("created_by", None)  # It is refused as input.
    if name == "image_generation" and isinstance(result := item.get("result"), str) and result:
        opaque = _given(type=head.type, id=id, status=head.status)
        format = str(item.get("output_format") or "png").replace("svg", "svg+xml")
        image = media_of(f"image/{format}", decoded([result]), provider=provider, opaque=opaque)
        return [ServerToolCall(name, _given(prompt=item.get("revised_prompt")), id, provider=provider), image]
    if isinstance(item.get("action"), dict):
        arguments, item["action"] = item["action"], None
    else:
        arguments = {key: item.pop(key) for key in _ARGUMENTS if key in item and "action" not in item}
    call = ServerToolCall(name, arguments, id, provider=provider, opaque=item)
    result = item.get("error") or item.get("outputs") or item.get("results") or item.get("output")
    texts = [_result_text(part) for part in (result if isinstance(result, list) else [result]) if part]
    return [call, ServerToolResult(id, name, "\n".join(texts), provider=provider)] if texts else [call]


def _result_text(part: Any) -> str:
    if isinstance(part, dict):
        part = part.get("logs") or part.get("text") or part.get("message") or part
    return part if isinstance(part, str) else msgspec.json.encode(part).decode()


def _linked(blocks: list[Block]) -> tuple[Block, ...]:
    """Note on reasoning the id of the item that it came before. Only after reasoning does an item need its id."""
    linked: list[Block] = []
    reasoning: dict[str, Any] | None = None
    previous: dict[str, Any] | None = None
    for block in blocks:
        opaque = getattr(block, "opaque", None)
        if previous is not None and opaque is not None:
            previous |= _given(before=opaque.get("id"))
            previous = None
        if isinstance(block, Reasoning):
            reasoning = previous = block.opaque
        elif isinstance(block, Text | ToolCall):
            if reasoning is None:
                block.opaque.pop("id", None)
            if isinstance(block, Text) and not block.text and "id" not in block.opaque:
                continue
            block = block if block.opaque else replace(block, provider="", opaque=None)
        linked.append(block)
    return tuple(linked)


def _count(usage: _Usage | None) -> Usage:
    if usage is None:
        return Usage()
    cached = usage.input_tokens_details and usage.input_tokens_details.cached_tokens
    reasoning = usage.output_tokens_details and usage.output_tokens_details.reasoning_tokens
    return Usage(usage.input_tokens or 0, usage.output_tokens or 0, cached or 0, reasoning or 0)
