import json
import signal
from pathlib import Path

import pytest

from bide import ToolCall
from tests.cli.support import finish, until


def interrupted(bide, server, tool, number, *options):
    """A process that is inside the tool, and has taken a first signal."""
    server.add(ToolCall(tool), "Done.")
    process = bide.process("run", "team.py", "Go", "--run-id", "r", *options)
    until(bide.effects)
    process.send_signal(number)
    assert any("next safe point" in line for line in process.stderr)
    return process


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_first_signal_lets_the_tool_finish_and_says_how_to_resume(bide, server, number):
    process = interrupted(bide, server, "block", number)
    Path("gate").write_text("")
    stopped = finish(process)
    assert (stopped.status, bide.result("r")["status"], len(server.requests)) == (130, "cancelled", 1)
    assert bide(*stopped.commands()[0]) == (0, "Done.\n", "")
    assert bide.effects() == ["blocked"]


@pytest.mark.parametrize(("tool", "status"), [("hang", "cancelled"), ("block", "crashed")])
def test_the_second_signal_stops_now_even_under_a_sync_tool(bide, server, tool, status):
    process = interrupted(bide, server, tool, signal.SIGINT, "--json")
    process.send_signal(signal.SIGINT)
    stopped = finish(process, patience=20)
    assert (stopped.status, json.loads(stopped.out)["status"], bide.result("r")["status"]) == (130, status, status)
    assert "Unknown outcome" in bide("resume", "r").out


def test_another_process_can_cancel_a_run(bide, server):
    server.add(ToolCall("hang"))
    process = bide.process("run", "team.py", "Go", "--run-id", "r")
    until(bide.effects)
    assert bide("cancel", "r", "--now") == (0, "Run r was stopped. Go on with: bide resume r\n", "")
    assert finish(process).status == 130
