"""Making a node of whatever a user gives, with its options."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, TypedDict

from msgspec import Raw

from bide.agents.base import BaseAgent
from bide.agents.payloads import NodeEntry
from bide.compose.annotations import Path
from bide.compose.components import CallTool, Prompt, RunAgent
from bide.compose.control import EachItem
from bide.compose.expected import expected
from bide.compose.function import Function
from bide.compose.generate import Generate
from bide.compose.packing import check_storable
from bide.compose.parts import Nestable, Node, RetryPolicy, Work, plain_text, shown
from bide.engine.steps import check_map
from bide.errors import InvalidGraph, UsageError
from bide.functions import annotation_of, is_async, layers, underlying
from bide.templates import PromptTemplate
from bide.tools import Tool, tool
from bide.values import encode


class NodeOptions(TypedDict, total=False):
    """
    Attributes:
        idempotent: Whether a function or tool that was cut off may simply run again.
        retries: How often to try again after an error. True means the default `RetryPolicy`.
        timeout: Seconds for each attempt.
        pause_before: Ask a person, who may replace the node's input.
        pause_after: Ask a person, who may replace its output.
        input_type: What its input must be, in place of its annotation.
        output_type: What its output must be, in place of its annotation.
        input_key: It gets only this key of what reaches it.
        output_key: Its successors get its output under this key.
        merge: Makes its input of its predecessors' outputs, which come in the order of their edges.
        join: Makes one value of the chunks that it yields, of the same type as those.
        include_history: An agent takes part in the conversation around the graph, and doesn't just see its input.
    """

    idempotent: bool
    retries: int | RetryPolicy
    timeout: float | None
    pause_before: bool
    pause_after: bool
    input_type: Any
    output_type: Any
    input_key: str | None
    output_key: str | None
    merge: Callable[[list[Any]], Any] | None
    join: Callable[[list[Any]], Any] | None
    include_history: bool


_FLAGS = ("idempotent", "pause_before", "pause_after", "include_history")
_WIRING = ("input_key", "output_key", "merge")


@dataclass(frozen=True, slots=True)
class Map:
    """Runs `node` on each item of a list, and outputs the results in order.

    The options of its node apply to each item, but for `input_key`, `output_key` and `merge`. With
    `on_error="collect"`, an item that fails has its exception in place of its result.
    """

    node: Any
    concurrency: int = 16
    on_error: Literal["raise", "collect"] = "raise"

    def __post_init__(self) -> None:
        check_map(self.concurrency, self.on_error)


def make_node(name: str, given: Any, options: Mapping[str, Any], constants: Mapping[Path, Any] | None = None) -> Node:
    try:
        _check_options(options)
        return _node(name, given, dict(options), constants)
    except UsageError as error:
        raise InvalidGraph(f"Node {shown(name)} can't be made: {str(error).rstrip('.')}.") from None


def name_for(given: Any) -> str:
    """What a chain calls the node of a stage."""
    if isinstance(given, Map):
        return name_for(given.node)
    if isinstance(given, str) or hasattr(given, "generate"):
        return Generate.name
    if isinstance(given, PromptTemplate):
        return Prompt.name
    named = layers(given)[-1] if callable(given) and not isinstance(given, Tool) else given
    name = getattr(named, "__name__", None) or getattr(named, "name", None) or type(named).__name__
    return "function" if name == "<lambda>" else str(name)


def _node(name: str, given: Any, options: dict[str, Any], constants: Mapping[Path, Any] | None) -> Node:
    if isinstance(given, Map):
        if options.get("include_history"):
            raise InvalidGraph("the items of a map don't share a conversation")
        wiring = {key: options.pop(key) for key in _WIRING if key in options}
        work: Work = EachItem(_node(name, given.node, options, None), given.concurrency, given.on_error == "collect")
        options = wiring
    else:
        work = _work(given, options)
    takes, gives = options.pop("input_type", work.takes), options.pop("output_type", work.gives)
    check_storable(gives)
    retries = options.pop("retries", 0)
    if isinstance(retries, int):
        retries = RetryPolicy() if retries is True else RetryPolicy(retries + 1) if retries else None
    entry = Raw(encode(NodeEntry(work.kind)))
    more_types = [type(value) for value in (constants or {}).values()]
    if merge := options.get("merge"):
        more_types += _annotations_of(merge)
    options |= {key: plain_text(options[key]) for key in ("input_key", "output_key") if options.get(key)}
    options |= {"retries": retries, "constants": constants, "more_types": tuple(more_types)}
    return Node(name, shown(name), work, expected(takes), expected(gives), entry, **options)


def _annotations_of(fn: Callable[..., Any]) -> list[Any]:
    return [annotation_of(fn, name) for name in getattr(underlying(fn), "__annotations__", {})]


def _work(given: Any, options: dict[str, Any]) -> Work:
    """Takes from `options` those that the work itself needs."""
    include_history, join = options.pop("include_history", False), options.pop("join", None)
    if isinstance(given, Nestable) and not getattr(given, "middleware", ()):  # That needs an agent's step.
        work = given._as_work()
    elif isinstance(given, BaseAgent):
        return RunAgent(given, include_history)
    elif isinstance(given, Work):
        work = given
    elif isinstance(given, Tool):
        own = {key: options.pop(key) for key in ("idempotent", "timeout") if key in options}
        work = CallTool(tool(given, **own))
    elif isinstance(given, PromptTemplate):
        work = Prompt(given)
    elif isinstance(given, type) and issubclass(given, Work | BaseAgent):
        raise InvalidGraph(f"it is a class. Write {given.__name__}(...)")
    elif isinstance(given, str) or hasattr(given, "generate"):
        work = Generate(given)
    elif hasattr(given, "retrieve"):
        options.setdefault("idempotent", True)
        work = Function(given.retrieve)
    elif callable(given):
        work, join = Function(given, join), None
        if work.gives is Self and (owner := getattr(given, "__self__", None)) is not None:
            work.gives = owner if isinstance(owner, type) else type(owner)
    else:
        raise InvalidGraph(f"{given!r:.100} is no function, prompt template, model, tool, retriever, agent or graph")
    if include_history or join:
        raise InvalidGraph("include_history is for an agent" if include_history else "join is for a function")
    return work


def _check_options(options: Mapping[str, Any]) -> None:
    for key, value in options.items():
        if key not in NodeOptions.__annotations__:
            raise InvalidGraph(f"there is no option {key!r}")
        if key in _FLAGS and not isinstance(value, bool):
            raise InvalidGraph(f"{key} must be True or False")
        if key in ("input_key", "output_key") and not isinstance(value, str | None):
            raise InvalidGraph(f"{key} must be text")
        if key in ("merge", "join") and not (value is None or (callable(value) and not is_async(value))):
            raise InvalidGraph(f"{key} must be a function of a list, and not async")
        if key == "timeout" and not (value is None or (type(value) in (int, float) and value > 0)):
            raise InvalidGraph("timeout must be a number of seconds above 0, or None")
        if key == "retries" and not (isinstance(value, RetryPolicy) or (isinstance(value, int) and value >= 0)):
            raise InvalidGraph("retries must be a count, True or a RetryPolicy")
