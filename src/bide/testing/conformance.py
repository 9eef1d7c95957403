"""What every store must do, as tests that pytest can run on any of them."""

import asyncio
import contextlib
import itertools
import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import NoneType
from typing import Any, cast

from msgspec.structs import replace

from bide.errors import RunBusy, RunExists, RunFinished, RunLost, RunNotFound, SessionBusy
from bide.events import Status
from bide.stores import Batch, FileInfo, Folder, RunInfo, Store, StoredRun, When

CREATED = datetime(2027, 1, 4, 12, 0, 0, 123456, tzinfo=UTC)
LARGEST_OWNER = 2**62


def info(run_id: str = "r", **fields: Any) -> RunInfo:
    defaults: dict[str, Any] = {"session_id": f"of-{run_id}", "root": "root", "created": CREATED}
    return RunInfo(run_id=run_id, **defaults | fields)


async def ids(store: Store, **filters: Any) -> list[str]:
    return [run.run_id for run in await store.list_runs(limit=filters.pop("limit", 100), **filters)]


async def _outcomes(*calls: Awaitable[Any]) -> Counter[type]:
    return Counter(map(type, await asyncio.gather(*calls, return_exceptions=True)))


@contextlib.contextmanager
def _raises(expected: type[Exception]) -> Iterator[None]:
    with contextlib.suppress(expected):
        yield
        raise AssertionError(f"{expected.__name__} was not raised.")


def _case(check: Callable[[Any, Store], Awaitable[None]]) -> Callable[[Any, Path], None]:
    """A plain test, so that it needs no plugin for async."""

    async def run(suite: "StoreConformance", store: Store) -> None:
        try:
            async with asyncio.timeout(60):
                await check(suite, store)
        finally:
            await store.close()

    def test(self: "StoreConformance", tmp_path: Path) -> None:
        asyncio.run(run(self, self.new_store(tmp_path)))

    return test


class StoreConformance(ABC):
    """Subclass it under a name that starts with `Test`, and define `new_store`."""

    @abstractmethod
    def new_store(self, folder: Path) -> Store:
        """An empty store for one test, which closes it. `folder` is empty too, and free to use."""

    @_case
    async def test_a_run_comes_back_as_it_was_written(self, store: Store) -> None:
        written = info("运行 ' 1", user_id="u", target="app.py:agent")
        await store.create(written, 1, Batch(0, b"first"))
        await store.append(written, 1, Batch(1, b"\x00\xff second"))
        run = await store.load(written.run_id)
        assert (run.info, run.batches) == (written, [b"first", b"\x00\xff second"])
        await store.release(1)

    @_case
    async def test_an_unknown_run_is_not_found(self, store: Store) -> None:
        for call in store.load("r"), store.claim(info(), 1, Batch(1, b"x")), store.request_stop("r", "now"):
            with _raises(RunNotFound):
                await call

    @_case
    async def test_an_id_is_used_once(self, store: Store) -> None:
        await store.create(info(), 1, Batch(0, b"first", "paused"))
        with _raises(RunExists):
            await store.create(info(session_id="other"), 2, Batch(0, b"second", shared={"app:k": b"1"}))
        assert (await store.load("r")).batches == [b"first"]
        assert await store.shared_state(None) == {}

    @_case
    async def test_of_many_claims_exactly_one_wins(self, store: Store) -> None:
        await store.create(info(), 1, Batch(0, b"start", "paused"))
        claims = [store.claim(info(), owner, Batch(1, b"%d" % owner)) for owner in range(2, 10)]
        outcomes: list[object] = [*await asyncio.gather(*claims, return_exceptions=True)]
        assert sorted(type(outcome).__name__ for outcome in outcomes) == ["NoneType", *["RunBusy"] * 7]
        winner = outcomes.index(None) + 2
        assert (await store.load("r")).batches == [b"start", b"%d" % winner]
        await store.release(winner)

    @_case
    async def test_a_live_owner_keeps_its_run(self, store: Store) -> None:
        await store.create(info(), 1, Batch(0, b"start"))
        with _raises(RunBusy):
            await store.claim(info(), 2, Batch(1, b"claim"))
        assert await store.append(info(), 1, Batch(1, b"more", "completed")) == 0

    @_case
    async def test_a_claim_based_on_an_old_reading_fails(self, store: Store) -> None:
        await store.create(info(), 1, Batch(0, b"start", "paused"))
        await store.claim(info(), 2, Batch(1, b"answer", "paused"))
        with _raises(RunBusy):
            await store.claim(info(), 3, Batch(1, b"same answer"))

    @_case
    async def test_a_released_run_has_crashed_and_its_old_owner_is_shut_out(self, store: Store) -> None:
        await store.create(info(), 1, Batch(0, b"start"))
        await store.release(1)
        assert (await store.load("r")).info.status == "crashed"
        await store.claim(info(), 2, Batch(1, b"claim"))
        for position in 1, 2:
            with _raises(RunLost):
                await store.append(info(), 1, Batch(position, b"late", "completed", {"app:k": b"1"}))
        run = await store.load("r")
        assert (run.info.status, run.batches, await store.shared_state(None)) == ("running", [b"start", b"claim"], {})
        await store.release(2)

    @_case
    async def test_a_batch_that_is_sent_again_changes_nothing(self, store: Store) -> None:
        await store.create(info(), 1, Batch(0, b"start"))
        batch = Batch(1, b"end", "completed", {"app:k": b"1"}, {"app:k": None})
        assert await store.append(info(), 1, batch) == 0
        await store.create(info("other"), 2, Batch(0, b"start", "completed", {"app:k": b"2"}))
        assert await store.append(info(), 1, batch) == 0
        assert (await store.load("r")).batches == [b"start", b"end"]
        assert await store.shared_state(None) == {"app:k": b"2"}

    @_case
    async def test_shared_keys_belong_to_a_user_or_to_all(self, store: Store) -> None:
        await store.create(info("a", user_id="a"), 1, Batch(0, b"", "paused", {"user:k": b"1", "app:k": b"2"}))
        await store.create(info("b", user_id="b"), 2, Batch(0, b"", "paused", {"user:k": b"3"}))
        assert await store.shared_state("a") == {"user:k": b"1", "app:k": b"2"}
        assert await store.shared_state(None) == {"app:k": b"2"}
        await store.claim(info("b", user_id="b"), 3, Batch(1, b"", "paused", {"app:k": None}))
        assert await store.shared_state("b") == {"user:k": b"3"}

    @_case
    async def test_a_batch_whose_expectation_fails_writes_nothing(self, store: Store) -> None:
        await store.create(info(), 1, Batch(0, b"start", shared={"app:n": b"1"}))
        assert (
            await store.append(info(), 1, Batch(1, b"stale", shared={"app:n": b"9"}, expected={"app:n": b"0"})) is None
        )
        assert await store.append(info(), 1, Batch(1, b"fresh", "paused", {"app:n": b"2"}, {"app:n": b"1"})) == 0
        assert (await store.load("r")).batches == [b"start", b"fresh"]
        assert await store.shared_state(None) == {"app:n": b"2"}

    @_case
    async def test_runs_are_listed_newest_first_and_filtered(self, store: Store) -> None:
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

    @_case
    async def test_a_turn_of_a_session_is_taken_once(self, store: Store) -> None:
        await store.create(info("a", session_id="s"), 1, Batch(0, b"a", "completed"))
        await store.create(info("b", session_id="s", turn=1), 2, Batch(0, b"b", "completed"))
        for turn in 1, 3:
            with _raises(SessionBusy):
                await store.create(info("c", session_id="s", turn=turn), 3, Batch(0, b"c"))
        assert [run.batches for run in await store.load_session("s")] == [[b"a"], [b"b"]]
        assert [run.batches for run in await store.load_session("s", before_turn=1)] == [[b"a"]]
        assert await store.load_session("other") == []

    @_case
    async def test_sessions_are_listed_and_deleted(self, store: Store) -> None:
        await store.create(info("a", session_id="s", user_id="u"), 1, Batch(0, b"", "completed"))
        await store.create(info("", session_id="empty"), 2, Batch(0, b"", "completed"))
        await store.create(info("b", session_id="s", user_id="u", turn=1), 3, Batch(0, b""))
        assert [turn.session_id for turn in await store.list_sessions(limit=9)] == ["empty", "s"]
        assert [turn.session_id for turn in await store.list_sessions(user_id="u", limit=9)] == ["s"]
        with _raises(SessionBusy):
            await store.delete_session("s")
        await store.release(3)
        with _raises(SessionBusy):
            await store.delete_session("s", turns=1)
        await store.delete_session("s", turns=2)
        assert (await ids(store), await store.load_session("s")) == ([], [])

    @_case
    async def test_a_stop_request_is_for_one_owner_and_only_tightens(self, store: Store) -> None:
        await store.create(info(), 1, Batch(0, b""))
        for when, stands in ("safe_point", "safe_point"), ("now", "now"), ("after_tools", "now"):
            assert await store.request_stop("r", cast(When, when))
            assert await store.stop_requests([1]) == {1: stands}
        await store.append(info(), 1, Batch(1, b"", "cancelled"))
        assert not await store.request_stop("r", "now")
        await store.claim(info(), 2, Batch(2, b""))
        assert await store.stop_requests([1, 2]) == {}
        await store.release(2)

    @_case
    async def test_a_pruned_run_leaves_only_what_is_kept(self, store: Store) -> None:
        first, second, alone = info("a", session_id="s"), info("b", session_id="s", turn=1), info("c")
        for owner, run in enumerate([first, second, alone], 1):
            await store.create(run, owner, Batch(0, b"journal", "completed"))
        await store.prune(first, b"kept", delete_if_alone=True)
        await store.prune(alone, b"kept", delete_if_alone=True)
        assert await ids(store) == ["b"]
        turns = [(run.info.run_id, run.batches) for run in await store.load_session("s")]
        assert turns == [("", [b"kept"]), ("b", [b"journal"])]
        assert await store.load_session(alone.session_id) == []

    @_case
    async def test_it_works_from_other_loops_and_after_closing(self, store: Store) -> None:
        def write(number: int) -> None:
            asyncio.run(store.create(info(str(number)), number, Batch(0, b"", "paused")))

        await asyncio.gather(*(asyncio.to_thread(write, number) for number in range(1, 5)))
        await store.close()
        assert sorted(await ids(store)) == ["1", "2", "3", "4"]

    @_case
    async def test_a_run_is_loaded_from_any_batch_on(self, store: Store) -> None:
        batches = [b"", bytes(range(256)) * 8192, *(b"%d" % number for number in range(11))]
        await store.create(info(), LARGEST_OWNER, Batch(0, batches[0]))
        for position, records in enumerate(batches[1:], 1):
            await store.append(info(), LARGEST_OWNER, Batch(position, records))
        with _raises(RunLost):
            await store.append(info(), LARGEST_OWNER - 1, Batch(len(batches), b""))
        for after in 0, 2, 13, 99:
            assert (await store.load("r", after)).batches == batches[after:]
        await store.release(LARGEST_OWNER)

    @_case
    async def test_names_may_be_long_and_hold_any_printable_character(self, store: Store) -> None:
        def name(seed: int) -> str:  # Random, so that it can't be compressed.
            return "".join(map(chr, random.Random(seed).choices(range(0x20000, 0x2A000), k=256)))

        run = info(name(1), session_id=name(2), user_id=name(3), root=name(4), tenant=name(5))
        shared = {"user:" + name(6)[5:]: b"", "app: {a,b} \\": b"\x00"}
        scoped, folder = store.scoped(run.tenant), Folder(run.user_id, run.session_id)
        await scoped.create(run, 1, Batch(0, b"", shared={**shared}))
        await scoped.save_file(folder, name(7), "text/plain", b"", name(8))
        assert await scoped.list_runs(user_id=run.user_id, limit=9) == [run]
        assert await scoped.shared_state(run.user_id) == shared
        assert await scoped.load_file(folder, name(7)) == (FileInfo(name(7), 1, "text/plain", 0), b"")
        await store.release(1)

    @_case
    async def test_names_that_differ_never_meet(self, store: Store) -> None:
        pairs = [
            ("a", "b:c"),
            ("a:b", "c"),
            ("a%3Ab", "c"),
            ("a", "b/c"),
            ("a/b", "c"),
            ("A", "b:c"),
            ("a", "b:c "),
            ("", "*"),
        ]
        for owner, (tenant, name) in enumerate(pairs, 1):
            run = info(name, session_id=name, user_id=name, tenant=tenant)
            await store.scoped(tenant).create(run, owner, Batch(0, b"", "paused", {"user:k": b"%d" % owner}))
            assert await store.scoped(tenant).save_file(Folder(name, None), "f", "a/b", b"", str(owner)) == 1
        for owner, (tenant, name) in enumerate(pairs, 1):
            assert await ids(store.scoped(tenant), user_id=name) == [name]
            assert await store.scoped(tenant).shared_state(name) == {"user:k": b"%d" % owner}

    @_case
    async def test_any_write_may_set_any_status_and_that_ends_the_hold(self, store: Store) -> None:
        statuses: list[Status] = ["queued", "paused", "drained", "failed", "cancelled", "completed", "abandoned"]
        owners = itertools.count(1)
        for status in statuses:
            created, claimed, appended = (info(f"{status} by {how}") for how in ("create", "claim", "append"))
            await store.create(created, next(owners), Batch(0, b"", status))
            await store.create(claimed, next(owners), Batch(0, b"", "queued"))
            await store.claim(claimed, next(owners), Batch(1, b"", status))
            await store.create(appended, owner := next(owners), Batch(0, b""))
            await store.append(appended, owner, Batch(1, b"", status))
            with _raises(RunLost):
                await store.append(appended, owner, Batch(2, b""))
            await store.release(owner)
        for status in statuses:
            assert await ids(store, status=status) == [f"{status} by {how}" for how in ("append", "claim", "create")]

    @_case
    async def test_filters_combine(self, store: Store) -> None:
        runs = [
            ("a", "s", "u", "completed"),
            ("", "s", "u", "completed"),
            ("b", "s", "u", "paused"),
            ("c", "t", "v", "paused"),
        ]
        turns = Counter[str]()
        for owner, (run_id, session, user, status) in enumerate(runs, 1):
            run = info(run_id, session_id=session, user_id=user, turn=turns[session])
            await store.create(run, owner, Batch(0, b"", cast(Status, status)))
            turns[session] += 1
        assert await ids(store, status="completed") == ["a"]
        assert await ids(store, status="paused", user_id="u") == ["b"]
        assert await ids(store, status="paused", session_id="s") == ["b"]
        assert await ids(store, session_id="s", user_id="u") == ["b", "a"]
        assert await ids(store, session_id="s", limit=1) == ["b"]
        assert await ids(store, session_id="s", user_id="v") == await ids(store, limit=0) == []
        assert await ids(store, limit=2**62) == ["c", "b", "a"]
        assert [turn.session_id for turn in await store.list_sessions(limit=1)] == ["t"]

    @_case
    async def test_an_inbox_keeps_its_order_until_the_run_has_finished(self, store: Store) -> None:
        with _raises(RunNotFound):
            await store.post("r", b"early")
        await store.create(info(), 1, Batch(0, b"start", "paused"))
        for message in b"same", b"same", b"":
            await store.post("r", message)
        await store.claim(info(), 2, Batch(1, b"claim"))
        assert (
            (await store.load("r", 2)).inbox == (await store.load_session("of-r"))[0].inbox == [b"same", b"same", b""]
        )
        assert await store.append(info(), 2, Batch(2, b"end", "completed")) == 3
        await store.create(info("gone"), 3, Batch(0, b"", "abandoned"))
        for run_id in "r", "gone":
            with _raises(RunFinished):
                await store.post(run_id, b"late")

    @_case
    async def test_a_batch_that_has_missed_a_message_writes_nothing(self, store: Store) -> None:
        await store.create(info(), 1, Batch(0, b"start"))
        await store.post("r", b"wait")
        assert await store.append(info(), 1, Batch(1, b"stale", "completed", {"app:k": b"1"}, inbox_size=0)) is None
        assert ((await store.load("r")).info.status, await store.shared_state(None)) == ("running", {})
        assert await store.append(info(), 1, fresh := Batch(1, b"fresh", "paused", inbox_size=1)) == 1
        await store.post("r", b"more")
        assert await store.append(info(), 1, fresh) is not None
        with _raises(RunBusy):
            await store.claim(info(), 2, Batch(2, b"stale", inbox_size=1))
        await store.claim(info(), 3, Batch(2, b"claim", "paused", inbox_size=2))
        assert (await store.load("r")).batches == [b"start", b"fresh", b"claim"]

    @_case
    async def test_a_stop_request_goes_only_to_an_owner_that_asks_and_has_its_run(self, store: Store) -> None:
        other = store.scoped("other")
        await store.create(info(), 1, Batch(0, b""))
        await other.create(info(tenant="other"), 2, Batch(0, b""))
        await other.request_stop("r", "after_model")
        await other.append(info(tenant="other"), 2, Batch(1, b""))
        assert await store.stop_requests([1, 2, 3]) == {2: "after_model"}
        await other.request_stop("r", "after_tools")
        assert await store.stop_requests([2]) == {2: "safe_point"}
        assert await store.stop_requests([1]) == await store.stop_requests([]) == {}
        for owner in 1, 2:
            await store.release(owner)
        assert await store.stop_requests([1, 2]) == {}
        assert not await store.request_stop("r", "now")

    @_case
    async def test_the_runs_that_are_due_are_found_in_all_tenants(self, store: Store) -> None:
        past, future = datetime.now(UTC) - timedelta(hours=1), datetime.now(UTC) + timedelta(hours=1)
        batches = {
            "queued": Batch(0, b"", "queued"),
            "drained": Batch(0, b"", "drained"),
            "crashed": Batch(0, b""),
            "expired": Batch(0, b"", "paused", due=past),
            "answered": Batch(0, b"", "paused", due=past),
            "running": Batch(0, b""),
            "waiting": Batch(0, b"", "paused", due=future),
            "paused": Batch(0, b"", "paused"),
            "failed": Batch(0, b"", "failed", due=past),
        }
        for owner, (name, batch) in enumerate(batches.items(), 1):
            run = info(name, tenant="odd" * (owner % 2), created=CREATED + timedelta(microseconds=owner))
            await store.scoped(run.tenant).create(run, owner, batch)
        await store.release(3)
        await store.scoped("odd").claim(info("answered", tenant="odd"), 20, Batch(1, b"", "paused"))
        await store.create(info("foreign", root="other"), 21, Batch(0, b"", "queued"))
        assert [(run.run_id, run.tenant, run.status) for run in await store.due_runs("root")] == [
            ("queued", "odd", "queued"),
            ("drained", "", "drained"),
            ("crashed", "odd", "crashed"),
            ("expired", "", "paused"),
        ]
        await store.claim(info("expired"), 22, Batch(1, b""))
        await store.delete_session("of-drained")
        assert [run.run_id for run in await store.due_runs("root")] == ["queued", "crashed"]
        for owner in 6, 22:
            await store.release(owner)

    @_case
    async def test_a_tenant_sees_and_erases_nothing_of_another(self, store: Store) -> None:
        run, folder = info(user_id="u", tenant="a"), Folder("u", "of-r")
        own = store.scoped("a")
        await own.create(run, 1, Batch(0, b"own", shared={"app:k": b"1", "user:k": b"2"}))
        await own.save_file(folder, "f", "a/b", b"own", "key")
        for owner, other in enumerate([store, own.scoped("b")], 2):
            same = replace(run, tenant=other.tenant)
            for call in other.load("r"), other.post("r", b""), other.request_stop("r", "now"):
                with _raises(RunNotFound):
                    await call
            with _raises(RunLost):
                await other.append(same, 1, Batch(1, b""))
            assert not await other.prune(same, b"", delete_if_alone=True)
            assert not (await ids(other) or await ids(other, status="running") or await ids(other, user_id="u"))
            assert not (await other.list_sessions(limit=9) or await other.load_session("of-r"))
            assert not (
                await other.shared_state("u") or await other.list_files(folder) or await other.load_file(folder, "f")
            )
            await other.create(same, owner, Batch(0, b"other", "paused", {"app:k": None}))
            assert sorted(await store.tenants()) == sorted(["a", other.tenant])
            await other.delete_file(folder, "f")
            await other.delete_session("of-r")
            await other.delete_user("u")
        assert await store.tenants() == ["a"]
        assert await own.load("r") == StoredRun(run, [b"own"])
        assert await own.shared_state("u") == {"app:k": b"1", "user:k": b"2"}
        assert len(await own.list_files(folder)) == 1
        await store.release(1)

    @_case
    async def test_files_have_versions_and_a_key_saves_once(self, store: Store) -> None:
        folder = Folder("u", "s")
        saves = [("b", b"1", "x"), ("b", b"\x00\xff", "y"), ("b", b"again", "x"), ("é", b"", "x"), ("Z", b"", "x")]
        assert [await store.save_file(folder, name, "a/b", data, key) for name, data, key in saves] == [1, 2, 1, 1, 1]
        assert await store.load_file(folder, "b") == (FileInfo("b", 2, "a/b", 2), b"\x00\xff")
        assert await store.load_file(folder, "b", 1) == (FileInfo("b", 1, "a/b", 1), b"1")
        for version in -1, 0, 3:
            assert await store.load_file(folder, "b", version) is None
        listed = [(file.name, file.version, file.size) for file in await store.list_files(folder)]
        assert listed == [("Z", 1, 0), ("b", 1, 1), ("b", 2, 2), ("é", 1, 0)]
        for other in Folder("u", None), Folder(None, "s"), Folder("v", "s"), Folder("s", "u"), Folder(None, None):
            assert (await store.list_files(other), await store.load_file(other, "b")) == ([], None)
        for _ in range(2):
            await store.delete_file(folder, "b")
        assert [file.name for file in await store.list_files(folder)] == ["Z", "é"]
        assert await store.save_file(folder, "b", "a/b", b"new", "y") == 1

    @_case
    async def test_a_deleted_session_takes_its_inbox_and_files_along(self, store: Store) -> None:
        run, folders = info(user_id="u"), [Folder("u", "of-r"), Folder("u", "no runs"), Folder("u", None)]
        await store.create(run, 1, Batch(0, b"old", "paused", {"user:k": b"1"}))
        await store.post("r", b"old")
        for folder in folders:
            await store.save_file(folder, "f", "a/b", b"", "key")
        for session_id in "of-r", "no runs", "unknown":
            await store.delete_session(session_id)
        assert [len(await store.list_files(folder)) for folder in folders] == [0, 0, 1]
        assert await store.shared_state("u") == {"user:k": b"1"}
        await store.create(run, 2, Batch(0, b"new"))
        with _raises(RunLost):
            await store.append(run, 1, Batch(1, b"late"))
        assert await store.load("r") == StoredRun(run, [b"new"])
        await store.release(2)

    @_case
    async def test_a_user_is_deleted_whole_or_not_at_all(self, store: Store) -> None:
        await store.create(info("a", user_id="u"), 1, Batch(0, b"", "paused", {"user:k": b"1", "app:k": b"2"}))
        await store.create(info("", user_id="u"), 2, Batch(0, b"", "completed"))
        await store.create(info("b", user_id="u"), 3, Batch(0, b""))
        await store.create(info("c", user_id="v"), 4, Batch(0, b"", "paused", {"user:k": b"3"}))
        folders = Folder("u", "of-a"), Folder("u", "no runs"), Folder("u", None), Folder("v", None), Folder(None, None)
        for folder in folders:
            await store.save_file(folder, "f", "a/b", b"", "key")
        with _raises(SessionBusy):
            await store.delete_user("u")
        assert (await ids(store), len(await store.list_files(folders[0]))) == (["c", "b", "a"], 1)
        await store.release(3)
        await store.delete_user("u")
        assert [turn.run_id for turn in await store.list_sessions(limit=9)] == await ids(store) == ["c"]
        assert [await store.shared_state(user) for user in "uv"] == [{"app:k": b"2"}, {"app:k": b"2", "user:k": b"3"}]
        assert [len(await store.list_files(folder)) for folder in folders] == [0, 0, 0, 1, 1]

    @_case
    async def test_pruning_frees_the_id_and_drops_the_inbox(self, store: Store) -> None:
        for owner, run in enumerate([info(), info("alone")], 1):
            await store.create(run, owner, Batch(0, b""))
            await store.post(run.run_id, b"message")
            await store.save_file(Folder(None, run.session_id), "f", "a/b", b"", "key")
            await store.append(run, owner, Batch(1, b"", "completed"))
            assert await store.prune(run, b"kept", delete_if_alone=run.run_id == "alone")
        assert [(run.batches, run.inbox) for run in await store.load_session("of-r")] == [([b"kept"], [])]
        assert [len(await store.list_files(Folder(None, session))) for session in ("of-r", "of-alone")] == [1, 0]
        await store.create(info(session_id="new"), 3, Batch(0, b"", "paused"))
        assert not await store.prune(info(), b"kept", delete_if_alone=True)
        assert (await ids(store), await ids(store, status="completed")) == (["r"], [])

    @_case
    async def test_of_many_creations_of_one_id_or_one_turn_exactly_one_wins(self, store: Store) -> None:
        owners = itertools.count(1)

        async def race(runs: Iterable[RunInfo]) -> Counter[type]:
            return await _outcomes(*(store.create(run, next(owners), Batch(0, b"", "completed")) for run in runs))

        assert await race(info(session_id=str(n)) for n in range(8)) == {NoneType: 1, RunExists: 7}
        for turn in range(3):
            rivals = (info(f"{turn}.{n}", session_id="s", turn=turn) for n in range(8))
            assert await race(rivals) == {NoneType: 1, SessionBusy: 7}

    @_case
    async def test_racing_updates_of_a_shared_key_lose_nothing(self, store: Store) -> None:
        async def count(owner: int) -> None:
            await store.create(run := info(str(owner)), owner, Batch(0, b""))
            position = 1
            while position <= 4:
                old = (await store.shared_state(None)).get("app:n")
                batch = Batch(position, b"", shared={"app:n": (old or b"") + b"."}, expected={"app:n": old})
                position += await store.append(run, owner, batch) is not None
            await store.release(owner)

        await asyncio.gather(*map(count, range(1, 7)))
        assert await store.shared_state(None) == {"app:n": b"." * 24}

    @_case
    async def test_a_message_that_races_the_end_is_either_seen_or_refused(self, store: Store) -> None:
        for owner in range(1, 21):
            await store.create(run := info(str(owner)), owner, Batch(0, b""))
            calls = [store.post(run.run_id, b""), store.append(run, owner, Batch(1, b"", "completed", inbox_size=0))]
            assert await _outcomes(*calls[:: owner % 2 or -1]) in ({NoneType: 2}, {RunFinished: 1, int: 1})
            await store.release(owner)

    @_case
    async def test_racing_messages_and_files_are_all_kept(self, store: Store) -> None:
        await store.create(info(), 1, Batch(0, b"", "paused"))
        await asyncio.gather(*(store.post("r", b"%d" % n) for n in range(10)))
        assert sorted((await store.load("r")).inbox) == [b"%d" % n for n in range(10)]
        versions = await asyncio.gather(
            *(store.save_file(Folder("u", None), "f", "a/b", b"", key) for key in "abcde" * 2)
        )
        assert (sorted(versions[:5]), versions[5:]) == ([1, 2, 3, 4, 5], versions[:5])

    @_case
    async def test_a_deletion_that_races_a_claim_or_a_new_turn_takes_no_live_run(self, store: Store) -> None:
        for n in range(1, 21):
            await store.create(run := info(str(n)), n, Batch(0, b"", "paused"))
            second = replace(run, run_id=f"after {n}", turn=1)
            take = store.claim(run, 100 + n, Batch(1, b"")) if n > 10 else store.create(second, 100 + n, Batch(0, b""))
            outcomes = await _outcomes(*[take, store.delete_session(run.session_id)][:: n % 2 or -1])
            assert outcomes in ({NoneType: 1, SessionBusy: 1}, {NoneType: 1, RunNotFound: 1})
            left = [turn.info.status for turn in await store.load_session(run.session_id)]
            assert left in ([], ["running"] if n > 10 else ["paused", "running"])
            await store.release(100 + n)

    @_case
    async def test_a_cancelled_creation_that_is_released_leaves_no_owner(self, store: Store) -> None:
        creation = asyncio.ensure_future(store.create(info(), 1, Batch(0, b"")))
        await asyncio.sleep(0)
        creation.cancel()
        await asyncio.gather(creation, return_exceptions=True)
        await store.release(1)
        assert await ids(store, status="running") == []
