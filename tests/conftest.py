import secrets
import signal
from collections.abc import AsyncIterator, Callable, Generator
from pathlib import Path

import pytest

from bide.stores import Store, open_store
from tests.servers import CHOSEN_SERVERS, SERVERS, postgres, redis  # noqa: F401

# A shell ignores SIGINT in its background jobs, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport() -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """pytest-xdist can't carry captured output with a lone surrogate to its main process."""
    report = yield
    report.sections = [(title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections]
    return report


@pytest.fixture(autouse=True)
def _own_default_store(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    """No test may touch the checkout's store, or use the developer's model."""
    monkeypatch.setenv("BIDE_STORE", f"sqlite:///{tmp_path}/default.db")
    monkeypatch.delenv("BIDE_MODEL", raising=False)


@pytest.fixture
def new_store_url(request: pytest.FixtureRequest, tmp_path: Path) -> Callable[..., str]:
    """From a kind of store to the URL of an empty one. Options such as `lease` apply only to servers."""

    def new(kind: str, **options: object) -> str:
        if kind in SERVERS:
            return request.getfixturevalue(kind).new_url(**options)
        return kind if kind == "memory" else f"sqlite:///{tmp_path}/{secrets.token_hex(4)}.db"

    return new


@pytest.fixture(params=["memory", "sqlite", *CHOSEN_SERVERS])
async def store(
    request: pytest.FixtureRequest, tmp_path: Path, new_store_url: Callable[..., str]
) -> AsyncIterator[Store]:
    """Each local store, or with `BIDE_ALL_STORES` each store. Give it to a new Runner to resume from it alone."""
    opened = open_store(f"sqlite:///{tmp_path}/bide.db" if request.param == "sqlite" else new_store_url(request.param))
    yield opened
    await opened.close()
