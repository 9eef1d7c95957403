"""The loop of a model agent, and the conversation that it sends."""

import asyncio

import pytest

from bide import (
    Context,
    IncompleteReply,
    Message,
    ModelError,
    Runner,
    Settings,
    ToolCall,
    TooManyTurns,
    UsageError,
    tool,
)
from bide.messages import Reasoning, Text
from tests.support import answer, custom, requests_of, results_seen, scripted


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


ADD = ToolCall("add", {"a": 1, "b": 2})


def said(messages):
    return [(message.role, message.text) for message in messages]


async def test_an_agent_runs_the_tools_and_asks_again_until_a_reply_calls_none(store):
    settings = Settings(temperature=0.2)
    agent = scripted(["Let me see.", ADD], "It is 3.", instruction="Be exact.", tools=[add], settings=settings)
    result = await Runner(agent, store=store).run("1 + 2?")
    first, second = requests_of(agent)
    assert said(first.messages) == [("system", "Be exact."), ("user", "1 + 2?")]
    assert said(second.messages[2:]) == [("assistant", "Let me see."), ("tool", "3")]
    assert [([spec.name for spec in each.tools], each.settings) for each in (first, second)] == [
        (["add"], settings)
    ] * 2
    assert (result.status, result.output) == ("completed", "It is 3.")
    assert said(result.messages) == [*said(second.messages[1:]), ("assistant", "It is 3.")]


async def test_a_reply_of_reasoning_alone_is_not_the_answer():
    agent = scripted(Reasoning("Hmm."), [Reasoning("So."), "Three."])
    assert (await Runner(agent, store="memory").run("Go")).output == "Three."
    assert requests_of(agent)[1].messages[-1].role == "user"


async def test_the_twenty_first_model_call_is_refused():
    agent = scripted(*[ADD] * 25, tools=[add])
    with pytest.raises(TooManyTurns, match="too many iterations"):
        await Runner(agent, store="memory").run("Go")
    assert len(requests_of(agent)) == 20


async def test_the_count_of_turns_survives_a_pause_and_a_higher_limit_lets_the_run_go_on(store):
    agent = scripted(ADD, ToolCall("ask", ADD.arguments), ADD, tools=[add, tool(add, name="ask", confirm=True)])
    agent.max_turns = 3
    runner = Runner(agent, store=store)
    with pytest.raises(TooManyTurns):
        await answer(runner, await runner.run("Go", run_id="r"), True)
    assert len(requests_of(agent)) == 3
    patient = scripted("Done.", tools=list(agent.tools.values()), max_turns=4)
    assert (await Runner(patient, store=store).resume("r")).output == "Done."
    assert results_seen(patient) == ["3"] * 3


async def test_the_last_turn_can_ask_for_an_answer_without_tools():
    agent = scripted(ADD, "About 3.", tools=[add], max_turns=2, on_max_turns="answer")
    assert (await Runner(agent, store="memory").run("Go")).output == "About 3."
    first, last = requests_of(agent)
    assert (first.settings, last.settings.tool_choice, last.messages[-1].role) == (None, "none", "user")


async def test_a_call_made_although_tools_were_forbidden_does_not_run():
    paid = []
    agent = scripted(
        ToolCall("pay"), tools=[tool(lambda: paid.append(1), name="pay")], max_turns=1, on_max_turns="answer"
    )
    with pytest.raises(TooManyTurns):
        await Runner(agent, store="memory").run("Go")
    assert paid == []


async def test_the_last_direct_result_is_the_answer_and_the_rest_of_its_batch_runs(store):
    batch = [ToolCall("sum", {"a": 1, "b": 1}), ToolCall("sum", {"a": 2, "b": 2}), ADD]
    agent = scripted(batch, tools=[add, tool(add, name="sum", return_directly=True)])
    result = await Runner(agent, store=store).run("Go")
    assert (result.output, len(requests_of(agent))) == (4, 1)
    assert [message.text for message in result.messages[2:]] == ["2", "4", "3"]


async def test_a_tool_can_return_directly_on_a_single_call():
    def find(exact: bool, ctx: Context) -> dict:
        if exact:
            ctx.return_directly()
        return {"exact": exact}

    agent = scripted(ToolCall("find", {"exact": False}), ToolCall("find", {"exact": True}), tools=[find])
    assert (await Runner(agent, store="memory").run("Go")).output == {"exact": True}


async def test_a_direct_tool_that_fails_or_is_rejected_leaves_the_answer_to_the_model():
    direct = tool(add, return_directly=True, confirm=True)
    runner = Runner(scripted(ToolCall("add", {"a": "x"}), ADD, "I could not.", tools=[direct]), store="memory")
    assert (await answer(runner, await runner.run("Go"), False)).output == "I could not."


@pytest.mark.parametrize("reason", ["length", "content_filter", "refusal"])
async def test_an_incomplete_reply_is_no_answer_and_is_asked_for_again_on_resume(reason):
    agent = scripted(Message("assistant", (Text("Pay 10"),), reason), "Pay 1000.")
    runner = Runner(agent, store="memory")
    with pytest.raises(IncompleteReply):
        await runner.run("Go", run_id="r")
    assert said((await runner.resume("r")).messages) == [("user", "Go"), ("assistant", "Pay 1000.")]


async def test_an_error_reaches_the_caller_with_one_note_naming_the_agent():
    inner = scripted(ModelError("Overloaded", status=529), name="inner")

    async def outer(ctx, input):
        return await ctx.run(inner)

    with pytest.raises(ModelError) as caught:
        await Runner(custom(outer, sub_agents=[inner]), store="memory").run("Go")
    [note] = caught.value.__notes__
    assert "'inner'" in note and caught.value.status == 529


async def test_a_model_needs_only_a_generate_method():
    class Echo:
        async def generate(self, messages, *, tools=(), settings=None):
            return Message.assistant(messages[-1].text.upper())

    agent = scripted()
    agent.model = Echo()
    assert (await Runner(agent, store="memory").run("hi")).output == "HI"


async def test_each_result_in_a_given_history_moves_to_its_call_and_the_latest_counts():
    one, two, lost = (ToolCall("add", {}, id) for id in ("1", "2", "lost"))
    history = [
        Message.user("Go"),
        Message.assistant(one, two),
        Message.tool(two, "pending"),
        Message.user("Well?"),
        Message.tool(one, "first"),
        Message.tool(lost, "of no call"),
        Message.tool(two, "second"),
    ]
    agent = scripted("Done.")
    await Runner(agent, store="memory").run(history)
    assert said(requests_of(agent)[0].messages[2:]) == [("tool", "first"), ("tool", "second"), ("user", "Well?")]


async def test_a_call_in_a_given_history_is_never_run_and_gets_a_stand_in_result():
    agent = scripted("Done.", tools=[add])
    await Runner(agent, store="memory").run(
        [Message.user("Go"), Message.assistant(ToolCall("add", ADD.arguments, "1"))]
    )
    [seen] = results_seen(agent)
    assert "not run" in seen


async def test_calls_without_ids_in_a_given_history_still_make_a_valid_request():
    agent = scripted("Done.")
    await Runner(agent, store="memory").run([Message.user("Go"), Message.assistant(ADD), Message.tool(ADD, "3")])
    assert results_seen(agent) == ["3"]


@pytest.mark.parametrize(("language", "prompt"), [("en", "Continue."), ("zh", "请继续。")])
async def test_a_history_that_ends_with_the_agents_own_message_gets_a_prompt_that_is_not_stored(language, prompt):
    agent = scripted("Two.")
    result = await Runner(agent, store="memory", language=language).run([Message.user("Go"), Message.assistant("One.")])
    assert said(requests_of(agent)[0].messages)[-1] == ("user", prompt)
    assert [message.text for message in result.messages] == ["Go", "One.", "Two."]


async def test_one_agent_serves_fifty_conversations_that_see_nothing_of_each_other(store):
    everyone = asyncio.Barrier(50)

    async def whose(claimed: str, ctx: Context[str]) -> str:
        await asyncio.wait_for(everyone.wait(), 20)
        return f"{claimed} {ctx.state['marker']} {ctx.deps} {ctx.run_id}"

    def reply(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else ToolCall("whose", {"claimed": last.text})

    agent = scripted(*[reply] * 100, instruction="{marker}", tools=[whose])
    runner, markers = Runner(agent, store=store), [f"m{number}" for number in range(50)]
    results = await asyncio.gather(*(runner.run(m, run_id=m, deps=m, state={"marker": m}) for m in markers))
    assert [result.output for result in results] == [f"{m} {m} {m} {m}" for m in markers]
    for request in requests_of(agent):
        assert {word for message in request.messages for word in message.text.split()} == {request.instruction}


@pytest.mark.parametrize(
    "options", [{"tool_errors": "hide"}, {"max_turns": 0}, {"on_max_turns": "stop"}, {"max_result_chars": 0}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        scripted(**options)
