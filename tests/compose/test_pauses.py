"""Pauses inside, before and after nodes, and questions about nodes that were cut off."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import pytest
from pydantic import BaseModel

from bide import Approve, Context, InvalidAnswer, Outcome, Reject, Rejected, Rerun, Store, ToolCall, tool
from bide.compose import END, START, Ask, Chain, Graph
from tests.compose.durable import Calls, Job, asked, beside, chain
from tests.support import Crash, custom, results_seen, scripted


class Invoice(BaseModel):
    total: int


def ask(value: Any, ctx: Context) -> str:
    return f"{value} {ctx.interrupt(f'About {value}?', str)}"


async def test_a_node_that_paused_gets_its_input_again_and_finished_nodes_do_not_run(store: Store) -> None:
    calls = Calls()
    job = Job(chain("flow", calls.node("a"), ask, calls.node("b")), store)

    paused = await job.run("in", state={"kept": 1})

    assert (asked(paused), paused.interrupts[0].info, paused.state) == (
        [("input", "flow/ask")],
        "About in a?",
        {"kept": 1},
    )
    assert (await job.answer("yes")).output == "in a yes b"
    assert calls == ["a", "b"]


async def test_pauses_before_and_after_a_node_show_the_value_and_come_once(store: Store) -> None:
    calls = Calls()
    job = Job(Chain("flow").append(calls.node("a"), pause_before=True, pause_after=True).append(ask), store)

    [before] = (await job.run("in")).interrupts
    assert (before.kind, before.path, before.args, calls) == ("confirm", ("flow", "a"), {"value": "in"}, [])
    assert (await job.resume()).interrupts == [before]
    [after] = (await job.answer(True)).interrupts
    assert (after.info, after.path, after.args) == ("Paused after a.", ("flow", "a"), {"value": "in a"})
    await job.answer(Approve())

    assert (await job.answer("yes")).output == "in a yes"
    assert calls == ["a"]


async def test_an_answer_replaces_the_value_that_passes_if_it_fits_the_type(store: Store) -> None:
    def double(invoice: Invoice) -> Invoice:
        return Invoice(total=2 * invoice.total)

    seen = []
    job = Job(Chain("flow").append(double, pause_before=True, pause_after=True).append(seen.append), store)
    await job.run(Invoice(total=1))

    for wrong in {"value": {"total": "many"}}, {"value": {"total": 1}, "total": 5}, {}:
        with pytest.raises(InvalidAnswer):
            await job.answer(Approve(wrong))
    assert (await job.answer(Approve({"value": {"total": 5}}))).interrupts[0].args == {"value": {"total": 10}}
    await job.answer(Approve({"value": Invoice(total=7)}))

    assert seen == [Invoice(total=7)]


async def test_a_replaced_input_is_the_one_that_a_node_gets_after_its_own_pause(store: Store) -> None:
    job = Job(chain("flow", ask, pause_before=True), store)
    await job.run("in")

    [question] = (await job.answer(Approve({"value": "other"}))).interrupts

    assert (question.info, question.args) == ("About other?", None)
    assert (await job.answer("yes")).output == "other yes"


async def test_a_branch_decides_on_the_replaced_output(store: Store) -> None:
    graph = Graph("flow").add_node("a", str, pause_after=True).add_node("b", str.upper)
    graph.add_edge(START, "a").add_branch("a", lambda text: "b" if text == "up" else END, ["b", END]).add_edge("b", END)
    job = Job(graph, store)
    await job.run("in")

    assert (await job.answer(Approve({"value": "up"}))).output == "UP"


@pytest.mark.parametrize("where", ["pause_before", "pause_after", "confirm"])
async def test_a_rejection_fails_the_run_and_a_resume_asks_again(store: Store, where: str) -> None:
    calls = Calls()
    node = calls.node("a")
    flow = chain("flow", tool(node, confirm=True)) if where == "confirm" else chain("flow", node, **{where: True})
    job = Job(flow, store)
    await job.run("in")

    with pytest.raises(Rejected, match="Too much"):
        await job.answer(Reject("Too much."))

    assert asked(await job.resume()) == [("confirm", "flow/a")]
    assert (await job.answer(True)).output == "in a"
    assert calls == ["a"]


@pytest.mark.parametrize("options", [{}, {"pause_before": True}, {"pause_after": True}])
async def test_each_round_of_a_loop_asks_anew(store: Store, options: Any) -> None:
    graph = Graph("flow").add_node("ask", ask, **options).add_edge(START, "ask")
    job = Job(graph.add_branch("ask", lambda text: END if len(text.split()) == 4 else "ask", ["ask", END]), store)
    result, ids, words = await job.run("in"), set(), iter("xyz")

    while result.status == "paused":
        [question] = result.interrupts
        ids.add(question.id)
        result = await job.answer(next(words) if question.kind == "input" else True)

    assert (result.output, len(ids)) == ("in x y z", 6 if options else 3)


async def test_two_asking_nodes_of_a_subgraph_in_a_loop_each_get_their_own_answers(store: Store) -> None:
    inner = Chain("inner").append(ask, "first").append(ask, "second")
    graph = Graph("flow").add_node("sub", inner).add_edge(START, "sub")
    job = Job(graph.add_branch("sub", lambda text: END if text.endswith("5") else "sub", ["sub", END]), store)
    result = await job.run("in")

    for number in range(6):
        assert asked(result) == [("input", f"flow/sub/{['first', 'second'][number % 2]}")]
        result = await job.answer(str(number))

    assert result.output == "in 0 1 2 3 4 5"


async def test_answering_one_of_several_pauses_advances_only_its_line(store: Store) -> None:
    calls = Calls()
    left, right = chain("left", ask, calls.node("l")), chain("right", calls.node("r"), pause_before=True)
    job = Job(beside("flow", left=left, right=right, free=calls.node("free")), store)
    first, second = (await job.run("in")).interrupts
    assert calls == ["free"]

    assert (await job.resume({second.id: True})).interrupts == [first]
    assert calls == ["free", "r"]
    assert (await job.answer("yes")).output == ["in yes l", "in r", "in free"]


async def test_an_answer_advances_the_readers_of_a_stream_beside_another_open_question(store: Store) -> None:
    read, asking = [], asyncio.Event()

    async def speak(value: str, ctx: Context) -> AsyncIterator[str]:
        yield value
        await ctx.step("wait", asking.wait, idempotent=True)
        yield ctx.interrupt("More?", str)

    async def listen(chunks: AsyncIterator[str], ctx: Context) -> None:
        read.append("".join([chunk async for chunk in chunks]))

    async def doubt(chunks: AsyncIterator[str], ctx: Context) -> None:
        try:
            ctx.interrupt("Sure?")
        finally:
            asking.set()

    job = Job(chain("flow", speak, beside("sub", listen=(listen, {"idempotent": True}), doubt=doubt)), store)
    more, sure = (await job.run("in")).interrupts

    assert (await job.resume({more.id: "!"})).interrupts == [sure]
    assert read == ["in!"]


async def test_an_ask_node_outputs_the_answer(store: Store) -> None:
    job = Job(chain("flow", Ask(lambda value: f"Total of {value}?", Invoice)), store)

    assert (await job.run("this")).interrupts[0].info == "Total of this?"
    assert (await job.answer({"total": 3})).output == Invoice(total=3)


async def test_a_pause_passes_through_a_graph_that_is_a_tool_in_a_graph(store: Store) -> None:
    calls = Calls()
    inner = Chain("inner", description="Asks.").append(calls.node("a")).append(ask).compile()
    agent = scripted(ToolCall("inner", {"request": "this"}), "Done.", tools=[inner.as_tool()])
    job = Job(chain("flow", agent), store)

    assert asked(await job.run("in")) == [("input", "flow/agent/inner/ask")]
    assert (await job.answer("yes")).output == "Done."
    assert (results_seen(agent), calls) == (["this a yes"], ["a"])


async def test_a_node_that_calls_others_from_a_loop_gets_their_recorded_outputs(store: Store) -> None:
    calls = Calls()
    child = chain("child", calls.node("a"), ask).compile()

    async def dynamic(value: str, ctx: Context) -> str:
        for _ in range(2):
            value = await ctx.step("b", calls.node("b"), await ctx.run(child, value))
        return value

    job = Job(chain("flow", dynamic), store)
    await job.run("in")
    await job.answer("x")

    assert (await job.answer("y")).output == "in a x b a y b"
    assert calls == ["a", "b", "a", "b"]


@pytest.mark.parametrize(("answer", "output", "count"), [(Rerun(), "in a pay", 2), (Outcome("paid"), "paid", 1)])
async def test_a_function_that_was_cut_off_is_asked_about_with_its_input(
    store: Store, answer: Any, output: str, count: int
) -> None:
    calls = Calls()
    job = Job(chain("flow", chain("sub", calls.node("a"), calls.node("pay", Crash()))), store)
    with pytest.raises(Crash):
        await job.run("in")

    result = await job.resume()

    assert (asked(result), result.interrupts[0].args) == ([("unknown_outcome", "flow/sub/pay")], {"value": "in a"})
    assert (await job.answer(answer)).output == output
    assert calls == ["a", *["pay"] * count]


@pytest.mark.parametrize("kind", ["function", "tool", "step"])
async def test_rejecting_an_unknown_outcome_and_resuming_does_not_repeat_the_effect(store: Store, kind: str) -> None:
    calls = Calls()
    pay = calls.node("pay", Crash())

    async def stepping(ctx: Context, input: str) -> str:
        return await ctx.step("pay", pay, input)

    job = Job(chain("flow", {"function": pay, "tool": tool(pay), "step": custom(stepping)}[kind]), store)
    with pytest.raises(Crash):
        await job.run("in")
    await job.resume()
    with pytest.raises(Rejected):
        await job.answer(Reject("Leave it."))

    assert [each.kind for each in (await job.resume()).interrupts] == ["unknown_outcome"]
    assert (await job.answer(Outcome("paid"))).output == "paid"
    assert calls == ["pay"]


@pytest.mark.parametrize("answer", [Rerun(), Outcome(None), Reject()])
async def test_a_reader_that_was_cut_off_is_asked_about_though_its_branch_now_leads_elsewhere(
    store: Store, answer: Any
) -> None:
    words, paid = ["look", "pay"], []

    async def speak(value: str) -> AsyncIterator[str]:
        yield words.pop()
        while not paid:
            await asyncio.sleep(0)
        if words:
            raise Crash

    async def first(chunks: AsyncIterator[str]) -> str:
        return await anext(chunks)

    async def pay(chunks: AsyncIterator[str]) -> None:
        paid.append(await anext(chunks))

    flow = Chain("flow").append(speak, idempotent=True).branch(first, {"pay": pay, "look": str.upper})
    job = Job(flow, store)
    with pytest.raises(Crash):
        await job.run("in")

    assert asked(await job.resume()) == [("unknown_outcome", "flow/pay")]
    assert ((await job.answer(answer)).output, paid) == ("LOOK", ["pay"])


async def test_an_output_that_cannot_be_stored_is_asked_for(store: Store) -> None:
    job = Job(chain("flow", lambda value: object()), store)

    [question] = (await job.run("in")).interrupts

    assert (question.kind, question.args) == ("unknown_outcome", {"value": "in"})
    assert (await job.answer(Outcome("fine"))).output == "fine"
