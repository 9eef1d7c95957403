"""JSON Schema checks, and the JSON form of values that come from outside. Both libraries load when first needed."""

import json
from typing import Any

import msgspec

from bide.blocks import Media, Text
from bide.errors import BideError, UnstorableValue, UsageError
from bide.values import decode, describe, encode, scrub, text_of


def to_json(value: Any, name: str, refusal: type[BideError] = UnstorableValue) -> bytes:
    """Models, dataclasses, dates, enums and the like are welcome. NaN and unknown objects are not."""
    import pydantic_core

    try:
        raw = pydantic_core.to_json(value, by_alias=True, bytes_mode="base64", inf_nan_mode="constants")
        decode(raw)
    except (ValueError, RecursionError) as error:
        reason = "it holds NaN or infinity" if "malformed" in str(error) else describe(error)
        raise refusal(f"{name} can't be stored as JSON: {reason}") from None
    return raw


def result_json(value: Any, media: list[Media]) -> bytes:
    """A tool has had its effect by now, so whatever it returns must become something that a model can read.

    Media, however deep in the value, move to `media` and leave their labels behind.
    """
    if type(value) is str:
        return encode(scrub(value))
    import pydantic_core

    def unknown(part: Any) -> Any:
        if isinstance(part, Media):
            found.append(part)
            return part.label
        if isinstance(part, Text):
            return part.text
        if isinstance(part, msgspec.Struct):
            return {field.encode_name: getattr(part, field.name) for field in msgspec.structs.fields(part)}
        return text_of(part)

    found: list[Media] = []
    if _is_content(value):
        value = scrub("\n".join([part if isinstance(part, str) else unknown(part) for part in value]))
    options: dict[str, Any] = {"by_alias": True, "inf_nan_mode": "strings", "fallback": unknown}
    try:
        raw = pydantic_core.to_json(value, **options)
    except (ValueError, RecursionError):  # It holds binary data or a lone surrogate.
        found.clear()
        try:
            data = pydantic_core.to_jsonable_python(value, bytes_mode="base64", **options)
            raw = encode(scrub(json.dumps(data, ensure_ascii=False)))
        except (ValueError, RecursionError):
            # Not its repr, which would show the fields that a model excludes.
            raw = encode(f"The tool succeeded, and returned a {type(value).__name__} that has no JSON form.")
    media += found
    return raw


def _is_content(value: Any) -> bool:
    """Whether it is a list of content blocks, perhaps with text among them."""
    if not isinstance(value, list | tuple) or not all(isinstance(part, str | Text | Media) for part in value):
        return False
    return not all(isinstance(part, str) for part in value)


def as_object(schema: dict[str, Any], key: str) -> tuple[dict[str, Any], bool]:
    """A schema whose root is an object, as models need, and whether it had to be put under `key` for that."""
    return (schema, False) if "properties" in schema else (wrapped(schema, key), True)


def wrapped(schema: dict[str, Any], key: str) -> dict[str, Any]:
    """The schema of an object that has a value of this schema under `key`."""
    inner = {name: value for name, value in schema.items() if name != "$defs"}
    definitions = {"$defs": schema["$defs"]} if "$defs" in schema else {}
    return {"type": "object", "properties": {key: inner}, "required": [key], **definitions}


def validator_for(schema: dict[str, Any]) -> Any:
    import jsonschema
    import referencing

    kind = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    # With an empty registry, a $ref in a schema never causes a download.
    return kind(schema, registry=referencing.Registry())


def check_schema(schema: dict[str, Any], name: str) -> None:
    import jsonschema

    try:
        validator_for(schema).check_schema(schema)
    except jsonschema.SchemaError as error:
        raise UsageError(f"The schema of {name} is no valid JSON Schema: {error.message}") from None


def schema_problem(schema: dict[str, Any], value: Any, validator: Any = None) -> str | None:
    """What is wrong with the value, if anything."""
    if not schema:
        return None
    from jsonschema.exceptions import best_match

    error = best_match((validator or validator_for(schema)).iter_errors(value))
    if error is None:
        return None
    place = ".".join(map(str, error.absolute_path))
    return f"{place}: {error.message:.500}" if place else f"{error.message:.500}"
