"""Named nodes, joined by edges and branches."""

from collections.abc import Callable
from typing import Any, Self, Unpack

from bide.agents.base import T_co
from bide.compose.builder import Builder, Routes, Targets, duplicate
from bide.compose.nodes import NodeOptions
from bide.compose.parts import WHOLE, Edge


class Graph(Builder[T_co]):
    """A node's output is the input of its successors. It may have cycles, each with a branch that can leave it."""

    def add_node(self, name: str, node: Any, **options: Unpack[NodeOptions]) -> Self:
        """`node` is a function, prompt template, model, tool, retriever, agent or graph."""
        self._add_node(name, node, options)
        return self

    def add_edge(self, source: str, target: str) -> Self:
        """Where several edges meet, the node runs once, and their dicts are merged."""
        self._check_ends(source, target)
        if (source, target, False) in self._edges or (source, target, True) in self._edges:
            raise duplicate(source, target)
        self._edges[source, target, False] = Edge(source, target)
        return self

    def add_branch(
        self, source: str, condition: Callable[..., Any], targets: Routes, *, default: Targets | None = None
    ) -> Self:
        """`condition` gets the output of `source`, and returns one or several of `targets`, which then get it too.

        If `targets` is a dict, it returns keys of that. Anything else leads to `default`, or is an error.
        """
        self._add_branch(source, condition, targets, default, WHOLE)
        return self
