"""The code changes while a run is paused."""

import pytest
from pydantic import BaseModel

from bide import (
    BideError,
    Context,
    LoopAgent,
    ParallelAgent,
    ReplayMismatch,
    Runner,
    SequentialAgent,
    ToolCall,
    tool,
)
from tests.support import Crash, custom, requests_of, results_seen, scripted
from tests.teams import Bank, asked, pay, resume, run, transfer

SEND = ToolCall("send", {"amount": 1})


def finisher(bank, name="payer", **options):
    """The next version of `bank.payer()`, which has only the answer left to give."""
    return scripted("new done", name=name, **{"tools": [bank.pay], **options})


async def assert_refused_unchanged(root, store, paused, name):
    before = await store.load(paused.run_id)
    with pytest.raises(ReplayMismatch, match=f"'{name}'"):
        await resume(root, store, paused, True)
    assert await store.load(paused.run_id) == before


async def test_new_instructions_tools_and_sub_agents_are_used_at_once(store):
    bank = Bank()
    paused = await run(bank.payer(instruction="Old."), store)
    new = finisher(bank, instruction="New.", tools=[bank.send, bank.pay], sub_agents=[scripted(name="auditor")])
    assert ((await resume(new, store, paused, True)).output, bank.paid) == ("new done", [5])

    [request] = requests_of(new)
    assert request.instruction.startswith("New.")
    assert [spec.name for spec in request.tools] == ["send", "pay", "transfer_to_agent"]


async def test_a_tool_whose_calls_have_ended_can_be_removed(store):
    bank = Bank()
    paused = await run(scripted([SEND, pay()], name="payer", tools=[bank.send, bank.pay]), store)
    await resume(new := finisher(bank), store, paused, True)
    assert (bank.paid, results_seen(new)) == ([1, 5], ["paid 1", "paid 5"])


async def test_a_rejection_still_counts_if_the_tool_no_longer_asks(store):
    bank = Bank()
    paused = await run(bank.payer(), store)
    new = finisher(bank, tools=[tool(bank.send, name="pay")])
    assert (await resume(new, store, paused)).interrupts == paused.interrupts
    assert ((await resume(new, store, paused, False)).status, bank.paid) == ("completed", [])


async def test_the_approved_default_runs_though_the_code_has_a_new_one(store):
    bank = Bank()

    def version(default):
        async def pay(amount: int = default) -> str:
            return await bank.send(amount)

        return [tool(pay, confirm=True)]

    paused = await run(scripted(ToolCall("pay"), name="payer", tools=version(5)), store)
    await resume(finisher(bank, tools=version(5000)), store, paused, True)
    assert bank.paid == [5]


@pytest.mark.parametrize("kind", [SequentialAgent, ParallelAgent, lambda name, agents: LoopAgent(name, agents, 1)])
async def test_new_and_moved_agents_each_run_once(store, kind):
    bank = Bank()
    first = scripted(SEND, "sent", name="first", tools=[bank.send])
    paused = await run(kind("root", [first, bank.payer()]), store)

    before, after = scripted("b", name="before"), scripted("a", name="after")
    result = await resume(kind("root", [before, finisher(bank), after, first]), store, paused, True)
    assert (result.status, bank.paid, asked(before, first, after)) == ("completed", [1, 5], [1, 2, 1])


async def test_a_loop_finishes_its_round_though_its_limit_is_lower_now(store):
    bank = Bank()
    payer = scripted("1", pay(), "2", name="payer", tools=[bank.pay])
    paused = await run(LoopAgent("loop", [payer], max_iterations=5), store)
    result = await resume(LoopAgent("loop", [payer], max_iterations=1), store, paused, True)
    assert (result.output, bank.paid) == ("2", [5])


PLACES = {
    "root": lambda agent: agent,
    "sequence": lambda agent: SequentialAgent("root", [LoopAgent("loop", [agent], max_iterations=1)]),
    "parallel": lambda agent: ParallelAgent("root", [agent]),
    "transfer": lambda agent: scripted(transfer("payer"), name="root", sub_agents=[agent]),
    "tool": lambda agent: scripted(ToolCall("payer", {"request": "go"}), "ok", name="root", tools=[agent.as_tool()]),
    "custom": lambda agent: custom(lambda ctx, input: ctx.run(agent), "root", [agent]),
}


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
@pytest.mark.parametrize("renamed", ["payer", "pay"])
async def test_a_renamed_agent_or_tool_is_named_and_nothing_changes(store, place, renamed):
    bank = Bank()
    paused = await run(old := place(bank.payer(description="Pays.")), store)
    change = {"name": "treasurer"} if renamed == "payer" else {"tools": [tool(bank.send, confirm=True)]}
    await assert_refused_unchanged(place(finisher(bank, description="Pays.", **change)), store, paused, renamed)
    assert ((await resume(old, store, paused, True)).status, bank.paid) == ("completed", [5])


async def test_a_renamed_tool_of_an_undeclared_agent_does_not_drop_its_approved_call(store):
    def version(agent):
        return custom(lambda ctx, input: ctx.run(agent))

    bank = Bank()
    paused = await run(old := version(bank.payer()), store)
    with pytest.raises(ReplayMismatch, match="pay"):
        await resume(version(finisher(bank, tools=[bank.send])), store, paused, True)

    async with Runner(old, store=store) as runner:
        still_open = (await runner.get(paused.run_id)).interrupts
        await runner.resume(paused.run_id, {question.id: True for question in still_open})
    assert bank.paid == [5]


@pytest.mark.parametrize("kind", [SequentialAgent, ParallelAgent])
@pytest.mark.parametrize("change", ["renamed", "wrapped"])
async def test_a_finished_agent_that_is_renamed_or_moved_down_is_not_run_again(store, kind, change):
    def sender(name):
        return scripted(SEND, "sent", name=name, tools=[bank.send])

    bank = Bank()
    paused = await run(kind("root", [sender("first"), bank.payer()]), store)
    moved = sender("renamed") if change == "renamed" else SequentialAgent("stage", [sender("first")])
    await assert_refused_unchanged(kind("root", [moved, finisher(bank)]), store, paused, "first")


async def test_an_agent_that_is_moved_up_out_of_a_finished_stage_is_not_run_again(store):
    def sender():
        return scripted(SEND, "sent", name="sender", tools=[bank.send])

    bank, other = Bank(), scripted("ok", name="other")
    paused = await run(SequentialAgent("root", [SequentialAgent("stage", [other, sender()]), bank.payer()]), store)
    new = SequentialAgent("root", [SequentialAgent("stage", [other]), sender(), finisher(bank)])
    await assert_refused_unchanged(new, store, paused, "sender")


async def test_a_renamed_tool_whose_outcome_is_unknown_is_not_offered_again(store):
    async def send(amount: int) -> str:
        raise Crash

    with pytest.raises(Crash):
        await run(scripted(SEND, tools=[send]), store, run_id="r")
    async with Runner(scripted(pay(), tools=[Bank().pay]), store=store) as runner:
        with pytest.raises(ReplayMismatch, match="'send'"):
            await runner.resume("r")
        assert (await runner.get("r")).status == "crashed"


async def test_a_tool_that_became_an_agent_does_not_repeat_a_call_of_unknown_outcome(store):
    async def payer(request: str) -> str:
        await bank.send(1)
        raise Crash

    bank = Bank()
    with pytest.raises(Crash):
        await run(scripted(ToolCall("payer", {"request": "go"}), tools=[payer]), store, run_id="r")
    inner = scripted(SEND, "sent", name="payer", description="Pays.", tools=[bank.send])
    async with Runner(scripted("done", tools=[inner.as_tool()]), store=store) as runner:
        assert [question.kind for question in (await runner.resume("r")).interrupts] == ["unknown_outcome"]
    assert bank.paid == [1]


async def test_an_agent_tool_that_became_a_function_does_not_repeat_its_effects(store):
    async def payer(request: str) -> str:
        return await bank.send(1)

    bank = Bank()
    inner = scripted(SEND, pay(), name="payer", description="Pays.", tools=[bank.send, bank.pay])
    paused = await run(scripted(ToolCall("payer", {"request": "go"}), tools=[inner.as_tool()]), store)
    await assert_refused_unchanged(scripted("done", tools=[payer]), store, paused, "payer")


@pytest.mark.parametrize("now_to", [None, "other"])
async def test_a_hand_over_that_has_happened_stands_though_the_code_now_names_another(store, now_to):
    def version(hand_over_to):
        return scripted("Over.", sub_agents=[payer, scripted("no", name="other")], hand_over_to=hand_over_to)

    bank = Bank()
    payer = bank.payer()
    paused = await run(version("payer"), store)
    assert ((await resume(version(now_to), store, paused, True)).output, bank.paid) == ("payer done", [5])


def checkout(bank, *steps, sub_agents=()):
    """A custom agent that takes these steps. Each is "?" to ask, a name and an amount to pay, or an agent to run."""

    async def flow(ctx: Context, input):
        for step in steps:
            if step == "?":
                ctx.interrupt("Go on?", answer=bool)
            elif isinstance(step, tuple):
                await ctx.step(step[0], bank.send, step[1])
            else:
                await ctx.run(step)
        return "done"

    return custom(flow, sub_agents=sub_agents)


@pytest.mark.parametrize(
    "changed",
    [
        [("charge", 1), "?", ("rest", 2)],
        [("deposit", 100), "?", ("rest", 2)],
        [("fee", 9), ("deposit", 1), "?", ("rest", 2)],
        [("deposit", 1), ("rest", 2)],
        ["?", ("deposit", 1), ("rest", 2)],
    ],
    ids=["renamed", "other arguments", "inserted", "question dropped", "reordered"],
)
async def test_custom_code_that_asks_for_something_else_fails_before_it_runs_and_stays_resumable(store, changed):
    bank = Bank()
    paused = await run(old := checkout(bank, ("deposit", 1), "?", ("rest", 2)), store)
    with pytest.raises(ReplayMismatch, match=r"deposit|rest"):
        await resume(checkout(bank, *changed), store, paused, True)
    assert bank.paid == [1]
    assert ((await resume(old, store, paused)).output, bank.paid) == ("done", [1, 2])


async def test_custom_code_may_change_after_the_point_that_it_had_reached(store):
    bank = Bank()
    paused = await run(checkout(bank, ("deposit", 1), "?", ("rest", 2)), store)
    await resume(checkout(bank, ("deposit", 1), "?", ("fee", 9), ("rest", 3)), store, paused, True)
    assert bank.paid == [1, 9, 3]


async def test_custom_code_that_now_ends_early_does_not_drop_an_approved_call(store):
    bank = Bank()
    payer = bank.payer()
    paused = await run(old := checkout(bank, ("deposit", 1), payer, sub_agents=[payer]), store)
    with pytest.raises(ReplayMismatch, match="payer"):
        await resume(checkout(bank, ("deposit", 1), sub_agents=[payer]), store, paused, True)
    assert ((await resume(old, store, paused)).output, bank.paid) == ("done", [1, 5])


async def test_custom_code_cannot_catch_a_mismatch_and_pay_instead(store):
    bank = Bank()

    async def flow(ctx: Context, input):
        try:
            await ctx.step("renamed", bank.send, 1)
        except Exception:
            await ctx.step("fallback", bank.send, 1)

    paused = await run(checkout(bank, ("deposit", 1), "?"), store)
    with pytest.raises(ReplayMismatch):
        await resume(custom(flow), store, paused, True)
    assert bank.paid == [1]


async def test_an_approval_does_not_reach_a_child_that_now_gets_another_input(store):
    def version(input):
        return custom(lambda ctx, _: ctx.run(payer, input), sub_agents=[payer])

    bank = Bank()
    payer = bank.payer()
    paused = await run(version("pay Acme"), store)
    with pytest.raises(ReplayMismatch, match="other arguments"):
        await resume(version("pay Globex"), store, paused, True)
    assert bank.paid == []


async def test_a_yes_does_not_reach_a_question_that_now_asks_something_else(store):
    def version(amount):
        async def flow(ctx: Context, input):
            if ctx.interrupt({"pay": amount}, answer=bool):
                await ctx.step("pay", bank.send, amount)

        return custom(flow)

    bank = Bank()
    paused = await run(version(5), store)
    try:
        assert (await resume(version(5000), store, paused, True)).status == "paused"
    except ReplayMismatch:
        assert bank.paid == []


async def test_a_finished_childs_output_that_no_longer_fits_its_type_fails_resumably(store):
    class Quote(BaseModel):
        price: int

    async def old(ctx: Context, input) -> int:
        return 5

    async def new(ctx: Context, input) -> Quote:
        return Quote(price=5)

    bank = Bank()
    paused = await run(root := SequentialAgent("root", [custom(old, "quote"), bank.payer()]), store)
    with pytest.raises(BideError, match="quote"):
        await resume(SequentialAgent("root", [custom(new, "quote"), finisher(bank)]), store, paused, True)
    assert ((await resume(root, store, paused)).status, bank.paid) == ("completed", [5])
