"""After a session or a user is deleted, nothing of it is left."""

import asyncio

import pytest

from bide import Context, Runner, RunNotFound, SessionBusy, SessionNotFound, StoreError, tool
from tests.runner.props import Outage, held_at, obedient, talk, yes
from tests.teams import Bank, Gate, soon

pytestmark = pytest.mark.usefixtures("hurried")


@tool(confirm=True)
async def note(ctx: Context) -> str:
    ctx.state["note"] = ctx.state["user:note"] = f"{ctx.deps}-state"
    return f"{ctx.deps}-result " * 2000


async def leave_traces(runner, mark):
    """In a pruned, a completed, a paused and a queued run, and in an inbox."""
    ids = {"session_id": f"{mark}-session", "user_id": f"{mark}-user", "deps": mark}
    await runner.run(f"{mark}-pruned", **ids)
    await runner.prune()
    paused = await runner.run("note", **ids)
    await runner.resume(paused.run_id, yes(paused), by=f"{mark}-boss", deps=mark)
    await runner.run("note", run_id=f"{mark}-run", **ids)
    await runner.send(f"{mark}-run", f"{mark}-sent")
    await runner.run(f"{mark}-queued", if_busy="queue", **ids).start()


@pytest.mark.parametrize("what", ["session", "user"])
async def test_the_bytes_are_gone_from_the_sqlite_files_while_the_runner_is_open(tmp_path, what):
    def on_disk():
        return b"".join(path.read_bytes() for path in (tmp_path / "store").rglob("*") if path.is_file())

    async with Runner(obedient(note), store=f"sqlite:///{tmp_path}/store/bide.db") as whole:
        runner = whole.scoped("acme")
        for mark in "erased", "kept":
            await leave_traces(runner, mark)
        kinds = [
            "pruned",
            "result",
            "boss",
            "run",
            "sent",
            "queued",
            "session",
            *(["user", "state"] * (what == "user")),
        ]
        assert all(f"erased-{kind}".encode() in on_disk() for kind in kinds)
        await getattr(runner, f"delete_{what}")(f"erased-{what}")
        assert [kind for kind in kinds if f"erased-{kind}".encode() in on_disk()] == []
        assert (await talk(runner, "kept-session"))[0] == "kept-pruned"


async def test_deleting_a_user_takes_their_sessions_and_keys_and_no_others(store):
    async with Runner(obedient(Bank().pay), store=store) as runner:
        for user in "ann", "bob":
            state = {"user:name": user, "app:rate": 2}
            paused = await runner.run("pay 5", run_id=user, session_id=user, user_id=user, state=state)
        await runner.delete_user("bob")
        with pytest.raises(RunNotFound):
            await runner.resume("bob", yes(paused))
        with pytest.raises(SessionNotFound):
            await runner.get_session("bob")
        assert (await runner.run("hi", session_id="bob", user_id="bob")).state == {"app:rate": 2}
        assert (await runner.get("ann")).state == {"user:name": "ann", "app:rate": 2}
        await runner.delete_user("nobody")


async def test_nothing_is_erased_while_a_run_is_live_or_the_store_is_down(store):
    gate, outage = Gate(), Outage(store)
    async with Runner(obedient(gate.hold), store=store) as runner:
        await runner.run("hi", session_id="idle", user_id="u")
        handle = await runner.run("hold", session_id="s", user_id="u").start()
        for call in runner.delete_user("u"), runner.delete_session("s"):
            with pytest.raises(SessionBusy):
                await call
        gate.open()
        await handle
        outage.after = 1
        with pytest.raises(StoreError):
            await Runner(runner.root, store=outage.store).delete_session("s")
        assert len(await runner.list_sessions(user_id="u")) == 2


async def test_a_turn_that_starts_as_its_session_is_deleted_has_nothing_of_it(store):
    gate = Gate()
    async with Runner(obedient(), store=store) as runner:
        await runner.run("secret", session_id="s", state={"secret": 1})
        async with Runner(runner.root, store=held_at(store, "create", gate)) as other:
            turn = asyncio.ensure_future(other.run("hi", session_id="s", if_busy="queue"))
            await gate.reached()
            await runner.delete_session("s")
            gate.open()
            assert ((await soon(turn)).state, await talk(runner)) == ({}, ["hi", "re: hi"])
