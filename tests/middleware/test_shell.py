import asyncio
import os
import subprocess
import sys
from pathlib import Path

import pytest

from bide import Approve, Outcome, Runner
from bide.middleware import Shell
from tests.middleware.calling import call, told
from tests.mock_openai import PATIENCE
from tests.support import answer, results_seen, scripted

# The pipe named `alive` ends for its reader only when every process of the command is gone.
LINGER = "exec 9>alive; (trap '' TERM; sleep 600) & echo started"


def execute(command: str):
    return call("execute", command=command)


@pytest.fixture
def alive(tmp_path: Path):
    os.mkfifo(tmp_path / "alive")
    with subprocess.Popen(["cat", tmp_path / "alive"]) as reader:
        yield reader
        reader.kill()


@pytest.mark.parametrize(
    ("command", "result"),
    [
        ("echo 中文; echo oops >&2; exit 3", "中文\noops\n\n[Exit code 3.]"),
        ("cat; wait", "[No output.]"),
        ("false", "[Exit code 1.]"),
        (r"printf 'a\377\344'", r"a\xff\xe4"),
        ("printf %020d 0", "0" * 20),
        ("seq 100000", "1\n2\n3\n4\n5\n\n[Output truncated: 588875 characters are left out here.]\n99\n100000\n"),
        ("a\0b", "The command could not be started: embedded null byte."),
    ],
)
async def test_the_model_gets_the_output_and_how_it_ended(tmp_path, command, result):
    assert await told(Shell(tmp_path, confirm=False, max_chars=20), execute(command)) == [result]


async def test_only_listed_variables_are_passed_on(tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    monkeypatch.setenv("TZ", "UTC")
    shell = Shell(tmp_path, confirm=False, env={"MODE": "test"})
    assert await told(shell, execute('echo "$OPENAI_API_KEY|$TZ|$MODE|$PWD"')) == [f"|UTC|test|{shell.cwd}\n"]


async def test_a_command_waits_for_approval(tmp_path, store):
    async with Runner(scripted(execute("echo x >>f"), "Done.", middleware=[Shell(tmp_path)]), store=store) as runner:
        paused = await runner.run("Go.")
        assert not (tmp_path / "f").exists()
        await answer(runner, paused, Approve())
    assert (tmp_path / "f").read_text() == "x\n"


async def test_nothing_is_left_in_the_background(tmp_path, alive):
    assert await told(Shell(tmp_path, confirm=False), execute(LINGER)) == ["started\n"]
    alive.wait(PATIENCE)


async def test_a_timeout_kills_the_group(tmp_path, alive):
    [result] = await told(Shell(tmp_path, confirm=False, timeout=0.5), execute(LINGER + "; yes"))
    assert result.startswith("started\ny\n") and "Killed after 0.5 seconds" in result and len(result) < 31_000
    alive.wait(PATIENCE)


async def test_output_streams_and_a_cancel_kills_the_group(tmp_path, alive, store):
    agent = scripted(execute(LINGER + "; wait"), "Done.", middleware=[Shell(tmp_path, confirm=False)])
    async with Runner(agent, store=store) as runner:
        async for event in (run := runner.run("Go.", run_id="r")):
            if event.type == "tool_delta":
                await run.cancel(when="now")
        await asyncio.to_thread(alive.wait, PATIENCE)
        paused = await runner.resume("r")
        assert paused.interrupts[0].kind == "unknown_outcome"
        await answer(runner, paused, Outcome("It was stopped."))
    assert results_seen(agent) == ["It was stopped."]


async def test_the_group_dies_with_a_process_that_is_killed_and_the_command_is_not_repeated(tmp_path, alive):
    program = f"""
import os
from bide import Agent, Runner, ToolCall
from bide.middleware import Shell
from bide.testing import ScriptedModel
model = ScriptedModel(ToolCall("execute", {{"command": "{LINGER}; kill -9 %d; wait" % os.getpid()}}))
Runner(Agent("agent", model=model, middleware=[Shell(confirm=False)])).run_sync("Go.", run_id="r")
"""
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path, timeout=PATIENCE).returncode == -9
    alive.wait(PATIENCE)
    async with Runner(scripted(middleware=[Shell(tmp_path, confirm=False)])) as runner:
        assert (await runner.resume("r")).interrupts[0].kind == "unknown_outcome"
