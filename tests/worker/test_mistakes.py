import pytest

from bide import Runner, UsageError
from bide.cli import main
from bide.worker import Worker
from tests.servers import Postgres
from tests.worker import app

UNUSED = "postgresql://127.0.0.1/unused"  # Nothing connects to it.


def test_other_stores_are_refused() -> None:
    with pytest.raises(UsageError, match="need PostgreSQL, not a MemoryStore"):
        Runner(app.agent, store="memory", remote=True)
    with pytest.raises(UsageError, match="need PostgreSQL, not a SQLiteStore"):
        Worker(Runner(app.agent))


def test_a_worker_needs_a_plain_runner() -> None:
    plain = Runner(app.agent, store=UNUSED)
    for runner in plain.scoped("acme"), *(Runner(app.agent, store=UNUSED, **{k: True}) for k in ("remote", "recover")):
        with pytest.raises(UsageError, match="not scoped"):
            Worker(runner)
    with pytest.raises(UsageError, match="concurrency"):
        Worker(plain, concurrency=0)


def test_the_command_says_what_is_wrong(postgres: Postgres, capsys: pytest.CaptureFixture[str]) -> None:
    assert main(["worker", "tests.worker.app:agent"]) == 2
    assert "need PostgreSQL" in capsys.readouterr().err
    assert main(["worker", "tests.worker.app:runner", "--store", postgres.url]) == 2
    assert "has its own store" in capsys.readouterr().err
    assert main(["worker", "tests.worker.app:agent", "--store", postgres.url + "_missing"]) == 1
    assert "can't be used" in (said := capsys.readouterr().err)
    assert postgres.password not in said
