"""Tools, in their three forms: a typed function, a written schema with a function, and a subclass."""

import copy
import inspect
import re
from collections.abc import Awaitable, Callable
from functools import cached_property
from typing import Any, Self, TypedDict, Unpack, overload

from bide.context import Context
from bide.errors import UsageError
from bide.functions import is_async, underlying
from bide.tools.parameters import Parameters, TypedParameters, WrittenParameters, read_docstring, split_parameters

Confirm = bool | Callable[..., bool | Awaitable[bool]]


class ToolOptions(TypedDict, total=False):
    confirm: Confirm
    idempotent: bool
    return_directly: bool
    timeout: float | None


class Tool:
    """Subclass it for a tool with state of its own: write a typed `run` method, sync, async or a generator.

    Attributes:
        name: What the model calls it. The default is the class's name.
        description: The default is the docstring of `run`, else that of the class.
        schema: Inferred from `run`, unless it is set to a JSON Schema.
        confirm: Whether a person must approve a call first. It may be a predicate of the validated arguments as a
            dict and, if it takes one, a read-only context.
        idempotent: Whether a call that was cut off may simply run again.
        return_directly: Whether its result is the agent's answer.
        timeout: Seconds. A call that takes longer has an unknown outcome, or fails if it is `idempotent`.
    """

    name: str = ""
    description: str = ""
    schema: dict[str, Any]
    confirm: Confirm = False
    idempotent: bool = False
    return_directly: bool = False
    timeout: float | None = None
    run: Callable[..., Any]

    _replayed = False  # It has no effects outside steps of its own, so its outcome is never unknown.
    _agent: Any = None  # The agent that it runs, if that is all it does.
    _invoker: "Invoker | None" = None

    @staticmethod
    def from_schema(
        name: str, description: str, schema: dict[str, Any], fn: Callable[..., Any], **options: Unpack[ToolOptions]
    ) -> "Tool":
        """`fn` gets the arguments by name, or as one dict if its only parameter is not among the properties."""
        return _FunctionTool(fn, name, description, {"schema": schema, **options})

    def prepare(self) -> "Invoker":
        """Work out the name, description and schema, once. An agent does this when it is built."""
        self._invoker = self._invoker or Invoker(self)
        return self._invoker


class Invoker:
    """How to call one tool."""

    def __init__(self, tool: Tool) -> None:
        if not hasattr(tool, "run"):
            raise UsageError(f"{type(tool).__name__} needs a `run` method.")
        tool.name = tool.name or type(tool).__name__
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", tool.name):
            raise UsageError(f"Tool name {tool.name!r} must be 1 to 64 of A-Z, a-z, 0-9, _ and -. Pass name=.")
        if not (isinstance(tool.confirm, bool) or callable(tool.confirm)):
            raise UsageError(f"The confirm of tool {tool.name!r} must be True, False or a function.")
        parameters, self._contexts = split_parameters(tool.run)
        description, descriptions = read_docstring(tool.run)
        tool.description = tool.description or description or inspect.cleandoc(type(tool).__doc__ or "")
        self._tool, self._takes_dict = tool, None
        self.is_async = is_async(tool.run)
        self.parameters: Parameters
        if written := getattr(tool, "schema", None):
            self.parameters = WrittenParameters(tool.name, written, parameters)
            named = [name for name, parameter in parameters.items() if parameter.kind != parameter.VAR_KEYWORD]
            if len(parameters) == len(named) == 1 and named[0] not in written.get("properties", {}):
                self._takes_dict = named[0]
        else:
            self.parameters = TypedParameters(tool.name, parameters, descriptions)
            tool.schema = self.parameters.schema

    def call(self, values: dict[str, Any], ctx: Context[Any]) -> Any:
        if self._takes_dict:
            values = {self._takes_dict: values}
        return self._tool.run(**values | dict.fromkeys(self._contexts, ctx))

    def confirm(self, values: dict[str, Any], ctx: Context[Any]) -> bool | Awaitable[bool]:
        """Ask the tool's predicate."""
        predicate, takes_context = self._predicate
        return predicate(values, ctx) if takes_context else predicate(values)

    @cached_property
    def _predicate(self) -> tuple[Callable[..., bool | Awaitable[bool]], bool]:
        predicate: Any = self._tool.confirm
        if inspect.ismethod(predicate):
            first = next(iter(inspect.signature(predicate.__func__).parameters))
            if first not in ("self", "cls"):  # A plain function set on the class, which Python has bound.
                predicate = predicate.__func__
        extra = list(inspect.signature(predicate).parameters.values())[1:2]
        return predicate, any(each.default is each.empty or each.name in ("ctx", "context") for each in extra)


class _FunctionTool(Tool):
    def __init__(self, fn: Callable[..., Any], name: str | None, description: str | None, options: Any) -> None:
        if unknown := set(options) - {"schema", *ToolOptions.__annotations__}:
            raise UsageError(f"Unknown tool option: {', '.join(sorted(unknown))}.")
        if not callable(fn) or isinstance(fn, type):
            raise UsageError(f"A tool is a function or an instance of a Tool subclass, not {fn!r:.100}.")
        function_name = underlying(fn).__name__
        self.run, self.description = fn, description or ""
        self.name = name or (type(fn).__name__ if function_name == "__call__" else function_name)
        vars(self).update(options)
        if next(iter(inspect.signature(fn).parameters), None) != "self":
            self.prepare()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs)

    def __get__(self, instance: object, owner: type) -> Self:
        """A decorated method gives a tool for each instance."""
        if instance is None or self._invoker:
            return self
        bound = copy.copy(self)
        bound.run = self.run.__get__(instance, owner)
        bound.prepare()
        return bound

    def __repr__(self) -> str:
        return f"<tool {self.name}>"


@overload
def tool(
    fn: Callable[..., Any], /, *, name: str | None = ..., description: str | None = ..., **options: Unpack[ToolOptions]
) -> _FunctionTool: ...
@overload
def tool(
    *, name: str | None = ..., description: str | None = ..., **options: Unpack[ToolOptions]
) -> Callable[[Callable[..., Any]], _FunctionTool]: ...
def tool(
    fn: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    **options: Unpack[ToolOptions],
) -> Any:
    """Make a tool of a typed function. Its docstring describes it and its parameters; `Tool` lists the options."""
    if fn is None:
        return lambda fn: _FunctionTool(fn, name, description, options)
    return _FunctionTool(fn, name, description, options)
