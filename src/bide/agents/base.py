"""What all agents have in common, and where each sits in its tree."""

import copy
import inspect
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Self

import msgspec
from msgspec import Raw
from typing_extensions import TypeVar

from bide.agents.conversation import with_call_ids
from bide.agents.instructions import Instruction
from bide.agents.middleware import Middleware, checked
from bide.agents.payloads import Input
from bide.context import Context
from bide.engine.journal import Step
from bide.errors import ReplayMismatch, UsageError
from bide.functions import annotation_of
from bide.messages import Block, Message
from bide.schemas import to_json
from bide.values import PLAIN, Codec, check_name, codec_for, describe, encode

if TYPE_CHECKING:
    from bide.tools import Tool, Toolset

T_co = TypeVar("T_co", covariant=True, default=Any)


class BaseAgent(Generic[T_co]):
    """Subclass it and write `run`. That is executed again on every resume, so its effects go in steps.

    The input and the output are stored, and rebuilt from `run`'s annotations. An agent holds no run state.
    """

    input_type: Any = None
    output_key: str | None = None
    hand_over_to: str | None = None
    global_instruction: Instruction = ""
    _speaks = True  # Its output joins the history, since no model wrote it there.
    _transfers = False  # Its sub-agents may transfer to it and to each other.
    _can_rerun = True  # Within one entry, for middleware.
    _to_parent = _to_peers = False
    middleware: Sequence[Middleware] = ()

    def __init__(
        self,
        name: str,
        description: str = "",
        sub_agents: "Sequence[BaseAgent]" = (),
        *,
        middleware: Sequence[Middleware] = (),
    ) -> None:
        check_name(name, "An agent's name")
        if name == "user" or not name.strip():
            raise UsageError(f"An agent can't be named {name!r}. Choose another name.")
        self.name, self.description, self.sub_agents = name, description, tuple(sub_agents)
        self.middleware = checked(middleware)
        if strays := [child for child in self.sub_agents if not isinstance(child, BaseAgent)]:
            raise UsageError(f"The sub-agents of {name!r} must be agents, and {strays[0]!r:.100} is not.")
        self._tree: dict[str, BaseAgent] = {name: self}
        for child in self.sub_agents:
            if twice := self._tree.keys() & child._tree.keys():
                raise UsageError(f"Two agents under {name!r} are named {min(twice)!r}. Give each its own name.")
            self._tree |= child._tree

    async def run(self, ctx: Context[Any], input: Any) -> Any:
        raise NotImplementedError

    def as_tool(self, *, include_history: bool = False) -> "Tool":
        """A tool that runs this agent on a request and returns its output.

        It shares the caller's state, but sees only the request unless `include_history` is set.
        """
        from bide.agents.agent_tool import AgentTool

        return AgentTool(self, include_history)

    def input_schema(self) -> dict[str, Any]:
        """The JSON Schema of its input. An agent that takes anything is given text."""
        return {"type": "string"} if self._takes in (Any, str) else codec_for(self._takes).schema()

    def to_mermaid(self) -> str:
        """A Mermaid flowchart of its sub-agents and tools, or of its nodes."""
        from bide.mermaid import draw

        return draw(self)

    def copy(self, **changes: Any) -> Self:
        """The same agent with another `description`, `middleware`, `output_key` or `hand_over_to`."""
        if unknown := changes.keys() - {"description", "middleware", "output_key", "hand_over_to"}:
            raise UsageError(f"A copy of {self!r} can't have another {min(unknown)}.")
        other = copy.copy(self)
        vars(other).update(changes, _tree=self._tree | {self.name: other})
        other.middleware = checked(other.middleware)
        return other

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.name!r})"

    def _check_as_root(self) -> None:
        """Only a whole tree can show that a name in it is wrong."""
        for agent in self._tree.values():
            if agent.hand_over_to and agent.hand_over_to not in self._tree:
                raise UsageError(f"{agent.name!r} hands over to {agent.hand_over_to!r}, which is not in its tree.")

    def _everyone(self) -> "Iterator[BaseAgent]":
        """The agents of its tree, and those that they have as tools or in nodes."""
        for agent in self._tree.values():
            yield agent
            for tool in getattr(agent, "tools", {}).values() if agent._transfers else ():
                for inner in [tool._agent] if tool._agent else tool.agents:
                    yield from inner._everyone()
            for inner in agent._in_nodes():
                yield from inner._everyone()

    def _toolsets(self) -> "list[Toolset]":
        return []

    def _in_nodes(self) -> "Iterable[BaseAgent]":
        """The agents that its nodes run, if it is a graph."""
        return ()

    def _node_paths(self) -> Iterable[str]:
        return ()

    def _check_node(self, step: Step) -> None:
        """Raise if an unfinished run can't go on with this step of its own."""
        raise missing(f"the node {step.name!r}", self.name)

    def _codec_of_shape(self, shape: Any) -> Codec:
        return PLAIN

    def _types(self) -> list[Any]:
        """The annotations of all that it may take or give."""
        return [self._takes, getattr(self, "output_type", self._gives)]

    @property
    def _gives(self) -> Any:
        """The type of its output."""
        return annotation_of(self.run, "return")

    @cached_property
    def _output_codec(self) -> Codec:
        return codec_for(self._gives)

    @cached_property
    def _takes(self) -> Any:
        """The type of its input."""
        parameters = list(inspect.signature(self.run).parameters)
        if len(parameters) < 2 or getattr(self.run, "__func__", None) is BaseAgent.run:
            raise UsageError(f"{type(self).__name__} needs an `async def run(self, ctx, input)`.")
        return self.input_type or annotation_of(self.run, parameters[1])

    def _store_input(self, value: Any) -> Input:
        """Check an input that is meant for this agent, before anything is stored."""
        name = f"The input of {self.name!r}"
        items = list(value) if isinstance(value, list | tuple) else [value]
        # A model would read a path's name or base64, and never see the file.
        files = (bytes, bytearray, os.PathLike) if self._takes in (Any, str) else ()
        if any(isinstance(item, (Block, *files)) for item in items):
            items = [Message.user(*items)]
        if items and all(isinstance(item, Message) for item in items):
            self._check_takes_messages()
            return Input(messages=with_call_ids(items))
        if self._takes is Any or (self._takes is str and type(value) is str):
            return Input(Raw(PLAIN.dump(value, name) if self._speaks or type(value) is str else to_json(value, name)))
        codec = codec_for(self._takes)
        # Text, as from a command line, may be the JSON of the type.
        for raw in (to_json(value, name), *([value.encode()] if type(value) is str and value[:1] in "{[" else [])):
            try:
                loaded = codec.load(raw)
                return Input(Raw(codec.dump(value if isinstance(value, type(loaded)) else loaded, name)))
            except ValueError as error:
                problem = describe(error)
        raise self._unfit(problem)

    def _input_value(self, input: Input) -> Any:
        """The input as middleware sees it."""
        return BaseAgent._load_input(self, input)

    def _load_input(self, input: Input) -> Any:
        if input.messages:
            self._check_takes_messages()
            return input.as_json() if self._takes is str else list(input.messages)
        try:
            return codec_for(self._takes).load(input.value)
        except ValueError as error:
            raise self._unfit(describe(error)) from None

    def _check_takes_messages(self) -> None:
        if self._takes not in (Any, object, str, list[Message], Sequence[Message]):
            raise self._unfit("it is messages")

    def _unfit(self, problem: str) -> UsageError:
        wanted = getattr(self._takes, "__name__", self._takes)
        return UsageError(f"The input of {self.name!r} doesn't fit {wanted}: {problem}")


def missing(what: str, owner: str) -> ReplayMismatch:
    return ReplayMismatch(
        f"The run needs {what}, which {owner!r} no longer has. Put it back under that name "
        "until the run has ended, or abandon the run."
    )


@dataclass(frozen=True, slots=True)
class Seat:
    """An agent's place in a tree. Agents don't know their parents, so that one can be part of several trees."""

    agent: BaseAgent
    parent: "Seat | None" = None

    def children(self) -> "Iterator[Seat]":
        return (Seat(child, self) for child in self.agent.sub_agents)

    def targets(self) -> "dict[str, Seat]":
        """Whom this agent may transfer to."""
        seats = list(self.children())
        if self.parent and self.parent.agent._transfers:
            seats += [self.parent] if self.agent._to_parent else []
            seats += self.parent.children() if self.agent._to_peers else []
        return {seat.agent.name: seat for seat in seats if seat.agent is not self.agent}

    def target(self, name: str) -> "Seat":
        if name not in (targets := self.targets()):
            choices = ", ".join(targets) or "none"
            raise UsageError(f"{self.agent.name!r} can't transfer to {name!r}. Its targets are: {choices}.")
        return targets[name]

    def find(self, name: str) -> "Seat | None":
        """The seat of any agent in the same tree."""
        if name not in self.agent._tree:
            return self.parent.find(name) if self.parent else None
        seat = self
        while seat.agent.name != name:
            seat = next(child for child in seat.children() if name in child.agent._tree)
        return seat

    def codec_of(self, source: Any) -> Codec:
        if isinstance(source, dict):
            return _Outputs({key: self.codec_of(part) for key, part in source.items()})
        if not (seat := self.find(source if isinstance(source, str) else source[0])):
            return PLAIN
        return seat.agent._output_codec if isinstance(source, str) else seat.agent._codec_of_shape(source[1])


class _Outputs:
    """A dict of outputs, each of its own type."""

    def __init__(self, codecs: dict[str, Codec]) -> None:
        self._codecs = codecs

    def dump(self, value: Any, name: str) -> bytes:
        return encode({key: Raw(self._codecs.get(key, PLAIN).dump(item, name)) for key, item in value.items()})

    def load(self, raw: bytes | Raw) -> Any:
        parts = msgspec.json.decode(raw, type=dict[str, Raw])
        return {key: self._codecs.get(key, PLAIN).load(part) for key, part in parts.items()}

    def schema(self) -> dict[str, Any]:
        return {"type": "object"}
