import json
import os
from collections.abc import Iterator
from pathlib import Path

import pytest

from tests.mock_openai import MockOpenAI
from tests.mock_server import MockServer
from tests.models.support import granted

_MODEL_VARIABLES = ("_PROXY", "_API_KEY", "_BASE_URL", "_CA_BUNDLE", "SSL_CERT_FILE", "SSL_CERT_DIR", "OLLAMA_HOST")
_VENDORS = ("ANTHROPIC_", "AZURE_OPENAI_", "CLOUD_ML_", "GCLOUD_", "GOOGLE_", "OPENAI_")


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> None:
    for name in list(os.environ):
        if name.upper().endswith(_MODEL_VARIABLES) or name.startswith(_VENDORS):
            monkeypatch.delenv(name)
    # google-auth must find neither the developer's credentials nor a metadata server.
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "absent.json"))
    monkeypatch.setenv("NO_GCE_CHECK", "true")


@pytest.fixture
def server() -> Iterator[MockOpenAI]:
    with MockOpenAI() as mock:
        yield mock


@pytest.fixture
def mock() -> Iterator[MockServer]:
    """A server for any protocol."""
    with MockServer() as server:
        yield server


@pytest.fixture(scope="session")
def private_key() -> str:
    import trustme

    return trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.bytes().decode()


@pytest.fixture
def google(private_key: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[MockServer]:
    """The token server of a made-up service account, whose file is the Application Default Credentials."""
    with MockServer(default=lambda _: granted(f"token-{len(server.requests)}")) as server:
        account = {
            "type": "service_account",
            "project_id": "from-file",
            "client_email": "agent@from-file.test",
            "private_key": private_key,
            "token_uri": f"{server.origin}/token",
        }
        (tmp_path / "account.json").write_text(json.dumps(account))
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
        yield server
