"""Turns a string such as "openai:gpt-5" into a model."""

from bide.errors import UsageError
from bide.models import providers
from bide.models.base import Model
from bide.models.openai_chat import OpenAIChat

_CHAT_PROVIDERS = {
    "openai": providers.OPENAI,
    "dashscope": providers.DASHSCOPE,
    "qwen": providers.DASHSCOPE,
    "deepseek": providers.DEEPSEEK,
    "ollama": providers.OLLAMA,
    "openrouter": providers.OPENROUTER,
    "groq": providers.GROQ,
}


def resolve_model(model: str | Model) -> Model:
    """Return the model named by `provider:name` or `http://host:port/v1#name`. A model is returned as it is."""
    if not isinstance(model, str):
        if isinstance(model, type) or not callable(getattr(model, "generate", None)):
            raise UsageError(f"A model is a string or an object with a generate method, not a {type(model).__name__}.")
        return model
    if "://" in model:
        url, _, name = model.strip().rpartition("#")
        if name and providers.origin(url):
            return OpenAIChat(name, provider=providers.AnyServer("BIDE", url, needs_key=False))
    else:
        prefix, _, name = model.strip().partition(":")
        if name and (provider := _CHAT_PROVIDERS.get(prefix.lower())):
            return OpenAIChat(name.strip(), provider=provider)
    # A URL may hold a password.
    shown = "This URL" if "://" in model or "@" in model else repr(model)
    raise UsageError(
        f"{shown} names no model. Write provider:name, with one of {', '.join(_CHAT_PROVIDERS)}; "
        "or a base URL and a name, as in http://host:port/v1#name."
    )
