"""Ten thousand nodes need no recursion, and each costs about what it does among a hundred."""

import sys
from collections.abc import Callable

import pytest

from bide.compose import END, START, Chain, From, Graph, Join, Workflow
from tests.compose.wires import same


async def add_one(n):
    return n + 1


def line(size: int, last: str | None = END) -> Graph:
    graph = Graph("g")
    for n in range(size):
        graph.add_node(f"n{n}", add_one).add_edge(f"n{n - 1}" if n else START, f"n{n}")
    return graph.add_edge(f"n{size - 1}", last) if last else graph


def fan(size: int, into: str, **options) -> Graph:
    graph = Graph("g")
    for n in range(size):
        graph.add_node(f"n{n}", add_one, output_key=f"n{n}" if into == END else None)
        graph.add_edge(START, f"n{n}").add_edge(f"n{n}", into)
    return graph if into == END else graph.add_node(into, **options).add_edge(into, END)


def cycle(size: int) -> Graph:
    half = size // 2
    return line(half, None).add_branch(f"n{half - 1}", lambda n: END if n == size else "n0", ["n0", END])


def branches(size: int) -> Graph:
    """Each node may also give up, or go back to the first."""
    graph = Graph("g").add_edge(START, "n0")
    for n in range(size):
        after = f"n{n + 1}" if n + 1 < size else END
        graph.add_node(f"n{n}", add_one).add_branch(f"n{n}", bool, {True: after, False: END, None: "n0"})
    return graph


def chain(size: int) -> Chain:
    stages = Chain("c")
    for _ in range(size // 2):
        stages.append(add_one).branch(bool, {True: add_one, False: same})
    return stages


def workflow(size: int) -> Workflow:
    """Each node is picked by the one before it, and also reads the far-off input."""

    async def step(input):
        return input["n"] + 1

    steps = Workflow("w")
    for n in range(size):
        before = f"n{n - 1}" if n else START
        steps.add_node(f"n{n}", step, {"n": From(before), "input": From(START, data_only=n % 2 == 1)})
        steps.add_branch(before, callable, {False: f"n{n}"})
    return steps.set_output(From(f"n{size - 1}"))


SHAPES: dict[str, Callable] = {
    "line": line,
    "fan into END": lambda size: fan(size, END),
    "fan into a Join": lambda size: fan(size, "all", node=Join()),
    "fan into a merge": lambda size: fan(size, "all", node=same, merge=sum),
    "cycle": cycle,
    "branches": branches,
    "chain": chain,
    "workflow": workflow,
}


async def run(shape: str, size: int) -> None:
    output = await SHAPES[shape](size).compile().invoke(0)
    assert (sum(output.values()) if isinstance(output, dict) else output) == size


@pytest.mark.parametrize("shape", ["line", "fan into END", "fan into a Join", "fan into a merge"])
async def test_ten_thousand_nodes(shape):
    await run(shape, 10_000)


@pytest.mark.parametrize("shape", SHAPES)
async def test_the_calls_grow_as_the_nodes_do(shape):
    async def calls(size: int) -> int:
        made = 0

        def count(*_):
            nonlocal made
            made += 1

        sys.setprofile(count)
        try:
            await run(shape, size)
        finally:
            sys.setprofile(None)
        return made

    await run(shape, 2)
    assert await calls(400) < 4.2 * await calls(100)
