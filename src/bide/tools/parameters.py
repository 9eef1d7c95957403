"""A tool's parameters: the schema that the model sees, and the check of what it sends."""

import contextlib
import functools
import inspect
import math
import re
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Protocol

from bide.context import Context
from bide.errors import UnstorableValue, UsageError
from bide.functions import annotation_of, layers, underlying
from bide.schemas import check_schema, schema_problem, to_json, validator_for
from bide.typed_dicts import for_pydantic
from bide.values import decode, encode, first_sentence

_HEADING = "(?:Args|Arguments|Parameters|Params|Returns|Yields|Raises)"
_INDENTED = r"(?:\n*[ \t].*\n)*"
_SIGNATURE_SECTIONS = re.compile(
    rf"^{_HEADING}:\n{_INDENTED}"  # Google
    rf"|^{_HEADING}\n-+\n(?:(?!.+\n-+\n).*\n)*"  # NumPy
    rf"|^:(?:param|arg|type|returns?|rtype|raises?|yields?)\b.*\n{_INDENTED}",  # Sphinx
    re.MULTILINE,
)


class Parameters(Protocol):
    schema: dict[str, Any]
    vary: bool  # A default comes from a factory, so validating again may give other values.

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The values for the function, defaults filled in. Raises `ValueError`."""
        ...

    def show(self, values: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
        """JSON arguments to put to a person, which validate to these same values."""
        ...


def is_context(annotation: Any) -> bool:
    """Also true of `Context[Deps]` and `Context | None`."""
    origin = typing.get_origin(annotation)
    if origin in (typing.Union, types.UnionType, Annotated):
        return any(map(is_context, typing.get_args(annotation)))
    return annotation is Context or origin is Context


def bound_keywords(fn: Callable[..., Any]) -> set[str]:
    return {name for layer in layers(fn) if isinstance(layer, functools.partial) for name in layer.keywords}


def split_parameters(fn: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], list[str]]:
    """The parameters that the model fills, and the names of those that take the context."""
    # What a partial has bound, such as a tenant, is not for the model to override.
    bound = bound_keywords(fn)
    parameters, contexts = {}, []
    for name, parameter in inspect.signature(fn).parameters.items():
        if name in bound:
            continue
        annotation = annotation_of(fn, name)
        if is_context(annotation):
            contexts.append(name)
        else:
            parameters[name] = parameter.replace(annotation=for_pydantic(annotation))
    return parameters, contexts


def read_docstring(fn: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """The description, and that of each parameter, from a Google, NumPy or Sphinx docstring."""
    text = inspect.cleandoc(underlying(fn).__doc__ or "")
    if "\n" not in text:
        return text, {}
    import docstring_parser

    parameters = docstring_parser.parse(text).params
    described = {each.arg_name: " ".join(each.description.split()) for each in parameters if each.description}
    # The parser's own description leaves out notes and warnings, which the model needs most.
    return re.sub(r"\n{3,}", "\n\n", _SIGNATURE_SECTIONS.sub("\n", text + "\n")).strip(), described


class TypedParameters:
    """Inferred from annotations, and checked by pydantic."""

    def __init__(self, tool: str, parameters: dict[str, inspect.Parameter], descriptions: dict[str, str]) -> None:
        from pydantic import ConfigDict, PydanticUserError, TypeAdapter, with_config
        from typing_extensions import TypedDict

        for name, parameter in parameters.items():
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise UsageError(f"Tool {tool!r} can't have the parameter {name!r}: a model passes arguments by name.")
            if name == "ctx" and parameter.annotation is Any:
                raise UsageError(f"Annotate the parameter 'ctx' of tool {tool!r} as Context, or the model fills it.")
        fields = {name: _field(parameter, descriptions.get(name)) for name, parameter in parameters.items()}
        # NaN is refused because it is neither above nor below any limit that asks for approval.
        configure = with_config(ConfigDict(extra="forbid", allow_inf_nan=False))
        try:
            self._adapter: TypeAdapter[dict[str, Any]] = TypeAdapter(configure(TypedDict("Arguments", fields)))  # type: ignore[operator]
            self.schema = _untitled_schema(self._adapter)
            self.vary = "'default_factory'" in repr(self._adapter.core_schema)
        except PydanticUserError as error:
            reason = first_sentence(error)
            raise UsageError(f"Tool {tool!r} has a parameter that JSON can't describe: {reason}.") from None

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        values: dict[str, Any] = self._adapter.validator.validate_json(encode(arguments))
        if "$defs" in self.schema:  # Nested models have their own configuration, which lets NaN in.
            for name, value in self._adapter.dump_python(values, exclude_defaults=True, warnings=False).items():
                if _is_unbounded(value):
                    raise ValueError(f"{name}: Input should be a finite number")
        return values

    def show(self, values: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
        shown = dict(arguments)
        for name, value in values.items():
            # A secret, or what a validator has converted, would not survive a second pass: those stay as sent.
            with contextlib.suppress(ValueError, UnstorableValue):
                dumped = decode(to_json(self._dump({name: value}), name))
                as_sent = {key: _overlay(item, arguments.get(key, item)) for key, item in dumped.items()}
                shown |= next((each for each in (dumped, as_sent) if self._gives(arguments | each, name, value)), {})
        return shown

    def _gives(self, arguments: dict[str, Any], name: str, value: Any) -> bool:
        with contextlib.suppress(ValueError):
            return bool(self.validate(arguments)[name] == value)
        return False

    def _dump(self, values: dict[str, Any]) -> Any:
        return self._adapter.dump_python(values, mode="json", by_alias=True, round_trip=True, warnings=False)


def _is_unbounded(value: Any) -> bool:
    if isinstance(value, dict | list | tuple | set | frozenset):
        return any(map(_is_unbounded, value.values() if isinstance(value, dict) else value))
    return isinstance(value, float) and not math.isfinite(value)


def _overlay(full: Any, sent: Any) -> Any:
    """What was sent, with the rest of its nested fields taken from `full`."""
    if type(full) is type(sent) is dict:
        return full | {key: _overlay(full.get(key), item) for key, item in sent.items()}
    if type(full) is type(sent) is list and len(full) == len(sent):
        return list(map(_overlay, full, sent))
    return sent


def _field(parameter: inspect.Parameter, description: str | None) -> Any:
    from pydantic import Field
    from pydantic.fields import FieldInfo

    field = Annotated[parameter.annotation, Field(description=description)] if description else parameter.annotation
    if parameter.default is parameter.empty:
        return field
    return Annotated[field, parameter.default if isinstance(parameter.default, FieldInfo) else Field(parameter.default)]


def _untitled_schema(adapter: Any) -> dict[str, Any]:
    from pydantic.json_schema import GenerateJsonSchema

    class Untitled(GenerateJsonSchema):
        """Titles only repeat the names, and cost tokens."""

        ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

    schema: dict[str, Any] = adapter.json_schema(schema_generator=Untitled)
    schema.pop("title", None)
    return schema


class WrittenParameters:
    """Given as a JSON Schema, and checked against it."""

    def __init__(self, tool: str, schema: dict[str, Any], fn: Callable[..., Any]) -> None:
        check_schema(schema, f"tool {tool!r}")
        if schema.get("type", "object") != "object":
            raise UsageError(f"The schema of tool {tool!r} must describe an object.")
        self.schema, self._validator, self.vary = schema, validator_for(schema), False
        properties, (parameters, contexts) = schema.get("properties", {}), split_parameters(fn)
        named = [name for name, parameter in parameters.items() if parameter.kind != parameter.VAR_KEYWORD]
        self.dict_parameter = named[0] if len(parameters) == len(named) == 1 and named[0] not in properties else None
        # A schema is open by default, but a parameter that it leaves out is not for the model to fill.
        self._reserved = set() if self.dict_parameter else {*named, *contexts, *bound_keywords(fn)} - set(properties)
        self._is_open = bool(self.dict_parameter) or len(named) < len(parameters)
        self._defaults = {
            name: parameter.default
            for name, parameter in parameters.items()
            if name in properties and type(parameter.default) in (str, int, float, bool)
        } | {name: item["default"] for name, item in properties.items() if isinstance(item, dict) and "default" in item}

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if problem := schema_problem(self.schema, arguments, self._validator):
            raise ValueError(problem)
        for name in arguments.keys() - self.schema.get("properties", {}).keys():
            if name in self._reserved or not self._is_open:
                raise ValueError(f"{name}: Extra inputs are not permitted")
        return decode(encode(self._defaults | arguments))  # type: ignore[no-any-return]

    def show(self, values: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
        return arguments if schema_problem(self.schema, values, self._validator) else values
