"""Images, audio, video and files on their way through a run."""

import random
from dataclasses import dataclass
from pathlib import Path

import pytest

from bide import Approve, Audio, File, Image, LoopAgent, Message, Runner, SequentialAgent, ToolCall, UsageError, tool
from bide.errors import ContextOverflow, ModelError, UnsupportedContent
from bide.events import event_from_json
from bide.messages import Reasoning
from tests.support import answer, custom, events_of, requests_of, results_seen, scripted

PHOTO = Image.from_bytes(b"\x89PNG\r\n\x1a\n" + random.Random(0).randbytes(300_000), name="cat.png")
SONG = Audio.from_url("https://example.com/song.mp3")
NOTES = File.from_bytes(b"a,b\n1,2\n", name="notes.csv")


async def stored_copies(store, session_id):
    size = sum(len(batch) for turn in await store.load_session(session_id) for batch in turn.batches)
    return round(size / (len(PHOTO.data) * 4 / 3))


@pytest.mark.parametrize("input", [PHOTO, [PHOTO], ["Look:", PHOTO], [Message.user("Look:", PHOTO)]])
async def test_media_in_the_input_reach_the_model(input):
    await Runner(agent := scripted("A cat.")).run(input)
    [message] = requests_of(agent)[0].messages
    assert (message.role, message.media) == ("user", [PHOTO])


@pytest.mark.parametrize("input", [[PHOTO, b"more"], PHOTO.data[:20], ["Look:", Path("cat.png")]])
async def test_bare_bytes_and_paths_are_refused_with_advice(input):
    with pytest.raises(UsageError, match="from_bytes"):
        await Runner(scripted()).run(input)


def picky(request):
    if any(message.media for message in request.messages):
        raise UnsupportedContent("No media.")
    if any(len(message.text) > 1000 for message in request.messages):
        raise ContextOverflow("Too long.")
    return "Fine."


@pytest.mark.parametrize("in_tool", [False, True])
@pytest.mark.parametrize(("content", "rest"), [(["Hear:", SONG], "Hear:\n[audio song.mp3]"), ("x" * 2000, "x" * 500)])
async def test_a_refused_request_does_not_spoil_its_session(store, content, rest, in_tool):
    fetch = tool(lambda: content, name="fetch")
    runner = Runner(agent := scripted(*[ToolCall("fetch")] * in_tool, picky, picky, tools=[fetch]), store=store)
    with pytest.raises(ModelError):
        await runner.run("Go" if in_tool else content, session_id="s", run_id="first")
    assert (await runner.run("Never mind.", session_id="s")).output == "Fine."
    shown = requests_of(agent)[-1].messages[-2].text
    assert shown.startswith(rest) and "left out" in shown
    assert "left out" not in (await runner.get("first")).messages[-1].text


async def test_media_stay_in_the_session_after_an_error_that_they_did_not_cause():
    def busy(request):
        raise ModelError("Busy.", status=503)

    runner = Runner(agent := scripted(busy, "A cat."))
    with pytest.raises(ModelError):
        await runner.run(PHOTO, session_id="s")
    await runner.run("Try again.", session_id="s")
    assert requests_of(agent)[-1].messages[0].media == [PHOTO]


@dataclass
class Report:
    title: str
    charts: list


@pytest.mark.parametrize(
    ("returned", "text", "media"),
    [
        (PHOTO, "[image cat.png]", [PHOTO]),
        (["Two:", SONG, NOTES], "Two:\n[audio song.mp3]\n[file notes.csv]", [SONG, NOTES]),
        ({"n": 1, "photo": PHOTO}, '{"n":1,"photo":"[image cat.png]"}', [PHOTO]),
        (Report("Q3", [PHOTO]), '{"title":"Q3","charts":["[image cat.png]"]}', [PHOTO]),
        ({"photo": PHOTO, "raw": b"\xff"}, '{"photo": "[image cat.png]", "raw": "_w=="}', [PHOTO]),
        (["a", "b"], '["a","b"]', []),
    ],
)
async def test_media_anywhere_in_a_result_reach_the_model_also_after_a_resume(store, returned, text, media):
    tools = [tool(lambda: returned, name="fetch"), tool(lambda: "OK", name="go", confirm=True)]
    runner = Runner(agent := scripted(ToolCall("fetch"), ToolCall("go"), "Done.", tools=tools), store=store)
    await answer(runner, await runner.run("Go"), Approve())
    assert results_seen(agent)[0] == text
    assert [request.messages[2].media for request in requests_of(agent)[1:]] == [media, media]


async def test_a_streaming_tool_may_yield_media_and_its_events_convert_to_json_and_back():
    async def film():
        yield "Frame: "
        yield PHOTO

    agent = scripted(ToolCall("film"), "Done.", tools=[film])
    events = await events_of(Runner(agent).run("Go"))
    result = requests_of(agent)[1].messages[-1]
    assert (result.text, result.media) == ("Frame: [image cat.png]", [PHOTO])
    assert [event_from_json(event.to_json()) for event in events] == events


async def test_another_agent_sees_the_media_but_not_the_reasoning_or_signatures():
    signed = Image(PHOTO.media_type, PHOTO.data, name=PHOTO.name, provider="p", opaque="signature")
    painter = scripted(ToolCall("fetch"), [Reasoning("Hm"), signed], name="p", tools=[tool(lambda: SONG, name="fetch")])
    critic, glancer = scripted("Nice.", name="critic"), scripted("Nice.", name="glancer", include_history=False)
    await Runner(SequentialAgent("team", [painter, critic])).run("Paint")
    seen = requests_of(critic)[0].messages
    assert {message.role for message in seen} == {"user"} and "Hm" not in repr(seen)
    assert [medium for message in seen for medium in message.media] == [SONG, PHOTO]
    await Runner(SequentialAgent("team", [scripted([signed], name="p"), glancer])).run("Paint")
    assert [message.media for message in requests_of(glancer)[0].messages] == [[PHOTO]]


async def test_an_image_is_stored_once_however_many_turns_and_rounds_see_it(store):
    agent = scripted(*["Still a cat."] * 30)
    runner = Runner(LoopAgent("loop", [agent], 3), store=store)
    for turn in range(10):
        await runner.run("And now?" if turn else ["Look:", PHOTO], session_id="s")
    assert [request.messages[0].media for request in requests_of(agent)] == [[PHOTO]] * 30
    assert await stored_copies(store, "s") == 1


async def test_an_image_that_steps_hand_on_is_stored_once_across_a_pause_and_a_pruning(store):
    def again() -> Image:
        return PHOTO

    async def run(ctx, input):
        for _ in range(3):
            await ctx.run(viewer, ["Look:", await ctx.step("again", again)])
            ctx.interrupt("Go on?")

    viewer = scripted(*[ToolCall("again"), "A cat."] * 3, tools=[again])
    runner = Runner(custom(run), store=store)
    result = await runner.run(PHOTO, session_id="s")
    while result.interrupts:
        result = await answer(runner, result, True)
    assert [medium for message in result.messages for medium in message.media] == [PHOTO] * 7
    assert await stored_copies(store, "s") == 1
    await runner.prune()
    assert (await runner.get_session("s")).messages == result.messages
    assert await stored_copies(store, "s") == 1


async def test_a_value_that_only_looks_like_stored_media_comes_back_as_it_was(store):
    blob = "A" * 5000
    state = {"a": {"data": blob}, "b": {"data": blob}, "c": f'"data":\t"{"0" * 64}"', "d": {'x"data': blob}}
    await Runner(scripted("OK"), store=store).run("Go", run_id="r", state=state)
    assert (await Runner(scripted(), store=store).get("r")).state == state
