"""What only a store on a server can suffer."""

import asyncio
import logging
import os
import signal
import sys
import traceback
from collections.abc import AsyncIterator, Callable
from typing import Any

import pytest

from bide import RunBusy, RunLost, Runner, StoreError, ToolCall, UsageError
from bide.stores import Batch, Folder, PostgresStore, RedisStore, Store, link, network, open_store
from bide.stores import postgres as postgres_driver
from bide.testing.conformance import ids, info
from tests.servers import SERVERS, Postgres, Redis, Server
from tests.stores.proxy import Proxy
from tests.stores.test_sqlite import python
from tests.support import scripted

Open = Callable[[str], Store]


@pytest.fixture(params=SERVERS)
def server(request: pytest.FixtureRequest) -> Server:
    return request.getfixturevalue(request.param)


@pytest.fixture
async def proxy(server: Server) -> AsyncIterator[Proxy]:
    async with Proxy(server.port) as proxy:
        yield proxy


@pytest.fixture
async def opened() -> AsyncIterator[Open]:
    stores = list[Any]()
    yield lambda url: stores.append(open_store(url)) or stores[-1]
    for store in stores:
        store._link.owners.clear()
        await store.close()


async def until_crashed(store: Store, run_id: str = "r") -> None:
    async with asyncio.timeout(30):
        while (await store.load(run_id)).info.status != "crashed":
            await asyncio.sleep(0.01)


async def test_an_append_is_one_round_trip(server: Server, proxy: Proxy, opened: Open) -> None:
    store = opened(proxy.relayed(server.new_url(lease=1000)))
    await store.create(info(), 1, Batch(0, b""))
    for position in range(1, 21):  # By the tenth, psycopg has prepared the statement.
        proxy.requests *= position != 11
        await store.append(info(), 1, Batch(position, b"", shared={"app:k": b""}, inbox_size=0))
    assert proxy.requests == 10


async def test_a_lost_acknowledgement_does_no_harm(server: Server, proxy: Proxy, opened: Open) -> None:
    store = opened(proxy.relayed(server.new_url()))
    await store.tenants()
    calls = [
        (store.create(info("", session_id="of-r"), 1, Batch(0, b"", "completed")), None),
        (store.create(run := info(turn=1), 2, Batch(0, b"create")), None),
        (store.post("r", b"message"), None),
        (store.append(run, 2, Batch(1, b"append", "paused", {"app:k": b"1"}, {"app:k": None})), 1),
        (store.claim(run, 3, Batch(2, b"claim")), None),
        (store.save_file(Folder("u", None), "f", "a/b", b"", "key"), 1),
    ]
    for call, result in calls:
        proxy.lose_reply = True
        assert (await call, proxy.lose_reply) == (result, False)
    stored = await store.load("r")
    assert (stored.info, stored.batches, stored.inbox) == (run, [b"create", b"append", b"claim"], [b"message"])


async def test_a_lost_acknowledgement_does_no_harm_after_the_run_has_moved_on(
    server: Server, proxy: Proxy, opened: Open
) -> None:
    store, rival = opened(proxy.relayed(url := server.new_url())), opened(url)

    async def overtaken(write: Any, position: int) -> None:
        proxy.lose_reply = True
        proxy.reply_lost.clear()
        proxy.meanwhile.clear()
        writing = asyncio.create_task(write)
        await proxy.reply_lost.wait()
        await rival.claim(info(), 100 + position, Batch(position, b"rival", "paused"))
        proxy.meanwhile.set()
        await writing

    await store.tenants()
    await overtaken(store.create(info(), 1, Batch(0, b"own", "queued")), 1)
    await overtaken(store.claim(info(), 2, Batch(2, b"own", "queued")), 3)
    await store.claim(info(), 3, Batch(4, b"own"))
    await overtaken(store.append(info(), 3, Batch(5, b"own", "paused")), 6)
    assert len((await store.load("r")).batches) == 7


async def test_the_heartbeat_keeps_a_run_whose_loop_is_blocked(server: Server, opened: Open) -> None:
    store, other = opened(url := server.new_url(lease=1)), opened(url)
    await store.create(info(), 1, Batch(0, b""))
    await store.close()
    await other.create(info("clock"), 2, Batch(0, b""))
    other._link.owners.clear()
    # This blocks the loop until a lease that began later has run out.
    script = """
        import asyncio, sys
        from bide.stores import open_store
        store = open_store(sys.argv[1])
        while asyncio.run(store.load("clock")).info.status == "running":
            asyncio.run(asyncio.sleep(0.05))
        print(asyncio.run(store.load("r")).info.status)
    """
    with python(script, url) as watcher:
        assert watcher.communicate()[0] == "running\n"
    with pytest.raises(RunBusy):
        await other.claim(info(), 3, Batch(1, b""))


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")
async def test_an_owner_that_was_frozen_past_its_lease_writes_nothing(server: Server, opened: Open) -> None:
    script = """
        import os, signal, sys
        from bide import Agent, Runner, RunLost, ToolCall
        from bide.testing import ScriptedModel

        def pay() -> None:
            print("paid")

        def freeze(request):
            print(flush=True)
            os.kill(os.getpid(), signal.SIGSTOP)
            sys.stdin.read()
            return ToolCall("pay")

        runner = Runner(Agent("a", model=ScriptedModel(freeze), tools=[pay]), store=sys.argv[1])
        try:
            runner.run_sync("Go.", run_id="r")
        except RunLost:
            print("lost")
    """
    store = opened(url := server.new_url(lease=0.3))
    with python(script, url) as frozen:
        try:
            assert frozen.stdout and frozen.stdout.readline()
            await until_crashed(store)
            [due] = await store.due_runs("a")
            await store.claim(due, 1, Batch(len((await store.load("r")).batches), b"claim", "paused"))
            before = await store.load("r")
        finally:
            frozen.send_signal(signal.SIGCONT)
        assert frozen.communicate()[0] == "lost\n"
    assert await store.load("r") == before


async def test_an_owner_that_was_cut_off_goes_on_unless_another_has_claimed(
    server: Server, proxy: Proxy, opened: Open
) -> None:
    store, rival = opened(proxy.relayed(url := server.new_url()) + "&lease=0.3"), opened(url)
    await store.create(info("taken"), 1, Batch(0, b""))
    await store.create(info(), 2, Batch(0, b""))
    proxy.flowing.clear()
    for run_id in "r", "taken":
        await until_crashed(rival, run_id)
    await rival.claim(info("taken"), 3, Batch(1, b""))
    proxy.flowing.set()
    assert await store.append(info(), 2, Batch(1, b"", "completed")) == 0
    for position in 1, 2:
        with pytest.raises(RunLost):
            await store.append(info("taken"), 1, Batch(position, b""))


async def test_a_server_that_never_answers_fails_the_call(server: Server, proxy: Proxy, opened: Open) -> None:
    store: Any = opened(proxy.relayed(server.new_url()))
    await store.tenants()
    proxy.flowing.clear()
    store._link.timeout = 0.05
    for _ in "on an open connection", "while connecting":
        with pytest.raises(StoreError, match=r"no answer in 0\.05 s"):
            await store.tenants()
    proxy.flowing.set()
    store._link.timeout = 10
    assert await store.tenants() == []


async def test_a_run_outlasts_a_crash_of_the_server_and_release_works_while_it_is_down(
    server: Server, opened: Open, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(link, "RELEASE_SECONDS", 0.01)
    store = opened(server.new_url(lease=1000, timeout=60))
    await asyncio.gather(*(store.create(info(str(n)), n, Batch(0, b"")) for n in range(1, 4)))

    async def crash() -> None:
        server.stop(crash=True)
        try:
            await store.release(1)
        finally:
            server.start()

    async with Runner(scripted(ToolCall("crash"), "Done.", tools=[crash]), store=store) as runner:
        assert (await runner.run("Go.")).output == "Done."
    await until_crashed(store, "1")
    assert sorted(await ids(store, status="running")) == ["2", "3"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
async def test_a_forked_child_has_its_own_connections_and_none_of_its_parents_runs(
    server: Server, opened: Open
) -> None:
    script = """
        import asyncio, gc, os, sys
        from bide.stores import Batch, open_store
        from bide.testing.conformance import info

        async def append(name, owner):
            for position in range(1, 30):
                await store.append(info(name), owner, Batch(position, name.encode()))

        store = open_store(sys.argv[1])
        asyncio.run(store.create(info("parent"), 1, Batch(0, b"parent")))
        if os.fork():
            asyncio.run(append("parent", 1))
            os._exit(0)
        gc.collect()
        asyncio.run(store.create(info("child"), 2, Batch(0, b"child")))
        asyncio.run(append("child", 2))
        print(flush=True)
        sys.stdin.read()
    """
    store = opened(url := server.new_url(lease=0.3))
    with python(script, url) as parent:
        assert parent.stdout and parent.stdout.readline() and parent.wait(30) == 0
        await until_crashed(store, "parent")
    for name in "parent", "child":
        assert (await store.load(name)).batches == [name.encode()] * 30


async def test_many_can_create_the_store_at_once_and_namespaces_are_apart(server: Server, opened: Open) -> None:
    url = server.new_url()
    await asyncio.gather(*(opened(url).create(info(str(n)), n, Batch(0, b"", "paused")) for n in range(1, 9)))
    assert (len(await ids(opened(url))), await ids(opened(server.new_url()))) == (8, [])


async def test_a_long_listing_comes_in_pages(server: Server, opened: Open, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(network, "PAGE", 2)
    store = opened(server.new_url())
    for turn in range(5):
        await store.create(info(str(turn), session_id="s", turn=turn), turn + 1, Batch(0, b"", "completed"))
    for filters in {}, {"session_id": "s"}, {"status": "completed"}:
        assert (await ids(store, **filters), await ids(store, **filters, limit=3)) == ([*"43210"], [*"432"])


async def test_a_newer_format_is_refused(server: Any, opened: Open) -> None:
    store: Any = opened(server.new_url())
    await store.create(info(), 1, Batch(0, b"", "paused"))
    await store.close()

    def set_format(version: int) -> None:
        if isinstance(server, Postgres):
            server.ask(f"UPDATE {store.schema}.bide_format SET version = {version}")
        else:
            server.ask("SET", f"{store.prefix}:format", version)

    set_format(2)
    for _ in range(2):
        with pytest.raises(StoreError, match=r"format 2.*Upgrade bide"):
            await store.delete_session("of-r")
    set_format(1)
    assert await ids(store) == ["r"]


async def test_postgres_that_does_not_sync_is_reported_once(
    postgres: Postgres, opened: Open, caplog: pytest.LogCaptureFixture
) -> None:
    store = opened(postgres.new_url())
    await asyncio.gather(store.tenants(), store.tenants())
    assert caplog.text.count("fsync off") == 1


async def test_postgres_migrates_once(postgres: Postgres, opened: Open, monkeypatch: pytest.MonkeyPatch) -> None:
    await opened(url := postgres.new_url()).create(info(), 1, Batch(0, b"", "paused"))
    migrations = [*postgres_driver.MIGRATIONS, "UPDATE @.runs SET run_id = run_id || '+'"]
    monkeypatch.setattr(postgres_driver, "MIGRATIONS", migrations)
    assert await asyncio.gather(*(ids(opened(url)) for _ in range(4))) == [["r+"]] * 4


async def test_nothing_is_left_of_an_erased_user(server: Any, opened: Open) -> None:
    store: Any = opened(server.new_url())
    await store.create(info(user_id="u"), 1, Batch(0, b"", shared={"user:k": b""}))
    await store.post("r", b"")
    await store.request_stop("r", "now")
    await store.release(1)
    for folder in Folder("u", None), Folder("u", "of-r"):
        await store.save_file(folder, "f", "a/b", b"", "key")
    await store.delete_user("u")
    if isinstance(server, Postgres):
        for table in "runs", "journal", "inbox", "shared", "files":
            assert server.ask(f"SELECT * FROM {store.schema}.{table}") == []
    else:
        assert sorted(key.split(b":", 1)[1] for key in server.ask("KEYS", f"{store.prefix}:*")) == [
            b"format",
            b"serial",
        ]


@pytest.mark.parametrize(
    ("setting", "good", "bad"),
    [("appendfsync", "always", "everysec"), ("no-appendfsync-on-rewrite", "no", "yes")],
)
async def test_redis_that_may_forget_is_refused_unless_that_is_accepted(
    redis: Redis, opened: Open, setting: str, good: str, bad: str
) -> None:
    redis.ask("CONFIG", "SET", setting, bad)
    try:
        with pytest.raises(StoreError, match=f"Set {setting} {good}"):
            await opened(redis.new_url()).tenants()
        assert await opened(redis.new_url(durable="false")).tenants() == []
    finally:
        redis.ask("CONFIG", "SET", setting, good)


async def test_redis_that_hides_its_settings_is_checked_as_far_as_it_tells(
    opened: Open, caplog: pytest.LogCaptureFixture
) -> None:
    hidden = "--rename-command", "CONFIG", "SETTINGS"
    with Redis(*hidden, "--maxmemory", "1gb", "--maxmemory-policy", "allkeys-lru") as redis:
        with pytest.raises(StoreError, match="evicts keys"):
            await opened(redis.new_url(durable="false")).tenants()
        redis.ask("SETTINGS", "SET", "maxmemory-policy", "noeviction")
        await (store := opened(redis.new_url())).create(info(), 1, Batch(0, b"first"))
        assert "Make sure that it has appendfsync always" in caplog.text

        redis.ask("SETTINGS", "SET", "maxmemory", "1")
        with pytest.raises(StoreError, match="maxmemory"):
            await store.append(info(), 1, Batch(1, b"second", "paused", {"app:k": None}))
        assert (await store.load("r")).batches == [b"first"]

        redis.ask("SETTINGS", "SET", "appendonly", "no")
        with pytest.raises(StoreError, match="Set appendonly yes"):
            await opened(redis.new_url()).tenants()


@pytest.mark.parametrize("password", ["hunter2", "hunter2%zz", "hun@ter2", "hun/ter2", "hun?ter2", "hun[ter2"])
async def test_no_password_is_shown(
    server: Server, opened: Open, password: str, caplog: pytest.LogCaptureFixture
) -> None:
    caplog.set_level(logging.DEBUG)
    url, shown = server.new_url().replace(server.password, password), ""
    with pytest.raises((StoreError, UsageError)) as caught:
        shown = repr(store := opened(url))
        await store.create(info(), 1, Batch(0, b""))
    shown += "".join(traceback.format_exception(caught.value)) + caplog.text + repr(caught.value.__context__)
    assert "ter2" not in shown


def test_options_come_from_arguments_or_the_url(server: Server) -> None:
    kind = PostgresStore if isinstance(server, Postgres) else RedisStore
    assert [kind(server.url).lease, kind(server.new_url(lease=2)).lease, kind(server.url, lease=3).lease] == [15, 2, 3]
    assert not kind(server.url).is_local
    for option in "lease=0", "timeout=nan", "connections=x", f"{server.namespace}=a;b", "leese=1":
        with pytest.raises(UsageError):
            open_store(f"{server.url}?{option}")


def test_postgres_gives_its_address_to_other_clients(postgres: Postgres) -> None:
    store = PostgresStore(f"{postgres.url}?schema=support&sslmode=disable&lease=5")
    assert (store.conninfo, store.schema) == (f"{postgres.url}?sslmode=disable", "support")


def test_the_drivers_and_pytest_are_optional() -> None:
    script = """
        import sys
        sys.modules.update(psycopg=None, redis=None, pytest=None)
        from bide import UsageError
        from bide.stores import open_store
        from bide.testing import StoreConformance
        for url in "postgres://", "rediss://":
            try:
                open_store(url)
            except UsageError as error:
                print(error)
    """
    with python(script) as process:
        output = process.communicate()[0]
    assert "bide[postgres]" in output and "bide[redis]" in output
