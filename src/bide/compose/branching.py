"""A branch's choice, which is a step, so that a resumed run takes the same way."""

from collections.abc import Hashable
from typing import Any

from bide.compose.calling import Call, run_beside
from bide.compose.inflow import Inflow
from bide.compose.parts import Branch, shown
from bide.compose.plan import Link, Place
from bide.compose.streams import CLOSED, Stream
from bide.compose.tokens import Token
from bide.engine.scope import Scope
from bide.errors import InvalidRoute
from bide.values import PLAIN

Picks = list[str]


async def decide(place: Place, key: str, token: Token, caller: Call, guessed: Picks | None = None) -> list[Link]:
    """The links that the node's branches pick. `key` is that of the node's step."""

    async def body(scope: Scope) -> Picks:
        return await _picks(place, token, caller, scope) if guessed is None else guessed

    scope = caller.scope.child("branch", f"{key}#branch")
    picks = await run_beside(scope, body, PLAIN)
    if len(links := links_to(place, picks)) < len(picks):
        raise scope.mismatch(f"a branch that can't lead to {', '.join(map(shown, picks))}, as it first did")
    return links


async def guess(place: Place, stream: Stream, caller: Call) -> Picks:
    return await _picks(place, stream, caller, caller.scope)


def links_to(place: Place, picks: Picks) -> list[Link]:
    names = set(picks)
    return [link for link in place.outgoing if link.conditional and link.target.node.name in names]


async def _picks(place: Place, token: Token, caller: Call, scope: Scope) -> Picks:
    picks: dict[str, None] = {}
    for branch in place.branches:
        node = branch.condition
        call = Call(node, scope, caller.visit, caller.packer, Inflow(node, [(None, token)], caller.packer), CLOSED)
        choice = await node.work.run(call)
        routes = sorted(choice, key=repr) if isinstance(choice, set | frozenset) else choice
        for route in routes if isinstance(routes, list | tuple) else [routes]:
            picks |= dict.fromkeys(_targets(branch, route, place.node.name))
    return list(picks)


def _targets(branch: Branch, route: Any, source: str) -> tuple[str, ...]:
    targets = branch.routes.get(route, branch.default) if isinstance(route, Hashable) else None
    if targets is None:
        known = ", ".join(shown(each) if isinstance(each, str) else repr(each) for each in branch.routes)
        raise InvalidRoute(f"The branch after {shown(source)} picked {route!r:.100}, which is none of {known:.500}.")
    return targets
