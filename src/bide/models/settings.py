"""Generation options."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import asdict, force_setattr

from bide.errors import UsageError

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ServerTool = Literal["web_search", "web_fetch", "code_execution"] | Mapping[str, Any]
_MAY_HOLD_KEYS = ("extra_headers", "extra_body")


class Settings(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Generation options. One that is left unset is not sent.

    Attributes:
        tool_choice: `"auto"`, `"none"`, `"required"`, or the name of the tool to call.
        reasoning_effort: How long the model thinks first.
        cache: Whether to ask for prompt caching, where that must be asked for.
        safety: Gemini's thresholds by category, such as `{"HARM_CATEGORY_HARASSMENT": "BLOCK_NONE"}`.
        response_schema: The JSON Schema of an object that the reply must be. An agent's `output_type` sets it.
        server_tools: Tools that the provider runs, by name or as that provider's own declaration.
        extra_body: Fields to merge into the request.
        extra_headers: Headers to add or replace.
    """

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: int | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    stop: Sequence[str] | None = None
    seed: int | None = None
    tool_choice: str | None = None
    reasoning_effort: Effort | None = None
    cache: bool | None = None
    safety: Mapping[str, str] | None = None
    response_schema: Mapping[str, Any] | None = None
    server_tools: Sequence[ServerTool] | None = None
    extra_body: Mapping[str, Any] | None = None
    extra_headers: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        for name, value in self._given().items():
            try:
                listed = [value] if name in ("stop", "server_tools") and isinstance(value, str) else value
                force_setattr(self, name, msgspec.convert(listed, Settings.__annotations__[name]))
            except msgspec.ValidationError as error:
                words = {"reasoning_effort": Effort, "server_tools": get_args(ServerTool)[0]}.get(name)
                advice = f" Its names are {', '.join(get_args(words))}." if words else ""
                raise UsageError(f"The setting {name} is wrong: {error}.{advice}") from None

    def __or__(self, other: "Settings | None") -> "Settings":
        """These settings, overridden by those that `other` sets. Extra fields and headers are merged."""
        if not isinstance(other, Settings | None):
            return NotImplemented
        if other is None or not (theirs := other._given()):
            return self
        if not (ours := self._given()):
            return other
        if self.extra_body and other.extra_body is not None:
            theirs["extra_body"] = merged(self.extra_body, other.extra_body)
        if self.extra_headers and other.extra_headers is not None:
            headers = [*self.extra_headers.items(), *other.extra_headers.items()]
            theirs["extra_headers"] = dict({name.lower(): (name, value) for name, value in headers}.values())
        return Settings(**ours | theirs)

    @property
    def may_hold_keys(self) -> bool:
        declared = any(not isinstance(tool, str) for tool in self.server_tools or ())
        return declared or any(getattr(self, name) for name in _MAY_HOLD_KEYS)

    def _given(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def __rich_repr__(self) -> list[tuple[str, Any]]:
        shown = self._given()
        shown |= {name: dict.fromkeys(shown[name], "***") for name in _MAY_HOLD_KEYS if name in shown}
        if self.server_tools:
            shown["server_tools"] = [t if isinstance(t, str) else dict.fromkeys(t, "***") for t in self.server_tools]
        return list(shown.items())

    def __repr__(self) -> str:
        return f"Settings({', '.join(f'{name}={value!r}' for name, value in self.__rich_repr__())})"


NO_SETTINGS = Settings()


def merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """Objects are merged key by key, so that one option can be added to, say, Gemini's `generationConfig`."""
    both = (key for key in over if isinstance(over[key], Mapping) and isinstance(base.get(key), Mapping))
    return {**base, **over, **{key: merged(base[key], over[key]) for key in both}}
