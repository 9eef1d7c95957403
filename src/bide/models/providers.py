"""Where each provider is, and which key goes there."""

import os
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from bide.models.failures import Failure

T = TypeVar("T")
_NO_VERSION = "Check the model's name, and that the base URL has no API version at its end."


class Secret(Generic[T]):
    """Keeps a value out of reprs, pretty printers and tracebacks that show local variables."""

    __slots__ = ("value",)

    def __init__(self, value: T) -> None:
        self.value = value

    def __repr__(self) -> str:
        return "***"


SignIn = Callable[[], Awaitable[Secret[Mapping[str, str]]]]
"""Gives the headers that carry a short-lived token, or raises `Failure`."""


@dataclass(frozen=True, slots=True)
class Endpoint:
    """Where one model's requests go.

    Attributes:
        key_source: The argument or variable that the key came from, or should have.
        key_header: The header for the key, if it isn't the protocol's own.
        vertex: Whether it is Vertex AI, whose base URL ends in `/publishers/NAME`.
    """

    base_url: str = field(repr=False)
    host: str
    port: int
    key: str = field(repr=False)
    key_source: str
    not_found_advice: str = field(repr=False)
    key_header: str = ""
    sign_in: SignIn | None = field(default=None, repr=False)
    vertex: bool = False


class Provider:
    """A server's usual address. `{prefix}_BASE_URL` overrides it, and `{prefix}_API_KEY` holds its key.

    `keys` names other variables than that, the preferred first, each with its header if that isn't the protocol's.
    """

    prefix = ""
    protocols: tuple[str, ...] | None = None
    """Those that it serves, if not any."""

    def __init__(
        self,
        prefix: str,
        base_url: str,
        needs_key: bool = True,
        *,
        keys: Mapping[str, str] | None = None,
        not_found_advice: str = "Check the model's name and the base URL, which often ends in /v1.",
    ) -> None:
        self.prefix, self._url_variable = prefix, f"{prefix}_BASE_URL"
        self._home, self._needs_key = Secret(base_url), needs_key
        self._keys = keys or {f"{prefix}_API_KEY": ""}
        self._not_found_advice = not_found_advice

    def __repr__(self) -> str:
        return f"{type(self).__name__}(...)"

    def configured_url(self) -> str:
        return setting(self._url_variable) or self._home.value

    def locate(self, base_url: str | None, api_key: str | None, protocol: str = "", model: str = "") -> Endpoint:
        """Fill in from the environment what the caller left out."""
        configured = self.configured_url()
        url = (base_url or configured).strip()
        target = checked_origin(url, "base_url" if base_url else self._url_variable)
        at_home = target == origin(self._home.value)
        source = "api_key"
        # The environment's key was meant for this provider, so no other server gets it.
        if api_key is None and (at_home or target == origin(configured)):
            source = next(filter(setting, self._keys), next(iter(self._keys)))
            api_key = setting(source)
        key = checked_key(api_key or "", source)
        if not key and at_home and self._needs_key:
            raise Failure(f"There is no API key for {target[1]}. Set {' or '.join(self._keys)}, or pass api_key.")
        return Endpoint(url, *target[1:], key, source, self._not_found_advice, self._keys.get(source, ""))


class _Ollama(Provider):
    def configured_url(self) -> str:
        """Read OLLAMA_HOST as Ollama does: a bare host has Ollama's port, and a URL has its scheme's."""
        host = setting("OLLAMA_HOST").rstrip("/").removesuffix("/v1")
        if not host or setting(self._url_variable):
            return super().configured_url()
        if "://" not in host:
            port = "" if ":" in host.rpartition("]")[2] else ":11434"
            host = f"http://{'127.0.0.1' if host.startswith(':') else ''}{host}{port}"
        return f"{host}/v1"


class AnyServer(Provider):
    """A server named by its URL, which no variable overrides."""

    def configured_url(self) -> str:
        return self._home.value


def setting(*variables: str) -> str:
    """The first of these environment variables that isn't blank."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in variables)), "")


def origin(url: str) -> tuple[str, str, int] | None:
    """The scheme, host and port of an HTTP URL, or None if it isn't one."""
    from yarl import URL

    with suppress(ValueError):
        parsed = URL(url)
        if parsed.scheme in ("http", "https") and parsed.host and parsed.port:
            return parsed.scheme, parsed.host, parsed.port
    return None


def checked_origin(url: str, source: str) -> tuple[str, str, int]:
    if (target := origin(url)) is None:
        raise Failure(f"{source} is not a valid URL. It must begin with http:// or https:// and a host.")
    return target


def checked_key(key: str, source: str) -> str:
    if not ((key := key.strip()).isascii() and key.isprintable()):
        raise Failure(f"{source} holds a line break or another character that no key has. Paste it again.")
    return key


OPENAI = Provider("OPENAI", "https://api.openai.com/v1")
ANTHROPIC = Provider(
    "ANTHROPIC",
    "https://api.anthropic.com",
    keys={"ANTHROPIC_API_KEY": "", "ANTHROPIC_AUTH_TOKEN": "Authorization"},
    not_found_advice=_NO_VERSION,
)
GEMINI = Provider(
    "GOOGLE_GEMINI",
    "https://generativelanguage.googleapis.com",
    keys={"GOOGLE_API_KEY": "", "GEMINI_API_KEY": ""},
    not_found_advice=_NO_VERSION,
)
DASHSCOPE = Provider("DASHSCOPE", "https://dashscope-intl.aliyuncs.com/compatible-mode/v1")
DEEPSEEK = Provider("DEEPSEEK", "https://api.deepseek.com")
GROQ = Provider("GROQ", "https://api.groq.com/openai/v1")
MISTRAL = Provider("MISTRAL", "https://api.mistral.ai/v1")
OLLAMA = _Ollama("OLLAMA", "http://127.0.0.1:11434/v1", needs_key=False)
OPENROUTER = Provider("OPENROUTER", "https://openrouter.ai/api/v1")
XAI = Provider("XAI", "https://api.x.ai/v1")
