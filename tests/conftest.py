import signal
from collections.abc import AsyncIterator
from pathlib import Path

import pytest

from bide.stores import MemoryStore, SQLiteStore, Store

# A shell ignores SIGINT in its background jobs, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _own_default_store(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """No test may touch the checkout's store, or use the developer's model."""
    monkeypatch.setenv("BIDE_STORE", f"sqlite:///{tmp_path}/default.db")
    monkeypatch.delenv("BIDE_MODEL", raising=False)


@pytest.fixture(params=["memory", "sqlite"])
async def store(request: pytest.FixtureRequest, tmp_path: Path) -> AsyncIterator[Store]:
    """Every kind of store. Give it to a new Runner to resume from what is stored alone."""
    opened = MemoryStore() if request.param == "memory" else SQLiteStore(tmp_path / "bide.db")
    yield opened
    await opened.close()
