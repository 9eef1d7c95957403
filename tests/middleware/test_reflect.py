import asyncio
import re

import pytest

from bide import Approve, Reject, Runner, ToolCall, ToolError, tool
from bide.middleware import Reflect, TooManyFailures
from tests.middleware.talk import PAY, crash, pay
from tests.support import Crash, answer, requests_of, results_seen, scripted


async def query(ok: bool = False) -> str:
    """Ask the database."""
    await asyncio.sleep(0)
    if not ok:
        raise RuntimeError("password=hunter2")
    return "rows"


BAD, GOOD = ToolCall("query", {"ok": False}), ToolCall("query", {"ok": True})


def attempts(agent) -> list[str]:
    """For each result its attempt number, "stop", or "" if it has no advice."""
    found = (re.search(r"attempt (\d+) of|(Don't use it again)|$", text) for text in results_seen(agent))
    return [match[1] or "stop" * bool(match[2]) for match in found]


async def test_three_retries_get_advice_then_the_model_is_told_to_stop_and_success_resets(caplog):
    agent = scripted(*[BAD] * 5, GOOD, BAD, ToolCall("no\nsuch" * 99), "ok", tools=[query], middleware=[Reflect()])
    await Runner(agent, store="memory").run("go")
    assert attempts(agent) == ["1", "2", "3", "stop", "stop", "", "1", "1"]
    [result] = requests_of(agent)[1].messages[-1].tool_results
    assert result.is_error and "RuntimeError" in result.text and '{"ok":false}' in result.text
    assert "hunter2" not in str(requests_of(agent)) and "hunter2" in caplog.text


async def test_tool_errors_decides_what_is_shown_and_what_fails_the_run():
    shown = scripted(BAD, "ok", tools=[query], tool_errors="show", middleware=[Reflect()])
    await Runner(shown, store="memory").run("go")
    assert "hunter2" in results_seen(shown)[0]
    with pytest.raises(RuntimeError):
        await Runner(scripted(BAD, tools=[query], tool_errors="raise", middleware=[Reflect()]), store="memory").run(
            "go"
        )


@pytest.mark.parametrize("per", ["run", "app"])
async def test_concurrent_failures_each_count_once_across_a_crash_and_a_pause(store, per):
    agent = scripted([BAD] * 3, crash, [BAD, PAY, BAD], BAD, "ok", tools=[query, pay], middleware=[Reflect(9, per=per)])
    runner = Runner(agent, store=store)
    with pytest.raises(Crash):
        await runner.run("go", run_id="r")
    await answer(runner, await runner.resume("r"), Approve())
    assert sorted(attempts(agent)) == ["", *"123456"] and "hunter2" not in str(requests_of(agent))


@pytest.mark.parametrize(("per", "counts"), [("run", ["1", "1", "", "1"]), ("app", ["1", "2", "", "1"])])
async def test_the_count_is_per_run_or_for_all(store, per, counts):
    agent = scripted(BAD, "ok", BAD, "ok", GOOD, "ok", BAD, "ok", tools=[query], middleware=[Reflect(per=per)])
    for _ in range(4):
        await Runner(agent, store=store).run("go", session_id="s")
    assert attempts(agent) == counts


async def test_waiting_and_rejection_do_not_count(store):
    agent = scripted(BAD, BAD, "ok", tools=[tool(query, confirm=True)], middleware=[Reflect()])
    runner = Runner(agent, store=store)
    await answer(runner, await answer(runner, await runner.run("go"), Reject("no")), Approve())
    assert attempts(agent) == ["", "1"]


async def test_past_the_limit_it_can_fail_the_run_and_a_resume_calls_the_tool_again(store):
    outcomes = [ToolError("down"), ToolError("down"), "up", ToolError("down")]

    async def ping() -> str:
        """Ping."""
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    agent = scripted(*[ToolCall("ping")] * 3, "ok", tools=[ping], middleware=[Reflect(1, on_limit="raise")])
    with pytest.raises(TooManyFailures, match="'ping' failed 2 times"):
        await Runner(agent, store=store).run("go", run_id="r")
    await Runner(agent, store=store).resume("r")
    assert attempts(agent) == ["1", "", "1"]


async def test_a_timeout_after_an_effect_pauses_and_nothing_is_repeated(store):
    effects = []

    @tool(timeout=0.01)
    async def transfer() -> None:
        """Move money."""
        effects.append(1)
        await asyncio.Event().wait()

    agent = scripted(ToolCall("transfer"), tools=[transfer], middleware=[Reflect()])
    [interrupt] = (await Runner(agent, store=store).run("go")).interrupts
    assert (interrupt.kind, effects) == ("unknown_outcome", [1])
