"""A conversation that moves from one provider to another gives requests that the next one accepts."""

import json

import pytest

from bide.errors import UnsupportedContent
from bide.messages import Message, ToolCall, ToolResult
from tests.mock_server import Raw
from tests.models.openai_support import CSV, OPENAI, PDF, PNG, Posing, Spec, stored
from tests.models.protocols import CLASSES, PROTOCOLS, REASONING, TEXT, hello, model_for, sample
from tests.models.rules import accepted
from tests.models.support import HI, ask, recording, recording_names

NAMES = {"openai-chat": "gpt-6", "openai-responses": "gpt-6", "anthropic": "claude-opus-4-6", "gemini": "gemini-3"}
each_target = pytest.mark.parametrize("target", PROTOCOLS)


def answered(reply: Message, *media) -> list[Message]:
    return [reply, *(Message.tool(call, "Done", *media) for call in reply.tool_calls)]


async def sent(mock, target: str, history: list[Message]) -> str:
    """The JSON that the protocol's own vendor gets, at another host than the one that wrote the history."""
    mock.default = hello
    await CLASSES[target](NAMES[target], provider=Posing(mock, OPENAI)).generate(history, tools=[Spec()])
    return json.dumps(accepted(target, mock.requests[-1]), ensure_ascii=False)


@each_target
@pytest.mark.parametrize("source", PROTOCOLS)
async def test_all_but_reasoning_and_signatures_moves(mock, source, target):
    mock.default = Raw(sample(source, stream=True))
    reply = stored(await ask(model_for(source, mock.origin), stream=True))
    history = [Message.user("See", PNG, PDF, CSV), *answered(reply, PNG, PDF), *answered(reply, CSV)]
    body = await sent(mock, target, history)

    times = {TEXT: 2, "tea.test": 2, "sizes": 2, "cG5n": 2, "cGRm": 2, "a,b": 2, "cGljdHVyZQ": 2 * (source == "gemini")}
    assert {part: min(body.count(part), 2) for part in times} == times
    assert REASONING not in body
    assert "c2ln" not in body


@each_target
@pytest.mark.parametrize("source", PROTOCOLS)
async def test_every_recorded_reply_moves(mock, source, target):
    for name in recording_names(source):
        recorded, mock.default = recording(source, name)
        if "error" not in recorded["expected"]:
            reply = stored(await ask(model_for(source, mock.origin), recorded["stream"]))
            await sent(mock, target, [*HI, *answered(reply), *HI])


@each_target
@pytest.mark.parametrize("ids", [("", ""), ("0", "0"), ("a.b:0", "a:b.0"), ("x" * 99, "x" * 100)], ids=range(4))
async def test_any_ids_and_made_up_names_of_parallel_calls_move(mock, target, ids):
    reply = Message.assistant(*map(ToolCall, ["multi_tool_use.parallel", "付 款"], [{}, {}], ids), "Asked.")
    await sent(mock, target, [*HI, *answered(reply), *answered(reply)])


@each_target
async def test_a_result_in_an_assistant_message_is_an_error(mock, target):
    with pytest.raises(UnsupportedContent, match="ToolResult in an assistant message"):
        await sent(mock, target, [*HI, Message.assistant("Paid", ToolResult("1", "pay", "Done")), *HI])
