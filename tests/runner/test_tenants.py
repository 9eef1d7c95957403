"""Nothing leads from one tenant to another."""

import contextvars
import threading

import pytest

from bide import Context, Runner, RunNotFound, SessionNotFound, UsageError, tool
from bide.middleware import Budget, BudgetExceeded
from tests.runner.props import crash, die, obedient, reaches, talk, yes
from tests.teams import Bank, Gate

pytestmark = pytest.mark.usefixtures("hurried")
IDS = {"run_id": "r", "session_id": "s", "user_id": "u"}


async def count(ctx: Context) -> str:
    return f"{ctx.tenant} {[await ctx.update(key, lambda n: n + 1, 0) for key in ('n', 'user:n', 'app:n')]}"


async def test_two_tenants_use_the_same_ids_and_keys(store):
    async with Runner(obedient(count), store=store) as runner:
        views = [runner.scoped("acme"), runner.scoped("zeta"), runner]
        outputs = [(await view.run("count", **IDS)).output for view in views]
        assert outputs == ["re: acme [1, 1, 1]", "re: zeta [1, 1, 1]", "re:  [1, 1, 1]"]
        assert [(await talk(view))[-1] for view in views] == outputs
        assert [await view.tenants() for view in views] == [["acme"], ["zeta"], ["acme", "zeta"]]


@pytest.mark.parametrize("tenant", ["zeta", "Acme", "acme ", "acm%", "acme:r", None])
async def test_another_tenant_can_neither_read_nor_change_a_live_run(store, tenant):
    gate = Gate()
    async with Runner(obedient(gate.hold), store=store) as runner:
        state = {"app:secret": 1, "user:secret": 2}
        handle = await runner.scoped("acme").run("hold", state=state, **IDS).start()
        await gate.reached()
        other = runner.scoped(tenant) if tenant else runner
        for method in other.get, other.info, other.cancel, other.abandon, other.resume:
            with pytest.raises(RunNotFound):
                await method("r")
        for call in other.send("r", "psst"), anext(other.events("r")), anext(other.events("r", follow=True)):
            with pytest.raises(RunNotFound):
                await call
        for method in other.get_session, other.delete_session:
            with pytest.raises(SessionNotFound):
                await method("s")
        assert await other.advance("r") is None
        assert await other.list_runs() == await other.list_runs(session_id="s") == await other.list_sessions() == []
        assert (await other.run("hi", if_busy="replace", **IDS)).state == {}
        await other.delete_user("u")
        if tenant:
            await other.close()
        gate.open()
        assert ((await handle).output, (await runner.scoped("acme").get("r")).state) == ("re: passed", state)


async def test_a_scoped_runner_cannot_be_widened():
    view = Runner(obedient(), store="memory").scoped("acme")
    for tenant in "zeta", "", None:
        with pytest.raises(UsageError):
            view.scoped(tenant)
    with pytest.raises(UsageError):
        await view.drain()


async def test_a_tenant_prunes_its_own_and_the_whole_runner_those_of_all(store):
    async with Runner(obedient(), store=store) as runner:
        for tenant in "abc":
            await runner.scoped(tenant).run("hi", **IDS)
        assert [await runner.scoped("a").prune(), await runner.scoped("b").prune_sessions()] == [1, 0]
        assert [await runner.prune(), await runner.prune_sessions(), await runner.tenants()] == [2, 3, []]


@pytest.mark.parametrize("per", ["app", lambda ctx: ctx.tenant], ids=["app", "function"])
async def test_each_tenant_has_its_own_budget_which_a_resume_does_not_reset(store, per):
    def runner(tenant, calls=1):
        return Runner(agent, store=store, middleware=[Budget(calls=calls, per=per, period="month")]).scoped(tenant)

    agent = obedient(Bank().pay)
    paused = await runner("acme").run("pay 5", run_id="r")
    with pytest.raises(BudgetExceeded):
        await runner("acme").resume("r", yes(paused))
    with pytest.raises(BudgetExceeded):
        await runner("acme").run("hi")
    assert (await runner("zeta").run("hi")).output == "re: hi"
    assert (await runner("acme", calls=2).resume("r")).output == "re: paid 5"


async def test_a_runner_on_one_tenants_store_recovers_only_its_runs(store):
    agent = obedient(tool(die, idempotent=True))
    whole = Runner(agent, store=store)
    for view in whole, whole.scoped("zeta"), whole.scoped("acme"):
        await crash(view.run("die", run_id="r"))
    async with Runner(agent, store=store.scoped("acme"), recover=True, deps="luck") as runner:
        await reaches(runner, "r", "completed")
    assert [(await view.info("r")).status for view in (whole, whole.scoped("zeta"))] == ["crashed"] * 2


async def test_a_recovered_run_has_no_context_variable_of_the_request_that_started_recovery(store):
    caller, agent = contextvars.ContextVar("caller", default="nobody"), obedient(tool(die, idempotent=True))
    await crash(Runner(agent, store=store).scoped("zeta").run("die", run_id="r"))
    runner = Runner(agent, store=store, recover=True, make_deps=lambda run: caller.get())
    caller.set("acme's user")
    await runner.scoped("acme").run("hi")
    assert (await reaches(runner.scoped("zeta"), "r", "completed")).output == "re: survived with nobody"
    await runner.close()


def test_a_scoped_sync_run_leaves_no_thread():
    before = set(threading.enumerate())
    assert Runner(obedient()).scoped("acme").run_sync("hi").output == "re: hi"
    assert set(threading.enumerate()) <= before
