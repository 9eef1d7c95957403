from datetime import date

import pytest
from pydantic import BaseModel, field_validator

from bide import Context, LoopAgent, ModelError, ParallelAgent, Runner, SequentialAgent, ToolCall, UsageError
from bide.tools import exit, exit_loop
from tests.support import custom, requests_of, results_seen, scripted
from tests.teams import EXIT_LOOP, Bank, Gate, asked, exit_with, pay, resume, run, said, seen, transfer


class Order(BaseModel):
    item: str
    due: date

    @field_validator("item")
    @classmethod
    def legal(cls, item: str) -> str:
        if item == "ivory":
            raise ValueError("not for sale")
        return item


def helper(*replies, name="helper", **options):
    return scripted(*replies, name=name, description="Helps.", **options)


def ask(name="helper", request="help"):
    return ToolCall(name, {"request": request})


def boss_of(inner, **options):
    return scripted(ask(inner.name), "boss done", name="boss", tools=[inner.as_tool()], **options)


def test_an_agent_needs_a_description_to_be_a_tool():
    with pytest.raises(UsageError, match="description"):
        scripted().as_tool()


async def test_it_takes_one_request_sees_only_that_and_returns_its_last_answer():
    inner = helper(["Looking.", ToolCall("send", {"amount": 1})], "42", tools=[Bank().send])
    boss = boss_of(inner)
    result = await run(boss)

    [spec] = requests_of(boss)[0].tools
    assert (spec.name, spec.description, spec.schema["required"]) == ("helper", "Helps.", ["request"])
    assert spec.schema["properties"] == {"request": {"type": "string"}}
    assert (seen(inner, 0), seen(boss)) == (["help"], ["go", "", "42"])
    assert {message.author for message in result.messages} == {None, "boss"}
    assert result.usage.output_tokens == 5


async def test_it_remembers_neither_the_session_nor_its_own_earlier_calls(store):
    inner = helper("1", "2", "3")
    boss = scripted(ask(), "done", ask(), ask(request="last"), "done", tools=[inner.as_tool()])
    for _ in range(2):
        await run(boss, store, session_id="s")
    assert seen(inner) == ["last"]


async def test_it_can_be_given_the_callers_history_as_context():
    inner = helper("42")
    boss = scripted(ask(), "done", name="boss", tools=[inner.as_tool(include_history=True)])
    await run(SequentialAgent("root", [scripted("Intro.", name="intro"), boss]))

    first, second, *between, last = seen(inner)
    assert (first, second, last) == ("go", said("intro", "Intro."), "help")
    assert {message.role for message in requests_of(inner)[0].messages} == {"user"}
    assert not [text for text in between if "not run" in text or "interrupted" in text]


async def test_it_takes_the_fields_of_its_input_type_and_bad_ones_go_back_to_the_model():
    inner = helper("Ordered.", input_type=Order)
    orders = [{"item": "tea"}, {"item": "ivory", "due": "2030-01-02"}, {"item": "tea", "due": "2030-01-02"}]
    boss = scripted(*[ToolCall("helper", order) for order in orders], "done", tools=[inner.as_tool()])
    await run(boss)

    missing, refused, accepted = results_seen(boss)
    assert requests_of(boss)[0].tools[0].schema["required"] == ["item", "due"]
    assert "due" in missing and "not for sale" in refused and accepted == "Ordered."
    assert (asked(inner), seen(inner)) == ([1], ['{"item":"tea","due":"2030-01-02"}'])


async def test_a_custom_agent_as_a_tool_gets_and_returns_its_own_types(store):
    async def postpone(ctx: Context, input: Order) -> Order:
        return Order(item=input.item, due=input.due.replace(year=ctx.interrupt("Which year?", answer=int)))

    inner = custom(postpone, name="postpone")
    inner.description = "Postpones an order."
    boss = scripted(ToolCall("postpone", {"item": "tea", "due": "2030-01-02"}), "done", tools=[inner.as_tool()])
    await resume(boss, store, await run(boss, store), 2031)
    assert results_seen(boss) == ['{"item":"tea","due":"2031-01-02"}']


async def test_a_workflow_can_be_a_tool():
    a, b = scripted("1", name="a"), scripted("2", name="b")
    boss = boss_of(SequentialAgent("team", [a, ParallelAgent("fork", [b])], description="A team."))
    await run(boss)
    assert (seen(b), results_seen(boss)) == (["help", said("a", "1")], ['{"b":"2"}'])


async def test_it_shares_the_callers_state_user_and_deps():
    def look(ctx: Context) -> str:
        return f"{ctx.state['team']} {ctx.user_id} {ctx.deps}"

    inner = helper(ToolCall("look"), "42", tools=[look], output_key="answer")
    boss = boss_of(inner, instruction="Answer: {answer?}")
    await run(boss, state={"team": "ops"}, user_id="u1", deps="db")
    assert (results_seen(inner), requests_of(boss)[1].instruction) == (["ops u1 db"], "Answer: 42")


@pytest.mark.parametrize("reply", [exit_with("Bye."), EXIT_LOOP, transfer("child")], ids=lambda call: call.name)
async def test_its_exit_loop_exit_and_transfer_stop_at_the_tool(reply):
    inner = helper(reply, reply, tools=[exit, exit_loop], sub_agents=[scripted("Bye.", "Bye.", name="child")])
    boss = scripted(ask(), "1", ask(), "2", name="boss", tools=[inner.as_tool()])
    assert (await run(LoopAgent("loop", [boss], max_iterations=2))).output == "2"
    assert reply is EXIT_LOOP or results_seen(boss) == ["Bye.", "Bye."]


async def test_a_sub_agent_that_is_called_as_a_tool_cannot_transfer_out_of_the_call():
    inner, treasurer = helper(transfer("treasurer"), "42"), scripted("I took over.", name="treasurer")
    boss = boss_of(inner, sub_agents=[inner, treasurer])
    await run(boss)
    assert (asked(treasurer), results_seen(boss)) == ([0], ["42"])


async def test_a_pause_travels_up_two_levels_and_resumes_inside(store):
    bank = Bank()
    third = bank.payer("third", description="Pays.")
    second = helper(ask("third"), lambda request: f"second: {request.messages[-1].text}", tools=[third.as_tool()])
    first = boss_of(second)
    paused = await run(first, store)
    [question] = paused.interrupts
    assert (question.path, question.tool, question.args) == (("boss", "helper", "third"), "pay", {"amount": 5})

    assert (await resume(first, store, paused, True)).output == "boss done"
    assert (bank.paid, results_seen(first), asked(first, second, third)) == ([5], ["second: third done"], [2, 2, 2])


async def test_two_calls_of_one_agent_pause_apart_and_each_gets_its_own_answer(store):
    def reply(request):
        last = request.messages[-1]
        return last.text if last.role == "tool" else pay(int(last.text))

    bank = Bank()
    inner = helper(*[reply] * 4, tools=[bank.pay])
    boss = scripted([ask(request="1"), ask(request="2")], "done", tools=[inner.as_tool()])
    paused = await run(boss, store)
    await resume(boss, store, paused, *[question.args == {"amount": 2} for question in paused.interrupts])
    rejected, paid = results_seen(boss)
    assert (bank.paid, paid) == ([2], "paid 2") and "rejected" in rejected


async def test_its_events_reach_the_caller_as_they_happen_under_its_own_path():
    gate, paths = Gate(), []
    inner = helper(["Working.", ToolCall("hold")], "42", tools=[gate.hold])
    async with Runner(boss_of(inner), store="memory") as runner:
        async for event in runner.run("go"):
            if event.type == "text_delta":
                paths.append((event.text, event.path))
                gate.open()
    assert paths[:2] == [("Working.", ("boss", "helper")), ("42", ("boss", "helper"))]


async def test_its_error_fails_the_run_and_a_resume_repeats_none_of_its_effects(store):
    bank = Bank()
    boss = boss_of(helper(ToolCall("send", {"amount": 5}), ModelError("down"), "42", tools=[bank.send]))
    async with Runner(boss, store=store) as runner:
        with pytest.raises(ModelError, match="helper"):
            await runner.run("go", run_id="r")
        assert (await runner.resume("r")).output == "boss done"
    assert (bank.paid, results_seen(boss)) == ([5], ["42"])


async def test_a_function_tool_can_run_an_agent_that_pauses(store):
    bank = Bank()
    payer = bank.payer()

    async def delegate(ctx: Context) -> str:
        return await ctx.run(payer, "pay it")

    boss = scripted(ToolCall("delegate"), "done", tools=[delegate])
    await resume(boss, store, await run(boss, store), True)
    assert (bank.paid, seen(payer, 0), results_seen(boss)) == ([5], ["pay it"], ["payer done"])
