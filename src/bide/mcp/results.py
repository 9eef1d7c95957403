"""A tool's result, between MCP's content and bide's."""

import base64
import json
from contextlib import suppress
from typing import Any
from urllib.parse import quote, unquote

from mcp import types

from bide import Audio, File, Image, Message
from bide.helpers import result_json
from bide.messages import Media, as_texts

UNREADABLE = "[{kind} that could not be read]"


def from_mcp(result: types.CallToolResult) -> Any:
    """Text, JSON data, or a list of text and media."""
    parts, data = [_part(block) for block in result.content], result.structured_content
    texts = [part for part in parts if isinstance(part, str)]
    if data is not None and len(texts) == len(parts):
        if not parts or [_parsed(text) for text in texts] == [data]:
            return data
        # Structured content used to be an object always, so servers wrap other values in one.
        if isinstance(data, dict) and len(data) == 1:
            [value] = data.values()
            if _spell(texts, [value]) or (isinstance(value, list) and _spell(texts, value)):
                return value
    if data is not None:
        dumped = json.dumps(data, ensure_ascii=False)
        if not any(encoded in dumped for encoded in map(_encoded, result.content) if encoded):
            parts.append(dumped)
            texts.append(dumped)
    return "\n".join(texts) if len(texts) == len(parts) else parts


def error_text(result: types.CallToolResult) -> str:
    parts = [part if isinstance(part, str) else part.label for part in map(_part, result.content)]
    data = result.structured_content
    return "\n".join(parts) or ("" if data is None else json.dumps(data, ensure_ascii=False))


def to_mcp(output: Any) -> types.CallToolResult:
    media: list[Media] = []
    raw = result_json([output.text, *output.media] if isinstance(output, Message) else as_texts(output), media)
    data = json.loads(raw)
    text = output.text if isinstance(output, Message) else data if isinstance(data, str) else raw.decode()
    return types.CallToolResult(
        content=[types.TextContent(text=text), *map(_block, media)],
        structured_content=data if isinstance(data, dict) else None,
    )


def _part(block: types.ContentBlock) -> str | Media:
    match block:
        case types.TextContent():
            return block.text
        case types.ResourceLink():
            return f"[{block.name}]({block.uri}) {block.description or ''}".rstrip()
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"[{resource.uri}]\n{resource.text}"
        case types.EmbeddedResource(resource=resource):
            kind, media_type, name = File, resource.mime_type or "", unquote(resource.uri.rpartition("/")[2])
        case _:
            kind, media_type, name = Image if block.type == "image" else Audio, block.mime_type, ""  # type: ignore[assignment]
    with suppress(ValueError):  # The call has had its effect, so this must not make it an error.
        return kind.from_bytes(base64.b64decode(_encoded(block)), media_type, name)
    return UNREADABLE.format(kind=block.type)


def _encoded(block: types.ContentBlock) -> str:
    return getattr(block.resource, "blob", "") if block.type == "resource" else getattr(block, "data", "")


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text


def _spell(texts: list[str], values: list[Any]) -> bool:
    """Whether the texts say just what the values do."""
    pairs = zip(texts, values, strict=True)
    return len(texts) == len(values) and all(text == value or _parsed(text) == value for text, value in pairs)


def _block(media: Media) -> types.ContentBlock:
    if media.url:
        return types.ResourceLink(uri=media.url, name=media.name or media.kind, mime_type=media.media_type or None)
    data = base64.b64encode(media.data).decode()
    if media.kind == "image":
        return types.ImageContent(data=data, mime_type=media.media_type)
    if media.kind == "audio":
        return types.AudioContent(data=data, mime_type=media.media_type)
    uri = f"bide:///{quote(media.name or media.kind, safe='')}"
    return types.EmbeddedResource(resource=types.BlobResourceContents(uri=uri, mime_type=media.media_type, blob=data))
