"""A message that is sent into a run is delivered once, in a valid place, or refused."""

import contextlib
import itertools

import pytest

from bide import (
    LoopAgent,
    Message,
    Middleware,
    ParallelAgent,
    RunFinished,
    Runner,
    RunNotFound,
    SequentialAgent,
    StoreError,
    ToolCall,
    UsageError,
    tool,
)
from bide.compose import Chain
from bide.middleware import Budget, BudgetExceeded
from bide.tools import exit_loop
from tests.runner.props import Outage, crash, die, intercepted, obedient, talk, yes
from tests.support import assert_valid, custom, requests_of, scripted
from tests.teams import EXIT_LOOP, Bank, Gate, seen, transfer

pytestmark = pytest.mark.usefixtures("hurried")
HOLD = ToolCall("hold")


class Passing(Middleware):
    async def wrap_agent(self, ctx, input, call_next):
        return await call_next(input)

    async def wrap_model(self, ctx, request, call_next):
        return await call_next(request)

    async def wrap_tool(self, ctx, call, call_next):
        return await call_next(call)


async def sent_at(gate, root, store, *texts, **options):
    async with Runner(root, store=store, **options) as runner:
        handle = await runner.run("go", run_id="r", session_id="s").start()
        await gate.reached()
        for text in texts or ["psst"]:
            await Runner(root, store=store).send("r", text)
        gate.open()
        return await handle


def team(shape):
    payer = obedient(Bank().pay, name="payer")
    match shape:
        case "sequence":
            return SequentialAgent("root", [payer, obedient(name="last")])
        case "parallel":
            return ParallelAgent("root", [payer, obedient(name="other")])
        case "transfer":
            payer.model._replies = [ToolCall("pay", {"amount": 5}), *payer.model._replies]
            return scripted(transfer("payer"), name="root", sub_agents=[payer])
    return payer


@pytest.mark.parametrize("middleware", [[], [Passing()]], ids=["plain", "wrapped"])
@pytest.mark.parametrize("shape", ["alone", "sequence", "parallel", "transfer"])
async def test_before_each_store_call_of_a_run(store, shape, middleware):
    for moment in itertools.count():
        calls, sent, root = itertools.count(), [], team(shape)
        runner, id = Runner(root, store=store), f"r{moment}"

        async def before(name, calls=calls, sent=sent, runner=runner, id=id, moment=moment):
            if name != "stop_requests" and next(calls) == moment:
                with contextlib.suppress(RunNotFound):
                    await runner.send(id, "psst")
                    sent.append("psst")

        async with Runner(root, store=intercepted(store, before), middleware=middleware) as other:
            result = await other.run("pay 5", run_id=id)
            result = await other.resume(id, yes(result)) if result.interrupts else result
        assert result.status == "completed"
        assert_valid(result.messages)
        assert [message.text for message in result.messages if message.text == "psst"] == sent
        assert [event.message.text async for event in runner.events(id) if event.type == "received"] == sent
        asked = [request for agent in root._everyone() if hasattr(agent, "model") for request in requests_of(agent)]
        assert max([message.text for message in request.messages].count("psst") for request in asked) == len(sent)
        if next(calls) <= moment:
            break


async def test_during_a_tool_they_come_in_order_after_its_result(store):
    gate = Gate()
    await sent_at(gate, agent := scripted(HOLD, "done", tools=[gate.hold]), store, "one", "two")
    assert seen(agent) == ["go", "", "passed", "one", "two"]


async def test_during_the_last_model_call_it_is_answered_and_that_is_the_output(store):
    gate = Gate()
    result = await sent_at(gate, agent := scripted(gate.then("first"), "second"), store)
    assert (result.output, seen(agent)) == ("second", ["go", "first", "psst"])
    assert (await Runner(agent, store=store).get("r")).output == "second"


@pytest.mark.parametrize("shape", ["sequence", "transfer"])
async def test_a_late_one_is_answered_by_the_last_speaker_within_the_budget_of_those_above(store, shape):
    def root(calls):
        budget = [Budget(calls=calls)]
        if shape == "sequence":
            return SequentialAgent("root", [scripted("a"), last], middleware=budget)
        return scripted(transfer("last"), name="root", sub_agents=[last], middleware=budget)

    gate = Gate()
    last = scripted(gate.then("first"), "second", name="last")
    with pytest.raises(BudgetExceeded):
        await sent_at(gate, root(2), store)
    async with Runner(root(3), store=store) as runner:
        assert (await runner.resume("r")).output == "second"
        events = [event async for event in runner.events("r")]
    assert [event.path for event in events if event.type == "received"] == [("root", "last")]
    assert [event.type for event in events].count("transfer") == (shape == "transfer")


async def test_the_answer_to_a_late_one_can_pause_and_be_resumed(store):
    gate, bank = Gate(), Bank()
    last = scripted(gate.then("first"), ToolCall("pay", {"amount": 5}), "second", name="last", tools=[bank.pay])
    root = SequentialAgent("root", [scripted("a"), LoopAgent("loop", [last], max_iterations=1)])
    paused = await sent_at(gate, root, store)
    assert (await Runner(root, store=store).resume("r", yes(paused))).output == "second"
    assert bank.paid == [5]


async def test_a_late_one_that_is_answered_by_leaving_keeps_the_output(store):
    gate = Gate()
    last = scripted(gate.then("first"), EXIT_LOOP, name="last", tools=[exit_loop])
    assert (await sent_at(gate, LoopAgent("root", [last], max_iterations=1), store)).output == "first"


async def test_an_agent_that_is_a_tool_does_not_take_it(store):
    gate = Gate()
    inner = scripted(HOLD, "found", name="inner", description="Looks.", tools=[gate.hold])
    outer = scripted(ToolCall("inner", {"request": "look"}), "done", tools=[inner.as_tool()])
    await sent_at(gate, outer, store)
    assert ("psst" in seen(inner), seen(outer)[-1]) == (False, "psst")


async def test_with_no_model_to_read_it_the_next_turn_has_it(store):
    async def work(ctx, input):
        return await ctx.step("hold", gate.hold)

    gate = Gate()
    assert (await sent_at(gate, custom(work), store)).output == "passed"
    assert await talk(Runner(obedient(), store=store)) == ["go", "passed", "psst"]


async def test_it_survives_a_crash(store):
    async with Runner(agent := obedient(tool(die, idempotent=True)), store=store) as runner:
        await crash(runner.run("die", run_id="r"))
        await runner.send("r", "psst")
        assert (await runner.resume("r", deps="luck")).output == "re: psst"
    assert seen(agent).count("psst") == 1


async def test_a_failed_model_call_is_made_again_with_it(store):
    gate = Gate()
    agent = scripted(HOLD, ValueError("down"), "done", tools=[gate.hold])
    with pytest.raises(ValueError, match="down"):
        await sent_at(gate, agent, store)
    await Runner(agent, store=store).send("r", "more")
    await Runner(agent, store=store).resume("r")
    assert seen(agent) == ["go", "", "passed", "psst", "more"]


@pytest.mark.parametrize("prunes", [False, True])
async def test_the_next_turn_has_what_an_abandoned_run_never_read(store, prunes):
    async with Runner(agent := obedient(Bank().pay), store=store) as runner:
        await runner.run("pay 5", run_id="r", session_id="s")
        await runner.send("r", "psst")
        await runner.abandon("r")
        with pytest.raises(RunFinished):
            await runner.send("r", "too late")
        if prunes:
            await runner.prune()
        await runner.run("hi", session_id="s")
    assert seen(agent)[-2:] == ["psst", "hi"]


async def test_a_store_that_fails_at_any_call_neither_loses_nor_repeats_it(store):
    for calls in itertools.count():
        outage, id, gate = Outage(store), f"r{calls}", Gate()
        agent = obedient()
        agent.model._replies = [gate.then("first"), *agent.model._replies]
        async with Runner(agent, store=outage.store) as runner:
            handle = await runner.run("go", run_id=id).start()
            await gate.reached()
            await runner.send(id, "psst")
            outage.after = calls
            gate.open()
            with contextlib.suppress(StoreError):
                await handle
                break
            outage.after = None
            result = await runner.resume(id)
        assert ([message.text for message in result.messages].count("psst"), result.output) == (1, "re: psst")
    assert calls > 2


@pytest.mark.parametrize("input", ["", [], None, 5, {"a": 1}, Message.assistant("hi"), [Message.user("hi")] * 2])
async def test_only_a_user_message_is_taken(input):
    async with Runner(obedient(Bank().pay), store="memory") as runner:
        await runner.run("pay 5", run_id="r")
        with pytest.raises(UsageError):
            await runner.send("r", input)


async def test_what_is_refused(store):
    async with Runner(obedient(), store=store) as runner:
        await runner.run("hi", run_id="r")
        with pytest.raises(RunFinished):
            await runner.send("r", "psst")
        with pytest.raises(RunNotFound):
            await runner.send("other", "psst")
    with pytest.raises(UsageError, match="graph"):
        await Runner(Chain("chain").append(len).compile(), store=store).send("r", "psst")
