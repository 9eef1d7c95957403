"""What every store must do. The `store` fixture runs each test on all of them."""

import asyncio
from datetime import UTC, datetime
from typing import Any

import pytest

from bide import RunBusy, RunExists, RunLost, RunNotFound, SessionBusy
from bide.stores import Batch, RunInfo, Store

CREATED = datetime(2027, 1, 4, 12, tzinfo=UTC)


def info(run_id: str = "r", **fields: Any) -> RunInfo:
    return RunInfo(run_id=run_id, **{"session_id": f"of-{run_id}", "root": "root", "created": CREATED} | fields)


async def ids(store: Store, **filters: Any) -> list[str]:
    return [run.run_id for run in await store.list_runs(**{"limit": 100} | filters)]


async def test_a_run_comes_back_as_it_was_written(store: Store) -> None:
    written = info("运行 ' 1", user_id="u", target="app.py:agent")
    await store.create(written, 1, Batch(0, b"first"))
    await store.append(written, 1, Batch(1, b"\x00\xff second"))
    run = await store.load(written.run_id)
    assert (run.info, run.batches) == (written, [b"first", b"\x00\xff second"])
    await store.release(1)


async def test_an_unknown_run_is_not_found(store: Store) -> None:
    for call in store.load("r"), store.claim(info(), 1, Batch(1, b"x")), store.request_stop("r", "now"):
        with pytest.raises(RunNotFound):
            await call


async def test_an_id_is_used_once(store: Store) -> None:
    await store.create(info(), 1, Batch(0, b"first", "paused"))
    with pytest.raises(RunExists):
        await store.create(info(session_id="other"), 2, Batch(0, b"second", shared={"app:k": b"1"}))
    assert (await store.load("r")).batches == [b"first"]
    assert await store.shared_state(None) == {}


async def test_of_many_claims_exactly_one_wins(store: Store) -> None:
    await store.create(info(), 1, Batch(0, b"start", "paused"))
    claims = [store.claim(info(), owner, Batch(1, b"%d" % owner)) for owner in range(2, 10)]
    outcomes = await asyncio.gather(*claims, return_exceptions=True)
    assert sorted(type(outcome).__name__ for outcome in outcomes) == ["NoneType", *["RunBusy"] * 7]
    winner = outcomes.index(None) + 2
    assert (await store.load("r")).batches == [b"start", b"%d" % winner]
    await store.release(winner)


async def test_a_live_owner_keeps_its_run(store: Store) -> None:
    await store.create(info(), 1, Batch(0, b"start"))
    with pytest.raises(RunBusy):
        await store.claim(info(), 2, Batch(1, b"claim"))
    assert await store.append(info(), 1, Batch(1, b"more", "completed")) == 0


async def test_a_claim_based_on_an_old_reading_fails(store: Store) -> None:
    await store.create(info(), 1, Batch(0, b"start", "paused"))
    await store.claim(info(), 2, Batch(1, b"answer", "paused"))
    with pytest.raises(RunBusy):
        await store.claim(info(), 3, Batch(1, b"same answer"))


async def test_a_released_run_has_crashed_and_its_old_owner_is_shut_out(store: Store) -> None:
    await store.create(info(), 1, Batch(0, b"start"))
    await store.release(1)
    assert (await store.load("r")).info.status == "crashed"
    await store.claim(info(), 2, Batch(1, b"claim"))
    for position in 1, 2:
        with pytest.raises(RunLost):
            await store.append(info(), 1, Batch(position, b"late", "completed", {"app:k": b"1"}))
    run = await store.load("r")
    assert (run.info.status, run.batches, await store.shared_state(None)) == ("running", [b"start", b"claim"], {})
    await store.release(2)


async def test_a_batch_that_is_sent_again_changes_nothing(store: Store) -> None:
    await store.create(info(), 1, Batch(0, b"start"))
    batch = Batch(1, b"end", "completed", {"app:k": b"1"}, {"app:k": None})
    assert await store.append(info(), 1, batch) == 0
    await store.create(info("other"), 2, Batch(0, b"start", "completed", {"app:k": b"2"}))
    assert await store.append(info(), 1, batch) == 0
    assert (await store.load("r")).batches == [b"start", b"end"]
    assert await store.shared_state(None) == {"app:k": b"2"}


async def test_shared_keys_belong_to_a_user_or_to_all(store: Store) -> None:
    await store.create(info("a", user_id="a"), 1, Batch(0, b"", "paused", {"user:k": b"1", "app:k": b"2"}))
    await store.create(info("b", user_id="b"), 2, Batch(0, b"", "paused", {"user:k": b"3"}))
    assert await store.shared_state("a") == {"user:k": b"1", "app:k": b"2"}
    assert await store.shared_state(None) == {"app:k": b"2"}
    await store.claim(info("b", user_id="b"), 3, Batch(1, b"", "paused", {"app:k": None}))
    assert await store.shared_state("b") == {"user:k": b"3"}


async def test_a_batch_whose_expectation_fails_writes_nothing(store: Store) -> None:
    await store.create(info(), 1, Batch(0, b"start", shared={"app:n": b"1"}))
    assert await store.append(info(), 1, Batch(1, b"stale", shared={"app:n": b"9"}, expected={"app:n": b"0"})) is None
    assert await store.append(info(), 1, Batch(1, b"fresh", "paused", {"app:n": b"2"}, {"app:n": b"1"})) == 0
    assert (await store.load("r")).batches == [b"start", b"fresh"]
    assert await store.shared_state(None) == {"app:n": b"2"}


async def test_runs_are_listed_newest_first_and_filtered(store: Store) -> None:
    await store.create(info("crashed", user_id="u"), 1, Batch(0, b""))
    await store.release(1)
    await store.create(info("paused", user_id="u"), 2, Batch(0, b"", "paused"))
    await store.create(info("running"), 3, Batch(0, b""))
    assert await ids(store) == ["running", "paused", "crashed"]
    assert await ids(store, limit=2) == ["running", "paused"]
    assert await ids(store, user_id="u") == ["paused", "crashed"]
    assert await ids(store, session_id="of-paused") == ["paused"]
    for status in "crashed", "paused", "running":
        assert await ids(store, status=status, limit=1) == [status]
    await store.release(3)


async def test_a_turn_of_a_session_is_taken_once(store: Store) -> None:
    await store.create(info("a", session_id="s"), 1, Batch(0, b"a", "completed"))
    await store.create(info("b", session_id="s", turn=1), 2, Batch(0, b"b", "completed"))
    for turn in 1, 3:
        with pytest.raises(SessionBusy):
            await store.create(info("c", session_id="s", turn=turn), 3, Batch(0, b"c"))
    assert [run.batches for run in await store.load_session("s")] == [[b"a"], [b"b"]]
    assert [run.batches for run in await store.load_session("s", before_turn=1)] == [[b"a"]]
    assert await store.load_session("other") == []


async def test_sessions_are_listed_and_deleted(store: Store) -> None:
    await store.create(info("a", session_id="s", user_id="u"), 1, Batch(0, b"", "completed"))
    await store.create(info("", session_id="empty"), 2, Batch(0, b"", "completed"))
    await store.create(info("b", session_id="s", user_id="u", turn=1), 3, Batch(0, b""))
    assert [turn.session_id for turn in await store.list_sessions(limit=9)] == ["empty", "s"]
    assert [turn.session_id for turn in await store.list_sessions(user_id="u", limit=9)] == ["s"]
    with pytest.raises(SessionBusy):
        await store.delete_session("s")
    await store.release(3)
    with pytest.raises(SessionBusy):
        await store.delete_session("s", turns=1)
    await store.delete_session("s", turns=2)
    assert (await ids(store), await store.load_session("s")) == ([], [])


async def test_a_stop_request_is_for_one_owner_and_only_tightens(store: Store) -> None:
    await store.create(info(), 1, Batch(0, b""))
    for when, stands in ("safe_point", "safe_point"), ("now", "now"), ("after_tools", "now"):
        assert await store.request_stop("r", when)
        assert await store.stop_requests([1]) == {1: stands}
    await store.append(info(), 1, Batch(1, b"", "cancelled"))
    assert not await store.request_stop("r", "now")
    await store.claim(info(), 2, Batch(2, b""))
    assert await store.stop_requests([1, 2]) == {}
    await store.release(2)


async def test_a_pruned_run_leaves_only_what_is_kept(store: Store) -> None:
    first, second, alone = info("a", session_id="s"), info("b", session_id="s", turn=1), info("c")
    for owner, run in enumerate([first, second, alone], 1):
        await store.create(run, owner, Batch(0, b"journal", "completed"))
    await store.prune(first, b"kept", delete_if_alone=True)
    await store.prune(alone, b"kept", delete_if_alone=True)
    assert await ids(store) == ["b"]
    turns = [(run.info.run_id, run.batches) for run in await store.load_session("s")]
    assert turns == [("", [b"kept"]), ("b", [b"journal"])]
    assert await store.load_session(alone.session_id) == []


async def test_it_works_from_other_loops_and_after_closing(store: Store) -> None:
    def write(number: int) -> None:
        asyncio.run(store.create(info(str(number)), number, Batch(0, b"", "paused")))

    await asyncio.gather(*(asyncio.to_thread(write, number) for number in range(1, 5)))
    await store.close()
    assert sorted(await ids(store)) == ["1", "2", "3", "4"]
