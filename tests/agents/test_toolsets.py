"""Tools that are known only while a run goes."""

import pytest

from bide import BideError, Context, Middleware, ReplayMismatch, Runner, ToolCall, Toolset, UsageError
from tests.agents.hooks import PAY, caller, passing, paying
from tests.support import answer, requests_of, scripted


def offered(agent):
    return [[spec.name for spec in request.tools] for request in requests_of(agent)]


def log_in(ctx: Context) -> str:
    ctx.state["stage"] = "in"
    return "In."


async def test_a_toolset_gives_tools_from_the_current_state_and_no_other_can_be_called():
    async def tools(ctx):
        return [paying(paid)] if "stage" in ctx.state else [log_in]

    paid = []
    agent = caller(PAY, ToolCall("log_in"), PAY, tools=[Toolset(tools)])
    await Runner(agent, store="memory").run("Go.")
    assert (offered(agent), paid) == ([["log_in"], ["log_in"], ["pay"], ["pay"]], [5])


async def test_it_can_be_filtered_prefixed_and_put_under_confirm(store):
    paid = []
    bank = Toolset(lambda ctx: [paying(paid), log_in])
    by_state = bank.filtered(lambda tool, ctx: tool.name == ctx.state["wanted"])
    guarded = bank.confirmed(lambda args: args["amount"] > 1, only=["pay"]).prefixed("bank")
    calls = [ToolCall("bank_pay", {"amount": 1}), ToolCall("bank_pay", {"amount": 9})]
    agent = caller(calls, tools=[bank.filtered(["pay"]), by_state, guarded])
    runner = Runner(agent, store=store)
    paused = await runner.run("Go.", state={"wanted": "log_in"})
    assert (offered(agent), paid) == ([["pay", "log_in", "bank_pay", "bank_log_in"]], [1])
    assert (await answer(runner, paused, True)).output == "Paid 1. Paid 9."


@pytest.mark.parametrize("middleware", [[], [passing()]])
async def test_a_paused_call_keeps_its_tool_although_the_state_has_moved_on(store, middleware):
    paid = []
    tools = Toolset(lambda ctx: [] if "stage" in ctx.state else [paying(paid, confirm=True), log_in])
    runner = Runner(caller([PAY, ToolCall("log_in")], tools=[tools], middleware=middleware), store=store)
    assert (await answer(runner, await runner.run("Go."), True)).output == "Paid 5. In."


async def test_a_paused_model_hook_keeps_its_tools_although_it_has_changed_the_state():
    def after_model(ctx, request, reply):
        ctx.state["stage"] = "asked"
        if reply.tool_calls:
            ctx.interrupt("Fine?")

    tools = Toolset(lambda ctx: [] if "stage" in ctx.state else [paying([])])
    runner = Runner(caller(PAY, tools=[tools], middleware=[Middleware(after_model=after_model)]), store="memory")
    assert (await answer(runner, await runner.run("Go."), None)).output == "Paid 5."


@pytest.mark.parametrize("middleware", [[], [passing()]])
async def test_an_approved_tool_that_is_gone_or_down_fails_the_run_until_it_is_back(store, middleware):
    def down(ctx):
        raise OSError("Down")

    def runner(*tools):
        return Runner(caller(PAY, tools=tools, middleware=middleware), store=store)

    paid = []
    bank = Toolset(lambda ctx: [paying(paid, confirm=True)])
    [question] = (await runner(bank).run("Go.", run_id="r")).interrupts
    with pytest.raises(ReplayMismatch, match="the tool 'pay'"):
        await runner().resume("r", {question.id: True})
    with pytest.raises(BideError, match="toolset of 'agent' failed"):
        await runner(Toolset(down)).resume("r")
    assert ((await runner(bank).resume("r")).output, paid) == ("Paid 5.", [5])


async def test_a_deploy_can_move_a_tool_into_the_agent_and_add_a_toolset(store):
    pay = paying([], confirm=True)
    paused = await Runner(caller(PAY, tools=[Toolset(lambda ctx: [pay])]), store=store).run("Go.")
    later = Runner(caller(PAY, tools=[pay, Toolset(lambda ctx: [log_in])]), store=store)
    assert (await answer(later, paused, True)).output == "Paid 5."


async def test_mistakes_are_named():
    for tools, problem in [
        ([log_in, Toolset(lambda ctx: [log_in])], "two tools named 'log_in'"),
        ([Toolset(lambda ctx: ctx.state.update(a=1))], "read-only"),
        ([Toolset(lambda ctx: None)], "list of tools"),
    ]:
        with pytest.raises(UsageError, match=problem):
            await Runner(scripted(tools=tools), store="memory").run("Go.")
    with pytest.raises(UsageError, match="list of tool names"):
        Toolset(lambda ctx: []).filtered("pay")
