"""A whole agent against a Chat Completions server."""

import json
import threading

import pytest

from bide import Agent, Message, ModelError, Runner, ToolCall, tool
from bide.messages import Reasoning, Text, Usage
from tests.mock_openai import DONE, MockOpenAI, Raw, chunk
from tests.support import answer, events_of


def fragment(index, arguments, name=None, id=None, **more):
    function = {"arguments": arguments} | ({"name": name} if name else {})
    return chunk(tool_calls=[{"index": index, "function": function, **more} | ({"id": id} if id else {})])


def stream(*pieces, then="end"):
    return Raw(pieces, headers={"Content-Type": "text/event-stream"}, then=then)


@pytest.fixture
def server():
    with MockOpenAI() as server:
        yield server


@pytest.fixture
def paid() -> list:
    return []


@pytest.fixture
async def runner(server, paid):
    @tool(confirm=lambda args: args["amount"] > 5000)
    def pay(amount: int = 1) -> str:
        paid.append(amount)
        return f"Paid {amount}."

    async with Runner(Agent("buyer", model=server.model(max_retries=1), tools=[pay])) as runner:
        yield runner


async def test_text_arrives_as_it_is_written_and_the_tool_waits_for_the_whole_reply(server, runner, paid):
    saw_text, saw_call = threading.Event(), threading.Event()
    opening = [chunk(role="assistant", content=""), chunk(content="Paying.")]
    call = fragment(0, '{"amount": 5}', "pay", "c1")
    server.add(stream(*opening, saw_text, call, saw_call, chunk("tool_calls"), DONE), "Done.")
    order = []
    async for event in (run := runner.run("Go")):
        order.append(event.type)
        if event.type == "text_delta":
            saw_text.set()
        elif event.type == "tool_call_delta":
            stored = [event.type async for event in runner.events(run.run_id)]
            assert (paid, stored[-1]) == ([], "model_start")
            saw_call.set()
    assert order[2:7] == ["model_start", "text_delta", "tool_call_delta", "message", "model_end"]
    assert (await run).messages[1].content == (Text("Paying."), ToolCall("pay", {"amount": 5}, "c1"))
    assert [message["content"] for message in server.requests[1].messages] == ["Go", "Paying.", "Paid 5."]


async def test_alternating_fragments_make_two_calls_each_with_its_own_arguments(server, runner):
    pieces = [fragment(0, '{"amo', "pay", "a"), fragment(1, '{"amount"', "pay", "b")]
    pieces += [fragment(0, 'unt": 1'), fragment(1, ": 2"), fragment(0, "0}"), fragment(1, "0}")]
    server.add(stream(*pieces, chunk("tool_calls"), DONE), "Done.")
    deltas = [event for event in await events_of(runner.run("Go")) if event.type == "tool_call_delta"]
    written = ["".join(delta.text for delta in deltas if delta.index == index) for index in (0, 1)]
    assert written == ['{"amount": 10}', '{"amount": 20}']
    results = [(message["tool_call_id"], message["content"]) for message in server.requests[1].messages[2:]]
    assert results == [("a", "Paid 10."), ("b", "Paid 20.")]


async def test_fragments_that_disagree_on_the_tool_are_an_error(server, runner, paid):
    pieces = [fragment(0, '{"amount"', "pay", "a"), fragment(0, ": 5}", "refund", "a"), chunk("tool_calls"), DONE]
    server.default = stream(*pieces)
    with pytest.raises(ModelError):
        await runner.run("Go")
    assert paid == []


@pytest.mark.parametrize("then", ["end", "cut"])
async def test_a_stream_that_stops_midway_is_retried_and_nothing_of_it_is_stored_or_run(then, server, runner, paid):
    broken = stream(chunk(content="Half"), fragment(0, '{"amount": 5}', "pay", "c1"), then=then)
    server.add(broken, broken, broken, "Whole.")
    with pytest.raises(ModelError):
        await runner.run("Go", run_id="r")
    assert [message.text for message in (await runner.get("r")).messages] == ["Go"]
    events = await events_of(runner.resume("r"))
    [retry] = [index for index, event in enumerate(events) if event.type == "retry"]
    assert [event.text for event in events[retry:] if event.type == "text_delta"] == ["Whole."]
    assert events[retry].path == ("buyer",)
    assert ([message.text for message in (await runner.get("r")).messages], paid) == (["Go", "Whole."], [])


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("finish_reason", ["tool_calls", "length"])
async def test_cut_off_arguments_run_nothing_and_the_next_request_is_well_formed(
    finish_reason, streamed, server, runner, paid
):
    server.add(Message("assistant", (ToolCall.parse("pay", '{"amount": 5'),), finish_reason), "Sorry.")
    runner.stream = streamed
    assert ((await runner.run("Go")).output, paid) == ("Sorry.", [])
    assert server.requests[1].messages[-1]["content"].startswith("Error")


async def test_a_reply_cut_off_after_a_calls_name_does_not_run_it_with_its_defaults(server, runner, paid):
    server.add(stream(fragment(0, "", "pay", "c1"), chunk("length"), DONE), "Sorry.")
    assert ((await runner.run("Go")).output, paid) == ("Sorry.", [])


async def test_streaming_or_not_the_same_is_stored_and_sent(server, runner):
    replies = [[Reasoning("I should pay."), "付款 now.", ToolCall("pay", {"amount": 5}, "c1")], "All done."]
    server.add(*replies, *replies)
    results, deltas = [], []
    for runner.stream in True, False:
        run = runner.run("Go")
        deltas.append({event.type async for event in run if event.type.endswith("_delta")})
        results.append(await run)
    assert deltas == [{"reasoning_delta", "text_delta", "tool_call_delta"}, set()]
    assert [bool(request.body.get("stream")) for request in server.requests] == [True, True, False, False]
    assert results[0].messages == results[1].messages and results[0].usage == results[1].usage == Usage(20, 10)
    assert server.requests[1].messages == server.requests[3].messages


async def test_reasoning_and_signatures_go_back_unchanged_after_a_resume(server, runner):
    signature = {"google": {"thought_signature": "c2lnbmVk+/=="}}
    call = fragment(0, '{"amount": 9000}', "pay", "c1", extra_content=signature)
    thinking = [chunk(reasoning_content="It is "), chunk(reasoning_content="a lot.")]
    server.add(stream(*thinking, call, chunk("tool_calls"), DONE), "Done.")
    assert (await answer(runner, await runner.run("Go"), True)).output == "Done."
    sent = server.requests[1].messages[1]
    [sent_call] = sent["tool_calls"]
    assert (sent["reasoning_content"], sent_call["extra_content"]) == ("It is a lot.", signature)
    assert (sent_call["id"], json.loads(sent_call["function"]["arguments"])) == ("c1", {"amount": 9000})


@pytest.mark.parametrize("reply", ["", Reasoning("Hmm.")], ids=["empty", "reasoning alone"])
async def test_a_reply_with_no_text_does_not_spoil_later_requests(reply, server, runner):
    server.add(reply)
    server.default = "Fine."
    await runner.run("Go", session_id="s")
    assert (await runner.run("Well?", session_id="s")).output == "Fine."
