import json
import random
import threading
from itertools import repeat

import aiohttp
import pytest

from bide.errors import ModelError, UsageError
from bide.events import ReasoningDelta, TextDelta, ToolCallDelta
from bide.messages import Citation, Image, Message, Reasoning, ServerToolCall, ServerToolResult, Text, ToolCall, Usage
from tests.mock_openai import DONE, Raw, chunk, event
from tests.models.support import HI, ask, failure, streamed, whole


def fragment(index=None, id=None, name=None, arguments=None):
    return chunk(tool_calls=[{"index": index, "id": id, "function": {"name": name, "arguments": arguments}}])


async def test_a_reply_is_the_same_whole_and_streamed(server):
    server.default = [Reasoning("Let me see"), "One moment", ToolCall("pay", {"amount": 5}, "c1")]
    model = server.model()
    reply = await model.generate(HI)
    deltas, streamed_reply = await streamed(model)

    assert reply == streamed_reply
    assert (reply.reasoning, reply.text, reply.finish_reason) == ("Let me see", "One moment", "tool_calls")
    assert reply.tool_calls == [ToolCall("pay", {"amount": 5}, "c1")]
    assert reply.usage == Usage(10, 5)
    assert deltas == [
        *map(ReasoningDelta, ["Let", " me", " see"]),
        *map(TextDelta, ["One", " moment"]),
        ToolCallDelta('{"amou', 0, "pay"),
        ToolCallDelta('nt": 5}', 0, "pay"),
    ]


async def test_text_arrives_before_the_rest_is_written_and_reply_reads_what_is_left(server):
    go_on = threading.Event()
    server.add(Raw([chunk(content=""), chunk(content="Hel"), go_on, chunk(content="lo"), chunk("stop"), DONE]))
    async with server.model(timeout=10, max_retries=0).stream(HI) as stream:
        assert await anext(aiter(stream)) == TextDelta("Hel")
        go_on.set()
        assert (await stream.reply()).text == "Hello"
        assert (await stream.reply()).text == "Hello"


async def test_a_stream_that_was_left_early_has_no_reply(server):
    server.add("one two")
    async with server.model().stream(HI) as stream:
        await anext(aiter(stream))
    with pytest.raises(UsageError, match="closed before its end"):
        await stream.reply()


A, B = ToolCall("a", {"x": 1}, "1"), ToolCall("b", {"y": 2}, "2")
JOINED_CALLS = {
    "alternating": (
        [(0, "1", "a", '{"x"'), (1, "2", "b", '{"y"'), (0, None, None, ":1}"), (1, None, None, ":2}")],
        [A, B],
    ),
    "odd indexes": ([(3, "1", "a", '{"x":1}'), (-1, "2", "b", '{"y":2}')], [A, B]),
    "one index": ([(0, "1", "a", '{"x":1}'), (0, "2", "b", '{"y"'), (0, None, None, ":2}")], [A, B]),
    "no index": ([(None, "1", "a", '{"x":1}'), (None, "2", "b", '{"y":2}')], [A, B]),
    "no index or id": ([(None, "", "a", "{}"), (None, "", "a", '{"x":1}')], [ToolCall("a"), ToolCall("a", {"x": 1})]),
    "empty id and name later": ([(0, "1", "a", '{"x"'), (0, "", "", ":1}")], [A]),
    "id and name repeated": ([(0, "1", "a", '{"x"'), (0, "1", "a", ":1}")], [A]),
    "name repeated, no id": ([(0, "", "a", '{"x":'), (0, "", "a", "{}}")], [ToolCall("a", {"x": {}})]),
    "no arguments": ([(0, "1", "a")], [ToolCall("a", {}, "1")]),
    "arguments as an object": ([(0, "1", "a", {"x": 1})], [A]),
    "cut-off arguments": ([(0, "1", "a", '{"x":')], [ToolCall("a", {}, "1", malformed='{"x":')]),
}


@pytest.mark.parametrize(("fragments", "calls"), JOINED_CALLS.values(), ids=JOINED_CALLS)
async def test_call_fragments_are_joined(server, fragments, calls):
    server.add(Raw([*(fragment(*fields) for fields in fragments), DONE]))
    deltas, reply = await streamed(server.model())
    assert reply.tool_calls == calls
    assert {(delta.index, delta.name) for delta in deltas} == {(i, call.name) for i, call in enumerate(calls)}


@pytest.mark.parametrize(
    ("second", "complaint"),
    [(fragment(0, "1", "b"), "disagree"), (fragment(0, "2"), "disagree"), (chunk(role="user"), "role 'user'")],
    ids=["name", "id", "role"],
)
async def test_fragments_that_disagree_are_an_error(server, second, complaint):
    server.add(Raw([fragment(0, "1", "a"), second, DONE]))
    with pytest.raises(ModelError, match=complaint):
        await streamed(server.model(max_retries=0))


CALL = {"id": "1", "function": {"name": "a"}}


@pytest.mark.parametrize(
    ("response", "reason", "text"),
    [
        (whole(None, content="Hi"), "stop", "Hi"),
        (whole("eos", content="Hi"), "stop", "Hi"),
        (whole("tool_calls", content="Hi"), "stop", "Hi"),
        (whole("stop", tool_calls=[CALL]), "tool_calls", ""),
        (whole("length", tool_calls=[CALL]), "length", ""),
        (whole("model_length", content="H"), "length", "H"),
        (whole("content_filter"), "content_filter", ""),
        (whole("stop", refusal="I can't."), "refusal", "I can't."),
        (whole("stop", content="Hi", refusal=""), "stop", "Hi"),
        (whole("content_filter: PROHIBITED_CONTENT"), "content_filter", ""),
        (whole("function_call_filter: MALFORMED_FUNCTION_CALL"), "malformed_call", ""),
        (whole("model_context_window_exceeded", content="H"), "context_overflow", "H"),
        (whole("novel_reason"), "novel_reason", ""),
    ],
)
async def test_finish_reasons_are_normalised(server, response, reason, text):
    server.add(response)
    reply = await server.model().generate(HI)
    assert (reply.finish_reason, reply.text) == (reason, text)


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_content": "Hm"},
        {"reasoning": "Hm"},
        {"reasoning_details": [{"type": "reasoning.summary", "summary": "Hm"}]},
        {"reasoning": "Hm", "reasoning_details": [{"type": "reasoning.text", "text": "Hm"}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}]},
    ],
)
async def test_reasoning_is_read_once_in_each_spelling(server, fields):
    server.add(Raw([chunk(**fields), chunk(content="Yes"), DONE]))
    deltas, reply = await streamed(server.model())
    assert deltas == [ReasoningDelta("Hm"), TextDelta("Yes")]
    assert (reply.reasoning, reply.text) == ("Hm", "Yes")


@pytest.mark.parametrize("nest", [lambda usage: {"usage": usage}, lambda usage: {"x_groq": {"usage": usage}}])
async def test_the_last_usage_counts_and_includes_reasoning(server, nest):
    last = {
        "prompt_tokens": 10,
        "completion_tokens": 2,
        "total_tokens": 19,
        "prompt_tokens_details": {"cached_tokens": 4},
        "completion_tokens_details": {"reasoning_tokens": 7},
    }
    server.add(Raw([event(nest({"prompt_tokens": 10})), chunk("stop"), event(nest(last)), event({}), DONE]))
    assert (await ask(server.model(), stream=True)).usage == Usage(10, 9, 4, 7)


async def test_only_the_first_choice_is_read(server):
    other = event({"choices": [{"index": 1, "delta": {"content": "B"}}]})
    server.add(Raw([chunk(content="A"), other, DONE]))
    assert (await ask(server.model(), stream=True)).text == "A"


@pytest.mark.parametrize("byte_by_byte", [False, True])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
async def test_any_event_framing_is_read(server, monkeypatch, newline, byte_by_byte):
    if byte_by_byte:
        monkeypatch.setattr(aiohttp.StreamReader, "readany", lambda self: self.read(1))
    two_lines = 'data:{"choices":\ndata: [{"delta": {"content": "!"}}]}\n\n'
    body = ": ping\n\nevent: chunk\nid: 1\n" + chunk(content="你\u2028好") + two_lines + "data: [DONE]"
    server.add(Raw(body.replace("\n", newline)))
    assert (await ask(server.model(), stream=True)).text == "你\u2028好!"


@pytest.mark.parametrize(
    ("ending", "then"), [(chunk("stop"), "end"), (chunk("stop"), "cut"), (DONE, "end"), (DONE, "cut"), (DONE, "hang")]
)
async def test_a_finish_reason_or_the_end_marker_makes_a_stream_whole(server, ending, then):
    server.add(Raw([chunk(content="Hi"), ending], then=then))
    assert (await ask(server.model(max_retries=0), stream=True)).text == "Hi"


@pytest.mark.parametrize("then", ["end", "cut"])
async def test_a_stream_with_neither_is_an_error_each_time_its_reply_is_asked_for(server, then):
    server.add(Raw([chunk(content="Hi"), fragment(0, "1", "pay", "{}")], then=then))
    async with server.model(max_retries=0).stream(HI) as stream:
        for _ in range(2):
            with pytest.raises(ModelError) as caught:
                await stream.reply()
            assert caught.value.retryable


async def test_a_server_that_ignores_the_stream_flag_is_understood(server):
    server.add(Raw(json.dumps(json.loads(whole(content="Hi").body), indent=2)))
    deltas, reply = await streamed(server.model())
    assert (deltas, reply.text) == ([TextDelta("Hi")], "Hi")


@pytest.mark.parametrize(
    ("ending", "retryable"),
    [
        (event({"error": {"message": "Oops", "code": 400}}), False),
        (event({"error": {"message": "Oops", "code": "502"}}), True),
        (event({"error": {"message": "Oops", "code": "bad_tool", "status_code": 400}}), False),
        (event({"error": {"message": "Oops", "type": "invalid_request_error"}}), False),
        (event({"error": {"message": "Oops", "code": "insufficient_quota"}}), False),
        (event({"error": "Oops"}), True),
        (event({"message": "Oops"}), True),
        (event({"choices": [{"error": {"message": "Oops", "code": 429}}]}), True),
        (json.dumps({"error": {"message": "Oops", "code": 503}}, indent=2) + "\n\n", True),
    ],
)
async def test_an_error_inside_a_stream_is_raised_even_after_the_finish_reason(server, ending, retryable):
    server.add(Raw([chunk("stop", content="Hi"), ending, DONE]))
    with pytest.raises(ModelError, match="Oops") as caught:
        await streamed(server.model(max_retries=0))
    assert (caught.value.status, caught.value.retryable) == (200, retryable)


@pytest.mark.parametrize(
    "body",
    [
        "",
        "<html>Sign in</html>",
        "[]",
        '{"choices": []}',
        '{"choices": 3}',
        b'{"choices": [{"message": {"content": "\xff"}}]}',
        '{"error":' + "[" * 100_000,
        whole("error", content="Hi").body,
        whole(tool_calls=[{"id": "1"}]).body,
        whole(audio={"data": "?"}).body,
        whole(images=[{"image_url": {"url": "data:image/png;base64,"}}]).body,
        whole(extra_content=json.loads("[" * 150 + "]" * 150)).body,
    ],
    ids=lambda body: repr(body[:30]),
)
async def test_a_body_that_is_no_reply_is_a_model_error(server, body):
    server.add(Raw(body))
    assert (await failure(server.model(max_retries=0))).status == 200


async def test_a_garbled_stream_gives_a_reply_or_a_model_error(server):
    details = [{"type": "reasoning.text", "text": "Hm", "index": 0}]
    events = [chunk(reasoning_details=details), chunk(content="好"), fragment(0, "1", "a", "{}"), chunk("stop"), DONE]
    model, chance, outcomes = server.model(max_retries=0), random.Random(1), set()
    for _ in range(300):
        body = bytearray("".join(events).encode())
        start = chance.randrange(len(body))
        body[start : start + chance.choice([1, 4, 999])] = chance.choice([b"", b"\n", b"\xff", b"null", b'"', b"7"])
        server.add(Raw(bytes(body)))
        try:
            outcomes.add(type(await ask(model, stream=True)))
        except ModelError:
            outcomes.add(ModelError)
    assert outcomes == {Message, ModelError}


@pytest.mark.parametrize("reason", ["abort", "network_error"])
async def test_a_reply_that_the_server_broke_off_is_an_error(server, reason):
    choice = {"message": {"role": "assistant", "content": "Half an"}, "finish_reason": reason}
    server.add(*[Raw([json.dumps({"choices": [choice]}).encode()])] * 3)
    with pytest.raises(ModelError, match=reason):
        await server.model().generate([Message.user("Hi")])


async def test_annotations_are_citations_after_the_text(server):
    source = {"url": "https://example.com", "title": "Maps", "content": "It is", "start_index": 0, "end_index": 4}
    notes = [{"type": "url_citation", "url_citation": source}, {"type": "file", "file": {}}]
    server.add(Raw([chunk(annotations=notes), chunk(content="Oslo."), DONE]))
    text, citation = (await ask(server.model(), stream=True)).content
    assert text == Text("Oslo.")
    assert citation == Citation("https://example.com", "Maps", "It is", "Oslo", provider=citation.provider)


async def test_a_tool_that_the_server_ran_is_shown_once_and_never_called(server):
    search = {"index": 0, "type": "search", "arguments": '{"query": "Oslo"}'}
    ran = [chunk(executed_tools=[search]), chunk(executed_tools=[search | {"output": "Snow"}])]
    server.add(Raw([*ran, chunk("stop", content="Cold"), DONE]), "Done")
    model = server.model()
    reply = await ask(model, stream=True)
    await model.generate([reply])

    provider = reply.content[0].provider
    assert reply.content == (
        ServerToolCall("search", {"query": "Oslo"}, "search_0", provider=provider),
        ServerToolResult("search_0", "search", "Snow", provider=provider),
        Text("Cold"),
    )
    assert reply.is_answer
    assert server.requests[1].messages == [{"role": "assistant", "content": "Cold"}]


async def test_speech_is_joined_and_goes_back_as_its_transcript(server):
    pieces = [chunk(audio={"data": "YQ==", "transcript": "Hel"}), chunk(audio={"data": "Yg==", "transcript": "lo"})]
    server.add(Raw([*pieces, DONE]), "Done")
    model = server.model()
    reply = await ask(model, stream=True)
    await model.generate([reply])
    assert [(media.media_type, media.data) for media in reply.media] == [("audio/pcm", b"ab")]
    assert server.requests[1].messages == [{"role": "assistant", "content": "Hello"}]


async def test_a_generated_image_is_a_block(server):
    server.add(whole(images=[{"type": "image_url", "image_url": {"url": "data:image/png;base64,cG5n"}}]))
    assert (await server.model().generate(HI)).content == (Image("image/png", b"png"),)


async def test_endless_empty_chunks_are_a_stall(server):
    server.add(Raw(repeat(chunk(role="assistant", content="") + event({"choices": []}))))
    with pytest.raises(ModelError, match=r"0\.1 s"):
        await streamed(server.model(timeout=0.1, max_retries=0))
