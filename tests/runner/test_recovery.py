"""Taking over runs that nobody drives, and the deps that they get."""

import asyncio

import pytest

from bide import BideError, Context, Runner, UsageError, tool
from bide.runner import recovery
from tests.runner.props import Outage, crash, die, meeting, no_task_left, obedient, reaches, yes
from tests.support import requests_of
from tests.teams import Gate, soon

pytestmark = pytest.mark.usefixtures("hurried")


def mortal(**options):
    return obedient(tool(die, idempotent=True), **options)


async def test_two_runners_that_claim_at_once_finish_a_run_once(store):
    await crash(Runner(agent := mortal(), store=store).run("die", run_id="r"))
    one, two = [Runner(agent, store=each, recover=True, deps="luck") for each in meeting(store, "claim")]
    async with no_task_left(), one, two:
        await reaches(one, "r", "completed")
        assert [event.type async for event in one.events("r")].count("run_start") == 2
    assert len(requests_of(agent)) == 2


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_recovered_run_gets_deps_from_the_factory(store, is_async):
    def make(run):
        return f"{run.tenant}/{run.user_id}/{run.run_id}"

    async def make_later(run):
        return make(run)

    await crash(Runner(agent := mortal(), store=store).scoped("acme").run("die", run_id="r", user_id="u"))
    async with Runner(agent, store=store, recover=True, make_deps=make_later if is_async else make) as runner:
        assert (await reaches(runner.scoped("acme"), "r", "completed")).output == "re: survived with acme/u/r"


async def test_deps_are_those_of_the_stretch_and_are_never_stored(store):
    @tool(confirm=True)
    def length(ctx: Context[str]) -> int:
        return len(ctx.deps)

    async with Runner(obedient(length), store=store, deps="x", make_deps=lambda run: "made") as runner:
        for id, deps, output in ("a", "s3cret", "re: 6"), ("b", None, "re: 4"):
            paused = await runner.run("length", run_id=id, deps="s3cret at first")
            assert (await runner.resume(id, yes(paused), deps=deps)).output == output
            assert b"s3cret" not in b"".join((await store.load(id)).batches)


async def test_a_factory_that_fails_is_logged_once_and_tried_again(store, caplog):
    def make(run):
        if (tries := tried.append(run) or len(tried)) < 4:
            raise ConnectionError("The vault is down.")
        return tries

    tried = []
    await crash(Runner(agent := mortal(), store=store).run("die", run_id="r"))
    async with Runner(agent, store=store, recover=True, make_deps=make) as runner:
        assert (await reaches(runner, "r", "completed")).output == "re: survived with 4"
    assert caplog.text.count("was due to go on") == 1


async def test_it_leaves_alone_other_roots_and_runs_that_were_stopped_on_purpose(store):
    await crash(Runner(mortal(name="other"), store=store).run("die", run_id="other"))
    runner = Runner(mortal(), store=store)
    for id in "cancelled", "last":
        await crash(runner.run("die", run_id=id))
    await runner.cancel("cancelled")
    async with Runner(runner.root, store=store, recover=True, deps="luck") as recovering:
        await reaches(recovering, "last", "completed")
        assert [await recovering.advance(id) for id in ("cancelled", "last", "unknown")] == [None] * 3
    assert [(await runner.info(id)).status for id in ("other", "cancelled")] == ["crashed", "cancelled"]


async def test_an_effect_that_may_have_happened_is_not_repeated(store):
    await crash(Runner(agent := obedient(die), store=store).run("die", run_id="r"))
    async with Runner(agent, store=store, recover=True, deps="luck") as runner:
        assert (await reaches(runner, "r", "paused")).interrupts[0].kind == "unknown_outcome"


async def test_a_run_that_keeps_killing_its_process_is_failed_and_can_be_resumed(store):
    runner = Runner(mortal(), store=store)
    await crash(runner.run("die", run_id="r"))
    for _ in range(5):
        await crash(runner.advance("r"))
    with pytest.raises(BideError, match="crashed 5 times"):
        await runner.advance("r")
    assert ((await runner.get("r")).status, await runner.advance("r")) == ("failed", None)
    assert (await runner.resume("r", deps="luck")).status == "completed"


@pytest.mark.parametrize("calls", range(7))
async def test_it_goes_on_after_the_store_has_failed_at_any_call(store, calls):
    await crash(Runner(agent := mortal(), store=store).run("die", run_id="r"))
    outage = Outage(store, calls)
    async with no_task_left(), Runner(agent, store=outage.store, recover=True, deps="luck"):
        await soon(outage.struck.wait())
        outage.after = None
        await reaches(Runner(agent, store=store), "r", "completed")
    assert len(requests_of(agent)) == 2


async def test_a_run_that_comes_while_the_runner_closes_leaves_no_recovery_behind(store):
    async def hold() -> str:
        try:
            return await gate.hold()
        except asyncio.CancelledError:
            await runner.run("late").start()
            raise

    gate = Gate()
    async with no_task_left(), Runner(obedient(hold), store=store, recover=True) as runner:
        await runner.run("hold").start()
        await gate.reached()


async def test_closing_hands_back_a_run_that_was_taken_over(store):
    async def hold(ctx: Context[str]) -> str:
        await die(ctx)
        return "held" if ctx.deps == "last" else await gate.hold()

    gate = Gate()
    await crash(Runner(agent := obedient(tool(hold, idempotent=True)), store=store).run("hold", run_id="r"))
    async with Runner(agent, store=store, recover=True, deps="luck") as runner:
        await gate.reached()
    assert (await runner.get("r")).status == "drained"
    async with Runner(agent, store=store, recover=True, deps="last") as runner:
        assert (await reaches(runner, "r", "completed")).output == "re: held"


def test_recovery_needs_a_lasting_event_loop():
    with pytest.raises(UsageError, match="lasting"):
        Runner(mortal(), store="memory", recover=True).run_sync("hi")


@pytest.mark.parametrize("ticks", range(6))
async def test_closing_just_as_a_sweep_is_due_does_not_hang(monkeypatch, ticks):
    monkeypatch.setattr(recovery, "SWEEP_SECONDS", 0)
    runner = await Runner(mortal(), store="memory", recover=True).__aenter__()
    for _ in range(ticks):
        await asyncio.sleep(0)
    await soon(runner.close())
