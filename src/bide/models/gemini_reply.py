"""Replies in Gemini's protocol. Each event of a stream is a whole response that holds the new parts.

A block's `opaque` is what its part held beyond the block's own fields.
"""

import re
from typing import Any

import msgspec
from msgspec import Raw, Struct

from bide.blocks import media_of
from bide.events import ModelDelta, ReasoningDelta, TextDelta, ToolCallDelta
from bide.messages import Block, Citation, Message, Reasoning, ServerToolCall, ServerToolResult, Text, ToolCall, Usage
from bide.models.decoding import event_reader, storable
from bide.models.failures import garbled, reported

SIGNATURE = "thoughtSignature"
_FILTERS = ("SAFETY", "RECITATION", "PROHIBITED_CONTENT")
_FINISH_REASONS = {
    "STOP": "stop",
    "MAX_TOKENS": "length",
    "CONTINUATION": "length",
    "MALFORMED_FUNCTION_CALL": "malformed_call",
    **dict.fromkeys([*_FILTERS, *(f"IMAGE_{name}" for name in _FILTERS)], "content_filter"),
    **dict.fromkeys(["BLOCKLIST", "SPII", "MODEL_ARMOR", "ESCALATION"], "content_filter"),
}
_NO_REASON = ("", "FINISH_REASON_UNSPECIFIED", "BLOCK_REASON_UNSPECIFIED", "BLOCKED_REASON_UNSPECIFIED")
_SERVER_TOOLS = {"GOOGLE_SEARCH_WEB": "web_search", "URL_CONTEXT": "web_fetch"}
_ESCAPED_NAME = re.compile(r"^_(?=_*[0-9.:-])")


class _Wire(Struct, rename="camel"):
    pass


class _Call(_Wire):
    name: str = ""
    args: Raw = Raw()
    id: str = ""
    will_continue: bool = False


class _Media(_Wire):
    mime_type: str = ""
    data: bytes = b""
    file_uri: str = ""


class _Part(_Wire):
    text: str = ""
    thought: bool = False
    thought_signature: str = ""
    function_call: _Call | None = None
    inline_data: _Media | None = None
    file_data: _Media | None = None
    executable_code: dict[str, str] | None = None
    code_execution_result: dict[str, str] | None = None
    tool_call: dict[str, Any] | None = None
    tool_response: dict[str, Any] | None = None


class _Content(_Wire):
    role: str = ""
    parts: list[_Part] = []


class _Source(_Wire):
    uri: str = ""
    source_uri: str = ""
    title: str = ""
    text: str = ""


class _SourceChunk(_Wire):
    web: _Source | None = None
    retrieved_context: _Source | None = None
    maps: _Source | None = None
    image: _Source | None = None


class _Segment(_Wire):
    text: str = ""


class _Support(_Wire):
    segment: _Segment | None = None
    grounding_chunk_indices: list[int] = []


class _Grounding(_Wire):
    web_search_queries: list[str] = []
    grounding_chunks: list[_SourceChunk] = []
    grounding_supports: list[_Support] = []


class _Fetch(_Wire):
    retrieved_url: str = ""
    url_retrieval_status: str = ""


class _Fetches(_Wire):
    url_metadata: list[_Fetch] = []


class _Recited(_Wire):
    citation_sources: list[_Source] = []
    citations: list[_Source] = []


class _Rating(_Wire):
    category: str = ""
    blocked: bool = False


class _Candidate(_Wire):
    index: int = 0
    content: _Content | None = None
    finish_reason: str | None = None
    finish_message: str = ""
    safety_ratings: list[_Rating] | None = None
    grounding_metadata: _Grounding | None = None
    url_context_metadata: _Fetches | None = None
    citation_metadata: _Recited | None = None


class _Feedback(_Wire):
    block_reason: str = ""
    block_reason_message: str = ""
    safety_ratings: list[_Rating] | None = None


class _Usage(_Wire):
    prompt_token_count: int = 0
    tool_use_prompt_token_count: int = 0
    cached_content_token_count: int = 0
    candidates_token_count: int = 0
    thoughts_token_count: int = 0


class _Chunk(_Wire):
    candidates: list[_Candidate] | None = None
    prompt_feedback: _Feedback | None = None
    usage_metadata: _Usage | None = None
    error: Any = None


_read_chunk = event_reader(_Chunk)
_NO_USAGE = _Usage()


class GeminiDecoder:
    ended = False  # The protocol has no end marker.

    def __init__(self, provider: str) -> None:
        self._provider = provider
        self._blocks: list[Block] = []
        self._pieces: list[str] = []
        self._thinking = False
        self._calls = 0
        self._research = _Research(provider)
        self._usage = _NO_USAGE
        self._finish_reason = self._why = ""

    def feed(self, data: bytes) -> list[ModelDelta] | None:
        if data == b"[DONE]":  # Gateways add it.
            return None
        chunk = _read_chunk(data)
        if chunk.error:
            raise reported(chunk.error)
        deltas: list[ModelDelta] = []
        # While the model thinks or runs its own tools, only the counts may move.
        moved = chunk.usage_metadata not in (None, _NO_USAGE, self._usage)
        if moved and chunk.usage_metadata:
            self._usage = chunk.usage_metadata
        if (feedback := chunk.prompt_feedback) and feedback.block_reason not in _NO_REASON:
            moved = True
            self._end("content_filter", feedback.block_reason, feedback.block_reason_message, feedback.safety_ratings)
        blocks = len(self._blocks)
        for candidate in chunk.candidates or ():
            if candidate.index:
                continue
            if content := candidate.content:
                if content.role not in ("", "model"):
                    raise garbled(f"it has the role {content.role!r}")
                for part in content.parts:
                    self._add(part, deltas)
            self._research.add(candidate)
            if (reason := candidate.finish_reason or "") not in _NO_REASON:
                moved = True
                word = _FINISH_REASONS.get(reason, "error")
                self._end(word, reason, candidate.finish_message, candidate.safety_ratings)
        return deltas if deltas or moved or len(self._blocks) > blocks else None

    @property
    def finished(self) -> bool:
        return bool(self._finish_reason)

    def reply(self) -> Message:
        if not self.finished:
            raise garbled("it ended before the model had finished")
        self._close_text()
        shown = {block.name for block in self._blocks if isinstance(block, ServerToolCall)}
        blocks = [*self._research.calls(shown), *self._blocks, *self._research.citations()]
        reason = "tool_calls" if self._finish_reason == "stop" and self._calls else self._finish_reason
        return Message("assistant", tuple(blocks), reason, _count(self._usage), finish_detail=self._why)

    def _end(self, word: str, reason: str, message: str, ratings: list[_Rating] | None) -> None:
        if self._finish_reason not in ("", "stop"):
            return
        self._finish_reason = word
        if word not in ("stop", "length"):
            blocked = [rating.category for rating in ratings or () if rating.blocked]
            self._why = ": ".join(filter(None, [reason, ", ".join(blocked), message]))

    def _add(self, part: _Part, deltas: list[ModelDelta]) -> None:
        signed: dict[str, Any] = {}
        if part.thought_signature:
            signed = {"provider": self._provider, "opaque": {SIGNATURE: part.thought_signature}}
        if part.text:
            deltas.append(ReasoningDelta(part.text) if part.thought else TextDelta(part.text))
        block: Block | None
        if call := part.function_call:
            arguments = _arguments(call)
            block = ToolCall.parse(_ESCAPED_NAME.sub("", call.name), arguments, call.id, **signed)
            deltas.append(ToolCallDelta(arguments, self._calls, block.name))
            self._calls += 1
        elif (media := part.inline_data or part.file_data) and not part.thought:  # Those are only drafts.
            if bool(media.data) == bool(media.file_uri):
                raise garbled("a media part has no content")
            block = media_of(media.mime_type, media.data, media.file_uri, **signed)
        elif not (block := _server_block(part, self._provider)) and signed:
            # A signed part must not be merged with another.
            self._append((Reasoning if part.thought else Text)(part.text, **signed))
            return
        if part.text:
            if part.thought != self._thinking:
                self._close_text()
                self._thinking = part.thought
            self._pieces.append(part.text)
        if block:
            self._append(block)

    def _append(self, block: Block) -> None:
        self._close_text()
        self._blocks.append(block)

    def _close_text(self) -> None:
        if text := "".join(self._pieces):
            self._blocks.append(Reasoning(text, provider=self._provider) if self._thinking else Text(text))
            self._pieces.clear()


def _arguments(call: _Call) -> str:
    if not call.name:
        raise garbled("a tool call has no name")
    if call.will_continue:
        raise garbled("a tool call comes in pieces. Turn streamFunctionCallArguments off", retryable=False)
    try:
        arguments = bytes(call.args).decode()
    except UnicodeError:
        raise garbled("a tool call's arguments are not in UTF-8") from None
    return "{}" if arguments in ("", "null") else arguments


def _server_block(part: _Part, provider: str) -> ServerToolCall | ServerToolResult | None:
    """The block for a part that shows a tool that Gemini ran."""

    def keeping(key: str, fields: dict[str, Any]) -> dict[str, Any]:
        signature = {SIGNATURE: part.thought_signature} if part.thought_signature else {}
        return {"provider": provider, "opaque": {key: fields} | signature}

    if code := part.executable_code:
        arguments = {"code": code.pop("code", "")}
        return ServerToolCall("code_execution", arguments, code.get("id", ""), **keeping("executableCode", code))
    if run := part.code_execution_result:
        output = run.pop("output", "")
        return ServerToolResult(run.get("id", ""), "code_execution", output, **keeping("codeExecutionResult", run))
    if not (use := part.tool_call or part.tool_response):
        return None
    storable(use)
    try:
        id, kind, name, arguments = msgspec.convert(
            (use.get("id", ""), use.get("toolType", ""), use.get("toolName", ""), use.get("args", {})),
            tuple[str, str, str, dict[str, Any]],
        )
    except msgspec.ValidationError:
        raise garbled("a server tool's part is malformed") from None
    name = _SERVER_TOOLS.get(kind) or name or kind.lower()
    if part.tool_call:
        return ServerToolCall(name, arguments, id, **keeping("toolCall", use))
    return ServerToolResult(id, name, **keeping("toolResponse", use))


class _Research:
    """The searches, fetches and sources that a reply reports beside its parts. None of it goes back."""

    def __init__(self, provider: str) -> None:
        self._provider = provider
        self._queries: dict[str, None] = {}
        self._fetched: dict[str, str] = {}
        self._chunks: list[_SourceChunk] = []
        self._supports: list[_Support] = []
        self._recited: list[_Source] = []

    def add(self, candidate: _Candidate) -> None:
        if grounding := candidate.grounding_metadata:
            self._queries |= dict.fromkeys(grounding.web_search_queries)
            self._supports += grounding.grounding_supports
            # Indices count over the whole stream, whose events hold either the new sources or all so far.
            chunks, known = grounding.grounding_chunks, len(self._chunks)
            self._chunks += chunks[known:] if chunks[:known] == self._chunks else chunks
        if fetches := candidate.url_context_metadata:
            self._fetched |= {fetch.retrieved_url: fetch.url_retrieval_status for fetch in fetches.url_metadata}
        if recited := candidate.citation_metadata:
            self._recited += recited.citation_sources + recited.citations

    def calls(self, shown: set[str]) -> list[Block]:
        """The calls of those tools that have no parts of their own."""
        blocks: list[Block] = []
        if self._queries and "web_search" not in shown:
            blocks.append(ServerToolCall("web_search", {"queries": list(self._queries)}, provider=self._provider))
        for url, status in self._fetched.items() if "web_fetch" not in shown else ():
            id = f"fetch_{len(blocks)}"
            blocks.append(ServerToolCall("web_fetch", {"url": url}, id, provider=self._provider))
            blocks.append(ServerToolResult(id, "web_fetch", status, provider=self._provider))
        return blocks

    def citations(self) -> list[Citation]:
        """One for each claim and its source, then one for each source that backs no claim."""
        sources = [chunk.web or chunk.retrieved_context or chunk.maps or chunk.image for chunk in self._chunks]
        claims = [
            (index, support.segment.text if support.segment else "")
            for support in self._supports
            for index in support.grounding_chunk_indices
            if 0 <= index < len(sources)
        ]
        cited = {index for index, _ in claims}
        sources += self._recited
        claims += [(index, "") for index in range(len(sources)) if index not in cited]
        citations = (
            Citation(source.uri or source.source_uri, source.title, source.text, claim, provider=self._provider)
            for index, claim in claims
            if (source := sources[index]) and (source.uri or source.source_uri or source.title or source.text)
        )
        return list(dict.fromkeys(citations))


def _count(usage: _Usage) -> Usage:
    return Usage(
        usage.prompt_token_count + usage.tool_use_prompt_token_count,
        usage.candidates_token_count + usage.thoughts_token_count,
        usage.cached_content_token_count,
        usage.thoughts_token_count,
    )
