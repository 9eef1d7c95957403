"""The random trees, on the stores that have a server. `BIDE_ALL_STORES` runs more of them."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any

import pytest

from bide.stores import open_store
from tests.promises import test_random_trees as trees
from tests.servers import CHOSEN_SERVERS, SERVERS


@pytest.mark.parametrize("kind", SERVERS)
async def test_crashes_and_cancels_change_nothing(
    kind: str, new_store_url: Callable[..., str], monkeypatch: pytest.MonkeyPatch
) -> None:
    store, tenants = open_store(new_store_url(kind)), itertools.count()

    def empty_store(*arguments: Any) -> Any:
        return store.scoped(str(next(tenants)))

    monkeypatch.setattr(trees, "MemoryStore", empty_store)
    plans = trees.some_crashes, trees.each_cancel, trees.two_faults
    tally = await asyncio.to_thread(trees.prove, trees.TREES if CHOSEN_SERVERS else 2, *plans)
    assert tally["crashed"]
    await store.close()
