import asyncio
import os
import random
import re
import sqlite3
import stat
import subprocess
import sys
import textwrap
from contextlib import closing
from pathlib import Path

import pytest

from bide import Runner, StoreError, ToolCall, UsageError
from bide.engine import execution
from bide.stores import Batch, Folder, SQLiteStore, open_store, owners, sqlite_file
from bide.testing.conformance import info
from bide.tools import ask_user
from tests.support import answer, scripted


def python(script: str, *args: object) -> subprocess.Popen[str]:
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(script), *map(str, args)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


async def test_the_default_store_is_private_and_ignored_by_git(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delenv("BIDE_STORE")
    monkeypatch.chdir(tmp_path)
    async with Runner(scripted("hi")) as runner:
        assert await runner.list_runs() == []
        assert list(tmp_path.iterdir()) == []
        await runner.run("go")
        assert isinstance(runner.store, SQLiteStore)
        pragmas = "SELECT * FROM pragma_journal_mode, pragma_synchronous, pragma_user_version"
        settings = await runner.store._thread.submit(lambda db: db.execute(pragmas).fetchone(), writes=False)
    folder = tmp_path / ".bide"
    assert settings == ("wal", 2, 1)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, folder / "bide.db")] == [0o700, 0o600]
    assert (folder / ".gitignore").read_text() == "*\n"


@pytest.mark.parametrize("url", ["bide.db", "sqlite://x.db", "sqlite:///", "mysql://name:secret@localhost/db"])
def test_an_unknown_store_is_named_without_its_password(url: str) -> None:
    with pytest.raises(UsageError, match=r"sqlite:///relative\.db") as caught:
        open_store(url)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        (f"PRAGMA application_id = {sqlite_file.APPLICATION_ID}; PRAGMA user_version = 2;", "format 2.*Upgrade bide"),
        ("", "not a bide store"),
        (None, "corrupt, or is no SQLite file"),
    ],
)
async def test_a_file_that_it_cannot_read_is_left_untouched(tmp_path: Path, statements: str, message: str) -> None:
    path = tmp_path / "other.db"
    if statements is None:
        path.write_text("some notes\n" * 100)
    else:
        with closing(sqlite3.connect(path)) as db:
            db.executescript(f"CREATE TABLE theirs (x); {statements}")
    before = path.read_bytes()
    async with Runner(scripted("hi"), store=f"sqlite:///{path}") as runner:
        for call in runner.run("go"), runner.list_runs():
            with pytest.raises(StoreError, match=message):
                await call
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


async def test_a_damaged_journal_is_reported(tmp_path: Path) -> None:
    async with Runner(scripted("hi"), store=f"sqlite:///{tmp_path}/s.db") as runner:
        await runner.run("go", run_id="r")
        with closing(sqlite3.connect(tmp_path / "s.db")) as db, db:
            db.execute("UPDATE journal SET records = substr(records, 1, 20)")
        with pytest.raises(StoreError, match="journal of run 'r' is corrupt"):
            await runner.get("r")


async def test_a_run_whose_store_stays_locked_is_given_up_without_a_write(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(sqlite_file, "BUSY_SECONDS", 0.01)
    monkeypatch.setattr(execution, "COMMIT_RETRY_DELAYS", (0, 0))
    with closing(sqlite3.connect(tmp_path / "s.db", isolation_level=None)) as other:

        async def lock() -> None:
            other.execute("BEGIN IMMEDIATE")

        async with Runner(scripted(ToolCall("lock"), tools=[lock]), store=f"sqlite:///{tmp_path}/s.db") as runner:
            with pytest.raises(StoreError, match="locked by another program"):
                await runner.run("go", run_id="r")
            assert (await runner.get("r")).status == "crashed"
            other.execute("ROLLBACK")
            assert [each.kind for each in (await runner.resume("r")).interrupts] == ["unknown_outcome"]


async def test_one_bad_write_does_not_fail_those_that_share_its_transaction(tmp_path: Path) -> None:
    store = SQLiteStore(tmp_path / "s.db")
    await store.create(info("first"), 9, Batch(0, b"", "paused"))
    with closing(sqlite3.connect(tmp_path / "s.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")  # The writes queue up behind this.
        runs = [info("a"), info("b"), info("bad", root="\ud800"), info("c")]
        writes = [store.create(run, owner, Batch(0, b"", "paused")) for owner, run in enumerate(runs, 1)]
        gathered = asyncio.gather(*writes, return_exceptions=True)
        await asyncio.sleep(0)
    assert [type(outcome) for outcome in await gathered] == [type(None), type(None), StoreError, type(None)]
    assert {run.run_id for run in await store.list_runs(limit=9)} == {"first", "a", "b", "c"}
    await store.close()


async def test_concurrent_runs_share_transactions(tmp_path: Path) -> None:
    store, statements = SQLiteStore(tmp_path / "s.db"), list[str]()
    await store._thread.submit(lambda db: db.set_trace_callback(statements.append), writes=True)
    async with Runner(scripted(*["hi"] * 200), store=store) as runner:
        await asyncio.gather(*(runner.run("go") for _ in range(200)))
    await store.close()
    batches = sum(statement.startswith("INSERT OR IGNORE INTO journal") for statement in statements)
    assert statements.count("COMMIT") < batches == 600


async def test_a_link_to_the_store_sees_the_same_owners(tmp_path: Path) -> None:
    store = SQLiteStore(tmp_path / "s.db")
    await store.create(info(), 1, Batch(0, b""))
    (tmp_path / "link.db").symlink_to(store.path)
    script = """
        import asyncio, sys
        from bide.stores import SQLiteStore
        for _ in sys.stdin:
            print(asyncio.run(SQLiteStore(sys.argv[1]).load("r")).info.status, flush=True)
    """
    with python(script, tmp_path / "link.db") as reader:
        assert reader.stdin and reader.stdout
        print(file=reader.stdin, flush=True)
        assert reader.stdout.readline() == "running\n"
        await store.release(1)
        assert reader.communicate("\n")[0] == "crashed\n"
    await store.close()


def test_many_processes_can_create_the_store_at_once(tmp_path: Path) -> None:
    script = """
        import sys
        from bide import Agent, Runner
        from bide.testing import ScriptedModel
        runner = Runner(Agent("a", model=ScriptedModel("hi")), store="sqlite:///" + sys.argv[1])
        print(flush=True)
        sys.stdin.read()
        print(runner.run_sync("go").status)
    """
    processes = [python(script, tmp_path / "new" / "s.db") for _ in range(8)]
    for process in processes:
        assert process.stdout and process.stdout.readline()
    for process in processes:
        assert process.stdin
        process.stdin.close()
    for process in processes:
        with process:
            assert process.stdout and process.stdout.read() == "completed\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_has_its_own_connection_and_none_of_its_parents_runs(tmp_path: Path) -> None:
    script = """
        import asyncio, os, sys
        from datetime import UTC, datetime
        from bide.stores import Batch, RunInfo, SQLiteStore

        store = SQLiteStore(sys.argv[1])
        info = lambda id: RunInfo(run_id=id, session_id=id, root="a", created=datetime.now(UTC))
        statuses = lambda: {run.run_id: run.status for run in asyncio.run(store.list_runs(limit=9))}
        asyncio.run(store.create(info("parent"), 1, Batch(0, b"")))
        child_has_looked, looked = os.pipe()
        if os.fork():
            os.read(child_has_looked, 1)
            asyncio.run(store.close())
            os._exit(0)
        print(statuses(), flush=True)
        os.write(looked, b".")
        sys.stdin.read()
        asyncio.run(store.create(info("child"), 2, Batch(0, b"", "paused")))
        print(statuses(), flush=True)
        os._exit(0)
    """
    with python(script, tmp_path / "s.db") as parent:
        assert parent.wait(30) == 0
        lines = parent.communicate()[0].splitlines()
    assert lines == ["{'parent': 'running'}", "{'child': 'paused', 'parent': 'crashed'}"]
    with closing(sqlite3.connect(tmp_path / "s.db")) as db:
        assert db.execute("SELECT count(*) FROM runs").fetchone() == (2,)


async def test_a_backup_of_a_live_store_resumes_and_never_overwrites(tmp_path: Path) -> None:
    agent = scripted(ToolCall("ask_user", {"question": "?"}), "done", tools=[ask_user])
    store, copy = SQLiteStore(tmp_path / "s.db"), SQLiteStore(tmp_path / "copy.db")
    paused = await Runner(agent, store=store).run("go")
    await store.backup(copy.path)
    with pytest.raises(StoreError, match="exists"):
        await store.backup(copy.path)
    assert (await answer(Runner(agent, store=copy), paused, "yes")).output == "done"
    assert (await store.load(paused.run_id)).info.status == "paused"
    await asyncio.gather(store.close(), copy.close())


async def test_what_is_erased_is_in_none_of_the_files_while_another_process_has_them_open(tmp_path: Path) -> None:
    store, chance = SQLiteStore(tmp_path / "s.db"), random.Random(0)

    def marks(kind: str, number: int) -> bytes:
        return f"<{kind}{number}>".encode() * chance.randint(1, 150)

    def left(kinds: str) -> set[int]:
        # Opening the files in this process would drop its locks.
        copy = "import sys, pathlib; print([path.read_bytes() for path in pathlib.Path(sys.argv[1]).iterdir()])"
        with python(copy, tmp_path) as reader:
            return set(map(int, re.findall(rf"<[{kinds}](\d+)>", reader.communicate()[0])))

    async def write(n: int) -> None:
        run = info(f"<r{n}>", user_id=f"<u{n}>")
        await store.create(run, n, Batch(0, marks("r", n)))
        await store.post(run.run_id, marks("r", n))
        await store.save_file(Folder(run.user_id, run.session_id), "f", "a/b", marks("r", n), "key")
        await store.save_file(Folder("kept", None), str(n), "a/b", marks("f", n), "key")
        for position in range(1, 6):
            status = "completed" if position == 5 else None
            await store.append(run, n, Batch(position, marks("r", n), status, {f"user:{position}": marks("u", n)}))

    # Runs that take turns make SQLite move rows between pages, which leaves copies behind.
    await asyncio.gather(*map(write, numbers := range(1, 41)))
    script = """
        import asyncio, sys
        from bide.stores import SQLiteStore
        store = SQLiteStore(sys.argv[1])
        print(asyncio.run(store.tenants()), flush=True)
        sys.stdin.read()
    """
    with python(script, store.path) as other:
        assert other.stdout and other.stdout.readline()
        for n in numbers[::2]:
            await store.delete_file(Folder("kept", None), str(n))
        assert left("f") == set(numbers[1::2])
        for n in numbers[::2]:
            await store.delete_session(f"of-<r{n}>")
        assert left("r") == set(numbers[1::2])
        for n in numbers[:20]:
            await store.delete_user(f"<u{n}>")
        assert (left("r"), left("u")) == (set(numbers[21::2]), set(numbers[20:]))
    await store.close()


async def test_an_erasure_that_a_reader_holds_up_says_so(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(sqlite_file, "BUSY_SECONDS", 0.01)
    store = SQLiteStore(tmp_path / "s.db")
    await store.create(info(), 1, Batch(0, b"secret", "paused"))
    with closing(sqlite3.connect(store.path)) as reader:
        reader.executescript("BEGIN; SELECT * FROM runs")
        with pytest.raises(StoreError, match="Delete it again"):
            await store.delete_session("of-r")
        reader.rollback()
        await store.delete_session("of-r")
        assert not any(b"secret" in path.read_bytes() for path in tmp_path.iterdir())
    await store.close()


async def test_a_write_waits_for_as_long_as_an_erasure_rewrites_the_file(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setattr(sqlite_file, "BUSY_SECONDS", 0.001)
    store, attempts = SQLiteStore(tmp_path / "s.db"), list[str]()
    await store._thread.submit(lambda db: db.set_trace_callback(attempts.append), writes=True)
    with closing(sqlite3.connect(store.path)) as eraser:
        owners.hold(sqlite_file.owners_of(store.path), sqlite_file._REWRITER)
        eraser.execute("BEGIN IMMEDIATE")
        write = asyncio.create_task(store.create(info(), 1, Batch(0, b"", "paused")))
        while len(attempts) < 5 and not write.done():
            await asyncio.sleep(0)
    owners.release(sqlite_file.owners_of(store.path), sqlite_file._REWRITER)
    await write
    await store.close()
