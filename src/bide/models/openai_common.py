"""What requests in OpenAI's two protocols share: whose server it is, what its models take, and strict schemas."""

import hashlib
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from bide.messages import Media
from bide.models.base import OutputMode
from bide.models.encoding import cannot_take, url_of
from bide.models.http import HttpModel
from bide.models.providers import DASHSCOPE, DEEPSEEK, GROQ, MISTRAL, OPENAI, OPENROUTER, Endpoint
from bide.models.schemas import Schema, Unfit, closed, narrowed, rewritten

REASONING_MODEL = re.compile(r"gpt-([5-9]|[12]\d)|o\d|codex")
PLAIN_MODEL = re.compile(r"(ft:)?(gpt-[34]|chatgpt|gpt-5-chat)")
_WITHOUT_SCHEMAS = re.compile(r"gpt-3|gpt-4($|-)|gpt-4o-2024-05|chatgpt|o1-(mini|preview)|.*-audio")
_VENDORS = {
    "api.openai.com": "openai",
    ".azure.com": "azure",
    ".aliyuncs.com": "dashscope",
    "api.deepseek.com": "deepseek",
    "api.groq.com": "groq",
    "api.mistral.ai": "mistral",
    ".googleapis.com": "gemini",
    "openrouter.ai": "openrouter",
}
_PROVIDERS = {DASHSCOPE: "dashscope", DEEPSEEK: "deepseek", GROQ: "groq", MISTRAL: "mistral", OPENROUTER: "openrouter"}
# The efforts that a model lacks, and its nearest ones. The first pattern that matches its name counts.
_NEAREST_EFFORTS = {
    r"o\d|gpt-oss": {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"},
    r"gpt-5($|-)": {"none": "minimal", "xhigh": "high", "max": "high"},
    r"gpt-5\.1($|-)": {"minimal": "low", "xhigh": "high", "max": "high"},
    r"gpt-5\.[2-5]($|-)": {"minimal": "low", "max": "xhigh"},
    r"gpt-|deepseek": {"minimal": "low"},
    r"": {"minimal": "low", "xhigh": "high", "max": "high"},
}
_IMAGE_TYPES = ("image/png", "image/jpeg", "image/webp", "image/gif")
_STRICT_KEYWORDS = (
    *("type", "title", "description", "enum", "anyOf", "$ref", "$defs", "definitions"),
    *("properties", "required", "additionalProperties", "items", "minItems", "maxItems"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
)


class OpenAIModel(HttpModel):
    default_provider = OPENAI

    def _headers(self, key: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {key}"} if key else {}

    @cached_property
    def _vendor(self) -> str:
        """Whose rules hold. Anyone's server may stand at OPENAI_BASE_URL, so that variable names no vendor."""
        endpoint = self._endpoint()
        named = "azure" if endpoint.key_header == "api-key" else _PROVIDERS.get(self._provider, "")
        return next((vendor for ending, vendor in _VENDORS.items() if endpoint.host.endswith(ending)), named)

    @cached_property
    def _at_openai(self) -> bool:
        return self._vendor in ("openai", "azure")

    @cached_property
    def _by_openai(self) -> bool:
        """Whether the model is OpenAI's own, perhaps behind a gateway."""
        return self._at_openai or bool(REASONING_MODEL.match(self.name) or PLAIN_MODEL.match(self.name))

    def _output_mode(self, endpoint: Endpoint, schema: Mapping[str, Any], with_tools: bool) -> OutputMode:
        if self._at_openai:
            return "tool" if _WITHOUT_SCHEMAS.match(self.name) else "native"
        # Other servers enforce a schema with a grammar, which leaves the model no way to call a tool.
        return "tool" if with_tools or self._vendor in ("deepseek", "groq", "dashscope") else "guided"

    def _effort(self, effort: str | None) -> str | None:
        if not effort or PLAIN_MODEL.match(self.name):
            return None
        if self._vendor == "openrouter":  # It finds the nearest by itself.
            return effort
        name = self.name.rpartition("/")[2].removeprefix("openai.")
        return next(lacks for start, lacks in _NEAREST_EFFORTS.items() if re.match(start, name)).get(effort, effort)

    def _format(self, schema: Mapping[str, Any]) -> dict[str, Any]:
        """A grammar takes the schema as it is. OpenAI enforces only a strict one, and just shows any other."""
        name = re.sub(r"[^\w-]", "_", str(schema.get("title") or "output"), flags=re.ASCII)[:64]
        strict = _strict(schema) if self._by_openai or self._vendor == "openrouter" else None
        return {"name": name, "schema": strict or schema, "strict": bool(strict)}


def _strict(schema: Mapping[str, Any]) -> Schema | None:
    root = dict(schema)
    if reference := root.pop("$ref", None):  # A type that contains itself. The root must be spelled out.
        root |= schema.get("$defs", {}).get(reference.removeprefix("#/$defs/"), {})
    try:
        return rewritten(root, _strict_node) if root.get("type") == "object" else None
    except Unfit:
        return None


def _strict_node(node: Schema) -> Schema:
    kind = node.get("type", "")
    if not (kind or node.keys() & {"$ref", "anyOf", "oneOf"}) or node.keys() & {"allOf", "prefixItems"}:
        raise Unfit
    if ("array" in kind and not isinstance(node.get("items"), dict)) or ("object" in kind and kind != "object"):
        raise Unfit
    node = narrowed(closed(node), _STRICT_KEYWORDS)
    if kind != "object":
        return node
    return {"properties": {}} | node | {"required": list(node.get("properties", ()))}


def fitted_id(id: str, pattern: str, length: int) -> str:
    """The call's id if it fits the pattern, or else one that depends on nothing but it."""
    return id if re.fullmatch(pattern, id) else hashlib.sha256(id.encode()).hexdigest()[:length]


def image_url(media: Media, at_openai: bool) -> str:
    if at_openai and media.media_type and media.media_type not in _IMAGE_TYPES:
        raise cannot_take(media)
    return url_of(media)
