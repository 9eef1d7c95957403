from pathlib import Path

import pytest

from bide import Runner
from bide.stores import SQLiteStore
from tests.cli.team import planner

ANSWER = "--answer", '{"nights": 2}'


def write(name: str, text: str = "") -> None:
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.mark.parametrize(
    "target",
    ["a.py", "b.py", "json.py", "my trip: v1.2.py", "team.py:planner", "team:planner", "app/main.py", "app.main:agent"],
)
def test_a_target_is_found_again_from_another_directory(bide, target, monkeypatch):
    for name in "a.py", "json.py", "my trip: v1.2.py", "app/parts.py":
        write(name, "from team import planner as agent")
    write("b.py", "from team import planner as root_agent")
    write("app/__init__.py")
    write("app/main.py", "from .parts import agent")
    write("elsewhere/team.py", "raise RuntimeError('the wrong one')")
    assert bide("run", target, "Go", "--run-id", "r").status == 3
    monkeypatch.chdir("elsewhere")
    assert bide("resume", "r", *ANSWER) == (0, '{"nights": 2}\n', "")


def test_a_target_may_run_its_own_event_loop_and_keeps_its_main_block_to_itself(bide):
    write(
        "a.py", "import asyncio\nasyncio.run(asyncio.sleep(0))\nfrom team import echo as agent\nassert __name__ == 'a'"
    )
    assert bide("run", "a.py", "Hi") == (0, "Hi\n", "")


def test_a_moved_target_is_given_again_and_stays_in_the_printed_command(bide):
    bide("run", "team.py:planner", "Go", "--run-id", "r")
    Path("team.py").rename("moved.py")
    bide("resume", "r", *ANSWER).assert_refused(2, "There is no file")
    [command] = bide("resume", "r", "--target", "moved.py:planner").commands()
    assert bide(*[ANSWER[1] if word == "JSON" else word for word in command]).status == 0


def test_a_shared_store_never_chooses_what_is_imported(bide, monkeypatch):
    bide("run", "team.py:planner", "Go", "--run-id", "r")
    monkeypatch.setattr(SQLiteStore, "is_local", False)
    bide("resume", "r", *ANSWER).assert_refused(2, "--target")
    assert bide("resume", "r", *ANSWER, "--target", "team.py:planner").status == 0


def test_a_run_that_a_program_started_needs_a_target(bide):
    Runner(planner).run_sync("Go", run_id="r")
    bide("resume", "r", *ANSWER).assert_refused(2, "Say where 'planner' is")


@pytest.mark.parametrize(
    ("target", "source", "status", "message"),
    [
        ("none.py", "", 2, "There is no file none.py."),
        ("a", "", 2, "Write file.py, file.py:name, module:name or file.yaml"),
        ("none:agent", "", 1, "No module named 'none'"),
        ("a.py", "agent = 1", 2, "a.py has no agent or graph named agent or root_agent or flow or graph"),
        ("a.py:other", "from team import echo", 2, "Try a.py:echo."),
        ("a.py", "\n1 / 0", 1, "ZeroDivisionError: division by zero (a.py, line 2)"),
        ("a.py", "def", 1, "SyntaxError: invalid syntax (a.py, line 1)"),
        ("a.py", "raise SystemExit(0)", 1, "Can't import a.py: SystemExit"),
        ("a.py", "import bide\nbide.Agent('a', model='gpt')", 1, "'gpt' names no model"),
    ],
)
def test_a_bad_target_gets_one_line(bide, target, source, status, message):
    write("a.py", source)
    bide("run", target, "Hi").assert_refused(status, message)


def test_a_traceback_is_shown_on_request(bide):
    write("a.py", "def broken():\n    1 / 0\nbroken()")
    assert 'a.py", line 2, in broken' in bide("run", "a.py", "Hi", "--traceback").err
