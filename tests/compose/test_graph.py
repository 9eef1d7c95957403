"""Edges, branches, fan-out and fan-in."""

import asyncio
import enum
import random

import pytest

from bide import Agent, Context, Runner, Settings, tool
from bide.compose import END, START, Graph, InvalidInput, InvalidRoute, Join, NoOutput, Passthrough
from bide.templates import PromptTemplate
from bide.testing import ScriptedModel
from tests.compose.wires import returns, same, wired, yield_turns
from tests.support import custom, scripted


async def test_each_kind_of_node():
    @tool
    def shout(text: str) -> str:
        return text.upper()

    class Retriever:
        async def retrieve(self, query: str) -> list[str]:
            return [query, "doc"]

    graph = wired(
        "START prompt model shout through agent find inner END",
        prompt=PromptTemplate("Say {word}"),
        model=ScriptedModel(lambda request: request.messages[-1].text + "!"),
        shout=shout,
        through=Passthrough(),
        agent=scripted(lambda request: f"<{request.messages[-1].text}>"),
        find=Retriever(),
        inner=wired("START join END", join="+".join),
    )
    assert await graph.compile().invoke({"word": "hi"}) == "<SAY HI!>+doc"


async def test_a_graph_may_have_no_nodes():
    assert await wired("START END").compile().invoke({"a": 1}) == {"a": 1}


async def test_changing_a_builder_leaves_what_it_compiled():
    routes, inner = {"go": ["inner"]}, wired("START a END", a=returns({"a": 1}))
    graph = wired("inner END", inner=inner).add_branch(START, lambda _: "go", routes)
    flow = graph.compile()
    routes["go"].append("nowhere")
    wired("START b END", inner, b=returns({"b": 2}))
    wired("c END", graph, c=returns({"c": 3})).add_branch(START, lambda _: "c", ["c"])
    assert await flow.invoke(None) == {"a": 1}
    assert await graph.compile().invoke(None) == {"a": 1, "c": 3}


async def test_one_flow_runs_many_times_at_once():
    barrier = asyncio.Barrier(20)

    async def meet(n: int) -> int:
        await barrier.wait()
        return n

    graph = wired("START meet, half END", meet=meet, half=lambda n: n // 2)
    flow = graph.add_branch("meet", lambda n: END if n % 2 else "half", ["half", END]).compile()
    assert await asyncio.gather(*map(flow.invoke, range(20))) == [n if n % 2 else n // 2 for n in range(20)]


async def test_an_error_names_the_path_of_its_node():
    flow = wired("START review END", review=wired("START judge END", judge=lambda n: 1 / n)).compile()
    with pytest.raises(ZeroDivisionError, match="g/review/judge"):
        await flow.invoke(0)


async def test_names_may_be_members_of_an_enum():
    class Step(enum.StrEnum):
        ASK = "ask"
        PAY = "pay"

    graph = Graph("g").add_node(Step.ASK, same).add_node(Step.PAY, same, output_key=Step.PAY).add_node("all", Join())
    graph.add_edge(START, Step.ASK).add_branch(Step.ASK, lambda _: Step.PAY, [Step.PAY])
    output = await wired("ask all, pay all END", graph).compile().invoke(1)
    assert output == {"ask": 1, "pay": 1}
    assert set(map(type, output)) == {str}


async def test_names_with_the_signs_of_an_address_stay_apart():
    names = ["a", "a:0", "a:0#branch", "a/b", "a:0#after", "?confirm", "中 文"]
    graph = Graph("g")
    for name in names:
        graph.add_node(name, returns({name: 1})).add_edge(START, name).add_branch(name, lambda _: END, [END])
    assert list(await graph.compile().invoke(None)) == names


async def test_paths_of_one_and_three_nodes_meet_once():
    seen = []
    graph = wired(
        "START short meet, START a b c meet END",
        short=returns({"short": 1}),
        a=returns({"long": 3}),
        b=same,
        c=same,
        meet=lambda both: seen.append(both) or "met",
    )
    assert await graph.compile().invoke(None) == "met"
    assert seen == [{"short": 1, "long": 3}]


@pytest.mark.parametrize("side", ["left", "right"])
async def test_a_join_runs_with_the_side_that_was_picked(side):
    graph = wired("left join, right far join after END", left=same, right=same, far=same, join=Join(), after=list)
    graph.add_branch(START, same, ["left", "right"])
    assert await graph.compile().invoke(side) == ["left" if side == "left" else "far"]


async def test_a_node_does_not_wait_for_unrelated_ones():
    reached = asyncio.Event()

    async def slow(_):
        await reached.wait()

    async def last(_):
        reached.set()

    graph = wired("START slow, START a b last END, skipped last", slow=slow, a=same, b=same, skipped=same, last=last)
    await graph.add_branch("a", lambda _: [], ["skipped"]).compile().invoke(None)


async def test_a_run_waits_for_a_node_that_leads_nowhere():
    done = []

    async def log(value):
        await yield_turns(50)
        done.append(value)

    assert await wired("START END, START log", log=log).compile().invoke(1) == 1
    assert done == [1]


async def test_no_value_at_the_end_is_an_error_but_none_is_a_value():
    flow = wired("a END", a=returns(None), side=same).add_branch(START, same, ["a", "side"]).compile()
    assert await flow.invoke("a") is None
    with pytest.raises(NoOutput, match="'g'"):
        await flow.invoke("side")


def three_ways() -> Graph:
    return wired("a all, b all, c all END", a=returns(1), b=returns(2), c=returns(3), all=Join())


@pytest.mark.parametrize("picked", [["c", "a"], ("a", "c"), {"a", "c"}, ["a", "c", "a"]])
async def test_a_branch_picks_several(picked):
    flow = three_ways().add_branch(START, lambda _: picked, ["a", "b", "c"]).compile()
    assert list((await flow.invoke(None)).items()) == [("a", 1), ("c", 3)]


@pytest.mark.parametrize("picked", ["d", "all", END, None, {"a": 1}, ["a", "d"]])
async def test_picking_anything_else_is_an_error(picked):
    flow = three_ways().add_branch(START, lambda _: picked, ["a", "b", "c"]).compile()
    with pytest.raises(InvalidRoute, match=r"after START.*'a', 'b', 'c'"):
        await flow.invoke(None)


async def test_a_node_that_any_branch_picks_runs_once():
    graph = three_ways().add_branch(START, lambda _: "a", ["a", "b"]).add_branch(START, same, ["a", "b", "c"])
    assert await graph.compile().invoke("b") == {"a": 1, "b": 2}
    assert await graph.compile().invoke("a") == {"a": 1}


@pytest.mark.parametrize(("route", "ran"), [(True, "a"), (7, "bc"), ("other", "c"), (None, "c"), ([True, 0], "ac")])
async def test_routes_and_a_default(route, ran):
    flow = three_ways().add_branch(START, same, {True: "a", 7: ["b", "c"]}, default="c").compile()
    assert "".join(await flow.invoke(route)) == ran


async def test_a_set_of_targets_has_one_order_in_every_process():
    names = set("abcdefgh")
    graph = Graph("g").add_node("all", list, merge=list).add_edge("all", END)
    for name in sorted(names):
        graph.add_node(name, returns(name)).add_edge(name, "all")
    graph.add_branch(START, lambda _: names, names)
    assert await graph.compile().invoke(None) == sorted(names)


async def test_a_key_that_two_nodes_set_is_an_error():
    flow = wired("START a END, START b END", a=returns({"k": 1}), b=returns({"k": 1})).compile()
    with pytest.raises(InvalidInput, match="both 'a' and 'b' set the key 'k'"):
        await flow.invoke(None)


async def test_other_values_need_a_merge_which_gets_them_in_the_order_of_edges():
    async def slow(_):
        await yield_turns(20)
        return 1

    paths, nodes = "START b, START a all END, b all", {"b": returns(2), "a": slow}
    with pytest.raises(InvalidInput, match=r"'all'.*merge function"):
        await wired(paths, **nodes, all=same).compile().invoke(None)
    assert await wired(paths, **nodes, all=(same, {"merge": tuple})).compile().invoke(None) == (1, 2)


async def test_input_and_output_keys():
    graph = wired(
        "START a END, START b END",
        a=(str.upper, {"input_key": "name", "output_key": "loud"}),
        b=(len, {"output_key": "size"}),
    )
    assert await graph.compile().invoke({"name": "x", "age": 1}) == {"loud": "X", "size": 2}
    with pytest.raises(InvalidInput, match=r"'a'.*no 'name'"):
        await graph.compile().invoke({"age": 1})


async def test_settings_reach_all_models_one_node_or_one_in_a_subgraph():
    first, second, inner = ScriptedModel("a"), ScriptedModel("b"), ScriptedModel("c")
    graph = wired("START first judge sub END", first=first, judge=second, sub=wired("START judge END", judge=inner))
    settings = {"*": Settings(temperature=0.1), "judge": Settings(temperature=0.2), "sub/judge": Settings(top_p=0.5)}
    await graph.compile().invoke("hi", settings=settings)
    used = [model.requests[0].settings for model in (first, second, inner)]
    assert [(each.temperature, each.top_p) for each in used] == [(0.1, None), (0.2, None), (0.2, 0.5)]


async def test_nodes_subgraphs_and_agents_share_the_state():
    def mark(name):
        async def node(ctx: Context, input):
            ctx.state["trail"] = ctx.state["trail"] + name
            return input

        return node

    agent = Agent("reader", model=(model := ScriptedModel("ok")), instruction="Trail: {trail}")
    graph = wired(
        "START a sub custom agent END",
        a=mark("a"),
        sub=wired("START b END", b=mark("b")),
        custom=custom(mark("c")),
        agent=agent,
    )
    result = await Runner(graph.compile(), store="memory").run("hi", state={"trail": ">"})
    assert result.state == {"trail": ">abc"}
    assert model.requests[0].messages[0].text == "Trail: >abc"


@pytest.mark.parametrize("seed", range(8))
async def test_random_graphs_run_what_a_walk_in_order_would(seed):
    rng = random.Random(seed)
    for _ in range(15):
        await check_random_graph(rng)


async def check_random_graph(rng: random.Random) -> None:
    names = [START, *(f"n{n}" for n in range(rng.randint(1, 12))), END]
    graph, calls, inputs = Graph("g"), [], {START: None}

    def node(name):
        async def run(input):
            await yield_turns(rng.randrange(6))
            calls.append((name, input))
            return {name: 1}

        return run

    sources = {name: rng.sample(names[:n], min(n, rng.randint(1, 3))) for n, name in enumerate(names)}
    taken = set()
    for name in names[:-1]:
        if name != START:
            graph.add_node(name, node(name))
        targets = [target for target in names if name in sources[target]]
        choices = [target for target in targets if rng.random() < 0.5]
        picks = [target for target in choices if rng.random() < 0.5]
        if choices:
            graph.add_branch(name, returns(picks), choices)
        for target in targets:
            if target not in choices:
                graph.add_edge(name, target)
        taken |= {(name, target) for target in targets if target in picks or target not in choices}
    for name in names[1:]:
        if input := {source: 1 for source in sources[name] if source in inputs and (source, name) in taken}:
            inputs[name] = input
    try:
        calls.append((END, await graph.compile(max_concurrency=rng.choice([None, 1, 2])).invoke({START: 1})))
    except NoOutput:
        assert END not in inputs
    assert dict(calls, **{START: None}) == inputs
    assert len(calls) == len(inputs) - 1
