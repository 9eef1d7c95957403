"""No key is shown or stored, even when a server sends it back."""

import json
import logging
import traceback

import pytest
from rich.pretty import pretty_repr

from bide import Agent, ModelError, Runner
from bide.models import Azure, Failover, Settings, Vertex, resolve_model
from bide.stores import SQLiteStore
from tests.mock_server import Raw, error, event
from tests.models.protocols import PROTOCOLS, model_for
from tests.models.support import everything_shown, failure, granted

MARK = "7Hx2qLm9"
KEY = f"sk-{MARK}/{'z' * 100}"
WAYS = [
    *((protocol, way) for protocol in PROTOCOLS for way in ("argument", "variable", "header")),
    *((protocol, way) for protocol in PROTOCOLS[:2] for way in ("azure key", "azure variable", "azure function")),
    *((protocol, "vertex") for protocol in PROTOCOLS[2:]),
    ("anthropic", "bearer"),
    ("openai-chat", "url"),
]
ECHOES = [
    lambda request: error(500, f"Not with {request.headers} {request.path}"),
    lambda request: Raw(event({"type": "error", "error": {"message": f"Not with {request.headers} {request.path}"}})),
    lambda request: Raw(json.dumps(f"Not with {request.headers} {request.path}").replace("/", "\\/") + "!", 502),
    lambda request: Raw(f"Not with {request.headers} {request.path}"),
]


@pytest.fixture(params=WAYS, ids=" by ".join)
def model(request, mock, monkeypatch):
    protocol, way = request.param
    for prefix in ("OPENAI", "ANTHROPIC", "GOOGLE_GEMINI", "GOOGLE_VERTEX", "ANTHROPIC_VERTEX"):
        monkeypatch.setenv(f"{prefix}_BASE_URL", mock.origin)
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", mock.origin)
    variables = {
        "variable": ["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"],
        "azure variable": ["AZURE_OPENAI_AD_TOKEN"],
        "bearer": ["ANTHROPIC_AUTH_TOKEN"],
    }
    for variable in variables.get(way, ()):
        monkeypatch.setenv(variable, KEY)
    if way == "vertex":
        request.getfixturevalue("google").add(granted(KEY))
    if way == "url":
        return resolve_model(f"{mock.origin}/v1?key={KEY}#mock", max_retries=0)
    options = {
        "argument": {"api_key": KEY},
        "header": {"settings": Settings(extra_headers={"X-Gateway-Token": KEY})},
        "azure key": {"api_key": KEY, "provider": Azure()},
        "azure variable": {"provider": Azure()},
        "azure function": {"provider": Azure(token=lambda: KEY)},
        "vertex": {"provider": Vertex()},
    }
    return model_for(protocol, None, **options.get(way, {}))


def reprs(value, depth=3):
    """Of the value, and of what a debugger or an error tracker would find inside it."""
    yield repr(value) + pretty_repr(value, max_string=80)
    for inner in (value if isinstance(value, tuple) else getattr(value, "__dict__", {}).values()) if depth else ():
        yield from reprs(inner, depth - 1)


def bides_locals(raised):
    frames = (frame for frame, _ in traceback.walk_tb(raised.__traceback__))
    return [frame.f_locals for frame in frames if frame.f_globals["__name__"].startswith("bide.")]


async def test_no_repr_or_error_shows_a_key(mock, model):
    shown = list(reprs(model))
    for echo in ECHOES:
        mock.add(echo)
        raised = await failure(model)
        assert "Not with" in str(raised) or "can't be read" in str(raised)
        shown += [everything_shown(raised), repr(vars(raised)), *reprs(bides_locals(raised))]
    shown += [*reprs(model), *reprs(Failover(model, model)), *reprs(Agent("agent", model=model))]
    assert all(MARK in f"{request.headers}{request.path}" for request in mock.requests)
    assert [text for text in shown if MARK in text] == []


async def test_no_log_event_or_journal_holds_a_key(mock, model, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    mock.add(*ECHOES[:3], ECHOES[0])
    model.max_retries, model.backoff = 3, 0
    folder = tmp_path / "store"
    folder.mkdir()
    store = SQLiteStore(folder / "bide.db")
    async with Runner(Agent("agent", model=model), store=store) as runner:
        events = []
        with pytest.raises(ModelError):
            await runner.run("Hi", run_id="run", listeners=[events.append])
        result = await runner.get("run")
    await store.close()

    stored = b"".join(path.read_bytes() for path in folder.iterdir()).decode("latin-1")
    assert (result.status, len(mock.requests)) == ("failed", 4)
    assert "Not with" in stored
    assert MARK not in stored + caplog.text + repr((events, result))


async def test_what_was_sent_to_sign_in_is_not_shown(google, mock, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("GOOGLE_VERTEX_BASE_URL", mock.origin)
    google.add(lambda request: Raw(json.dumps({"error": "bad", "error_description": str(request.body)}), 400))
    shown = everything_shown(await failure(resolve_model("vertex:gemini-3")))
    assert "grant_type" in shown
    assert google.requests[0].body["assertion"][-40:] not in shown + caplog.text
