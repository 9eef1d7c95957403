"""Which node runs next, and on what. It depends on what the nodes pass on, never on when, so a replay finds the same.

A link is open until its source can bring nothing more in this pass. A node runs when each of its links has a token or
is closed, and is skipped if all are closed without one. A cycle goes round once all the links back to its head are
closed, if one of them has a token. Otherwise the links that leave it close.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence

from bide.agents.payloads import Packed
from bide.compose.parts import shown
from bide.compose.plan import Cycle, Link, Place, Plan
from bide.compose.streams import Stream
from bide.errors import TooManySteps

Token = Packed | Stream
Arrivals = list[tuple[Link, Token]]


class Tokens:
    def __init__(self, plan: Plan, start: Callable[[Place, Arrivals], None]) -> None:
        self._plan, self._start = plan, start
        self._open = plan.link_counts.copy()
        self._awaited = plan.link_counts.copy()  # Open, and without a token.
        self._inboxes: defaultdict[Place | Cycle, dict[Link, deque[Token]]] = defaultdict(dict)
        self._closed: set[Link] = set()
        self._resting: set[Place | Cycle] = set()  # Running, or done for this pass.
        self._passes: defaultdict[Cycle, int] = defaultdict(lambda: 1)

    def pass_on(self, source: Place, links: Iterable[Link], token: Token) -> None:
        """Send a node's output along these of its links, and start every node that can then run."""
        self._resting.discard(source)
        changed: list[Place | Cycle] = [source]
        for link in links:
            if link in (inbox := self._inboxes[link.to]):
                inbox[link].append(token)
            else:
                inbox[link] = deque((token,), 1 if link.to is self._plan.end else None)
                self._awaited[link.to.number] -= 1
            changed.append(link.to)
        for each in changed:
            if self._awaited[each.number] or each in self._resting:
                continue
            for link in self._advance(each) if isinstance(each, Place) else self._go_round(each, changed):
                self._closed.add(link)
                self._open[link.to.number] -= 1
                self._awaited[link.to.number] -= link not in self._inboxes[link.to]
                changed.append(link.to)

    def _advance(self, place: Place) -> Sequence[Link]:
        """Start the node if it can run. Returns the links that close."""
        if place is self._plan.end and self._open[place.number]:
            return ()
        inbox = self._inboxes[place]
        while inbox and not self._awaited[place.number]:
            arrivals, wakes = [], False
            for link in sorted(inbox, key=_order) if len(inbox) > 1 else list(inbox):
                arrivals.append((link, inbox[link].popleft()))
                wakes = wakes or link.wakes
                if not inbox[link]:
                    del inbox[link]
                    self._awaited[place.number] += link.to is place and link not in self._closed
            if wakes:
                self._resting.add(place)
                self._start(place, arrivals)
                return ()
        if self._open[place.number]:
            return ()
        self._resting.add(place)
        return place.closes

    def _go_round(self, cycle: Cycle, changed: list[Place | Cycle]) -> Sequence[Link]:
        if self._open[cycle.number]:
            return ()
        if not (inbox := self._inboxes.pop(cycle, None)):
            self._resting.add(cycle)
            return cycle.closes
        # An inner cycle may send several tokens back. Each counts, or they could double in every pass.
        if (passes := self._passes[cycle] + max(map(len, inbox.values()))) > self._plan.max_steps:
            raise TooManySteps(
                f"{shown(min(inbox, key=_order).source.node.name)} sends {self._plan.name!r} back to "
                f"{shown(cycle.head.node.name)} after {self._passes[cycle]} passes of that cycle. "
                "Make its branch leave the cycle, or compile with a higher max_steps and resume."
            )
        self._passes[cycle] = passes
        reopened = [cycle]
        for each in reopened:
            reopened += each.inner
            for link in each.links:
                self._closed.discard(link)
                self._resting.discard(link.to)
                self._open[link.to.number] += 1
                self._awaited[link.to.number] += 1
        self._inboxes[cycle.head] = inbox
        self._resting.discard(cycle.head)
        changed.append(cycle.head)
        return ()


def _order(link: Link) -> int:
    return link.order
