"""Tools, in their three forms: a typed function, a written schema with a function, and a subclass."""

import copy
import inspect
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, overload

from bide.context import Context
from bide.errors import UsageError
from bide.functions import is_async, layers, underlying
from bide.tools.parameters import Parameters, TypedParameters, WrittenParameters, read_docstring, split_parameters

P = ParamSpec("P")
R = TypeVar("R")
Confirm = bool | Callable[..., bool | Awaitable[bool]]


class ToolOptions(TypedDict, total=False):
    confirm: Confirm
    idempotent: bool
    return_directly: bool
    timeout: float | None
    replayed: bool
    deferred: bool


_OPTIONS = tuple(ToolOptions.__annotations__)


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
        replayed: Whether all its effects are in `ctx.step` and `ctx.run`, as in a custom agent. Then its own outcome
            is never unknown, it can be stopped between those, and their errors fail the run.
        agents: Those that it may run, so that a run's settings can name them and the runner closes their toolsets.
        deferred: Whether a provider that has a tool search shows it to the model only once that has found it.
    """

    name: str = ""
    description: str = ""
    schema: dict[str, Any]
    confirm: Confirm = False
    idempotent: bool = False
    return_directly: bool = False
    timeout: float | None = None
    replayed: bool = False
    deferred: bool = False
    agents: Sequence[Any] = ()
    run: Callable[..., Any]

    _agent: Any = None  # The agent that it runs, if that is all it does.
    _parameters: Parameters | None = None  # If it checks its arguments in a way of its own.
    _invoker: "Invoker | None" = None

    @staticmethod
    def from_schema(
        name: str, description: str, schema: dict[str, Any], fn: Callable[..., Any], **options: Unpack[ToolOptions]
    ) -> "Tool":
        """`fn` gets the arguments by name, or as one dict if its only parameter is not among the properties."""
        return tool(_FunctionTool(fn, name, description, {"schema": schema}), **options)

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
        _check_options(tool)
        parameters, self._contexts = split_parameters(tool.run)
        description, descriptions = read_docstring(tool.run)
        tool.description = tool.description or description or inspect.cleandoc(type(tool).__doc__ or "")
        self._takes_dict: str | None = None
        self.is_async = is_async(tool.run)
        self.parameters: Parameters
        if tool._parameters:
            self.parameters, tool.schema = tool._parameters, tool._parameters.schema
        elif written := getattr(tool, "schema", None):
            self.parameters = WrittenParameters(tool.name, written, tool.run)
            self._takes_dict = self.parameters.dict_parameter
        else:
            self.parameters = TypedParameters(tool.name, parameters, descriptions)
            tool.schema = self.parameters.schema

    def call(self, tool: Tool, values: dict[str, Any], ctx: Context[Any]) -> Any:
        if self._takes_dict:
            values = {self._takes_dict: values}
        return tool.run(**values | dict.fromkeys(self._contexts, ctx))


def _check_options(tool: Tool) -> None:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", tool.name):
        raise UsageError(f"Tool name {tool.name!r} must be 1 to 64 of A-Z, a-z, 0-9, _ and -. Pass name=.")
    if not (tool.timeout is None or (isinstance(tool.timeout, int | float) and tool.timeout > 0)):
        raise UsageError(f"The timeout of tool {tool.name!r} must be a number of seconds above 0, or None.")
    if not (isinstance(tool.idempotent, bool) and isinstance(tool.return_directly, bool)):
        raise UsageError(f"idempotent and return_directly of tool {tool.name!r} must be True or False.")
    if tool.replayed and tool.timeout:
        raise UsageError(
            f"Tool {tool.name!r} is replayed, so it can't have a timeout. Give one to the tools inside it."
        )
    predicate_of(tool)


def predicate_of(tool: Tool) -> Callable[[dict[str, Any], Context[Any]], bool | Awaitable[bool]]:
    """The tool's `confirm`, as a function of the arguments and the context."""
    predicate: Any = tool.confirm
    if isinstance(predicate, bool):
        return lambda values, ctx: predicate
    try:
        if inspect.ismethod(predicate) and _first_parameter(predicate.__func__) not in ("self", "cls"):
            predicate = predicate.__func__  # A plain function set on the class, which Python has bound.
        signature = inspect.signature(predicate)
        second = list(signature.parameters.values())[1:2]
        takes_context = any(each.default is each.empty or each.name in ("ctx", "context") for each in second)
        signature.bind(*range(1 + takes_context))
    except TypeError:
        raise UsageError(
            f"The confirm of tool {tool.name!r} must be True, False, or a function of (args) or of (args, ctx)."
        ) from None
    return predicate if takes_context else lambda values, ctx: predicate(values)


def _first_parameter(fn: Callable[..., Any]) -> str | None:
    return next(iter(inspect.signature(fn).parameters), None)


class _FunctionTool(Tool, Generic[P, R]):
    def __init__(self, fn: Callable[..., Any], name: str | None, description: str | None, options: Any) -> None:
        if not callable(fn) or isinstance(fn, type):
            raise UsageError(f"A tool is a function or an instance of a Tool subclass, not {fn!r:.100}.")
        function_name = underlying(fn).__name__
        self.name = type(fn).__name__ if function_name == "__call__" else function_name
        # Wrapping a tool must never drop its options, `confirm` above all.
        if inner := next((layer for layer in layers(fn) if isinstance(layer, Tool)), None):
            vars(self).update({key: getattr(inner, key) for key in ("name", "description", *_OPTIONS)})
            if inner._invoker and isinstance(inner._invoker.parameters, WrittenParameters):
                self.schema = inner.schema
        self.run = self.__wrapped__ = fn
        self.name, self.description = name or self.name, description or self.description
        vars(self).update(options)
        if _first_parameter(fn) != "self":
            self.prepare()

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        result: R = self.run(*args, **kwargs)
        return result

    def __get__(self, instance: object, owner: type) -> "_FunctionTool[..., R]":
        """A decorated method gives a tool for each instance."""
        if instance is None or self._invoker:
            return self
        bound = copy.copy(self)
        bound.run = bound.__wrapped__ = self.run.__get__(instance, owner)
        bound.prepare()
        return bound

    def __repr__(self) -> str:
        return f"<tool {self.name}>"


@overload
def tool(
    fn: Callable[P, R], /, *, name: str | None = ..., description: str | None = ..., **options: Unpack[ToolOptions]
) -> _FunctionTool[P, R]: ...
@overload
def tool(
    fn: Tool, /, *, name: str | None = ..., description: str | None = ..., **options: Unpack[ToolOptions]
) -> Tool: ...
@overload
def tool(
    *, name: str | None = ..., description: str | None = ..., **options: Unpack[ToolOptions]
) -> Callable[[Callable[P, R]], _FunctionTool[P, R]]: ...
def tool(
    fn: Callable[..., Any] | Tool | None = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    **options: Unpack[ToolOptions],
) -> Any:
    """Make a tool of a typed function, or a copy of a tool with other options. `Tool` lists them."""
    if unknown := set(options) - set(_OPTIONS):
        raise UsageError(f"Unknown tool option: {', '.join(sorted(unknown))}.")
    if fn is None:
        return lambda fn: tool(fn, name=name, description=description, **options)
    if not isinstance(fn, Tool):
        return _FunctionTool(fn, name, description, options)
    fn.prepare()
    changed = copy.copy(fn)  # Its `run` stays that of the original, and so does any state.
    vars(changed).update(options, run=fn.run, name=name or fn.name, description=description or fn.description)
    _check_options(changed)
    return changed
