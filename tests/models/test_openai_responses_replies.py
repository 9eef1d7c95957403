import json
from itertools import repeat

import pytest

from bide.errors import ContextOverflow, ModelError, UnsupportedContent
from bide.events import ReasoningDelta, TextDelta, ToolCallDelta
from bide.messages import Message, ServerToolCall, ServerToolResult, Text, ToolCall, Usage
from bide.models import OpenAIResponses
from tests.mock_server import MockServer, Raw, event
from tests.models.openai_support import called, response, response_stream, said, step, stored, thought
from tests.models.support import HI, failure, streamed


@pytest.fixture
def server():
    with MockServer() as mock:
        yield mock


@pytest.fixture
def model(server):
    return OpenAIResponses("mock", base_url=f"{server.origin}/v1", max_retries=0)


@pytest.fixture
def read(server, model):
    """The reply, which must be the same whole, streamed and stored."""

    async def both_ways(*output, **fields):
        server.add(response(*output, **fields), response_stream(*output, **fields))
        reply = await model.generate(HI)
        assert reply == (await streamed(model))[1] == stored(reply)
        return reply

    return both_ways


def ending(*output):
    return step("completed", None, response=response(*output))


async def test_a_plain_reply_holds_nothing_of_the_protocol(read):
    usage = {"input_tokens": 10, "output_tokens": 9, "input_tokens_details": {"cached_tokens": 4}}
    usage["output_tokens_details"] = {"reasoning_tokens": 7}
    reply = await read(said("Wait"), called(1, '{"n": 1}'), called(2, ""), called(3, "{"), usage=usage)
    calls = ToolCall("pay", {"n": 1}, "call_1"), ToolCall("pay", {}, "call_2"), ToolCall("pay", {}, "call_3", "{")
    assert reply == Message("assistant", (Text("Wait"), *calls), "tool_calls", Usage(10, 9, 4, 7))


async def test_deltas_come_once_each_and_finished_items_make_the_reply(server, model):
    output = [thought("Hm"), said("Wait"), called(1, '{"n":1}'), called(2)]
    events = [
        step("created", None, response={"status": "in_progress"}),
        step("output_item.added", 0, item=thought() | {"encrypted_content": "half"}),
        step("reasoning_summary_text.delta", 0, delta="Hm", item_id="changed"),
        step("novelty", 1, delta={"of": "another shape"}, status=3),
        step("output_text.delta", 1, delta="Wa"),
        step("output_text.delta", 1, delta=""),
        step("output_text.delta", 1, delta="it"),
        step("output_item.added", 2, item=called(1, "")),
        step("function_call_arguments.delta", 2, delta='{"n":1}'),
        *(step("output_item.done", index, item=output[index]) for index in (3, 1, 0, 2)),
    ]
    server.add(Raw([*events, ending(), event("[DONE]")]), response(*output))
    deltas, reply = await streamed(model)
    calls = [ToolCallDelta('{"n":1}', 0, "pay"), ToolCallDelta("{}", 1, "pay")]
    assert deltas == [ReasoningDelta("Hm"), TextDelta("Wa"), TextDelta("it"), *calls]
    assert reply == await model.generate(HI)


@pytest.mark.parametrize("body", [ending(said("Hi")), json.dumps(response(said("Hi")), indent=2)])
async def test_a_server_that_sends_only_the_whole_reply_is_understood(server, model, body):
    server.add(Raw(body))
    deltas, reply = await streamed(model)
    assert (deltas, reply.text) == ([TextDelta("Hi")], "Hi")


@pytest.mark.parametrize(
    ("why", "reason"),
    [("max_output_tokens", "length"), ("content_filter", "content_filter"), ("novel", "error"), (None, "error")],
)
async def test_an_incomplete_reply_says_why(read, why, reason):
    reply = await read(said("Ha"), called(1), status="incomplete", incomplete_details=why and {"reason": why})
    assert (reply.finish_reason, reply.text) == (reason, "Ha")


@pytest.mark.parametrize(
    ("item", "reason"),
    [
        (said("") | {"content": [{"type": "refusal", "refusal": "No"}]}, "refusal"),
        (said("No", status="incomplete"), "length"),
    ],
)
async def test_an_item_can_make_a_completed_reply_no_answer(read, item, reason):
    reply = await read(item)
    assert (reply.finish_reason, reply.text, reply.is_answer) == (reason, "No", False)


async def test_annotations_are_citations(read):
    page = {"type": "url_citation", "url": "https://a.example", "title": "A"}
    notes = [page | {"start_index": 0, "end_index": 4}, page | {"start_index": 5, "end_index": 99}]
    notes.append({"type": "file_citation", "file_id": "f", "filename": "b.pdf", "index": 4})
    reply = await read(said("Cold (https://a.example)", annotations=notes))
    cited = [(citation.url, citation.title, citation.claim) for citation in reply.citations]
    assert cited == [("https://a.example", "A", "Cold"), ("https://a.example", "A", ""), ("", "b.pdf", "")]


async def test_tools_that_the_server_ran_are_shown_and_never_called(read):
    reply = await read(
        {"type": "web_search_call", "id": "1", "action": {"query": "Oslo"}},
        {"type": "code_interpreter_call", "id": "2", "code": "2*3", "outputs": [{"type": "logs", "logs": "6"}]},
        {"type": "shell_call", "id": "3", "call_id": "c", "action": {"commands": ["ls"]}, "created_by": "me"},
        {"type": "shell_call_output", "id": "4", "call_id": "c", "output": [{"stdout": "a"}]},
        {"type": "image_generation_call", "id": "5", "result": "cG5n", "output_format": "webp", "revised_prompt": "A"},
        said("Done"),
    )
    assert [(block.name, block.arguments) for block in reply.content if isinstance(block, ServerToolCall)] == [
        ("web_search", {"query": "Oslo"}),
        ("code_interpreter", {"code": "2*3"}),
        ("shell", {"commands": ["ls"]}),
        ("shell_call_output", {}),
        ("image_generation", {"prompt": "A"}),
    ]
    results = [(block.call_id, block.text) for block in reply.content if isinstance(block, ServerToolResult)]
    assert results == [("2", "6"), ("4", '{"stdout":"a"}')]
    assert [(media.media_type, media.data) for media in reply.media] == [("image/webp", b"png")]
    assert (reply.finish_reason, reply.is_answer) == ("stop", True)
    assert "created_by" not in repr(reply)


@pytest.mark.parametrize("item", [{"type": "computer_call", "call_id": "c"}, {"type": "mcp_approval_request"}])
async def test_an_item_that_waits_for_the_client_never_passes_for_an_answer(read, item):
    with pytest.raises(UnsupportedContent, match=item["type"]):
        await read(said("Clicking"), item)


def failed(code):
    return step("failed", None, response=response(status="failed", error={"code": code, "message": "Oops"}))


@pytest.mark.parametrize(
    ("last", "kind", "retryable"),
    [
        (event({"type": "error", "code": "server_error", "message": "Oops"}), ModelError, True),
        (event({"type": "error", "error": {"code": "insufficient_quota", "message": "Oops"}}), ModelError, False),
        (event({"error": {"code": 503, "message": "Oops"}}), ModelError, True),
        (failed("rate_limit_exceeded"), ModelError, True),
        (failed("invalid_prompt"), ModelError, False),
        (failed("context_length_exceeded"), ContextOverflow, False),
    ],
)
async def test_an_error_inside_a_stream_is_raised(server, model, last, kind, retryable):
    server.add(Raw([step("output_text.delta", delta="Hi"), last]))
    with pytest.raises(kind, match="Oops") as caught:
        await streamed(model)
    assert (caught.value.status, caught.value.retryable) == (200, retryable)


@pytest.mark.parametrize(
    ("events", "complaint"),
    [
        ([step("output_item.done", item=said("Hi")), event("[DONE]")], "before the model had finished"),
        ([step("output_text.delta", delta="Hi"), ending()], "never finished"),
        ([step("output_text.delta", delta=3)], "no text"),
        ([step("output_item.added", item=called(1)), ending(called(2))], "disagree"),
        ([step("output_item.added", item=called(1)), ending(called(1) | {"name": "b"})], "disagree"),
        ([ending(said("Hi", role="user"))], "role 'user'"),
        ([step("output_item.done")], "can't be read"),
    ],
)
async def test_a_broken_stream_is_an_error(server, model, events, complaint):
    server.add(Raw(events))
    with pytest.raises(ModelError, match=complaint):
        await streamed(model)


@pytest.mark.parametrize(
    "body",
    [
        {},
        {"choices": []},
        response(status="queued"),
        response(status="failed"),
        response({}),
        response(called(1) | {"name": ""}),
        response({"type": "image_generation_call", "result": "?"}),
        response({"type": "novel", "deep": json.loads("[" * 150 + "]" * 150)}),
    ],
)
async def test_a_body_that_is_no_reply_is_a_model_error(server, model, body):
    server.add(body)
    assert (await failure(model)).status == 200


async def test_endless_keep_alives_are_a_stall(server):
    server.add(Raw(repeat(event({"type": "keepalive"}) + step("output_text.delta", delta=""))))
    with pytest.raises(ModelError, match=r"0\.1 s"):
        await streamed(OpenAIResponses("mock", base_url=server.origin, timeout=0.1, max_retries=0))
