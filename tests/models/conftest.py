import os
from collections.abc import Iterator

import pytest

from tests.mock_openai import MockOpenAI

_MODEL_VARIABLES = ("_PROXY", "_API_KEY", "_BASE_URL", "_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR", "OLLAMA_HOST")


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch: pytest.MonkeyPatch) -> None:
    for name in list(os.environ):
        if name.upper().endswith(_MODEL_VARIABLES):
            monkeypatch.delenv(name)


@pytest.fixture
def server() -> Iterator[MockOpenAI]:
    with MockOpenAI() as mock:
        yield mock
