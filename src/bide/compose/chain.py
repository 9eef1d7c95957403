"""A graph that is built by appending stages."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self, Unpack

from bide.agents.base import T_co
from bide.compose.builder import Builder
from bide.compose.control import Passthrough
from bide.compose.nodes import NodeOptions, name_for
from bide.compose.parts import END, START, WHOLE, Edge
from bide.errors import InvalidGraph


class Chain(Builder[T_co]):
    """Each stage gets the output of the one before it."""

    _last: tuple[str, ...] = (START,)
    _name_uses: dict[str, int] | None = None

    def append(self, node: Any, name: str | None = None, **options: Unpack[NodeOptions]) -> Self:
        """Without `name`, the node is called after its function, tool or agent, or else after its kind."""
        self._add_stage(self._free(name_for(node)) if name is None else name, node, options)
        return self

    def parallel(self, nodes: Mapping[str, Any], **options: Unpack[NodeOptions]) -> Self:
        """Give each node the same input, and output a dict of their outputs by these keys. All get the options."""
        self._check_several(nodes, "parallel")
        if "output_key" in options:
            raise InvalidGraph("The keys of a parallel stage are its output keys.")
        with self._whole_stage() as source:
            names = []
            for key, node in nodes.items():
                self._last = (source,)
                names.append(self._free(key))
                self._add_stage(names[-1], node, {**options, "output_key": key})
            self._last = tuple(names)
        return self

    def branch(
        self,
        condition: Callable[..., Any],
        nodes: Mapping[Any, Any],
        *,
        default: Any = None,
        **options: Unpack[NodeOptions],
    ) -> Self:
        """Run the node whose key `condition` returns or, for any other key, that of `default`. All get the options."""
        self._check_several(nodes, "branch")
        if default is not None and default not in nodes:
            raise InvalidGraph(f"The default of a branch stage is one of its keys, not {default!r:.100}.")
        with self._whole_stage() as source:
            names = {}
            for key, node in nodes.items():
                names[key] = self._free(key if isinstance(key, str) else name_for(node))
                self._add_node(names[key], node, options)
            self._add_branch(source, condition, names, None if default is None else names[default], WHOLE)
            self._last = tuple(names.values())
        return self

    def _add_stage(self, name: str, node: Any, options: Mapping[str, Any]) -> None:
        self._add_node(name, node, options)
        self._edges |= {(source, name, False): Edge(source, name) for source in self._last}
        self._last = (name,)

    @contextmanager
    def _whole_stage(self) -> Iterator[str]:
        """Gives the one node that feeds a stage of several. If one of those is refused, none is added."""
        last, node_count, edge_count = self._last, len(self._nodes), len(self._edges)
        try:
            if len(last) > 1:
                self.append(Passthrough())
            yield self._last[0]
        except Exception:
            self._last = last
            for added, count in (self._nodes, node_count), (self._edges, edge_count):
                while len(added) > count:
                    added.popitem()
            raise

    def _free(self, wanted: str) -> str:
        uses = self._name_uses = self._name_uses or {}
        name = wanted
        while name in self._nodes:
            uses[wanted] = uses.get(wanted, 1) + 1
            name = f"{wanted}_{uses[wanted]}"
        return name

    def _check_several(self, nodes: Mapping[Any, Any], stage: str) -> None:
        if not isinstance(nodes, Mapping) or len(nodes) < 2:
            raise InvalidGraph(f"A {stage} stage of {self.name!r} needs a dict of two or more nodes.")

    def _all_edges(self) -> list[Edge]:
        if not self._nodes:
            raise InvalidGraph(f"The chain {self.name!r} is empty. Append a stage.")
        return [*self._edges.values(), *(Edge(source, END) for source in self._last)]
