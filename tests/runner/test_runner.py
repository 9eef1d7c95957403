import asyncio
import contextvars
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import bide
from bide import (
    BideError,
    Context,
    Message,
    ModelError,
    RunExists,
    Runner,
    RunNotFound,
    ToolCall,
    UnstorableValue,
    UsageError,
    tool,
)
from bide.messages import Text, Usage
from tests.mock_openai import MockOpenAI
from tests.support import custom, events_of, requests_of, scripted


def payer():
    return scripted(ToolCall("pay"), "Done.", tools=[tool(lambda: "Paid.", name="pay", confirm=True)])


async def forever(request):
    await asyncio.Event().wait()


async def test_a_run_starts_when_it_is_first_awaited_and_runs_only_once(store):
    agent = scripted("Done.")
    runner = Runner(agent, store=store)
    run = runner.run("Go", run_id="r")
    await asyncio.sleep(0)
    with pytest.raises(RunNotFound):
        await runner.get("r")
    result = await run
    assert result == await run == await runner.get("r")
    assert (result.run_id, result.status, result.output, result.interrupts) == ("r", "completed", "Done.", [])
    assert len(requests_of(agent)) == 1


async def test_start_returns_once_the_start_or_the_answers_are_stored(store):
    agent = scripted(ToolCall("pay"), forever, tools=list(payer().tools.values()))
    reader = Runner(agent, store=store)
    async with Runner(agent, store=store) as runner:
        run = await runner.run("Go", run_id="r", state={"team": "ops"}).start()
        assert (await reader.get("r")).state == {"team": "ops"}
        await runner.resume("r", {(await run).interrupts[0].id: True}, by="ann").start()
        assert [event.by async for event in reader.events("r") if event.type == "answered"] == ["ann"]
        assert (await reader.get("r")).status == "running"
    assert (await reader.get("r")).status == "cancelled"


@pytest.mark.parametrize("begin", [lambda run: run, lambda run: run.start(), events_of], ids=["await", "start", "for"])
async def test_a_run_id_that_exists_is_refused_however_the_run_is_begun(begin, store):
    runner = Runner(scripted("One.", "Two."), store=store)
    first = await runner.run("Go", run_id="r")
    second = runner.run("Again", run_id="r")
    with pytest.raises(RunExists, match="'r'"):
        await begin(second)
    assert await runner.get("r") == first


@pytest.mark.parametrize("session_id", [None, "s"])
async def test_of_requests_sent_at_once_with_one_run_id_one_runs_and_the_rest_learn_that_it_exists(session_id, store):
    runner = Runner(scripted("Done."), store=store)
    runs = [runner.run("Go", run_id="r", session_id=session_id) for _ in range(5)]
    outcomes = await asyncio.gather(*runs, return_exceptions=True)
    assert sorted(type(each).__name__ for each in outcomes) == ["Result", *["RunExists"] * 4]


async def test_cancelling_the_task_that_awaits_a_run_cancels_it_and_it_can_be_resumed(store):
    asked = asyncio.Event()
    runner = Runner(scripted(lambda request: asked.set() or forever(request), "Done."), store=store)
    waiting = asyncio.ensure_future(runner.run("Go", run_id="r"))
    await asked.wait()
    waiting.cancel()
    with pytest.raises(asyncio.CancelledError):
        await waiting
    assert (await runner.get("r")).status == "cancelled"
    assert (await runner.resume("r")).output == "Done."


@pytest.mark.parametrize(
    ("input", "texts"),
    [
        ("你好 {team}", ["你好 {team}"]),
        ([Text("One "), "two"], ["One two"]),
        (Message.user("Hi"), ["Hi"]),
        ([Message.user("Hi"), Message.assistant("Hello"), Message.user("Bye")], ["Hi", "Hello", "Bye"]),
        ({"order": 7}, ['{"order":7}']),
        ("null", ["null"]),
    ],
)
async def test_input_is_text_blocks_messages_or_data(input, texts):
    agent = scripted("Done.")
    await Runner(agent, store="memory").run(input)
    assert [message.text for message in requests_of(agent)[0].messages] == texts


@pytest.mark.parametrize(
    ("options", "error", "named"),
    [
        ({"input": object()}, UnstorableValue, "input"),
        ({"state": {"when": object()}}, UnstorableValue, "when"),
        ({"state": {"user:tier": 1}}, UsageError, "user_id"),
        ({"run_id": ""}, UsageError, "run_id"),
        ({"run_id": 7}, UsageError, "run_id"),
        ({"session_id": "a\0b"}, UsageError, "session_id"),
        ({"if_busy": "wait"}, UsageError, "if_busy"),
    ],
)
async def test_a_bad_request_is_named_and_nothing_is_stored(options, error, named, store):
    runner = Runner(scripted(), store=store)
    with pytest.raises(error, match=named):
        await runner.run(**{"input": "Go", **options})
    assert await runner.list_runs() == []


async def test_the_callers_state_and_a_result_share_nothing_with_the_run(store):
    async def append(ctx, input):
        ctx.state["items"].append(2)

    given, runner = {"items": [1]}, Runner(custom(append), store=store)
    result = await runner.run("Go", run_id="r", state=given)
    result.state["items"].append(3)
    assert (given, (await runner.get("r")).state) == ({"items": [1]}, {"items": [1, 2]})


async def test_deps_come_from_the_call_else_the_runner_and_are_never_stored(tmp_path):
    seen = []

    def look(ctx: Context[str]) -> None:
        seen.append(ctx.deps)
        ctx.interrupt("One?"), ctx.interrupt("Two?")

    async with Runner(scripted(ToolCall("look"), "Done.", tools=[look]), deps="hunter1") as runner:
        [first] = (await runner.run("Go", run_id="r", deps="hunter2")).interrupts
        [second] = (await runner.resume("r", {first.id: "yes-1"})).interrupts
        await runner.resume("r", {second.id: "yes-2"}, deps="")
    written = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert seen == ["hunter2", "hunter1", ""]
    assert b"yes-2" in written and b"hunter" not in written


async def test_usage_is_summed_over_nested_agents():
    inner = scripted(
        Message("assistant", (Text("Fine."),), "stop", Usage(100, 20, 30, 4)), name="inner", description="d"
    )
    outer = scripted(ToolCall("inner", {"request": "Go"}), "Done.", tools=[inner.as_tool()])
    assert (await Runner(outer, store="memory").run("Go")).usage == Usage(100 + 1 + 3, 20 + 1 + 1, 30, 4)


async def test_runs_are_listed_newest_first_and_can_be_narrowed(store):
    await Runner(scripted("Done."), store=store).run("Go", run_id="done", user_id="ann")
    await Runner(payer(), store=store).run("Go", run_id="paused", session_id="s")
    runner = Runner(scripted(ModelError("Overloaded")), store=store)
    with pytest.raises(ModelError):
        await runner.run("Go", run_id="failed", user_id="ann")
    for filters, expected in [
        ({}, ["failed", "paused", "done"]),
        ({"limit": 1}, ["failed"]),
        ({"status": "paused"}, ["paused"]),
        ({"session_id": "s"}, ["paused"]),
        ({"user_id": "ann", "status": "completed"}, ["done"]),
    ]:
        assert [run.run_id for run in await runner.list_runs(**filters)] == expected


@pytest.mark.parametrize(
    ("store", "variable", "file"),
    [
        (None, None, ".bide/bide.db"),
        (None, "sqlite:///chosen.db", "chosen.db"),
        ("sqlite:///data/given.db", "memory", "data/given.db"),
        ("sqlite:///{folder}/absolute.db", None, "absolute.db"),
        ("memory", "sqlite:///chosen.db", None),
    ],
)
async def test_the_store_is_the_one_given_else_the_environments_else_a_local_file(
    store, variable, file, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BIDE_STORE", variable) if variable else monkeypatch.delenv("BIDE_STORE")
    async with Runner(scripted("Done."), store=store and store.format(folder=tmp_path)) as runner:
        await runner.run("Go")
    assert list(tmp_path.rglob("*.db")) == ([tmp_path / file] if file else [])


@pytest.mark.parametrize(
    "options", [{"root": "buyer"}, {"store": "mongo://x"}, {"language": "fr"}, {"listeners": ["log"]}], ids=str
)
def test_a_bad_runner_is_refused_at_once(options):
    with pytest.raises(UsageError):
        Runner(**{"root": scripted(), **options})


def test_every_error_is_a_bide_error():
    errors = [each for each in vars(bide).values() if isinstance(each, type) and issubclass(each, BaseException)]
    assert len(errors) > 10 and all(issubclass(error, BideError) for error in errors)


@pytest.mark.parametrize("store", ["memory", None], ids=["memory", "sqlite"])
def test_a_script_runs_and_resumes_without_async_and_leaves_no_thread(store):
    before = set(threading.enumerate())
    runner = Runner(payer(), store=store)
    [question] = runner.run_sync("Go", run_id="r").interrupts
    with pytest.raises(RunExists):
        runner.run_sync("Go", run_id="r")
    assert runner.resume_sync("r", {question.id: True}, by="ann").output == "Done."
    assert set(threading.enumerate()) <= before


async def test_run_sync_works_inside_a_running_loop_with_the_callers_context():
    tenant = contextvars.ContextVar("tenant")
    tenant.set("acme")
    agent = scripted(
        ToolCall("who"), tools=[tool(lambda: tenant.get(), name="who", confirm=True, return_directly=True)]
    )
    async with Runner(agent) as runner:
        [question] = runner.run_sync("Go", run_id="r").interrupts
        assert runner.resume_sync("r", {question.id: True}).output == "acme"
        assert (await runner.get("r")).status == "completed"


async def test_run_sync_does_not_disturb_a_run_of_the_same_runner_on_the_outer_loop():
    asked, release = asyncio.Event(), asyncio.Event()

    async def slow(request):
        asked.set()
        await release.wait()
        return "Slow."

    async with Runner(scripted(slow, "Quick.")) as runner:
        run = await runner.run("Go").start()
        await asked.wait()
        assert runner.run_sync("Go").output == "Quick."
        assert (await runner.get(run.run_id)).status == "running"
        release.set()
        assert (await run).output == "Slow."


@pytest.mark.parametrize("store", ["memory", None], ids=["memory", "sqlite"])
def test_threads_share_a_runner_and_its_model_while_their_runs_overlap(store):
    both = threading.Barrier(2)

    def meet(word: str) -> str:
        both.wait(10)
        return word

    def reply(request):
        last = request.messages[-1]
        return last["content"] if last["role"] == "tool" else ToolCall("meet", {"word": last["content"]})

    words = [f"w{number}" for number in range(12)]
    with MockOpenAI(default=reply) as server, ThreadPoolExecutor(2) as threads:
        runner = Runner(bide.Agent("echo", model=server.model(), tools=[meet]), store=store)
        assert [result.output for result in threads.map(runner.run_sync, words)] == words


async def test_a_plain_tool_may_call_run_sync_on_another_runner():
    def consult() -> str:
        return Runner(scripted("Inner.")).run_sync("Go").output

    async with Runner(scripted(ToolCall("consult"), tools=[tool(consult, return_directly=True)])) as runner:
        assert (await runner.run("Go")).output == "Inner."
