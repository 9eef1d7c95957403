"""What building or compiling refuses, and what it must not."""

import abc
import dataclasses
import enum
import functools
import json
import operator
import pathlib
import sys
import typing
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence, Sized
from typing import Annotated, Any, Generic, Literal, NamedTuple, NewType, NoReturn, NotRequired, Protocol, TypeVar

import pydantic
import pytest
from typing_extensions import TypeAliasType

from bide import Message, UsageError
from bide.compose import (
    END,
    START,
    Chain,
    Graph,
    InvalidGraph,
    InvalidInput,
    Join,
    Map,
    Passthrough,
    RetryPolicy,
)
from tests.compose.wires import same, typed, wired

T = TypeVar("T")
Number = TypeVar("Number", bound=float)
UserId = NewType("UserId", int)
Json = TypeAliasType("Json", "dict[str, Json] | list[Json] | int")
Pair = TypeAliasType("Pair", tuple[T, T], type_params=(T,))


class Color(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Point:
    x: int
    y: int = 0


@dataclasses.dataclass
class Point3(Point):
    z: int = 0


@dataclasses.dataclass
class Box(Generic[T]):
    item: T


class Span(NamedTuple):
    x: int


class HasX(Protocol):
    x: int


class Shape(abc.ABC):
    @abc.abstractmethod
    def area(self) -> int: ...


class XDict(typing.TypedDict):
    x: int


class XYDict(typing.TypedDict):
    x: int
    y: int


class Postponed(typing.TypedDict):
    x: "int"
    note: "NotRequired[str]"


class Held(typing.TypedDict, Generic[T]):
    item: T


class Tree(typing.TypedDict):
    children: list["Tree"]


class Twig(typing.TypedDict):
    children: list["Twig"]


class Aliased(pydantic.BaseModel):
    across: int = pydantic.Field(alias="x")


class Answer(typing.TypedDict):
    text: str
    whole: Message
    history: list[Message]
    at: XDict


def line(gives: Any, takes: Any) -> Graph:
    return wired("START first second END", first=typed(Any, gives), second=typed(takes))


MISTAKES = {
    "'a' is taken": lambda: wired("", a=same).add_node("a", same),
    "'__end__' is reserved": lambda: Graph("g").add_node(END, same),
    "'__start__' is reserved": lambda: Graph("g").add_node(START, same),
    "'a' → 'b'.* 'b', which is no node": lambda: wired("START a b END", a=same),
    "'c', which is no node": lambda: wired("START END").add_branch(START, same, ["c"]),
    "'d', which is no node": lambda: wired("START END").add_branch("d", same, [END]),
    "two edges 'a' → END": lambda: wired("START a END, a END", a=same),
    "two edges START → END": lambda: wired("START END").add_branch(START, same, [END]),
    "two edges START → 'a'": lambda: wired("", a=same).add_branch(START, same, ["a"]).add_edge(START, "a"),
    "no edge 'a' → START": lambda: wired("a START", a=same),
    "no edge END → 'a'": lambda: wired("END a", a=same),
    "no edge 'b' → START": lambda: wired("", b=same).add_branch("b", same, [START]),
    "joins the names": lambda: Graph("g").add_edge(START, same),
    "'g' has no entry": lambda: wired("a END", a=same),
    "'g' has no exit": lambda: wired("START a", a=same),
    "from START to 'a', 'b'": lambda: wired("START END, a b END", a=same, b=same),
    "from START to 'a', END": lambda: wired("a END, START b", a=same, b=same),
    "'a' has two default routes": lambda: (
        wired("", a=same).add_branch("a", same, [END], default=END).add_branch("a", same, [END], default=END)
    ),
    "after START has no targets": lambda: Graph("g").add_branch(START, same, []),
    "after START needs a function": lambda: Graph("g").add_branch(START, same, "a"),
    "not the name of a node": lambda: Graph("g").add_branch(START, same, [["a"]]),
    "cycle 'a' → 'b' → 'a'.* no branch": lambda: wired("START a b a, b END", a=same, b=same),
    "cycle 'a' → 'a'.* no branch": lambda: wired("START a a", a=same).add_branch("a", same, [END]),
    "'a' gives int, but the branch after it takes str": lambda: wired("START a", a=typed(Any, int)).add_branch(
        "a", typed(str), [END]
    ),
    "'a' gives int, but 'b' takes str": lambda: wired("START a, b END", a=typed(Any, int), b=typed(str)).add_branch(
        "a", same, ["b"]
    ),
    "'through' gives int, but 'b' takes str": lambda: wired(
        "START a through b END", a=typed(Any, int), through=Passthrough(), b=typed(str)
    ),
    "START gives int, but 'a' takes str": lambda: wired("START a END", Graph("g", input_type=int), a=typed(str)),
    "'a' gives int, but END takes str": lambda: wired("START a END", Graph("g", output_type=str), a=typed(Any, int)),
    "'a' gives int, but 'sub' takes str": lambda: wired(
        "START a sub END", a=typed(Any, int), sub=wired("START b END", b=typed(str))
    ),
    r"'a' gives list\[int\], but 'b' takes list\[str\]": lambda: wired(
        "START a b END", a=Map(typed(Any, int)), b=Map(typed(str))
    ),
    "'a' and 'b' meet at END.* only dicts merge": lambda: wired("START a END, START b END", a=typed(Any, int), b=same),
    "'a' can't feed 'b': Point has no field 'z'": lambda: wired(
        "START a b END", a=typed(Any, Point), b=(same, {"input_key": "z"})
    ),
    "'a' can't feed 'b'.* under the key 'x', not 'y'": lambda: wired(
        "START a b END", a=(same, {"output_key": "x"}), b=(same, {"input_key": "y"})
    ),
    "'a' gives str, but the field 'x' of 'b' takes int": lambda: wired(
        "START a b END", a=(typed(Any, str), {"output_key": "x"}), b=typed(Point)
    ),
    "'join' gives dict.* 'b' takes str": lambda: wired("START join b END", join=Join(), b=typed(str)),
    "'a'.* no function, prompt": lambda: wired("", a=3),
    r"'a'.* Write Join\(": lambda: wired("", a=Join),
    "'a'.* nothing fills its parameter 'y'": lambda: wired("", a=lambda x, y: x),
    "'a'.* can't be stored": lambda: wired("", a=typed(Any, list[json.JSONDecoder])),
    "retry policy": lambda: RetryPolicy(wait="1"),
    "retry_if": lambda: RetryPolicy(retry_if=same),
    "max_steps": lambda: wired("START END").compile(max_steps=0),
    "max_concurrency": lambda: wired("START END").compile(max_concurrency=0),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_refused_by_name(message):
    with pytest.raises(InvalidGraph, match=message):
        MISTAKES[message]().compile()


@pytest.mark.parametrize(
    "options",
    [
        {"retry": 1},
        {"retries": -1},
        {"timeout": 0},
        {"timeout": True},
        {"idempotent": "no"},
        {"input_key": 0},
        {"merge": same},
        {"join": list},
        {"include_history": True},
    ],
)
def test_a_wrong_option_is_refused(options):
    with pytest.raises(InvalidGraph, match=f"'a'.*{next(iter(options))}"):
        Graph("g").add_node("a", same, **options)


@pytest.mark.parametrize("name", ["", None, same])
def test_a_name_is_text(name):
    with pytest.raises(UsageError, match="A node's name"):
        Graph("g").add_node(name, same)


@pytest.mark.parametrize(
    ("gives", "takes"),
    [
        (int, str),
        (str, int),
        (None, int),
        (int | None, str | list[int]),
        (Literal["a"], Literal["b"]),
        (Literal["a", 1], Literal["b", 2]),
        (list[int], list[str]),
        (list[int], Sequence[str]),
        (dict[str, list[int]], Mapping[str, list[str]]),
        (Point, Aliased),
        (Point, str),
        (Box[int], Box[str]),
        (XDict, XYDict),
        (XDict, list[int]),
        (Held[str], Held[int]),
        (UserId, str),
        (Annotated[int, "metres"], str),
        (Number, str),
        (Pair[int], tuple[str, str]),
        (int, Sized),
        (Message, int),
        (list[Message], str),
    ],
    ids=lambda _: "",
)
def test_types_that_cannot_match(gives, takes):
    with pytest.raises(InvalidGraph, match=r"'first' gives .*, but 'second' takes"):
        line(gives, takes).compile()


REPLY = Message.assistant("red")
SAME = object()


@pytest.mark.parametrize(
    ("gives", "takes", "value", "received"),
    [
        (int | None, int, 1, SAME),
        (int, typing.Optional[int], 1, SAME),  # noqa: UP045
        (None, int | None, None, SAME),
        (object, int, 1, SAME),
        (int, float, 1, 1.0),
        (bool, float, True, 1.0),
        (str, Literal["a"], "a", SAME),
        (Literal["a", "b"], Literal["b", "c"], "b", SAME),
        (Literal["a", None], str, "a", SAME),
        (Literal["red"], Color, "red", Color.RED),
        (typing.LiteralString, str, "a", SAME),
        (UserId, int, 1, SAME),
        (Annotated[int, {"unhashable": 1}], int, 1, SAME),
        (T, int, 1, SAME),
        (list[int], list[Number], [1], [1.0]),
        (Point3, Point, Point3(1), SAME),
        (Point | Point3, Point3, Point3(1), SAME),
        (Box[int], Box[T], Box(1), SAME),
        (Point, HasX, Point(1), SAME),
        (list[Point], list[HasX] | None, [Point(1)], SAME),
        (HasX | Point, Point, Point(1), SAME),
        (Shape | None, Shape | None, None, SAME),
        (list[int], Sized, [1], SAME),
        (tuple[int, str], tuple[int | str, ...], (1, "a"), SAME),
        (tuple[int, ...], Sequence[int], (1, 2), SAME),
        (Sequence[int], list[int], [1], SAME),
        (list[int], Iterable[int], [1], SAME),
        (Iterable[int], Collection[int], {1}, SAME),
        (dict[str, int], Iterable[str], {"a": 1}, SAME),
        (str, Iterable[str], "ab", SAME),
        (Counter[str], Mapping[str, int], Counter("aab"), {"a": 2, "b": 1}),
        (XDict, Mapping[str, object], {"x": 1}, SAME),
        (XDict, Iterable[str], {"x": 1}, SAME),
        (XYDict, XDict, {"x": 1, "y": 2}, SAME),
        (list[XYDict], list[XDict], [{"x": 1, "y": 2}], SAME),
        (XDict, Postponed, {"x": 1}, SAME),
        (Held[int], Held[T], {"item": 1}, SAME),
        (Tree, Twig, {"children": [{"children": []}]}, SAME),
        (dict, Point, {"x": 1}, Point(1)),
        (XDict, Span, {"x": 1}, Span(1)),
        (XDict, Aliased, {"x": 1}, Aliased(x=1)),
        (dict[str, int], Aliased, {"across": 1}, Aliased(x=1)),
        (Point, XYDict | None, Point(1), {"x": 1, "y": 0}),
        (Point, Mapping[str, int], Point(1), {"x": 1, "y": 0}),
        (Span, XDict, Span(1), {"x": 1}),
        (list[Point], list[XYDict], [Point(1)], [{"x": 1, "y": 0}]),
        (Json, dict[str, Json], {"a": [1]}, SAME),
        (Pair[Point], tuple, (Point(1), Point(2)), SAME),
        (Message, str, REPLY, "red"),
        (Message, Color, REPLY, Color.RED),
        (Message, Sequence[Message], REPLY, [REPLY]),
        (Message, str | list[int], REPLY, "red"),
        (list[Message], list[str], [REPLY], ["red"]),
        (
            dict[str, Message | Span],
            Answer,
            {"text": REPLY, "whole": Message.user("a"), "history": Message.user("b"), "at": Span(1)},
            {"text": "red", "whole": Message.user("a"), "history": [Message.user("b")], "at": {"x": 1}},
        ),
    ],
    ids=lambda _: "",
)
async def test_types_that_match_compile_and_run(gives, takes, value, received):
    got, received = [], value if received is SAME else received
    graph = wired("START first second END", first=typed(Any, gives), second=(got.append, {"input_type": takes}))
    await graph.compile().invoke(value)
    assert got == [received]
    assert type(got[0]) is type(received)


@pytest.mark.skipif(sys.version_info < (3, 12), reason="needs the type statement")
async def test_recursive_and_generic_type_statements():
    names = {"Point": Point}
    exec("type A = list[A] | int\ntype B = list[B] | int\ntype Many[T] = list[T]", names)
    assert await line(names["A"], names["B"]).compile().invoke([[1]]) == [[1]]
    assert await line(names["Many"][Point], list).compile().invoke([Point(1)]) == [Point(1)]
    with pytest.raises(InvalidGraph, match=r"gives Many\[Point\]"):
        line(names["Many"][Point], list[str]).compile()


async def test_types_that_only_might_match_are_checked_in_the_run():
    with pytest.raises(InvalidInput, match=r"'second'.*NoneType.*int"):
        await line(int | None, int).compile().invoke(None)


def test_a_node_may_never_return():
    line(NoReturn, int).compile()


def test_values_that_come_back_together_may_each_have_some_fields():
    graph = wired("START head, x head, y head", head=typed(XYDict), x=typed(Any, XDict), y=typed(Any, dict))
    graph.add_branch("head", same, ["x", "y", END]).compile()


def test_values_that_never_meet_need_not_merge():
    graph = wired("a END, b END", a=typed(Any, int), b=typed(Any, str))
    graph.add_branch(START, same, ["a", "b"]).compile()


async def test_postponed_annotations_of_local_classes():
    @dataclasses.dataclass
    class Node:
        rest: "Node | None"

    class Count(pydantic.BaseModel):
        n: int

    def grow(n: "int") -> "Node":
        return Node(Node(None))

    def measure(node: "Node") -> "list[Count]":
        return [Count(n=1 + bool(node.rest))]

    assert await Chain("c").append(grow).append(measure).compile().invoke(0) == [Count(n=2)]
    with pytest.raises(InvalidGraph, match=r"'measure' gives list\[Count\], but 'grow' takes int"):
        Chain("c").append(measure).append(grow).compile()


def test_local_classes_that_cannot_be_resolved_say_what_to_do():
    class Inner(typing.TypedDict):
        x: int

    @dataclasses.dataclass
    class Outer:
        inner: "Inner"

    with pytest.raises(InvalidGraph, match=r"'second'.*Outer.*module level"):
        line(Any, Outer)


class Scaler:
    def __init__(self, by: int = 2) -> None:
        self.by = by

    def __call__(self, n: int) -> int:
        return n * self.by

    async def method(self, n: int) -> int:
        return n * self.by

    @classmethod
    def of_class(cls, n: int) -> int:
        return n * 2


def scale(by: int, n: int) -> int:
    return n * by


@pytest.mark.parametrize(
    ("node", "input", "output"),
    [
        (Scaler(), 2, 4),
        (Scaler().method, 2, 4),
        (Scaler.of_class, 2, 4),
        (functools.partial(scale, 2), 2, 4),
        (functools.partial(scale, n=2), 2, 4),
        (functools.cache(Scaler.of_class), 2, 4),
        (lambda: 4, 2, 4),
        (lambda *values: values, 2, (2,)),
        (str, 2, "2"),
        (int, "2", 2),
        (float, "2", 2.0),
        (set, [1], {1}),
        (dict, [["a", 1]], {"a": 1}),
        (len, "ab", 2),
        (sum, [1, 2], 3),
        (max, [1, 2], 2),
        (sorted, [2, 1], [1, 2]),
        (str.split, "a b", ["a", "b"]),
        ("{}!".format, "a", "a!"),
        (json.loads, "[1]", [1]),
        (operator.itemgetter("a"), {"a": 1}, 1),
        (pathlib.Path, "a", pathlib.Path("a")),
        (Point, 1, Point(1)),
        (Span, 1, Span(1)),
        (Color, "red", Color.RED),
        (Aliased, 1, Aliased(x=1)),
        (Aliased.model_validate, {"x": 1}, Aliased(x=1)),
    ],
    ids=lambda _: "",
)
async def test_any_callable_is_a_node(node, input, output):
    result = await Chain("c").append(node).compile().invoke(input)
    assert (result, type(result)) == (output, type(output))


@pytest.mark.parametrize("node", [Scaler(), Scaler().method, functools.partial(scale, 2), Point])
def test_the_types_of_any_callable_are_read(node):
    with pytest.raises(InvalidGraph, match="'text' gives str, but 'node' takes int"):
        wired("START text node END", text=str, node=node).compile()
