"""Replies in Anthropic's Messages protocol. A whole reply is read as a stream whose blocks all start complete."""

from typing import Any

from msgspec import Raw, Struct
from msgspec.structs import asdict

from bide.events import ModelDelta, ReasoningDelta, TextDelta, ToolCallDelta
from bide.messages import Block, Citation, Message, Reasoning, ServerToolCall, ServerToolResult, Text, ToolCall, Usage
from bide.models.decoding import event_reader, storable
from bide.models.failures import garbled, reported

_FINISH_REASONS = {
    **dict.fromkeys(["end_turn", "stop_sequence"], "stop"),
    **dict.fromkeys(["pause_turn", "compaction"], "pause"),
    "tool_use": "malformed_call",  # Unless a call came.
    "max_tokens": "length",
    "model_context_window_exceeded": "context_overflow",
    "schema_enforcement_failed": "error",
}


class _OutputDetails(Struct):
    thinking_tokens: int | None = None


class _Usage(Struct):
    input_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    output_tokens: int | None = None
    output_tokens_details: _OutputDetails | None = None


class _Container(Struct):
    id: str


class _StopDetails(Struct):
    category: str | None = None
    explanation: str | None = None


class _Delta(Struct):
    type: str = ""
    text: str = ""
    thinking: str = ""
    signature: str = ""
    partial_json: str = ""
    citation: dict[str, Any] | None = None
    stop_reason: str | None = None
    stop_details: _StopDetails | None = None
    container: _Container | None = None


class _Event(Struct):
    """An event, or a message, which is whole or inside `message_start`."""

    type: str = ""
    index: int | None = None
    delta: _Delta | None = None
    content_block: Raw = Raw()
    message: "_Event | str | None" = None
    content: list[Raw] | None = None
    stop_reason: str | None = None
    stop_details: _StopDetails | None = None
    container: _Container | None = None
    usage: _Usage | None = None
    error: Any = None


class _Start(Struct):
    type: str
    text: str = ""
    citations: list[dict[str, Any]] | None = None
    thinking: str = ""
    signature: str | None = None
    id: str = ""
    name: str = ""
    input: Raw = Raw()
    caller: dict[str, Any] | None = None
    tool_use_id: str = ""


class _OpenBlock(Struct):
    """`fields` holds what goes back unread, and `pieces` the text, the thinking or the JSON of the input."""

    start: _Start
    fields: dict[str, Any]
    call_number: int
    pieces: list[str] = []
    citations: list[dict[str, Any]] = []


_read_event = event_reader(_Event)
_read_start = event_reader(_Start)
_read_object = event_reader(dict[str, Any])


class MessagesDecoder:
    def __init__(self, provider: str) -> None:
        self._provider = provider
        self._blocks: dict[int | None, _OpenBlock] = {}
        self._calls = 0
        self._counts: dict[str, Any] = {}
        self._stop_reason: str | None = None
        self._why = ""
        self._container: _Container | None = None
        self._started = self.ended = False

    @property
    def finished(self) -> bool:
        return self.ended

    def feed(self, data: bytes) -> list[ModelDelta] | None:
        if self.ended:
            return None
        event = _read_event(data)
        if event.type == "content_block_delta" and event.delta:
            return self._extend(event.index, event.delta, data)
        if event.error or event.type == "error" or isinstance(event.message, str):
            raise reported(_read_object(data))
        if event.type == "content_block_start":
            return self._open(event.index, bytes(event.content_block))
        if event.type == "message_start" and event.message:
            return self._begin(event.message)
        if event.type == "message_delta":
            self._note(event.delta or event, event.usage)
        elif event.type == "message_stop":
            self.ended = True
        elif event.type in ("message", "") and event.content is not None:
            self.ended = True
            return self._begin(event)
        else:
            return None
        return []

    def reply(self) -> Message:
        if not (self._started and self._stop_reason and self.ended):
            raise garbled("it ended before the model had finished")
        blocks = [block for opened in self._blocks.values() for block in self._close(opened)]
        reason = _FINISH_REASONS.get(self._stop_reason, self._stop_reason)
        if self._calls and reason in ("stop", "malformed_call"):
            reason = "tool_calls"
        detail = self._stop_reason if reason == "error" else self._why
        return Message("assistant", tuple(blocks), reason, _count(_Usage(**self._counts)), finish_detail=detail)

    def _begin(self, message: _Event) -> list[ModelDelta]:
        if self._started:
            raise garbled("a second message began inside the first")
        self._started = True
        self._note(message, message.usage)
        return [delta for index, raw in enumerate(message.content or ()) for delta in self._open(index, bytes(raw))]

    def _note(self, source: _Event | _Delta, usage: _Usage | None) -> None:
        self._stop_reason = source.stop_reason or self._stop_reason
        if details := source.stop_details:
            self._why = ": ".join(filter(None, [details.category, details.explanation]))
        self._container = source.container or self._container
        if usage:
            self._counts |= {name: count for name, count in asdict(usage).items() if count is not None}

    def _open(self, index: int | None, data: bytes) -> list[ModelDelta]:
        start = _read_start(data)
        if index in self._blocks:
            raise garbled("two content blocks have one index")
        fields = {} if start.type in ("text", "thinking", "tool_use") else _read_object(data)
        block = self._blocks[index] = _OpenBlock(start, fields, self._calls, citations=start.citations or [])
        if start.type == "tool_use":
            if not start.name:
                raise garbled("a tool call has no name")
            self._calls += 1
            return [ToolCallDelta(_input(start), block.call_number, start.name)]
        if start.type == "text" and start.text:
            block.pieces.append(start.text)
            return [TextDelta(start.text)]
        if start.type == "thinking" and start.thinking:
            block.pieces.append(start.thinking)
            return [ReasoningDelta(start.thinking)]
        return []

    def _extend(self, index: int | None, delta: _Delta, data: bytes) -> list[ModelDelta] | None:
        if (block := self._blocks.get(index)) is None:
            raise garbled("a content block was continued but never begun")
        kind = block.start.type
        if delta.text and kind == "text":
            block.pieces.append(delta.text)
            return [TextDelta(delta.text)]
        if delta.thinking and kind == "thinking":
            block.pieces.append(delta.thinking)
            return [ReasoningDelta(delta.thinking)]
        if delta.partial_json and block.start.name:
            block.pieces.append(delta.partial_json)
            return [ToolCallDelta(delta.partial_json, block.call_number, block.start.name)] * (kind == "tool_use")
        if delta.signature and kind == "thinking":
            block.start.signature = delta.signature
        elif delta.citation and kind == "text":
            block.citations.append(delta.citation)
        elif block.fields and delta.type == f"{kind}_delta":  # A kind that is newer than this code.
            block.fields |= _read_object(data)["delta"] | {"type": kind}
        elif delta.text or delta.thinking or delta.partial_json:
            raise garbled(f"a {kind} block was continued by a {delta.type}")
        else:
            return None
        return []

    def _close(self, block: _OpenBlock) -> list[Block]:
        start, text, provider = block.start, "".join(block.pieces), self._provider
        if start.type == "text":
            return [Text(text), *(self._citation(fields, text) for fields in block.citations)] if text else []
        if start.type == "thinking":
            return [Reasoning(text, provider=provider, opaque={"signature": start.signature or ""})]
        if start.type == "redacted_thinking":
            return [Reasoning("", provider=provider, opaque=_kept(block.fields))]
        if start.type == "tool_use":
            # Only a call from the model's own code must say where it came from.
            direct = not start.caller or start.caller.get("type") == "direct"
            opaque = None if direct else _kept({"caller": start.caller})
            arguments = text or _input(start)
            return [ToolCall.parse(start.name, arguments, start.id, provider="" if direct else provider, opaque=opaque)]
        if start.id and start.name and start.input:
            opaque = _kept(block.fields, "id", "name", "input")
            if self._container:
                opaque["container"] = self._container.id
            call = ToolCall.parse(start.name, text or _input(start))
            return [ServerToolCall(start.name, call.arguments, start.id, provider=provider, opaque=opaque)]
        name, opaque = start.type.removesuffix("_tool_result"), _kept(block.fields)
        summary = _summary(opaque.get("content"))
        return [ServerToolResult(start.tool_use_id, name, summary, provider=provider, opaque=opaque)]

    def _citation(self, fields: dict[str, Any], claim: str) -> Citation:
        opaque = _kept(fields, "cited_text", "file_id")  # A request may not have the second.
        url, title = fields.get("url") or fields.get("source"), fields.get("title") or fields.get("document_title")
        url, title, quote = (
            value if isinstance(value, str) else "" for value in (url, title, fields.get("cited_text"))
        )
        return Citation(url, title, quote, claim, provider=self._provider, opaque=opaque)


def _input(start: _Start) -> str:
    """A call's arguments, if they came with its start. In a stream, `{}` only holds their place."""
    text = bytes(start.input).decode(errors="replace")
    return "" if text in ("{}", "null") else text


def _kept(fields: dict[str, Any], *without: str) -> dict[str, Any]:
    return storable({name: value for name, value in fields.items() if name not in without})


def _summary(content: Any) -> str:
    """The readable part of a server tool's result. A fetched page is long, so its address stands for it."""
    if isinstance(content, list):
        return "\n".join(map(_summary, content))
    if isinstance(content, dict):
        found = (content.get(name) for name in ("title", "url", "text", "stdout", "stderr", "error_code"))
        return " ".join([value for value in found if value and isinstance(value, str)])
    return content if isinstance(content, str) else ""


def _count(usage: _Usage) -> Usage:
    cached = usage.cache_read_input_tokens or 0
    prompt = (usage.input_tokens or 0) + (usage.cache_creation_input_tokens or 0) + cached
    thinking = usage.output_tokens_details.thinking_tokens if usage.output_tokens_details else 0
    return Usage(prompt, usage.output_tokens or 0, cached, thinking or 0)
