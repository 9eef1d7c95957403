"""Turns a string such as "openai:gpt-5" into a model."""

from typing import Any

import bide.models
from bide.errors import UsageError
from bide.models import providers
from bide.models.base import Model

_PREFIXES: dict[str, tuple[str, providers.Provider | str]] = {
    "openai": ("OpenAIChat", providers.OPENAI),
    "openai-responses": ("OpenAIResponses", providers.OPENAI),
    "anthropic": ("Anthropic", providers.ANTHROPIC),
    "gemini": ("Gemini", providers.GEMINI),
    "google": ("Gemini", providers.GEMINI),
    "azure": ("OpenAIChat", "Azure"),
    "azure-responses": ("OpenAIResponses", "Azure"),
    "vertex": ("Gemini", "Vertex"),
    "dashscope": ("OpenAIChat", providers.DASHSCOPE),
    "qwen": ("OpenAIChat", providers.DASHSCOPE),
    "deepseek": ("OpenAIChat", providers.DEEPSEEK),
    "groq": ("OpenAIChat", providers.GROQ),
    "mistral": ("OpenAIChat", providers.MISTRAL),
    "ollama": ("OpenAIChat", providers.OLLAMA),
    "openrouter": ("OpenAIChat", providers.OPENROUTER),
    "xai": ("OpenAIChat", providers.XAI),
}
"""Classes go by their names in `bide.models`, which loads them when they are first used."""


def resolve_model(model: str | Model, **options: Any) -> Model:
    """Return the model named by `provider:name` or `http://host:port/v1#name`. A model is returned as it is.

    `options` are those of its class, such as `max_retries` or `timeout`.
    """
    if isinstance(model, str):
        kind, name, provider = _parse(model.strip())
        if isinstance(provider, str):
            provider = getattr(bide.models, provider)()
        made: Model = getattr(bide.models, kind)(name, **{"provider": provider, **options})
        return made
    if isinstance(model, type) or not callable(getattr(model, "generate", None)):
        raise UsageError(f"A model is a string or an object with a generate method, not a {type(model).__name__}.")
    if options:
        raise UsageError(f"This model is already made, so it can't take {', '.join(options)}. Pass that to its class.")
    return model


def _parse(text: str) -> tuple[str, str, providers.Provider | str]:
    if "://" in text:
        url, _, name = text.rpartition("#")
        if name and providers.origin(url):
            return "OpenAIChat", name, providers.AnyServer("BIDE", url, needs_key=False)
    else:
        prefix, _, name = (part.strip() for part in text.partition(":"))
        if name and prefix.lower() in _PREFIXES:
            kind, provider = _PREFIXES[prefix.lower()]
            return "Anthropic" if provider == "Vertex" and name.startswith("claude") else kind, name, provider
    # A URL may hold a password.
    shown = "This URL" if "://" in text or "@" in text else repr(text)
    raise UsageError(
        f"{shown} names no model. Write provider:name, with one of {', '.join(_PREFIXES)}; "
        "or a base URL and a name, as in http://host:port/v1#name."
    )
