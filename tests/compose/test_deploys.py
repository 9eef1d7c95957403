"""Resuming a graph whose code has changed."""

from typing import Any

import pytest
from pydantic import BaseModel, create_model

from bide import Context, Outcome, ReplayMismatch, SequentialAgent, Store, tool
from bide.compose import END, START, Ask, Chain, Graph, InvalidInput, Map, TooManySteps
from tests.compose.durable import RUN, Calls, Job, asked, beside, chain
from tests.support import Crash, scripted


def ask(value: Any, ctx: Context) -> str:
    return f"{value} {ctx.interrupt('Go on?', str)}"


async def assert_refused(job: Job, changed: Any, naming: str) -> None:
    stored = await job.store.load(RUN)
    answers = {each.id: "yes" if each.kind == "input" else True for each in (await job.get()).interrupts}
    with pytest.raises(ReplayMismatch, match=naming):
        await job.deployed(changed).resume(answers)
    assert await job.store.load(RUN) == stored


@pytest.mark.parametrize("depth", ["top", "subgraph", "item", "sub-agent"])
async def test_a_renamed_removed_or_moved_node_is_named_and_nothing_changes(store: Store, depth: str) -> None:
    calls = Calls()
    pay = calls.node("pay")

    def flow(*nodes: Any) -> Any:
        inner = chain("inner", *nodes)
        if depth == "sub-agent":
            return SequentialAgent("flow", [inner.compile()])
        return {"top": inner, "subgraph": chain("flow", inner), "item": chain("flow", Map(inner))}[depth]

    job = Job(flow(pay, ask), store)
    await job.run(["in"])

    await assert_refused(job, flow(calls.node("settle"), ask), "the node 'pay'")
    await assert_refused(job, flow(ask), "the node 'pay'")
    await assert_refused(job, flow(chain("moved", pay), ask), "the node 'pay'")
    await assert_refused(job, flow(pay, Ask("Go on?")), "node 'ask'")
    assert (await job.answer("yes")).status == "completed"
    assert calls == ["pay"]


async def test_nodes_that_have_not_started_and_the_insides_of_finished_ones_may_change(store: Store) -> None:
    calls = Calls()
    job = Job(chain("flow", chain("sub", calls.node("a")), ask, calls.node("old")), store)
    await job.run("in")

    changed = job.deployed(chain("flow", calls.node("sub"), ask, calls.node("new"), calls.node("newer")))

    assert (await changed.answer("yes")).output == "in a yes new newer"


async def test_a_node_added_before_a_finished_one_runs_but_that_one_does_not(store: Store) -> None:
    calls = Calls()
    job = Job(chain("flow", calls.node("pay"), ask), store)
    await job.run("in")

    changed = job.deployed(chain("flow", calls.node("check"), calls.node("pay"), ask))

    assert (await changed.answer("yes")).output == "in pay yes"
    assert calls == ["pay", "check"]


async def test_an_unfinished_node_keeps_its_kind(store: Store) -> None:
    calls = Calls()
    job = Job(chain("flow", calls.node("pay"), pause_before=True), store)
    await job.run("in")

    for other in chain("pay", ask), scripted(name="pay"), tool(calls.node("pay")), Map(calls.node("pay")):
        await assert_refused(job, chain("flow", other), "the function node 'pay'")


async def test_the_agent_or_tool_of_an_unfinished_node_keeps_its_name(store: Store) -> None:
    def flow(agent: str, name: str) -> Graph:
        asking = SequentialAgent(agent, [chain("inner", ask).compile()])
        return beside("flow", agent=asking, tool=tool(Calls().node(name), confirm=True))

    job = Job(flow("clerk", "pay"), store)
    await job.run("in")

    await assert_refused(job, flow("other", "pay"), "the agent 'clerk'")
    await assert_refused(job, flow("clerk", "other"), "the tool 'pay'")


async def test_an_approval_does_not_cover_a_value_that_new_edges_bring(store: Store) -> None:
    calls = Calls()
    job = Job(chain("flow", calls.node("pay"), pause_before=True), store)
    await job.run("in")

    changed = job.deployed(Chain("flow").append(calls.node("fee")).append(calls.node("pay"), pause_before=True))

    assert (await changed.answer(True)).interrupts[0].args == {"value": "in fee"}
    assert calls == ["fee"]


@pytest.mark.parametrize("where", ["pause_before", "pause_after"])
async def test_a_pause_that_was_reached_stands_when_the_option_is_gone(store: Store, where: str) -> None:
    job = Job(chain("flow", str, **{where: True}), store)
    waiting = (await job.run("in")).interrupts

    assert (await job.deployed(chain("flow", str)).resume()).interrupts == waiting


def forked(choice: str, targets: list[str]) -> Graph:
    graph = Graph("flow").add_node("a", str).add_node("left", ask).add_node("right", str.upper).add_edge(START, "a")
    graph.add_branch("a", lambda value: choice, targets).add_edge("left", END).add_edge("right", END)
    return graph if "left" in targets else graph.add_branch("right", lambda value: [], ["left"])


async def test_a_branch_keeps_its_choice_and_must_still_lead_there(store: Store) -> None:
    job = Job(forked("left", ["left", "right"]), store)
    await job.run("in")

    with pytest.raises(ReplayMismatch, match="can't lead to 'left'"):
        await job.deployed(forked("right", ["right"])).answer("yes")
    assert (await job.deployed(forked("right", ["left", "right"])).resume()).output == "in yes"


async def test_new_edges_that_pass_by_a_node_under_way_do_not_complete_the_run(store: Store) -> None:
    calls = Calls()
    job = Job(chain("flow", calls.node("pay", Crash())), store)
    with pytest.raises(Crash):
        await job.run("in")
    graph = Graph("flow").add_node("pay", calls.node("pay")).add_edge("pay", END)

    with pytest.raises(ReplayMismatch, match="pay:0"):
        await job.deployed(graph.add_branch(START, lambda value: END, ["pay", END])).resume()
    assert asked(await job.resume()) == [("unknown_outcome", "flow/pay")]


async def test_a_stored_value_is_rebuilt_as_its_changed_class_or_fails_resumably(store: Store) -> None:
    def flow(**fields: Any) -> Chain:
        kind = create_model("Invoice", total=(int, ...), **fields)
        return Chain("flow").append(lambda total: kind(total=total), "make", output_type=kind).append(show)

    def show(invoice: Any, ctx: Context) -> str:
        ctx.interrupt("Go on?")
        return repr(invoice)

    job = Job(flow(), store)
    await job.run(3)

    with pytest.raises(InvalidInput, match="no longer fits"):
        await job.deployed(flow(tax=(int, ...))).answer("yes")
    assert (await job.deployed(flow(tax=(int, 0))).resume()).output == "Invoice(total=3, tax=0)"


class Other(BaseModel):
    total: int


@pytest.mark.parametrize("collect", [False, True])
@pytest.mark.parametrize("kind", ["approved function", "subgraph"])
async def test_a_changed_input_type_does_not_lose_an_effect_in_doubt(store: Store, kind: str, collect: bool) -> None:
    calls = Calls()
    pay = calls.node("pay", Crash())

    def flow(takes: Any) -> Chain:
        node = chain("pay", pay) if kind == "subgraph" else pay
        item = chain("each", calls.node("a")).append(node, input_type=takes, pause_before=kind != "subgraph")
        return chain("flow", Map(item, on_error="collect" if collect else "raise"))

    job = Job(flow(Any), store)
    with pytest.raises(Crash):
        await job.run(["in"])
        await job.answer(True)

    with pytest.raises(ReplayMismatch):
        await job.deployed(flow(Other)).resume()
    assert [each.kind for each in (await job.resume()).interrupts] == ["unknown_outcome"]
    assert (await job.answer(Outcome("paid"))).output == ["paid"]
    assert calls == ["a", "pay"]


@pytest.mark.parametrize("change", [lambda items: items[::-1], lambda items: items[:1]], ids=["reordered", "fewer"])
async def test_a_map_refuses_other_items_than_it_began_with(store: Store, change: Any) -> None:
    def work(item: str, ctx: Context) -> str:
        return item if item == "done" else ask(item, ctx)

    job = Job(chain("flow", Map(work, on_error="collect")), store)
    await job.run(["done", "open"])

    with pytest.raises(ReplayMismatch):
        await job.deployed(chain("flow", Map(work, on_error="collect"), merge=lambda given: change(*given))).answer(
            "yes"
        )
    assert (await job.resume()).output == ["done", "open yes"]


async def test_a_higher_step_limit_lets_a_failed_run_go_on(store: Store) -> None:
    calls = Calls()
    graph = Graph("flow").add_node("a", calls.node("a")).add_edge(START, "a")
    graph.add_branch("a", lambda text: END if text.count("a") == 5 else "a", ["a", END])
    job = Job(graph.compile(max_steps=3), store)
    with pytest.raises(TooManySteps):
        await job.run("in")

    assert (await job.deployed(graph).resume()).output == "in a a a a a"
    assert len(calls) == 5
