import json
import re
from pathlib import Path

from bide import Context, Middleware, Runner, ToolCall
from bide.middleware import Budget
from bide.testing import ScriptedModel
from tests.cli.support import PAY
from tests.support import custom, scripted


def ids(bide, *options):
    return [run["run_id"] for run in json.loads(bide("runs", "--json", *options).out)]


def test_runs_are_listed_newest_first_and_filtered(bide):
    assert bide("runs")[:2] == (0, "") and not Path("default.db").exists()
    bide("run", "team.py:echo", "Hi", "--run-id", "一", "--session", "s", "--user", "u")
    bide("run", "team.py:planner", "Go", "--run-id", "b")
    assert [line[:24] for line in bide("runs").out.splitlines()[:2]] == [
        "RUN  STATUS     AGENT   ",
        "b    paused     planner ",
    ]
    assert ids(bide) == ["b", "一"]
    assert ids(bide, "--status", "paused") == ids(bide, "--limit", "1") == ["b"]
    assert ids(bide, "--session", "s") == ids(bide, "--user", "u") == ["一"]
    assert "older runs" in bide("runs", "--limit", "1").err


def test_show_draws_steps_tokens_state_and_who_answered(bide, server):
    server.add(PAY, "Done.")
    [approve, _] = bide("run", "team.py", "Pay", "--run-id", "r", "--session", "s").commands()
    waiting = bide("show", "r")
    assert "amount=25000)  unfinished" in waiting.out and waiting.commands()[0] == approve
    bide(*approve)
    drawn = re.sub(r"\d+ ms|\d+\.\d s", "TIME", re.sub(r"\d{4}-\S+ [\d:]{8}", "DATE", bide("show", "r").out))
    assert drawn.splitlines() == [
        "r  completed  TIME  20 tokens in, 10 out",
        "started DATE, session s",
        "├─ buyer: Pay  TIME",
        "│  ├─ model  TIME  10 tokens in, 5 out",
        '│  ├─ pay(vendor="Acme", amount=25000)  TIME',
        f"│  │  ├─ asked {approve[3]}: pay needs approval. Pay a vendor.",
        '│  │  ├─ answered by tester at DATE: {"type": "approve"}',
        "│  │  ├─ state paid = 25000.0",
        "│  │  └─ ← Paid Acme.",
        "│  └─ model  TIME  10 tokens in, 5 out",
        "│     └─ Done.",
        "├─ paused at DATE",
        "├─ resumed at DATE",
        "└─ completed at DATE",
        "",
        "Done.",
    ]


def test_show_draws_thousands_of_steps_under_their_items(bide):
    async def double(number):
        return number * 2

    async def item(ctx, number):
        return await ctx.step("a/b", double, number)

    async def run(ctx, input):
        await ctx.map(item, range(2000), concurrency=500)

    Runner(custom(run)).run_sync("Go", run_id="r")
    drawn = bide("show", "r").out
    assert drawn.count("step a/b") == 2000
    assert re.search(r"─ item 1999\n.*─ step a/b .*\n.*─ ← 3998\n", drawn)


def test_cancel_keeps_a_run_resumable_and_abandon_frees_its_session(bide):
    bide("run", "team.py:planner", "Go", "--run-id", "r", "--session", "s")
    assert json.loads(bide("cancel", "r", "--json").out)["status"] == "cancelled"
    assert bide("resume", "r").status == 3
    assert bide("abandon", "r") == (0, "Run r is abandoned.\n", "")
    assert bide("cancel", "r").out == "Run r is already abandoned.\n"
    bide("resume", "r").assert_refused(1, "is abandoned")
    assert bide("run", "team.py:echo", "Hi", "--session", "s").status == 0


def test_prune_spares_recent_and_unfinished_runs_and_takes_sessions_only_if_asked(bide):
    bide("run", "team.py:echo", "Hi", "--session", "idle", "--state", "n=1")
    bide("run", "team.py:planner", "Go", "--run-id", "waiting", "--session", "busy")
    assert bide("prune").out == "Deleted 0 finished runs older than 30d.\n"
    assert bide("prune", "--older-than", "0").out == "Deleted 1 finished run.\n"
    assert json.loads(bide("prune", "--sessions", "--older-than", "9999999w", "--json").out) == {
        "runs": 0,
        "sessions": 0,
    }
    bide("run", "team.py:echo", "Hi", "--session", "idle", "--run-id", "kept")
    assert bide.result("kept")["state"] == {"n": 1}
    assert bide("prune", "--older-than", "0", "--sessions").out == "Deleted 1 finished run and 1 idle session.\n"
    bide("run", "team.py:echo", "Hi", "--session", "idle", "--run-id", "fresh")
    assert bide.result("fresh")["state"] == {} and ids(bide) == ["fresh", "waiting"]


def test_a_backup_resumes_and_is_never_overwritten(bide):
    bide("backup", "copy.db").assert_refused(1, "There is no store")
    bide("run", "team.py:planner", "Go", "--run-id", "r")
    assert bide("backup", "copy.db").status == 0
    bide("backup", "copy.db").assert_refused(1, "File exists")
    assert bide("resume", "r", "--answer", '{"nights": 2}', "--store", "sqlite:///copy.db").status == 0
    assert bide.result("r")["status"] == "paused"


def test_show_has_no_level_of_its_own_for_middleware(bide):
    async def count(ctx, request):
        await ctx.generate(ScriptedModel("Aside."), request.messages)
        await ctx.update("app:a/b:1", lambda count: count + 1, 0)

    def note(ctx: Context) -> None:
        ctx.state["note"] = 1

    middleware = [Middleware(before_model=count, before_tool=lambda ctx, call: None), Budget(calls=9)]
    Runner(scripted(ToolCall("note"), "Done.", tools=[note], middleware=middleware)).run_sync("Go", run_id="r")
    lines = [line for line in bide("show", "r").out.splitlines()[3:] if "budget:" not in line]
    turn = ["│  ├─ model", "│  ├─ state"]
    assert [re.match(r"\W*\w*", line)[0] for line in lines[:11]] == [
        *turn,
        "│  ├─ model",
        "│  ├─ note",
        "│  │  ├─ state",
        "│  │  └─ ← null",
        *turn,
        "│  ├─ model",
        "│  └─ Done",
        "└─ completed",
    ]
