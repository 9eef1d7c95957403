"""Appended stages."""

import enum

import pytest

from bide import Runner
from bide.compose import Chain, InvalidGraph, InvalidInput, InvalidRoute, Map
from bide.templates import PromptTemplate
from bide.testing import ScriptedModel
from tests.compose.wires import returns, same, typed
from tests.support import events_of


def double(n: int) -> int:
    return n * 2


async def test_stages_run_in_order_and_are_named_after_what_they_do():
    chain = Chain("c").append(double).append(double).append(lambda n: n + 1).append(double, "last")
    chain.append(PromptTemplate("{n}")).append(ScriptedModel(lambda request: request.messages[0].text))
    run = Runner(chain.compile(), store="memory").run(1)
    names = [event.path[-1] for event in await events_of(run) if event.type == "node_end"]
    assert names == ["double", "double_2", "function", "last", "prompt", "model"]
    assert (await run).output.text == "10"


async def test_a_parallel_stage_gives_a_dict():
    chain = Chain("c").parallel({"twice": double, "text": str})
    assert await chain.compile().invoke(2) == {"twice": 4, "text": "2"}
    chain.parallel({"twice": lambda both: both["twice"] * 2, "keys": list})
    assert await chain.compile().invoke(2) == {"twice": 8, "keys": ["twice", "text"]}


async def test_a_branch_stage_runs_one_node_and_rejoins():
    ran = []
    chain = Chain("c").branch(lambda n: n > 0, {True: double, False: lambda n: ran.append(n) or 0}).append(str)
    assert [await chain.compile().invoke(n) for n in (2, -1)] == ["4", "0"]
    assert ran == [-1]


async def test_an_unknown_key_takes_the_default_or_is_an_error():
    nodes = {"a": returns(1), "b": returns(2)}
    assert await Chain("c").branch(same, nodes, default="b").compile().invoke("z") == 2
    with pytest.raises(InvalidRoute, match="'z'"):
        await Chain("c").branch(same, nodes).compile().invoke("z")


async def test_stages_of_several_nodes_follow_each_other():
    class Side(enum.StrEnum):
        LEFT = "left"
        RIGHT = "right"

    def side(_):
        return Side.LEFT

    inner = Chain("inner").append(double).append(double)
    chain = Chain("c").branch(side, {Side.LEFT: inner, Side.RIGHT: same}).branch(side, {"left": double, "right": same})
    chain.parallel({Side.LEFT: same, Side.RIGHT: str}).branch(len, {2: same, 3: returns(None)})
    assert await chain.compile().invoke(1) == {"left": 8, "right": "8"}


async def test_appending_after_compiling_changes_nothing():
    chain = Chain("c").append(double)
    flow = chain.compile()
    assert (await chain.append(double).compile().invoke(1), await flow.invoke(1)) == (4, 2)


async def test_a_refused_stage_leaves_nothing_behind():
    ran = []
    chain = Chain("c").parallel({"a": same, "b": same})
    with pytest.raises(InvalidGraph):
        chain.parallel({"c": ran.append, "d": 3})
    with pytest.raises(InvalidGraph):
        chain.branch(None, {"c": ran.append, "d": same})
    assert await chain.compile().invoke(1) == {"a": 1, "b": 1}
    assert not ran


async def test_a_mistyped_item_fails_only_itself():
    flow = Chain("c").append(Map(double, on_error="collect")).compile()
    for each in flow, Chain("outer").append(flow).compile():
        first, second = await each.invoke([1, "many"])
        assert (first, type(second)) == (2, InvalidInput)


MISTAKES = {
    "'c' is empty": lambda chain: chain,
    "parallel stage.* two or more": lambda chain: chain.parallel({"a": same}),
    "parallel stage.* dict": lambda chain: chain.parallel([same, same]),
    "output keys": lambda chain: chain.parallel({"a": same, "b": same}, output_key="k"),
    "branch stage.* two or more": lambda chain: chain.branch(same, {"a": same}),
    "default.* not 'z'": lambda chain: chain.branch(same, {"a": same, "b": same}, default="z"),
    "'a' is taken": lambda chain: chain.append(same, "a").append(same, "a"),
    "'str' gives str, but 'double' takes int": lambda chain: chain.append(str).append(double),
    "'b' gives str, but 'double'": lambda chain: chain.branch(same, {"a": double, "b": str}).append(double),
    "'a' can't feed 'node'": lambda chain: chain.parallel({"a": same, "b": same}).append(typed(int)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_by_name(message):
    with pytest.raises(InvalidGraph, match=message):
        MISTAKES[message](Chain("c")).compile()
