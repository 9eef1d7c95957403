"""Instructions: text with placeholders that are filled from state, or a function of the context."""

from collections.abc import Awaitable, Callable
from typing import Any

from bide.context import Context
from bide.errors import MissingStateKey, UsageError
from bide.functions import resolved
from bide.templates import fill_braces, has_placeholders

Instruction = str | Callable[[Context[Any]], str | Awaitable[str]]

_MISSING = object()


def is_fixed(instruction: Instruction) -> bool:
    return isinstance(instruction, str) and not has_placeholders(instruction)


async def render(instruction: Instruction, ctx: Context[Any]) -> str:
    if not isinstance(instruction, str):
        text = await resolved(instruction(ctx))
        if not isinstance(text, str):
            raise UsageError(f"The instruction of {ctx.agent.name!r} returned a {type(text).__name__}, not text.")
        return text

    def value_of(key: str, optional: bool) -> object:
        value = ctx.state.get(key, None if optional else _MISSING)
        if value is _MISSING:
            raise MissingStateKey(
                f"The instruction of {ctx.agent.name!r} uses {{{key}}}, but the state has no {key!r}. Set it, or "
                f"write {{{key}?}} if it is optional, or {{{{{key}}}}} for the text itself."
            )
        return value

    return fill_braces(instruction, value_of)
