"""Real providers' recorded responses, which are kept outside the repository."""

import json

import pytest

from bide.errors import ContextOverflow, ModelError
from bide.messages import Message, ToolCall
from bide.models import OpenAIChat
from tests.models.openai_support import Posing, stored
from tests.models.protocols import PROTOCOLS, model_for
from tests.models.support import HI, ask, read_in_pieces, recording, recording_names, whole


@pytest.mark.parametrize(("protocol", "name"), [(p, name) for p in PROTOCOLS for name in recording_names(p)])
async def test_a_recording_gives_its_result_however_its_bytes_are_split(mock, monkeypatch, protocol, name):
    recorded, mock.default = recording(protocol, name)
    model = model_for(protocol, mock.origin)
    await assert_gives(ask(model, recorded["stream"]), recorded["expected"])
    for most_bytes in (1, 7, 300):
        read_in_pieces(monkeypatch, most_bytes, name)
        await assert_gives(ask(model, recorded["stream"]), recorded["expected"])


async def assert_gives(asking, expected):
    if error := expected.get("error"):
        with pytest.raises(ModelError) as caught:
            await asking
        assert (caught.value.status, caught.value.retryable) == (error["status"], error["retryable"])
        assert error["message"] in str(caught.value)
        assert not isinstance(caught.value, ContextOverflow)
        return
    reply = await asking
    usage = {"input_tokens": reply.usage.input_tokens, "output_tokens": reply.usage.output_tokens}
    assert expected == {
        "text": reply.text,
        "reasoning": reply.reasoning,
        "tool_calls": [{"id": c.id or None, "name": c.name, "arguments": c.arguments} for c in reply.tool_calls],
        "usage": usage if any(usage.values()) else None,
    }


async def test_streamed_reasoning_goes_back_as_in_the_recorded_follow_up(server):
    server.add(recording("openai-chat", "openrouter-signature-stream")[1], "Hot.")
    model = server.model()
    reply = await ask(model, stream=True)
    await model.generate([*HI, reply, Message.tool(reply.tool_calls[0], "40 C")])

    sent = server.requests[1].messages[1]
    recorded = recording("openai-chat", "openrouter-signature-followup")[0]["request"]["messages"][2]
    assert sent["reasoning_details"] == recorded["reasoning_details"]
    assert sent["reasoning"] == recorded["reasoning"]


def comparable(turns):
    """Without what may differ: the spacing of arguments, and a null in place of no field."""
    for call in (call for turn in turns for call in turn.get("tool_calls", ())):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return [{key: value for key, value in turn.items() if value is not None} for turn in turns]


async def test_parallel_calls_go_back_as_in_the_recorded_follow_up(server):
    recorded = recording("openai-chat", "openai-parallel-tools-followup")[0]["request"]["messages"]
    server.add(recording("openai-chat", "openai-parallel-tools-stream")[1], "Done")
    reply = stored(await ask(server.model(), stream=True))
    await server.model().generate([*HI, reply, *map(Message.tool, reply.tool_calls, "56")])
    assert comparable(server.requests[1].messages[1:]) == comparable(recorded[2:])


async def test_deepseek_gets_its_reasoning_and_a_foreign_call_as_in_the_recorded_follow_up(server):
    recorded = recording("openai-chat", "deepseek-reasoning-followup")[0]["request"]["messages"][3:]
    server.add(whole("tool_calls", **recorded[0]), "Done")
    model = OpenAIChat("deepseek-reasoner", provider=Posing(server, "api.deepseek.com"))
    reply = stored(await model.generate(HI))
    foreign = ToolCall("search_tools", {"queries": ["DICE_ROLL"]}, recorded[3]["tool_call_id"])
    results = Message.tool(reply.tool_calls[0], "{}"), Message.tool(foreign, recorded[3]["content"])
    await model.generate([*HI, reply, results[0], Message.assistant(foreign), results[1]])
    assert comparable(server.requests[1].messages[1:]) == comparable(recorded)
