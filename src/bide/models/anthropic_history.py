"""Messages as the turns of Anthropic's Messages protocol."""

from collections.abc import Sequence
from typing import Any, get_args

from msgspec import Raw, Struct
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
from bide.models.encoding import cannot_take, encode_each, made_by_assistant, safe_name, with_unique_ids

_IMAGE_TYPES = ("image/jpeg", "image/png", "image/gif", "image/webp")
_MEDIA = get_args(Media)
_GO_ON = Raw(b'{"type":"text","text":"Continue."}')


class _Turn(Struct):
    role: str
    content: list[Raw]


class History:
    """The messages as alternating turns that begin with the user's, each with its tool results first."""

    def __init__(self, messages: Sequence[Message], signer: str) -> None:
        self._signer = signer
        self._system: list[Raw] = []
        self._turns: list[_Turn] = []
        self._paused = False
        self._results = 0
        self._container = ""
        self.has_thinking = self._began_thinking = False
        messages = with_unique_ids(messages)
        kinds = {type(block) for message in messages for block in message.content}
        if kinds & {ServerToolCall, ServerToolResult}:
            messages = self._paired(messages)
        for message, raw in zip(messages, encode_each(messages, signer, _blocks), strict=True):
            if raw:
                self._add(message, raw)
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
            kinds = {*map(type, message.content)}
            if not kinds.isdisjoint(_MEDIA):
                self._turn("user").extend(encode_each([message], self._signer, _own_media, " media"))
                self._paused = False
            if Reasoning in kinds:
                self.has_thinking = self.has_thinking or any(map(self._is_thinking, message.content))
            if not self._paused:
                self._prompt()
                if not self._results:
                    self._began_thinking = self._is_thinking(message.content[0])
            self._turn("assistant").append(raw)
        elif message.role == "tool":
            self._turn("user").insert(self._results, raw)
            self._results += 1
        else:
            self._turn("user").append(raw)
        self._paused = message.finish_reason == "pause" and all(
            block.provider == self._signer for block in message.content if isinstance(block, ServerToolCall)
        )

    def _is_thinking(self, block: Block) -> bool:
        return type(block) is Reasoning and block.provider == self._signer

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
    if all(item["type"] in ("text", "tool_use") for item in items):  # Results must follow their calls at once.
        items.sort(key=lambda item: item["type"] == "tool_use")
    return items


def _own_media(message: Message) -> list[dict[str, Any]]:
    return _blocks(Message.user(*made_by_assistant(message.media)))


def _block(block: Reasoning | ToolCall | ToolResult | ServerToolCall | ServerToolResult | Media, role: str) -> Any:
    match block:
        case Reasoning(opaque={"signature": signature}) if "type" not in block.opaque:
            return {"type": "thinking", "thinking": block.text, "signature": signature}
        case Reasoning() | ServerToolResult():
            return block.opaque
        case ToolCall():
            call = {"type": "tool_use", "id": safe_name(block.id), "name": safe_name(block.name)}
            return {**call, "input": block.arguments, **(block.opaque or {})}
        case ServerToolCall():
            rest = {name: value for name, value in (block.opaque or {}).items() if name != "container"}
            return {"type": "server_tool_use", "id": block.id, "name": block.name, "input": block.arguments} | rest
        case ToolResult():
            return _result(block)
    return {"type": "text", "text": block.label} if role == "assistant" else _media(block)


def _result(result: ToolResult) -> dict[str, Any]:
    item: dict[str, Any] = {"type": "tool_result", "tool_use_id": safe_name(result.call_id)}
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
