"""Real providers' recorded responses, which are kept outside the repository."""

import json
import random
from pathlib import Path

import aiohttp
import pytest

from bide.errors import ModelError
from bide.messages import Message
from tests.mock_openai import Raw
from tests.models.support import HI, ask

FOLDER = Path(__file__).parents[3] / "shared" / "wire" / "openai-chat"
pytestmark = pytest.mark.skipif(not FOLDER.is_dir(), reason="the recordings are not in ../shared/wire/openai-chat")


def load(name):
    recording = json.loads((FOLDER / f"{name}.json").read_text(encoding="utf-8"))
    response = recording["response"]
    return recording, Raw(response["body"], response["status"], {"Content-Type": response["content_type"]})


@pytest.mark.parametrize("most_bytes", [None, 1, 7, 300])
@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.json")) or ["absent"])
async def test_a_recording_gives_its_result_however_its_bytes_are_split(server, monkeypatch, name, most_bytes):
    if most_bytes:
        # The network would join small writes again, so the split is made where the bytes are read.
        sizes = random.Random(name)
        monkeypatch.setattr(aiohttp.StreamReader, "readany", lambda self: self.read(sizes.randint(1, most_bytes)))
    recording, response = load(name)
    expected = recording["expected"]
    server.add(response)
    asking = ask(server.model(max_retries=0), recording["stream"])

    if error := expected.get("error"):
        with pytest.raises(ModelError) as caught:
            await asking
        assert (caught.value.status, caught.value.retryable) == (error["status"], error["retryable"])
        assert error["message"] in str(caught.value)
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
    server.add(load("openrouter-signature-stream")[1], "Hot.")
    model = server.model()
    reply = await ask(model, stream=True)
    await model.generate([*HI, reply, Message.tool(reply.tool_calls[0], "40 C")])

    sent, recorded = server.requests[1].messages[1], load("openrouter-signature-followup")[0]["request"]["messages"][2]
    assert sent["reasoning_details"] == recorded["reasoning_details"]
    assert sent["reasoning"] == recorded["reasoning"]
