"""What the command line does for a service's store: tenants, servers, queues and deadlines."""

import asyncio
import json
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from bide import Context, Runner, ToolCall
from bide.cli.invocation import Invocation
from bide.cli.screen import Screen
from tests.cli.support import PAY, finish
from tests.support import scripted

HURRIED = """
from bide import Agent, tool
from team import pay
agent = Agent("buyer", model="openai:mock", tools=[tool(pay, confirm_ttl={})])
"""


def statuses(bide, *options):
    return {run["run_id"]: run["status"] for run in json.loads(bide("runs", "--json", *options).out)}


def test_a_tenants_run_is_reached_only_with_its_name(bide, server):
    server.add(PAY, "Paid.")
    paused = bide("run", "team.py", "Pay", "--run-id", "r", "--tenant", "acme")
    assert "--tenant: acme" in bide("runs").err
    for command in "show", "resume", "cancel", "abandon":
        bide(command, "r").assert_refused(1, "no run 'r'")
        bide(command, "r", "--tenant", "other").assert_refused(1, "no run 'r'")
    assert bide(*paused.commands()[0]).status == 0
    assert "tenant acme" in bide("show", "r", "--tenant", "acme").out
    bide("prune", "--older-than", "0", "--tenant", "").assert_refused(2, "tenant")
    bide("prune", "--older-than", "0", "--tenant", "other")
    assert statuses(bide, "--tenant", "acme") == {"r": "completed"}
    bide("prune", "--older-than", "0")
    assert statuses(bide, "--tenant", "acme") == {}


@pytest.mark.parametrize(("kind", "instead"), [("postgres", "pg_dump --schema="), ("redis", "redis-cli --rdb")])
def test_a_server_store_chooses_no_import_and_shows_no_password(bide, server, new_store_url, kind, instead):
    url = new_store_url(kind)
    password = urlsplit(url).password
    server.add(PAY, "Paid.")
    printed = [
        paused := bide("run", "team.py", "Pay", "--run-id", "r", "--store", url),
        shown := bide("show", "r", "--store", url),
        refused := bide("resume", "r", "--approve", "--store", url),
        backup := bide("backup", "a.db", "--store", url),
        bide("runs", url),
        bide("show", url, "--traceback"),
        bide("runs", "--store", url.replace(password, password + "x"), "--traceback"),
        bide("runs", "--store", url.replace(password, password + "@/")),
    ]
    assert password not in str(printed)
    assert shown.commands()[0][-2:] == ["--target", "TARGET"]
    assert refused.status == 2 and "--target" in refused.err
    backup.assert_refused(2, instead)
    assert bide(*(word.replace("***", password) for word in paused.commands()[0])).status == 0
    assert bide.effects() == ["Acme 25000 none"]


def test_a_password_among_a_urls_options_is_hidden_too(bide):
    done = bide("runs", "postgresql:///app?password=hunter2&sslpassword=hunter3")
    done.assert_refused(2, "?password=***&sslpassword=***")


def test_a_busy_session_is_joined_or_replaced_on_request(bide, server):
    server.add(PAY, "Still waiting.", "Fresh.")
    start = "run", "team.py", "Go", "--session", "s", "--run-id"
    bide(*start, "first")
    assert bide(*start, "beside", "--if-busy", "alongside").out == "Still waiting.\n"
    refused = bide(*start, "refused")
    refused.assert_refused(1, "--if-busy")
    assert "bide abandon first" in refused.err
    assert bide(*start, "instead", "--if-busy", "replace").status == 0
    assert statuses(bide) == {"first": "abandoned", "beside": "completed", "instead": "completed"}


@pytest.mark.parametrize(
    ("closed", "status", "out"), [("first", 0, "Next.\n"), ("next", 130, "Run next was abandoned.\n")]
)
def test_a_queued_run_says_so_and_waits(bide, server, closed, status, out):
    server.add(PAY, "Next.")
    start = "run", "team.py", "Go", "--session", "s", "--run-id"
    bide(*start, "first")
    waiting = bide.process(*start, "next", "--if-busy", "queue")
    assert "Run next is queued" in waiting.stderr.readline()
    assert statuses(bide, "--status", "queued") == {"next": "queued"}
    bide("abandon", closed)
    assert finish(waiting)[:2] == (status, out)


def test_a_drained_run_is_listed_and_resumed(bide):
    async def drained():
        async with Runner(scripted(name="echo")) as runner:
            await runner.drain()
            await runner.run("Hello", run_id="r")

    asyncio.run(drained())
    assert statuses(bide, "--status", "drained") == {"r": "drained"}
    assert "drained" in bide("show", "r").out
    assert bide("resume", "r", "--target", "team.py:echo").out == "Hello\n"


def test_a_pause_shows_its_deadline(bide, server):
    server.add(PAY, PAY, "Too late.")
    Path("slow.py").write_text(HURRIED.format(3600))
    assert "It expires at 20" in bide("run", "slow.py", "Pay").out
    Path("fast.py").write_text(HURRIED.format(1e-6))
    late = bide("run", "fast.py", "Pay", "--run-id", "r")
    assert "It expired at 20" in late.out and late.commands() == [["resume", "r"]]
    bide("resume", "r", "--approve").assert_refused(1, "expired")
    assert bide("resume", "r").out == "Too late.\n" and not bide.effects()
    assert "answered by bide:expiry at" in bide("show", "r").out


def test_an_answer_that_is_typed_too_late_lets_the_run_go_on(bide, server):
    server.add(PAY, "Too late.")
    Path("fast.py").write_text(HURRIED.format(1e-6))
    terminal = bide.terminal("run", "fast.py", "Pay")
    terminal.expect("Approve?", then_type="y\n")
    terminal.expect("Too late.")
    assert terminal.wait() == 0 and not bide.effects()


def test_show_has_answers_messages_and_artifacts(bide):
    async def draft(ctx: Context) -> int:
        """Draft."""
        return await ctx.artifacts.save("a.txt", ctx.interrupt("Which colour?"))

    async def talk():
        async with Runner(scripted(ToolCall("draft"), "Done.", tools=[draft])) as runner:
            paused = await runner.run("Go", run_id="r")
            await runner.send("r", "Make it quick")
            await runner.resume("r", {paused.interrupts[0].id: "Blue"}, by="manager")

    asyncio.run(talk())
    lines = bide("show", "r").out.splitlines()
    for start, end in ("answered by manager at 20", ": Blue"), ("received at 20", ": Make it quick"):
        assert any(start in line and line.endswith(end) for line in lines)
    assert any(line.endswith("artifact a.txt saved as version 1") for line in lines)


def test_a_suggested_command_hides_a_password_with_a_space():
    call = Invocation(Screen())
    call.store_url = "redis://:open sesame@127.0.0.1:1/0"
    assert call.command("show", "r") == "bide show r --store 'redis://:***@127.0.0.1:1/0'"
