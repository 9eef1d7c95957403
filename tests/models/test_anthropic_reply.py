"""What is made of Anthropic's replies, whole and streamed."""

import json

import msgspec
import pytest

from bide.errors import ModelError
from bide.events import ReasoningDelta, TextDelta, ToolCallDelta
from bide.messages import Message, Text, ToolCall, Usage
from bide.models.anthropic import Anthropic
from tests.mock_server import MockServer, Raw, event
from tests.models.support import HI, streamed

THINKING = {"type": "thinking", "thinking": "Hm, yes.", "signature": "sig"}
CALL = {"type": "tool_use", "id": "toolu_1", "name": "pay", "input": {"to": "Zoë"}}
SEARCH = {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "fees"}}
PAGE = {"type": "web_search_result", "title": "Fees", "url": "https://a.example", "encrypted_content": "e"}
FOUND = {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": [PAGE]}
START = {"type": "message_start", "message": {"content": [], "usage": {"input_tokens": 5, "output_tokens": 1}}}
STOP = {"type": "message_stop"}


def text(words):
    return {"type": "text", "text": words}


def whole(*content, stop_reason="end_turn", **fields):
    return {"type": "message", "role": "assistant", "content": content, "stop_reason": stop_reason, **fields}


def stored(reply):
    return msgspec.json.decode(msgspec.json.encode(reply), type=Message)


def begin(index, block):
    return {"type": "content_block_start", "index": index, "content_block": block}


def more(index, kind, **fields):
    return {"type": "content_block_delta", "index": index, "delta": {"type": f"{kind}_delta", **fields}}


def end(reason="end_turn", **usage):
    return {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}


async def read(*events):
    with MockServer(Raw("".join(map(event, events)))) as server:
        return await streamed(Anthropic("claude", base_url=server.origin, max_retries=0))


async def read_whole(*content, **fields):
    with MockServer(whole(*content, **fields)) as server:
        return await Anthropic("claude", base_url=server.origin, max_retries=0).generate(HI)


async def test_a_plain_reply_is_small():
    reply = await read_whole(text(""), text("Hi"), CALL | {"caller": {"type": "direct"}}, stop_reason="tool_use")
    assert reply == Message("assistant", (Text("Hi"), ToolCall("pay", {"to": "Zoë"}, "toolu_1")), "tool_calls")


async def test_a_stream_gives_deltas_and_then_every_block_in_order():
    source = {"type": "web_search_result_location", "url": "https://a.example", "title": "Fees", "cited_text": "2%"}
    deltas, reply = await read(
        START,
        begin(0, THINKING | {"thinking": "", "signature": ""}),
        more(0, "thinking", thinking="Hm"),
        more(0, "signature", signature="sig"),
        {"type": "content_block_stop", "index": 0},
        {"type": "ping"},
        begin(1, SEARCH | {"input": {}}),
        more(1, "input_json", partial_json='{"query": "fees"}'),
        begin(2, FOUND),
        begin(3, text("")),
        more(3, "citations", citation=source),
        more(3, "text", text="It is "),
        more(3, "colour", colour="red"),
        more(3, "text", text="2%."),
        begin(4, CALL | {"input": {}}),
        more(4, "input_json", partial_json='{"to":'),
        more(4, "input_json", partial_json='"Al"}'),
        begin(5, CALL | {"id": "toolu_2", "input": {}}),
        more(5, "input_json", partial_json=""),
        end("tool_use"),
        STOP,
    )
    pieces = [ToolCallDelta(piece, index, "pay") for piece, index in [("", 0), ('{"to":', 0), ('"Al"}', 0), ("", 1)]]
    assert deltas == [ReasoningDelta("Hm"), TextDelta("It is "), TextDelta("2%."), *pieces]
    thought, search, found, said, cited, *calls = reply.content
    assert (thought.text, thought.opaque, said) == ("Hm", {"signature": "sig"}, Text("It is 2%."))
    assert (search.name, search.arguments, search.id) == ("web_search", {"query": "fees"}, "srvtoolu_1")
    assert (found.name, found.text, found.call_id) == ("web_search", "Fees https://a.example", "srvtoolu_1")
    assert (cited.url, cited.title, cited.quote, cited.claim) == ("https://a.example", "Fees", "2%", "It is 2%.")
    assert calls == reply.tool_calls == [ToolCall("pay", {"to": "Al"}, "toolu_1"), ToolCall("pay", {}, "toolu_2")]
    assert stored(reply) == reply


async def test_an_unknown_block_keeps_what_its_deltas_bring():
    block = {"type": "compaction", "content": None}
    _, reply = await read(START, begin(0, block), more(0, "compaction", content="So far"), end(), STOP)
    assert (reply.text, reply.content[0].opaque) == ("", block | {"content": "So far"})


async def test_later_counts_replace_earlier_ones_and_input_includes_the_cache():
    counts = {"cache_read_input_tokens": 100, "cache_creation_input_tokens": 20, "input_tokens": None}
    last = end(output_tokens=9, output_tokens_details={"thinking_tokens": 4})
    assert (await read(START, end(output_tokens=3, **counts), last, STOP))[1].usage == Usage(125, 9, 100, 4)


@pytest.mark.parametrize(
    ("theirs", "alone", "with_call"),
    [
        ("end_turn", "stop", "tool_calls"),
        ("stop_sequence", "stop", "tool_calls"),
        ("tool_use", "malformed_call", "tool_calls"),
        ("max_tokens", "length", "length"),
        ("pause_turn", "pause", "pause"),
        ("refusal", "refusal", "refusal"),
        ("model_context_window_exceeded", "context_overflow", "context_overflow"),
        ("schema_enforcement_failed", "error", "error"),
    ],
)
async def test_only_a_normal_ending_is_an_answer(theirs, alone, with_call):
    reply = await read_whole(text("So"), stop_reason=theirs)
    assert (reply.finish_reason, reply.is_answer) == (alone, alone == "stop")
    assert (await read_whole(CALL, stop_reason=theirs)).finish_reason == with_call


async def test_arguments_that_are_cut_off_or_too_deep_are_malformed():
    _, cut = await read(START, begin(0, CALL), more(0, "input_json", partial_json='{"to'), end("max_tokens"), STOP)
    assert cut.tool_calls == [ToolCall("pay", {}, "toolu_1", '{"to')]
    deep = await read_whole(CALL | {"input": {"a": json.loads("[" * 150 + "]" * 150)}})
    assert stored(deep).tool_calls[0].malformed


@pytest.mark.parametrize(("kind", "retryable"), [("overloaded_error", True), ("invalid_request_error", False)])
async def test_an_error_in_a_stream_is_judged_by_its_type(kind, retryable):
    with pytest.raises(ModelError, match="No luck") as caught:
        await read(START, begin(0, text("So")), {"type": "error", "error": {"type": kind, "message": "No luck"}})
    assert (caught.value.status, caught.value.retryable) == (200, retryable)


@pytest.mark.parametrize(
    ("events", "cause"),
    [
        ([START, begin(0, text("So")), end()], "ended before"),
        ([START, begin(0, text("So")), STOP], "ended before"),
        ([end(), STOP], "ended before"),
        ([START, START], "second message"),
        ([START, more(10**12, "text", text="So")], "never begun"),
        ([START, begin(0, CALL), begin(0, CALL)], "one index"),
        ([START, begin(0, CALL), more(0, "text", text="So")], "continued by a text_delta"),
        ([START, begin(0, CALL | {"name": ""})], "no name"),
        ([START, begin(0, FOUND | {"content": json.loads("[" * 150 + "]" * 150)}), end(), STOP], "too deeply"),
    ],
)
async def test_a_broken_stream_is_an_error_worth_retrying(events, cause):
    with pytest.raises(ModelError, match=cause) as caught:
        await read(*events)
    assert caught.value.retryable
