import textwrap
from pathlib import Path
from typing import Any

import pytest

from bide import BaseAgent
from bide.config import ConfigError, load_agent
from bide.testing import ScriptedModel
from tests.cli.conftest import bide, server  # noqa: F401


class Files:
    """Agent files in the working directory. `other="…"` writes other.yaml."""

    def write(self, text: str, **others: str) -> None:
        for name, content in {"agent": text, **others}.items():
            path = Path(f"{name.replace('__', '/')}.yaml")
            path.parent.mkdir(exist_ok=True)
            path.write_text(textwrap.dedent(content).lstrip("\n"), "utf-8")

    def load(self, text: str, registry: Any = (), *replies: Any, allow: Any = (), **others: str) -> BaseAgent:
        self.write(text, **others)
        self.model = ScriptedModel(*replies)
        return load_agent("agent.yaml", registry, model=self.model, allow=allow)

    def error(self, *args: Any, **kwargs: Any) -> str:
        with pytest.raises(ConfigError) as caught:
            self.load(*args, **kwargs)
        return str(caught.value)


@pytest.fixture
def files(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Files:
    monkeypatch.chdir(tmp_path)
    return Files()
