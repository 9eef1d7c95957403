"""A graph without cycles, in which each node declares where the fields of its input come from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Self, Unpack

from bide.agents.base import T_co
from bide.compose import checks
from bide.compose.annotations import Path, can_fit, field_type, name_of
from bide.compose.builder import Builder, Routes, Targets
from bide.compose.nodes import NodeOptions
from bide.compose.parts import END, START, Edge, Piece, shown
from bide.compose.plan import Link, Place, Plan
from bide.errors import InvalidGraph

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


Inputs = From | Mapping[Any, Any] | None


class Workflow(Builder[T_co]):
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
        if any(target == END and not conditional for _, target, conditional in self._edges):
            raise InvalidGraph(f"The output of {self.name!r} is set already.")
        edges, constants = self._wiring(END, inputs, after)
        self._end = replace(self._end, constants=constants)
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
        constants = {path: deepcopy(value) for path, value in fields if not isinstance(value, From)}
        for path, value in constants.items():
            if isinstance(value, Mapping) and any(isinstance(item, From) for item in value.values()):
                raise InvalidGraph(f"{shown(name)} has a From inside {_dotted(path)}. Use a dotted key for each field.")
        return edges, constants if isinstance(inputs, Mapping) else None

    def _all_edges(self) -> list[Edge]:
        edges = list(self._edges.values())
        fed = {edge.target for edge in edges}
        if END not in fed:
            raise InvalidGraph(f"{self.name!r} has no output. Call set_output.")
        return edges + [Edge(START, name, ()) for name in self._nodes if name not in fed]

    def _finish(self, plan: Plan) -> None:
        if plan.cycles:
            raise InvalidGraph(
                f"The workflow {self.name!r} has the cycle {checks.cycle_among(plan.links)}. Use a Graph."
            )
        for link in plan.links:
            if not link.wakes and not any(each.source is link.source for each in _links_before(link.target)):
                raise InvalidGraph(
                    f"{shown(link.target.node.name)} takes data only from {shown(link.source.node.name)}, but no other "
                    "path leads from that to it."
                )
        for link in [link for place in plan.places.values() if place is not plan.end for link in _mere_data(place)]:
            link.wakes = False
        for place in plan.places.values():
            _check_constants(place.node.name, place.node.constants or {}, checks.declared(place.node)[0])


def _mere_data(place: Place) -> Iterator[Link]:
    """A branch's target runs if it is picked, or reached from another target. Its other inputs only bring data."""
    choosers = {link.source for link in place.incoming if link.conditional}
    for link in place.incoming if choosers else ():
        before = () if link.source in choosers else _links_before(link.source)
        if not link.conditional and not any(each.conditional and each.source in choosers for each in before):
            yield link


def _links_before(place: Place) -> Iterator[Link]:
    """The links that can make a node or its ancestors run, the nearest first."""
    seen, waiting = {place}, [place]
    for each in waiting:
        for link in each.incoming:
            if link.wakes:
                yield link
                if link.source not in seen:
                    seen.add(link.source)
                    waiting.append(link.source)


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


def _check_constants(name: str, constants: Mapping[Path, Any], takes: Any) -> None:
    for path, value in constants.items():
        try:
            wanted = field_type(takes, path, reading=False)
        except LookupError as error:
            raise InvalidGraph(f"{shown(name)} can't take the constant {_dotted(path)}: {error.args[0]}.") from None
        if not can_fit(type(value), wanted):
            raise InvalidGraph(
                f"The field {_dotted(path)} of {shown(name)} takes {name_of(wanted)}, not {value!r:.100}."
            )
