import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.cli.support import CommandLine
from tests.mock_openai import MockOpenAI


@pytest.fixture
def server(monkeypatch: pytest.MonkeyPatch) -> Iterator[MockOpenAI]:
    """The model of `team.py`."""
    with MockOpenAI() as mock:
        monkeypatch.setenv("OPENAI_BASE_URL", mock.url)
        yield mock


@pytest.fixture
def bide(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str], server: MockOpenAI
) -> Iterator[CommandLine]:
    """The command, in a directory that holds `team.py`."""
    shutil.copy(Path(__file__).with_name("team.py"), tmp_path)
    os.mkfifo(tmp_path / "gate")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("LOGNAME", "tester")
    monkeypatch.delenv("NO_COLOR", raising=False)
    command_line = CommandLine(tmp_path, capsys, monkeypatch)
    yield command_line
    command_line.close()
