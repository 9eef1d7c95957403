"""The four ways to call a compiled graph in memory."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from functools import partial

import pytest

from bide import Agent, Context, Image, Message, Runner, Settings, tool
from bide.compose import Ask, Chain, Generate, InvalidGraph, InvalidInput, Map, Passthrough, join_chunks
from bide.errors import OutcomeUnknown, UsageError
from bide.messages import as_texts
from bide.templates import PromptTemplate
from bide.testing import ScriptedModel
from tests.support import custom, requests_of, scripted


def shout(text: str) -> str:
    return text.upper()


async def shout_async(text: str) -> str:
    return text.upper()


async def shout_out(text: str) -> AsyncIterator[str]:
    for letter in text:
        yield letter.upper()


def shout_out_sync(text: str) -> Iterator[str]:
    yield from text.upper()


async def shout_in(chunks: AsyncIterator[str]) -> str:
    return "".join([each.upper() async for each in chunks])


async def shout_through(ctx: Context, chunks: AsyncIterator[str]) -> AsyncIterator[str]:
    async for each in chunks:
        yield each.upper()


def returns_a_stream(text: str) -> AsyncIterator[str]:
    return shout_out(text)


class Shouter:
    async def __call__(self, chunks: AsyncIterator[str]) -> AsyncIterator[str]:
        async for each in chunks:
            yield each.upper()


class Index:
    async def retrieve(self, query: str, top_k: int = 2) -> str:
        return query.upper()


async def shouting_agent(ctx: Context, input: str) -> str:
    return input.upper()


def shouting_model() -> ScriptedModel:
    return ScriptedModel(*[lambda request: request.messages[-1].text.upper()] * 4)


def flow_of(*nodes, name="flow"):
    chain = Chain(name)
    for node in nodes:
        chain.append(node)
    return chain.compile()


async def streamed(*chunks):
    for each in chunks:
        yield each


NODES = {
    "function": lambda: [shout],
    "async function": lambda: [shout_async],
    "builtin": lambda: [str.upper],
    "value to stream": lambda: [shout_out],
    "sync generator": lambda: [shout_out_sync],
    "stream to value": lambda: [shout_in],
    "stream to stream": lambda: [shout_through],
    "returns a stream": lambda: [returns_a_stream],
    "lambda that returns a stream": lambda: [lambda text: shout_out(text)],
    "partial": lambda: [partial(shout_through)],
    "callable object": lambda: [Shouter()],
    "passthrough": lambda: [Passthrough(), shout_through, Passthrough()],
    "model": lambda: [shouting_model()],
    "template": lambda: [PromptTemplate("{text}"), shouting_model()],
    "tool": lambda: [tool(shout)],
    "streaming tool": lambda: [tool(shout_out)],
    "retriever": lambda: [Index()],
    "agent": lambda: [Agent("agent", model=shouting_model())],
    "custom agent": lambda: [custom(shouting_agent)],
    "graph": lambda: [flow_of(shout_out, name="inner")],
    "map": lambda: [str.split, Map(shout_out), lambda words: " ".join(words)],
}


@pytest.mark.parametrize("kind", NODES)
async def test_every_kind_of_node_can_be_called_in_all_four_ways(kind):
    flow = flow_of(*NODES[kind]())
    outputs = [
        await flow.invoke("a b"),
        join_chunks([each async for each in flow.stream("a b")]),
        await flow.collect(streamed("a", " b")),
        join_chunks([each async for each in flow.transform(streamed("a", " b"))]),
    ]
    assert as_texts(outputs) == ["A B"] * 4


async def test_a_value_is_one_chunk():
    assert [each async for each in flow_of(str.split).stream("a b")] == [["a", "b"]]
    assert [each async for each in flow_of(lambda _: None).stream("a")] == [None]


async def test_calls_at_once_share_nothing():
    flow = flow_of(shout_through, shout_out)

    async def call(word):
        return "".join([each async for each in flow.transform(streamed(*word))]), await flow.invoke(word)

    assert await asyncio.gather(call("abc"), call("xyz")) == [("ABC", "ABC"), ("XYZ", "XYZ")]


async def test_a_call_takes_state_deps_and_listeners_and_keeps_nothing(tmp_path):
    def greet(name: str, ctx: Context) -> str:
        ctx.state["calls"] = ctx.state.get("calls", 0) + 1
        return f"{ctx.state['word']} {name}{ctx.deps} {ctx.state['calls']}"

    flow, events = flow_of(greet), []
    options = {"state": {"word": "Hi"}, "deps": "!", "listeners": [events.append]}
    assert await flow.invoke("Ann", **options) == await flow.collect(streamed("A", "nn"), **options) == "Hi Ann! 1"
    assert [event.output for event in events if event.type == "node_end"] == ["Hi Ann! 1"] * 2
    assert not list(tmp_path.iterdir())


async def test_a_pause_is_an_error_that_names_the_node():
    with pytest.raises(UsageError, match=r"flow/ask paused.*Runner"):
        await flow_of(Ask("Sure?")).invoke("a")
    with pytest.raises(OutcomeUnknown, match="flow/function"):
        await flow_of(lambda _: object()).invoke("a")


@dataclass
class Order:
    item: str
    count: int = 1


def total(order: Order) -> int:
    return order.count * len(order.item)


@pytest.mark.parametrize("input", [Order("tea", 2), {"item": "tea", "count": 2}, '{"item": "tea", "count": 2}'])
async def test_a_typed_input_may_be_an_instance_a_dict_or_json(input):
    assert await flow_of(total).invoke(input) == 6


async def test_a_wrong_input_is_refused_before_anything_runs():
    with pytest.raises(UsageError, match=r"'flow'.*Order.*item"):
        await flow_of(total).invoke({"count": 2}, listeners=[pytest.fail])
    with pytest.raises(UsageError, match="async iterable, not a list"):
        await flow_of(total).collect(["a"])


async def test_a_callers_stream_is_held_to_the_input_type():
    flow = Chain("flow", input_type=Order).append(repr).compile()
    assert await flow.collect(streamed({"item": "t"}, {"item": "ea"})) == "Order(item='tea', count=1)"
    with pytest.raises(InvalidInput, match=r"'flow'.*Order"):
        await flow.collect(streamed("a", "b"))


async def test_a_callers_chunks_that_cannot_be_joined_say_what_to_do():
    with pytest.raises(InvalidInput, match="each in a list"):
        await flow_of(total).collect(streamed(Order("a"), Order("b")))


async def test_messages_and_media_arrive_as_they_were_given():
    flow, image = flow_of(Passthrough()), Image.from_url("https://example.com/a.png")
    for input in Message.user("Hi"), [Message.user("Hi")], [Message.user("Hi"), Message.assistant("Yes?")]:
        assert await flow.invoke(input) == input
    assert await flow.invoke(["Look", image]) == Message.user("Look", image)
    assert await flow_of(shout).invoke([Message.user("Hi")]) == "HI"


def test_a_function_that_cannot_be_a_node_says_why():
    def reads(chunks: AsyncIterator[str]) -> str: ...

    with pytest.raises(InvalidGraph, match="must be async"):
        flow_of(reads)
    with pytest.raises(InvalidGraph, match="nothing fills its parameter 'b'"):
        flow_of(lambda a, b: a)
    with pytest.raises(InvalidGraph, match="doesn't stream"):
        Chain("flow").append(shout, join=max)


@pytest.mark.parametrize(
    ("settings", "seeds"),
    [
        (None, [None, 0, None, None, None]),
        (Settings(seed=1), [1, 1, 1, 1, 1]),
        ({"draft": Settings(seed=1)}, [1, 0, None, None, None]),
        ({"judge": Settings(seed=1)}, [None, 1, 1, None, None]),
        ({"review/judge": Settings(seed=1), "judge": Settings(seed=2), "*": Settings(seed=3)}, [3, 2, 1, 3, 3]),
        ({"flow/judge": Settings(seed=1)}, [None, 1, None, None, None]),
        ({"edit": Settings(seed=1), "each": Settings(seed=2)}, [None, 0, None, 1, 2]),
        ({"editor": Settings(seed=1)}, [None, 0, None, 1, None]),
        ({"review": Settings(seed=1), "editor": Settings(seed=2)}, [None, 0, 1, 2, None]),
        ({"flow": Settings(seed=1)}, [1, 1, 1, 1, 1]),
    ],
)
async def test_settings_target_all_models_one_node_or_a_node_in_a_subgraph(settings, seeds):
    model = ScriptedModel(*"abcde")
    review = Chain("review").append(model, "judge").append(Agent("editor", model=model), "edit")
    chain = Chain("flow").append(model, "draft").append(Generate(model, settings=Settings(seed=0, top_p=0.5)), "judge")
    await chain.append(review).append(str.split).append(Map(model), "each").compile().invoke("Go", settings=settings)
    assert [request.settings and request.settings.seed for request in model.requests] == seeds
    assert model.requests[1].settings.top_p == 0.5


async def test_settings_for_a_node_that_is_not_there_are_refused():
    with pytest.raises(UsageError, match="'other/model', which is none of"):
        await flow_of(ScriptedModel()).invoke("Go", settings={"other/model": Settings(seed=1)})


async def test_settings_last_through_a_pause(store):
    agent = scripted("Done")
    runner = Runner(flow_of(Ask("What?"), agent), store=store)
    paused = await runner.run("Go", settings={"flow/agent": Settings(seed=1)})
    await runner.resume(paused.run_id, {paused.interrupts[0].id: "This"})
    assert requests_of(agent)[0].settings.seed == 1
