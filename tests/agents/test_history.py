"""What a model is shown of other agents, and of its own past."""

import pytest

from bide import Agent, LoopAgent, Message, Runner, SequentialAgent, ToolCall, tool
from bide.messages import Reasoning
from tests.mock_openai import MockOpenAI
from tests.support import requests_of, results_seen, scripted
from tests.teams import Bank, pay, resume, run, said, seen, transfer

SEND = ToolCall("send", {"amount": 5})


def worker():
    return scripted([Reasoning("secret"), "Sending.", SEND], "Sent.", name="worker", tools=[Bank().send])


async def test_another_agents_work_is_shown_as_context_without_its_reasoning():
    reader = scripted("ok", name="reader")
    await run(SequentialAgent("root", [worker(), reader]))

    _, called, returned, answer = messages = requests_of(reader)[0].messages
    assert {(message.role, len(message.content)) for message in messages} == {("user", 1)}
    assert all(part in called.text for part in ("For context", "[worker]", "Sending.", "send", '{"amount":5}'))
    assert all(part in returned.text for part in ("For context", "[worker]", "send", "paid 5"))
    assert answer.text == said("worker", "Sent.") and "secret" not in repr(messages)


async def test_an_agent_can_rewrite_or_drop_the_messages_of_others():
    def answers_only(message: Message) -> Message | None:
        return Message.user(f"{message.author}> {message.text}") if message.text == "Sent." else None

    reader = scripted("ok", name="reader", as_context=answers_only)
    await run(SequentialAgent("root", [worker(), reader]))
    assert seen(reader) == ["go", "worker> Sent."]


@pytest.mark.parametrize("kept", ["assistant", "tool"])
async def test_a_rewrite_that_keeps_half_of_a_call_still_gives_a_valid_request(kept):
    reader = scripted("ok", name="reader", as_context=lambda message: message if message.role == kept else None)
    await run(SequentialAgent("root", [worker(), reader]))
    assert seen(reader)[0] == "go"


@pytest.mark.parametrize("hide", [False, True])
async def test_a_run_can_hide_transfers(hide):
    billing = scripted(transfer("desk"), name="billing")
    desk = scripted([SEND, transfer("billing")], "Back.", name="desk", tools=[Bank().send], sub_agents=[billing])
    async with Runner(desk, store="memory", hide_transfers=hide) as runner:
        await runner.run("go")

    assert ("transfer_to_agent" in " ".join(seen(billing) + seen(desk))) is not hide
    assert results_seen(desk) == (["paid 5"] if hide else ["paid 5", "Transferred to billing."])


@pytest.mark.parametrize(
    "first_turn",
    [[""], [[Reasoning("Hmm.")], "Hi."], [[Reasoning("Hmm."), transfer("billing")], transfer("desk"), "Hi."]],
    ids=["empty answer", "only reasoning", "hidden transfer"],
)
async def test_a_strict_server_is_never_sent_an_empty_message(first_turn):
    with MockOpenAI(*first_turn, "Bye.") as server:
        desk = Agent("desk", model=server.model(), sub_agents=[Agent("billing", model=server.model())])
        async with Runner(desk, store="memory", hide_transfers=True) as runner:
            await runner.run("first", session_id="s")
            assert (await runner.run("second", session_id="s")).output == "Bye."
    assert all(message["content"] for message in server.requests[-1].messages)


async def test_without_history_it_sees_the_latest_message_of_another_agent_and_its_own_steps_since(store):
    bank = Bank()
    payer = bank.payer(include_history=False)
    root = SequentialAgent("root", [worker(), payer])
    await resume(root, store, await run(root, store), True)
    assert seen(payer) == [said("worker", "Sent."), "", "paid 5"]


async def test_without_history_it_sees_only_the_new_message_of_a_session(store):
    agent = scripted("1", "2", include_history=False)
    for text in "first", "second":
        await run(agent, store, text, session_id="s")
    assert seen(agent) == ["second"]


async def test_without_history_the_target_of_a_transfer_still_gets_the_users_message():
    billing = scripted("49.", name="billing", include_history=False)
    await run(scripted(transfer("billing"), sub_agents=[billing]), input="How much?")
    assert seen(billing) == ["How much?"]


async def test_without_history_an_empty_answer_does_not_count_as_the_latest_message():
    reader = scripted("ok", name="reader", include_history=False)
    await run(SequentialAgent("root", [scripted("", name="silent"), reader]))
    assert seen(reader) == ["go"]


async def test_a_history_that_ends_with_its_own_message_gets_a_prompt_to_go_on():
    agent = scripted("1", "2", "3")
    result = await run(LoopAgent("loop", [agent], max_iterations=3))
    assert (seen(agent), requests_of(agent)[-1].messages[-1].role) == (["go", "1", "2", "Continue."], "user")
    assert [message.text for message in result.messages] == ["go", "1", "2", "3"]


async def test_an_approval_leaves_no_trace_in_what_later_agents_see(store):
    after_pause, unbroken = scripted("ok"), scripted("ok")
    root = SequentialAgent("root", [Bank().payer(), after_pause])
    await resume(root, store, await run(root, store), True)

    free = scripted(pay(), "payer done", name="payer", tools=[tool(Bank().send, name="pay")])
    await run(SequentialAgent("root", [free, unbroken]))
    assert seen(after_pause) == seen(unbroken)


async def test_agents_that_use_one_call_id_each_keep_their_own_result():
    def agent(name, amount):
        call = ToolCall("send", {"amount": amount}, id="call_0")
        return scripted(call, "1", "2", name=name, tools=[Bank().send])

    a, b = agent("a", 1), agent("b", 2)
    await run(LoopAgent("loop", [a, b], max_iterations=2))
    assert (results_seen(a), results_seen(b)) == (["paid 1"], ["paid 2"])


async def test_call_ids_that_a_server_reuses_are_made_distinct():
    agent = scripted("ok")
    turn = [Message.assistant(call := ToolCall("add", {}, "call_0")), Message.tool(call, "3")]
    await Runner(agent, store="memory").run([Message.user("go"), *turn, *turn])
    messages = requests_of(agent)[0].messages
    assert len({call.id for message in messages for call in message.tool_calls}) == 2
    assert [message.text for message in messages if message.role == "tool"] == ["3", "3"]
