"""Instructions: text with placeholders that are filled from state and artifacts, or a function of the context."""

from collections.abc import Awaitable, Callable
from typing import Any

from bide.context import Context
from bide.errors import MissingArtifact, MissingStateKey, UsageError
from bide.functions import resolved
from bide.templates import INSTRUCTION_PLACEHOLDER, fill_braces

Instruction = str | Callable[[Context[Any]], str | Awaitable[str]]

_ARTIFACT = "artifact."
_MISSING = object()


def is_fixed(instruction: Instruction) -> bool:
    return isinstance(instruction, str) and not INSTRUCTION_PLACEHOLDER.search(instruction)


async def render(instruction: Instruction, ctx: Context[Any]) -> str:
    if not isinstance(instruction, str):
        text = await resolved(instruction(ctx))
        if not isinstance(text, str):
            raise UsageError(f"The instruction of {ctx.agent.name!r} returned a {type(text).__name__}, not text.")
        return text

    keys = (match["key"] or "" for match in INSTRUCTION_PLACEHOLDER.finditer(instruction))
    artifacts = {
        key: await ctx.artifacts.load(key.removeprefix(_ARTIFACT)) for key in keys if key.startswith(_ARTIFACT)
    }

    def value_of(key: str, optional: bool) -> object:
        if key in artifacts:
            if not ((artifact := artifacts[key]) or optional):
                raise MissingArtifact(
                    f"The instruction of {ctx.agent.name!r} uses {{{key}}}, but there is no such artifact. Save it, "
                    f"or write {{{key}?}} if it is optional."
                )
            return artifact and artifact.text
        value = ctx.state.get(key, None if optional else _MISSING)
        if value is _MISSING:
            raise MissingStateKey(
                f"The instruction of {ctx.agent.name!r} uses {{{key}}}, but the state has no {key!r}. Set it, or "
                f"write {{{key}?}} if it is optional, or {{{{{key}}}}} for the text itself."
            )
        return value

    return fill_braces(instruction, value_of, INSTRUCTION_PLACEHOLDER)
