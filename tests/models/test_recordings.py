"""Real providers' recorded responses, which are kept outside the repository."""

import pytest

from bide.errors import ContextOverflow, ModelError
from bide.messages import Message
from tests.models.protocols import PROTOCOLS, model_for
from tests.models.support import HI, ask, read_in_pieces, recording, recording_names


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
