import json
from collections.abc import Iterator
from typing import Any

import msgspec
import pytest

from bide.errors import ModelError
from bide.events import ReasoningDelta, TextDelta, ToolCallDelta
from bide.messages import Image, Message, Reasoning, ServerToolCall, ServerToolResult, Text, ToolCall, Usage
from bide.models import Gemini
from tests.mock_server import Json, MockServer, Raw, event
from tests.models.support import HI, failure, streamed

SIGNED = {"thoughtSignature": "c2lnbmVk"}


@pytest.fixture
def server() -> Iterator[MockServer]:
    with MockServer() as mock:
        yield mock


@pytest.fixture
def model(server: MockServer) -> Gemini:
    return Gemini("gemini-3-flash-preview", base_url=server.origin, max_retries=0)


def chunk(*parts: Json, end: str | None = None, **candidate: Any) -> Json:
    ending = {"finishReason": end} if end else {}
    return {"candidates": [{"content": {"role": "model", "parts": list(parts)}, **ending, **candidate}]}


def stream(*chunks: Json | str) -> Raw:
    return Raw("".join(map(event, chunks)))


async def sent_back(server: MockServer, model: Gemini, reply: Message) -> list[Json]:
    """The parts that a reply becomes once it has been stored."""
    server.add(chunk(end="STOP"))
    await model.generate([*HI, msgspec.json.decode(msgspec.json.encode(reply), type=Message), *HI])
    return server.requests[-1].body["contents"][1]["parts"]


async def test_a_plain_reply_is_one_small_block(server: MockServer, model: Gemini) -> None:
    server.add(chunk({"text": "Hel"}, {"text": "lo"}, end="STOP"))
    assert await model.generate(HI) == Message("assistant", (Text("Hello"),), "stop")


async def test_streamed_pieces_are_joined_but_never_with_a_signed_part(server: MockServer, model: Gemini) -> None:
    thoughts = [{"text": piece, "thought": True} for piece in ("Let me ", "see.")]
    parts = [*thoughts, {"text": "It "}, {"text": "is "}, {"text": "4"}, {"text": "", **SIGNED}]
    server.add(stream(*map(chunk, parts), chunk({"text": ""}, end="STOP"), "[DONE]"))
    deltas, reply = await streamed(model)
    assert deltas == [ReasoningDelta("Let me "), ReasoningDelta("see."), *map(TextDelta, ["It ", "is ", "4"])]
    assert [(type(b), b.text) for b in reply.content] == [(Reasoning, "Let me see."), (Text, "It is 4"), (Text, "")]
    assert await sent_back(server, model, reply) == [{"text": "It is 4"}, {"text": "", **SIGNED}]


async def test_calls_decide_the_ending_and_keep_their_own_signatures(server: MockServer, model: Gemini) -> None:
    first = {"functionCall": {"name": "pay", "args": {"euros": 5}, "id": "a"}, **SIGNED}
    server.add(stream(chunk({"text": "Paying."}, first), chunk({"functionCall": {"name": "log"}}), chunk(end="STOP")))
    deltas, reply = await streamed(model)
    assert deltas[1:] == [ToolCallDelta('{"euros": 5}', 0, "pay"), ToolCallDelta("{}", 1, "log")]
    assert (reply.finish_reason, reply.content[2]) == ("tool_calls", ToolCall("log"))
    second = {"functionCall": {"name": "log", "args": {}}}
    assert await sent_back(server, model, reply) == [{"text": "Paying."}, first, second]


@pytest.mark.parametrize("arguments", ["[1]", '"text"', '{"a":' * 150 + "1" + "}" * 150], ids=["list", "text", "deep"])
async def test_arguments_that_are_no_storable_object_make_a_malformed_call(
    server: MockServer, model: Gemini, arguments: str
) -> None:
    server.add(
        Raw(json.dumps(chunk({"functionCall": {"name": "f", "args": "?"}}, end="STOP")).replace('"?"', arguments))
    )
    reply = await model.generate(HI)
    assert reply.tool_calls == [ToolCall("f", malformed=arguments)]
    assert (await sent_back(server, model, reply))[0]["functionCall"] == {"name": "f", "args": {}}


@pytest.mark.parametrize(
    ("reason", "word"),
    [
        *[(reason, "length") for reason in ("MAX_TOKENS", "CONTINUATION")],
        *[(reason, "content_filter") for reason in ("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII")],
        *[(reason, "content_filter") for reason in ("IMAGE_SAFETY", "IMAGE_RECITATION", "MODEL_ARMOR")],
        ("MALFORMED_FUNCTION_CALL", "malformed_call"),
        *[(reason, "error") for reason in ("OTHER", "UNEXPECTED_TOOL_CALL", "MISSING_THOUGHT_SIGNATURE", "NEW_REASON")],
    ],
)
async def test_an_abnormal_ending_is_never_an_answer(server: MockServer, model: Gemini, reason: str, word: str) -> None:
    server.add(stream(chunk({"text": "So far"}, end=reason), chunk(end="STOP")))
    _, reply = await streamed(model)
    assert (reply.text, reply.finish_reason, reply.is_answer) == ("So far", word, False)


async def test_a_block_shows_the_providers_own_reason(server: MockServer, model: Gemini) -> None:
    ratings = [{"category": "HARM_CATEGORY_HARASSMENT", "blocked": True}, {"category": "HARM_CATEGORY_JAILBREAK"}]
    server.add({"candidates": [{"finishReason": "SAFETY", "safetyRatings": ratings}]})
    server.add({"promptFeedback": {"blockReason": "OTHER", "blockReasonMessage": "Not here."}})
    replies = [await model.generate(HI), await model.generate(HI)]
    assert [(reply.finish_reason, reply.finish_detail) for reply in replies] == [
        ("content_filter", "SAFETY: HARM_CATEGORY_HARASSMENT"),
        ("content_filter", "OTHER: Not here."),
    ]


async def test_usage_is_the_last_report_that_has_counts(server: MockServer, model: Gemini) -> None:
    counts = {"promptTokenCount": 100, "toolUsePromptTokenCount": 20, "cachedContentTokenCount": 60}
    counts |= {"candidatesTokenCount": 3, "thoughtsTokenCount": 7}
    reports = [{"promptTokenCount": 900}, counts, {"trafficType": "ON_DEMAND"}]
    server.add(stream(chunk({"text": "x"}, end="STOP"), *({"usageMetadata": report} for report in reports)))
    assert (await streamed(model))[1].usage == Usage(120, 10, 60, 7)


async def test_only_the_first_candidate_counts(server: MockServer, model: Gemini) -> None:
    both = chunk({"text": "No"}, end="SAFETY", index=1)["candidates"] + chunk({"text": "Yes"}, end="STOP")["candidates"]
    server.add({"candidates": both})
    assert await model.generate(HI) == Message("assistant", (Text("Yes"),), "stop")


async def test_server_tool_parts_are_not_run_here_and_go_back_unchanged(server: MockServer, model: Gemini) -> None:
    parts = [
        {"executableCode": {"language": "PYTHON", "code": "print(6 * 7)", "id": "c"}, **SIGNED},
        {"codeExecutionResult": {"outcome": "OUTCOME_OK", "output": "42\n", "id": "c"}},
        {"toolCall": {"toolType": "GOOGLE_SEARCH_WEB", "args": {"queries": ["42"]}, "id": "s"}, **SIGNED},
        {"toolResponse": {"toolType": "GOOGLE_SEARCH_WEB", "response": {"hits": 1}, "id": "s"}, **SIGNED},
        {"text": "It is 42."},
    ]
    server.add(chunk(*parts, end="STOP", groundingMetadata={"webSearchQueries": ["42"]}))
    reply = await model.generate(HI)
    assert [msgspec.structs.replace(block, provider="", opaque=None) for block in reply.content] == [
        ServerToolCall("code_execution", {"code": "print(6 * 7)"}, "c"),
        ServerToolResult("c", "code_execution", "42\n"),
        ServerToolCall("web_search", {"queries": ["42"]}, "s"),
        ServerToolResult("s", "web_search"),
        Text("It is 42."),
    ]
    assert reply.is_answer
    assert msgspec.json.encode(reply).count(b"print(6 * 7)") == 1
    assert await sent_back(server, model, reply) == parts
    older = Gemini("gemini-2.5-flash", base_url=server.origin)
    as_text = {"text": '\n[web_search: {"queries":["42"]}]\n'}
    assert await sent_back(server, older, reply) == [*parts[:2], as_text, parts[4]]


@pytest.mark.parametrize("repeated", [False, True])
async def test_grounding_becomes_server_calls_and_citations(server: MockServer, model: Gemini, repeated: bool) -> None:
    atlas, notes = {"web": {"uri": "https://a.example", "title": "Atlas"}}, {"retrievedContext": {"text": "5 km"}}
    unused = {"web": {"uri": "https://c.example"}}
    support = {"segment": {"text": "It is long."}, "groundingChunkIndices": [0, 1, -1, 10**12]}
    early = {"webSearchQueries": ["river"], "groundingChunks": [atlas]}
    late = {"groundingChunks": [atlas] * repeated + [notes, unused], "groundingSupports": [support, support]}
    fetches = {"urlMetadata": [{"retrievedUrl": "https://b.example", "urlRetrievalStatus": "PAYWALL"}]}
    recited = {"citationSources": [{"uri": "https://d.example"}, {"startIndex": 1}]}
    first = chunk({"text": "It is "}, groundingMetadata=early, urlContextMetadata=fetches)
    server.add(stream(first, chunk({"text": "long."}, end="STOP", groundingMetadata=late, citationMetadata=recited)))
    _, reply = await streamed(model)
    search, fetch, fetched = reply.content[:3]
    assert (search.name, search.arguments) == ("web_search", {"queries": ["river"]})
    assert (fetch.arguments, fetched.call_id, fetched.text) == ({"url": "https://b.example"}, fetch.id, "PAYWALL")
    assert [(c.url, c.title, c.quote, c.claim) for c in reply.citations] == [
        ("https://a.example", "Atlas", "", "It is long."),
        ("", "", "5 km", "It is long."),
        ("https://c.example", "", "", ""),
        ("https://d.example", "", "", ""),
    ]
    assert await sent_back(server, model, reply) == [{"text": "It is long."}]


async def test_a_picture_that_the_model_made_goes_back_and_its_draft_does_not(
    server: MockServer, model: Gemini
) -> None:
    draft = {"inlineData": {"mimeType": "image/png", "data": "ZHJhZnQ="}, "thought": True}
    picture = {"inlineData": {"mimeType": "image/png", "data": "ZmluYWw="}, **SIGNED}
    server.add(chunk(draft, {"text": "Here:"}, picture, end="STOP"))
    reply = await model.generate(HI)
    assert [(type(media), media.data) for media in reply.media] == [(Image, b"final")]
    assert await sent_back(server, model, reply) == [{"text": "Here:"}, picture]


async def test_a_signed_thought_goes_back_as_a_thought(server: MockServer, model: Gemini) -> None:
    parts = [{"text": "Hm.", "thought": True, **SIGNED}, {"text": "Yes."}]
    server.add(chunk(*parts, end="STOP"))
    assert await sent_back(server, model, await model.generate(HI)) == parts


@pytest.mark.parametrize("end", [None, "FINISH_REASON_UNSPECIFIED"])
async def test_a_stream_without_an_ending_is_an_error(server: MockServer, model: Gemini, end: str | None) -> None:
    server.add(stream(chunk({"text": "Half"}, end=end)))
    with pytest.raises(ModelError, match="ended before the model had finished") as caught:
        await streamed(model)
    assert caught.value.retryable


@pytest.mark.parametrize(("code", "retryable"), [(503, True), (400, False)])
async def test_a_bare_error_in_a_stream_is_raised(
    server: MockServer, model: Gemini, code: int, retryable: bool
) -> None:
    bare = json.dumps({"error": {"code": code, "message": "Out of luck"}}, indent=2)
    server.add(Raw(event(chunk({"text": "Half"})) + bare))
    with pytest.raises(ModelError, match="Out of luck") as caught:
        await streamed(model)
    assert caught.value.retryable is retryable


@pytest.mark.parametrize(
    ("part", "problem"),
    [
        ({"functionCall": {"args": {}}}, "has no name"),
        ({"functionCall": {"name": "pay", "willContinue": True}}, "streamFunctionCallArguments"),
        ({"inlineData": {"mimeType": "image/png"}}, "has no content"),
        ({"inlineData": {"mimeType": "image/png", "data": "?"}}, "base64"),
        ({"toolCall": {"id": 5}}, "malformed"),
        ({"toolResponse": {"response": json.loads("[" * 150 + "]" * 150)}}, "nested too deeply"),
        ({"text": 5}, "Expected `str`"),
    ],
)
async def test_a_broken_part_is_an_error(server: MockServer, model: Gemini, part: Json, problem: str) -> None:
    server.add(chunk(part, end="STOP"))
    assert problem in str(await failure(model))
