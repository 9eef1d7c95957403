"""The two other forms of a tool: a written schema with a function, and a subclass."""

import pytest

from bide import Approve, Context, Runner, Tool, ToolCall, UsageError
from tests.support import answer, results_seen, scripted
from tests.tools.support import result_of, spec_of

SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer", "minimum": 1, "default": 3}},
    "required": ["city"],
}


def by_name(city, days):
    return f"{city} {days}"


async def by_keywords(ctx: Context, **arguments):
    return by_name(**arguments) if ctx.call_id else None


def as_dict(arguments, ctx: Context):
    return by_name(**arguments)


async def streaming(city, days):
    yield city
    yield f" {days}"


@pytest.mark.parametrize("fn", [by_name, by_keywords, as_dict, streaming])
async def test_a_written_schema_is_sent_as_it_is_and_its_defaults_are_filled_in(fn):
    weather = Tool.from_schema("weather", "The forecast.", SCHEMA, fn)
    spec = await spec_of(weather)
    assert (spec.name, spec.description, spec.schema) == ("weather", "The forecast.", SCHEMA)
    assert (await result_of(weather, {"city": "Xi'an"})).text == "Xi'an 3"


@pytest.mark.parametrize(
    ("arguments", "told"), [({}, "city"), ({"city": 1}, "city"), ({"city": "Xi'an", "days": 0}, "minimum")]
)
async def test_arguments_are_checked_against_a_written_schema(arguments, told):
    result = await result_of(Tool.from_schema("weather", "", SCHEMA, by_name), arguments)
    assert result.is_error and told in result.text


async def test_an_argument_that_the_function_cannot_take_is_named_to_the_model():
    result = await result_of(Tool.from_schema("weather", "", SCHEMA, by_name), {"city": "Xi'an", "units": "C"})
    assert result.is_error and "units" in result.text


async def test_the_model_cannot_fill_a_parameter_that_the_written_schema_leaves_out():
    tenants = []

    def weather(city, days, tenant="ours"):
        tenants.append(tenant)

    await result_of(Tool.from_schema("weather", "", SCHEMA, weather), {"city": "Xi'an", "tenant": "theirs"})
    assert "theirs" not in tenants


@pytest.mark.parametrize("schema", [{"type": "object", "properties": {"a": {"type": "text"}}}, {"type": "array"}])
def test_a_schema_that_is_invalid_or_no_object_is_refused_at_once(schema):
    with pytest.raises(UsageError, match="'weather'"):
        Tool.from_schema("weather", "", schema, as_dict)


async def test_a_written_schema_can_be_confirmed_and_edited():
    weather = Tool.from_schema("weather", "", SCHEMA, by_name, confirm=lambda args: args["days"] > 2)
    agent = scripted(ToolCall("weather", {"city": "Xi'an"}), "Done.", tools=[weather])
    async with Runner(agent) as runner:
        paused = await runner.run("Go")
        assert paused.interrupts[0].args == {"city": "Xi'an", "days": 3}
        await answer(runner, paused, Approve(args={"city": "Lhasa"}))
    assert results_seen(agent)[0].endswith("Lhasa 3")


class Till(Tool):
    """Takes money."""

    def __init__(self, limit: int = 100) -> None:
        self.total, self.limit = 0, limit

    def confirm(self, args: dict) -> bool:
        return args["amount"] > self.limit

    def run(self, amount: int) -> int:
        self.total += amount
        return self.total


async def test_a_subclass_is_named_after_its_class_and_keeps_state_for_each_instance():
    one, other = Till(), Till()
    spec = await spec_of(one)
    assert (spec.name, spec.description, spec.schema["required"]) == ("Till", "Takes money.", ["amount"])
    assert [(await result_of(till, {"amount": 5})).text for till in (one, one, other)] == ["5", "10", "5"]


class Lambda(Till):
    confirm = lambda args: args["amount"] > 10  # noqa: E731


class Static(Till):
    confirm = staticmethod(lambda args, ctx: args["amount"] > ctx.state["limit"])


@pytest.mark.parametrize("kind", [Till, Lambda, Static])
async def test_a_subclass_decides_on_confirmation_by_a_method_or_a_plain_function(kind):
    till = kind(limit=10)
    agent = scripted([ToolCall(kind.__name__, {"amount": amount}) for amount in (10, 11)], tools=[till])
    paused = await Runner(agent, store="memory").run("Go", state={"limit": 10})
    assert ([interrupt.args for interrupt in paused.interrupts], till.total) == ([{"amount": 11}], 10)


async def test_a_subclass_may_write_its_own_name_description_and_schema():
    class Weather(Tool):
        name, description, schema = "weather", "The forecast.", SCHEMA

        async def run(self, city, days):
            return by_name(city, days)

    spec = await spec_of(Weather())
    assert (spec.name, spec.description, spec.schema) == ("weather", "The forecast.", SCHEMA)
    assert (await result_of(Weather(), {"city": "Xi'an", "days": 1})).text == "Xi'an 1"


def test_a_subclass_needs_a_run_method_and_an_instance():
    class Empty(Tool): ...

    with pytest.raises(UsageError, match="Empty needs a `run`"):
        scripted(tools=[Empty()])
    with pytest.raises(UsageError, match="instance"):
        scripted(tools=[Till])
