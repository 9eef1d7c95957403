"""A model and its settings, as ADK writes them."""

import re
from typing import Any

from pydantic.alias_generators import to_camel

from bide import Model, Settings, models
from bide.config.formats import GenerateContentConfig
from bide.config.permissions import Permissions
from bide.config.places import Place

_SETTINGS = {"temperature": "temperature", "top_p": "top_p", "top_k": "top_k", "seed": "seed"}
_SETTINGS |= {"max_output_tokens": "max_tokens", "stop_sequences": "stop"}


def named_model(name: str, place: Place, permissions: Permissions) -> Model:
    """Besides bide's own strings, it reads `gemini-2.5-flash` and `openai/gpt-5`."""
    name = name.strip()
    if "://" in name:
        permissions.to_reach(name, place)
    elif re.fullmatch(r"gem(ini|ma)-[\w.-]+", name):
        name = f"gemini:{name}"
    else:
        name = re.sub(r"^([\w-]+)/", r"\1:", name)
    with place.blamed():
        return models.resolve_model(name)


def settings_of(config: GenerateContentConfig, model: Model, place: Place) -> Settings:
    rest = config.model_dump(exclude_none=True, exclude={"safety_settings"})
    options: dict[str, Any] = {ours: rest.pop(theirs) for theirs, ours in _SETTINGS.items() if theirs in rest}
    options["safety"] = {each.category: each.threshold for each in config.safety_settings} or None
    thinking = rest.pop("thinking_config", {})
    if level := thinking.pop("thinking_level", None):
        options["reasoning_effort"] = level.lower()
    if places := [*(place / key for key in rest), *(place / "thinking_config" / key for key in thinking)]:
        if not isinstance(model, models.Gemini):
            raise places[0].error("Only a Gemini model takes this. For another, set it on a model that you register.")
        thinking = {to_camel(key): value for key, value in thinking.items()}
        rest = {to_camel(key): value for key, value in rest.items()}
        options["extra_body"] = {"generationConfig": rest | ({"thinkingConfig": thinking} if thinking else {})}
    with place.blamed():
        return Settings(**options)
