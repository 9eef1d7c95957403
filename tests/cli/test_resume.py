import subprocess
from pathlib import Path

import pytest

from bide import ToolCall
from tests.cli.support import PAY, until


@pytest.fixture
def paused(bide, server):
    server.add(PAY, "Done.")
    return bide("run", "team.py", "Pay", "--run-id", "r")


def told(server):
    return server.requests[-1].messages[-1]["content"]


def test_an_approval_runs_the_call_once(bide, server, paused):
    assert paused.status == 3 and 'vendor = "Acme"' in paused.out and not bide.effects()
    assert bide("resume", "r", "--approve")[:2] == (0, "Done.\n")
    bide("resume", "r", "--approve").assert_refused(1, "is completed")
    assert (bide.effects(), len(server.requests)) == (["Acme 25000 none"], 2)


@pytest.mark.parametrize("why", ["Too dear", ""])
def test_a_rejection_tells_the_model_why(bide, server, paused, why):
    assert bide("resume", "r", "--reject", why).status == 0
    assert "rejected" in told(server) and told(server).endswith(why) and not bide.effects()


def test_an_edit_keeps_the_other_arguments(bide, paused):
    assert bide("resume", "r", "--approve", "--edit", "amount=40", "--edit", "memo=007").status == 0
    assert bide.effects() == ["Acme 40 007"]


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--approve", "--reject", "no"], 2, "Give one of"),
        (["--id", "x"], 2, "Give one of"),
        (["--edit", "amount=1"], 2, "--edit goes with --approve"),
        (["--approve", "--edit", "amount=lots"], 2, "doesn't fit"),
        (["--answer", "no"], 2, "takes --approve or --reject, not --answer"),
        (["--rerun"], 2, "not --rerun"),
        (["--approve", "--id", "x"], 1, "'x' was never asked"),
        (["--approve", "--id", ""], 1, "'' was never asked"),
    ],
)
def test_a_wrong_answer_changes_nothing(bide, paused, options, status, message):
    before = bide.result("r")
    bide("resume", "r", *options).assert_refused(status, message)
    assert bide.result("r") == before and not bide.effects()


def test_several_interrupts_need_an_id_and_each_gets_its_own_command(bide, server):
    server.add([PAY, ToolCall("pay", {"vendor": "Bolt", "amount": 1})], "Done.")
    first, _, second, _ = bide("run", "team.py", "Pay", "--run-id", "r").commands()
    bide("resume", "r", "--approve").assert_refused(2, f"{first[3]}, {second[3]}")
    assert bide(*second).status == 3
    bide(*second).assert_refused(1, "is answered")
    assert bide("resume", "r", "--answer", "false").status == 0
    assert bide.effects() == ["Bolt 1 none"]


def test_the_printed_command_survives_a_shell_and_a_change_of_directory(bide, server, monkeypatch):
    server.add(PAY, "Done.")
    paused = bide("--store", "sqlite:///it's $mine.db", "run", "team.py", "Pay", "--run-id=-a 'b' $c")
    line = next(line for line in paused.out.splitlines() if "--approve" in line)
    script = f"bide() {{ printf '%s\\n' \"$@\"; }}; {line}"
    words = subprocess.run(["sh", "-c", script], capture_output=True, text=True, check=True).stdout.splitlines()
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert "--id" in words and bide(*words)[:2] == (0, "Done.\n")


def test_a_question_takes_json_or_plain_text(bide, server):
    asked = bide("run", "team.py:planner", "Go", "--run-id", "trip")
    assert "How long?" in asked.out and '"nights"' in asked.out
    bide("resume", "trip", "--answer", "{nights: 2}").assert_refused(2, "not valid JSON")
    bide("resume", "trip", "--answer", '{"nights": "two"}').assert_refused(2, "doesn't fit")
    server.add(ToolCall("ask_user", {"question": "Where?"}), "Done.")
    bide("run", "team.py", "Go", "--run-id", "r")
    assert bide("resume", "r", "--answer", "Paris").status == 0 and told(server) == "Paris"


def test_a_killed_call_is_not_repeated_until_a_person_decides(bide, server):
    server.add(ToolCall("block"), "Done.")
    for attempt, arguments in enumerate([("run", "team.py", "Go", "--run-id", "r"), ("resume", "r", "--rerun")], 1):
        process = bide.process(*arguments)
        until(lambda: len(bide.effects()) == attempt)  # noqa: B023
        bide("resume", "r").assert_refused(1, "another caller")
        process.kill()
        process.wait()
        assert "r    crashed" in bide("runs").out
        assert [command[4] for command in bide("resume", "r").commands()] == ["--rerun", "--outcome", "--reject"]
    assert bide("resume", "r", "--outcome", '{"ok": 1}').status == 0
    assert (told(server), bide.effects()) == ('{"ok":1}', ["blocked", "blocked"])


def test_a_pause_in_the_memory_store_says_that_it_is_lost(bide):
    assert "can't keep it" in bide("run", "team.py:planner", "Go", "--store", "memory").out
