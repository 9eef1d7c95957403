"""How long each kind of key lasts, and what happens when several runs share one."""

import asyncio

import pytest

from bide import Context, Runner, StateConflict, UsageError
from bide.runner import Archive
from tests.support import custom
from tests.teams import Gate, resume, run, soon

EVERY_SCOPE = {"plain": 1, "temp:t": 2, "user:u": 3, "app:a": 4}


async def dump(ctx: Context, input):
    return dict(ctx.state)


async def look(store, **options):
    """The state that a new run sees."""
    return (await run(custom(dump), store, **options)).output


async def test_each_kind_of_key_reaches_as_far_as_its_scope(store):
    async def write(ctx: Context, input):
        ctx.state.update(EVERY_SCOPE)
        ctx.interrupt("Go on?")
        return dict(ctx.state)

    paused = await run(custom(write), store, session_id="s", user_id="ann")
    assert (await resume(custom(write), store, paused, "yes")).output == EVERY_SCOPE

    lasting = {"plain": 1, "user:u": 3, "app:a": 4}
    assert await look(store, session_id="s", user_id="ann") == (await Archive(store).get_session("s")).state == lasting
    assert await look(store, user_id="ann") == {"user:u": 3, "app:a": 4}
    assert await look(store, user_id="bob") == await look(store) == {"app:a": 4}


async def test_a_user_key_needs_a_user():
    async def write(ctx: Context, input):
        ctx.state["user:name"] = "Ann"

    for agent, state in (custom(write), {}), (custom(dump), {"user:name": "Ann"}):
        with pytest.raises(UsageError, match="user_id"):
            await run(agent, state=state)


async def test_a_deleted_key_stays_deleted(store):
    async def clear(ctx: Context, input):
        ctx.state.clear()

    await look(store, session_id="s", user_id="ann", state=EVERY_SCOPE)
    await run(custom(clear), store, session_id="s", user_id="ann")
    assert await look(store, session_id="s", user_id="ann") == {}


async def test_an_old_session_does_not_bring_back_its_copy_of_a_shared_key(store):
    await look(store, session_id="old", user_id="ann", state={"user:plan": "free"})
    await look(store, user_id="ann", state={"user:plan": "paid"})
    assert await look(store, session_id="old", user_id="ann") == {"user:plan": "paid"}


@pytest.mark.parametrize("key", ["user:limits", "app:limits"])
@pytest.mark.parametrize("before_pause", ["nothing", "read", "write", "append", "update"])
async def test_a_resumed_run_sees_the_new_value_and_does_not_write_back_its_old_one(store, key, before_pause):
    async def flow(ctx: Context, input):
        match before_pause:
            case "read":
                ctx.state[key]
            case "write":
                ctx.state[key] = [2]
            case "append":
                ctx.state[key].append(2)
            case "update":
                await ctx.update(key, lambda old: [*old, 2])
        ctx.interrupt("Go on?")
        return ctx.state[key]

    paused = await run(custom(flow), store, user_id="ann", state={key: [1]})
    await look(store, user_id="ann", state={key: [9]})
    result = await resume(custom(flow), store, paused, "yes")
    assert (result.output, result.state, await look(store, user_id="ann")) == ([9], {key: [9]}, {key: [9]})


async def test_a_balance_that_was_read_before_the_pause_does_not_undo_a_deposit(store):
    async def withdraw(ctx: Context, input):
        balance = ctx.state["user:balance"]
        ctx.interrupt("Go on?")
        ctx.state["user:balance"] = balance - 10

    paused = await run(custom(withdraw), store, user_id="ann", state={"user:balance": 100})
    await look(store, user_id="ann", state={"user:balance": 500})
    with pytest.raises(StateConflict, match=r"user:balance.*another run"):
        await resume(custom(withdraw), store, paused, "yes")
    assert await look(store, user_id="ann") == {"user:balance": 500}


async def test_a_replay_takes_the_path_that_the_old_value_chose(store):
    async def flow(ctx: Context, input):
        first = ctx.interrupt("Large?") if ctx.state["app:limit"] > 50 else None
        seen_between = ctx.state["app:limit"]
        return [first, seen_between, ctx.interrupt("Sure?"), ctx.state["app:limit"]]

    result = await run(custom(flow), store, state={"app:limit": 100})
    for limit in 10, 1:
        await look(store, state={"app:limit": limit})
        result = await resume(custom(flow), store, result, "yes")
    assert result.output == ["yes", 10, "yes", 1]


async def test_updates_of_concurrent_runs_all_count_once_though_each_is_replayed(store):
    together = asyncio.Barrier(20)

    async def take_ticket(ctx: Context, input):
        await ctx.step("meet", lambda: soon(together.wait()))
        ticket = await ctx.update("app:tickets", lambda n: n + 1, 0)
        await ctx.update("user:tickets", lambda mine: [*mine, ticket], [])
        ctx.interrupt("Go on?")
        return ticket

    agent = custom(take_ticket)
    paused = await asyncio.gather(*(run(agent, store, user_id=f"user{n % 2}") for n in range(20)))
    tickets = [result.output for result in await asyncio.gather(*(resume(agent, store, p, "yes") for p in paused))]
    state = await look(store, user_id="user0")
    assert sorted(tickets) == list(range(1, 21))
    assert (state["app:tickets"], sorted(state["user:tickets"])) == (20, sorted(tickets[::2]))


async def test_an_update_works_on_the_stores_value_and_one_that_raises_changes_nothing(store):
    gate = Gate()

    def debit(balance: int) -> int:
        if balance < 80:
            raise ValueError("too little")
        return balance - 80

    async def withdraw(ctx: Context, input):
        assert ctx.state["user:balance"] == 100
        if input == "slowly":
            await gate.hold()
        return await ctx.update("user:balance", debit)

    async with Runner(custom(withdraw), store=store) as runner:
        slow = await runner.run("slowly", user_id="ann", state={"user:balance": 100}).start()
        await gate.reached()
        assert (await runner.run("quickly", user_id="ann")).output == 20
        gate.open()
        with pytest.raises(ValueError, match="too little"):
            await slow
    assert await look(store, user_id="ann") == {"user:balance": 20}


async def test_a_run_that_only_read_a_key_does_not_undo_anothers_write(store):
    gate = Gate()

    async def read(ctx: Context, input):
        cart = ctx.state["user:cart"]
        await gate.hold()
        return cart

    async with Runner(custom(read), store=store) as runner:
        reading = await runner.run("go", user_id="ann", state={"user:cart": ["tea"]}).start()
        await gate.reached()
        await look(store, user_id="ann", state={"user:cart": []})
        gate.open()
        await reading
    assert await look(store, user_id="ann") == {"user:cart": []}
