"""What is sent to Anthropic. Every request is checked against the SDK's types and the API's rules for a history."""

import base64
import random
import re
from datetime import date
from types import SimpleNamespace

import anthropic
import pytest
from msgspec.structs import replace
from pydantic import BaseModel, Field, create_model

from bide.errors import UnsupportedContent
from bide.messages import Audio, Citation, File, Image, Message, Reasoning, ServerToolCall, Text, ToolCall, Video
from bide.models import Settings
from bide.models.anthropic import Anthropic
from bide.models.clouds import Vertex
from tests.mock_server import MockServer
from tests.models.rules import SAMPLING, accepted
from tests.models.support import HI, ask, recording
from tests.models.test_anthropic_reply import CALL, FOUND, SEARCH, THINKING, stored, text, whole

PAY = SimpleNamespace(name="pay", description="Pays.", schema={"type": "object", "properties": {}})
MARK = {"type": "ephemeral"}
PNG = b"\x89PNG\r\n\x1a\n\xff\xfe\xfd"


class Claude(MockServer):
    def model(self, name="claude-sonnet-4-5"):
        return Anthropic(name, base_url=self.origin, api_key="secret", max_retries=0)

    async def says(self, *content, **fields):
        self.add(whole(*content, **fields))
        return stored(await self.model().generate(HI))

    async def sent(self, messages=HI, name="claude-sonnet-4-5", tools=(), **settings):
        await self.model(name).generate(messages, tools=tools, settings=Settings(**settings))
        return accepted("anthropic", self.requests[-1])


@pytest.fixture
def claude():
    with Claude(default=whole(text("Yes."))) as server:
        yield server


def kinds(body):
    return [[block["type"] for block in turn["content"]] for turn in body["messages"]]


async def test_a_plain_request_has_only_what_the_api_requires(claude):
    body = await claude.sent(seed=1, safety={"a": "b"}, tool_choice="auto")
    messages = [{"role": "user", "content": [text("Hi")]}]
    assert body == {"model": "claude-sonnet-4-5", "max_tokens": 16_000, "messages": messages}
    request = claude.requests[0]
    assert request.path == "/v1/messages"
    assert (request.headers["x-api-key"], request.headers["anthropic-version"]) == ("secret", "2023-06-01")


@pytest.mark.parametrize(("stream", "method"), [(False, "rawPredict"), (True, "streamRawPredict")])
async def test_vertex_has_the_model_in_the_path_and_the_version_in_the_body(claude, stream, method):
    await ask(Anthropic("claude-haiku-4-5@20251001", base_url=claude.origin, provider=Vertex("shop", "eu")), stream)
    (request,) = claude.requests
    assert (
        request.path == f"/v1/projects/shop/locations/eu/publishers/anthropic/models/claude-haiku-4-5@20251001:{method}"
    )
    assert (request.body["anthropic_version"], request.body.get("stream", False)) == ("vertex-2023-10-16", stream)
    assert "model" not in request.body
    assert "x-api-key" not in request.headers


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("claude-3-haiku-20240307", 4096),
        ("claude-3-5-sonnet-v2@20241022", 8000),
        ("claude-3-7-sonnet-latest", 32_000),
        ("claude-opus-4-20250514", 32_000),
        ("anthropic/claude-haiku-4.5", 40_000),
        ("claude-saga-12", 40_000),
    ],
)
async def test_the_default_token_limit_is_within_the_models_and_above_its_budget(claude, name, most):
    body = await claude.sent(name=name, reasoning_effort="max")
    assert body.get("thinking", {}).get("budget_tokens", 0) < body["max_tokens"] == most


@pytest.mark.parametrize(
    ("name", "effort", "thinking", "level"),
    [
        ("claude-3-5-haiku-latest", "high", None, None),
        ("claude-haiku-4-5", "low", {"type": "enabled", "budget_tokens": 2048}, None),
        ("kimi-k2", "minimal", {"type": "enabled", "budget_tokens": 1024}, None),
        ("claude-opus-4-6", "none", {"type": "disabled"}, None),
        ("claude-opus-4-6", "xhigh", {"type": "adaptive", "display": "summarized"}, "high"),
        ("claude-opus-4-8", "xhigh", {"type": "adaptive", "display": "summarized"}, "xhigh"),
        ("claude-fable-5", "none", {"type": "adaptive", "display": "summarized"}, "low"),
        ("claude-opus-5-5", "minimal", {"type": "adaptive", "display": "summarized"}, "low"),
    ],
)
async def test_effort_becomes_the_thinking_that_the_model_has(claude, name, effort, thinking, level):
    body = await claude.sent(name=name, reasoning_effort=effort)
    assert (body.get("thinking"), body.get("output_config", {}).get("effort")) == (thinking, level)


@pytest.mark.parametrize(("limit", "budget"), [(1024, None), (1025, 1024), (5000, 2500), (60_000, 16_000)])
async def test_a_budget_leaves_room_for_the_answer(claude, limit, budget):
    body = await claude.sent(reasoning_effort="high", max_tokens=limit)
    assert (body["max_tokens"], body["thinking"].get("budget_tokens")) == (limit, budget)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("claude-sonnet-4-0", {"temperature": 0}, {"temperature": 0, "top_p": 0.5, "top_k": 3}),
        ("claude-sonnet-4-5", {"temperature": 1.5}, {"temperature": 1, "top_k": 3}),
        ("claude-sonnet-4-5", {"reasoning_effort": "none"}, {"top_p": 0.5, "top_k": 3}),
        ("claude-sonnet-4-5", {"temperature": 0, "reasoning_effort": "low"}, {}),
        ("claude-sonnet-4-6", {"temperature": 0, "extra_body": {"thinking": {"type": "adaptive"}}}, {}),
        ("claude-opus-4-7", {"temperature": 0}, {}),
    ],
)
async def test_sampling_is_sent_as_far_as_the_model_takes_it(claude, name, settings, expected):
    body = await claude.sent(name=name, top_p=0.5, top_k=3, **settings)
    assert {key: body[key] for key in SAMPLING if key in body} == expected


@pytest.mark.parametrize(
    ("choice", "expected", "thinking"),
    [
        ("auto", {"type": "auto"}, "enabled"),
        ("none", {"type": "none"}, "enabled"),
        ("required", {"type": "any"}, "disabled"),
        ("pay", {"type": "tool", "name": "pay"}, "disabled"),
    ],
)
async def test_a_forced_call_wins_over_a_thinking_budget(claude, choice, expected, thinking):
    body = await claude.sent(tools=[PAY], tool_choice=choice, reasoning_effort="low", stop="END")
    assert (body["tool_choice"], body["thinking"]["type"], body["stop_sequences"]) == (expected, thinking, ["END"])
    assert body["tools"] == [{"name": "pay", "description": "Pays.", "input_schema": PAY.schema}]


async def test_a_model_that_cannot_be_forced_says_so(claude):
    with pytest.raises(UnsupportedContent, match="tool_choice='required'"):
        await claude.sent(name="claude-opus-5-5", tools=[PAY], tool_choice="required")


async def test_a_budget_waits_for_the_end_of_a_turn_that_began_without_thinking(claude):
    async def thinking(*replies, then=()):
        turn = [message for reply in replies for message in (reply, Message.tool(reply.tool_calls[0], "ok"))]
        return (await claude.sent([*HI, *turn, *then], reasoning_effort="low"))["thinking"]["type"]

    foreign = Message.assistant(Reasoning("Hm", provider="other", opaque={"signature": "s"}), ToolCall("pay", id="a"))
    own, later = await claude.says(THINKING, CALL), await claude.says(CALL | {"id": "toolu_2"})
    assert await thinking(own, later) == "enabled"
    assert await thinking(foreign) == await thinking(foreign, later) == "disabled"
    assert await thinking(foreign, then=[Message.assistant("Paid."), *HI]) == "enabled"


async def test_thinking_that_is_bound_to_an_older_instruction_does_not_end_the_session(claude):
    history = [*HI, await claude.says(THINKING, text("Hello.")), *HI]
    assert "thinking" not in await claude.sent(name="claude-opus-5-5")
    assert "thinking" not in await claude.sent(history, "claude-opus-5")
    assert "thinking" not in await claude.sent(history, "claude-opus-5-5", extra_headers={"Anthropic-Beta": "other"})
    body = await claude.sent(history, "claude-opus-5-5")
    assert body["thinking"] == {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
    assert claude.requests[-1].headers["anthropic-beta"] == "thinking-binding-controls-2026-08-01"


async def test_thinking_goes_back_unchanged_and_in_order(claude):
    content = [THINKING, {"type": "redacted_thinking", "data": "xyz"}, THINKING | {"thinking": ""}, text("So."), CALL]
    reply = await claude.says(*content)
    body = await claude.sent([*HI, reply, Message.tool(reply.tool_calls[0], "ok")])
    assert body["messages"][1]["content"] == content


async def test_results_come_first_in_one_user_message(claude):
    calls = [ToolCall("pay", {"to": "Al"}, "a"), ToolCall.parse("pay", '{"to', "b"), ToolCall("pay", id="c")]
    results = [Message.tool(calls[1], "Bad JSON", is_error=True), Message.tool(calls[2], "")]
    body = await claude.sent([*HI, Message.assistant(*calls), Message.tool(calls[0], "ok"), *HI, *results])
    assert [block["input"] for block in body["messages"][1]["content"]] == [{"to": "Al"}, {}, {}]
    assert body["messages"][2]["content"] == [
        {"type": "tool_result", "tool_use_id": "a", "content": [text("ok")]},
        {"type": "tool_result", "tool_use_id": "b", "content": [text("Bad JSON")], "is_error": True},
        {"type": "tool_result", "tool_use_id": "c"},
        text("Hi"),
    ]


async def test_system_messages_are_gathered_and_the_user_speaks_first_and_last(claude):
    said = Message.assistant("One", " ", "two")
    body = await claude.sent([Message.system("A"), said, Message.system(""), Message.system("B")])
    assert body["system"] == [text("A"), text("B")]
    go_on = [text("Continue.")]
    assert [turn["content"] for turn in body["messages"]] == [go_on, [text("One "), text("two")], go_on]


async def test_any_history_makes_a_valid_request(claude):
    thought = (await claude.says(THINKING)).content[0]
    blocks = ["", " \n", "Words", thought, Reasoning("Hm"), Citation("https://a.example"), ServerToolCall("search")]
    for seed in range(60):
        rng, history = random.Random(seed), []
        for _ in range(rng.randrange(7)):
            ids = rng.choices(["", "functions.pay:0", "functions_pay_0", "é" * 300, "call_0"], k=rng.randrange(3))
            calls = [ToolCall("my.pay", id=id) for id in ids]
            history += rng.choices([*HI, Message.user(""), Message.system("Be brief.")], k=rng.randrange(3))
            history.append(Message.assistant(*rng.choices(blocks, k=rng.randrange(4)), *calls))
            history += [Message.tool(call, rng.choice(["", "ok"]), is_error=rng.random() < 0.5) for call in calls]
        body = await claude.sent(history, cache=seed % 2 == 0, reasoning_effort="low")
        assert body["messages"][-1]["role"] == "user"
        assert sum(row.count("tool_use") for row in kinds(body)) == sum(len(m.tool_calls) for m in history)


async def test_cache_marks_follow_the_conversation_and_leave_no_trace(claude):
    history = [Message.system("Be brief."), *HI, Message.assistant("A"), *HI, Message.assistant("B")]
    history.append(Message.user("C", "D"))
    plain = await claude.sent(history)
    body = await claude.sent(history, cache=True)
    marks = [[block.get("cache_control") for block in turn["content"]] for turn in body["messages"]]
    assert marks == [[None], [None], [MARK], [None], [None, MARK]]
    assert body["system"] == [text("Be brief.") | {"cache_control": MARK}]
    assert await claude.sent(history) == plain


async def test_server_tools_go_by_name_or_as_declared(claude):
    own = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
    body = await claude.sent(tools=[PAY], server_tools=["web_search", "web_fetch", "code_execution", own])
    assert [tool["name"] for tool in body["tools"]] == ["pay", "web_search", "web_fetch", "code_execution", own["name"]]


async def test_citations_go_back_on_their_text(claude):
    web = {"type": "web_search_result_location", "url": "u", "title": None, "cited_text": "q", "encrypted_index": "e"}
    page = {"type": "page_location", "cited_text": "r", "document_index": 0, "document_title": "Fees"}
    page |= {"start_page_number": 1, "end_page_number": 2}
    reply = await claude.says(SEARCH, FOUND, text("A") | {"citations": [web, page | {"file_id": None}]}, text("."))
    body = await claude.sent([*HI, reply, *HI])
    assert body["messages"][1]["content"] == [SEARCH, FOUND, text("A") | {"citations": [web, page]}, text(".")]


async def test_unknown_kinds_of_block_go_back_as_they_came(claude):
    content = [SEARCH | {"type": "far_tool_use", "server": "s"}, FOUND | {"type": "far_tool_result"}, {"type": "new"}]
    await claude.model().generate([*HI, await claude.says(*content), *HI])
    assert claude.requests[-1].messages[1]["content"] == content


async def test_a_paused_turn_goes_on_in_its_container(claude):
    paused = await claude.says(THINKING, SEARCH, stop_reason="pause_turn", container={"id": "box"})
    body = await claude.sent([*HI, paused], reasoning_effort="low")
    assert body["messages"][1:] == [{"role": "assistant", "content": [THINKING, SEARCH]}]
    assert (body["container"], body["thinking"]["type"]) == ("box", "enabled")

    body = await claude.sent([*HI, paused, await claude.says(FOUND, text("Done.")), *HI])
    assert body["messages"][1]["content"] == [THINKING, SEARCH, FOUND, text("Done.")]
    assert "container" not in body


async def test_half_a_server_call_becomes_text_once_its_turn_is_over(claude):
    paused, rest = await claude.says(SEARCH, stop_reason="pause_turn"), await claude.says(FOUND)
    mixed = await claude.says(SEARCH, CALL)
    result = Message.tool(mixed.tool_calls[0], "ok")
    assert kinds(await claude.sent([*HI, mixed, result]))[1] == ["server_tool_use", "tool_use"]
    assert kinds(await claude.sent([*HI, mixed, result, *HI]))[1] == ["text", "tool_use"]
    for ending in ([paused, *HI], [rest, *HI], [replace(mixed, content=mixed.content[:1])]):
        assert kinds(await claude.sent([*HI, *ending])) == [["text"]] * 3


async def test_code_that_calls_tools_keeps_its_caller_and_container(claude):
    by_code = CALL | {"caller": {"type": "code_execution_20250825", "tool_id": SEARCH["id"]}}
    content = [[SEARCH | {"name": "code_execution"}, by_code], [by_code | {"id": "toolu_2"}]]
    history = [*HI]
    for blocks in content:
        reply = await claude.says(*blocks, container={"id": "box"})
        history += [reply, Message.tool(reply.tool_calls[0], "ok")]
    body = await claude.sent(history)
    assert ([turn["content"] for turn in body["messages"][1::2]], body["container"]) == (content, "box")


def inline(media_type, data):
    return {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}


@pytest.mark.parametrize(
    ("media", "kind", "source"),
    [
        (Image.from_bytes(PNG), "image", inline("image/png", PNG)),
        (File.from_bytes(PNG), "image", inline("image/png", PNG)),
        (Image.from_url("https://a.example/"), "image", {"type": "url", "url": "https://a.example/"}),
        (File.from_bytes(b"%PDF-1.7"), "document", inline("application/pdf", b"%PDF-1.7")),
        (File.from_url("https://a.example/"), "document", {"type": "url", "url": "https://a.example/"}),
        (File("text/csv", "é,1".encode()), "document", {"type": "text", "media_type": "text/plain", "data": "é,1"}),
    ],
)
async def test_media_goes_in_user_messages_and_in_results(claude, media, kind, source):
    call = ToolCall("look", id="a")
    body = await claude.sent([Message.user(media), Message.assistant(call), Message.tool(call, "", media)])
    expected = [{"type": kind, "source": source}]
    assert body["messages"][0]["content"] == body["messages"][2]["content"][0]["content"] == expected


async def test_an_error_with_media_says_so_in_words(claude):
    call = ToolCall("look", id="a")
    failed = Message.tool(call, "Torn", File.from_bytes(b"x", name="log.txt"), is_error=True)
    (result,) = (await claude.sent([*HI, Message.assistant(call), failed]))["messages"][2]["content"]
    assert "is_error" not in result
    assert (result["content"][0], result["content"][1]["title"]) == (text("Error: Torn"), "log.txt")


@pytest.mark.parametrize(
    "message",
    [
        Message.user(Audio("audio/wav", b"x")),
        Message.user(Video.from_url("https://a.example/watch")),
        Message.user(Image("image/bmp", b"x")),
        Message.user(File("application/zip", b"x")),
        Message.user(File.from_url("https://a.example/notes.txt")),
        Message.user(Image.from_url("gs://bucket/cat.png")),
        Message.assistant(Text("Here:"), Audio("audio/wav", b"x")),
    ],
)
async def test_media_that_it_cannot_take_is_refused_by_name(claude, message):
    with pytest.raises(UnsupportedContent, match=re.escape(message.media[0].label)):
        await claude.sent([message])
    assert not claude.requests


class Fee(BaseModel):
    cents: int = Field(ge=0)
    due: date


class Bill(BaseModel):
    fees: list[Fee] = Field(min_length=1)


class Tree(BaseModel):
    children: list["Tree"]


async def test_a_schema_is_closed_and_its_bounds_are_described(claude):
    schema = Bill.model_json_schema()
    assert claude.model().output_mode(schema, True) == "native"
    assert claude.model("claude-sonnet-4-20250514").output_mode(schema, False) == "tool"
    config = (await claude.sent(name="claude-opus-5", response_schema=schema, reasoning_effort="high"))["output_config"]
    fitted = config["format"]["schema"]
    fee = fitted["$defs"]["Fee"]
    assert (config["effort"], fitted["additionalProperties"], fee["additionalProperties"]) == ("high", False, False)
    assert fitted["properties"] == schema["properties"]
    assert fee["properties"]["cents"] == {"title": "Cents", "type": "integer", "description": '{"minimum":0}'}
    assert fee["properties"]["due"]["format"] == "date"
    with pytest.raises(UnsupportedContent, match=r"before Claude 4\.1"):
        await claude.sent(name="claude-3-7-sonnet-latest", response_schema=schema)


@pytest.mark.parametrize(
    "fields",
    [
        {"a": (Tree, ...)},
        {"a": (dict[str, int], ...)},
        {"a": (list, ...)},
        {"a": (tuple[int, str], ...)},
        {f"a{n}": (int, 0) for n in range(25)},
        {f"a{n}": (int | None, ...) for n in range(17)},
    ],
)
async def test_a_schema_that_cannot_be_enforced_is_left_to_a_tool(claude, fields):
    schema = create_model("Answer", **fields).model_json_schema()
    assert claude.model().output_mode(schema, False) == "tool"
    with pytest.raises(UnsupportedContent, match="response_schema"):
        await claude.sent(response_schema=schema)


def unmarked(blocks):
    return [{key: value for key, value in b.items() if key != "cache_control" and value is not False} for b in blocks]


@pytest.mark.parametrize("name", ["thinking-tool", "parallel-tools", "redacted-thinking"])
async def test_a_recorded_follow_up_is_made_again(claude, name):
    _, said, answered = (
        unmarked(t["content"]) for t in recording("anthropic", f"{name}-followup")[0]["request"]["messages"]
    )
    reply = await claude.says(*said)
    texts = [block["content"][0]["text"] for block in answered if "content" in block]
    rest = [*map(Message.tool, reply.tool_calls, texts)] or [Message.user(answered[0]["text"])]
    assert [turn["content"] for turn in (await claude.sent([*HI, reply, *rest]))["messages"][1:]] == [said, answered]


@pytest.mark.parametrize("name", ["thinking-tool", "parallel-tools"])
async def test_a_recorded_stream_goes_back_as_in_its_follow_up(claude, name):
    claude.add(recording("anthropic", f"{name}-stream")[1])
    reply = stored(await ask(claude.model(), stream=True))
    body = await claude.sent([*HI, reply, *(Message.tool(call, "ok") for call in reply.tool_calls)])
    recorded = recording("anthropic", f"{name}-followup")[0]["request"]["messages"]
    assert body["messages"][1]["content"] == unmarked(recorded[1]["content"])


@pytest.mark.parametrize("name", ["pause-turn", "web-search", "code-execution", "redacted-thinking"])
async def test_a_recorded_stream_goes_back_as_the_sdk_assembles_it(claude, name):
    claude.add(*[recording("anthropic", f"{name}-stream")[1]] * 2)
    client = anthropic.Anthropic(base_url=claude.origin, api_key="secret")
    with client, client.messages.stream(model="m", max_tokens=1, messages=[]) as stream:
        expected = [block.to_dict() for block in stream.get_final_message().content]
    body = await claude.sent([*HI, stored(await ask(claude.model(), stream=True))])
    assert body["messages"][1]["content"] == [{k: v for k, v in block.items() if v is not None} for block in expected]


async def test_media_is_sent_as_in_the_recordings(claude):
    (image,), (document,) = (recording("anthropic", name)[0]["request"]["messages"] for name in ("image", "document"))
    url, data = image["content"][1]["source"]["url"], document["content"][1]["source"]["data"]
    body = await claude.sent([Message.user(Image.from_url(url), File.from_bytes(data.encode()))])
    assert body["messages"][0]["content"] == [image["content"][1], document["content"][1]]
