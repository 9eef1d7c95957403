import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from bide.stores import sqlite_file
from tests.cli.support import finish

COMMANDS = [
    "abandon",
    "backup",
    "cancel",
    "chat",
    "demo",
    "graph",
    "mcp",
    "prune",
    "resume",
    "run",
    "runs",
    "schema",
    "show",
    "worker",
]


def test_every_command_has_help_with_an_example(bide):
    overview = bide("--help").out
    assert re.findall(r"^  (\w+)  ", overview, re.MULTILINE) == COMMANDS and "3 paused" in overview
    assert "..." not in overview.partition("Commands:")[2]
    for name in COMMANDS:
        assert re.search(rf"Examples?:\n +bide {name}.*--store.*--json", bide(name, "--help").out, re.DOTALL)


def test_help_loads_no_heavy_library():
    script = (
        "import sys, bide.cli; bide.cli.main(['--help']); assert not {'rich', 'pydantic', 'aiohttp'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        *[(f"{name} nope", 1, "There is no run 'nope'") for name in ("show", "resume", "cancel", "abandon")],
        *[(f"{name} \udcff", 2, "printable") for name in ("show", "resume", "cancel", "abandon")],
        ("frobnicate", 2, "No such command"),
        ("run", 2, "Missing argument 'TARGET'"),
        ("run team.py Hi --state team", 2, "write KEY=VALUE"),
        ("run team.py Hi --state user:a=1", 2, "user"),
        ("runs --store runs.db", 2, "sqlite:///relative.db"),
        ("prune --older-than 30", 2, "a number and a unit"),
        ("backup a.db --store memory", 2, "Only a SQLite store"),
    ],
)
def test_a_mistake_gets_one_line(bide, arguments, status, message):
    bide(*arguments.split()).assert_refused(status, message)


def test_a_prompt_in_another_encoding_is_refused_rather_than_misread(bide):
    bide("run", "team.py:echo", stdin="café".encode("cp1252")).assert_refused(2, "not UTF-8")
    bide("chat", "team.py:echo", stdin="café\n".encode("cp1252")).assert_refused(2, "not UTF-8")


def test_a_run_id_is_used_once(bide):
    bide("run", "team.py:echo", "Hi", "--run-id", "r")
    bide("run", "team.py:echo", "Hi", "--run-id", "r").assert_refused(1, "already exists")


def test_a_missing_key_is_named(bide, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    done = bide("run", "team.py", "Hi")
    assert done.status == 1 and "Set OPENAI_API_KEY" in done.err.splitlines()[0] and len(done.err.splitlines()) == 2


def test_a_corrupt_store_gets_one_line(bide):
    Path("default.db").write_bytes(b"not a database" * 1000)
    for arguments in "runs", "show r", "run team.py:echo Hi", "prune", "backup copy.db":
        bide(*arguments.split()).assert_refused(1, "is corrupt")


def test_a_locked_store_gets_one_line(bide, monkeypatch):
    bide("run", "team.py:echo", "Hi")
    monkeypatch.setattr(sqlite_file, "BUSY_SECONDS", 0.01)
    with closing(sqlite3.connect("default.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        bide("run", "team.py:echo", "Hi").assert_refused(1, "is locked")


def test_a_full_disk_gets_one_line_and_the_run_goes_on_once_there_is_room(bide, server):
    server.default = "x" * 400_000
    done = finish(bide.process("run", "team.py", "Hi", prefix=["sh", "-c", 'ulimit -f 400; exec "$@"', "sh"]))
    why, _ = done.err.splitlines()
    assert done.status == 1 and "space" in why
    assert bide(*done.commands()[0]) == (0, server.default + "\n", "")


def test_a_closed_pipe_gets_one_line_and_loses_no_run(bide):
    reader, writer = os.pipe()
    os.close(reader)
    done = finish(bide.process("run", "team.py:echo", "Hi", "--run-id", "r", stdout=writer))
    os.close(writer)
    assert (done.status, done.err) == (1, "bide: Can't write the output: Broken pipe.\n")
    assert bide.result("r")["output"] == "Hi"
