"""Making a server's tool names and schemas fit for providers, which refuse a whole request for one bad tool."""

import re
from collections import Counter
from collections.abc import Collection
from typing import Any

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from bide.helpers import narrowed, rewritten, with_digest

Schema = dict[str, Any]
_RESERVED = ("transfer_to_agent", "set_model_response")
_NOT_AT_ROOT = {"anyOf", "oneOf", "allOf", "not", "enum"}


def local_names(names: Collection[str]) -> dict[str, str]:
    """`files.read` becomes `files_read`. A name that is fit keeps it, and others that collide get a digest."""
    plain = {name: re.sub(r"^(?![A-Za-z_])|[^A-Za-z0-9_-]", "_", name) for name in names}
    takers = Counter([*plain.values(), *_RESERVED])

    def will_do(name: str, made: str) -> bool:
        return len(made) <= 64 and name.isascii() and made not in _RESERVED and (made == name or takers[made] == 1)

    return {name: made if will_do(name, made) else with_digest(made, name) for name, made in plain.items()}


def schema_to_check(schema: Schema) -> Schema:
    """What arguments are checked against here. Raises `ValueError` if a reference leads nowhere."""
    resolver = Registry[Any]().resolver_with_root(DRAFT202012.create_resource(schema))

    def rewrite(node: Schema) -> Schema:
        try:
            resolver.lookup(node.get("$ref", "#"))
        except Unresolvable:
            raise ValueError(f"its schema refers to {node['$ref']!r:.100}, which it doesn't hold") from None
        try:
            re.compile(node.get("pattern", ""))
        except re.error:
            del node["pattern"]  # It is in JavaScript's dialect, so the server must check it.
        node.pop("default", None)  # To a server, leaving an argument out may differ from sending its default.
        return node

    return rewritten(schema, rewrite)


def schema_to_show(schema: Schema) -> Schema:
    shown = rewritten(schema, lambda node: {"items": {}} | node if node.get("type") == "array" else node)
    shown.setdefault("properties", {})
    if unfit := {key: shown.pop(key) for key in sorted(_NOT_AT_ROOT & shown.keys())}:
        shown |= narrowed(unfit | {"description": shown.get("description", "")}, ["description"])
    return shown
