import json
from pathlib import Path

import pytest

from bide import ToolCall
from tests.cli.support import HOSTILE, HOSTILE_AS_TEXT, PAY, assert_inert, finish
from tests.mock_openai import error


def test_only_the_answer_goes_to_stdout(bide, server):
    server.add(["Let me see.", ToolCall("nothing")], "Hello.")
    done = bide("run", "team.py", "Hi")
    assert (done.status, done.out) == (0, "Hello.\n")
    assert done.err.startswith("buyer: Let me see.\n  → nothing()\n  ← nothing: Error") and "Hello" not in done.err


def test_json_is_the_only_output_even_if_the_target_or_a_tool_prints(bide, server):
    Path("loud.py").write_text(
        "print('imported')\nimport atexit; atexit.register(print, 'bye')\nfrom team import agent"
    )
    server.add(ToolCall("chatter"), HOSTILE)
    done = finish(bide.process("--json", "run", "loud.py", "Hi", "--run-id", "r", "--session", "s"))
    result = json.loads(done.out)
    assert (done.status, result["run_id"], result["session_id"], result["output"]) == (0, "r", "s", HOSTILE)
    assert list(result) == "run_id session_id status output interrupts state messages usage error".split()  # noqa: SIM905
    assert sorted(done.err.splitlines()) == ["bye", "from a child", "imported", "printed", "written"]


def test_json_reports_a_pause_a_failure_and_a_resume_with_their_statuses(bide, server):
    server.add(PAY, error(400, "No thanks"), "Paid.")
    steps = ("run", "team.py", "Pay", "--run-id", "r"), ("resume", "r", "--approve"), ("resume", "r")
    seen = [finish(bide.process(*step, "--json")) for step in steps]
    assert [(done.status, json.loads(done.out)["status"]) for done in seen] == [
        (3, "paused"),
        (1, "failed"),
        (0, "completed"),
    ]
    assert bide.effects() == ["Acme 25000 none"]


def test_a_failed_run_says_why_and_how_to_resume(bide, server):
    server.add(error(400, "No\nthanks"), "Hello.")
    failed = bide("run", "team.py", "Hi")
    why, how = failed.err.splitlines()
    assert failed.status == 1 and "No thanks" in why and "failed" in how
    assert bide(*failed.commands()[0]) == (0, "Hello.\n", "")


def test_state_values_are_json_only_if_strictly_so(bide):
    given = {"n": "7", "on": "true", "list": "[1]", "quoted": '"7"', "sum": "a=b", "empty": ""}
    texts = {"code": "007", "nan": "NaN", "inf": "-Infinity", "hash": "1e999", "user:name": "李"}
    options = [f"--state={key}={value}" for key, value in (given | texts).items()]
    assert bide("run", "team.py:echo", "Hi", "--run-id", "r", "--user", "u", *options).status == 0
    assert bide.result("r")["state"] == given | texts | {"n": 7, "on": True, "list": [1], "quoted": "7"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_prompt_can_be_piped(bide, encoding):
    assert bide("run", "team.py:echo", "--run-id", "r", stdin="买\r\nservers\r\n".encode(encoding)).status == 0
    assert bide.result("r")["output"] == "买\nservers"


def test_a_given_prompt_never_waits_for_an_open_pipe(bide, server):
    server.add(PAY)
    assert bide.process("run", "team.py", "Pay").wait(30) == 3


def test_a_tool_that_timed_out_does_not_keep_the_command_from_exiting(bide, server):
    Path("slow.py").write_text(
        "from team import *\nagent = Agent('a', model='openai:mock', tools=[tool(block, timeout=0.01)])"
    )
    server.add(ToolCall("block"))
    done = finish(bide.process("run", "slow.py", "Go"))
    assert done.status == 3 and "block timed out" in done.out


def test_no_text_from_a_model_tool_or_log_takes_effect(bide, server):
    call = ToolCall("pay", {"vendor": HOSTILE, "amount": 1})
    server.add([HOSTILE, ToolCall("fail", {"why": HOSTILE}), ToolCall(HOSTILE, {HOSTILE: 1}), call], HOSTILE)
    paused = finish(bide.process("run", "team.py", HOSTILE, "--run-id", "[red]r"))
    assert "Traceback" not in paused.err and f"RuntimeError: {HOSTILE_AS_TEXT}" in paused.err
    for done in paused, bide("resume", "[red]r", "--approve"), bide("show", "[red]r"):
        assert HOSTILE_AS_TEXT in done.out
        assert_inert(done.out + done.err)
    assert "[red]r  completed" in bide("runs").out
    assert_inert(bide("run", f"{HOSTILE}.py").err)


def test_an_output_that_can_only_hold_ascii_gets_escapes(bide, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert finish(bide.process("run", "team.py:echo", "买")) == (0, "\\u4e70\n", "")


def test_piped_chat_keeps_one_session_and_ends_at_a_pause(bide, server):
    server.add("One.", "Two.", PAY)
    done = bide("chat", "team.py", "--session", "s", stdin=b"first\n\nsecond\r\npay\ny\n")
    assert done.status == 3 and done.out.startswith("One.\nTwo.\n") and not bide.effects()
    assert [message["content"] for message in server.requests[-1].messages] == [
        "first",
        "One.",
        "second",
        "Two.",
        "pay",
    ]
    bide("run", "team.py", "Hi", "--session", "s").assert_refused(1, "`bide abandon ")


def test_attached_files_reach_the_model_and_a_missing_one_is_bad_usage(bide, server):
    Path("scan.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    server.add("A scan.")
    assert bide("run", "team.py", "What is it?", "--attach", "scan.png").out == "A scan.\n"
    text, image = server.requests[0].messages[-1]["content"]
    assert (text["text"], image["image_url"]["url"]) == ("What is it?", "data:image/png;base64,iVBORw0KGgo=")
    done = bide("run", "team.py", "What is it?", "--attach", "gone.png")
    assert done.status == 2 and "'gone.png' can't be read" in done.err


def test_an_attached_url_can_be_given_a_type(bide, server):
    server.add("A photo.")
    assert bide("run", "team.py", "What?", "--attach", "image/png=https://example.com/photo?id=1").status == 0
    assert server.requests[0].messages[-1]["content"][1]["image_url"]["url"] == "https://example.com/photo?id=1"
