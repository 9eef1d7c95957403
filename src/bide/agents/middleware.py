"""Middleware: code around agents, model calls and tool calls."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, get_args

from msgspec import Struct, structs

from bide.context import Context
from bide.errors import UsageError
from bide.functions import resolved
from bide.messages import Message, ToolCall
from bide.models import Model, Settings, ToolSpec, resolve_model

if TYPE_CHECKING:
    from contextlib import AbstractContextManager

    from bide.agents.instructions import Instruction
    from bide.agents.observing import Observed
    from bide.runner import Result
    from bide.tools import Tool, Toolset

Subject = Literal["agent", "model", "tool"]
Next = Callable[[Any], Awaitable[Any]]
SKIPPED = "Middleware did not go on with this call when the run was resumed."


class ModelRequest(Struct, frozen=True):
    """One call of a model. `messages` don't include the instruction. Change it with `replace`."""

    instruction: str
    messages: Sequence[Message]
    tools: Sequence[ToolSpec]
    settings: Settings
    model: Model

    def replace(self, **changes: Any) -> Self:
        if "model" in changes:  # It may be a name, and inner hooks expect a model.
            changes["model"] = resolve_model(changes["model"])
        return structs.replace(self, **changes)


class Middleware:
    """Override any of its hooks, or pass them as plain functions: `Middleware(before_tool=check)`.

    `before_…` and `after_…` may be sync or async, and change nothing by returning None. Hooks are replayed like a
    custom agent, so their effects go in steps. One object serves many runs, so per-run data goes in `temp:` keys.

    Attributes:
        instruction: Goes after the agent's own.
        tools: Join the agent's own.
        changes_output: While this is true, deltas are held back until its model or tool hooks have seen the whole
            output. Set it to False to stream live, if they never filter or replace an output.
    """

    instruction: "Instruction" = ""
    tools: "Sequence[Tool | Toolset | Callable[..., Any]]" = ()
    changes_output: bool = True

    def __init__(self, **members: Any) -> None:
        for name, value in members.items():
            if name.startswith("_") or not hasattr(Middleware, name):
                raise UsageError(f"A middleware has no hook named {name!r}.")
            setattr(self, name, value)

    async def wrap_agent(self, ctx: Context[Any], input: Any, call_next: Callable[[Any], Awaitable[Any]]) -> Any:
        """`call_next` returns the agent's output."""
        return await call_next(input)

    async def wrap_model(
        self, ctx: Context[Any], request: ModelRequest, call_next: Callable[[ModelRequest], Awaitable[Message]]
    ) -> Message | str:
        return await call_next(request)

    async def wrap_tool(
        self, ctx: Context[Any], call: ToolCall, call_next: Callable[[ToolCall], Awaitable[Any]]
    ) -> Any:
        """`call_next` returns the tool's result as JSON data, or raises its error, `ToolError` or `Rejected`."""
        return await call_next(call)

    async def wrap_request(
        self, ctx: Context[Any], request: ModelRequest, call_next: Callable[[ModelRequest], Awaitable[Message]]
    ) -> Message | str:
        """Like `wrap_model`, but inside all model hooks, and also around nested agents' requests and `ctx.generate`.

        `ctx.agent` is the outermost agent that has this middleware.
        """
        return await call_next(request)

    def before_agent(self, ctx: Context[Any], input: Any) -> Any:
        """Return an output to skip the agent."""

    def after_agent(self, ctx: Context[Any], input: Any, output: Any) -> Any:
        """Return another output."""

    def before_model(self, ctx: Context[Any], request: ModelRequest) -> Any:
        """Return another request, or a message or text to skip the model."""

    def after_model(self, ctx: Context[Any], request: ModelRequest, reply: Message) -> Any:
        """Return another message or text."""

    def before_tool(self, ctx: Context[Any], call: ToolCall) -> Any:
        """Return another `ToolCall`, or a result to skip the tool."""

    def after_tool(self, ctx: Context[Any], call: ToolCall, result: Any) -> Any:
        """Return another result."""

    def before_run(self, input: Any) -> Any:
        """For a plugin: return another input. The one that was given is then never stored."""

    def after_run(self, result: "Result") -> Any:
        """For a plugin: the run has stopped here, in whatever way."""

    def observe(self, step: "Observed") -> "AbstractContextManager[Any] | None":
        """Return a context manager for each agent, node, step, model call and tool call to execute in.

        It covers nested agents too. It can change nothing, and sees no exception: `step` tells how it ended.
        """
        return None

    def close(self) -> Any:
        """The runner is closing."""


def hook(middleware: Middleware, name: str) -> Any:
    """None if it is the default, which does nothing."""
    method = getattr(middleware, name)
    return None if getattr(method, "__func__", None) is getattr(Middleware, name) else method


def checked(middleware: Sequence[Middleware]) -> tuple[Middleware, ...]:
    if not isinstance(middleware, Sequence) or not all(isinstance(each, Middleware) for each in middleware):
        raise UsageError(f"middleware must be a list of Middleware instances, not {middleware!r:.100}.")
    return tuple(middleware)


def distinct(*groups: Sequence[Middleware]) -> tuple[Middleware, ...]:
    return tuple({id(each): each for group in groups for each in group}.values())


class _Layer(NamedTuple):
    before: Any
    wrap: Any
    after: Any


class Stack:
    """The hooks of some middleware for one subject, the outermost first. It is false if there are none."""

    def __init__(self, middleware: Sequence[Middleware], subject: Subject) -> None:
        self._layers: list[_Layer] = []
        self.holds_deltas = False
        for each in middleware:
            if any(layer := _Layer(*(hook(each, f"{when}_{subject}") for when in _Layer._fields))):
                self._layers.append(layer)
                self.holds_deltas |= each.changes_output and bool(layer.wrap or layer.after)
        self._request_type = {"model": ModelRequest, "tool": ToolCall}.get(subject, ())
        self._as_result = _as_reply if subject == "model" else lambda result: result
        self._has_effects = subject != "model"

    def add_innermost(self, middleware: Middleware, wrap: Callable[..., Any]) -> None:
        self._layers.append(_Layer(None, wrap, None))
        self.holds_deltas |= middleware.changes_output

    def __bool__(self) -> bool:
        return bool(self._layers)

    async def run(self, ctx: Context[Any], innermost: Next, value: Any, index: int = 0) -> Any:
        if self._request_type and not isinstance(value, self._request_type):
            wanted = getattr(self._request_type, "__name__", "")
            raise UsageError(f"call_next takes a {wanted} here, not a {type(value).__name__}.")
        if index == len(self._layers):
            return await innermost(value)
        before, wrap, after = self._layers[index]
        if before and (early := await resolved(before(ctx, value))) is not None:
            if not isinstance(early, self._request_type):
                return self._as_result(early)
            value = early
        call_next: Next = partial(self.run, ctx, innermost, index=index + 1)
        if wrap and self._has_effects:
            call_next = partial(_in_turn, asyncio.Lock(), call_next)
        result = self._as_result(await (resolved(wrap(ctx, value, call_next)) if wrap else call_next(value)))
        if after and (other := await resolved(after(ctx, value, result))) is not None:
            return self._as_result(other)
        return result


async def _in_turn(lock: asyncio.Lock, call_next: Next, value: Any) -> Any:
    """Calls that raced for their addresses could swap them on resume, which would repeat one and drop the other."""
    async with lock:
        return await call_next(value)


def _as_reply(reply: Any) -> Message:
    if isinstance(reply, str):
        return Message.assistant(reply)
    if not (isinstance(reply, Message) and reply.role == "assistant"):
        raise UsageError(f"A model hook must return an assistant Message or text, not {reply!r:.100}.")
    return reply


NO_HOOKS = {subject: Stack((), subject) for subject in get_args(Subject)}
