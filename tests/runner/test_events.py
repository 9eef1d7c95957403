import asyncio
import gc
import json
import weakref
from datetime import UTC, datetime
from typing import get_args

import pytest

from bide import Context, Event, ModelError, Reject, Runner, RunNotFound, ToolCall, tool
from bide.compose import Chain
from bide.events import MessageEvent, Retry, TextDelta, ToolEnd, ToolStart, event_from_json
from bide.messages import Reasoning, Usage
from tests.support import events_of, scripted


def add(a: int, b: int) -> int:
    return a + b


def adder():
    return scripted(ToolCall("add", {"a": 1, "b": 2}, "c1"), "It is 3.", name="adder", tools=[add])


def shop():
    """Between its start and its end after one rejection, it makes every kind of event but a retry."""

    async def count(ctx: Context):
        ctx.state["seen"] = [await ctx.step("add", add, 1, 2)]
        ctx.emit({"day": datetime(2031, 5, 1, tzinfo=UTC), "名": b"\xff"})
        yield "三"

    calls = [ToolCall("count"), ToolCall("add", {"a": 1, "b": 2}), ToolCall("add", "{")]
    clerk = scripted([Reasoning("Hmm."), *calls], "Done.", name="clerk", tools=[count, tool(add, confirm=True)])
    return scripted(ToolCall("transfer_to_agent", {"agent_name": "clerk"}), name="shop", sub_agents=[clerk])


async def whole_story(runner: Runner) -> list[Event]:
    events = await events_of(runner.run("Go", run_id="r", state={"team": "ops"}))
    [question] = (await runner.get("r")).interrupts
    return events + await events_of(runner.resume("r", {question.id: Reject("No")}, by="ann"))


def stored(events):
    return [event for event in events if hasattr(event, "seq")]


async def test_a_tool_round_gives_its_events_in_order(store):
    events = await events_of(Runner(adder(), store=store).run("1 + 2?", run_id="r"))
    assert [event.type for event in events] == [
        *("run_start", "agent_start"),
        *("model_start", "tool_call_delta", "message", "model_end"),
        *("tool_start", "tool_end"),
        *("model_start", "text_delta", "text_delta", "text_delta", "message", "model_end"),
        *("agent_end", "run_end"),
    ]
    assert {(event.run_id, event.agent, event.path) for event in events} == {("r", "adder", ("adder",))}
    assert (events[1].input, events[-2].output, events[-1].status) == ("1 + 2?", "It is 3.", "completed")


async def test_events_can_be_matched_and_cannot_be_changed():
    seen = []
    async for event in Runner(adder(), store="memory").run("Go"):
        match event:
            case TextDelta(text):
                seen.append(text)
            case ToolStart(call=call):
                seen.append(call.arguments)
            case ToolEnd(result=result):
                seen.append((result.call_id, result.text))
            case MessageEvent(message, final):
                seen.append((final, message.finish_reason, message.usage))
        with pytest.raises(AttributeError):
            event.agent = "other"
    assert seen == [
        (False, "tool_calls", Usage(1, 1)),
        {"a": 1, "b": 2},
        ("c1", "3"),
        *("It", " is", " 3."),
        (True, "stop", Usage(3, 1)),
    ]


async def test_the_live_events_of_all_stretches_are_the_stored_ones_and_none_comes_twice(store):
    live = stored(await whole_story(Runner(shop(), store=store)))
    reader = Runner(scripted(), store=store)
    assert [event async for event in reader.events("r")] == live
    assert [event async for event in reader.events("r", after=5)] == live[5:]
    assert [event.seq for event in live] == list(range(1, len(live) + 1))
    assert len({event.id for event in live}) == len(live)
    assert all(event.time.tzinfo for event in live)
    resumed = live[[event.type for event in live].index("run_end") + 1 :]
    assert [event.type for event in resumed[:4]] == ["run_start", "answered", "tool_end", "model_start"]
    assert resumed[0].resumed and (resumed[1].by, resumed[1].answer["reason"]) == ("ann", "No")
    assert resumed[2].path == ("shop", "clerk")


async def events_of_a_note():
    async def note(ctx: Context) -> int:
        await runner.send(ctx.run_id, "psst")
        return await ctx.artifacts.save("note.txt", "hi")

    async with Runner(scripted(ToolCall("note"), "Noted.", tools=[note]), store="memory") as runner:
        return await events_of(runner.run("Go"))


async def test_every_kind_of_event_goes_to_json_and_back():
    events = [*await whole_story(Runner(shop(), store="memory")), Retry("Overloaded", 1, 0.5, path=("shop",))]
    spell = Chain("spell").branch(len, {1: str, 2: lambda text: (yield from text)})
    events += await events_of(Runner(spell.compile()).run("ab"))
    events += await events_of_a_note()
    assert {type(event) for event in events} == set(get_args(Event))
    for event in events:
        assert json.loads(event.to_json())["type"] == event.type
        assert event_from_json(event.to_json()) == event


async def test_an_event_is_in_the_store_with_its_state_change_before_it_is_seen(store):
    reader = Runner(scripted(), store=store)
    async for event in Runner(shop(), store=store).run("Go", run_id="r"):
        if hasattr(event, "seq"):
            assert event in [each async for each in reader.events("r")]
        if event.type == "state_changed":
            assert (await reader.get("r")).state == {event.key: event.value} == {"seen": [3]}


async def test_a_reply_is_stored_before_its_tool_runs_and_a_result_before_the_next_request(store):
    async def last_stored(*_) -> str:
        return " ".join([event.type async for event in runner.events("r")][-3:])

    agent = scripted(ToolCall("look"), last_stored, tools=[tool(lambda: last_stored(), name="look")])
    runner = Runner(agent, store=store)
    result = await runner.run("Go", run_id="r")
    assert [message.text for message in result.messages[2:]] == [
        "message model_end tool_start",
        "tool_start tool_end model_start",
    ]


@pytest.mark.parametrize("form", ["async", "sync"])
async def test_a_custom_event_is_seen_while_its_tool_still_runs(form, store):
    seen, loop = asyncio.Event(), asyncio.get_running_loop()

    async def in_loop(ctx: Context) -> None:
        ctx.emit({"done": 0.5})
        await asyncio.wait_for(seen.wait(), 10)

    def in_thread(ctx: Context) -> None:
        ctx.emit({"done": 0.5})
        asyncio.run_coroutine_threadsafe(seen.wait(), loop).result(10)

    work = tool(in_loop if form == "async" else in_thread, name="work")
    agent = scripted(ToolCall("work"), "Done.", tools=[work], tool_errors="raise")
    async for event in Runner(agent, store=store).run("Go"):
        if event.type == "custom":
            assert event.data == {"done": 0.5}
            seen.set()
    assert seen.is_set()


async def test_a_failure_ends_the_events_and_is_then_raised(store):
    events = []
    with pytest.raises(ModelError, match="Overloaded"):
        async for event in Runner(scripted(ModelError("Overloaded")), store=store).run("Go"):
            events.append(event)
    assert [event.type for event in events[-3:]] == ["model_end", "agent_end", "run_end"]
    assert events[-1].status == "failed" and all("Overloaded" in event.error for event in events[-3:])


async def test_a_reader_that_leaves_early_does_not_stop_the_run_and_nothing_is_kept_for_it(store):
    left = asyncio.Event()

    async def reply(request):
        await left.wait()
        return "Done."

    run = Runner(scripted(reply), store=store).run("Go")
    reader = aiter(run)
    await anext(reader)
    queue = weakref.ref(reader)
    del reader
    gc.collect()
    assert queue() is None
    left.set()
    assert (await run).output == "Done."


async def test_a_reader_that_lags_does_not_hold_the_run_up_and_gets_all_the_text_in_fewer_deltas():
    text = " ".join(map(str, range(40_000)))
    run = Runner(scripted(text), store="memory").run("Go")
    reader = aiter(run)
    await run
    events = [event async for event in reader]
    deltas = [event.text for event in events if event.type == "text_delta"]
    assert "".join(deltas) == text and len(deltas) < 20_000
    assert [event.type for event in events[-5:]] == ["text_delta", "message", "model_end", "agent_end", "run_end"]


async def test_several_readers_see_the_same_and_one_that_comes_late_gets_what_was_stored(store):
    run = Runner(adder(), store=store).run("Go")
    one, other = await asyncio.gather(events_of(run), events_of(run))
    assert one == other and await events_of(run) == stored(one)


async def test_listeners_of_the_runner_and_of_a_run_have_had_every_event_when_it_returns(store):
    of_runner, of_run = [], []

    async def slowly(event):
        await asyncio.sleep(0.001)
        of_run.append(event)

    runner = Runner(scripted("One two.", "Three."), store=store, listeners=[of_runner.append])
    await runner.run("Go", listeners=[slowly])
    assert of_run == of_runner and [event.type for event in of_run].count("text_delta") == 2
    await runner.run("Again")
    assert [[event.type for event in each].count("run_end") for each in (of_runner, of_run)] == [2, 1]


@pytest.mark.parametrize("error", [RuntimeError, asyncio.CancelledError])
async def test_a_listener_that_raises_is_logged_and_disturbs_neither_the_run_nor_its_later_events(error, caplog):
    seen = []

    def listener(event):
        seen.append(event.type)
        if event.type == "tool_start":
            raise error("The audit log is down")

    assert (await Runner(adder(), store="memory", listeners=[listener]).run("Go")).output == "It is 3."
    assert seen[-1] == "run_end" and "The audit log is down" in caplog.text


async def test_a_listener_that_is_stuck_does_not_hold_up_the_work():
    ended = asyncio.Event()

    async def stuck(event):
        await asyncio.wait_for(ended.wait(), 10)
        waited.append(event.type)

    waited = []
    listeners = [stuck, lambda event: event.type == "run_end" and ended.set()]
    await Runner(adder(), store="memory").run("Go", listeners=listeners)
    assert (waited[0], waited[-1]) == ("run_start", "run_end")


async def test_a_caller_can_give_up_on_a_run_whose_listener_never_returns():
    ended, release = asyncio.Event(), asyncio.Event()

    async def stuck(event):
        if event.type == "run_end":
            ended.set()
            await release.wait()

    waiting = asyncio.ensure_future(Runner(adder(), store="memory", listeners=[stuck]).run("Go"))
    await ended.wait()
    waiting.cancel()
    done, _ = await asyncio.wait([waiting], timeout=10)
    release.set()
    await asyncio.wait([waiting])
    assert done


async def test_a_listener_can_answer_a_pause(store):
    results = []

    async def approve(event):
        if event.type == "run_end" and event.status == "paused":
            [question] = (await runner.get(event.run_id)).interrupts
            results.append(await runner.resume(event.run_id, {question.id: True}))

    agent = scripted(ToolCall("add", {"a": 1, "b": 2}), "Done.", tools=[tool(add, confirm=True)])
    runner = Runner(agent, store=store, listeners=[approve])
    await runner.run("Go")
    assert [result.output for result in results] == ["Done."]


async def test_a_listener_that_changes_an_events_data_does_not_change_the_run():
    def redact(event):
        if event.type in ("tool_start", "message"):
            for call in [event.call] if event.type == "tool_start" else event.message.tool_calls:
                call.arguments["a"] = 100

    async with Runner(adder(), listeners=[redact]) as runner:
        result = await runner.run("Go")
    assert (result.messages[1].tool_calls[0].arguments, result.messages[2].text) == ({"a": 1, "b": 2}, "3")


async def test_the_events_of_an_unknown_run_are_an_error(store):
    with pytest.raises(RunNotFound):
        await anext(Runner(scripted(), store=store).events("absent"))
