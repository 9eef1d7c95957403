"""Nodes that declare where each field of their input comes from."""

import asyncio
import dataclasses
import datetime
import threading
from collections.abc import AsyncIterator, Sequence
from typing import Any, Literal, TypedDict

import pydantic
import pytest

from bide import tool
from bide.compose import END, START, From, InvalidGraph, InvalidInput, Workflow
from bide.testing import ScriptedModel
from tests.compose.wires import returns, same, typed, yield_turns


class Customer(pydantic.BaseModel):
    full_name: str = pydantic.Field(alias="fullName")
    tags: Sequence[str] = ()

    @property
    def initial(self) -> str:
        return self.full_name[0]


@dataclasses.dataclass
class Order:
    customer: Customer
    total: int = 0
    speed: Literal["slow", "fast"] = "slow"
    due: datetime.date | None = None


class Texts(TypedDict):
    text: str
    order: dict[str, Any]


ORDER = Order(Customer(fullName="Acme", tags=["new"]), 5)


def flow_of(inputs, node=same, source=typed(Any, Order)):  # noqa: B008
    workflow = Workflow("w").add_node("source", source, From(START)).add_node("reader", node, inputs)
    return workflow.set_output(From("reader")).compile()


@pytest.mark.parametrize(
    ("inputs", "received"),
    [
        (From("source"), ORDER),
        (From("source", "total"), 5),
        (From("source", "customer.initial"), "A"),
        (From("source", ("customer", "tags", 0)), "new"),
        (From("source", "total", extract=str), "5"),
        ({"all": From("source"), "n": From(START, "total")}, {"all": ORDER, "n": 5}),
        ({"a.b": From("source", "total"), "a.c": [1], ("d.e",): None}, {"a": {"b": 5, "c": [1]}, "d.e": None}),
        ({}, {}),
        (None, None),
    ],
)
async def test_mappings(inputs, received):
    assert await flow_of(inputs).invoke(ORDER) == received


@pytest.mark.parametrize("key", ["full_name", "fullName"])
async def test_fields_fill_the_declared_type(key):
    inputs = {f"customer.{key}": From("source", "customer.full_name"), "speed": "fast", "due": "2030-01-02"}
    order = await flow_of(inputs, typed(Order, Order)).invoke(ORDER)
    assert order == Order(Customer(fullName="Acme"), 0, "fast", datetime.date(2030, 1, 2))


async def test_a_reply_fills_a_text_field_and_a_record_a_dict():
    workflow = Workflow("w", input_type=Order).add_node("model", ScriptedModel("hello"), From(START, "speed"))
    workflow.add_node("use", typed(Texts), {"text": From("model"), "order": From(START)}).set_output(From("use"))
    assert await workflow.compile().invoke(ORDER) == {"text": "hello", "order": vars(ORDER)}


async def test_fields_are_the_arguments_of_a_tool():
    @tool
    def pay(vendor: str, amount: int, note: str = "") -> str:
        return f"{vendor} {amount}"

    assert await flow_of({"vendor": From("source", "customer.full_name"), "amount": 3}, pay).invoke(ORDER) == "Acme 3"


async def test_constants_are_copied():
    async def grow(input):
        input["list"].append(1)
        return input["list"]

    flow = flow_of({"list": (constant := [])}, grow, same)
    constant.append(0)
    assert [await flow.invoke(None), await flow.invoke(None)] == [[1], [1]]


async def test_the_output_may_be_only_constants():
    workflow = Workflow("w").add_node("work", same).set_output({"order": ORDER})
    assert await workflow.compile().invoke(None) == {"order": ORDER}


async def test_a_missing_key_fails_in_the_run():
    with pytest.raises(InvalidInput, match=r"'reader'.*'source' has no 'a\.b'"):
        await flow_of(From("source", "a.b"), source=same).invoke({"a": {}})


async def test_fields_of_a_stream_are_mapped_chunk_by_chunk():
    first_read = asyncio.Event()

    async def write(_) -> AsyncIterator[dict[str, str]]:
        yield {"text": "a"}
        await first_read.wait()
        yield {"other": "x"}
        yield {"text": "b"}

    async def read(chunks: AsyncIterator[dict]) -> list:
        return [first_read.set() or chunk async for chunk in chunks]

    flow = flow_of({"body": From("source", "text"), "n": 1}, read, write)
    assert await flow.invoke(None) == [{"n": 1}, {"body": "a"}, {"body": "b"}]


async def test_an_order_only_dependency_brings_no_data():
    log = []

    async def slow(_):
        await yield_turns(20)
        log.append("slow")
        return "ignored"

    workflow = Workflow("w").add_node("last", log.append, From(START), after=["slow"]).add_node("slow", slow)
    await workflow.set_output(From("last")).compile().invoke("input")
    assert log == ["slow", "input"]


def with_branch() -> Workflow:
    workflow = Workflow("w").add_node("route", same, From(START, "route"))
    workflow.add_node("a", same, From(START, "n")).add_node("b", same, {"n": From(START, "n"), "by": From("route")})
    return workflow.add_branch("route", same, ["a", "b"])


@pytest.mark.parametrize(("route", "output"), [("a", {"a": 1}), ("b", {"b": {"n": 1, "by": "b"}})])
async def test_a_branch_only_chooses_and_fields_of_skipped_nodes_stay_empty(route, output):
    flow = with_branch().set_output({"a": From("a"), "b": From("b")}).compile()
    assert await flow.invoke({"route": route, "n": 1}) == output


@pytest.mark.parametrize(("data_only", "output"), [(True, {}), (False, {"c": {"n": 1}})])
async def test_a_data_only_dependency_does_not_make_a_node_run(data_only, output):
    workflow = with_branch().add_node("c", same, {"a": From("a"), "n": From(START, "n", data_only=data_only)})
    flow = workflow.set_output({"c": From("c")}, after=["b"]).compile()
    assert await flow.invoke({"route": "b", "n": 1}) == output
    assert await flow.invoke({"route": "a", "n": 1}) == {"c": {"a": 1, "n": 1}}


@pytest.mark.parametrize(("route", "output"), [("check", {"ok": True}), ("send", {})])
async def test_a_target_also_runs_when_another_target_leads_to_it(route, output):
    workflow = Workflow("w").add_node("check", returns(True)).add_node("send", same, {"ok": From("check")})
    flow = workflow.add_branch(START, same, ["check", "send"]).set_output(From("send")).compile()
    assert await flow.invoke(route) == output


def workflow() -> Workflow:
    return Workflow("w").add_node("a", same, From(START))


MISTAKES = {
    "cycle 'b' → 'c' → 'b'": lambda: (
        workflow().add_node("b", same, From("c"), after=["a"]).add_node("c", same, From("b")).set_output(From("c"))
    ),
    "cycle 'a' → 'a'": lambda: workflow().add_branch("a", same, ["a"]).set_output(From("a")),
    "'w' has no output": workflow,
    "Call set_output": lambda: workflow().add_branch("a", same, [END]),
    "set already": lambda: workflow().set_output({"n": 1}).set_output(From("a")),
    "'z', which is no node": lambda: workflow().set_output(From("z")),
    "no edge END → 'b'": lambda: workflow().add_node("b", same, From(END)),
    "'b' takes data only from 'a', but no other path": lambda: (
        workflow().add_node("b", same, From("a", data_only=True), after=[START]).set_output(From("b"))
    ),
    "'x' and 'x.y' of 'reader' overlap": lambda: flow_of({"x.y": From("source"), "x": 1}),
    "'x' and 'x' of 'reader' overlap": lambda: flow_of({"x": From("source"), ("x",): From(START)}),
    "'source' can't feed 'reader': Customer has no field 'age'": lambda: flow_of(From("source", "customer.age")),
    "'source' can't feed 'reader': Order has no field 'sum'": lambda: flow_of(
        {"sum": From("source"), "customer": ORDER.customer}, typed(Order)
    ),
    "'source' gives int, but the field 'customer' of 'reader' takes Customer": lambda: flow_of(
        {"customer": From("source", "total")}, typed(Order)
    ),
    "'source' gives int, but 'reader' takes str": lambda: flow_of(From("source", "total"), typed(str)),
    "'reader' can't take the constant 'sum'": lambda: flow_of({"sum": 1}, typed(Order)),
    "'speed' of 'reader' takes Literal.*, not 'warp'": lambda: flow_of({"speed": "warp"}, typed(Order)),
    "'reader' needs the field 'customer'": lambda: flow_of({"total": 1}, typed(Order)),
    "'reader' takes int, but has no inputs": lambda: flow_of(None, typed(int)),
    "From inside 'x'": lambda: flow_of({"x": [{"y": From("source")}]}),
    "'lock' of 'reader' can't be copied": lambda: flow_of({"lock": threading.Lock()}),
    "inputs of 'reader' are a From": lambda: flow_of("source"),
    "dotted path": lambda: flow_of({"a..b": 1}),
    "From takes the name": lambda: From(same),
    "not async": lambda: From("a", extract=same),
    "'b' can't have merge": lambda: workflow().add_node("b", same, merge=list),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_by_name(message):
    with pytest.raises(InvalidGraph, match=message):
        MISTAKES[message]().compile()
