"""Rules that hold in both of OpenAI's protocols."""

from typing import Annotated, Any, Literal

import pytest
from pydantic import BaseModel, Field, create_model

from bide.models import OpenAIChat, OpenAIResponses, Settings
from tests.models.openai_support import OPENAI, Posing
from tests.models.support import HI


@pytest.mark.parametrize("protocol", [OpenAIChat, OpenAIResponses])
@pytest.mark.parametrize(
    ("host", "name", "alone", "with_tools"),
    [
        (OPENAI, "gpt-9", "native", "native"),
        (OPENAI, "gpt-4o", "native", "native"),
        (OPENAI, "gpt-4-turbo", "tool", "tool"),
        ("mine.openai.azure.com", "mine", "native", "native"),
        ("api.deepseek.com", "any", "tool", "tool"),
        ("api.groq.com", "any", "tool", "tool"),
        ("dashscope-intl.aliyuncs.com", "any", "tool", "tool"),
        ("local", "any", "guided", "tool"),
    ],
)
def test_the_output_mode_depends_on_the_host(server, protocol, host, name, alone, with_tools):
    model = protocol(name, provider=Posing(server, host))
    assert [model.output_mode({"type": "object"}, tools) for tools in (False, True)] == [alone, with_tools]


async def sent(server, name="any", host=OPENAI, **settings):
    server.add("Done")
    await OpenAIChat(name, provider=Posing(server, host)).generate(HI, settings=Settings(**settings))
    return server.requests[-1].body


@pytest.mark.parametrize(
    ("name", "efforts"),
    [
        ("gpt-4o", [None] * 4),
        ("o3", ["low", "low", "medium", "high"]),
        ("gpt-5-mini", ["minimal", "minimal", "medium", "high"]),
        ("gpt-5.1", ["none", "low", "medium", "high"]),
        ("gpt-5.2", ["none", "low", "medium", "xhigh"]),
        ("gpt-9", ["none", "low", "medium", "xhigh"]),
        ("openai/gpt-oss-20b", ["low", "low", "medium", "high"]),
        ("qwen3", ["none", "low", "medium", "high"]),
    ],
)
async def test_an_effort_becomes_the_nearest_that_the_model_has(server, name, efforts):
    bodies = [await sent(server, name, reasoning_effort=effort) for effort in ("none", "minimal", "medium", "xhigh")]
    assert [body.get("reasoning_effort") for body in bodies] == efforts


async def format_of(server, model, host=OPENAI):
    return (await sent(server, host=host, response_schema=model.model_json_schema()))["response_format"]["json_schema"]


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]


class Home(BaseModel, title="A home!"):
    pet: Cat | Dog = Field(discriminator="kind")
    spare: Cat = Field(description="Another")
    default: Annotated[str, Field(min_length=2)]
    rooms: int = Field(ge=1)
    note: str | None = None


async def test_a_schema_is_made_strict(server):
    format = await format_of(server, Home)
    schema, cat, dog = format["schema"], {"$ref": "#/$defs/Cat"}, {"$ref": "#/$defs/Dog"}
    assert (format["name"], format["strict"]) == ("A_home_", True)
    assert schema["required"] == ["pet", "spare", "default", "rooms", "note"]
    assert [part["additionalProperties"] for part in (schema, *schema["$defs"].values())] == [False] * 3
    assert schema["properties"] == {
        "pet": {"title": "Pet", "anyOf": [cat, dog]},
        "spare": {"description": "Another", "anyOf": [cat]},
        "default": {"title": "Default", "type": "string", "description": '{"minLength":2}'},
        "rooms": {"title": "Rooms", "type": "integer", "minimum": 1},
        "note": {"title": "Note", "anyOf": [{"type": "string"}, {"type": "null"}], "description": '{"default":null}'},
    }


class Tree(BaseModel):
    children: list["Tree"]


async def test_a_type_that_contains_itself_has_an_object_at_its_root(server):
    format = await format_of(server, Tree)
    assert (format["strict"], format["schema"]["type"], format["schema"]["required"]) == (True, "object", ["children"])


@pytest.mark.parametrize("kind", [dict[str, int], Any, list, tuple[int, str], Literal[1, "a"]], ids=str)
async def test_a_schema_that_cannot_be_strict_is_sent_as_it_is(server, kind):
    model = create_model("Loose", value=(kind, ...))
    assert await format_of(server, model) == {"name": "Loose", "schema": model.model_json_schema(), "strict": False}


async def test_a_server_with_a_grammar_gets_the_whole_schema(server):
    assert (await format_of(server, Home, "local"))["schema"] == Home.model_json_schema()
