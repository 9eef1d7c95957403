from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Literal

import jsonschema
import pytest
from pydantic import BaseModel

from bide import Agent, Context, Runner, Tool, ToolCall, UsageError, tool
from tests.mock_openai import MockOpenAI
from tests.tools.support import result_of

if TYPE_CHECKING:
    from decimal import Decimal


class Card(BaseModel):
    kind: Literal["card"]
    number: str


class Wire(BaseModel):
    kind: Literal["wire"]
    iban: str


class Speed(enum.Enum):
    SLOW = "slow"
    FAST = "fast"


class Budget(BaseModel):
    card: Card
    parts: list[Budget] = []


async def test_unions_optional_lists_and_enums_arrive_as_instances():
    got = []

    def pay(method: Card | Wire, speed: Speed, ctx: Context[None], spares: list[Card] | None = None) -> None:
        got.extend([method, speed, spares])

    spare = {"kind": "card", "number": "4"}
    await result_of(pay, {"method": {"kind": "wire", "iban": "X"}, "speed": "fast", "spares": [spare]})
    assert got == [Wire(kind="wire", iban="X"), Speed.FAST, [Card(kind="card", number="4")]]


async def test_the_schema_sent_for_nested_and_self_referring_models_is_valid_and_resolves():
    def plan(budget: Budget) -> str:
        return budget.parts[0].card.number

    card = {"kind": "card", "number": "4"}
    arguments = {"budget": {"card": card, "parts": [{"card": card}]}}
    with MockOpenAI(ToolCall("plan", arguments), "Done.") as server:
        async with Runner(Agent("planner", model=server.model(), tools=[plan]), store="memory") as runner:
            await runner.run("Plan")
    schema = server.requests[0].body["tools"][0]["function"]["parameters"]
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    assert validator.is_valid(arguments)
    assert not validator.is_valid({"budget": {"card": card, "parts": [{"card": {"kind": "card"}}]}})
    assert server.requests[1].messages[-1]["content"] == "4"


async def test_types_defined_beside_a_local_function_or_subclass_are_found():
    class Point(BaseModel):
        x: int

    def first(points: list[Point]) -> int:
        return points[0].x

    class Last(Tool):
        def run(self, points: list[Point]) -> int:
            return points[-1].x

    arguments = {"points": [{"x": 1}, {"x": 2}]}
    assert [(await result_of(given, arguments)).text for given in (first, Last())] == ["1", "2"]


async def test_a_factory_may_return_a_tool_of_its_own_local_type():
    def make() -> Tool:
        class Point(BaseModel):
            x: int

        @tool
        def read(point: Point) -> int:
            return point.x

        return read

    assert (await result_of(make(), {"point": {"x": 1}})).text == "1"


class Search(Tool):
    class Query(BaseModel):
        text: str

    def run(self, query: Query) -> str:
        return query.text


async def test_a_subclass_may_name_a_type_nested_in_itself():
    assert (await result_of(Search(), {"query": {"text": "tea"}})).text == "tea"


async def test_the_return_annotation_need_not_resolve():
    def price() -> Decimal:
        return 5

    assert (await result_of(price)).text == "5"


def test_a_parameter_type_that_cannot_be_found_is_named():
    def pay(amount: Decimal) -> None: ...

    with pytest.raises(UsageError, match=r"'amount'.*Decimal"):
        tool(pay)
