"""A run that is crashed or cancelled at any commit ends as the unbroken run does.

`BIDE_PROOF_TREES` sets how many trees are crashed at every commit, and `BIDE_PROOF_SEED` picks other trees than the
usual ones, which have seed 0. A tree that fails is shrunk only if a seed is given, since that can take minutes.
`pytest -s` prints how many cases ran, and how many of them used each feature.
"""

import asyncio
import os
import random
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import get_args

import pytest
from hypothesis import HealthCheck, Phase, assume, given, note, seed, settings
from hypothesis import strategies as st

from bide.stores import MemoryStore, SQLiteStore, When
from tests.promises import shapes
from tests.promises.shapes import Call, Node, Op, trees
from tests.promises.trials import Faults, Trial

TREES = int(os.environ.get("BIDE_PROOF_TREES", "15"))
SEED = int(os.environ.get("BIDE_PROOF_SEED", "0"))
MOST_POINTS = 120
Plan = Callable[[int, random.Random], Iterable[Faults]]
"""From the number of points in the unbroken run to the faults of each case."""


def every_crash(points: int, chance: random.Random) -> Iterable[Faults]:
    return ({point: "crash"} for point in range(points))


def some_crashes(points: int, chance: random.Random) -> Iterable[Faults]:
    return ({point: "crash"} for point in chance.sample(range(points), 4))


def each_cancel(points: int, chance: random.Random) -> Iterable[Faults]:
    return ({chance.randrange(points): when} for when in get_args(When))


def two_faults(points: int, chance: random.Random) -> Iterable[Faults]:
    """The second comes soon after the first, while the run is recovering from that."""
    for faults in ("crash", "crash"), ("crash", "crash"), ("crash", "now"), ("safe_point", "crash"):
        first = chance.randrange(points)
        yield dict(zip((first, first + chance.randint(1, 8)), faults, strict=True))


async def play(tree: Node, timing: int, faults: Faults, on_disk: bool) -> Trial:
    if not on_disk:
        return await Trial(tree, MemoryStore(), timing, faults).play()
    with tempfile.TemporaryDirectory() as folder:
        store = SQLiteStore(Path(folder, "bide.db"))
        try:
            return await Trial(tree, store, timing, faults).play()
        finally:
            await store.close()


async def compare(
    tree: Node, timing: int, plans: Iterable[Plan], on_disk: bool = False, wanted: set[str] | None = None
) -> Counter[str]:
    """Returns how many cases had each feature. None is run if the tree is too big, or has no `wanted` feature."""
    unbroken, chance, tally = await play(tree, timing, {}, on_disk), random.Random(timing), Counter[str]()
    if unbroken.points > MOST_POINTS or (wanted and not wanted & unbroken.world.features):
        return tally
    for plan in plans:
        for faults in plan(unbroken.points, chance):
            try:
                trial = await play(tree, timing, faults, on_disk)
                trial.assert_same_as(unbroken)
            except Exception as error:
                error.add_note(f"With the faults {faults}.")
                raise
            # Threads can shift the commits, so that a run ends before the point of its fault.
            tally.update([f"cases with {' then '.join(trial.suffered) or 'no fault'}", *trial.world.features])
    return tally


def prove(
    count: int, *plans: Plan, on_disk: bool = False, batch: int = 0, wanted: set[str] | None = None
) -> Counter[str]:
    tally = Counter[str]()

    @seed(SEED + 1000 * batch)
    @settings(
        max_examples=count,
        phases=[Phase.generate, Phase.shrink] if "BIDE_PROOF_SEED" in os.environ else [Phase.generate],
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(trees(), st.integers(0, 2**16))
    def check(tree: Node, timing: int) -> None:
        note(repr(tree))
        missing = wanted and wanted - set(tally)
        if missing != set():
            cases = asyncio.run(compare(tree, timing, plans, on_disk, missing))
            assume(cases or wanted)
            tally.update(cases, trees=bool(cases))

    check()
    print(*(f"{total:8} {name}" for name, total in sorted(tally.items())), sep="\n")
    return tally


def test_a_crash_before_or_after_any_commit_changes_nothing() -> None:
    assert prove(TREES, every_crash)["cases with crash"] > 5 * TREES


def test_cancels_and_repeated_crashes_change_nothing_in_trees_that_use_every_feature() -> None:
    ops = shapes.READS + shapes.WRITES + shapes.STEPS + shapes.UPDATES + shapes.MAPS + shapes.RUNS + shapes.FAILURES
    tools = ("sync tool", "async tool", "agent tool", "idempotent tool", "failing tool", "several calls")
    endings = ("exit", "exit_loop", "transfer_to_agent")
    answers = ("Approve", "Reject", "Outcome", "Rerun", "answered in part")
    stops = ("paused", "failed", "crashed", "cancelled", "cases with crash then crash")
    nodes = [f"{work} node" for work in shapes.WORKS]
    wiring = ("value branch", "chunk branch", "cycle", "join", "pause before", "pause after", "retry", "poison item")
    unreached = {*nodes, *wiring, *shapes.KINDS, *ops, *tools, *endings, *answers, *stops}
    if unreached := unreached - set(prove(2 * TREES, each_cancel, two_faults)):
        # Which trees a seed gives depends on the version of Hypothesis, so the rare features are searched for.
        assert not unreached - set(prove(500, each_cancel, two_faults, batch=1, wanted=unreached))


def test_the_same_holds_on_sqlite() -> None:
    assert prove(1 + TREES // 4, some_crashes, each_cancel, two_faults, on_disk=True)["crashed"]


def gathering(*agents: Node) -> Node:
    return Node("custom", body=(Op("gather", agents),))


ONCE_BROKEN = {
    "an undeclared agent waits for approval": gathering(Node("model", turns=((Call("async", confirm=True),),))),
    "two gathered agents exit": gathering(
        Node("custom", body=(Op("step"), Op("step")), ending="exit"), Node("custom", body=(Op("step"),), ending="exit")
    ),
    "one gathered agent exits and the other fails": gathering(
        Node("custom", body=(Op("step"),), ending="exit"),
        Node("custom", body=(Op("step"), Op("flaky_code"), Op("step"))),
    ),
    "a branch fails before its sibling has reached a cut-off step": Node(
        "parallel", (Node("custom", body=(Op("flaky_code"),) * 3), Node("custom", body=(Op("idempotent_step"),) * 3))
    ),
}


@pytest.mark.parametrize("name", ONCE_BROKEN)
async def test_the_same_holds_when(name: str) -> None:
    for timing in range(6):
        assert await compare(ONCE_BROKEN[name], timing, [every_crash])
