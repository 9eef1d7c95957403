"""Fitting a JSON Schema to the subset that a provider enforces. The answer is validated against the original."""

import re
from collections.abc import Callable, Collection, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any

from bide.values import encode

Schema = dict[str, Any]
_ONE = ("items", "additionalProperties", "not", "contains", "propertyNames", "if", "then", "else")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_MAPS = ("properties", "$defs", "definitions", "patternProperties")


class Unfit(Exception):
    """The subset can't express the schema."""


def rewritten(schema: Mapping[str, Any], rewrite: Callable[[Schema], Schema]) -> Schema:
    """Apply `rewrite` to a copy of each subschema, the innermost first."""

    def visit(part: Any) -> Any:
        return rewritten(part, rewrite) if isinstance(part, Mapping) else part

    node = dict(schema)
    for key, value in schema.items():
        if key in _ONE:
            node[key] = visit(value)
        elif key in _LISTS:
            node[key] = [visit(part) for part in value]
        elif key in _MAPS:
            node[key] = {name: visit(part) for name, part in value.items()}
    return rewrite(node)


def closed(node: Schema) -> Schema:
    """Forbid an object's unnamed properties. Raises `Unfit` for a free-form dict or a value of any type."""
    if not node.keys() & {"type", "$ref", "anyOf", "oneOf", "allOf", "enum", "const"}:
        raise Unfit
    if node.get("type") != "object":
        return node
    if node.get("additionalProperties", "properties" not in node) is not False:
        raise Unfit
    return node | {"additionalProperties": False}


def narrowed(node: Schema, keywords: Collection[str]) -> Schema:
    """Keep these keywords. The rest move into the description, where the model still reads them."""
    if "oneOf" in node:
        node = {"anyOf" if key == "oneOf" else key: value for key, value in node.items() if key != "discriminator"}
    if "$ref" in node and len(node) > 1:  # No provider lets a reference have siblings.
        node = {key: value for key, value in node.items() if key != "$ref"} | {"anyOf": [{"$ref": node["$ref"]}]}
    if "const" in node and "const" not in keywords:
        node = {key: value for key, value in node.items() if key != "const"} | {"enum": [node["const"]]}
    rest = {key: value for key, value in node.items() if key not in keywords}
    kept = {key: value for key, value in node.items() if key in keywords}
    return kept | {"description": f"{node.get('description', '')} {encode(rest).decode()}".strip()} if rest else kept


def is_recursive(schema: Mapping[str, Any]) -> bool:
    parts = {f"#/{key}/{name}": part for key in ("$defs", "definitions") for name, part in schema.get(key, {}).items()}
    parts["#"] = schema
    references = {name: re.findall(r'"\$ref":"(.*?)"', encode(part).decode()) for name, part in parts.items()}
    try:
        TopologicalSorter(references).prepare()
    except CycleError:
        return True
    return False
