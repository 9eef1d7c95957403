"""Typed answers from a real model. A small one will do, so the questions are easy."""

from dataclasses import dataclass
from typing import Literal, TypedDict

import pytest
from pydantic import BaseModel, Field

from bide import Runner
from tests.agents import test_teams_live
from tests.agents.test_teams_live import live

pytestmark = test_teams_live.pytestmark


class Person(BaseModel):
    name: str
    age: int = Field(ge=0)


@dataclass
class PersonData:
    name: str
    age: int


class PersonDict(TypedDict):
    name: str
    age: int


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("kind", [Person, PersonData, PersonDict])
async def test_a_model_fills_the_type(kind, stream):
    async with Runner(live("reader", "Extract the person.", output_type=kind), stream=stream) as runner:
        assert (await runner.run("Ada is 36 years old.")).output == kind(name="Ada", age=36)


async def test_a_model_picks_a_label():
    agent = live("rater", "Is the review positive or negative?", output_type=Literal["positive", "negative"])
    async with Runner(agent) as runner:
        assert (await runner.run("I love it. The best kettle ever!")).output == "positive"


async def test_a_model_calls_a_tool_and_then_gives_the_type():
    asked = []

    def get_age(name: str) -> int:
        """Look up a person's age."""
        asked.append(name)
        return 83

    async with Runner(live("clerk", "Call get_age first.", tools=[get_age], output_type=Person)) as runner:
        assert (await runner.run("How old is Ada?")).output == Person(name="Ada", age=83)
    assert asked[0] == "Ada"
