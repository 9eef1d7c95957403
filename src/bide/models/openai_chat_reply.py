"""Replies in the Chat Completions protocol. A whole reply is read as a stream of one chunk."""

from itertools import groupby
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import astuple

from bide.blocks import media_of
from bide.events import ModelDelta, ReasoningDelta, TextDelta, ToolCallDelta
from bide.messages import (
    Audio,
    Block,
    Image,
    Message,
    Reasoning,
    ServerToolCall,
    ServerToolResult,
    Text,
    ToolCall,
    Usage,
)
from bide.models.decoding import event_reader, storable
from bide.models.failures import garbled, reported
from bide.models.openai_common_reply import Source, TokenDetails, decoded

_FINISH_REASONS = {
    **dict.fromkeys(["", "eos", "end_turn", "stop_sequence", "tool_calls", "tool_use", "function_call"], "stop"),
    **dict.fromkeys(["max_tokens", "model_length"], "length"),
    **dict.fromkeys(["sensitive", "safety", "recitation", "blocklist", "prohibited_content", "spii"], "content_filter"),
    **dict.fromkeys(["function_call_filter", "malformed_function_call"], "malformed_call"),
    "model_context_window_exceeded": "context_overflow",
    "pause_turn": "pause",
}
_FAILED_REASONS = ("error", "abort", "network_error", "insufficient_system_resource")


class _Function(Struct):
    name: str | None = None
    arguments: str | dict[str, Any] | None = None


class _Fragment(Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Any = None


class _Part(Struct):
    text: str | None = None
    thinking: "str | list[_Part] | None" = None


class _Annotation(Struct):
    url_citation: Source | None = None


class _Audio(Struct):
    data: str | None = None
    transcript: str | None = None


class _Image(Struct):
    image_url: Source


class _Executed(Struct):
    """A tool that Groq ran. It comes once as it starts, and again with its output."""

    index: int = 0
    type: str = ""
    arguments: str | None = None
    output: str | None = None


class _Delta(Struct):
    role: str | None = None
    content: str | list[_Part] | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[dict[str, Any]] | None = None
    extra_content: Any = None
    tool_calls: list[_Fragment] | None = None
    annotations: list[_Annotation] | None = None
    executed_tools: list[_Executed] | None = None
    audio: _Audio | None = None
    images: list[_Image] | None = None


class _Choice(Struct):
    index: int | None = None
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None
    error: Any = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: TokenDetails | None = None
    completion_tokens_details: TokenDetails | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    x_groq: "_Chunk | None" = None
    error: Any = None
    message: Any = None


class _OpenCall(Struct):
    position: int
    id: str = ""
    name: str = ""
    arguments: list[str] = []
    extra_content: Any = None


_read_chunk = event_reader(_Chunk)


class ChatDecoder:
    def __init__(self, provider: str) -> None:
        self._provider = provider
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._reasoning_field = ""
        self._details: list[dict[str, Any]] = []
        self._signatures: dict[str, Any] = {}
        self._calls: list[_OpenCall] = []
        self._call_at: dict[int | None, _OpenCall] = {}
        self._extras: list[_Delta] = []
        self._usage: _Usage | None = None
        self._finish_reason: str | None = None
        self._started = self._refused = self.ended = False

    def feed(self, data: bytes) -> list[ModelDelta] | None:
        deltas: list[ModelDelta] = []
        if self.ended or data == b"[DONE]":
            self.ended = True
            return deltas
        chunk = _read_chunk(data)
        if chunk.error or (chunk.message and not chunk.choices):
            raise reported(msgspec.json.decode(data))
        self._usage = chunk.usage or (chunk.x_groq.usage if chunk.x_groq else None) or self._usage
        for choice in chunk.choices or ():
            if choice.error or choice.finish_reason in _FAILED_REASONS:
                raise reported(choice.error or choice.finish_reason)
            if choice.index:
                continue
            # Some servers send both: an empty delta with a whole reply, and the message so far with each delta.
            if choice.delta and not (choice.message and choice.finish_reason and not self._started):
                self._add(choice.delta, deltas, whole=False)
            elif choice.message:
                self._add(choice.message, deltas, whole=True)
                self.ended = True
            self._finish_reason = choice.finish_reason or self._finish_reason
        return deltas if deltas or self.ended or _has_news(chunk) else None

    @property
    def finished(self) -> bool:
        return bool(self._finish_reason) or (self.ended and self._started)

    def reply(self) -> Message:
        if not self.finished:
            raise garbled("it ended before the model had finished")
        blocks: list[Block] = []
        if opaque := self._opaque():
            blocks.append(Reasoning("".join(self._reasoning), provider=self._provider, opaque=opaque))
        if self._extras:
            blocks += _executed(self._extras, self._provider)
        if text := "".join(self._text):
            blocks.append(Text(text))
        if self._extras:
            sources = [note.url_citation for delta in self._extras for note in delta.annotations or ()]
            blocks += [source.citation(text, self._provider) for source in sources if source]
            blocks += _media(self._extras, self._provider)
        for call in self._calls:
            if not call.name:
                raise garbled("a tool call has no name")
            signed = {"provider": self._provider, "opaque": storable(call.extra_content)} if call.extra_content else {}
            blocks.append(ToolCall.parse(call.name, "".join(call.arguments), call.id, **signed))
        # Gemini adds its own reason after a colon.
        reason = (self._finish_reason or "").lower().partition(":")[0]
        reason = "refusal" if self._refused else _FINISH_REASONS.get(reason, reason)
        if reason == "stop" and self._calls:
            reason = "tool_calls"
        return Message("assistant", tuple(blocks), reason, _count(self._usage) if self._usage else Usage())

    def _add(self, delta: _Delta, deltas: list[ModelDelta], whole: bool) -> None:
        self._started = True
        if delta.role and delta.role != "assistant":
            raise garbled(f"it has the role {delta.role!r}")
        if delta.reasoning_content or delta.reasoning or delta.reasoning_details:
            self._add_reasoning_fields(delta, deltas, whole)
        if isinstance(delta.content, list):
            for part in delta.content:
                pieces = [_Part(part.thinking)] if isinstance(part.thinking, str) else part.thinking or ()
                self._add_reasoning("thinking", "".join([piece.text or "" for piece in pieces]), deltas)
                self._add_text(part.text, deltas)
        else:
            self._add_text(delta.content, deltas)
        if delta.refusal:
            self._refused = True
            self._add_text(delta.refusal, deltas)
        if delta.extra_content:
            self._signatures["extra_content"] = delta.extra_content
        if delta.annotations or delta.executed_tools or delta.audio or delta.images:
            self._extras.append(delta)
            self._add_text(delta.audio.transcript if delta.audio else None, deltas)
        for fragment in delta.tool_calls or ():
            self._add_fragment(fragment, deltas, whole)

    def _add_text(self, text: str | None, deltas: list[ModelDelta]) -> None:
        if text:
            self._text.append(text)
            deltas.append(TextDelta(text))

    def _add_reasoning(self, field: str, text: str, deltas: list[ModelDelta]) -> None:
        if text:
            self._reasoning_field = field
            self._reasoning.append(text)
            deltas.append(ReasoningDelta(text))

    def _add_reasoning_fields(self, delta: _Delta, deltas: list[ModelDelta], whole: bool) -> None:
        details = delta.reasoning_details or []
        if whole and details:
            self._signatures["reasoning_details"] = details
        else:
            self._details += details
        # Some servers send the same text in two of these.
        if delta.reasoning_content:
            self._add_reasoning("reasoning_content", delta.reasoning_content, deltas)
        elif delta.reasoning:
            self._add_reasoning("reasoning", delta.reasoning, deltas)
        else:
            text = "".join([str(entry.get("text") or entry.get("summary") or "") for entry in details])
            self._add_reasoning(self._reasoning_field, text, deltas)

    def _add_fragment(self, fragment: _Fragment, deltas: list[ModelDelta], whole: bool) -> None:
        function = fragment.function or _Function()
        id, name, arguments = fragment.id or "", function.name or "", function.arguments or ""
        if not isinstance(arguments, str):
            arguments = msgspec.json.encode(arguments).decode()
        call = self._call_at.get(fragment.index)
        if call is None or whole or (name and _starts_another(call, id, arguments)):
            call = self._call_at[fragment.index] = _OpenCall(len(self._calls))
            self._calls.append(call)
        call.id, call.name = call.id or id, call.name or name
        if id not in ("", call.id) or name not in ("", call.name):
            raise garbled("the pieces of a tool call disagree on its id or name")
        call.extra_content = fragment.extra_content or call.extra_content
        call.arguments.append(arguments)
        if name or arguments:
            deltas.append(ToolCallDelta(arguments, call.position, call.name))

    def _opaque(self) -> dict[str, Any]:
        """What must go back: the `field` that held the text, and signatures on the `message`."""
        opaque: dict[str, Any] = {"field": self._reasoning_field} if self._reasoning else {}
        if self._details:
            self._signatures["reasoning_details"] = _join_details(self._details)
        if self._signatures:
            opaque["message"] = storable(self._signatures)
        return opaque


def _has_news(chunk: _Chunk) -> bool:
    """Whether a chunk that gave no delta has more than a role, such as a signature or the finish reason."""
    if not chunk.choices:
        return chunk.usage is not None
    return any(choice.finish_reason or (choice.delta and any(astuple(choice.delta)[1:])) for choice in chunk.choices)


def _executed(extras: list[_Delta], provider: str) -> list[Block]:
    blocks: list[Block] = []
    for tool in {tool.index: tool for delta in extras for tool in delta.executed_tools or ()}.values():
        call = ToolCall.parse(tool.type, tool.arguments or "", f"{tool.type}_{tool.index}")
        arguments = call.arguments if call.malformed is None else {"input": call.malformed}
        blocks.append(ServerToolCall(call.name, arguments, call.id, provider=provider))
        blocks.append(ServerToolResult(call.id, call.name, tool.output or "", provider=provider))
    return blocks


def _media(extras: list[_Delta], provider: str) -> list[Block]:
    blocks: list[Block] = []
    for url in [image.image_url.url or "" for delta in extras for image in delta.images or ()]:
        if url.startswith("http"):
            blocks.append(Image("", url=url))
        else:
            head, _, data = url.removeprefix("data:").partition(";base64,")
            blocks.append(media_of(head, decoded([data])))
    if pieces := [delta.audio.data for delta in extras if delta.audio and delta.audio.data]:
        import filetype

        # The reply doesn't name the format. Only raw samples, which is what is streamed, have no header.
        sound = decoded(pieces)
        found = filetype.audio_match(sound) if len(pieces) == 1 else None
        media_type = found.mime.replace("x-", "") if found else "audio/pcm"
        blocks.append(Audio(media_type, sound, provider=provider, opaque={"transcribed": True}))
    return blocks


def _starts_another(call: _OpenCall, id: str, arguments: str) -> bool:
    """Whether a named fragment begins a new call. Some servers give all calls one index, or none, and even no ids."""
    if id or call.id:
        return bool(id and call.id) and id != call.id
    if not arguments.startswith("{"):
        return False
    so_far = "".join(call.arguments)
    return bool(so_far) and ToolCall.parse("", so_far).malformed is None


def _join_details(fragments: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Join the streamed pieces of each reasoning entry. A signature ends its entry, and encrypted ones come whole."""
    entries: list[list[dict[str, Any]]] = []
    for _, alike in groupby(fragments, lambda piece: (piece.get("type"), piece.get("index"))):
        is_open = False
        for piece in alike:
            if not is_open:
                entries.append([])
            entries[-1].append(piece)
            is_open = not (piece.get("signature") or piece.get("data"))
    return [_join_entry(pieces) for pieces in entries]


def _join_entry(pieces: list[dict[str, Any]]) -> dict[str, Any]:
    entry = pieces[0] | {key: value for piece in pieces for key, value in piece.items() if value}
    for key in ("text", "summary"):
        if entry.get(key):
            entry[key] = "".join([str(piece.get(key) or "") for piece in pieces])
    return entry


def _count(usage: _Usage) -> Usage:
    prompt = usage.prompt_tokens or 0
    # Some servers count reasoning only in the total.
    output = max(usage.completion_tokens or 0, (usage.total_tokens or 0) - prompt)
    cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else 0
    reasoning = usage.completion_tokens_details.reasoning_tokens if usage.completion_tokens_details else 0
    return Usage(prompt, output, cached or 0, reasoning or 0)
