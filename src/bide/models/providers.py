"""Where each provider is, and which key goes there."""

import os
from contextlib import suppress

from msgspec import Struct

from bide.models.failures import Failure


class Provider(Struct, frozen=True):
    """A server's usual address. `{prefix}_BASE_URL` overrides it, and `{prefix}_API_KEY` holds its key."""

    prefix: str
    base_url: str
    needs_key: bool = True

    def default_url(self) -> str:
        return self.base_url

    def configured_url(self) -> str:
        return os.environ.get(f"{self.prefix}_BASE_URL", "").strip() or self.default_url()

    def locate(self, base_url: str | None, api_key: str | None) -> "Endpoint":
        """Fill in from the environment what the caller left out."""
        configured = self.configured_url()
        url = (base_url or configured).strip()
        if (target := origin(url)) is None:
            source = "base_url" if base_url else f"{self.prefix}_BASE_URL"
            raise Failure(f"{source} is not a valid URL. Write it like http://host:port/v1.")
        at_home = target == origin(self.base_url)
        key_source = "api_key"
        # The environment's key was meant for this provider, so no other server gets it.
        if api_key is None and (at_home or target == origin(configured)):
            key_source = f"{self.prefix}_API_KEY"
            api_key = os.environ.get(key_source)
        key = (api_key or "").strip()
        if not key and at_home and self.needs_key:
            raise Failure(f"There is no API key for {target[1]}. Set {self.prefix}_API_KEY, or pass api_key.")
        if not (key.isascii() and key.isprintable()):
            raise Failure(f"{key_source} holds a line break or another character that no key has. Paste it again.")
        return Endpoint(url, target[1], target[2], key, key_source)


class _Ollama(Provider, frozen=True):
    def default_url(self) -> str:
        """Read OLLAMA_HOST as Ollama does: a bare host has Ollama's port, and a URL has its scheme's."""
        host = os.environ.get("OLLAMA_HOST", "").strip().rstrip("/").removesuffix("/v1")
        if not host:
            return self.base_url
        if "://" not in host:
            port = "" if ":" in host.rpartition("]")[2] else ":11434"
            host = f"http://{'127.0.0.1' if host.startswith(':') else ''}{host}{port}"
        return f"{host}/v1"


class AnyServer(Provider, frozen=True):
    """A server named by its URL, which no variable overrides."""

    def configured_url(self) -> str:
        return self.base_url


class Endpoint(Struct, frozen=True):
    """`key_source` is the argument or variable that the key came from, or should have."""

    base_url: str
    host: str
    port: int
    key: str
    key_source: str
    vertex: bool = False
    """It is Vertex AI. The base URL then ends in `/publishers/NAME`, and the key is empty: a token is sent instead."""

    def __repr__(self) -> str:
        return f"Endpoint({self.host}:{self.port})"


def origin(url: str) -> tuple[str, str, int] | None:
    """The scheme, host and port of an HTTP URL, or None if it isn't one."""
    from yarl import URL

    with suppress(ValueError):
        parsed = URL(url)
        if parsed.scheme in ("http", "https") and parsed.host and parsed.port:
            return parsed.scheme, parsed.host, parsed.port
    return None


OPENAI = Provider("OPENAI", "https://api.openai.com/v1")
DASHSCOPE = Provider("DASHSCOPE", "https://dashscope-intl.aliyuncs.com/compatible-mode/v1")
DEEPSEEK = Provider("DEEPSEEK", "https://api.deepseek.com")
OLLAMA = _Ollama("OLLAMA", "http://127.0.0.1:11434/v1", needs_key=False)
OPENROUTER = Provider("OPENROUTER", "https://openrouter.ai/api/v1")
ANTHROPIC = Provider("ANTHROPIC", "https://api.anthropic.com")
GEMINI = Provider("GEMINI", "https://generativelanguage.googleapis.com")
GROQ = Provider("GROQ", "https://api.groq.com/openai/v1")
