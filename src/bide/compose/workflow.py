"""A graph without cycles, in which each node declares where the fields of its input come from."""

import graphlib
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Self, Unpack

from bide.agents.base import T_co
from bide.compose import checks
from bide.compose.annotations import Path, field_type, fields_of, name_of
from bide.compose.builder import Builder, Routes, Targets
from bide.compose.expected import expected
from bide.compose.fitting import can_fit
from bide.compose.nodes import NodeOptions, make_node
from bide.compose.parts import END, START, Edge, Node, Piece, shown
from bide.compose.plan import Place, Plan
from bide.errors import InvalidGraph
from bide.functions import is_async

Field = str | Path


@dataclass(frozen=True, slots=True)
class From:
    """The output of a node or of START, or one field of it.

    Attributes:
        field: A dotted path such as `"customer.name"`, or a tuple of keys and indexes.
        extract: A function of that value, whose result is passed on in its place.
        data_only: It doesn't make its reader run. Another path must lead from `node` to the reader.
    """

    node: str
    field: Field = ()
    extract: Callable[[Any], Any] | None = None
    data_only: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.node, str):
            raise InvalidGraph(f"From takes the name of a node, not {self.node!r:.100}.")
        if not (self.extract is None or (callable(self.extract) and not is_async(self.extract))):
            raise InvalidGraph(f"What extracts from {shown(self.node)} must be a function, and not async.")


Inputs = From | Mapping[Any, Any] | None


class Workflow(Builder[T_co]):
    """Each node declares its inputs, and runs when they are there. It has no cycles."""

    _has_output = False

    def add_node(
        self, name: str, node: Any, inputs: Inputs = None, *, after: Sequence[str] = (), **options: Unpack[NodeOptions]
    ) -> Self:
        """`inputs` is one `From`, or a dict by field of the node's input: a `From`, or else a constant.

        It also waits for the nodes in `after`, without their data.
        """
        if unused := {"input_key", "output_key", "merge"} & options.keys():
            raise InvalidGraph(f"A workflow maps fields with inputs=, so {name!r} can't have {min(unused)}.")
        edges, constants = self._wiring(name, inputs, after)
        self._add_node(name, node, options, constants)
        self._edges |= edges
        return self

    def set_output(self, inputs: Inputs, *, after: Sequence[str] = ()) -> Self:
        """Declare the workflow's output, as `add_node` does a node's input."""
        if self._has_output:
            raise InvalidGraph(f"The output of {self.name!r} is set already.")
        edges, constants = self._wiring(END, inputs, after)
        self._end = make_node(END, self._end.work, {"input_type": self._end.takes.annotation}, constants)
        self._has_output = True
        self._edges |= edges
        return self

    def add_branch(
        self, source: str, condition: Callable[..., Any], targets: Routes, *, default: Targets | None = None
    ) -> Self:
        """As in a `Graph`, but it only chooses who runs. The targets declare their own inputs."""
        self._add_branch(source, condition, targets, default, ())
        return self

    def _wiring(
        self, name: str, inputs: Inputs, after: Sequence[str]
    ) -> tuple[dict[tuple[str, str, bool], Edge], dict[Path, Any] | None]:
        if not isinstance(inputs, From | Mapping | None) or isinstance(after, str):
            raise InvalidGraph(f"The inputs of {shown(name)} are a From or a dict by field, and `after` is a list.")
        fields = [(_path(key), value) for key, value in inputs.items()] if isinstance(inputs, Mapping) else []
        _check_apart(name, [path for path, _ in fields])
        pieces: dict[str, list[Piece]] = {source: [] for source in after}
        waking = set(after)
        for path, value in [((), inputs)] if isinstance(inputs, From) else fields:
            if isinstance(value, From):
                pieces.setdefault(value.node, []).append(Piece(_path(value.field), path, value.extract))
                waking.update([] if value.data_only else [value.node])
        for source in pieces:
            self._check_ends(source, name)
        edges = {(s, name, False): Edge(s, name, tuple(each), wakes=s in waking) for s, each in pieces.items()}
        constants = {path: _constant(name, path, value) for path, value in fields if not isinstance(value, From)}
        return edges, constants if isinstance(inputs, Mapping) else None

    def _all_edges(self) -> list[Edge]:
        if not self._has_output:
            raise InvalidGraph(f"{self.name!r} has no output. Call set_output.")
        fed = {edge.target for edge in self._edges.values()}
        return [*self._edges.values(), *(Edge(START, name, ()) for name in (*self._nodes, END) if name not in fed)]

    def _finish(self, plan: Plan) -> None:
        if plan.cycles:
            raise InvalidGraph(
                f"The workflow {self.name!r} has the cycle {checks.cycle_among(plan.links)}. Use a Graph."
            )
        _settle_waking(plan)
        for place in plan.places.values():
            _check_constants(place.node)
            if place is not plan.start:
                _check_filled(place)


def _settle_waking(plan: Plan) -> None:
    """A branch's target runs if it is picked, or reached from another target. Its other inputs only bring data."""
    # Sets of nodes, as bits: those that can make a node run, and those that can do so through a branch.
    ancestors: dict[Place, int] = {}
    choosers: dict[Place, int] = {}
    sources = {place: [link.source for link in place.incoming] for place in plan.places.values()}
    for place in graphlib.TopologicalSorter(sources).static_order():
        before = chosen_by = picked_by = 0
        for link in place.incoming:
            if link.wakes:
                before |= ancestors[link.source] | 1 << link.source.number
                chosen_by |= choosers[link.source]
                picked_by |= link.conditional << link.source.number
        ancestors[place], choosers[place] = before, chosen_by | picked_by
        for link in place.incoming:
            if not (link.wakes or before >> link.source.number & 1):
                raise InvalidGraph(
                    f"{shown(place.node.name)} takes data only from {shown(link.source.node.name)}, but no other "
                    "path leads from that to it."
                )
            if picked_by and place is not plan.end and not (link.conditional or choosers[link.source] & picked_by):
                link.wakes = False


def _path(field: Field) -> Path:
    if isinstance(field, str) and all(parts := field.split(".")):
        return tuple(parts)
    if isinstance(field, tuple) and all(isinstance(key, str | int) for key in field):
        return field
    raise InvalidGraph(f"A field is a dotted path such as 'customer.name', or a tuple of keys, not {field!r:.100}.")


def _dotted(path: Path) -> str:
    return repr(".".join(map(str, path)))


def _check_apart(name: str, paths: list[Path]) -> None:
    seen: set[Path] = set()
    for path in sorted(paths, key=len):
        if overlap := [path[:end] for end in range(len(path) + 1) if path[:end] in seen]:
            raise InvalidGraph(f"The inputs {_dotted(overlap[0])} and {_dotted(path)} of {shown(name)} overlap.")
        seen.add(path)


def _constant(name: str, path: Path, value: Any) -> Any:
    """A copy that later changes don't reach."""
    if _holds_from(value):
        raise InvalidGraph(f"{shown(name)} has a From inside {_dotted(path)}. Use a dotted key for each field.")
    try:
        return deepcopy(value)
    except Exception as error:
        raise InvalidGraph(
            f"The constant {_dotted(path)} of {shown(name)} can't be copied: {error}. Pass it in deps."
        ) from None


def _holds_from(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_holds_from, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, From)


def _check_constants(node: Node) -> None:
    for path, value in (node.constants or {}).items():
        try:
            wanted = field_type(node.takes.annotation, path, reading=False)
        except LookupError as error:
            raise InvalidGraph(
                f"{shown(node.name)} can't take the constant {_dotted(path)}: {error.args[0]}."
            ) from None
        try:
            expected(wanted).check(deepcopy(value))
        except ValueError:
            raise InvalidGraph(
                f"The field {_dotted(path)} of {shown(node.name)} takes {name_of(wanted)}, not {value!r:.100}."
            ) from None


def _check_filled(place: Place) -> None:
    node, takes = place.node, place.node.takes.annotation
    paths = [*(node.constants or ()), *(piece.put for link in place.incoming for piece in link.pieces)]
    if node.constants is None:
        if not (paths or node.work.takes_stream or can_fit(None, takes)):
            raise InvalidGraph(f"{shown(node.name)} takes {name_of(takes)}, but has no inputs.")
    elif () not in paths:
        keys = {path[0] for path in paths}
        for name, field in (fields_of(takes) or {}).items():
            if field.required and keys.isdisjoint((name, *field.aliases)):
                raise InvalidGraph(f"{shown(node.name)} needs the field {name!r}, which none of its inputs fills.")
