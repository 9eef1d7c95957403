import copy
import gc
import weakref
from dataclasses import dataclass, field

import msgspec
import pytest

from bide.messages import Message, Reasoning, ToolCall
from bide.models import Settings, resolve_model
from tests.mock_openai import DONE, MockOpenAI, Raw, chunk
from tests.models.support import HI, ask, failure, whole


@dataclass
class Spec:
    name: str = "pay"
    description: str = "Pay a vendor."
    schema: dict = field(default_factory=lambda: {"type": "object"})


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
    reply = msgspec.json.decode(msgspec.json.encode(await server.model().generate(HI)), type=Message)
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
