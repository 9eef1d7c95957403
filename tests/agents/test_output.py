"""`output_type`: a validated object or a typed error, never raw text."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from datetime import date
from typing import Literal, NotRequired, TypedDict

import pydantic
import pytest
from pydantic import BaseModel, Field, SecretStr, field_validator

from bide import (
    Agent,
    Approve,
    IncompleteReply,
    InvalidOutput,
    LoopAgent,
    Message,
    ParallelAgent,
    Reject,
    Runner,
    SequentialAgent,
    Settings,
    ToolCall,
    UnstorableValue,
    UsageError,
    tool,
)
from bide.messages import ServerToolCall, Text
from bide.models import Failover
from bide.testing import ScriptedModel
from bide.tools import exit, exit_loop
from tests.support import answer, custom, events_of, requests_of, results_seen, scripted


class Verdict(BaseModel):
    harmful: bool
    score: int = Field(ge=0, le=10)


@dataclass
class Trip:
    day: date
    stops: list[str]


class Part(TypedDict):
    name: str
    parts: NotRequired["list[Part]"]


class Machine(TypedDict, total=False):
    main: Part | None


GOOD, VERDICT = {"harmful": False, "score": 2}, Verdict(harmful=False, score=2)
NESTED = {"name": "a", "parts": [{"name": "b"}]}


def respond(**arguments):
    return ToolCall("set_model_response", arguments)


def look() -> str:
    return "A cat."


@tool(confirm=True)
def pay() -> str:
    return "Paid."


class Enforcing(ScriptedModel):
    """Its server enforces a schema in this mode, and with tools in that one."""

    def __init__(self, *replies, alone="native", with_tools="native"):
        super().__init__(*replies)
        self.modes = {False: alone, True: with_tools}

    def output_mode(self, schema, with_tools):
        return self.modes[with_tools]


@pytest.mark.parametrize("by_tool", [True, False])
@pytest.mark.parametrize(
    ("kind", "given", "expected"),
    [
        (Verdict, GOOD, VERDICT),
        (Trip, {"day": "2027-03-01", "stops": ["Xi'an"]}, Trip(date(2027, 3, 1), ["Xi'an"])),
        (Part, NESTED, NESTED),
        (Machine, {"main": NESTED}, {"main": NESTED}),
        (list[Verdict], {"response": [GOOD]}, [VERDICT]),
        (Verdict | None, {"response": None}, None),
        (Literal["yes", "no"], {"response": "no"}, "no"),
        (bool, {"response": False}, False),
        (dict[str, int], {"response": {"response": 1}}, {"response": 1}),
    ],
)
async def test_the_answer_is_an_instance_of_the_type_here_and_in_another_process(store, kind, given, expected, by_tool):
    agent = scripted(respond(**given) if by_tool else json.dumps(given), output_type=kind)
    result = await Runner(agent, store=store).run("Go", run_id="r")
    stored = await Runner(agent, store=store).get("r")
    assert result.output == stored.output == expected
    assert type(result.output) is type(stored.output) is type(expected)
    assert requests_of(agent)[0].tools[0].schema["type"] == "object"


async def test_a_typed_dict_is_really_validated_at_every_depth():
    agent = scripted(respond(main={"name": "a", "parts": [{}]}), respond(), output_type=Machine)
    assert (await Runner(agent).run("Go")).output == {}
    assert "main.parts.0.name: Field required" in results_seen(agent)[0]


async def test_a_tool_takes_a_typed_dict_from_the_typing_module():
    def count(part: Part) -> int:
        return len(part["parts"])

    agent = scripted(ToolCall("count", {"part": NESTED}), ToolCall("count", {"part": {}}), "OK", tools=[count])
    await Runner(agent).run("Go")
    assert results_seen(agent)[0] == "1" and "name: Field required" in results_seen(agent)[1]


@pytest.mark.parametrize(
    "text",
    ["```json\n%s\n```", "Here it is:\n```\n%s\n```\nAnything else?", "<think>Hm, {}</think>\n%s", "\n %s\n"],
)
async def test_json_is_found_inside_a_fence_or_after_thinking(text):
    assert (await Runner(scripted(text % json.dumps(GOOD), output_type=Verdict)).run("Go")).output == VERDICT


async def test_what_announced_a_search_is_no_part_of_the_answer():
    reply = [Text("Let me search."), ServerToolCall("web_search"), Text(json.dumps(GOOD))]
    assert (await Runner(scripted(reply, output_type=Verdict)).run("Go")).output == VERDICT


async def test_prose_and_then_the_wrong_shape_are_each_corrected_after_a_tool_call():
    replies = ToolCall("look"), "It is harmless.", '{"harmful": false, "score": 99}', json.dumps(GOOD)
    agent = scripted(*replies, tools=[look], output_type=Verdict, output_key="verdict")
    events = await events_of(run := Runner(agent).run("Go"))
    result = await run

    assert (result.output, result.state) == (VERDICT, {"verdict": GOOD})
    assert "it is not JSON" in requests_of(agent)[2].messages[-1].text
    assert "score: Input should be less than or equal to 10" in requests_of(agent)[3].messages[-1].text
    assert [event.final for event in events if event.type == "message"] == [False, False, False, True]
    assert result.messages[:-1] == requests_of(agent)[3].messages[1:]


@pytest.mark.parametrize("wrong", ["Harmless.", "", respond(harmful="maybe"), ToolCall("set_model_response", "{oops")])
async def test_corrections_run_out_in_a_typed_error_and_a_resume_asks_once_more(store, wrong):
    agent = scripted(wrong, wrong, wrong, respond(**GOOD), output_type=Verdict, output_key="verdict")
    runner = Runner(agent, store=store)
    with pytest.raises(InvalidOutput, match="must answer with Verdict, and 3 answers in a row didn't fit") as caught:
        await runner.run("Go", run_id="r")
    failed = await runner.get("r")
    assert (failed.output, failed.state, failed.usage.output_tokens) == (None, {}, 3)
    assert caught.value.reply.role == "assistant"

    assert (await runner.resume("r")).output == VERDICT
    assert [m.text for m in requests_of(agent)[3].messages] == [m.text for m in requests_of(agent)[2].messages]


async def test_a_correction_survives_a_pause_and_is_sent_once(store):
    agent = scripted("Harmless.", ToolCall("pay"), respond(**GOOD), tools=[pay], output_type=Verdict)
    runner = Runner(agent, store=store)
    assert (await answer(runner, await runner.run("Go"), Approve())).output == VERDICT
    assert requests_of(agent)[2].messages[:-2] == requests_of(agent)[1].messages


async def test_an_answer_beside_a_call_counts_only_if_that_call_went_as_asked(store):
    for decision, score in (Approve(), 2), (Reject("No."), 9):
        replies = [ToolCall("pay"), respond(**GOOD)], respond(harmful=True, score=9)
        runner = Runner(agent := scripted(*replies, tools=[pay], output_type=Verdict), store=store)
        assert (await answer(runner, await runner.run("Go"), decision)).output.score == score
    assert "answer again" in requests_of(agent)[1].messages[-1].text


@pytest.mark.parametrize("mode", ["native", "guided"])
async def test_a_model_that_can_enforce_the_schema_gets_it_in_place_of_the_tool(mode):
    model = Enforcing(ToolCall("look"), json.dumps(GOOD), with_tools=mode)
    agent = Agent("a", model=model, tools=[look], output_type=Verdict, settings=Settings(temperature=0))
    assert (await Runner(agent).run("Go")).output == VERDICT
    for request in model.requests:
        assert [each.name for each in request.tools] == ["look"]
        assert (request.settings.response_schema["required"], request.settings.temperature) == (list(GOOD), 0)
        assert ('"maximum":10' in request.instruction) is (mode == "guided")


async def test_the_last_correction_gives_up_the_tools_so_that_the_server_can_enforce_the_schema():
    model = Enforcing("No.", "No!", json.dumps(GOOD), with_tools="tool")
    assert (await Runner(Agent("a", model=model, tools=[look], output_type=Verdict)).run("Go")).output == VERDICT
    assert [len(request.tools) for request in model.requests] == [2, 2, 0]
    assert [bool(request.settings and request.settings.response_schema) for request in model.requests] == [0, 0, 1]


async def test_a_model_that_must_call_a_tool_answers_through_one():
    agent = Agent("a", model=Enforcing(respond(**GOOD)), output_type=Verdict, settings=Settings(tool_choice="required"))
    assert (await Runner(agent).run("Go")).output == VERDICT
    assert [each.name for each in agent.model.requests[0].tools] == ["set_model_response"]


async def test_a_failover_uses_a_way_that_all_its_models_have():
    first = Enforcing(respond(**GOOD))
    await Runner(Agent("a", model=Failover(first, ScriptedModel()), output_type=Verdict)).run("Go")
    assert [each.name for each in first.requests[0].tools] == ["set_model_response"]


async def test_the_last_turn_asks_for_json_since_no_tool_can_be_called():
    options = {"tools": [look], "output_type": Verdict, "max_turns": 2, "on_max_turns": "answer"}
    agent = scripted(ToolCall("look"), json.dumps(GOOD), **options)
    assert (await Runner(agent).run("Go")).output == VERDICT
    assert '"harmful"' in requests_of(agent)[1].messages[-1].text
    with pytest.raises(InvalidOutput):
        await Runner(scripted(ToolCall("look"), "Harmless.", **options)).run("Go")


async def test_an_answer_by_tool_counts_on_the_last_turn():
    options = {"tools": [look], "output_type": Verdict, "max_turns": 2, "on_max_turns": "answer"}
    agent = scripted(ToolCall("look"), ToolCall("set_model_response", GOOD), **options)
    assert (await Runner(agent).run("Go")).output == VERDICT


@pytest.mark.parametrize("alias", ["alias", "validation_alias", "serialization_alias"])
async def test_a_field_may_have_an_alias(alias, store):
    kind = pydantic.create_model("Risk", risk=(int, pydantic.Field(**{alias: "riskLevel"})))
    [key] = kind.model_json_schema()["properties"]
    runner = Runner(scripted(json.dumps({key: 3}), output_type=kind), store=store)
    result = await runner.run("Go")
    assert result.output.risk == (await runner.get(result.run_id)).output.risk == 3


async def test_json_that_was_cut_off_is_no_answer_even_if_it_parses():
    reply = Message("assistant", (Text("12"),), "length")
    with pytest.raises(IncompleteReply):
        await Runner(scripted(reply, output_type=int)).run("Go")


async def test_a_tool_that_ends_the_agent_must_give_the_type():
    direct = tool(lambda: VERDICT, name="judge", return_directly=True)
    assert (await Runner(scripted(ToolCall("judge"), tools=[direct], output_type=Verdict)).run("Go")).output == VERDICT
    leaving = scripted(ToolCall("exit", {"final_result": json.dumps(GOOD)}), tools=[exit], output_type=Verdict)
    assert (await Runner(leaving).run("Go")).output == VERDICT
    with pytest.raises(InvalidOutput, match="the result of 'look'"):
        await Runner(scripted(ToolCall("look"), tools=[tool(look, return_directly=True)], output_type=Verdict)).run("x")


async def test_a_typed_agent_can_transfer_or_leave_a_loop_without_an_answer():
    helper = scripted("Helped.", name="helper")
    router = scripted(ToolCall("transfer_to_agent", {"agent_name": "helper"}), sub_agents=[helper], output_type=Verdict)
    assert (await Runner(router).run("Go")).output == "Helped."
    critic = scripted(ToolCall("exit_loop"), name="critic", tools=[exit_loop], output_type=Trip, output_key="trip")
    result = await Runner(LoopAgent("loop", [scripted(respond(**GOOD), output_type=Verdict), critic])).run("Go")
    assert (result.output, result.state) == (VERDICT, {})


async def test_the_type_passes_through_workflows_custom_agents_and_tools(store):
    def judge(name):
        return scripted(respond(**GOOD), name=name, description="Judges.", output_type=Verdict)

    async def run(ctx, input):
        outputs = await ctx.run(team)
        ctx.interrupt("Go on?")
        return [type(output).__name__ for output in outputs.values()]

    team = ParallelAgent("team", [judge("a"), SequentialAgent("line", [judge("b")])])
    runner = Runner(custom(run, sub_agents=[team]), store=store)
    assert (await answer(runner, await runner.run("Go"), True)).output == ["Verdict", "Verdict"]
    caller = scripted(ToolCall("c", {"request": "Hm?"}), "OK", tools=[judge("c").as_tool()])
    await Runner(caller).run("Go")
    assert json.loads(results_seen(caller)[0]) == GOOD


async def test_a_validators_message_goes_back_to_the_model():
    class Order(BaseModel):
        sku: str

        @field_validator("sku")
        @classmethod
        def stocked(cls, sku):
            assert sku == "A1", "only A1 is in stock"
            return sku

    agent = scripted(respond(sku="B2"), respond(sku="A1"), output_type=Order)
    assert (await Runner(agent).run("Go")).output.sku == "A1"
    assert "only A1 is in stock" in results_seen(agent)[0]


async def test_an_answer_that_the_store_would_change_is_refused_and_not_blamed_on_the_model():
    class Login(BaseModel):
        password: SecretStr

    with pytest.raises(UnstorableValue, match="Login"):
        await Runner(scripted(respond(password="hunter2"), output_type=Login)).run("Go")


@pytest.mark.parametrize("include_history", [True, False])
@pytest.mark.parametrize("wrong", [respond(score=99), ""])
@pytest.mark.parametrize("right", [respond(**GOOD), json.dumps(GOOD, separators=",:")])
async def test_the_next_agent_reads_the_answer_and_not_how_it_was_asked_for(store, right, wrong, include_history):
    judge = scripted(wrong, right, name="judge", output_type=Verdict)
    clerk = scripted(ToolCall("pay"), "Done.", name="clerk", tools=[pay], include_history=include_history)
    runner = Runner(SequentialAgent("team", [judge, clerk]), store=store)
    await answer(runner, await runner.run("Go"), Approve())
    expected = ["Go"] * include_history + ['For context: [judge] said: {"harmful":false,"score":2}']
    for request in requests_of(clerk):
        assert [message.text for message in request.messages if message.role == "user"] == expected


async def test_a_model_that_may_call_no_tool_is_asked_for_json():
    agent = scripted("Fine.", json.dumps(GOOD), output_type=Verdict, settings=Settings(tool_choice="none"))
    assert (await Runner(agent).run("Go")).output == VERDICT
    last = requests_of(agent)[-1]
    assert '"harmful"' in last.instruction and "set_model_response" not in repr(last)


@pytest.mark.parametrize("kind", [{"type": "object"}, "Undefined", Callable[[], int]])
def test_what_is_no_type_of_data_is_refused_at_once(kind):
    with pytest.raises(UsageError):
        scripted(output_type=kind)


def test_a_type_with_no_json_form_and_a_tool_of_the_reserved_name_are_refused_at_once():
    with pytest.raises(UsageError, match="can't be stored as JSON"):
        scripted(output_type=Runner)
    with pytest.raises(UsageError, match="set_model_response"):
        scripted(tools=[tool(look, name="set_model_response")])
