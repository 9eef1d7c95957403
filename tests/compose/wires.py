"""Short ways to write graphs."""

import asyncio
from collections.abc import Callable
from itertools import pairwise
from typing import Any

from bide.compose import END, START, Graph


def wired(paths: str, graph: Graph | None = None, /, **nodes: Any) -> Graph:
    """`"START a END, a b"` has three edges. A node may be a pair, with its options."""
    graph = graph or Graph("g")
    for name, given in nodes.items():
        node, options = given if isinstance(given, tuple) else (given, {})
        graph.add_node(name, node, **options)
    for path in paths.split(","):
        for source, target in pairwise({"START": START, "END": END}.get(name, name) for name in path.split()):
            graph.add_edge(source, target)
    return graph


async def same(value):
    return value


def returns(value: Any) -> Callable[..., Any]:
    async def constant(_):
        return value

    return constant


def typed(takes: Any = Any, gives: Any = Any) -> Callable[..., Any]:
    """A function with these annotations, which returns what it gets."""

    async def node(value):
        return value

    node.__annotations__ = {"value": takes, "return": gives}
    return node


async def yield_turns(count: int) -> None:
    for _ in range(count):
        await asyncio.sleep(0)
