import subprocess
import sys

import pytest

from bide.errors import UsageError
from bide.messages import Message, ServerToolCall
from bide.models import OpenAIChat, providers, resolve_model
from tests.mock_openai import MockOpenAI, error
from tests.models.protocols import CLASSES, PROTOCOLS, hello, model_for
from tests.models.support import HI, failure

HOSTED = [(name, name.upper()) for name in ("openai", "dashscope", "deepseek", "openrouter", "groq", "mistral", "xai")]
HOSTED.append(("qwen", "DASHSCOPE"))


@pytest.mark.parametrize(("provider", "prefix"), [*HOSTED, ("ollama", "OLLAMA")])
async def test_a_provider_reads_its_own_variables_at_first_use(server, monkeypatch, provider, prefix):
    model = resolve_model(f"{provider}:org/name:7b")
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai")
    monkeypatch.setenv(f"{prefix}_API_KEY", "its-own")
    monkeypatch.setenv(f"{prefix}_BASE_URL", server.url + "/")
    server.add("Hello")
    await model.generate(HI)

    [request] = server.requests
    assert (request.path, request.body["model"]) == ("/v1/chat/completions", "org/name:7b")
    assert request.headers["Authorization"] == "Bearer its-own"


@pytest.mark.parametrize(("provider", "prefix"), HOSTED)
async def test_a_vendor_needs_a_key_but_an_overridden_url_does_not(server, monkeypatch, provider, prefix):
    # Should the check ever fail, the request ends at the mock.
    monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{server.port}")
    model = resolve_model(f"{provider}:name")
    raised = await failure(model)
    assert f"Set {prefix}_API_KEY" in str(raised)
    assert (raised.status, raised.retryable) == (None, False)

    monkeypatch.setenv(f"{prefix}_BASE_URL", server.url)
    server.add("Hello")
    await model.generate(HI)
    assert "Authorization" not in server.requests[0].headers


async def test_the_environments_key_goes_only_to_the_environments_server(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    server.default = error(401)
    with MockOpenAI(error(401)) as other:
        assert "pass api_key" in str(await failure(other.model()))
    assert "Check OPENAI_API_KEY" in str(await failure(server.model()))
    assert "Authorization" not in other.requests[0].headers
    assert server.requests[0].headers["Authorization"] == "Bearer for-openai"


@pytest.mark.parametrize(
    ("prefix", "variables", "path", "header"),
    [
        ("openai-responses", ["OPENAI_API_KEY"], "/responses", "Authorization"),
        ("anthropic", ["ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"], "/v1/messages", "x-api-key"),
        ("anthropic", ["ANTHROPIC_AUTH_TOKEN"], "/v1/messages", "Authorization"),
        ("gemini", ["GOOGLE_API_KEY", "GEMINI_API_KEY"], "/v1beta/models/name:generateContent", "x-goog-api-key"),
        ("google", ["GEMINI_API_KEY"], "/v1beta/models/name:generateContent", "x-goog-api-key"),
    ],
)
async def test_the_first_variable_that_is_set_goes_in_its_header(mock, monkeypatch, prefix, variables, path, header):
    for name in ("OPENAI", "ANTHROPIC", "GOOGLE_GEMINI"):
        monkeypatch.setenv(f"{name}_BASE_URL", mock.origin)
    monkeypatch.setenv("GOOGLE_API_KEY", " ")
    for variable in variables:
        monkeypatch.setenv(variable, f"from-{variable}")
    mock.add(hello)
    assert (await resolve_model(f"{prefix}:name").generate(HI)).text == "Hello"

    [request] = mock.requests
    sent = {name: value for name, value in request.headers.items() if "from-" in value}
    assert (request.path, sent) == (path, {header: "Bearer " * (header == "Authorization") + f"from-{variables[0]}"})


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_no_protocol_gives_the_environments_keys_to_another_server(mock, monkeypatch, protocol):
    for variable in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "GOOGLE_API_KEY", "GEMINI_API_KEY"):
        monkeypatch.setenv(variable, "for-the-vendor")
    mock.add(hello)
    await model_for(protocol, mock.origin).generate(HI)
    assert "for-the-vendor" not in str(mock.requests[0].headers)


@pytest.mark.parametrize(
    ("protocol", "variables"),
    [("anthropic", "ANTHROPIC_API_KEY or ANTHROPIC_AUTH_TOKEN"), ("gemini", "GOOGLE_API_KEY or GEMINI_API_KEY")],
)
async def test_a_missing_key_names_each_variable(mock, monkeypatch, protocol, variables):
    monkeypatch.setenv("HTTPS_PROXY", mock.origin)
    assert f"Set {variables}" in str(await failure(CLASSES[protocol]("name")))


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_a_turn_that_another_provider_paused_is_asked_to_go_on(mock, protocol):
    search = ServerToolCall("web_search", {"query": "tea"}, "s1", provider="anthropic@elsewhere.test:443", opaque={})
    mock.add(hello)
    await model_for(protocol, mock.origin).generate([*HI, Message("assistant", (search,), "pause")])
    body = mock.requests[0].body
    last = (body.get("messages") or body.get("input") or body["contents"])[-1]
    assert (last["role"], str(last).count("Continue.")) == ("user", 1)


async def test_a_string_takes_the_options_of_its_class(server):
    server.default = error(400)
    model = resolve_model("openai:name", base_url=server.url, max_retries=3, retry_if=lambda attempt: True, timeout=9)
    model.backoff = 0
    await failure(model)
    assert len(server.requests) == 4
    with pytest.raises(UsageError, match="can't take max_retries"):
        resolve_model(model, max_retries=1)


def test_a_protocol_is_loaded_only_when_it_is_used():
    code = "import sys, bide; bide.Agent('a', model='anthropic:m'); print(*sys.modules)"
    loaded = set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split())
    unused = {"aiohttp", "google.auth", *(f"bide.models.{name}" for name in ("gemini", "openai_chat", "clouds"))}
    assert ("bide.models.anthropic" in loaded, loaded & unused) == (True, set())


async def test_a_url_names_any_server_and_takes_bides_own_key(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai")
    server.add(error(401), "Hello")
    assert "set BIDE_API_KEY" in str(await failure(resolve_model(f"{server.url}#name:7b")))
    monkeypatch.setenv("BIDE_API_KEY", "mine")
    await resolve_model(f"{server.url}#name:7b").generate(HI)
    assert [request.headers["Authorization"] for request in server.requests] == [None, "Bearer mine"]
    assert server.requests[1].body["model"] == "name:7b"


@pytest.mark.parametrize("host", ["127.0.0.1:{}", ":{}", "http://127.0.0.1:{}/", "http://127.0.0.1:{}/v1"])
async def test_ollama_is_found_through_ollama_host(server, monkeypatch, host):
    monkeypatch.setenv("OLLAMA_HOST", host.format(server.port))
    server.add("Hello")
    await resolve_model("ollama:qwen3:8b").generate(HI)
    assert server.requests[0].path == "/v1/chat/completions"


@pytest.mark.parametrize(("host", "expected"), [("", "127.0.0.1"), ("box", "box"), ("[::1]", "[::1]")])
def test_ollama_has_its_usual_port(monkeypatch, host, expected):
    monkeypatch.setenv("OLLAMA_HOST", host)
    assert providers.OLLAMA.locate(None, None).base_url == f"http://{expected}:11434/v1"


async def test_whitespace_around_a_key_is_dropped(server):
    server.add("Hello")
    await server.model(api_key=" sk-1\r\n").generate(HI)
    assert server.requests[0].headers["Authorization"] == "Bearer sk-1"


@pytest.mark.parametrize("key", ["secret\nrest", "secret\u200b", "“secret”"])
async def test_a_mangled_key_is_a_clear_error(server, key):
    message = str(await failure(server.model(api_key=key)))
    assert "Paste it again" in message
    assert "secret" not in message


@pytest.mark.parametrize("url", ["127.0.0.1/v1", "ftp://127.0.0.1", "http://", "http://me:secret/@x", "http://a\\b"])
async def test_an_invalid_base_url_is_a_clear_error(url):
    message = str(await failure(OpenAIChat("m", base_url=url)))
    assert "base_url is not a valid URL" in message
    assert "secret" not in message


@pytest.mark.parametrize("text", ["", "gpt-5", "openai:", "acme:m", "http://me:secret@h/v1", "http://h#", "ftp://h#m"])
def test_a_malformed_string_lists_the_choices(text):
    with pytest.raises(UsageError, match=r"openai, .*anthropic.*http://host:port/v1#name") as caught:
        resolve_model(text)
    assert "secret" not in str(caught.value)


def test_a_model_resolves_to_itself_and_another_object_is_refused():
    model = OpenAIChat("m")
    assert resolve_model(model) is model
    for wrong in (None, OpenAIChat):
        with pytest.raises(UsageError):
            resolve_model(wrong)
