"""The parts of the public API that these agents were the first to need."""

import pytest

from bide import Runner, TooManyTransfers, UsageError
from tests.support import custom, scripted
from tests.teams import run, seen, transfer


async def test_the_limit_on_transfers_can_be_raised_to_its_most_and_the_run_resumed():
    other = scripted(*[transfer("desk")] * 150, name="other")
    desk = scripted(*[transfer("other")] * 150, "Done.", name="desk", sub_agents=[other])
    async with Runner(desk, store="memory") as runner:
        with pytest.raises(TooManyTransfers, match=r"25 times.*max_transfers"):
            await runner.run("go", run_id="r")
        async with Runner(desk, store=runner.store, max_transfers=300) as roomier:
            assert (await roomier.resume("r")).output == "Done."
    for wrong in 0, 301:
        with pytest.raises(UsageError, match="1 to 300"):
            Runner(desk, store="memory", max_transfers=wrong)


async def test_an_agent_that_is_run_without_the_history_neither_sees_nor_joins_it():
    expert = scripted("Secret.", name="expert")
    before, apart, after = scripted("A.", name="a"), scripted(transfer("expert"), sub_agents=[expert]), scripted("B.")

    async def code(ctx, input):
        await ctx.run(before)
        await ctx.run(apart, include_history=False)
        ended_with = ctx.last_agent
        await ctx.run(after)
        return [ended_with, ctx.last_agent]

    assert (await run(custom(code))).output == ["expert", "agent"]
    assert (seen(apart), seen(expert)[0], len(seen(after))) == (["go"], "go", 2)
