"""A tool's parameters: the schema that the model sees, and the check of what it sends."""

import contextlib
import functools
import inspect
import types
import typing
from collections.abc import Callable
from typing import Annotated, Any, Protocol

from bide.context import Context
from bide.errors import UnstorableValue, UsageError
from bide.functions import annotation_of, underlying
from bide.schemas import check_schema, schema_problem, to_json, validator_for
from bide.values import decode, encode


class Parameters(Protocol):
    schema: dict[str, Any]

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


def split_parameters(fn: Callable[..., Any]) -> tuple[dict[str, inspect.Parameter], list[str]]:
    """The parameters that the model fills, and the names of those that take the context."""
    # What a partial has bound, such as a tenant, is not for the model to override.
    bound = fn.keywords if isinstance(fn, functools.partial) else {}
    parameters, contexts = {}, []
    for name, parameter in inspect.signature(fn).parameters.items():
        if name in bound:
            continue
        annotation = annotation_of(fn, name)
        if is_context(annotation):
            contexts.append(name)
        else:
            parameters[name] = parameter.replace(annotation=annotation)
    return parameters, contexts


def read_docstring(fn: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """The description, and that of each parameter, from a Google, NumPy or Sphinx docstring."""
    text = inspect.cleandoc(underlying(fn).__doc__ or "")
    if "\n" not in text:
        return text, {}
    import docstring_parser

    parsed = docstring_parser.parse(text)
    described = {param.arg_name: " ".join(param.description.split()) for param in parsed.params if param.description}
    return (parsed.description or "").strip(), described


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
        except PydanticUserError as error:
            reason = str(error).splitlines()[0].split(". ")[0]
            raise UsageError(f"Tool {tool!r} has a parameter that JSON can't describe: {reason}.") from None

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return self._adapter.validator.validate_json(encode(arguments))  # type: ignore[no-any-return]

    def show(self, values: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
        shown = dict(arguments)
        for name, value in values.items():
            # A secret, or what a validator has converted, would not survive a second pass: those stay as sent.
            with contextlib.suppress(ValueError, UnstorableValue):
                dumped = decode(to_json(self._dump({name: value}), name))
                if self.validate(arguments | dumped)[name] == value:
                    shown |= dumped
        return shown

    def _dump(self, values: dict[str, Any]) -> Any:
        return self._adapter.dump_python(values, mode="json", by_alias=True, round_trip=True, warnings=False)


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

    def __init__(self, tool: str, schema: dict[str, Any], parameters: dict[str, inspect.Parameter]) -> None:
        check_schema(schema, f"tool {tool!r}")
        if schema.get("type", "object") != "object":
            raise UsageError(f"The schema of tool {tool!r} must describe an object.")
        self.schema, self._validator = schema, validator_for(schema)
        properties = schema.get("properties", {})
        self._defaults = {
            name: parameter.default
            for name, parameter in parameters.items()
            if name in properties and type(parameter.default) in (str, int, float, bool)
        } | {name: item["default"] for name, item in properties.items() if isinstance(item, dict) and "default" in item}

    def validate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if problem := schema_problem(self.schema, arguments, self._validator):
            raise ValueError(problem)
        return decode(encode(self._defaults | arguments))  # type: ignore[no-any-return]

    def show(self, values: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
        return arguments if schema_problem(self.schema, values, self._validator) else values
