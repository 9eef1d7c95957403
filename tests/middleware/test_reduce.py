import re

import pytest

from bide import Approve, Image, Message, Runner, ToolCall, tool
from bide.compose import Chain, RunTools
from bide.middleware import Filesystem, LocalBackend, Reduce, StateBackend
from tests.middleware.talk import FETCH, PAY, crash, fetch, pay
from tests.support import Crash, answer, events_of, requests_of, results_seen, scripted

PAGE = "x" * 400
LONG = "start 🍵" + "茶🍵" * 30_000 + " end"


def path_in(text: str) -> str:
    return re.search(r"results/\S+\.txt", text)[0]


async def whole() -> str:
    """Give it all at once."""
    return LONG


async def streamed():
    """Give it in parts."""
    yield LONG[:30_000]
    yield LONG[30_000:]


def always(request) -> int:
    return 1_000_000


@pytest.mark.parametrize("source", [whole, streamed])
async def test_a_long_result_is_saved_whole_and_the_model_can_read_it(tmp_path, store, source):
    (tmp_path / "files").mkdir()
    backend = LocalBackend(tmp_path / "files")
    agent = scripted(
        ToolCall(source.__name__, id="call_7"),
        crash,
        lambda request: ToolCall("read_file", {"file_path": path_in(request.messages[-1].text)}),
        "ok",
        tools=[source],
        middleware=[Reduce(backend), Filesystem(backend)],
    )
    with pytest.raises(Crash):
        await Runner(agent, store=store).run("go", run_id="r")
    await Runner(agent, store=store).resume("r")
    note, read = results_seen(agent)
    assert f"{len(LONG)} characters" in note and LONG[:1000] in note and note.endswith(LONG[-1000:])
    assert path_in(note).endswith("/call_7.txt") and (backend.root / path_in(note)).read_text() == LONG
    assert "start 🍵" in read and len(note) < 2300


async def test_streamed_chunks_still_reach_the_caller():
    agent = scripted(ToolCall("streamed"), "ok", tools=[streamed], middleware=[Reduce(StateBackend())])
    events = await events_of(Runner(agent, store="memory").run("go"))
    assert "".join(each.text for each in events if each.type == "tool_delta") == LONG


@pytest.mark.parametrize(
    ("size", "cap", "saved"), [(50_000, 100_000, False), (50_001, 100_000, True), (601, 600, True)]
)
async def test_the_limit_is_its_own_or_the_agents_and_the_pointer_is_never_cut(size, cap, saved):
    call = ToolCall("fetch", {"size": size}, id="../../odd id")
    agent = scripted(call, "ok", tools=[fetch], max_result_chars=cap, middleware=[Reduce(StateBackend())])
    state = (await Runner(agent, store="memory").run("go")).state
    [seen] = results_seen(agent)
    assert seen.endswith("x") and (state[f"file:{path_in(seen)}"] if saved else seen) == "x" * size


async def test_data_is_saved_as_json_and_media_stay():
    async def report() -> list:
        """Report."""
        return [LONG, Image.from_url("https://pictures.test/a.png")]

    async def rows() -> list:
        """List."""
        return [{"tea": "茶"}] * 10_000

    agent = scripted(
        [ToolCall("report"), ToolCall("rows")], "ok", tools=[report, rows], middleware=[Reduce(StateBackend())]
    )
    state = (await Runner(agent, store="memory").run("go")).state
    first, second = requests_of(agent)[-1].messages[-2:]
    assert len(first.media) == 1 and state[f"file:{path_in(first.text)}"].startswith(LONG)
    assert state[f"file:{path_in(second.text)}"].startswith('[{"tea":"茶"},')


async def test_what_no_model_reads_stays_whole():
    plugins = [Reduce(StateBackend())]
    agent = scripted(ToolCall("whole"), tools=[tool(whole, return_directly=True)])
    assert (await Runner(agent, store="memory", middleware=plugins).run("go")).output == LONG
    chain = Chain("chain").append(RunTools([whole])).compile()
    result = await Runner(chain, store="memory", middleware=plugins).run(Message.assistant(ToolCall("whole", id="c")))
    assert LONG in str([getattr(each, "text", each) for each in result.output])


async def test_runs_with_the_same_call_ids_have_their_own_files(tmp_path):
    calls = [ToolCall("fetch", {"size": size}, id="call_0") for size in (60_000, 70_000)]
    agent = scripted(calls[0], "ok", calls[1], "ok", tools=[fetch], middleware=[Reduce(LocalBackend(tmp_path))])
    for _ in calls:
        await Runner(agent, store="memory").run("go")
    assert sorted(path.stat().st_size for path in tmp_path.glob("results/*/*")) == [60_000, 70_000]


async def test_old_results_are_cleared_once_and_stay_so_after_a_pause_a_crash_and_in_later_runs(store):
    writes = []

    class Watched(StateBackend):
        def write(self, ctx, path, data):
            writes.append(path)
            super().write(ctx, path, data)

    reduce = Reduce(Watched(), counter=lambda request: 200_000 * (len(request.messages) == 7))
    replies = [FETCH, FETCH], [FETCH, FETCH], crash, PAY, "done", "again"
    agent = scripted(*replies, tools=[fetch, pay], middleware=[reduce])
    runner = Runner(agent, store=store)
    with pytest.raises(Crash):
        await runner.run("go", run_id="r", session_id="s")
    await answer(runner, await runner.resume("r"), Approve())
    state = (await runner.run("more", session_id="s")).state
    assert results_seen(agent) == [*(Reduce.moved_text.format(path=path) for path in writes), PAGE, PAGE, "paid"]
    assert [state[f"file:{path}"] for path in writes] == [PAGE, PAGE]


async def test_clearing_a_preview_keeps_the_whole_file():
    agent = scripted(
        ToolCall("whole"), FETCH, "ok", tools=[whole, fetch], middleware=[Reduce(StateBackend(), counter=always)]
    )
    state = (await Runner(agent, store="memory").run("go")).state
    moved = results_seen(agent)[0]
    assert "moved" in moved and state[f"file:{path_in(moved)}"] == LONG


@pytest.mark.parametrize(
    ("options", "cleared"),
    [({}, 3), ({"exempt": ["fetch"]}, 0), ({"min_freed_tokens": 150}, 2), ({"max_tokens": 1_000_000}, 0)],
)
async def test_tools_can_be_exempt_and_clearing_can_wait_until_it_frees_enough(options, cleared):
    agent = scripted(*[FETCH] * 4, "ok", tools=[fetch], middleware=[Reduce(counter=always, **options)])
    await Runner(agent, store="memory").run("go")
    assert results_seen(agent) == [Reduce.cleared_text] * cleared + [PAGE] * (4 - cleared)
