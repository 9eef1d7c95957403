"""Letting a model read artifacts, and keeping a user's attachments as artifacts."""

import hashlib
import json
from typing import Annotated, Any

from msgspec.structs import replace
from pydantic import Field

from bide import Context, Message, Middleware, ModelRequest, ToolError, UsageError, tool
from bide.artifacts import MAX_ARTIFACT_BYTES
from bide.messages import Block, Media, Text

_TOOL = "load_artifacts"
_SAVED = "saved_uploads"


class LoadArtifacts(Middleware):
    """Tells the model which artifacts exist, and shows it those that it asks for until the next user message.

    The history has only their names and versions.

    Args:
        max_chars: How much of a text the model gets.
    """

    changes_output = False
    names_text = "These artifacts exist. Call `load_artifacts` before you say anything of their content: {names}"
    description = "Read artifacts by name. Their content follows the result. Without `version`, it is the latest."

    def __init__(self, *, max_chars: int = 100_000) -> None:
        if max_chars < 1:
            raise UsageError("max_chars must be 1 or more.")
        self._max_chars = max_chars
        self.instruction = self._names
        self.tools = [tool(self._load, name=_TOOL, description=self.description, idempotent=True)]

    async def _names(self, ctx: Context[Any]) -> str:
        names = [file.name for file in await ctx.artifacts.list()]
        return self.names_text.format(names=json.dumps(names, ensure_ascii=False)) if names else ""

    async def _load(
        self, ctx: Context[Any], artifact_names: list[str], version: Annotated[int, Field(ge=1)] | None = None
    ) -> dict[str, int]:
        latest = {file.name: file.version for file in await ctx.artifacts.list()}
        if missing := [name for name in artifact_names if latest.get(name, 0) < (version or 1)]:
            raise ToolError(f"Not found: {missing}. These exist, with their latest versions: {latest}")
        return {name: version or latest[name] for name in artifact_names}

    async def before_model(self, ctx: Context[Any], request: ModelRequest) -> ModelRequest | None:
        given = request.messages
        start = max((index for index, message in enumerate(given) if _is_users(message)), default=0)
        # A message that arrives between the call and the next request must not make the model miss its answer.
        while start and given[start - 1].role != "assistant":
            start -= 1
        messages, shown, content = list(given[:start]), set[tuple[str, int]](), list[Block]()
        for message, after in zip(given[start:], [*given[start + 1 :], None], strict=False):
            messages.append(message)
            for wanted in _asked_for(message):
                if wanted not in shown:
                    shown.add(wanted)
                    content += await self._content(ctx, *wanted)
            if content and not (after and after.role == "tool"):
                messages.append(Message("user", tuple(content), author=ctx.agent.name))
                content = []
        return request.replace(messages=messages) if shown else None

    async def _content(self, ctx: Context[Any], name: str, version: int) -> list[Block]:
        heading = f"Artifact {name}, version {version}"
        if not (artifact := await ctx.artifacts.load(name, version)):
            return [Text(f"{heading}, has been deleted.")]
        try:
            media = artifact.as_media()
        except UsageError:  # It is empty, or of no known format.
            media = None
        if media and media.is_text:
            text = media.data.decode()
            cut = f"\n[Cut after {self._max_chars:,} of {len(text):,} characters.]" * (len(text) > self._max_chars)
            return [Text(f"{heading}:\n{text[: self._max_chars]}{cut}")]
        if media and (media.kind != "file" or media.media_type == "application/pdf"):
            return [Text(f"{heading}:"), media]
        return [Text(f"{heading}, is {len(artifact.data):,} bytes of {artifact.media_type}, and can't be shown.")]


def _is_users(message: Message) -> bool:
    return message.role == "user" and message.author is None


def _asked_for(message: Message) -> list[tuple[str, int]]:
    for result in message.tool_results:
        if result.name == _TOOL and not result.is_error:
            try:
                return [(name, version) for name, version in json.loads(result.text).items() if type(version) is int]
            except (ValueError, AttributeError):  # Other middleware has replaced the result.
                break
    return []


class SaveUploads(Middleware):
    """Saves the binary parts of user messages as artifacts. The model gets a note that names each in its place.

    A part that is a URL, or too large for an artifact, stays as it is.
    """

    changes_output = False
    note = "[Uploaded, and saved as the artifact {name}, version {version}.]"

    async def before_model(self, ctx: Context[Any], request: ModelRequest) -> ModelRequest:
        messages = []
        for message in request.messages:
            if _is_users(message) and message.media:
                content = [await self._noted(ctx, b) if isinstance(b, Media) else b for b in message.content]
                message = replace(message, content=tuple(content))
            messages.append(message)
        return request.replace(messages=messages)

    async def _noted(self, ctx: Context[Any], media: Media) -> Block:
        if not 0 < len(media.data) <= MAX_ARTIFACT_BYTES:
            return media
        fingerprint = hashlib.sha256(media.data).hexdigest()[:16]
        # The sender chose the name, so it must not reach `user:` files.
        name = "".join(c if c.isprintable() and c not in "/\\:" else "_" for c in media.name[-200:]).strip(". ")
        name = name or f"{media.kind}-{fingerprint[:8]}"
        key = f"{fingerprint} {name}"
        if not (version := ctx.state.get(_SAVED, {}).get(key)):
            version = await ctx.artifacts.save(name, media)
            await ctx.update(_SAVED, lambda saved: saved | {key: version}, {})
        return Text(self.note.format(name=name, version=version))
