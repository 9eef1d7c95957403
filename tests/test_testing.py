import pytest

from bide import Message, ModelError, Settings, ToolCall
from bide.messages import Reasoning, Text, Usage
from bide.testing import ScriptedModel

HI = [Message.user("Hi")]
PAY = ToolCall("pay", {"amount": 5})


async def test_replies_come_in_order_and_one_more_is_an_error():
    whole = Message("assistant", (Text("Cut"),), "length", Usage(7, 8))
    model = ScriptedModel("Hello.", PAY, ["Paying.", PAY], whole)
    assert [await model.generate(HI) for _ in range(4)] == [
        Message("assistant", (Text("Hello."),), "stop", Usage(1, 1)),
        Message("assistant", (PAY,), "tool_calls", Usage(1, 1)),
        Message("assistant", (Text("Paying."), PAY), "tool_calls", Usage(1, 2)),
        whole,
    ]
    with pytest.raises(ModelError, match="has 4 replies"):
        await model.generate(HI)


async def test_requests_are_kept_as_they_were_made():
    model, messages, settings = ScriptedModel("Hello."), [Message.system("Be brief."), *HI], Settings(temperature=0)
    await model.generate(messages, settings=settings)
    messages.clear()
    [request] = model.requests
    assert (request.instruction, request.messages[1:], request.tools, request.settings) == (
        "Be brief.",
        HI,
        [],
        settings,
    )


async def test_a_reply_may_be_an_exception_or_a_function_of_the_request():
    async def shout(request):
        return request.messages[-1].text.upper()

    model = ScriptedModel(ModelError("Overloaded"), lambda request: request.messages[-1].text * 2, shout)
    with pytest.raises(ModelError, match="Overloaded"):
        await model.generate(HI)
    assert [(await model.generate(HI)).text for _ in range(2)] == ["HiHi", "HI"]


async def test_arguments_may_be_json_text_broken_or_not():
    reply = await ScriptedModel([ToolCall("pay", '{"amount": 5}'), ToolCall("pay", '{"amo')]).generate(HI)
    assert reply.tool_calls == [PAY, ToolCall("pay", {}, malformed='{"amo')]


async def test_a_stream_gives_the_reply_word_by_word():
    model = ScriptedModel([Reasoning("Hmm."), " Paying\nnow ", PAY])
    async with model.stream(HI) as stream:
        deltas = [(delta.type, delta.text) async for delta in stream]
        reply = await stream.reply()
    assert deltas == [
        ("reasoning_delta", "Hmm."),
        *[("text_delta", text) for text in (" Paying", "\nnow", " ")],
        ("tool_call_delta", '{"amount":5}'),
    ]
    assert (reply.reasoning, reply.text, reply.tool_calls) == ("Hmm.", " Paying\nnow ", [PAY])
