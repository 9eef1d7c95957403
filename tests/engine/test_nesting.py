import pytest

from bide import Context, ReplayMismatch, Runner, SequentialAgent, ToolCall, UsageError
from bide.tools import ask_user
from tests.support import answer, custom, scripted


async def test_a_pause_two_hundred_agents_down_resumes() -> None:
    agent = scripted(ToolCall("ask_user", {"question": "?"}), "0", name="a0", description="d", tools=[ask_user])
    for level in range(1, 100):
        inner = SequentialAgent(f"s{level}", [agent], description="d")
        call = ToolCall(inner.name, {"request": "go"})
        agent = scripted(call, str(level), name=f"a{level}", tools=[inner.as_tool()])
    async with Runner(agent, store="memory") as runner:
        paused = await runner.run("go")
        assert len(paused.interrupts[0].path) == 199
        assert (await answer(runner, paused, "yes")).output == "99"


async def test_endless_recursion_is_refused() -> None:
    async def run(ctx: Context, input: str) -> None:
        await ctx.run(ctx.agent)

    async with Runner(custom(run), store="memory") as runner:
        with pytest.raises(UsageError, match="nested over 400 deep"):
            await runner.run("go", run_id="r")
        assert (await runner.get("r")).status == "failed"


async def test_an_agent_that_is_not_declared_is_checked_when_the_code_runs_it() -> None:
    helper = scripted(ToolCall("ask_user", {"question": "?"}), "done", name="helper", tools=[ask_user])
    versions = [helper, scripted(name="helper"), helper]

    async def run(ctx: Context, input: str) -> str:
        return await ctx.run(versions.pop(0))

    async with Runner(custom(run), store="memory") as runner:
        paused = await runner.run("go", run_id="r")
        with pytest.raises(ReplayMismatch, match="the tool 'ask_user'"):
            await answer(runner, paused, "yes")
        assert (await runner.resume("r")).output == "done"
