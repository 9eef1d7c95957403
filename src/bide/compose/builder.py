"""What graphs, chains and workflows share: declared nodes, edges and branches, and compiling them."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from typing import Any, Generic

from typing_extensions import TypeForm

from bide.agents.base import T_co
from bide.compose import checks
from bide.compose.annotations import Path
from bide.compose.control import Passthrough, Subgraph
from bide.compose.flow import Flow
from bide.compose.function import Condition
from bide.compose.nodes import make_node
from bide.compose.parts import END, START, Branch, Edge, Nestable, Node, Piece, plain_text, shown
from bide.compose.plan import Plan
from bide.errors import InvalidGraph, UsageError
from bide.values import check_name

Targets = str | Sequence[str]
Routes = Sequence[str] | Mapping[Any, Targets]


class Builder(Nestable, Generic[T_co]):
    """
    Args:
        name: What the compiled graph is called, as an agent.
        description: What it is for, as a model reads it when the graph is a tool or a sub-agent.
        input_type: The type of its input. The default is what its first nodes take.
        output_type: The type of its output. The default is what its last node gives.
    """

    def __init__(
        self,
        name: str,
        *,
        description: str = "",
        input_type: Any = Any,
        output_type: TypeForm[T_co] = Any,
    ) -> None:
        check_name(name, "A graph's name")
        self.name, self.description = plain_text(name), description
        self._start = make_node(START, Passthrough(), {"input_type": input_type, "output_type": input_type})
        self._end = make_node(END, Passthrough(), {"input_type": output_type})
        self._nodes: dict[str, Node] = {}
        self._edges: dict[tuple[str, str, bool], Edge] = {}
        self._branches: dict[str, list[Branch]] = {}

    def compile(self, *, max_steps: int = 100, max_concurrency: int | None = None) -> Flow[T_co]:
        """Check the wiring and the types, and make a graph that later changes to this one don't reach.

        Args:
            max_steps: The most passes through any one cycle in a run.
            max_concurrency: The most nodes that run at once.
        """
        limits = (max_steps, 1 if max_concurrency is None else max_concurrency)
        if not all(type(limit) is int and limit > 0 for limit in limits):
            raise InvalidGraph("max_steps and max_concurrency must be whole numbers above 0.")
        nodes, edges = [self._start, *self._nodes.values(), self._end], self._all_edges()
        for edge in edges:
            for name in edge.source, edge.target:
                if name not in self._nodes and name not in (START, END):
                    raise InvalidGraph(
                        f"The edge {shown(edge.source)} → {shown(edge.target)} of {self.name!r} names {name!r}, "
                        "which is no node."
                    )
        plan = Plan(self.name, nodes, edges, self._branches, max_steps, max_concurrency)
        self._finish(plan)
        gives = checks.check(plan)
        takes = [
            link.target.node.takes.annotation if checks.is_direct(link) else Any
            for link in plan.start.outgoing
            if link.pieces
        ]
        given = [gives[link.source] if checks.is_direct(link) else Any for link in plan.end.incoming if link.pieces]
        subgraph = Subgraph(plan, _agreed(self._start, takes), _agreed(self._end, given))
        return Flow(subgraph, self.description)

    def to_mermaid(self) -> str:
        """A Mermaid flowchart of the graph as it would be compiled now."""
        return self.compile().to_mermaid()

    def _as_work(self) -> Subgraph:
        return self.compile()._as_work()

    def _all_edges(self) -> list[Edge]:
        return list(self._edges.values())

    def _finish(self, plan: Plan) -> None:
        """Whatever else this kind of graph must settle or check."""

    def _add_node(
        self, name: str, given: Any, options: Mapping[str, Any], constants: Mapping[Path, Any] | None = None
    ) -> None:
        check_name(name, "A node's name")
        if name in (START, END) or name in self._nodes:
            why = "is reserved" if name in (START, END) else f"is taken in {self.name!r}"
            raise InvalidGraph(f"The node name {name!r} {why}. Choose another.")
        name = plain_text(name)
        self._nodes[name] = make_node(name, given, options, constants)

    def _check_ends(self, source: str, target: str) -> None:
        if not (isinstance(source, str) and isinstance(target, str)):
            raise InvalidGraph(f"An edge joins the names of two nodes, not {source!r:.100} and {target!r:.100}.")
        if target == START or source == END:
            raise InvalidGraph(
                f"There can be no edge {shown(source)} → {shown(target)}: none enters START or leaves END."
            )

    def _add_branch(
        self,
        source: str,
        condition: Callable[..., Any],
        routes: Routes,
        default: Targets | None,
        pieces: tuple[Piece, ...],
    ) -> None:
        where = f"The branch after {shown(source)}"
        if isinstance(routes, str) or not isinstance(routes, Iterable) or not callable(condition):
            raise InvalidGraph(f"{where} needs a function, then a list of its targets or a dict of them by route.")
        named: Mapping[Hashable, Targets] = (
            routes if isinstance(routes, Mapping) else {name: name for name in _names(routes, where)}
        )
        try:
            node = make_node(source, Condition(condition), {"output_type": Any})
        except UsageError as error:
            raise InvalidGraph(f"{where} can't be made: {str(error).rstrip('.')}.") from None
        by_route = {route: _names(targets, where) for route, targets in named.items()}
        branch = Branch(node, by_route, None if default is None else _names(default, where))
        if not branch.targets:
            raise InvalidGraph(f"{where} has no targets.")
        if default is not None and any(other.default is not None for other in self._branches.get(source, ())):
            raise InvalidGraph(f"{shown(source)} has two default routes. Keep one.")
        for target in branch.targets:
            self._check_ends(source, target)
            if pieces and (source, target, False) in self._edges:
                raise duplicate(source, target)
        for target in branch.targets:
            self._edges[source, target, True] = Edge(source, target, pieces, conditional=True)
        self._branches.setdefault(source, []).append(branch)


def duplicate(source: str, target: str) -> InvalidGraph:
    return InvalidGraph(f"There are two edges {shown(source)} → {shown(target)}. Keep one.")


def _names(targets: Any, where: str) -> tuple[str, ...]:
    names = list(targets) if isinstance(targets, Iterable) and not isinstance(targets, str) else [targets]
    if odd := [name for name in names if not isinstance(name, str)]:
        raise InvalidGraph(f"{where} leads to {odd[0]!r:.100}, which is not the name of a node.")
    # The order of edges is that of a merge, so it must be the same in every process.
    return tuple(map(plain_text, sorted(names) if isinstance(targets, Set) else names))


def _agreed(terminal: Node, inferred: list[Any]) -> Any:
    """The type that was declared for START or END, or else the one that all its neighbours have."""
    if terminal.takes.annotation is not Any or not inferred:
        return terminal.takes.annotation
    return inferred[0] if all(each == inferred[0] for each in inferred) else Any
