"""Instructions: text with placeholders that are filled from state, or a function of the context."""

import re
from collections.abc import Awaitable, Callable
from typing import Any

from bide.context import Context
from bide.errors import MissingStateKey, UsageError
from bide.functions import resolved
from bide.values import encode

Instruction = str | Callable[[Context[Any]], str | Awaitable[str]]

_KEY = r"(?:user:|app:|temp:)?[^\W\d]\w*"
_PLACEHOLDER = re.compile(rf"\$\{{+|\{{(?P<escaped>\{{{_KEY}\??\}})\}}|\{{(?P<key>{_KEY})(?P<optional>\?)?\}}")
_MISSING = object()


def is_fixed(instruction: Instruction) -> bool:
    return isinstance(instruction, str) and not _PLACEHOLDER.search(instruction)


async def render(instruction: Instruction, ctx: Context[Any]) -> str:
    if not isinstance(instruction, str):
        text = await resolved(instruction(ctx))
        if not isinstance(text, str):
            raise UsageError(f"The instruction of {ctx.agent.name!r} returned a {type(text).__name__}, not text.")
        return text

    def fill(match: re.Match[str]) -> str:
        if not (key := match["key"]):
            return match["escaped"] or match[0]
        value = ctx.state.get(key, None if match["optional"] else _MISSING)
        if value is _MISSING:
            raise MissingStateKey(
                f"The instruction of {ctx.agent.name!r} uses {{{key}}}, but the state has no {key!r}. Set it, or "
                f"write {{{key}?}} if it is optional, or {{{{{key}}}}} for the text itself."
            )
        return "" if value is None else value if isinstance(value, str) else encode(value).decode()

    return _PLACEHOLDER.sub(fill, instruction)
