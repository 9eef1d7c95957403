import asyncio
from dataclasses import dataclass

import pytest

from bide import Context, Runner
from bide.compose import InvalidRoute
from tests.support import answer

HEAD = "name: flow\nagent_class: Workflow\n"


def upper(text: str) -> str:
    return text.upper()


def double(text: str) -> str:
    return text * 2


def count(text: str) -> int:
    return len(text)


def same(value):
    return value


NODES = [upper, double, count, same]


async def test_nodes_are_functions_files_and_definitions(files):
    edges = """edges:
    - [START, upper, [twice.yaml, {agent_class: ToolNode, name: size, tool_code: count}], join.yaml]
    - [upper, ./writer.yaml]
    - {from_node: writer, to_node: both}
    """
    others = {
        "twice": "{agent_class: FunctionNode, name: twice, func_code: double, rerun_on_resume: true}",
        "join": "{agent_class: JoinNode, name: both}",
        "writer": "name: writer",
    }
    flow = files.load(HEAD + edges, NODES, lambda request: request.messages[-1].text + "!", **others)
    assert await flow.invoke("ab") == {"twice": "ABAB", "size": 2, "writer": "AB!"}


@pytest.mark.parametrize(
    ("route", "output"), [("no", "NO"), ("no\n", "NO\n"), ("1.0", "1.01.0"), (True, True), ("other", 5)]
)
async def test_a_route_picks_its_target_or_the_default(files, route, output):
    flow = files.load(HEAD + "edges: [[START, same, {no: upper, 1.0: double, True: END, default: count}]]", NODES)
    assert await flow.invoke(route) == output


async def test_a_route_may_be_a_field_and_lead_to_several_nodes(files):
    @dataclass
    class Ticket:
        route: str
        text: str

    registry = {"sort": lambda text: {"route": text}, "log": lambda ticket: None, "same": same, "also": same}
    edges = "edges: [[START, sort, {a: [log, same], b: [same, also]}]]"
    flow = files.load(HEAD + edges, registry)
    assert [await flow.invoke("a"), await flow.invoke("b")] == [{"route": "a"}, [{"route": "b"}] * 2]
    with pytest.raises(InvalidRoute, match="picked 'c', which is none of 'a', 'b'"):
        await flow.invoke("c")

    def sort(text: str) -> Ticket:
        return Ticket("a", text)

    assert await files.load(HEAD + edges, registry | {"sort": sort}).invoke("x") == Ticket("a", "x")


async def test_a_cycle_with_no_exit_ends_on_a_route_that_is_not_listed_and_survives_a_pause(files, store):
    def review(text: str, ctx: Context) -> dict:
        return {"route": ctx.interrupt(text), "text": text}

    edges = "edges:\n- [START, writer.yaml, review]\n- [review, {again: writer.yaml}]"
    runner = Runner(files.load(HEAD + edges, [review], "one", "two", writer="name: writer"), store=store)
    second = await answer(runner, await runner.run("Write."), "again")
    assert (await answer(runner, second, "fine")).output == {"route": "fine", "text": "two"}


async def test_a_parallel_worker_runs_on_each_item(files):
    node = "{agent_class: FunctionNode, name: each, func_code: count, parallel_worker: true}"
    assert await files.load(HEAD + f"edges: [[START, {node}]]", NODES).invoke(["a", "bc"]) == [1, 2]


async def test_max_concurrency_limits_the_nodes_that_run_at_once(files):
    seen = []

    async def work(value):
        seen.append("in")
        for _ in range(50):
            await asyncio.sleep(0)
        seen.append("out")

    await files.load(HEAD + "max_concurrency: 1\nedges: [[START, [a, b]]]", {"a": work, "b": work}).invoke("")
    assert seen == ["in", "out"] * 2


async def test_a_nested_workflow_keeps_its_callbacks(files):
    inner = "{name: inner, agent_class: Workflow, edges: [[START, upper]], after_agent_callbacks: [mark]}"
    registry = [*NODES, {"mark": lambda ctx, input, output: output + "!"}]
    flow = files.load(HEAD + "edges: [[START, double, inner.yaml]]", registry, inner=inner)
    assert await flow.invoke("a") == "AA!"


@pytest.mark.parametrize(
    ("edges", "problem"),
    [
        ("- [START, uper]", "4: edges[0][1]: 'uper' is not registered as a function, tool or agent. Did you mean"),
        ("- START\n- upper", "4: edges[0]: Expected a list of two or more nodes"),
        ("- [START, same, {a: upper}, double]", "4: edges[0][2]: A map from route to node goes last"),
        ("- - START\n  - same\n  - a: upper\n    b:", "7: edges[0][2].b: Expected a node"),
        ("- [START, upper, START]", "4: edges[0][2]: No edge enters START"),
        ("- [START, upper, {agent_class: JoinNode, name: upper}]", "4: edges[0][2]: The node name 'upper' is taken."),
        ("- [START, agent.yaml]", "4: edges[0][1]: The files refer to each other in a cycle"),
        (f"- [START, &many [{'same, ' * 150}], *many]", "4: edges[0][2]: The workflow has over 20,000 edges."),
        ("- [START, same]\n- [upper, double]", "3: edges: Nothing leads from START to 'upper'"),
        ("- [START, count, upper]", "3: edges: 'count' gives int, but 'upper' takes str."),
    ],
    ids=lambda text: text[:40],
)
def test_a_mistake_in_the_edges_is_placed(files, edges, problem):
    assert problem in files.error(f"{HEAD}edges:\n{edges}", NODES)
