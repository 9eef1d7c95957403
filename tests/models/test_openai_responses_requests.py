import json

import pytest
from msgspec.structs import replace
from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming as Params
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming as StreamingParams

from bide.errors import UnsupportedContent
from bide.messages import Audio, File, Image, Message, Reasoning, ToolCall
from bide.models import OpenAIResponses, Settings
from tests.mock_server import MockServer
from tests.models.openai_support import (
    CSV,
    MP4,
    OPENAI,
    PDF,
    PDF_URL,
    PNG,
    PNG_URL,
    WAV,
    Posing,
    Spec,
    awkward_history,
    called,
    response,
    said,
    stored,
    thought,
)
from tests.models.support import HI, ask, recording
from tests.sdk_types import assert_fits

INCLUDE = ["reasoning.encrypted_content"]


@pytest.fixture
def server():
    with MockServer(default=response(said("Done"))) as mock:
        yield mock


def model(server, name="gpt-6", host=OPENAI):
    return OpenAIResponses(name, provider=Posing(server, host), max_retries=0)


async def sent(server, messages=HI, name="gpt-6", host=OPENAI, tools=(), **settings):
    await model(server, name, host).generate(messages, tools=tools, settings=Settings(**settings))
    assert_fits(server.requests[-1].body, Params)
    return server.requests[-1].body


async def reply_of(server, *output):
    server.add(response(*output))
    return stored(await model(server).generate(HI))


async def test_nothing_is_stored_and_nothing_is_sent_that_was_not_set(server):
    body = await sent(server, [Message.system("Be brief."), *HI], tool_choice="auto")
    await ask(model(server), stream=True)

    plain = {"model": "gpt-6", "input": [{"role": "user", "content": "Hi"}], "store": False, "include": INCLUDE}
    assert server.requests[0].path == "/v1/responses"
    assert body == plain | {"instructions": "Be brief."}
    assert server.requests[1].body == plain | {"stream": True}
    assert_fits(server.requests[1].body, StreamingParams)


async def test_a_system_message_alone_is_the_input(server):
    assert (await sent(server, [Message.system("Sing.")]))["input"] == [{"role": "system", "content": "Sing."}]


async def test_tools_and_settings_are_sent(server):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    files = {"type": "file_search", "vector_store_ids": ["v"]}
    hints = {"top_k": 3, "seed": 1, "cache": True, "safety": {"a": "b"}, "temperature": 0, "top_p": 0.5}
    wishes = {"max_tokens": 99, "tool_choice": "pay", "reasoning_effort": "max", "response_schema": schema}
    body = await sent(server, tools=[Spec()], server_tools=["web_search", "code_execution", files], **hints, **wishes)

    pay = {"type": "function", "name": "pay", "description": "Pay a vendor.", "parameters": {"type": "object"}}
    code = {"type": "code_interpreter", "container": {"type": "auto"}}
    strict = schema | {"required": ["n"], "additionalProperties": False}
    assert body == await sent(server) | {
        "include": [*INCLUDE, "code_interpreter_call.outputs", "file_search_call.results"],
        "tools": [pay | {"strict": False}, {"type": "web_search"}, code, files],
        "tool_choice": {"type": "function", "name": "pay"},
        "temperature": 0,
        "top_p": 0.5,
        "max_output_tokens": 99,
        "reasoning": {"effort": "max", "summary": "auto"},
        "text": {"format": {"type": "json_schema", "name": "output", "schema": strict, "strict": True}},
    }
    assert (await sent(server, reasoning_effort="none"))["reasoning"] == {"effort": "none"}


@pytest.mark.parametrize("settings", [{"stop": "."}, {"server_tools": "web_fetch"}, {"tool_choice": "pay"}], ids=str)
async def test_a_setting_that_cannot_be_honoured_is_an_error(server, settings):
    with pytest.raises(UnsupportedContent, match="stop|web_fetch|tool_choice"):  # noqa: RUF043
        await sent(server, **settings)
    assert not server.requests


async def test_a_model_that_does_not_reason_is_neither_asked_for_reasoning_nor_given_any(server):
    reply = await reply_of(server, thought("Hm"), said("Yes", phase="final_answer"))
    body = await sent(server, [reply], "gpt-4.1", reasoning_effort="high")
    assert body == {"model": "gpt-4.1", "input": [{"role": "assistant", "content": "Yes"}], "store": False}


async def test_an_azure_deployment_is_asked_for_reasoning_only_if_it_is_known_to_reason(server):
    cases = [("mine", None), ("mine", "low"), ("o3", None)]
    bodies = [await sent(server, HI, name, "a.openai.azure.com", reasoning_effort=effort) for name, effort in cases]
    assert [body.get("include") for body in bodies] == [None, INCLUDE, INCLUDE]


async def test_an_awkward_history_is_valid(server):
    items = (await sent(server, awkward_history()))["input"]
    kinds = " ".join(item.get("role") or item["type"].rpartition("_")[2] for item in items)
    assert kinds == "assistant system user user user assistant call call output output system user assistant user"
    assert items[5]["content"].endswith("[web_search gave: found]\nPaying [https://example.com]")
    assert [item["call_id"] for item in items[6:8]] == [item["call_id"] for item in items[8:10]]
    assert (len(items[6]["call_id"]), items[7]["arguments"]) == (40, "{}")
    assert "secret" not in str(items)


@pytest.mark.parametrize(
    ("media", "part"),
    [
        (PNG, {"type": "input_image", "image_url": PNG_URL, "detail": "auto"}),
        (PDF, {"type": "input_file", "filename": "a.pdf", "file_data": PDF_URL}),
        (replace(PDF, name=""), {"type": "input_file", "filename": "file.pdf", "file_data": PDF_URL}),
        (File.from_url("https://example.com/a.txt"), {"type": "input_file", "file_url": "https://example.com/a.txt"}),
        (CSV, {"type": "input_text", "text": "[file t.csv]\na,b"}),
        (WAV, {"type": "input_audio", "audio_url": "data:audio/wav;base64,d2F2"}),
    ],
)
async def test_media_become_parts_of_messages_and_of_results(server, media, part):
    call = ToolCall("a", {}, "1")
    history = [Message.user("See", media), Message.assistant(call), Message.tool(call, "See", media)]
    user, _, result = (await sent(server, history))["input"]
    assert user["content"] == result["output"] == [{"type": "input_text", "text": "See"}, part]


@pytest.mark.parametrize("media", [MP4, Image("image/tiff", b"x"), Audio.from_url("https://example.com/a.mp3")])
async def test_media_that_it_cannot_take_are_an_error(server, media):
    for message in (Message.user(media), Message.assistant(media)):
        with pytest.raises(UnsupportedContent, match=media.media_type):
            await sent(server, [message])


DONE = {"status": "completed"}
SEARCH = {"type": "web_search_call", "id": "ws_1", **DONE, "action": {"type": "search", "query": "Oslo"}}
CODE = {"type": "code_interpreter_call", "id": "ci_1", **DONE, "code": "1", "container_id": "c", "outputs": None}
RAW = {"type": "reasoning", "id": "r", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]}
OUTPUTS = {
    "reasoning, phase and calls": [thought("一", "two"), said("Wait", phase="commentary"), called(1), called(2)],
    "reasoning twice over": [thought(), thought(id="rs_2"), called(1)],
    "an empty message": [thought(), said(""), called(1)],
    "readable reasoning": [RAW, called(1)],
    "a search": [thought(), SEARCH, thought(id="rs_2"), said("Cold")],
    "code": [CODE, CODE | {"id": "ci_2", "outputs": [{"type": "logs", "logs": "1"}]}],
    "files": [{"type": "file_search_call", "id": "fs_1", **DONE, "queries": ["q"], "results": [{"text": "t"}]}],
    "an image": [thought(), {"type": "image_generation_call", "id": "ig_1", **DONE, "result": "cG5n"}],
    "a failed image": [{"type": "image_generation_call", "id": "i", "status": "failed", "result": None}],
    "mcp": [{"type": "mcp_call", "id": "m", "server_label": "s", "name": "n", "arguments": "{}", "output": "ok"}],
    "another kind": [{"type": "compaction", "id": "c", "encrypted_content": "secret"}],
}


@pytest.mark.parametrize("output", OUTPUTS.values(), ids=OUTPUTS)
async def test_stored_items_go_back_as_they_came_and_only_to_their_provider(server, output):
    reply = await reply_of(server, *output)
    assert (await sent(server, [reply]))["input"] == output
    elsewhere = (await sent(server, [reply], host="other"))["input"]
    assert not [item for item in elsewhere if "id" in item or "phase" in item]


async def test_a_phase_is_kept_without_reasoning(server):
    reply = await reply_of(server, said("Wait", phase="commentary"), said("Yes", "msg_2", phase="final_answer"))
    assert (await sent(server, [reply]))["input"] == [
        {"role": "assistant", "content": "Wait", "phase": "commentary"},
        {"role": "assistant", "content": "Yes", "phase": "final_answer"},
    ]


@pytest.mark.parametrize(
    ("kept", "ids"),
    [
        ([0, 1, 2, 4, 5], ["rs_1", "rs_2", "fc_1", "rs_3", "fc_3"]),
        ([0, 1, 3, 4, 5], [None, "rs_3", "fc_3"]),
        ([0, 1, 2, 3, 4], ["rs_1", "rs_2", "fc_1", "fc_2"]),
        ([0, 1, 4], []),
        ([2, 3, 5], [None, None, None]),
    ],
)
async def test_removing_blocks_leaves_no_reasoning_without_its_item_and_no_id_without_its_reasoning(server, kept, ids):
    reply = await reply_of(server, thought(), thought(id="rs_2"), called(1), called(2), thought(id="rs_3"), called(3))
    items = (await sent(server, [Message.assistant(*(reply.content[i] for i in kept)), *HI]))["input"]
    assert [item.get("id") for item in items[:-1]] == ids


async def test_a_renamed_call_keeps_its_reasoning(server):
    reasoning, call = (await reply_of(server, thought(), called(1))).content
    items = (await sent(server, [Message.assistant(reasoning, replace(call, id="mine"))]))["input"]
    assert items == [thought(), called(1) | {"call_id": "mine"}]


async def test_reasoning_that_only_a_storing_server_could_find_stays_behind(server):
    reply = await reply_of(server, thought("Hm") | {"encrypted_content": None}, said("Yes"))
    assert reply.content[0] == Reasoning("Hm", provider=reply.content[0].provider)
    assert (await sent(server, [reply]))["input"] == [{"role": "assistant", "content": "Yes"}]


async def test_a_recorded_reply_goes_back_as_in_the_recorded_follow_up(server):
    recorded = recording("openai-responses", "openai-encrypted-reasoning-followup")[0]["request"]["input"]
    server.add(recording("openai-responses", "openai-encrypted-reasoning-stream")[1])
    reply = stored(await ask(model(server), stream=True))
    history = [Message.user(recorded[0]["content"]), reply, Message.tool(reply.tool_calls[0], recorded[-1]["output"])]
    items = (await sent(server, history))["input"]
    # The recorder made typographic punctuation plain.
    part = items[2]["content"][0]
    part["text"] = part["text"].translate({0x2019: "'", 0x201C: '"', 0x201D: '"'})
    assert items == recorded


@pytest.mark.parametrize(
    "name", ["openai-web-search-stream", "openai-code-interpreter", "deepseek-reasoning-text-stream"]
)
async def test_recorded_items_go_back_in_order_and_fit_the_sdks_types(server, name):
    recorded, raw = recording("openai-responses", name)
    server.add(raw)
    reply = stored(await ask(model(server), recorded["stream"]))
    kinds = [item.get("type", "message") for item in (await sent(server, [reply]))["input"]]
    last = raw.body.strip().rpartition("\ndata: ")[2]
    assert kinds == [item["type"] for item in json.loads(last).get("response", json.loads(last))["output"]]


@pytest.mark.parametrize(("name", "kind", "key"), [("image", Image, "image_url"), ("document", File, "file_url")])
async def test_media_are_sent_as_in_the_recorded_requests(server, name, kind, key):
    recorded = recording("openai-responses", f"openai-{name}")[0]["request"]["input"]
    text, media = recorded[0]["content"]
    assert (await sent(server, [Message.user(text["text"], kind.from_url(media[key]))]))["input"] == recorded
