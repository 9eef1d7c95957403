"""What passes between nodes comes back as it was, or is refused."""

import dataclasses
import datetime
import decimal
import enum
import fractions
import pathlib
import uuid
import zoneinfo
from collections import Counter, OrderedDict, deque
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypedDict, TypeVar

import msgspec
import pydantic
import pytest

from bide import Approve, Image, Message, OutcomeUnknown, Runner, UnstorableValue
from bide.compose import END, START, Chain, Graph
from tests.compose.wires import returns, same, typed, wired
from tests.support import answer

T = TypeVar("T")


class Level(enum.IntEnum):
    HIGH = 1


@dataclasses.dataclass(frozen=True)
class Point:
    x: int


@dataclasses.dataclass
class Box(Generic[T]):
    item: T


class Span(NamedTuple):
    start: Point


class Invoice(pydantic.BaseModel):
    due: datetime.date = pydantic.Field(alias="dueDate")
    parts: "list[Invoice]" = []


class Tagged(pydantic.BaseModel):
    tags: Sequence[str] = ()


class Login(pydantic.BaseModel):
    password: str = pydantic.Field("", exclude=True)


class Pixel(msgspec.Struct):
    x: int


class Row(TypedDict):
    at: Point
    reply: Message


class Plain:
    pass


def namesake() -> type:
    return dataclasses.make_dataclass("Twin", [("x", int)])


ONE, OTHER = namesake(), namesake()
PARIS = zoneinfo.ZoneInfo("Europe/Paris")
UNDECLARED = [
    [None, True, 0, -0.0, 1.0, 2**80, "", "中\0", [], {}],
    [(), (1, [2, (3,)]), {1, 2}, frozenset({(1, "a")}), set(), {1: "a", (2, 3): {None: 1}}],
    [["tuple", None], {"error": ("zone", 1)}, [(1,), [1]]],
    [b"\xff\0", decimal.Decimal("1.10"), uuid.UUID(int=1), pathlib.Path("a/b")],
    [datetime.date(2030, 1, 2), datetime.time(1, 2), datetime.timedelta(-1, 2, 3), datetime.datetime(2030, 1, 2)],
    datetime.datetime(2030, 10, 27, 2, 30, tzinfo=PARIS, fold=1),
    {"reply": Message.assistant("a"), "asked": [Message.user("b", Image.from_bytes(b"\x89PNG", "image/png"))]},
]
DECLARED = [
    (Level, Level.HIGH),
    (dict[Level, set[Point]], {Level.HIGH: {Point(1), Point(2)}}),
    (Span, Span(Point(1))),
    (Invoice, Invoice(dueDate="2030-01-02", parts=[Invoice(dueDate="2030-01-03")])),
    (list[Tagged], [Tagged(), Tagged(tags=["a"])]),
    (Box, Box({"when": datetime.date(2030, 1, 2), "pair": (1, Box(b"\xff"))})),
    (list[Pixel], [Pixel(1)]),
    (Row, {"at": Point(1), "reply": Message.assistant("a"), "extra": (1,)}),
    (tuple[Box[int], Box[Point]], (Box(1), Box(Point(1)))),
    (list[ONE | OTHER], [OTHER(1), ONE(1)]),
    (tuple[Counter[str], OrderedDict[str, int], deque[Point]], (Counter("aa"), OrderedDict(a=1), deque([Point(1)]))),
    (fractions.Fraction, fractions.Fraction(1, 3)),
]


@pytest.mark.parametrize(("kind", "value"), [*((Any, value) for value in UNDECLARED), *DECLARED], ids=lambda _: "")
async def test_a_value_comes_back_live_and_after_a_resume(kind, value, store):
    seen = []

    def flow():
        chain = Chain("c").append(returns(value), output_type=kind).append(lambda got: seen.append(got) or got)
        return chain.append(same, pause_before=True).compile()

    paused = await Runner(flow(), store=store).run(None)
    result = await answer(Runner(flow(), store=store), paused, Approve())
    stored = await Runner(flow(), store=store).get(paused.run_id)
    for got in (*seen, result.output, stored.output):
        assert (got, repr(got), type(got)) == (value, repr(value), type(value))


def cyclic() -> list:
    (items := []).append(items)
    return items


@pytest.mark.parametrize(
    ("kind", "value", "reason"),
    [
        (Any, Plain(), "Plain"),
        (Any, {"at": [Point(1)]}, "Point, which no annotation"),
        (Any, float("nan"), "nan"),
        (Any, "\ud800", "surrogate"),
        (Any, iter([1]), "list_iterator"),
        (Any, cyclic(), "nested"),
        (Box, Box(Plain()), "Box"),
        (Login, Login(password="secret"), "different value"),
        (int, "many", "doesn't fit int"),
    ],
    ids=lambda _: "",
)
async def test_what_would_not_come_back_is_refused_by_name(kind, value, reason):
    for idempotent, error in (True, UnstorableValue), (False, OutcomeUnknown):
        flow = Chain("c").append(returns(value), "make", output_type=kind, idempotent=idempotent).compile()
        with pytest.raises(error, match=f"'make'.*{reason}"):
            await flow.invoke(None)


async def test_a_branch_or_a_merge_can_name_a_class():
    def route(point: Point) -> str:
        return END

    def first(points: list[Point]) -> int:
        return points[0].x

    graph = wired("START make", make=returns(Point(1))).add_branch("make", route, [END])
    assert await graph.compile().invoke(None) == Point(1)
    graph = wired("START make use END", make=returns(Point(1)), use=(same, {"merge": first}))
    assert await graph.compile().invoke(None) == 1


async def test_a_set_is_stored_in_one_order():
    """Else a pause would ask another question in each process."""
    runner = Runner(Chain("c").append(same, pause_before=True).compile(), store="memory")
    [interrupt] = (await runner.run(set("hgfedcba"))).interrupts
    assert interrupt.args == {"value": list("abcdefgh")}


@pytest.mark.parametrize("kind", [Any, Box[list[int]]])
async def test_a_change_to_a_value_reaches_nobody_else(kind):
    def items(value):
        return value.item if isinstance(value, Box) else value["item"]

    async def change(value):
        items(value).append(0)
        return len(items(value))

    def route(value):
        items(value).clear()
        return ["a", "b"]

    given = {"item": [1]} if kind is Any else Box([1])
    graph = wired("START make, a END, b END", Graph("g", input_type=kind), make=typed(kind, kind))
    graph.add_node("a", change, output_key="a").add_node("b", change, output_key="b")
    graph.add_branch("make", route, ["a", "b"]).add_node("c", change).add_edge(START, "c")
    assert await graph.compile().invoke(given) == {"a": 2, "b": 2}
    assert items(given) == [1]
