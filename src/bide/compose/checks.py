"""The mistakes that `compile` finds in a graph's wiring and types."""

import graphlib
from collections.abc import Callable, Iterable
from typing import Any

from bide.compose.annotations import can_be_dict, can_fit, field_type, name_of
from bide.compose.parts import WHOLE, Node, Piece, shown
from bide.compose.plan import Link, Place, Plan
from bide.errors import InvalidGraph


def check(plan: Plan) -> dict[Place, Any]:
    """Returns the type of each node's output, as far as it is known."""
    if not plan.start.outgoing:
        raise InvalidGraph(f"{plan.name!r} has no entry. Add an edge from START.")
    if not plan.end.incoming:
        raise InvalidGraph(f"{plan.name!r} has no exit. Add an edge to END.")
    reached = reachable([plan.start], lambda link: True)
    if stranded := [place for place in plan.places.values() if place not in reached]:
        names = ", ".join(shown(place.node.name) for place in stranded[:10])
        raise InvalidGraph(f"Nothing leads from START to {names} in {plan.name!r}. Add an edge, or remove the node.")
    if plan.cycles and (cycle := cycle_among(link for link in plan.links if not link.conditional)):
        raise InvalidGraph(f"The cycle {cycle} in {plan.name!r} has no branch, so it could never end.")
    certain = reachable([plan.start], lambda link: not link.conditional)
    gives = {place: declared(place.node)[1] for place in plan.places.values()}
    for place in reached:  # A pass-through gives what it gets.
        if place.node.work.kind == "passthrough" and gives[place] is Any and place.node.input_key is None:
            sources = [gives[link.source] if link.pieces is WHOLE else Any for link in place.incoming]
            gives[place] = sources[0] if len(sources) == 1 and not place.node.merge else Any
    for place in reached:
        meeting = [
            link
            for link in place.incoming
            if link.pieces and link.to is place and not link.conditional and link.source in certain
        ]
        if len(meeting) > 1 and not place.node.merge:
            _check_meeting(place, meeting, gives)
        is_alone = sum(link.to is place for link in place.incoming) == 1
        for link in place.incoming:
            for piece in link.pieces:
                _check_piece(link, piece, gives[link.source], is_alone)
        for branch in place.branches:
            if not can_fit(gives[place], wanted := branch.condition.takes.annotation, alone=True):
                raise _unfit(place, gives[place], "the branch after it", wanted)
    return gives


def declared(node: Node) -> tuple[Any, Any]:
    """The types of a node's input and output."""
    work = node.work
    return getattr(work, "declared_takes", node.takes.annotation), getattr(
        work, "declared_gives", node.gives.annotation
    )


def reachable(sources: Iterable[Place], follow: Callable[[Link], bool]) -> dict[Place, None]:
    """The sources and all that they lead to, the nearest first."""
    found = dict.fromkeys(sources)
    waiting = list(found)
    for place in waiting:
        for link in place.outgoing:
            if link.target not in found and follow(link):
                found[link.target] = None
                waiting.append(link.target)
    return found


def cycle_among(links: Iterable[Link]) -> str:
    sorter = graphlib.TopologicalSorter[str]()
    for link in links:
        sorter.add(link.target.node.name, link.source.node.name)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        return f"{' → '.join(map(shown, error.args[1])):.500}"
    return ""


def _check_meeting(place: Place, meeting: list[Link], gives: dict[Place, Any]) -> None:
    """These links all bring a value, so those must be dicts, unless a function reads them as one stream."""
    if place.node.work.kind == "function" and place.node.work.takes_stream:
        return
    for link in meeting:
        if link.pieces is WHOLE and not can_be_dict(gives[link.source]):
            other = next(each for each in meeting if each is not link)
            raise InvalidGraph(
                f"The outputs of {shown(link.source.node.name)} and {shown(other.source.node.name)} meet at "
                f"{shown(place.node.name)}, but the first is {name_of(gives[link.source])}, and only dicts merge. "
                "Give them an output_key, or put a Join or a node with a merge function there."
            )


def _check_piece(link: Link, piece: Piece, given: Any, is_alone: bool) -> None:
    source, target = link.source, link.target.node
    wanted, put = declared(target)[0], piece.put
    try:
        given = field_type(given, piece.take, reading=True)
        given = Any if piece.extract else given
        if target.merge:
            return
        if (key := target.input_key) is not None:
            if put[:1] != (key,) and (put or not is_alone):
                return
            given, put = (given, put[1:]) if put else (field_type(given, (key,), reading=True), put)
        # A key that a graph's edge adds may well be one that this node doesn't use.
        if put and target.constants is None and not _has_field(wanted, put) and can_fit(dict, wanted):
            return
        wanted = field_type(wanted, put, reading=False)
    except LookupError as error:
        raise InvalidGraph(f"{shown(source.node.name)} can't feed {shown(target.name)}: {error.args[0]}.") from None
    if not can_fit(given, wanted, alone=is_alone or bool(put)):
        field = f"the field {'.'.join(map(str, put))!r} of " if put else ""
        raise _unfit(source, given, f"{field}{shown(target.name)}", wanted)


def _has_field(annotation: Any, path: Any) -> bool:
    try:
        field_type(annotation, path, reading=False)
    except LookupError:
        return False
    return True


def _unfit(source: Place, given: Any, taker: str, wanted: Any) -> InvalidGraph:
    return InvalidGraph(f"{shown(source.node.name)} gives {name_of(given)}, but {taker} takes {name_of(wanted)}.")
