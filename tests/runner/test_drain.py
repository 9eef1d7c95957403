"""Handing runs to another process at a deploy."""

import asyncio
import itertools

import pytest

from bide import ParallelAgent, Runner, SequentialAgent, SessionBusy, StoreError, ToolCall
from bide.compose import Chain
from tests.runner.props import Outage, intercepted, no_task_left, obedient, reaches, statuses, talk, yes
from tests.support import requests_of, scripted
from tests.teams import Bank, Gate, asked, soon

pytestmark = pytest.mark.usefixtures("hurried")


async def draining(runner, timeout=30):
    task = asyncio.ensure_future(runner.drain(timeout))
    await asyncio.sleep(0)
    return task


@pytest.mark.parametrize("shape", ["sequence", "parallel", "graph"])
async def test_a_drain_before_any_store_call_repeats_nothing(store, shape):
    for moment in itertools.count():
        bank, calls, drains, id = Bank(), itertools.count(), [], f"r{moment}"
        agents = [scripted(ToolCall("send", {"amount": n}), "done", name=f"a{n}", tools=[bank.send]) for n in (1, 2)]
        if shape == "graph":
            root = Chain("root").append(agents[0]).append(agents[1]).compile()
        else:
            root = (SequentialAgent if shape == "sequence" else ParallelAgent)("root", agents)

        async def before(name, calls=calls, moment=moment, drains=drains):
            if name != "stop_requests" and next(calls) == moment:
                drains.append(await draining(old))

        async with no_task_left(), Runner(root, store=intercepted(store, before)) as old:
            result = await old.run("go", run_id=id)
            await asyncio.gather(*drains)
        async with Runner(root, store=store) as new:
            assert (await new.info(id)).status == {"cancelled": "drained", "completed": "completed"}[result.status]
            assert (await new.advance(id) or result).status == "completed"
        assert (sorted(bank.paid), asked(*agents)) == ([1, 2], [2, 2])
        if not drains:
            break


async def test_a_deploy_hands_over_the_running_run_its_queue_and_what_comes_meanwhile(store):
    gate, bank = Gate(), Bank()
    agent = obedient(gate.hold, bank.pay)
    async with no_task_left(), Runner(agent, store=store, recover=True) as old:
        paused = await old.run("pay 5", run_id="approved")
        await old.run("hold", session_id="s").start()
        await old.run("b", run_id="b", session_id="s", if_busy="queue").start()
        await gate.reached()
        drain = await draining(old)
        late = [old.scoped("acme").run("new", run_id="new"), old.resume("approved", yes(paused), by="ann")]
        assert [(await handle).status for handle in late] == ["cancelled"] * 2
        gate.open()
        await soon(drain)
        assert (await statuses(old), len(requests_of(agent)), bank.paid) == (["drained", "queued"], 2, [])
        with pytest.raises(SessionBusy, match="drained"):
            await old.run("c", session_id="s")
    async with Runner(agent, store=store, recover=True) as new:
        for runner, id in (new, "b"), (new, "approved"), (new.scoped("acme"), "new"):
            await reaches(runner, id, "completed")
        assert (await talk(new), gate.entered, bank.paid) == (["hold", "passed", "re: passed", "b", "re: b"], 1, [5])


async def test_a_tool_that_outlasts_the_timeout_is_left_for_a_person(store):
    gate = Gate()
    async with Runner(agent := obedient(gate.hold), store=store) as old:
        await old.run("hold", run_id="r").start()
        await gate.reached()
        await soon(old.drain(timeout=0))
    result = await Runner(agent, store=store).advance("r")
    assert ([interrupt.kind for interrupt in result.interrupts], gate.entered) == (["unknown_outcome"], 1)


@pytest.mark.parametrize("how", ["during", "after", "abandon", "replace"])
async def test_a_drained_run_that_somebody_stops_is_not_recovered(store, how):
    gate = Gate()
    async with Runner(agent := obedient(gate.hold), store=store) as old, Runner(agent, store=store) as new:
        handle = await old.run("hold", run_id="r", session_id="s").start()
        await gate.reached()
        waits = [await draining(old), *([asyncio.ensure_future(handle.cancel())] if how == "during" else [])]
        await asyncio.sleep(0)
        gate.open()
        await soon(asyncio.gather(*waits))
        assert await new.prune() == 0
        if how == "replace":
            await new.run("other", session_id="s", if_busy="replace")
        elif how != "during":
            await (new.cancel if how == "after" else new.abandon)("r")
        assert await new.advance("r") is None
        assert (await new.info("r")).status == ("cancelled" if how in ("during", "after") else "abandoned")


async def test_a_message_that_came_during_the_last_call_is_answered_after_the_deploy(store):
    gate = Gate()
    async with Runner(agent := scripted(gate.then("first"), "second"), store=store) as old:
        await old.run("go", run_id="r").start()
        await gate.reached()
        await old.send("r", "psst")
        drain = await draining(old)
        gate.open()
        await soon(drain)
        assert asked(agent) == [1]
    assert (await Runner(agent, store=store).advance("r")).output == "second"


async def test_a_drain_ends_while_the_store_is_down_and_leaves_the_run_as_crashed(store):
    gate, outage = Gate(), Outage(store)
    async with no_task_left(), Runner(agent := obedient(gate.hold), store=outage.store, recover=True) as old:
        handle = await old.run("hold", run_id="r").start()
        await gate.reached()
        drain, outage.after = await draining(old), 0
        gate.open()
        await soon(drain)
        with pytest.raises(StoreError):
            await handle
    assert (await Runner(agent, store=store).advance("r")).interrupts[0].kind == "unknown_outcome"
