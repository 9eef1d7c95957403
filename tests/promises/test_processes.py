"""Real processes on one store, which are killed or race each other."""

import asyncio
import itertools
import random
import signal
import sys
from collections import Counter
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import pytest

from bide import Result, Runner, RunNotFound
from bide.events import ToolEnd
from tests.promises.worker import RUN_ID, Ledger, build, finish
from tests.servers import CHOSEN_SERVERS
from tests.support import assert_valid

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
Process = asyncio.subprocess.Process
SetUp = Callable[..., Path]


class Workers:
    def __init__(self) -> None:
        self.started: list[Process] = []

    async def start(self, *arguments: object) -> Process:
        """Returns once the process is about to make its first write."""
        command = sys.executable, "-m", "tests.promises.worker", *map(str, arguments)
        pipe, checkout = asyncio.subprocess.PIPE, Path(__file__).parents[2]
        self.started.append(
            process := await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, cwd=checkout)
        )
        assert await asyncio.wait_for(process.stdout.readline(), 60) == b"ready\n"
        return process


@pytest.fixture
async def workers() -> AsyncIterator[Workers]:
    yield (workers := Workers())
    for process in workers.started:
        if process.returncode is None:
            process.kill()
        await process.communicate()


async def outcomes(*processes: Process) -> list[str]:
    """Let them all go at once."""
    outputs = await asyncio.wait_for(asyncio.gather(*(process.communicate(b"\n") for process in processes)), 60)
    return [output.decode().strip() for output, _ in outputs]


@pytest.fixture(params=["sqlite", *CHOSEN_SERVERS])
def set_up(request: pytest.FixtureRequest, new_store_url: Callable[..., str]) -> SetUp:
    """Gives a folder an empty store."""

    def set_up(folder: Path, **options: object) -> Path:
        folder.mkdir(exist_ok=True)
        (folder / "url").write_text(new_store_url(request.param, **options))
        return folder

    return set_up


def runner_in(folder: Path, agent: str) -> Runner:
    return Runner(build(agent, Ledger(folder)), store=(folder / "url").read_text())


async def status_after_kill(runner: Runner) -> str:
    """On one machine a dead owner is noticed at once, and on a server once its lease has run out."""
    async with asyncio.timeout(60):
        while (status := (await runner.get(RUN_ID)).status) == "running" and not runner.store.is_local:
            await asyncio.sleep(0.02)
    return status


async def finished_in(folder: Path, agent: str) -> Result:
    async with runner_in(folder, agent) as runner:
        await finish(runner, Ledger(folder))
        return await runner.get(RUN_ID)


async def test_a_run_killed_at_random_moments_has_each_effect_exactly_once(
    workers: Workers, set_up: SetUp, tmp_path: Path
) -> None:
    unbroken = await finished_in(set_up(tmp_path / "unbroken"), "office")
    effects = Ledger(tmp_path / "unbroken").read()
    chance, ledger, statuses = random.Random(0), Ledger(tmp_path), set[str]()

    async with runner_in(set_up(tmp_path, lease=0.4), "office") as runner, asyncio.timeout(300):
        while (done := len(ledger.read())) < len(effects):
            process = await workers.start(tmp_path, "office", "finish")
            process.stdin.write(b"\n")
            # Counting effects first keeps the number of kills about the same on a fast machine and a slow one.
            wanted = min(done + chance.randint(1, 6), len(effects))
            while len(ledger.read()) < wanted:
                assert process.returncode is None
                await asyncio.sleep(0.001)
            await asyncio.sleep(chance.uniform(0, 0.005))
            process.kill()
            assert await process.wait() == -signal.SIGKILL
            statuses.add(await status_after_kill(runner))
    result = await finished_in(tmp_path, "office")

    assert statuses - {"paused", "completed"} == {"crashed"}
    assert len(set(effects)) == 61
    assert sorted(ledger.read()) == sorted(set(effects))
    assert (result.output, result.messages) == (unbroken.output, unbroken.messages)
    assert sorted(result.state["shipped"]) == sorted(f"parcel{number}" for number in range(20))


async def test_a_kill_before_or_after_any_write_repeats_only_a_cut_off_idempotent_call(
    workers: Workers, set_up: SetUp, tmp_path: Path
) -> None:
    unbroken = await finished_in(set_up(tmp_path / "unbroken"), "three_tools")
    doubts, repeats = set[tuple[str, bool]](), 0

    for point in itertools.count(1):
        folder = set_up(tmp_path / str(point), lease=0.4)
        process, ledger = await workers.start(folder, "three_tools", "die_at", point), Ledger(folder)
        if await outcomes(process) == ["completed"]:
            break
        assert process.returncode == -signal.SIGKILL
        before = ledger.read()
        async with runner_in(folder, "three_tools") as runner:
            status = await status_after_kill(runner)
            recorded = [event.call.id async for event in runner.events(RUN_ID) if isinstance(event, ToolEnd)]
            if status != "completed":
                assert status == "crashed"
                for interrupt in (await runner.resume(RUN_ID)).interrupts:
                    assert (interrupt.kind, ledger.read()) == ("unknown_outcome", before)
                    doubts.add((interrupt.call_id, interrupt.call_id in before))

        assert (await finished_in(folder, "three_tools")).messages == unbroken.messages
        repeated = "second" in before and "second" not in recorded
        assert ledger.read() == ["first", "second", *["second"] * repeated, "third"]
        repeats += repeated

    assert doubts == {("first", False), ("first", True), ("third", False), ("third", True)}
    assert repeats == 1


async def test_a_kill_before_the_first_write_leaves_no_run(workers: Workers, set_up: SetUp, tmp_path: Path) -> None:
    process = await workers.start(set_up(tmp_path), "three_tools", "finish")
    process.kill()
    await process.wait()

    async with runner_in(tmp_path, "three_tools") as runner:
        with pytest.raises(RunNotFound):
            await runner.get(RUN_ID)
    assert (await finished_in(tmp_path, "three_tools")).output == "did first, did second, did third"
    assert Ledger(tmp_path).read() == ["first", "second", "third"]


async def test_of_eight_processes_that_answer_one_pause_at_once_one_wins(
    workers: Workers, set_up: SetUp, tmp_path: Path
) -> None:
    async with runner_in(set_up(tmp_path), "payer") as runner:
        [interrupt] = (await runner.run("Go.", run_id=RUN_ID)).interrupts
        rivals = await asyncio.gather(*(workers.start(tmp_path, "payer", "approve", interrupt.id) for _ in range(8)))

        assert Counter(await outcomes(*rivals)) == {"completed": 1, "RunBusy": 7}
        assert Ledger(tmp_path).read() == ["payment"]
        assert [event.type async for event in runner.events(RUN_ID)].count("answered") == 1


@pytest.mark.parametrize("earlier", [[], ["Hello."]], ids=["new session", "old session"])
async def test_of_two_processes_that_start_a_turn_at_once_one_gets_a_conflict(
    workers: Workers, set_up: SetUp, tmp_path: Path, earlier: list[str]
) -> None:
    async with runner_in(set_up(tmp_path), "three_tools") as runner:
        for text in earlier:
            await runner.run(text, session_id="chat")
        texts = ["From the left.", "From the right."]
        ends = await outcomes(
            *await asyncio.gather(*(workers.start(tmp_path, "three_tools", "talk", t) for t in texts))
        )
        assert sorted(ends) == ["SessionBusy", "completed"]

        await runner.run("And now?", session_id="chat")
        messages = (await runner.get_session("chat")).messages

    said = [*earlier, texts[ends.index("completed")], "And now?"]
    assert [message.text for message in messages if message.role == "user"] == said
    assert [message.role for message in messages] == ["user", *["assistant", "tool"] * 3, "assistant"] * len(said)
    assert Ledger(tmp_path).read() == ["first", "second", "third"] * len(said)
    assert_valid(messages)
