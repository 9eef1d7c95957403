"""The other tests here can fail: each of these breaks the engine on purpose, and sees one of them notice."""

import asyncio
from collections.abc import Callable
from typing import Any

import pytest

from bide import ReplayMismatch, Store
from bide.engine import execution
from bide.engine.execution import Execution
from bide.engine.journal import Journal
from bide.engine.records import Attempted, Read, Record, Wrote
from bide.stores import Batch, RunInfo
from bide.values import encode
from tests.promises.shapes import Call, Node, Op, Stage
from tests.promises.test_lost_owner import check_a_lost_owner_is_fenced_off
from tests.promises.test_random_trees import compare, every_crash

# Random trees catch all these faults too, but each by whichever symptom comes first.
BUYER = Node("model", turns=((Call("async", finish="effect"),),))
CLERK = Node("custom", body=tuple(map(Op, ["read", "set", "append", "step", "update", "ask", "step"])))
TEAM = Node("sequential", (BUYER, CLERK))
GRAPH = Node("graph", stages=(Stage("speaker"), Stage("reader", after=(0,)), Stage("function", after=(1,))))


def crash_at_every_commit(tree: Node = TEAM) -> None:
    assert asyncio.run(compare(tree, 0, [every_crash]))


def never_store(monkeypatch: pytest.MonkeyPatch, is_lost: Callable[[Record], bool]) -> None:
    """The live run still knows these records, so only a resume can tell."""
    monkeypatch.setattr(execution, "encode", lambda records: encode([each for each in records if not is_lost(each)]))


@pytest.mark.parametrize("tree", [TEAM, GRAPH], ids=["agents", "graph"])
def test_the_unbroken_engine_passes(tree: Node) -> None:
    crash_at_every_commit(tree)


async def test_skipping_the_owner_check_is_noticed(store: Store, monkeypatch: pytest.MonkeyPatch) -> None:
    claim, append, successors = store.claim, store.append, list[int]()

    async def noting_the_owner(info: RunInfo, owner: int, batch: Batch) -> None:
        successors.append(owner)
        await claim(info, owner, batch)

    async def as_the_present_owner(info: RunInfo, owner: int, batch: Batch) -> bool:
        return await append(info, successors[-1] if successors else owner, batch)

    monkeypatch.setattr(store, "claim", noting_the_owner)
    monkeypatch.setattr(store, "append", as_the_present_owner)

    with pytest.raises(AssertionError, match="the lost owner had an effect"):
        await check_a_lost_owner_is_fenced_off(store)


@pytest.mark.parametrize("tree", [TEAM, GRAPH], ids=["agents", "graph"])
def test_not_storing_that_an_effect_began_is_noticed(monkeypatch: pytest.MonkeyPatch, tree: Node) -> None:
    never_store(monkeypatch, lambda record: isinstance(record, Attempted))

    with pytest.raises(AssertionError, match="took effect twice"):
        crash_at_every_commit(tree)


def test_asking_the_model_again_on_resume_is_noticed(monkeypatch: pytest.MonkeyPatch) -> None:
    resume = Execution.__init__

    def forgetting_replies(self: Execution, store: Store, info: RunInfo, journal: Journal, position: int) -> None:
        resume(self, store, info, journal, position)
        for step in journal.steps:
            if step.kind == "model" and step.parent and not step.parent.finished:
                step.output = step.ended_before = None

    monkeypatch.setattr(Execution, "__init__", forgetting_replies)

    with pytest.raises(AssertionError, match="had finished, and ran again"):
        crash_at_every_commit()


def test_dropping_a_state_write_is_noticed(monkeypatch: pytest.MonkeyPatch) -> None:
    never_store(monkeypatch, lambda record: isinstance(record, Wrote) and record.key == "count")

    with pytest.raises(AssertionError, match="the stored result differs"):
        crash_at_every_commit()


def test_not_storing_what_was_read_is_noticed(monkeypatch: pytest.MonkeyPatch) -> None:
    never_store(monkeypatch, lambda record: isinstance(record, Read))

    with pytest.raises(ReplayMismatch, match="now asks for"):
        crash_at_every_commit()


def test_applying_replayed_writes_again_is_noticed(monkeypatch: pytest.MonkeyPatch) -> None:
    load = Journal.__init__

    def forgetting_who_wrote(journal: Journal, *args: Any, **options: Any) -> None:
        load(journal, *args, **options)
        journal.writes.clear()

    monkeypatch.setattr(Journal, "__init__", forgetting_who_wrote)

    with pytest.raises(AssertionError, match="the state changed"):
        crash_at_every_commit()
