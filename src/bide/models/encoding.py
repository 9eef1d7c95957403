"""What all request encoders share. A message or tool is encoded once, and its JSON kept as long as it lives."""

import base64
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, get_args
from zlib import crc32

from msgspec import Raw
from msgspec.json import encode
from msgspec.structs import replace

from bide.errors import UsageError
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
from bide.models.base import Request, ToolSpec
from bide.models.failures import Failure, unsupported
from bide.models.settings import Settings

_TAKES: dict[str, Any] = {
    "system": Text,
    "user": Text | Media,
    "assistant": tuple(kind for kind in get_args(Block) if kind is not ToolResult),
    "tool": ToolResult,
}


def encode_each(
    messages: Sequence[Message], signer: str, convert: Callable[[Message], list[Any]], variant: str = ""
) -> list[Raw]:
    """The JSON of each message's items, of which it may have none, without the brackets of their list.

    `convert` gets each message as `portable` makes it. For one `signer` and `variant` it must always convert alike.
    """
    key = signer + variant

    def first_time(message: Message) -> Raw:
        raw = message.__dict__[key] = Raw(encode(convert(portable(message, signer)))[1:-1])
        return raw

    return [first_time(message) if (raw := message.__dict__.get(key)) is None else raw for message in messages]


def encode_messages(
    messages: Sequence[Message], signer: str, convert: Callable[[Message], list[Any]], variant: str = ""
) -> list[Raw]:
    """As `encode_each`, without the messages that have no items."""
    return [*filter(None, encode_each(messages, signer, convert, variant))]


def portable(message: Message, signer: str) -> Message:
    """The message with nothing in it that only another provider understands.

    Foreign signatures go, and so does foreign reasoning, which no provider accepts. Foreign citations and
    server tools become text. So any `opaque` that is left is the signer's own.
    """
    for block in message.content:
        if not isinstance(block, _TAKES[message.role]):
            where = f"{'an' if message.role == 'assistant' else 'a'} {message.role} message"
            raise unsupported(f"a {type(block).__name__} in {where}", "Move it to another role.")
    if all(_is_portable(block, signer) for block in message.content):
        return message
    blocks = (block if _is_portable(block, signer) else _translated(block) for block in message.content)
    return replace(message, content=tuple(filter(None, blocks)))


def _is_portable(block: Block, signer: str) -> bool:
    if isinstance(block, ToolResult) or (block.provider == signer and block.opaque is not None):
        return True
    if isinstance(block, Reasoning | Citation | ServerToolCall | ServerToolResult):
        return block.provider == signer
    return block.opaque is None


def _translated(block: Block) -> Block | None:
    match block:
        case Reasoning() | ToolResult():
            return None
        case Citation():
            return Text(f" [{block.url or block.title}]") if block.url or block.title else None
        case ServerToolCall():
            return Text(f"\n[{block.name}: {encode(block.arguments).decode()}]\n")
        case ServerToolResult():
            return Text(f"[{block.name} gave: {block.text}]\n") if block.text else None
    return replace(block, provider="", opaque=None)


def with_unique_ids(messages: Sequence[Message]) -> Sequence[Message]:
    """Some providers give calls no ids, or count them from 0 in each turn. Results are matched in order."""
    ids = [block.id for message in messages for block in message.content if type(block) is ToolCall]
    if len({*ids, ""}) > len(ids):
        return messages
    calls: dict[str, int] = {}
    results: dict[str, int] = {}

    def numbered(id: str, seen: dict[str, int]) -> str:
        seen[id] = seen.get(id, 0) + 1
        return id if id and seen[id] == 1 else f"{id}#{seen[id]}"

    def renamed(block: Block) -> Block:
        if isinstance(block, ToolCall):
            return replace(block, id=numbered(block.id, calls))
        return replace(block, call_id=numbered(block.call_id, results)) if isinstance(block, ToolResult) else block

    contents = [tuple(map(renamed, message.content)) for message in messages]
    return [m if new == m.content else replace(m, content=new) for m, new in zip(messages, contents, strict=True)]


def safe_name(name: str) -> str:
    """A foreign or made-up id or name in the characters that all providers allow. The checksum keeps it apart."""
    safe = re.sub(r"[^\w-]", "_", name, flags=re.ASCII)
    return name if safe == name and 0 < len(name) <= 128 else f"{safe[:48]}_{crc32(name.encode()):08x}"


def made_by_assistant(media: list[Media]) -> list[Text | Media]:
    """An assistant message has no place for media, so they go in a user message before it."""
    return [Text("The assistant's next message comes with this, which it made itself:"), *media]


def url_of(media: Media) -> str:
    """Its own URL, or its data as one."""
    return media.url or f"data:{media.media_type};base64,{base64.b64encode(media.data).decode()}"


def as_plain_text(media: Media) -> str:
    """A text file, for a protocol that has no place for one."""
    return f"{media.label}\n{media.data.decode(errors='replace')}"


def cannot_take(media: Media) -> Failure:
    source = "by URL" if media.url else "as data"
    return unsupported(f"{media.label} of type {media.media_type or 'unknown'}, given {source}")


def tool_choice(request: Request, has_tools: bool) -> tuple[str | None, str | None]:
    """The mode to send, or else the name of the tool to call."""
    choice = request.settings.tool_choice
    if choice in (None, "auto", "none") or (choice == "required" and has_tools):
        return choice if has_tools else None, None
    if all(tool.name != choice for tool in request.tools):
        raise unsupported(f"the tool_choice {choice!r} with no such tool", "Add the tool, or change tool_choice.")
    return None, choice


def server_tools(settings: Settings, known: Mapping[str, Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """The declarations of the tools that the provider is to run. `known` has those of the portable names."""
    for tool in settings.server_tools or ():
        if isinstance(tool, str) and tool not in known:
            raise unsupported(f"the server tool {tool!r}")
    return [known[tool] if isinstance(tool, str) else tool for tool in settings.server_tools or ()]


def deferral(tool: ToolSpec) -> dict[str, bool]:
    return {"defer_loading": True} if getattr(tool, "deferred", False) else {}


def with_tool_search(
    hosted: list[Mapping[str, Any]], tools: Sequence[ToolSpec], search: Mapping[str, Any]
) -> list[Mapping[str, Any]]:
    """The provider's tools, with its search if any tool is deferred and the user has declared none."""
    has_search = any(str(tool.get("type")).startswith("tool_search") for tool in hosted)
    return [*hosted, search] if not has_search and any(map(deferral, tools)) else hosted


class ToolEncoder:
    """Keyed by identity, as a tool need not be hashable, and a renamed copy of one must not inherit its JSON."""

    def __init__(self, convert: Callable[[ToolSpec], object]) -> None:
        self._convert = convert
        self._known: dict[int, Raw] = {}

    def __call__(self, tools: Sequence[ToolSpec]) -> list[Raw]:
        return [self._known.get(id(tool)) or self._first_time(tool) for tool in tools]

    def _first_time(self, tool: ToolSpec) -> Raw:
        getattr(tool, "prepare", lambda: None)()  # A Tool subclass works out its schema when it is first used.
        if not hasattr(tool, "schema"):
            raise UsageError(f"A model takes tools with a name and a schema. Wrap {tool!r:.100} in bide.tool.")
        raw = Raw(encode(self._convert(tool)))
        # A tool that takes no weak reference is encoded every time.
        with suppress(TypeError):
            weakref.finalize(tool, self._known.pop, id(tool), None)
            self._known[id(tool)] = raw
        return raw
