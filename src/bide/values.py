"""Turning users' values into stored JSON and back, refusing what would not come back equal."""

import contextlib
import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

from bide.errors import UnstorableValue, UsageError
from bide.typed_dicts import for_pydantic

if TYPE_CHECKING:
    from pydantic import TypeAdapter

MAX_DEPTH = 100
encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder().decode


def scrub(text: str) -> str:
    """Spell out lone surrogates, as in an undecodable file name: UTF-8 has no room for them."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def text_of(value: object) -> str:
    """`str(value)`, for a value that must be reported whatever it is."""
    try:
        return scrub(str(value))
    except Exception:
        return f"<{type(value).__name__}>"


def as_text(raw: bytes | msgspec.Raw) -> str:
    """A stored value as a model reads it: a string as it is, anything else as JSON."""
    data = bytes(raw)
    return str(decode(data)) if data.startswith(b'"') else data.decode()


def check_name(name: object, what: str) -> None:
    if not isinstance(name, str) or not 0 < len(name) <= 256 or not name.isprintable():
        raise UsageError(f"{what} must be 1 to 256 printable characters, not {name!r:.300}.")


def check_plain(value: object, name: str) -> None:
    """Refuse anything but JSON's own types, exactly: a tuple or an enum would come back as something else."""
    if found := _first_flaw(value, 0):
        place, flaw = found
        raise UnstorableValue(
            f"{name}{place:.200} is {flaw}, which would not come back from the store as it is. Use None, bool, int, "
            "finite float, str, list and dict with str keys; a pydantic model gives those with model_dump(mode='json')."
        )


def is_plain(value: object) -> bool:
    return _first_flaw(value, 0) is None


def _first_flaw(value: Any, depth: int) -> tuple[str, str] | None:
    kind = type(value)
    if kind is str:
        return None if scrub(value) == value else ("", "text with a lone surrogate")
    if kind is float:
        return None if math.isfinite(value) else ("", repr(value))
    if kind is int:
        return None if value.bit_length() < 14_000 else ("", "an integer of over 4,000 digits")
    if value is None or kind is bool:
        return None
    if kind is not list and kind is not dict:
        return "", f"of type {kind.__name__}"
    if depth == MAX_DEPTH:
        return "", f"nested over {MAX_DEPTH} levels deep"
    for key, item in enumerate(value) if kind is list else value.items():
        if kind is dict and (type(key) is not str or scrub(key) != key):
            return "", f"a dict with the key {key!r}"
        if found := _first_flaw(item, depth + 1):
            return f"[{key!r}]{found[0]}", found[1]
    return None


def describe(error: Exception) -> str:
    """A validation error in one line, without the input, which may be large or secret."""
    from pydantic import ValidationError

    if not isinstance(error, ValidationError):
        return scrub(str(error))
    found = [(".".join(map(str, item["loc"])), item["msg"]) for item in error.errors()[:20]]
    return scrub("; ".join(f"{place}: {problem}" if place else problem for place, problem in found))


def digest(arguments: Iterable[object]) -> str:
    """A fingerprint of those arguments that have a JSON form, the same in every process."""
    fingerprint = hashlib.blake2b(digest_size=6)
    for argument in arguments:
        with contextlib.suppress(TypeError, ValueError, RecursionError):
            fingerprint.update(encode(_canonical(argument)))
        fingerprint.update(b",")
    return fingerprint.hexdigest()


def _canonical(value: Any) -> Any:
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if isinstance(value, dict | set | frozenset):
        items = value.items() if isinstance(value, dict) else value
        return {"sorted": [msgspec.Raw(item) for item in sorted(encode(_canonical(item)) for item in items)]}
    if isinstance(value, Iterator):
        raise TypeError  # Looking at it would use it up.
    if isinstance(value, msgspec.Struct):
        return _canonical(msgspec.structs.asdict(value))
    if dataclasses.is_dataclass(value):
        return _canonical({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
    import pydantic_core
    from pydantic import BaseModel

    if isinstance(value, BaseModel):
        # Defaults are left out: a factory, such as a fresh id or the time, gives a new value on each replay.
        return _canonical({name: getattr(value, name) for name in value.model_fields_set})
    return pydantic_core.to_jsonable_python(value, bytes_mode="base64")


def first_sentence(error: Exception) -> str:
    """Of one of pydantic's long explanations."""
    return str(error).splitlines()[0].split(". ")[0]


class Codec(Protocol):
    """How the values of one type are stored. `load` raises `ValueError` for JSON that doesn't fit."""

    def dump(self, value: Any, name: str) -> bytes: ...

    def load(self, raw: bytes | msgspec.Raw) -> Any: ...

    def schema(self) -> dict[str, Any]: ...


class _Plain:
    def dump(self, value: Any, name: str) -> bytes:
        check_plain(value, name)
        return encode(value)

    def load(self, raw: bytes | msgspec.Raw) -> Any:
        return decode(raw)

    def schema(self) -> dict[str, Any]:
        return {}


class StructCodec:
    """For bide's own structs, such as messages."""

    def __init__(self, kind: type) -> None:
        self._kind = kind
        self._decode: Callable[[Any], Any] = msgspec.json.Decoder(kind).decode

    def dump(self, value: Any, name: str) -> bytes:
        if type(value) is not self._kind:
            raise UnstorableValue(f"{name} is of type {type(value).__name__}, not {self._kind.__name__}.")
        try:
            return encode(value)
        except (TypeError, ValueError) as error:
            raise UnstorableValue(f"{name} can't be stored: {error}") from None

    def load(self, raw: bytes | msgspec.Raw) -> Any:
        return self._decode(raw)

    def schema(self) -> dict[str, Any]:
        return msgspec.json.schema(self._kind)


class Annotatable(msgspec.Struct, frozen=True):
    """A struct that pydantic can check and store inside another type, such as `list[Message]`."""

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> Any:
        from pydantic_core import core_schema

        def stored(value: Any, info: Any) -> Any:
            # In a tool's result, media are taken out and not written as text.
            return msgspec.to_builtins(value) if info.round_trip else value

        return core_schema.no_info_plain_validator_function(
            lambda value: value if isinstance(value, cls) else msgspec.convert(value, cls),
            json_schema_input_schema=core_schema.dict_schema(),
            serialization=core_schema.plain_serializer_function_ser_schema(stored, info_arg=True, when_used="json"),
        )


class _Typed:
    def __init__(self, adapter: "TypeAdapter[Any]") -> None:
        self._adapter = adapter

    def dump(self, value: Any, name: str) -> bytes:
        for by_alias in True, False:  # A field may be written under an alias that it isn't read by.
            try:
                raw = self._adapter.dump_json(value, round_trip=True, by_alias=by_alias, warnings=False)
                if self.load(raw) == value:
                    return raw
                problem = "it would come back as a different value"
            except Exception as error:  # Users' serializers, validators and __eq__ run here.
                problem = describe(error)
        raise UnstorableValue(f"{name}, of type {type(value).__name__}, can't be stored as annotated: {problem}")

    def load(self, raw: bytes | msgspec.Raw) -> Any:
        return self._adapter.validate_json(bytes(raw), by_alias=True, by_name=True)

    def schema(self) -> dict[str, Any]:
        return self._adapter.json_schema()


PLAIN: Codec = _Plain()


def codec_for(annotation: Any) -> Codec:
    try:
        return _cached_codec(annotation)
    except TypeError:  # An annotation with unhashable metadata.
        return _make_codec(annotation)


def _make_codec(annotation: Any) -> Codec:
    if annotation is Any or annotation is object:
        return PLAIN
    if type(annotation) is type(msgspec.Struct):
        return StructCodec(annotation)
    from pydantic import ConfigDict, PydanticUserError, TypeAdapter

    annotation = for_pydantic(annotation)
    try:
        try:
            binary = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
            return _Typed(TypeAdapter(annotation, config=binary))
        except PydanticUserError:  # Models, dataclasses and TypedDicts bring their own configuration.
            return _Typed(TypeAdapter(annotation))
    except PydanticUserError as error:
        raise UsageError(f"Values of type {annotation!r} can't be stored as JSON: {first_sentence(error)}.") from None


_cached_codec = functools.lru_cache(maxsize=512)(_make_codec)
