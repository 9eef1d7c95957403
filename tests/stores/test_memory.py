import pytest

from bide import Runner, RunNotFound, ToolCall
from bide.stores import MemoryStore
from bide.tools import ask_user
from tests.support import answer, scripted


async def test_it_keeps_unfinished_runs_and_only_the_latest_finished_ones() -> None:
    agent = scripted(ToolCall("ask_user", {"question": "?"}), *["done"] * 6, tools=[ask_user])
    async with Runner(agent, store=MemoryStore(keep=2)) as runner:
        paused = await runner.run("go", run_id="paused")
        for number in range(5):
            await runner.run("go", run_id=str(number))
        assert [run.run_id for run in await runner.list_runs()] == ["4", "3", "paused"]
        with pytest.raises(RunNotFound):
            await runner.get("0")
        assert (await answer(runner, paused, "yes")).output == "done"


async def test_it_keeps_a_session_whose_approval_is_pending_while_the_talk_goes_on() -> None:
    agent = scripted(ToolCall("ask_user", {"question": "?"}), *["done"] * 4, tools=[ask_user])
    async with Runner(agent, store=MemoryStore(keep=1)) as runner:
        paused = await runner.run("go", session_id="talk")
        await runner.run("more", session_id="talk", if_busy="alongside")
        await runner.run("one")
        await runner.run("another")
        assert (await answer(runner, paused, "yes")).output == "done"
