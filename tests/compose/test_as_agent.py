"""A graph as a runner's root, as a sub-agent and as a tool."""

import os
from dataclasses import dataclass

import pytest
from pydantic import BaseModel, Field

from bide import (
    Approve,
    Context,
    Image,
    LoopAgent,
    Message,
    ParallelAgent,
    Runner,
    SequentialAgent,
    Settings,
    ToolCall,
    tool,
)
from bide.compose import START, Ask, Chain, From, InvalidInput, Passthrough, Workflow
from bide.templates import PromptTemplate
from bide.testing import ScriptedModel
from tests.support import answer, custom, events_of, requests_of, results_seen, scripted

IMAGE = Image.from_bytes(b"\x89PNG\r\n\x1a\n" + os.urandom(100_000))
TRANSFER = ToolCall("transfer_to_agent", {"agent_name": "flow"})


class Order(BaseModel):
    item: str
    count: int = Field(1, gt=0)


@dataclass
class Quote:
    total: int


def quote(order: Order) -> Quote:
    return Quote(order.count * 3)


def count_messages(messages: list[Message]) -> int:
    return len(messages)


def flow_of(*nodes, name="flow", **options):
    chain = Chain(name, description="Does it.", **options)
    for node in nodes:
        chain.append(node)
    return chain.compile()


def giving(output):
    def give(_) -> Quote | object:
        return output

    return flow_of(Ask("Go on?"), give)


def texts(agent):
    return [message.text for message in requests_of(agent)[-1].messages if message.role != "system"]


def under_custom(flow):
    async def run(ctx: Context, input):
        return await ctx.run(flow)

    return custom(run, sub_agents=[flow])


OUTPUTS = {
    "typed": Quote(3),
    "message": Message.assistant("Hi", IMAGE),
    "mixed": {"quotes": [Quote(1), None], "said": Message.assistant("Hi"), "pair": (1, b"\xff")},
    "plain": {"a": [1]},
}
PARENTS = {
    "root": lambda flow: flow,
    "transfer": lambda flow: scripted(TRANSFER, sub_agents=[flow]),
    "sequential": lambda flow: SequentialAgent("team", [scripted("First"), flow]),
    "parallel": lambda flow: ParallelAgent("team", [scripted("Beside"), flow]),
    "loop": lambda flow: LoopAgent("team", [flow], max_iterations=1),
    "custom": under_custom,
    "node": lambda flow: flow_of(SequentialAgent("team", [flow]), name="outer"),
}


@pytest.mark.parametrize("parent", PARENTS)
@pytest.mark.parametrize("kind", OUTPUTS)
async def test_a_pause_and_then_the_output_pass_through_every_kind_of_parent(kind, parent, store):
    runner = Runner(PARENTS[parent](giving(OUTPUTS[kind])), store=store)
    paused = await runner.run("Go")
    assert paused.interrupts[0].path[-2:] == ("flow", "ask")
    result = await answer(runner, paused, True)
    expected = {"agent": "Beside", "flow": OUTPUTS[kind]} if parent == "parallel" else OUTPUTS[kind]
    assert result.output == (await runner.get(result.run_id)).output == expected


@pytest.mark.parametrize("kind", OUTPUTS)
async def test_a_custom_agent_gets_the_same_output_on_replay(kind, store):
    flow, seen = giving(OUTPUTS[kind]), []

    async def run(ctx: Context, input: str) -> None:
        seen.append(await ctx.run(flow, "Own input"))
        ctx.interrupt("Fine?")

    runner = Runner(custom(run), store=store)
    await answer(runner, await answer(runner, await runner.run("Go"), True), True)
    assert seen == [OUTPUTS[kind]] * 2


@pytest.mark.parametrize(
    ("output", "text"),
    [
        (Quote(3), '{"total":3}'),
        (Message.assistant("Hi"), "Hi"),
        ({"a": Message.assistant("Hi"), "b": [Message.assistant("Ho"), 1]}, '{"a":"Hi","b":["Ho",1]}'),
        (["Look", IMAGE], f'["Look","{IMAGE.label}"]'),
    ],
)
async def test_later_agents_read_the_output_as_text(output, text):
    runner = Runner(SequentialAgent("team", [giving(output), reader := scripted("Ok")]), store="memory")
    await answer(runner, await runner.run("Go"), True)
    assert texts(reader) == ["Go", f"For context: [flow] said: {text}"]


async def test_the_events_of_a_root():
    events = await events_of(Runner(flow_of(flow_of(ScriptedModel("Hi"), name="inner")), store="memory").run("Go"))
    assert [(event.type, "/".join(event.path)) for event in events if event.type.endswith(("start", "delta"))] == [
        ("run_start", "flow"),
        ("agent_start", "flow"),
        ("node_start", "flow/inner"),
        ("node_start", "flow/inner/model"),
        ("model_start", "flow/inner/model"),
        ("text_delta", "flow/inner/model"),
    ]


async def test_a_transfer_gives_it_the_users_message_and_the_next_turn_returns_to_the_parent(store):
    model = ScriptedModel("A cat")
    desk = scripted(TRANSFER, "Welcome", sub_agents=[flow_of(PromptTemplate("Answer {question}"), model)])
    runner = Runner(desk, store=store)
    assert (await runner.run(["this", IMAGE], session_id="s")).output.text == "A cat"
    assert (await runner.run("Thanks", session_id="s")).output == "Welcome"
    assert model.requests[0].messages == [Message.user("Answer this", IMAGE)]
    assert texts(desk)[-2:] == ["For context: [flow] said: A cat", "Thanks"]


async def test_an_input_that_does_not_fit_a_sub_agent_names_it():
    with pytest.raises(InvalidInput, match=r"'flow'.*Order"):
        await Runner(scripted(TRANSFER, sub_agents=[flow_of(quote)]), store="memory").run("Tea, please")


@pytest.mark.parametrize(
    ("nodes", "input"),
    [
        (lambda: [quote], Order(item="tea")),
        (lambda: [quote], '{"item": "tea"}'),
        (lambda: [ScriptedModel("Hi")], "Go"),
        (lambda: [ScriptedModel("Hi")], ["Go", IMAGE]),
        (lambda: [PromptTemplate("{a}{b}")], {"a": 1, "b": 2}),
        (lambda: [count_messages], "Go"),
        (lambda: [Passthrough()], Message.user("Go")),
    ],
)
async def test_a_workflow_agent_takes_what_its_first_graph_takes(nodes, input):
    runner = Runner(SequentialAgent("team", [flow_of(*nodes())]), store="memory")
    assert (await runner.run(input)).output == await flow_of(*nodes()).invoke(input)


async def test_a_loop_runs_it_anew_each_round_on_shared_state():
    def count(_, ctx: Context) -> int:
        ctx.state["rounds"] = ctx.state.get("rounds", 0) + 1
        return ctx.state["rounds"]

    assert (await Runner(LoopAgent("loop", [flow_of(count)], max_iterations=3), store="memory").run("Go")).output == 3


def by_fields():
    return Workflow("flow", description="Does it.", input_type=Order).set_output(From(START, "item")).compile()


@pytest.mark.parametrize(
    ("make", "properties", "arguments", "result"),
    [
        (lambda: flow_of(quote), ["item", "count"], {"item": "tea", "count": 2}, '{"total":6}'),
        (by_fields, ["item", "count"], {"item": "tea"}, "tea"),
        (lambda: flow_of(sum, input_type=list[int]), ["request"], {"request": [1, 2]}, "3"),
        (lambda: flow_of(str.upper), ["request"], {"request": "a"}, "A"),
        (lambda: flow_of(PromptTemplate("{a}{b}"), ScriptedModel("Hi")), ["a", "b"], {"a": "x", "b": "y"}, "Hi"),
        (lambda: flow_of(ScriptedModel("Hi")), ["request"], {"request": "a"}, "Hi"),
    ],
)
async def test_as_a_tool_its_schema_is_its_input_type(make, properties, arguments, result):
    agent = scripted(ToolCall("flow", arguments), "Done", tools=[make().as_tool()])
    await Runner(agent, store="memory").run("Go")
    assert list(requests_of(agent)[0].tools[0].schema["properties"]) == properties
    assert results_seen(agent) == [result]


def test_a_graph_that_starts_with_a_model_is_a_tool_that_takes_text():
    assert flow_of(ScriptedModel()).as_tool().schema == scripted(description="Does it.").as_tool().schema


def test_a_tool_without_a_description_is_described_by_its_name():
    assert Chain("triage").append(str).compile().as_tool().description == "Runs the triage flow."


@pytest.mark.parametrize("arguments", [{}, {"item": "tea", "count": 0}, {"item": ["tea"]}])
async def test_bad_arguments_go_back_to_the_model(arguments):
    agent = scripted(ToolCall("flow", arguments), "Sorry", tools=[flow_of(quote).as_tool()])
    assert (await Runner(agent, store="memory").run("Go")).output == "Sorry"
    assert requests_of(agent)[-1].messages[-1].tool_results[0].is_error


async def test_two_calls_of_the_tool_pause_and_resume_apart(store):
    paid = []

    @tool(confirm=True)
    def pay(total: int) -> str:
        paid.append(total)
        return f"Paid {total}"

    calls = [ToolCall("flow", {"item": "tea", "count": count}) for count in (1, 2)]
    agent = scripted(calls, "Done", tools=[flow_of(quote, pay).as_tool()])
    runner = Runner(agent, store=store)
    paused = await runner.run("Go")
    [second] = [each for each in paused.interrupts if each.args == {"total": 6}]
    assert second.path == ("agent", "flow", "pay")
    paused = await runner.resume(paused.run_id, {second.id: Approve()})
    assert (await answer(runner, paused, Approve())).output == "Done"
    assert (paid, results_seen(agent)) == ([6, 3], ["Paid 3", "Paid 6"])


async def test_a_nodes_error_in_the_tool_fails_the_run_which_resumes_inside_it(store):
    model = ScriptedModel("one", ConnectionError(), "two")
    agent = scripted(ToolCall("flow", {"request": "a"}), "Done", tools=[flow_of(str.upper, model, model).as_tool()])
    runner = Runner(agent, store=store)
    with pytest.raises(ConnectionError):
        await runner.run("Go", run_id="r", settings={"flow/model_2": Settings(seed=1)})
    assert (await runner.resume("r")).output == "Done"
    assert results_seen(agent) == ["two"]
    assert [request.settings and request.settings.seed for request in model.requests] == [None, 1, 1]


@pytest.mark.parametrize("output", [Message.assistant("Here", IMAGE), {"drawn": Message.assistant("Here", IMAGE)}])
async def test_the_tools_media_reach_the_model(output):
    agent = scripted(ToolCall("flow", {"request": "a"}), "Done", tools=[flow_of(lambda _: output).as_tool()])
    await Runner(agent, store="memory").run("Go")
    assert "Here" in results_seen(agent)[0] and requests_of(agent)[-1].messages[-1].media == [IMAGE]


async def test_media_are_stored_once_however_many_nodes_pass_them_on(store):
    chain = Chain("flow").append(Passthrough()).append(PromptTemplate("Describe {it}"), pause_after=True)
    runner = Runner(chain.append(flow_of(Passthrough(), agent := scripted("A cat"))).compile(), store=store)
    paused = await runner.run(["this", IMAGE], run_id="r")
    assert (await answer(runner, paused, Approve())).output == "A cat"
    assert requests_of(agent)[0].messages == [Message.user("Describe this", IMAGE)]
    assert sum(map(len, (await store.load("r")).batches)) < 1.2 * 100_000 * 4 / 3
