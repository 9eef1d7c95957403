"""Nodes that only steer values: they pass them on, gather them, ask for them, or run other nodes."""

from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from typing import Any

from msgspec import Raw

from bide.agents.base import BaseAgent, missing
from bide.agents.payloads import NODE_ENTRY, NodeEntry, Packed
from bide.compose.calling import Call, run_node
from bide.compose.expected import list_of
from bide.compose.inflow import Inflow
from bide.compose.parts import Node, Work
from bide.compose.plan import Plan
from bide.compose.streams import CLOSED
from bide.compose.traversal import traverse
from bide.engine import steps
from bide.engine.execution import Pause
from bide.engine.journal import Step
from bide.values import digest, encode


class Passthrough(Work):
    """Outputs its input, chunk by chunk if that is a stream."""

    kind = name = "passthrough"
    takes_stream = gives_stream = True

    async def run(self, call: Call) -> Any:
        return await call.inflow.relay(call.outlet)


class Join(Passthrough):
    """Outputs a dict of its predecessors' outputs, by their names."""

    kind = name = "join"
    gives = dict[str, Any]


class Ask(Work):
    """Pauses to ask a person, and outputs the answer. `question` is data, or a function of the node's input."""

    kind = name = "ask"

    def __init__(self, question: Any | Callable[[Any], Any], answer: Any = Any) -> None:
        self._question, self.gives = question, answer

    async def run(self, call: Call) -> Any:
        question = self._question(call.inflow.value()) if callable(self._question) else self._question
        return call.context().interrupt(question, self.gives)


class EachItem(Work):
    kind = "map"

    def __init__(self, item: Node, concurrency: int, collect: bool) -> None:
        self.item, self._concurrency, self._collect = item, concurrency, collect
        each: Any = item.gives.annotation
        # Each item is checked alone, so that a bad one fails only itself.
        self.takes, self.gives = list_of(item.takes.annotation), list_of(each | Exception if collect else each)

    async def run(self, call: Call) -> Any:
        scope, items = call.scope, call.inflow.value()
        scope.forks = True
        run = partial(self._run_item, call, items)
        results = await steps.for_each(scope, run, len(items), self._concurrency, self._collect)
        if scope.paused:
            raise Pause
        scope.check_nothing_skipped()
        return [call.packer.unpack(each) if isinstance(each, Packed) else each for each in results]

    def _run_item(self, call: Call, items: list[Any], index: int) -> Awaitable[Packed]:
        node, packer = self.item, call.packer
        entry = Raw(encode(NodeEntry(node.work.kind, index)))
        scope = call.scope.child("node", node.name, entry, digest([items[index]]))
        inflow = Inflow(node, [(None, packer.pack(items[index], f"Item {index}"))], packer)
        return steps.committed(scope, lambda: run_node(node, call, inflow, CLOSED, scope))

    def types(self) -> Iterable[Any]:
        return self.item.types()

    def agents(self) -> Iterable[BaseAgent]:
        return self.item.work.agents()

    def paths(self) -> Iterable[str]:
        return self.item.work.paths()

    def check_child(self, step: Step) -> None:
        if step.kind == "node":
            _check_node(self.item, step, step.name)


class Subgraph(Work):
    kind = "graph"
    takes_stream = gives_stream = True

    def __init__(self, plan: Plan, takes: Any, gives: Any) -> None:
        self.plan, self.name, self.takes, self.gives = plan, plan.name, takes, gives
        self._nodes = [place.node for place in plan.places.values()]
        self._agents = [agent for node in self._nodes for agent in node.work.agents()]

    async def run(self, call: Call) -> Any:
        return await traverse(self.plan, call)

    def types(self) -> Iterable[Any]:
        conditions = [branch.condition for place in self.plan.places.values() for branch in place.branches]
        return [each for node in self._nodes + conditions for each in node.types()]

    def agents(self) -> Iterable[BaseAgent]:
        return self._agents

    def paths(self) -> Iterable[str]:
        for node in self._nodes[1:-1]:
            yield node.name
            yield from (f"{node.name}/{path}" for path in node.work.paths())

    def check_child(self, step: Step) -> None:
        """A finished node must be there too: under a new name it would run again."""
        if step.kind == "node":
            place = self.plan.places.get(step.name)
            _check_node(place.node if place else None, step, self.name)


def _check_node(node: Node | None, step: Step, owner: str) -> None:
    if node is None:
        raise missing(f"the node {step.name!r}", owner)
    if step.finished:
        return
    kind = NODE_ENTRY.load(step.started.input).kind
    if kind != node.work.kind:
        raise missing(f"the {kind} node {step.name!r}", owner)
    for child in step.children.values():
        node.work.check_child(child)
