"""A compiled graph's wiring: who waits for whom, and which nodes form cycles."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from bide.compose.parts import END, START, WHOLE, Branch, Edge, Node, Piece


@dataclass(slots=True, eq=False)
class Link:
    """An edge in its place. One that leads back to a cycle's head goes `to` that cycle first."""

    source: "Place"
    target: "Place"
    to: "Place | Cycle"
    order: int
    pieces: tuple[Piece, ...]
    conditional: bool
    wakes: bool
    is_plain: bool  # If it comes alone, what it brings is its target's input as it is.


@dataclass(slots=True, eq=False)
class Place:
    """A node in its graph. `closes` are the links that carry nothing more in a pass once it is done."""

    node: Node
    number: int
    branches: Sequence[Branch]
    incoming: list[Link] = field(default_factory=list)
    outgoing: list[Link] = field(default_factory=list)
    unconditional: list[Link] = field(default_factory=list)
    closes: list[Link] = field(default_factory=list)
    decides_early: bool = False  # All its branches read chunks.
    streams_to_node: bool = False
    streams_to_end: bool = False


@dataclass(slots=True, eq=False)
class Cycle:
    """Nodes that can reach each other. Each pass begins at `head`, and opens its `links` and its inner cycles anew."""

    head: Place
    number: int
    links: list[Link] = field(default_factory=list)
    inner: "list[Cycle]" = field(default_factory=list)
    closes: list[Link] = field(default_factory=list)


class Plan:
    """`nodes` has START first and END last."""

    def __init__(
        self,
        name: str,
        nodes: Sequence[Node],
        edges: Iterable[Edge],
        branches: Mapping[str, Sequence[Branch]],
        max_steps: int,
        max_concurrency: int | None,
    ) -> None:
        self.name, self.max_steps, self.max_concurrency = name, max_steps, max_concurrency
        self.places = {
            node.name: Place(node, number, tuple(branches.get(node.name, ()))) for number, node in enumerate(nodes)
        }
        self.start, self.end = self.places[START], self.places[END]
        self.links = [self._link(order, edge) for order, edge in enumerate(edges)]
        self.cycles: list[Cycle] = []
        self._find_cycles()
        self.link_counts = [0] * (len(nodes) + len(self.cycles))
        """How many links lead to each place, then to each cycle."""
        for link in self.links:
            self.link_counts[link.to.number] += 1
        for place in self.places.values():
            _note_readers(place, self.end)

    def _link(self, order: int, edge: Edge) -> Link:
        source, target = self.places[edge.source], self.places[edge.target]
        pieces = edge.pieces
        if pieces == WHOLE and source.node.output_key is not None:
            pieces = (Piece(put=(source.node.output_key,)),)
        elif pieces == WHOLE and target.node.work.kind == "join":
            pieces = (Piece(put=(source.node.name,)),)
        reader = target.node
        is_plain = pieces == WHOLE and not (reader.merge or reader.constants) and reader.input_key is None
        link = Link(source, target, target, order, pieces, edge.conditional, edge.wakes, is_plain)
        source.outgoing.append(link)
        target.incoming.append(link)
        if not edge.conditional:
            source.unconditional.append(link)
        return link

    def _find_cycles(self) -> None:
        """From the outside in: without the links back to its head, a cycle shows its inner ones."""
        placed: set[Link] = set()
        regions: list[tuple[list[Place], Cycle | None]] = [(list(self.places.values()), None)]
        for members, outer in regions:
            inside = set(members)
            for group in _components(members, inside):
                within = set(group)
                leaving = [link for place in group for link in place.outgoing if link not in placed]
                closer: Place | Cycle = group[0]
                if len(group) > 1 or any(link.to is group[0] for link in leaving):
                    closer = cycle = self._cycle(group, within, inside)
                    regions.append((group, cycle))
                    if outer:
                        outer.inner.append(cycle)
                    leaving = [link for link in leaving if link.target not in within]
                closer.closes += leaving
                placed.update(leaving)
                if outer:
                    outer.links += leaving

    def _cycle(self, group: list[Place], within: set[Place], around: set[Place]) -> Cycle:
        group.sort(key=lambda place: place.number)
        entries = [p for p in group if any(link.source in around and link.source not in within for link in p.incoming)]
        # Of several ways in, the head is the one that a branch goes back to.
        looped = [p for p in entries if any(link.conditional and link.source in within for link in p.incoming)]
        cycle = Cycle((looped or entries or group)[0], len(self.places) + len(self.cycles))
        self.cycles.append(cycle)
        for link in cycle.head.incoming:
            if link.source in within:
                link.to = cycle
        return cycle


def _note_readers(place: Place, end: Place) -> None:
    node = place.node
    place.decides_early = bool(place.branches) and all(branch.condition.reads_early for branch in place.branches)
    if node.work.gives_stream and not node.pause_after and (place.decides_early or not place.branches):
        readers = [link.target for link in place.outgoing if link.pieces and link.target.node.reads_early]
        place.streams_to_end = end in readers
        place.streams_to_node = place.decides_early or any(reader is not end for reader in readers)


def _components(members: list[Place], inside: set[Place]) -> Iterator[list[Place]]:
    """The strongly connected components, by Kosaraju's algorithm and without recursion."""
    finished: list[Place] = []
    seen: set[Place] = set()
    for root in members:
        stack = [] if root in seen else [(root, iter(root.outgoing))]
        seen.add(root)
        while stack:
            for link in stack[-1][1]:
                if link.to is link.target and link.target in inside and link.target not in seen:
                    seen.add(link.target)
                    stack.append((link.target, iter(link.target.outgoing)))
                    break
            else:
                finished.append(stack.pop()[0])
    for root in reversed(finished):
        if root in seen:
            seen.remove(root)
            group = [root]
            for place in group:
                for link in place.incoming:
                    if link.to is place and link.source in seen:
                        seen.remove(link.source)
                        group.append(link.source)
            yield group
