"""Keeping tool results from filling the context."""

import hashlib
import re
from collections.abc import Collection, Sequence
from typing import Any

from bide import Agent, Context, Message, Middleware, ModelRequest, ToolCall, UsageError
from bide.messages import Media, ToolResult
from bide.middleware.backends import Backend
from bide.middleware.tokens import (
    TokenCounter,
    as_json,
    check_counts,
    counted,
    estimate_tokens,
    tokens_of,
    without_usage,
)

_SAFE_NAME = re.compile(r"[A-Za-z0-9_-]{1,100}")


class Reduce(Middleware):
    """Saves a long tool result to a file, and clears old results from a request that has grown too long.

    Args:
        backend: Where results are saved. Give the agent a `Filesystem` on it, to read them. Without one, nothing is
            saved, and old results are only cleared.
        max_chars: A longer result is saved, and the model gets its start and end. So is one that is longer than the
            agent's `max_result_chars`.
        max_tokens: Above this, all results before the latest round are cleared.
        min_freed_tokens: They are not, unless that frees this many.
        exempt: Tools whose results are never saved or cleared.
        counter: Counts a request's tokens.
    """

    changes_output = False
    preview_chars = 1000
    saved_text = (
        "The result has {size} characters, so it was saved to {path}. Use `read_file` to read it in parts.\n\n"
        "Its start:\n{start}\n\nIts end:\n{end}"
    )
    cleared_text = "[This old result was cleared.]"
    moved_text = "[This old result was moved to {path}, for `read_file`.]"

    def __init__(
        self,
        backend: Backend | None = None,
        *,
        max_chars: int = 50_000,
        max_tokens: int = 160_000,
        min_freed_tokens: int = 0,
        exempt: Collection[str] = ("skill",),
        counter: TokenCounter = estimate_tokens,
    ) -> None:
        check_counts(1, max_chars=max_chars, max_tokens=max_tokens)
        check_counts(0, min_freed_tokens=min_freed_tokens)
        if isinstance(exempt, str):
            raise UsageError(f"exempt is a list of tool names, such as [{exempt!r}].")
        self.backend, self.max_chars, self.max_tokens = backend, max_chars, max_tokens
        self.min_freed_tokens, self.exempt, self.counter = min_freed_tokens, frozenset(exempt), counter

    async def after_tool(self, ctx: Context[Any], call: ToolCall, result: Any) -> Any:
        # What no model reads must stay whole. A file that is read back must not be saved again.
        if not (self.backend and isinstance(ctx.agent, Agent)) or ctx.is_answer:
            return None
        if call.name in self.exempt or call.name == "read_file":
            return None
        has_media = isinstance(result, list) and result and isinstance(result[-1], Media)
        value, *media = result if has_media else [result]
        text = value if isinstance(value, str) else as_json(value)
        if len(text) <= (limit := min(self.max_chars, ctx.agent.max_result_chars)):
            return None
        path = _path(_folder(ctx), call.id)
        await self._save(ctx, {path: text})
        shown = max(1, min(self.preview_chars, (limit - len(self.saved_text) - len(path)) // 2))
        note = self.saved_text.format(size=len(text), path=path, start=text[:shown], end=text[-shown:])
        return [note, *media] if media else note

    async def before_model(self, ctx: Context[Any], request: ModelRequest) -> ModelRequest:
        # What a summary further in will replace takes no room.
        summary = ctx.state.get(ctx.conversation_key("summary"), {})
        covered = _place_after(request.messages, summary.get("last_call"))
        head, messages = request.messages[:covered], request.messages[covered:]
        return request.replace(
            messages=[*head, *await self._reduced(ctx, request.replace(messages=head[:1]), messages)]
        )

    async def _reduced(self, ctx: Context[Any], opening: ModelRequest, messages: Sequence[Message]) -> list[Message]:
        key, folder = ctx.conversation_key("cleared"), _folder(ctx)
        start = _place_after(messages, ctx.state.get(key))
        done = self._cleared_part(messages[:start], folder)
        shown = [*done, *messages[start:]]
        if await counted(self.counter, opening.replace(messages=[*opening.messages, *shown])) <= self.max_tokens:
            return shown
        end = next((index for index in reversed(range(start, len(messages))) if messages[index].tool_calls), start)
        old = messages[start:end]
        new = [self._cleared(each, folder) for each in old]
        results = [each.tool_results[0] for each, other in zip(old, new, strict=True) if each is not other]
        if not results or tokens_of(old) - tokens_of(new) < self.min_freed_tokens:
            return shown
        # A result that names its own file is saved already, and is only the preview.
        files = {path: each.text for each in results if (path := _path(folder, each.call_id)) not in each.text}
        await self._save(ctx, files)
        ctx.state[key] = last = results[-1].call_id
        cleared, end = [*done, *new, *messages[end:]], _place_after(messages, last)
        if start:
            vars(messages[start - 1]).pop(folder, None)
        vars(messages[end - 1])[folder] = messages[: end - 1], cleared[:end]
        return without_usage(cleared)

    def _cleared_part(self, messages: Sequence[Message], folder: str) -> list[Message]:
        """The last of them keeps the outcome, so that neither this nor the model's encoder does its work every turn."""
        if not messages:
            return []
        kept = vars(messages[-1])
        if folder not in kept or kept[folder][0] != messages[:-1]:
            kept[folder] = messages[:-1], [self._cleared(each, folder) for each in messages]
        return list(kept[folder][1])

    def _cleared(self, message: Message, folder: str) -> Message:
        if message.role != "tool" or (result := message.tool_results[0]).name in self.exempt:
            return message
        text = self.moved_text.format(path=_path(folder, result.call_id)) if self.backend else self.cleared_text
        if len(result.text) <= len(text) and not result.media:
            return message
        stand_in = ToolResult(result.call_id, result.name, text, result.is_error)
        return Message("tool", (stand_in,), author=message.author)

    async def _save(self, ctx: Context[Any], files: dict[str, str]) -> None:
        def write(backend: Backend) -> None:
            for path, text in files.items():
                backend.write(ctx, path, text.encode())

        if backend := self.backend:
            await ctx.step("save results", lambda: write(backend), idempotent=True)


def _place_after(messages: Sequence[Message], call_id: str | None) -> int:
    """Where the result of this call ends, or 0."""
    for index in reversed(range(len(messages))) if call_id else ():
        if messages[index].role == "tool" and messages[index].tool_results[0].call_id == call_id:
            return index + 1
    return 0


def _folder(ctx: Context[Any]) -> str:
    """Call ids differ only within one conversation."""
    return "results/" + _digest(f"{ctx.session_id} {ctx.conversation_key('cleared')}")


def _path(folder: str, call_id: str) -> str:
    """The model's server chooses the id, so it may be anything."""
    return f"{folder}/{call_id if _SAFE_NAME.fullmatch(call_id) else _digest(call_id)}.txt"


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
