"""Text that databases and UTF-8 have no room for."""

from bide import Message, Runner, ToolCall
from tests.support import events_of, requests_of, scripted

ODD, STORED = "a\0b\udce9", "a\0b\\udce9"


async def test_nul_and_lone_surrogates_in_an_input_a_reply_and_a_call_break_no_run(store):
    def echo(text: str) -> str:
        return text

    agent = scripted(ToolCall("echo", {"text": ODD}), ODD, "Fine.", tools=[echo])
    runner = Runner(agent, store=store)
    events = await events_of(runner.run(ODD, run_id="r", session_id="s"))
    assert all(event.to_json() for event in events)
    assert (await runner.get("r")).output == STORED
    await runner.run([Message.user(ODD)], session_id="s")
    assert [message.text for message in requests_of(agent)[-1].messages] == [STORED, "", STORED, STORED, STORED]
