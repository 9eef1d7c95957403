"""The mistakes that `compile` finds in a graph's wiring and types."""

import graphlib
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from bide.compose.annotations import Path, field_type, name_of
from bide.compose.fitting import can_be_dict, can_fit
from bide.compose.parts import WHOLE, Piece, shown
from bide.compose.plan import Link, Place, Plan
from bide.errors import InvalidGraph


def check(plan: Plan) -> dict[Place, Any]:
    """Returns the type of each node's output, as far as it is known."""
    _check_wiring(plan)
    gives = _output_types(plan)
    certain = _reachable(plan.start, lambda link: not link.conditional)
    for place in plan.places.values():
        bringing = [link for link in place.incoming if link.pieces]
        meeting = [link for link in bringing if link.to is place and not link.conditional and link.source in certain]
        if len(meeting) > 1 and not place.node.merge:
            _check_meeting(place, meeting, gives)
        together = Counter(link.to for link in bringing)  # Those that lead back to it come in another pass.
        for link in bringing:
            for piece in link.pieces:
                _check_piece(link, piece, gives[link.source], together[link.to] == 1)
        for branch in place.branches:
            if not can_fit(gives[place], wanted := branch.condition.takes.annotation, alone=True):
                raise _unfit(place, gives[place], "the branch after it", wanted)
    return gives


def _check_wiring(plan: Plan) -> None:
    if not plan.start.outgoing:
        raise InvalidGraph(f"{plan.name!r} has no entry. Add an edge from START.")
    if not plan.end.incoming:
        raise InvalidGraph(f"{plan.name!r} has no exit. Add an edge to END.")
    reached = _reachable(plan.start, lambda link: True)
    if stranded := [place for place in plan.places.values() if place not in reached]:
        names = ", ".join(shown(place.node.name) for place in stranded[:10])
        raise InvalidGraph(f"Nothing leads from START to {names} in {plan.name!r}. Add an edge, or remove the node.")
    if plan.cycles and (cycle := cycle_among(link for link in plan.links if not link.conditional)):
        raise InvalidGraph(f"The cycle {cycle} in {plan.name!r} has no branch, so it could never end.")


def _output_types(plan: Plan) -> dict[Place, Any]:
    gives = {place: place.node.gives.annotation for place in plan.places.values()}
    for place in _reachable(plan.start, lambda link: True):  # A pass-through gives what it gets.
        node, links = place.node, [link for link in place.incoming if link.pieces]
        if node.work.kind == "passthrough" and gives[place] is Any:
            is_as_given = len(links) == 1 and is_direct(links[0]) and node.takes.annotation is Any
            gives[place] = gives[links[0].source] if is_as_given else node.takes.annotation
    return gives


def is_direct(link: Link) -> bool:
    """Whether its target takes its source's output as it is."""
    return link.pieces == WHOLE and link.target.node.input_key is None and not link.target.node.merge


def _reachable(start: Place, follow: Callable[[Link], bool]) -> dict[Place, None]:
    """The nearest first."""
    found, waiting = {start: None}, [start]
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
        if link.pieces == WHOLE and not can_be_dict(gives[link.source]):
            other = next(each for each in meeting if each is not link)
            raise InvalidGraph(
                f"The outputs of {shown(link.source.node.name)} and {shown(other.source.node.name)} meet at "
                f"{shown(place.node.name)}, but the first is {name_of(gives[link.source])}, and only dicts merge. "
                "Give them an output_key, or put a Join or a node with a merge function there."
            )


def _check_piece(link: Link, piece: Piece, given: Any, is_alone: bool) -> None:
    source, target = link.source, link.target.node
    wanted, put = target.takes.annotation, piece.put
    try:
        given = field_type(given, piece.take, reading=True)
        given = Any if piece.extract else given
        if target.merge:
            return
        if (key := target.input_key) is not None:
            if put[:1] != (key,) and not is_alone:
                return
            if put and put[0] != key:
                raise LookupError(f"its output comes under the key {put[0]!r}, not {key!r}")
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


def _has_field(annotation: Any, path: Path) -> bool:
    try:
        field_type(annotation, path, reading=False)
    except LookupError:
        return False
    return True


def _unfit(source: Place, given: Any, taker: str, wanted: Any) -> InvalidGraph:
    return InvalidGraph(f"{shown(source.node.name)} gives {name_of(given)}, but {taker} takes {name_of(wanted)}.")
