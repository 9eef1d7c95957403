import copy
import gc
import weakref

import msgspec
import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming as Params
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as StreamingParams

from bide.errors import UnsupportedContent
from bide.messages import Audio, File, Image, Message, Reasoning, ToolCall
from bide.models import OpenAIChat, Settings, resolve_model
from tests.mock_openai import DONE, MockOpenAI, Raw, chunk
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
    stored,
)
from tests.models.support import HI, ask, failure, recording, whole
from tests.sdk_types import assert_fits


async def test_nothing_is_sent_that_was_not_set(server):
    server.default = "Hello"
    await server.model().generate([Message.system("Be brief."), *HI], settings=Settings(tool_choice="auto"))
    await ask(server.model(), stream=True)

    plain, streaming = server.requests
    user = {"role": "user", "content": "Hi"}
    assert plain.path == "/v1/chat/completions"
    assert plain.body == {"model": "mock", "messages": [{"role": "system", "content": "Be brief."}, user]}
    options = {"stream": True, "stream_options": {"include_usage": True}}
    assert streaming.body == {"model": "mock", "messages": [user], **options}


async def test_tools_and_settings_are_sent(server):
    server.default = "Hello"
    options = {"temperature": 0, "top_p": 0.5, "max_tokens": 9, "stop": ["."], "seed": 0, "tool_choice": "required"}
    settings = Settings(**options, extra_body={"top_k": 3, "seed": 1}, extra_headers={"user-agent": "mine"})
    model = server.model()
    await model.generate(HI, tools=[Spec()], settings=settings)
    await model.generate(HI)

    first, second = server.requests
    function = {"name": "pay", "description": "Pay a vendor.", "parameters": {"type": "object"}}
    tools = [{"type": "function", "function": function}]
    assert first.body == second.body | options | {"tools": tools, "top_k": 3, "seed": 1}
    assert (first.headers.get_all("User-Agent"), second.headers["User-Agent"]) == (["mine"], "bide")


async def test_openais_reasoning_models_get_the_token_limit_by_its_new_name(server):
    server.add("Hello")
    await server.model("gpt-5").generate(HI, settings=Settings(max_tokens=9))
    assert server.requests[0].body.keys() == {"model", "messages", "max_completion_tokens"}


async def test_a_history_is_sent_without_malformed_arguments_or_empty_replies(server):
    server.add("Done")
    good, bad = ToolCall("pay", {"to": "阿"}, "1"), ToolCall.parse("pay", '{"to":', "2")
    results = [Message.tool(good, "Paid"), Message.tool(bad, "Bad JSON", is_error=True)]
    empty = [Message.assistant(), Message.assistant(""), Message.assistant(Reasoning("Hm"))]
    await server.model().generate([*empty, Message.assistant(good, bad), *results, *empty])

    calls = [
        {"id": id, "type": "function", "function": {"name": "pay", "arguments": arguments}}
        for id, arguments in [("1", '{"to":"阿"}'), ("2", "{}")]
    ]
    assert server.requests[0].messages == [
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "1", "content": "Paid"},
        {"role": "tool", "tool_call_id": "2", "content": "Bad JSON"},
    ]


CALL = {"id": "1", "type": "function", "function": {"name": "a", "arguments": "{}"}}
SIGNATURE = {"google": {"thought_signature": "c2ln"}}


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_content": "Hm"},
        {"reasoning": "Hm"},
        {"reasoning_details": [{"type": "reasoning.text", "text": "H"}, {"type": "reasoning.text", "text": "m"}]},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm"}]}]},
        {"extra_content": SIGNATURE},
        {"tool_calls": [CALL | {"extra_content": SIGNATURE}]},
    ],
)
async def test_stored_reasoning_goes_back_unchanged_and_only_to_its_provider(server, fields):
    plain = {"role": "assistant", "content": None, "tool_calls": [CALL]}
    server.add(whole(**plain | fields), "Done")
    reply = stored(await server.model().generate(HI))
    history = [reply, Message.tool(reply.tool_calls[0], "ok")]
    with MockOpenAI("Done") as other:
        await server.model().generate(history)
        await other.model().generate(history)

    assert server.requests[1].messages[0] == plain | fields
    assert other.requests[0].messages[0] == plain


async def test_streamed_reasoning_entries_go_back_joined_with_their_signatures(server):
    text, secret = {"type": "reasoning.text", "index": 0}, {"type": "reasoning.encrypted", "index": 0}
    pieces = [text | {"text": "H"}, text | {"text": "m"}, text | {"text": "", "signature": "s"}, text | {"text": "So"}]
    pieces += [secret | {"data": "a"}, secret | {"data": "b"}]
    server.add(Raw([*(chunk(reasoning_details=[piece]) for piece in pieces), chunk(content="Yes"), DONE]), "Done")
    model = server.model()
    await model.generate([await ask(model, stream=True)])
    assert server.requests[1].messages[0]["reasoning_details"] == [text | {"text": "Hm", "signature": "s"}, *pieces[3:]]


async def test_deepseek_gets_a_reasoning_field_on_another_models_call(server, monkeypatch):
    monkeypatch.setenv("DEEPSEEK_BASE_URL", server.url)
    server.default = "Done"
    call = ToolCall("a", {}, "1")
    history = [Message.assistant(call), Message.tool(call, "ok")]
    await server.model().generate(history)
    await resolve_model("deepseek:deepseek-chat").generate(history)
    assert [request.messages[0].get("reasoning_content") for request in server.requests] == [None, ""]


async def test_messages_and_tools_are_encoded_once(server):
    server.default = "Done"
    call, tool = ToolCall("a", {"n": 1}, "1"), Spec()
    history = [Message.assistant(call), Message.tool(call, "ok")]
    await server.model().generate(history, tools=[tool])
    # Changing them is against the rules, and shows whether they are read again.
    call.arguments["n"] = tool.schema["n"] = 2
    await server.model().generate(history, tools=[tool])
    assert server.requests[0].body == server.requests[1].body


async def test_a_renamed_copy_or_a_new_tool_is_never_sent_as_an_old_one(server):
    server.default = "Done"
    model, tool = server.model(), Spec("0")
    for n in range(1, 20):
        await model.generate(HI, tools=[tool])
        tool = copy.copy(tool)
        tool.name = str(n)
    assert [request.body["tools"][0]["function"]["name"] for request in server.requests] == list(map(str, range(19)))


async def test_a_tool_with_slots_is_sent(server):
    server.add("Done")
    slotted = msgspec.defstruct("Slotted", ["name", "description", "schema"])
    await server.model().generate(HI, tools=[slotted("a", "", {})])
    assert server.requests[0].body["tools"][0]["function"]["name"] == "a"


async def test_a_model_keeps_no_message_or_tool_alive(server):
    class Word(str):
        pass

    server.add("Done")
    model, tool, author = server.model(), Spec(), Word("me")
    references = [weakref.ref(tool), weakref.ref(author)]
    await model.generate([Message("user", author=author)], tools=[tool])
    del tool, author
    gc.collect()
    assert [reference() for reference in references] == [None, None]


async def test_a_large_request_is_sent_without_a_warning(server):
    server.add("Done")
    await server.model().generate([Message.user("x" * 3_000_000)])
    assert len(server.requests[0].messages[0]["content"]) == 3_000_000


@pytest.mark.parametrize("settings", [Settings(extra_body={"a": object()}), Settings(extra_headers={"a": "b\nc"})])
async def test_a_request_that_cannot_be_written_is_a_final_error(server, settings):
    error = await failure(server.model(), settings=settings)
    assert "extra_" in str(error)
    assert not error.retryable
    assert not server.requests


GEMINI, GROQ, MISTRAL = "generativelanguage.googleapis.com", "api.groq.com", "api.mistral.ai"


async def sent(server, host, messages=HI, name="mock", tools=(), **settings):
    server.add("Done")
    await OpenAIChat(name, provider=Posing(server, host)).generate(messages, tools=tools, settings=Settings(**settings))
    return server.requests[-1].body


async def test_an_awkward_history_and_every_setting_fit_the_sdks_types(server):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    settings = Settings(temperature=1, top_p=1, top_k=3, max_tokens=9, stop="x", seed=1, cache=True, safety={"a": "b"})
    settings |= Settings(tool_choice="pay", reasoning_effort="max", response_schema=schema, server_tools="web_search")
    server.default = "Done"
    model = OpenAIChat("gpt-6", provider=Posing(server, OPENAI), settings=settings)
    await model.generate(awkward_history(), tools=[Spec()])
    async with model.stream(HI, tools=[Spec()]) as stream:
        await stream.reply()

    body = server.requests[0].body
    assert_fits(body, Params)
    assert_fits(server.requests[1].body, StreamingParams)
    assert "secret" not in str(body)
    assert body["tool_choice"] == {"type": "function", "function": {"name": "pay"}}
    assert (body["reasoning_effort"], body["web_search_options"], body["max_completion_tokens"]) == ("xhigh", {}, 9)
    assert body["response_format"]["json_schema"]["strict"]


PDF_LINK = File.from_url("https://example.com/a.pdf")


@pytest.mark.parametrize(
    ("host", "media", "kind", "value"),
    [
        (OPENAI, PNG, "image_url", {"url": PNG_URL}),
        (OPENAI, File("image/png", b"png"), "image_url", {"url": PNG_URL}),
        (OPENAI, Image.from_url("https://example.com/a"), "image_url", {"url": "https://example.com/a"}),
        (OPENAI, WAV, "input_audio", {"data": "d2F2", "format": "wav"}),
        (OPENAI, Audio("audio/mpeg", b"mp3"), "input_audio", {"data": "bXAz", "format": "mp3"}),
        (OPENAI, PDF, "file", {"filename": "a.pdf", "file_data": PDF_URL}),
        ("local", MP4, "video_url", {"url": "data:video/mp4;base64,bXA0"}),
        ("openrouter.ai", PDF_LINK, "file", {"filename": "a.pdf", "file_data": PDF_LINK.url}),
        (MISTRAL, PDF_LINK, "document_url", PDF_LINK.url),
    ],
)
async def test_media_become_parts(server, host, media, kind, value):
    [message] = (await sent(server, host, [Message.user("See", media)]))["messages"]
    assert message["content"] == [{"type": "text", "text": "See"}, {"type": kind, kind: value}]


async def test_a_text_file_needs_no_parts(server):
    [message] = (await sent(server, "local", [Message.user("Sum", CSV)]))["messages"]
    assert message["content"] == "Sum\n\n[file t.csv]\na,b"


@pytest.mark.parametrize(
    "media",
    [
        MP4,
        PDF_LINK,
        Image("image/tiff", b"x"),
        Audio("audio/ogg", b"x"),
        Audio.from_url("https://example.com/a.wav"),
        File("application/zip", b"x"),
        File.from_url("https://example.com/a.txt"),
    ],
)
async def test_media_that_openai_cannot_take_are_an_error(server, media):
    call = ToolCall("a", {}, "1")
    for history in ([Message.user(media)], [Message.assistant(call), Message.tool(call, "", media)]):
        with pytest.raises(UnsupportedContent, match=media.media_type):
            await sent(server, OPENAI, history)
    assert not server.requests


async def test_the_media_of_results_come_in_one_message_after_all_of_them(server):
    calls = [ToolCall("look", {}, id) for id in "123"]
    results = [Message.tool(calls[0], "A", PNG), Message.tool(calls[1], "B", CSV), Message.tool(calls[2], "", PNG)]
    messages = (await sent(server, OPENAI, [Message.assistant(*calls), *results, *HI]))["messages"]
    image = {"type": "image_url", "image_url": {"url": PNG_URL}}
    first, third = ({"type": "text", "text": f"[image a.png] from look, call {id}:"} for id in "13")
    assert [(message["role"], message["content"]) for message in messages[1:]] == [
        ("tool", "A\n\n[image a.png] follows."),
        ("tool", "B\n\n[file t.csv]\na,b"),
        ("tool", "[image a.png] follows."),
        ("user", [first, image, third, image]),
        ("user", "Hi"),
    ]


async def test_an_image_that_a_model_made_is_shown_before_its_message(server):
    shown, said = (await sent(server, OPENAI, [Message.assistant(PNG)]))["messages"]
    assert (shown["role"], shown["content"][1]["image_url"]) == ("user", {"url": PNG_URL})
    assert said == {"role": "assistant", "content": "[image a.png]"}


@pytest.mark.parametrize(
    ("host", "name", "lengths"),
    [
        (OPENAI, "any", [9, 15, 40]),
        ("gateway", "gpt-4o", [9, 15, 40]),
        (MISTRAL, "any", [9, 9, 9]),
        ("local", "devstral", [9, 9, 9]),
        ("local", "any", [9, 15, 70]),
    ],
)
async def test_call_ids_are_changed_only_where_needed_and_always_alike(server, host, name, lengths):
    calls = [ToolCall("a", {}, id) for id in ("abcDEF123", "functions.pay:0", "x" * 70)]
    history = [Message.assistant(*calls), *(Message.tool(call, "ok") for call in calls)]
    await sent(server, host, history)
    body = await sent(server, host, history, name)
    ids = [call["id"] for call in body["messages"][0]["tool_calls"]]
    assert (ids[0], list(map(len, ids))) == ("abcDEF123", lengths)
    assert ids[2].isalnum()
    assert body == await sent(server, host, list(map(stored, history)), name)


async def test_a_signature_stays_with_its_call_when_another_is_removed(server):
    server.add(whole(tool_calls=[CALL, CALL | {"id": "2", "extra_content": SIGNATURE}]))
    signed = (await OpenAIChat("mock", provider=Posing(server, GEMINI)).generate(HI)).tool_calls[1]
    foreign = [ToolCall("a", {}, "3", provider="other", opaque="x"), ToolCall("a", {}, "4")]
    history = [
        message
        for calls in ([signed], foreign)
        for message in (Message.assistant(*calls), *(Message.tool(call, "ok") for call in calls))
    ]
    messages = (await sent(server, GEMINI, history))["messages"]
    extras = [call.get("extra_content") for message in messages for call in message.get("tool_calls", ())]
    assert extras == [SIGNATURE, {"google": {"thought_signature": "skip_thought_signature_validator"}}, None]


@pytest.mark.parametrize(
    ("host", "name", "fields"),
    [
        (OPENAI, "any", {"seed": 1, "max_completion_tokens": 9}),
        ("mine.openai.azure.com", "any", {"seed": 1, "max_completion_tokens": 9}),
        (GROQ, "any", {"seed": 1, "max_tokens": 9}),
        (MISTRAL, "any", {"random_seed": 1, "max_tokens": 9}),
        (GEMINI, "any", {"max_tokens": 9}),
        ("local", "any", {"top_k": 3, "seed": 1, "max_tokens": 9}),
        ("gateway", "gpt-4o", {"seed": 1, "max_tokens": 9}),
        (
            "openrouter.ai",
            "anthropic/a",
            {"top_k": 3, "seed": 1, "max_tokens": 9, "cache_control": {"type": "ephemeral"}},
        ),
    ],
)
async def test_each_host_gets_the_hints_that_it_takes(server, host, name, fields):
    body = await sent(server, host, name=name, top_k=3, seed=1, max_tokens=9, cache=True, stop=[])
    assert body == {"model": name, "messages": body["messages"], **fields}


async def test_mistral_is_not_asked_for_usage(server):
    server.add("Done")
    await ask(OpenAIChat("mock", provider=Posing(server, MISTRAL)), stream=True)
    assert server.requests[0].body.keys() == {"model", "messages", "stream"}


async def test_server_tools_are_declared_as_the_host_wants(server):
    body = await sent(server, GROQ, tools=[Spec()], server_tools=["web_search", {"type": "mine"}])
    assert [tool["type"] for tool in body["tools"]] == ["function", "browser_search", "mine"]
    assert (await sent(server, "dashscope-us.aliyuncs.com", server_tools="web_search"))["enable_search"]


@pytest.mark.parametrize(
    "settings", [{"server_tools": "web_search"}, {"tool_choice": "required"}, {"tool_choice": "absent"}], ids=str
)
async def test_a_setting_that_cannot_be_honoured_is_an_error(server, settings):
    with pytest.raises(UnsupportedContent, match=next(iter(settings.values()))):
        await sent(server, "local", **settings)


async def test_a_pdf_is_sent_as_in_the_recorded_request(server):
    [recorded] = recording("openai-chat", "openai-pdf")[0]["request"]["messages"]
    text, file = recorded["content"][0]["text"], recorded["content"][1]["file"]
    pdf = File("application/pdf", File.from_url(file["file_data"]).data, name=file["filename"])
    assert (await sent(server, OPENAI, [Message.user(text, pdf)]))["messages"] == [recorded]


async def test_a_tools_image_is_sent_as_in_the_recorded_request(server):
    recorded = recording("openai-chat", "openai-image-after-tool")[0]["request"]["messages"]
    call, image = ToolCall("get_image", {}, recorded[2]["tool_call_id"]), recorded[3]["content"][1]
    history = [*HI, Message.assistant(call), Message.tool(call, "", Image.from_url(image["image_url"]["url"]))]
    messages = (await sent(server, OPENAI, history))["messages"]
    assert [message["role"] for message in messages] == [message["role"] for message in recorded]
    assert (messages[1]["tool_calls"], messages[3]["content"][1]) == (recorded[1]["tool_calls"], image)
