"""What an agent makes of a model's endings, retries, failover and settings."""

import asyncio

import pytest

from bide import (
    Agent,
    Approve,
    ContextOverflow,
    IncompleteReply,
    Message,
    ModelError,
    ReplyRejected,
    Runner,
    SequentialAgent,
    Settings,
    ToolCall,
    UsageError,
    tool,
)
from bide.messages import ServerToolCall, ServerToolResult, Text, Usage
from bide.models import Again, Failover, Retrying
from bide.testing import ScriptedModel
from tests.support import answer, assert_valid, events_of, requests_of, scripted

DOWN = ModelError("It is down.", status=503, retryable=True)


@tool(confirm=True)
def pay() -> str:
    return "Paid."


def look() -> str:
    return "A cat."


def ending(reason, *content):
    return Message("assistant", Message.assistant(*content).content, reason, Usage(7, 3))


@pytest.mark.parametrize("reason", ["length", "content_filter", "refusal", "error"])
async def test_a_reply_that_is_no_answer_says_why_and_is_billed(reason):
    runner = Runner(scripted(ending(reason, "Half an ans"), "Whole.", output_key="answer"))
    with pytest.raises(IncompleteReply) as caught:
        await runner.run("Go", run_id="r")
    assert (caught.value.reason, caught.value.reply.text) == (reason, "Half an ans")
    failed = await runner.get("r")
    assert (failed.state, len(failed.messages), failed.usage) == ({}, 1, Usage(7, 3))
    assert [event.usage async for event in runner.events("r") if event.type == "model_end"] == [Usage(7, 3)]
    assert (await runner.resume("r")).output == "Whole."


@pytest.mark.parametrize(
    ("reason", "error"), [("context_overflow", ContextOverflow), ("content_filter", IncompleteReply)]
)
async def test_the_calls_of_such_a_reply_never_run(reason, error):
    ran = []
    with pytest.raises(error):
        await Runner(scripted(ending(reason, ToolCall("go")), tools=[tool(lambda: ran.append(1), name="go")])).run("x")
    assert ran == []


async def test_a_call_that_the_provider_could_not_read_is_asked_for_again_a_few_times():
    broken = ending("malformed_call")
    agent = scripted(broken, broken, ToolCall("look"), broken, "A cat.", tools=[look])
    assert (await Runner(agent).run("Go")).output == "A cat."
    assert "could not be read" in requests_of(agent)[1].messages[-1].text
    with pytest.raises(IncompleteReply) as caught:
        await Runner(scripted(broken, broken, broken)).run("Go")
    assert caught.value.reason == "malformed_call"


async def test_a_tool_that_the_provider_ran_is_never_run_here_and_a_paused_turn_goes_on():
    ran = []
    search = ServerToolCall("web_search", {"query": "cats"}, "s1")
    replies = ending("pause", "Cats ", search), [ServerToolResult("s1", "web_search"), Text("purr.")]
    agent = scripted(*replies, tools=[tool(lambda query: ran.append(query), name="web_search")])
    assert ((await Runner(agent).run("Go")).output, ran) == ("Cats purr.", [])
    assert requests_of(agent)[1].messages[-1].content[-1] == search


async def test_a_signature_is_stored_once_and_goes_back_after_a_resume(store):
    call = ToolCall("pay", {}, "c1", provider="p", opaque={"signature": "s3cr3t-thought"})
    runner = Runner(agent := scripted(call, "Done.", tools=[pay]), store=store)
    await answer(runner, await runner.run("Go", run_id="r"), Approve())
    assert requests_of(agent)[1].messages[1].tool_calls == [call]
    assert b"".join((await store.load("r")).batches).count(b"s3cr3t-thought") == 1


async def test_a_rejected_reply_is_void_runs_no_tool_is_no_turn_and_is_billed():
    ran, instructed = [], []
    inner = ScriptedModel(["Paying.", ToolCall("go")], DOWN, "Fine.")
    model = Retrying(inner, reject_if=lambda attempt: bool(attempt.reply.tool_calls))
    model.backoff = 0
    options = {"tools": [tool(lambda: ran.append(1), name="go")], "instruction": lambda ctx: instructed.append(1) or ""}
    events = await events_of(run := Runner(Agent("a", model=model, max_turns=1, **options)).run("Go"))
    result = await run

    live = [(event.type, event.agent) for event in events if event.type in ("text_delta", "retry")]
    assert live == [("text_delta", "a"), ("retry", "a"), ("retry", "a"), ("text_delta", "a")]
    assert ([message.text for message in result.messages], ran, instructed) == (["Go", "Fine."], [], [1])
    assert result.usage == Usage(2, 3)


async def test_replies_that_were_all_rejected_are_billed():
    model = Retrying(ScriptedModel("No.", "No."), max_retries=1, reject_if=lambda attempt: Again(wait=0))
    runner = Runner(Agent("a", model=model))
    with pytest.raises(ReplyRejected):
        await runner.run("Go", run_id="r")
    assert (await runner.get("r")).usage == Usage(2, 2)


async def test_what_a_retry_keeps_stays_in_the_history_and_what_it_only_changes_does_not(store):
    def reject_if(attempt):
        if attempt.reply.text == "Bonjour":
            return Again(wait=0, keep=[Message.user("In English.")])
        return attempt.reply.text == "Hello?" and Again(wait=0, messages=[Message.user("Just pay.")])

    inner = ScriptedModel("Bonjour", "Hello?", ToolCall("pay"), "Paid.", "Bye.")
    runner = Runner(Agent("a", model=Retrying(inner, reject_if=reject_if), tools=[pay]), store=store)
    await answer(runner, await runner.run("Hi", session_id="s"), Approve())
    await runner.run("Thanks", session_id="s")
    said = [[message.text for message in request.messages if message.role == "user"] for request in inner.requests]
    kept = ["Hi", "In English."]
    assert said == [["Hi"], kept, ["Just pay."], kept, [*kept, "Thanks"]]
    assert_valid(inner.requests[-1].messages)


async def test_later_calls_of_a_run_begin_with_the_model_that_worked_also_after_a_resume(store):
    first, second = ScriptedModel(DOWN, "One.", "Two."), ScriptedModel("Hi.", ToolCall("pay"), "Paid.")
    model = Failover(first, second)
    team = SequentialAgent("team", [Agent("a", model=model), Agent("b", model=model, tools=[pay])])
    runner = Runner(team, store=store)
    result = await answer(runner, await runner.run("Go", session_id="s"), Approve())
    assert (result.output, len(first.requests), result.messages[-1].model) == ("Paid.", 1, "ScriptedModel (2)")
    assert (await runner.run("Again", session_id="s")).output == "Two."


async def test_a_failover_is_not_reordered_by_the_replies_of_another(store):
    cheap, strong = ScriptedModel(ToolCall("pay"), "Draft."), ScriptedModel("Final.")
    cheap.name, strong.name = "cheap", "strong"
    agents = [Agent("a", model=Failover(cheap, strong), tools=[pay]), Agent("b", model=Failover(strong, cheap))]
    runner = Runner(SequentialAgent("team", agents), store=store)
    result = await answer(runner, await runner.run("Go"), Approve())
    assert (result.output, len(cheap.requests)) == ("Final.", 2)


async def test_a_shared_failover_is_remembered_by_an_agent_that_first_speaks_after_a_resume(store):
    model = Failover(first := ScriptedModel(DOWN), ScriptedModel("Hi.", "Bye."))
    payer = scripted(ToolCall("pay"), "Paid.", tools=[pay])
    runner = Runner(SequentialAgent("team", [Agent("a", model=model), payer, Agent("b", model=model)]), store=store)
    assert ((await answer(runner, await runner.run("Go"), Approve())).output, len(first.requests)) == ("Bye.", 1)


async def test_calls_that_keep_being_cut_off_end_in_that_error_and_a_resume_can_raise_the_limit():
    agent = scripted(*[ending("length", ToolCall.parse("look", '{"at'))] * 3, "A cat.", tools=[look])
    runner = Runner(agent)
    with pytest.raises(IncompleteReply, match="max_tokens"):
        await runner.run("Go", run_id="r")
    assert (await runner.resume("r", settings=Settings(max_tokens=9000))).output == "A cat."


async def test_a_cancel_ends_a_backoff_at_once_and_is_not_failed_over():
    spare = ScriptedModel("Spare.")
    model = Failover(Retrying(ScriptedModel(DOWN), retry_if=lambda attempt: Again(wait=3600)), spare)
    run = Runner(Agent("a", model=model)).run("Go")
    async for event in run:
        if event.type == "retry":
            await run.cancel("now")
    assert ((await run).status, spare.requests) == ("cancelled", [])


async def test_a_named_tool_choice_holds_until_that_tool_has_been_called():
    agent = scripted(ToolCall("look"), "A cat.", tools=[look], settings=Settings(tool_choice="look"))
    await Runner(agent).run("Go")
    assert [request.settings.tool_choice for request in requests_of(agent)] == ["look", None]
    with pytest.raises(UsageError, match="not 'peek'"):
        await Runner(scripted(tools=[look], settings=Settings(tool_choice="peek"))).run("Go")


async def test_a_runs_settings_override_those_of_all_agents_or_of_named_ones_and_last_through_a_resume(store):
    inner = scripted(ToolCall("pay"), "Paid.", name="inner", description="Pays.", tools=[pay])
    options = {"tools": [inner.as_tool()], "settings": Settings(temperature=1, seed=7)}
    outer = scripted(ToolCall("inner", {"request": "Pay"}), "Done.", **options)
    runner = Runner(outer, store=store)
    paused = await runner.run("Go", settings={"*": Settings(temperature=0), "inner": Settings(stop="END")})
    await answer(runner, paused, Approve())
    assert [request.settings for request in requests_of(outer)] == [Settings(temperature=0, seed=7)] * 2
    assert [request.settings for request in requests_of(inner)] == [Settings(temperature=0, stop=["END"])] * 2


async def test_a_resume_can_raise_the_limit_that_failed_the_run():
    runner = Runner(agent := scripted(ending("length", "Half"), ToolCall("pay"), "Whole.", tools=[pay]))
    with pytest.raises(IncompleteReply):
        await runner.run("Go", run_id="r", settings=Settings(max_tokens=5))
    await answer(runner, await runner.resume("r", settings=Settings(max_tokens=500)), Approve())
    assert [request.settings.max_tokens for request in requests_of(agent)] == [5, 500, 500]


async def test_concurrent_runs_share_no_settings():
    runner = Runner(scripted(*[lambda request: str(request.settings and request.settings.seed)] * 21))
    results = await asyncio.gather(*(runner.run("Go", settings=Settings(seed=seed)) for seed in range(20)))
    assert [result.output for result in [*results, await runner.run("Go")]] == [*map(str, range(20)), "None"]


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"agnet": Settings(seed=1)}, "'agnet', which is none of"),
        ({"temperature": 0}, "bide.Settings"),
        (Settings(extra_headers={"Authorization": "sk-1"}), "may hold a key"),
        (Settings(server_tools=[{"type": "mcp", "authorization": "sk-1"}]), "may hold a key"),
    ],
)
async def test_wrong_settings_for_a_run_are_refused_before_anything_is_stored(settings, problem):
    runner = Runner(scripted())
    with pytest.raises(UsageError, match=problem):
        await runner.run("Go", settings=settings)
    assert await runner.list_runs() == []
