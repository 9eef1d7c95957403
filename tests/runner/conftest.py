import pytest

from bide.engine import execution
from bide.runner import following, recovery


@pytest.fixture
def hurried(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(execution, "COMMIT_RETRY_DELAYS", (0, 0))
    monkeypatch.setattr(following, "RETRY_SECONDS", 0.01)
    monkeypatch.setattr(recovery, "SWEEP_SECONDS", 0.02)
    monkeypatch.setattr(recovery, "LONGEST_REST_SECONDS", 0.05)
