"""Chunks flow before their producer has finished.

A producer here waits at a gate which only the arrival of its first chunk opens, so a chunk that is held up hangs it.
"""

import asyncio
import gc
import itertools
import sys
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, Field
from typing_extensions import TypedDict

from bide import Context, Message, Runner, ToolCall
from bide.compose import (
    END,
    START,
    Chain,
    From,
    Graph,
    InvalidGraph,
    InvalidInput,
    Join,
    NodeTimeout,
    NoOutput,
    Passthrough,
    RetryPolicy,
    StreamBroken,
    Workflow,
    join_chunks,
)
from bide.errors import OutcomeUnknown, UnstorableValue, UsageError
from bide.events import TextDelta
from bide.messages import Reasoning, Usage
from bide.templates import PromptTemplate
from bide.testing import ScriptedModel
from tests.mock_openai import DONE, PATIENCE, MockOpenAI, Raw, chunk
from tests.support import answer

SSE = {"Content-Type": "text/event-stream"}
AT_ONCE = RetryPolicy(3, wait=0)


@pytest.fixture(autouse=True)
async def _nothing_is_left() -> AsyncIterator[None]:
    yield
    assert not [thread for thread in threading.enumerate() if thread.name == "bide-call"]
    assert asyncio.all_tasks() == {asyncio.current_task()}


class GatedModel:
    """Says "one", and " two" once its gate is open."""

    def __init__(self) -> None:
        self.gate = asyncio.Event()

    async def generate(self, messages, **options):
        return await self.reply()

    @asynccontextmanager
    async def stream(self, messages, **options):
        yield self

    async def __aiter__(self):
        yield TextDelta("one")
        await self.gate.wait()
        yield TextDelta(" two")

    async def reply(self):
        return Message.assistant("one two")


async def upper(chunks: AsyncIterator[str]) -> AsyncIterator[str]:
    async for each in chunks:
        yield each.upper()


async def listed(chunks: AsyncIterator[Any]) -> list[Any]:
    return [each async for each in chunks]


async def streamed(items) -> AsyncIterator[Any]:
    for item in items:
        yield item


def yielding(*items):
    async def produce(_) -> AsyncIterator[Any]:
        for item in items:
            yield item

    return produce


async def read(chunks: AsyncIterator[Any], *gates: Any) -> list[Any]:
    """Each chunk opens one more gate."""
    seen, closed = [], list(gates)
    async with asyncio.timeout(PATIENCE):
        async for each in chunks:
            seen.append(each)
            if closed:
                closed.pop(0).set()
    return seen


def chain(*nodes, output_type=Any, **options) -> Chain:
    built = Chain("flow", output_type=output_type)
    for node in nodes:
        built.append(node, **options)
    return built


async def by_first_word(chunks: AsyncIterator[str]) -> str:
    return "loud" if (await anext(chunks)).startswith("one") else "quiet"


def through_a_workflow(model):
    class Said(TypedDict):
        text: str
        mark: str

    async def shout(chunks: AsyncIterator[Said]) -> AsyncIterator[dict[str, dict[str, str]]]:
        async for each in chunks:
            if each.get("text"):
                yield {"loud": {"text": each["text"].upper()}}

    workflow = Workflow("flow").add_node("model", model, From(START))
    workflow.add_node("shout", shout, {"text": From("model"), "mark": "!"})
    return workflow.set_output(From("shout", "loud.text"))


ROUTES = {
    "directly": lambda model: chain(PromptTemplate("Count {what}"), model, upper),
    "passthroughs": lambda model: chain(model, Passthrough(), upper, Passthrough()),
    "out of subgraphs": lambda model: chain(chain(chain(model)), upper),
    "into subgraphs": lambda model: chain(model, chain(chain(upper), Passthrough())),
    "keys": lambda model: chain().append(model, output_key="said").append(upper, input_key="said"),
    "subgraphs' keys": lambda model: chain().append(chain(model), output_key="k").append(chain(upper), input_key="k"),
    "a join": lambda model: chain(model, Join()).append(upper, input_key="model"),
    "field maps": through_a_workflow,
    "a first-chunk branch": lambda model: chain(model).branch(by_first_word, {"loud": upper, "quiet": Passthrough()}),
    "a branch in a subgraph": lambda model: chain(
        model, chain().branch(by_first_word, {"loud": upper, "quiet": Passthrough()})
    ),
    "timeouts and retries": lambda model: chain(model, upper, timeout=60, retries=2),
    "limits on the whole text": lambda model: chain(model, upper, output_type=Annotated[str, Field(min_length=6)]),
}


@pytest.mark.parametrize("route", ROUTES)
async def test_the_first_token_reaches_the_caller_before_the_model_has_finished(route):
    flow = ROUTES[route](model := GatedModel()).compile()
    assert await read(flow.stream("up"), model.gate) == ["ONE", " TWO"]
    assert await flow.invoke("up") == "ONE TWO"


@pytest.mark.parametrize("route", ROUTES)
async def test_the_first_token_is_an_event_before_the_model_has_finished(route, store):
    run = Runner(ROUTES[route](model := GatedModel()).compile(), store=store).run("up")
    async with asyncio.timeout(PATIENCE):
        async for event in run:
            if event.type == "node_delta" and "ONE" in event.text:
                model.gate.set()
    assert (await run).output == "ONE TWO"


async def test_the_first_token_comes_over_http_while_the_server_holds_back_the_rest():
    gates = threading.Event(), threading.Event()
    replies = [
        Raw([chunk(content="one"), gate, chunk(content=" two"), chunk("stop"), DONE], headers=SSE) for gate in gates
    ]
    with MockOpenAI(*replies) as server:
        flow = chain(PromptTemplate("Count {what}"), server.model(), upper).compile()
        async with Runner(flow, store="memory") as runner, asyncio.timeout(PATIENCE / 2):
            assert await read(flow.stream({"what": "up"}), gates[0]) == ["ONE", " TWO"]
            seen = []
            async for event in runner.run("up"):
                if event.type in ("text_delta", "node_delta", "node_end"):
                    seen.append((event.path[-1], getattr(event, "text", "end")))
                if event.type == "node_delta":
                    gates[1].set()
    assert seen[:4] == [("prompt", "end"), ("model", "one"), ("upper", "ONE"), ("model", " two")]
    assert [name for name, text in seen if text == "end"] == ["prompt", "model", "upper"]


async def test_a_callers_chunk_comes_out_before_the_next_goes_in():
    gate = asyncio.Event()

    async def typed():
        yield "one"
        await gate.wait()
        yield " two"

    assert await read(chain(chain(upper), Passthrough()).compile().transform(typed()), gate) == ["ONE", " TWO"]


async def test_a_sync_generator_streams_from_its_thread():
    gate = threading.Event()

    def count(_) -> Iterator[str]:
        yield "one"
        assert gate.wait(PATIENCE)
        yield " two"

    assert await read(chain(count, upper).compile().stream(None), gate) == ["ONE", " TWO"]


async def test_a_models_chunks_join_into_its_reply():
    parts = [Reasoning("Hm."), "one two", ToolCall("pay", {"amount": 5}, "c1")]
    flow = chain(ScriptedModel(parts, parts)).compile()
    chunks = await read(flow.stream("Go"))
    assert [each.text for each in chunks] == ["one", " two", ""]
    assert join_chunks(chunks) == await flow.invoke("Go")


async def test_an_empty_reply_is_empty_text_and_no_empty_stream():
    flow = chain(ScriptedModel("", ""), upper).compile()
    assert (await flow.invoke("Hush"), await read(flow.stream("Hush"))) == ("", [""])


async def test_a_branchs_target_gets_the_chunk_that_decided_and_the_others_do_not_run():
    flow = chain(yielding("one", " two")).branch(by_first_word, {"loud": listed, "quiet": pytest.fail}).compile()
    assert await flow.invoke(None) == ["one", " two"]


async def test_fan_out_gives_each_reader_its_own_copy_of_every_chunk():
    async def grow(_) -> AsyncIterator[list[int]]:
        reused = [1]
        yield reused
        reused[0] = 2
        yield reused

    async def spoil(chunks: AsyncIterator[list[int]]) -> None:
        async for each in chunks:
            each.clear()

    async def first(chunks: AsyncIterator[Any]) -> Any:
        return await anext(chunks)

    flow = chain(grow).parallel({"spoil": spoil, "first": first, "all": listed, "whole": lambda each: each}).compile()
    assert await flow.invoke(None) == {"spoil": None, "first": [1], "all": [[1], [2]], "whole": [1, 2]}


async def test_streams_interleave_at_fan_in_each_in_its_own_order():
    gates = [asyncio.Event() for _ in range(4)]

    def speaker(name, turns):
        async def speak(_) -> AsyncIterator[str]:
            yield name
            for turn in turns:
                await gates[turn].wait()
                yield str(turn)

        return speak

    graph = Graph("flow").add_node("a", speaker("a", [1, 3])).add_node("b", speaker("b", [2])).add_node("both", upper)
    for edge in (START, "a"), (START, "b"), ("a", "both"), ("b", "both"), ("both", END):
        graph.add_edge(*edge)
    assert await read(graph.compile().stream(None), *gates) == ["A", "B", "1", "2", "3"]


async def test_the_chunks_of_a_parallel_stage_come_under_their_keys_as_the_declared_type():
    model = GatedModel()
    flow = chain(output_type=dict[str, str]).parallel({"said": model, "length": lambda text: text * 2}).compile()
    chunks = await read(flow.stream("ab"), asyncio.Event(), model.gate)
    assert chunks == [{"length": "abab"}, {"said": "one"}, {"said": " two"}, {"said": ""}]
    assert join_chunks(chunks) == await flow.invoke("ab")


async def test_two_streams_may_not_set_one_key():
    graph = Graph("flow").add_node("a", yielding({"k": 1})).add_node("b", yielding({"k": 2})).add_node("both", listed)
    for edge in (START, "a"), (START, "b"), ("a", "both"), ("b", "both"), ("both", END):
        graph.add_edge(*edge)
    with pytest.raises(InvalidInput, match="both 'a' and 'b' set the key 'k'"):
        await graph.compile().invoke(None)


async def test_a_merge_function_gets_whole_values_even_for_a_node_that_reads_chunks():
    graph = Graph("flow").add_node("a", yielding("a", "b")).add_node("b", yielding("c", "d"))
    graph.add_node("both", listed, merge="+".join)
    for edge in (START, "a"), (START, "b"), ("b", "both"), ("a", "both"), ("both", END):
        graph.add_edge(*edge)
    assert await graph.compile().invoke(None) == ["cd+ab"]


async def test_an_extractor_gets_the_whole_value():
    workflow = Workflow("flow").add_node("words", yielding("a", "bc"), From(START))
    workflow.add_node("read", listed, From("words", extract=len)).set_output(From("read"))
    assert await workflow.compile().invoke(None) == [3]


async def test_chunks_without_the_input_key_are_passed_over_but_some_chunk_must_have_it():
    producer = yielding({"a": "x"}, {"b": "y"}, {"a": "z"})
    assert await chain(producer).append(listed, input_key="a").compile().invoke(None) == ["x", "z"]
    with pytest.raises(InvalidInput, match=r"'listed'.*has no 'c'"):
        await chain(producer).append(listed, input_key="c").compile().invoke(None)


@dataclass
class Pair:
    left: str = "?"
    right: str = "?"


class Titled(BaseModel):
    title: str
    body: str


async def test_a_record_whose_fields_are_streamed_comes_whole():
    async def pairs(chunks: AsyncIterator[Pair]) -> list[Pair]:
        return [each async for each in chunks]

    fields = {"left": yielding("a", "b"), "right": yielding("c", "d")}
    assert await read(chain(output_type=Pair).parallel(fields).compile().stream(None)) == [Pair("ab", "cd")]
    assert await chain().parallel(fields).append(pairs).compile().invoke(None) == [Pair("ab", "cd")]
    assert await chain().parallel(fields).append(chain(pairs)).compile().invoke(None) == [Pair("ab", "cd")]


@pytest.mark.parametrize(
    ("output_type", "chunks", "expected"),
    [
        (Titled, [{"title": "T"}, {"body": "a"}, {"body": "b"}], [Titled(title="T", body="ab")]),
        (Literal["yes", "no"], ["y", "es"], ["y", "es"]),
        (int, ["1", "2"], [12]),
    ],
)
async def test_the_output_type_is_that_of_the_whole_and_not_of_each_chunk(output_type, chunks, expected):
    flow = chain(yielding(*chunks), output_type=output_type).compile()
    assert await read(flow.stream(None)) == expected
    assert await flow.invoke(None) == join_chunks(expected)


async def test_a_chunk_of_the_wrong_type_names_its_reader():
    with pytest.raises(InvalidInput, match="The input of 'upper' is wrong"):
        await chain(yielding({"a": 1}, {"b": 2}), upper).compile().invoke(None)


@pytest.mark.parametrize(
    ("chunks", "joined"),
    [
        (["a", None, "b"], "ab"),
        ([b"a", b"b"], b"ab"),
        ([[1], [2, 3]], [1, 2, 3]),
        ([1, 2.5], 2.5),
        ([True, False], False),
        ([None, None], None),
        ([{"a": "x", "n": {"k": 1}}, {"a": "y", "n": {"k": 2}, "b": [1]}], {"a": "xy", "n": {"k": 2}, "b": [1]}),
        (
            [Message("assistant", usage=Usage(1, 2)), Message.assistant("a"), Message.assistant("b")],
            Message("assistant", Message.assistant("ab").content, usage=Usage(1, 2)),
        ),
    ],
)
async def test_chunks_are_joined_for_a_node_that_takes_a_value(chunks, joined):
    assert await chain(yielding(*chunks), lambda whole: [whole]).compile().invoke(None) == [joined]


@pytest.mark.parametrize("chunks", [["a", 1], [(1,), (2,)], [Message.user("a"), Message.assistant("b")]])
async def test_other_chunks_cannot_be_joined(chunks):
    with pytest.raises(UnstorableValue, match="can't be joined"):
        await chain(yielding(*chunks), idempotent=True).compile().invoke(None)


async def test_records_stream_with_a_join_function():
    async def pairs(_) -> AsyncIterator[Pair]:
        yield Pair("a")
        yield Pair("b")

    with pytest.raises(InvalidGraph, match="join function"):
        chain(pairs)
    flow = chain(pairs, join=lambda chunks: chunks[-1]).compile()
    assert (await read(flow.stream(None)), await flow.invoke(None)) == ([Pair("a"), Pair("b")], Pair("b"))


@pytest.mark.parametrize("between", [(), (Passthrough(),), (upper,), (chain(upper),)])
async def test_an_empty_stream_is_fine_until_a_value_is_needed(between):
    flow = chain(yielding(), *between).compile()
    assert await read(flow.stream(None)) == []
    assert await chain(yielding(), *between, listed).compile().invoke(None) == []
    with pytest.raises(NoOutput, match="empty stream"):
        await flow.invoke(None)
    with pytest.raises(InvalidInput, match=r"'len'.*empty"):
        await chain(yielding(), *between, len).compile().invoke(None)


async def test_a_callers_empty_stream():
    assert await read(chain(upper).compile().transform(streamed([]))) == []
    assert await chain(listed).compile().collect(streamed([])) == []
    with pytest.raises(InvalidInput, match="empty"):
        await chain(len).compile().collect(streamed([]))


def endless(kind: str, closed: list[str]):
    async def waiting(_) -> AsyncIterator[str]:
        try:
            yield "a"
            await asyncio.Event().wait()
        finally:
            closed.append(kind)

    async def busy(_) -> AsyncIterator[str]:
        try:
            for _ in range(1_000_000):
                yield "a"
        except GeneratorExit:
            closed.append(kind)

    def sync(_) -> Iterator[str]:
        try:
            for _ in range(PATIENCE * 1000):
                yield "a"
                threading.Event().wait(0.001)
        except GeneratorExit:
            closed.append(kind)

    return {"waiting": waiting, "busy": busy, "sync": sync}[kind]


@pytest.mark.parametrize("kind", ["waiting", "busy", "sync"])
async def test_closing_the_generator_stops_every_node(kind):
    flow = chain(endless(kind, closed := []), chain(upper)).compile()
    async with aclosing(flow.stream(None)) as chunks:
        assert await anext(chunks) == "A"
    assert closed == [kind]
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_a_reader_that_just_leaves_stops_them_too():
    async for _ in chain(endless("waiting", closed := []), upper).compile().stream(None):
        running = asyncio.all_tasks() - {asyncio.current_task()}
        break
    gc.collect()
    await asyncio.wait(running, timeout=PATIENCE)
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
    assert closed == ["waiting"]


async def test_cancelling_the_reader_stops_the_callers_stream():
    got = asyncio.Event()
    reader = asyncio.create_task(read(chain(upper).compile().transform(endless("waiting", closed := [])(None)), got))
    await got.wait()
    reader.cancel()
    await asyncio.wait([reader])
    assert reader.cancelled() and closed == ["waiting"]


async def test_closing_the_generator_hangs_up_on_the_server():
    with MockOpenAI(Raw([chunk(content="one")], headers=SSE, then="hang")) as server:
        flow = chain(server.model(), upper).compile()
        async with Runner(flow, store="memory"):
            async with aclosing(flow.stream("Go")) as chunks:
                assert await anext(chunks) == "ONE"
            assert await asyncio.to_thread(server.requests[0].closed.wait, PATIENCE)


@pytest.mark.parametrize("kind", ["waiting", "busy", "sync"])
async def test_a_timeout_stops_a_generator(kind):
    flow = chain(endless(kind, []), timeout=0.02, idempotent=True).compile()
    with pytest.raises(NodeTimeout):
        async with Runner(flow, store="memory") as runner:
            await runner.run(None)


def failing_once(seen: asyncio.Event):
    attempts = itertools.count()

    async def produce(_) -> AsyncIterator[str]:
        if not next(attempts):
            yield "void"
            await seen.wait()
            raise ConnectionError("cut")
        yield "one"
        yield " two"

    return produce


async def test_a_producers_error_comes_after_its_chunks_and_no_reader_takes_them_for_the_whole():
    ended, seen = [], asyncio.Event()

    async def relay(chunks: AsyncIterator[str]) -> AsyncIterator[str]:
        async for each in chunks:
            yield each
        ended.append(True)

    chunks = chain(failing_once(seen), relay).compile().stream(None)
    assert await anext(chunks) == "void"
    seen.set()
    with pytest.raises(ConnectionError) as raised:
        await anext(chunks)
    assert "flow/produce" in raised.value.__notes__[0] and not ended


@pytest.mark.parametrize("reader", [upper, chain(upper, idempotent=True)], ids=["function", "subgraph"])
async def test_a_retried_producers_first_chunks_are_void(reader):
    seen = asyncio.Event()
    flow = chain().append(failing_once(seen), retries=AT_ONCE).append(reader, idempotent=True).compile()
    chunks = flow.stream(None)
    assert await anext(chunks) == "VOID"
    seen.set()
    with pytest.raises(StreamBroken) as raised:
        await anext(chunks)
    assert raised.value.output == "ONE TWO"


async def test_a_reader_with_effects_is_not_silently_run_again():
    seen = asyncio.Event()
    flow = chain().append(failing_once(seen), retries=AT_ONCE).append(upper).compile()
    with pytest.raises(OutcomeUnknown, match="flow/upper"):
        await read(flow.stream(None), seen)


async def test_a_retry_before_the_first_chunk_is_not_noticed():
    model = ScriptedModel(ConnectionError("down"), "one two")
    assert await read(chain().append(model, retries=AT_ONCE).append(upper).compile().stream("Go")) == ["ONE", " TWO"]


async def test_a_retried_reader_gets_the_stream_from_its_start():
    model, attempts = GatedModel(), itertools.count()

    async def flaky(chunks: AsyncIterator[str]) -> list[str]:
        if not next(attempts):
            await anext(chunks)
            raise ConnectionError
        model.gate.set()
        return await listed(chunks)

    assert await read(chain(model).append(flaky, retries=AT_ONCE).compile().stream("Go")) == [["one", " two"]]


async def test_a_model_that_is_cut_off_and_asked_again_leaves_nothing_of_its_first_try(store):
    gate = threading.Event()
    with MockOpenAI(Raw([chunk(content="void"), gate], headers=SSE, then="cut"), "one two") as server:
        flow = chain(server.model()).append(upper, idempotent=True).compile()
        async with Runner(flow, store=store) as runner:
            run, seen = runner.run("Go"), []
            async for event in run:
                if event.type in ("node_delta", "retry"):
                    seen.append(getattr(event, "text", "retry"))
                    gate.set()
            assert (await run).output == "ONE TWO"
    assert seen == ["VOID", "retry", "ONE TWO"]


async def test_a_producer_that_pauses_midway_streams_again_on_resume(store):
    seen = asyncio.Event()

    async def ask(_, ctx: Context) -> AsyncIterator[str]:
        yield "one "
        await seen.wait()
        yield ctx.interrupt("Next?", str)

    flow = chain(ask).append(upper, idempotent=True).compile()
    runner = Runner(flow, store=store, listeners=[lambda event: event.path[-1] == "upper" and seen.set()])
    assert (await answer(runner, await runner.run(None), "two")).output == "ONE TWO"
    with pytest.raises(UsageError, match="flow/ask paused"):
        await read(flow.stream(None))


async def test_a_callers_stream_that_raises_fails_the_call():
    seen = asyncio.Event()
    with pytest.raises(ConnectionError, match="cut"):
        await read(chain(upper).compile().transform(failing_once(seen)(None)), seen)
    with pytest.raises(ConnectionError, match="cut"):
        await chain(pytest.fail).compile().collect(failing_once(seen)(None))


async def test_a_callers_stream_is_read_once_even_if_the_graph_replays():
    attempts = itertools.count()

    async def flaky(chunks: AsyncIterator[str]) -> AsyncIterator[str]:
        async for each in chunks:
            yield each
            if not next(attempts):
                raise ConnectionError

    flow = chain().append(flaky, retries=AT_ONCE).append(upper, idempotent=True).compile()
    assert await flow.collect(streamed("abc")) == "ABC"


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("kind", ["waiting", "busy"])
async def test_a_nodes_error_does_not_wait_for_the_end_of_the_callers_stream(kind, nested):
    async def refuse(chunks: AsyncIterator[str]) -> None:
        raise KeyError(await anext(chunks))

    flow = chain(upper, chain(refuse) if nested else refuse).compile()
    async with aclosing(endless(kind, closed := [])(None)) as source, asyncio.timeout(PATIENCE):
        with pytest.raises(KeyError):
            await flow.collect(source)
    assert closed == [kind]


async def test_a_pause_does_not_wait_for_it_either():
    async def ask(chunks: AsyncIterator[str], ctx: Context) -> None:
        ctx.interrupt(await anext(chunks))

    async with asyncio.timeout(PATIENCE):
        with pytest.raises(UsageError, match="flow/ask paused"):
            await chain(ask).compile().collect(endless("waiting", [])(None))


async def test_a_subgraph_that_is_retried_still_gets_all_of_the_callers_stream():
    failed = asyncio.Event()

    async def typed():
        yield "a"
        await failed.wait()
        yield "b"

    async def flaky(chunks: AsyncIterator[str]) -> str:
        if not failed.is_set():
            failed.set()
            raise ConnectionError
        return "".join(await listed(chunks))

    assert await chain(chain(flaky), retries=AT_ONCE).compile().collect(typed()) == "ab"


async def test_the_work_per_chunk_does_not_grow_with_their_number():
    async def count(size: int) -> AsyncIterator[str]:
        for _ in range(size):
            yield "a"

    flow = chain(count, chain(upper)).compile()

    async def calls_per_chunk(size: int) -> float:
        calls = itertools.count()
        sys.setprofile(lambda *_: next(calls))
        try:
            assert len(await read(flow.stream(size))) == size
        finally:
            sys.setprofile(None)
        return next(calls) / size

    assert await calls_per_chunk(5000) <= await calls_per_chunk(500)


async def test_only_the_joined_value_is_stored(store):
    runner = Runner(chain(yielding(*"a" * 100_000), upper).compile(), store=store)
    result = await runner.run(None)
    assert result.output == "A" * 100_000
    assert len([event async for event in runner.events(result.run_id)]) == 8
