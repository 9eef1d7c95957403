"""When a toolset connects, what it does about a lost connection, and what it leaves behind."""

import asyncio
import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from bide import Outcome, Rerun, Runner, ToolCall, UsageError
from bide.mcp import McpToolset, McpUnavailable, connection, pool
from tests.mcp_tools.support import ADD, caller, told, until
from tests.support import Crash, answer, requests_of, results_seen, scripted

HOLD, DIE = ToolCall("hold"), ToolCall("die_once")


def connections() -> int:
    return sum(task.get_name() == "bide-mcp" for task in asyncio.all_tasks())


async def test_it_connects_on_first_use_and_a_turn_costs_no_request(http, opened):
    toolset = opened(http)
    agent = caller(toolset, ADD, ADD)
    assert http.methods == []
    await Runner(agent, store="memory").run("Go.")
    assert await told(toolset, ADD) == ["3"]
    assert http.methods == ["server/discover", "subscriptions/listen", "tools/list", *["tools/call"] * 3]
    first, *_, last = requests_of(agent)
    assert all(a is b for a, b in zip(first.tools, last.tools, strict=True))


async def test_a_changed_list_is_noticed_and_a_restarted_server_is_reconnected_to(shop, opened):
    toolset = opened(shop)
    await told(toolset, ToolCall("grow"))
    async with asyncio.timeout(30):  # Over HTTP the news may come after the result.
        while await told(toolset, ToolCall("grown")) != ["new"]:
            await asyncio.sleep(0.01)
    await shop.restart()
    assert await told(toolset, ADD) == ["3"]
    assert shop.calls == ["add"]


async def test_a_list_that_is_too_old_is_fetched_again(http, opened):
    await told(opened(http, refresh_after=0), ADD)
    assert http.methods.count("tools/list") == 2


async def test_a_call_that_is_cut_off_is_not_sent_again_until_a_person_says_so(shop, opened):
    runner = Runner(agent := caller(opened(shop), DIE), store="memory")
    paused = await runner.run("Go.")
    assert [interrupt.kind for interrupt in paused.interrupts] == ["unknown_outcome"]
    assert shop.calls == ["die_once"]
    await answer(runner, paused, Rerun())
    assert (results_seen(agent), shop.calls) == (["alive"], ["die_once"] * 2)


@pytest.mark.parametrize("options", [{"idempotent": ["die_once"]}, {"trust_hints": True}])
async def test_an_idempotent_call_that_is_cut_off_is_sent_once_more(http, opened, options):
    assert await told(opened(http, **options), DIE) == ["alive"]
    assert http.calls == ["die_once"] * 2


async def test_a_call_that_times_out_has_an_unknown_outcome_unless_it_is_idempotent(http, opened):
    paused = await Runner(caller(opened(http, timeout=0.05), HOLD), store="memory").run("Go.")
    assert "timed out" in paused.interrupts[0].info
    assert "timed out" in (await told(opened(http, timeout=0.05, idempotent=True), HOLD))[0]


@pytest.mark.parametrize(("status", "is_unknown"), [(504, True), (500, True), (202, True), (401, False), (429, False)])
async def test_a_gateways_status_decides_whether_the_call_may_have_run(http, opened, status, is_unknown):
    http.statuses["tools/call"] = status
    result = await Runner(agent := caller(opened(http), ADD), store="memory").run("Go.")
    assert (result.status == "paused", http.methods.count("tools/call")) == (is_unknown, 1)
    assert is_unknown or f"HTTP {status}" in results_seen(agent)[0]


async def test_a_server_that_is_down_fails_the_run_until_it_is_back(serve, opened):
    shop = serve(sessions=True)

    def stop_then_call(request):
        shop.stop()
        return ADD

    agent = scripted(stop_then_call, ADD, "Done.", tools=[opened(shop)])
    runner = Runner(agent, store="memory")
    with pytest.raises(McpUnavailable, match=r"127\.0\.0\.1:\d+ is unavailable"):
        await runner.run("Go.", run_id="r")
    shop.start()
    await runner.resume("r")
    assert results_seen(agent) == [McpToolset.undelivered_text, "3"]


async def test_a_crash_during_a_call_leaves_its_outcome_unknown(http, opened, store):
    def headers(ctx):
        if ctx.call_id:
            raise Crash
        return {}

    runner = Runner(agent := caller(opened(http, headers=headers), ADD), store=store)
    with pytest.raises(Crash):
        await runner.run("Go.", run_id="r")
    await answer(runner, await runner.resume("r"), Outcome(3))
    assert (results_seen(agent), http.calls) == (["3"], [])


async def test_twenty_runs_share_a_server_through_a_cancel_and_a_close_from_another_task(stdio, opened):
    toolset = opened(stdio)
    first, *others = [await Runner(caller(toolset, HOLD), store="memory").run("Go.").start() for _ in range(20)]
    await until(lambda: len(stdio.calls) == 20)
    await first.cancel("now")
    closing = asyncio.create_task(toolset.close())
    await asyncio.sleep(0)
    stdio.let_go()
    assert [(await run).messages[-2].text for run in others] == ["held"] * 19
    await closing
    assert (len(stdio.lines("pids")), stdio.alive) == (1, [])


def test_one_toolset_serves_several_event_loops(http):
    toolset = http.toolset()

    def run(_):
        Runner(agent := caller(toolset, ADD), store="memory").run_sync("Go.")
        return results_seen(agent)

    assert run(0) == run(1) == ["3"]
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(run, range(6))) == [["3"]] * 6


def test_no_process_outlives_a_loop_that_ends_without_a_close(stdio):
    assert asyncio.run(told(stdio.toolset(), ADD)) == ["3"]
    assert stdio.alive == []


def test_a_server_that_wont_leave_is_killed_even_if_the_loop_ends_while_it_is_stopped(stdio, monkeypatch):
    monkeypatch.setattr("mcp.client.stdio.PROCESS_TERMINATION_TIMEOUT", 0.3)
    mute = ["-c", "read request; echo $$ > pids; cat > /dev/null; echo > closed; exec sleep 60"]

    async def cancel_while_connecting():
        run = asyncio.create_task(told(McpToolset(command="sh", args=mute, cwd=stdio.folder)))
        await until(lambda: stdio.alive)
        run.cancel()
        await until(lambda: stdio.lines("closed"))

    asyncio.run(cancel_while_connecting())
    assert stdio.alive == []


@pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")  # anyio's, as their tasks are cancelled.
def test_a_loop_may_end_at_any_moment_of_connecting(http, monkeypatch):
    monkeypatch.setattr(connection, "STOP_SECONDS", 0.05)
    toolset, runs = http.toolset(), []

    async def leave_after(ticks):
        runs.append(asyncio.create_task(told(toolset)))
        for _ in range(ticks):
            await asyncio.sleep(0)

    for ticks in range(1, 13):
        asyncio.run(leave_after(ticks))
    assert all(run.cancelled() for run in runs)
    runs.clear()
    gc.collect()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"command": "no-such-server --key=hush"}, "no-such-server is unavailable: No such file or directory."),
        ({"command": sys.executable, "args": ["-c", "pass"]}, "Connection closed"),
        ({"command": "sh", "args": ["-c", "cat > /dev/null"], "connect_timeout": 0.1}, "did not answer within 0.1 s"),
    ],
)
async def test_a_server_that_does_not_start_says_why(options, said):
    async with Runner(caller(McpToolset(**options)), store="memory") as runner:
        with pytest.raises(McpUnavailable) as raised:
            await runner.run("Go.")
    assert said in str(raised.value)
    assert connections() == 0


async def test_each_set_of_headers_has_its_own_connection_and_idle_ones_go(serve, opened, monkeypatch):
    async def headers(ctx):
        return {"Authorization": f"Bearer token-{ctx.deps}"}

    shop = serve(sessions=True)
    toolset, users = opened(shop, headers=headers, max_idle=2), ["ann", "bob", "cem", "dee"]
    for user in ["ann", "bob", "ann"]:
        assert await told(toolset, ToolCall("whoami"), deps=user) == [user]
    assert shop.methods.count("initialize") == 2
    seen = await asyncio.gather(*(told(toolset, ToolCall("whoami"), deps=user) for user in users))
    assert seen == [[user] for user in users]
    await until(lambda: connections() == 2)
    monkeypatch.setattr(pool, "IDLE_SECONDS", 0)
    for user in users:
        await told(toolset, deps=user)
    await until(lambda: connections() == 0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"command": "x", "url": "http://127.0.0.1/"},
        {"command": "x", "headers": {"a": "b"}},
        {"command": "x", "args": "--flag"},
        {"command": "x", "env": {"KEY": None}},
        {"command": "x", "confirm": "write_file"},
        {"command": "x", "confirm": lambda: True},
        {"command": "x", "idempotent": "yes"},
        {"command": "x", "timeout": 0},
        {"url": "127.0.0.1/mcp?key=hush"},
        {"url": "http://127.0.0.1/", "headers": {"Authorization": "hush\nhush"}},
        {"url": "http://127.0.0.1/", "headers": {"Authorization: hush": ""}},
    ],
)
def test_mistakes_are_refused_at_once(options):
    with pytest.raises(UsageError) as raised:
        McpToolset(**options)
    assert "hush" not in str(raised.value)
