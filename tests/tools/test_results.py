"""What the model is told of a tool's result or error."""

import asyncio
import enum
import json
import threading
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel, SecretStr

from bide import Agent, Runner, ToolCall, ToolError, tool
from tests.mock_openai import MockOpenAI
from tests.support import events_of, results_seen, scripted
from tests.tools.support import result_of


class Receipt(BaseModel):
    total: Decimal
    day: date
    pin: SecretStr


@dataclass
class Point:
    x: int


class Status(enum.StrEnum):
    PAID = "paid"


class Handle:
    def __str__(self) -> str:
        return "handle 7"


class Unprintable:
    def __str__(self) -> str:
        raise RuntimeError("detached from its session")


def nested(depth: int) -> list:
    value: list = []
    for _ in range(depth):
        value = [value]
    return value


def cycle() -> list:
    value: list = ["loop"]
    value.append(value)
    return value


def returning(value, **options):
    return tool(lambda: value, name="give", **options)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ('a "quoted"\nline\0', 'a "quoted"\nline\0'),
        ('{"a": 1}', '{"a": 1}'),
        ("", ""),
        (None, "null"),
        (False, "false"),
        (10**30, "1" + "0" * 30),
        ({"城市": (1, 2.5)}, '{"城市":[1,2.5]}'),
        ({1: "a"}, '{"1":"a"}'),
        (Point(1), '{"x":1}'),
        (Status.PAID, "paid"),
        (Receipt(total="1.10", day="2031-05-01", pin="1234"), '{"total":"1.10","day":"2031-05-01","pin":"**********"}'),
        ({"file": Handle()}, '{"file":"handle 7"}'),
    ],
)
async def test_text_is_passed_on_as_it_is_and_other_values_as_json(value, text):
    result = await result_of(returning(value))
    assert (result.text, result.is_error) == (text, False)


ODD_RESULTS = {
    "text as bytes": (b"receipt", "receipt"),
    "binary": (b"\xff\x00", "_wA="),
    "nested binary": ({"id": 7, "scan": b"\xff"}, "7"),
    "nan": ({"rate": float("nan")}, "NaN"),
    "infinity": (float("inf"), "Infinity"),
    "surrogate": ("caf\udce9", "caf"),
    "nested surrogate": (["caf\udce9"], "caf"),
    "cycle": (cycle(), "succeeded"),
    "deep": (nested(150), "[[["),
    "very deep": (nested(5000), ""),
    "huge integer": (10**5000, ""),
    "unprintable": ({"id": 7, "row": Unprintable()}, "7"),
}


@pytest.mark.parametrize("directly", [False, True], ids=["to the model", "directly"])
@pytest.mark.parametrize("kind", ODD_RESULTS)
async def test_a_tool_that_has_had_its_effect_succeeds_however_odd_its_result(kind, directly):
    value, part = ODD_RESULTS[kind]
    with MockOpenAI(ToolCall("give"), "Done.") as server:
        agent = Agent("agent", model=server.model(), tools=[returning(value, return_directly=directly)])
        async with Runner(agent) as runner:
            events = await events_of(runner.run("Go", run_id="r"))
            assert (await runner.get("r")).status == "completed"
    [result] = [event.result for event in events if event.type == "tool_end"]
    assert part in result.text and not result.is_error
    assert directly or server.requests[1].messages[-1]["content"] == result.text


async def test_a_long_result_is_cut_for_the_model_and_whole_in_the_store(store):
    whole = "票" * 150_000
    agent = scripted(ToolCall("give"), "Done.", "Again.", tools=[returning(whole)])
    runner = Runner(agent, store=store)
    await runner.run("Go", run_id="r", session_id="s")
    [seen] = results_seen(agent)
    assert seen.count("票") == 100_000 and "cut" in seen and "150000" in seen
    assert (await runner.get("r")).messages[2].text == whole
    await runner.run("More", session_id="s")
    assert results_seen(agent) == [seen]


async def test_a_result_of_exactly_the_limit_is_not_cut():
    assert (await result_of(returning("12345"), max_result_chars=5)).text == "12345"
    assert (await result_of(returning("123456"), max_result_chars=5)).text.startswith("12345\n[")


def raising(error):
    def fail() -> None:
        raise error

    return fail


async def test_a_tool_error_goes_to_the_model_in_full_whatever_the_setting():
    for setting in "type", "show", "raise":
        result = await result_of(raising(ToolError("No such vendor.")), tool_errors=setting)
        assert (result.text, result.is_error) == ("No such vendor.", True)


async def test_of_another_exception_the_model_learns_the_type_and_people_learn_all(caplog):
    agent = scripted(ToolCall("fail"), "Sorry.", tools=[raising(ConnectionError("password hunter2"))])
    events = await events_of(Runner(agent, store="memory").run("Go"))
    [seen] = results_seen(agent)
    [end] = [event for event in events if event.type == "tool_end"]
    assert "ConnectionError" in seen and "hunter2" not in seen
    assert end.result.is_error and "hunter2" in end.error and "hunter2" in caplog.text


async def test_a_validation_error_inside_the_tool_is_not_mistaken_for_bad_arguments():
    def load() -> None:
        Receipt(total="hunter2", day="2031-05-01", pin="1")

    assert (await result_of(load)).text == "Error: the tool failed with ValidationError."


@pytest.mark.parametrize(
    ("error", "told"),
    [
        (ValueError("bad {amount}"), "ValueError: bad {amount}"),
        (OSError("caf\udce9"), "OSError: caf"),
        (ToolError("caf\udce9"), "caf"),
        (StopIteration(), "StopIteration"),
        (TimeoutError("the bank"), "TimeoutError: the bank"),
        (ExceptionGroup("both", [KeyError("a")]), "both"),
        (LookupError(Unprintable()), "LookupError"),
    ],
    ids=lambda value: type(value).__name__,
)
async def test_with_show_the_model_gets_the_message_too(error, told, caplog):
    caplog.set_level("ERROR", "bide")
    result = await result_of(raising(error), tool_errors="show")
    assert result.is_error and told in result.text


async def test_with_raise_the_run_fails_and_resumes_from_that_call_alone(store):
    ran = []

    def log() -> str:
        ran.append("log")
        return "logged"

    def pay() -> str:
        ran.append("pay")
        if ran.count("pay") == 1:
            raise ConnectionError("The bank is down")
        return "paid"

    agent = scripted([ToolCall("log"), ToolCall("pay")], "Done.", tools=[log, pay], tool_errors="raise")
    runner = Runner(agent, store=store)
    with pytest.raises(ConnectionError, match="The bank is down"):
        await runner.run("Go", run_id="r")
    assert (await runner.get("r")).status == "failed"
    assert (await runner.resume("r")).output == "Done."
    assert (sorted(ran), results_seen(agent)) == (["log", "pay", "pay"], ["logged", "paid"])


@pytest.mark.parametrize("form", ["async", "sync"])
async def test_a_streaming_tools_chunks_reach_the_caller_as_they_come_and_the_model_joined(form):
    seen = threading.Event()

    async def in_loop():
        yield "one "
        assert await asyncio.to_thread(seen.wait, 10)
        yield "two"

    def in_thread():
        yield "one "
        assert seen.wait(10)
        yield "two"

    count = tool(in_loop if form == "async" else in_thread, name="count")
    agent = scripted(ToolCall("count", id="c1"), "Done.", tools=[count])
    order = []
    async for event in Runner(agent, store="memory").run("Go"):
        if event.type == "tool_delta":
            seen.set()
            assert (event.call_id, event.name, event.path) == ("c1", "count", ("agent",))
        if event.type in ("tool_start", "tool_delta", "tool_end"):
            order.append(getattr(event, "text", event.type))
    assert order == ["tool_start", "one ", "two", "tool_end"]
    assert results_seen(agent) == ["one two"]


async def test_streamed_values_are_joined_as_a_list_as_they_were_when_yielded():
    async def progress():
        report = {}
        for done in 1, 2:
            report["done"] = done
            yield report

    assert json.loads((await result_of(progress)).text) == [{"done": 1}, {"done": 2}]


async def test_a_stream_that_breaks_gives_an_error_and_not_its_first_half():
    async def count():
        yield "one"
        raise ToolError("Lost count.")

    result = await result_of(count)
    assert (result.text, result.is_error) == ("Lost count.", True)
