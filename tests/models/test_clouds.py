import asyncio
import sys
import threading

import pytest
from google.oauth2.credentials import Credentials

from bide.errors import UsageError
from bide.models import Anthropic, Azure, Gemini, OpenAIChat, OpenAIResponses, Settings, Vertex, resolve_model
from tests.mock_server import PATIENCE, Raw, error
from tests.models.protocols import hello
from tests.models.support import HI, failure, granted

OLD = "api-version=2024-10-21"


@pytest.fixture
def azure(mock, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", mock.origin + "/")
    mock.default = hello
    return mock


@pytest.fixture
def vertex(mock, monkeypatch):
    monkeypatch.setenv("GOOGLE_VERTEX_BASE_URL", mock.origin)
    monkeypatch.setenv("ANTHROPIC_VERTEX_BASE_URL", mock.origin + "/v1")
    mock.default = hello
    return mock


def credentials_of(request):
    return {name: request.headers[name] for name in request.headers if name.lower().endswith(("key", "authorization"))}


@pytest.mark.parametrize(
    ("prefix", "version", "path"),
    [
        ("azure", "", "/openai/v1/chat/completions"),
        ("azure-responses", "", "/openai/v1/responses"),
        ("azure-responses", "preview", "/openai/v1/responses?api-version=preview"),
        ("azure", "2024-10-21", f"/openai/deployments/mine/chat/completions?{OLD}"),
        ("azure-responses", "2024-10-21", f"/openai/responses?{OLD}"),
    ],
)
async def test_azure_is_found_through_its_variables(azure, monkeypatch, prefix, version, path):
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai")
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "for-azure")
    monkeypatch.setenv("OPENAI_API_VERSION", version)
    assert (await resolve_model(f"{prefix}:mine").generate(HI)).text == "Hello"
    [request] = azure.requests
    assert (request.path, request.body["model"]) == (path, "mine")
    assert credentials_of(request) == {"api-key": "for-azure"}


@pytest.mark.parametrize(
    ("ending", "version", "path"),
    [
        ("", "v1", "/openai/v1/chat/completions"),
        ("/openai/v1/", None, "/openai/v1/chat/completions"),
        ("/gateway/openai", "2024-10-21", f"/gateway/openai/deployments/mine/chat/completions?{OLD}"),
        (f"/openai/deployments/mine/chat/completions?{OLD}", None, f"/openai/deployments/mine/chat/completions?{OLD}"),
    ],
)
async def test_azures_arguments_win_over_its_variables(azure, monkeypatch, ending, version, path):
    monkeypatch.setenv("OPENAI_API_VERSION", "2023-05-15")
    monkeypatch.setenv("AZURE_OPENAI_AD_TOKEN", "unused")
    provider = Azure(azure.origin + ending, api_version=version)
    await OpenAIChat("mine", api_key="given", provider=provider).generate(HI)
    assert (azure.requests[0].path, credentials_of(azure.requests[0])) == (path, {"api-key": "given"})


async def test_azures_token_variable_wins_over_its_key(azure, monkeypatch):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "key")
    monkeypatch.setenv("AZURE_OPENAI_AD_TOKEN", "token")
    await resolve_model("azure:mine").generate(HI)
    assert credentials_of(azure.requests[0]) == {"Authorization": "Bearer token"}


@pytest.mark.parametrize(
    ("configured", "endpoint", "key"),
    [
        ("", "https://mine.openai.azure.com", "for-azure"),
        ("https://gateway.test", "https://gateway.test/openai", "for-azure"),
        ("", "https://gateway.test", ""),
        ("", "http://mine.openai.azure.com", ""),
        ("", "https://mine.openai.azure.com.other.test", ""),
        ("", "https://anyone.westus.cloudapp.azure.com", ""),
        ("https://mine.openai.azure.com", "https://gateway.test", ""),
    ],
)
def test_azures_key_goes_only_where_it_was_meant_for(monkeypatch, configured, endpoint, key):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "for-azure")
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", configured)
    assert Azure(endpoint).locate(None, None).key == key


async def test_azure_says_what_it_lacks(mock, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", mock.origin)  # Should a check ever fail, the request ends at the mock.
    assert "Set AZURE_OPENAI_ENDPOINT" in str(await failure(resolve_model("azure:mine")))
    monkeypatch.setenv("AZURE_OPENAI_ENDPOINT", "https://mine.openai.azure.com")
    assert "Set AZURE_OPENAI_API_KEY" in str(await failure(resolve_model("azure:mine")))
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "for-mine")
    assert "no API key" in str(await failure(OpenAIChat("m", provider=Azure("https://other.openai.azure.com"))))


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_token_function_is_asked_for_each_request_and_may_block(azure, monkeypatch, is_async):
    monkeypatch.setenv("AZURE_OPENAI_API_KEY", "unused")
    threads = []

    def blocking():
        threads.append(threading.current_thread())
        return f"token-{len(threads)}"

    async def waiting():
        return await asyncio.to_thread(blocking)

    model = OpenAIResponses("mine", provider=Azure(token=waiting if is_async else blocking))
    await model.generate(HI)
    await model.generate(HI, settings=Settings(extra_headers={"X-Trace": "1"}))
    assert [credentials_of(r) for r in azure.requests] == [{"Authorization": f"Bearer token-{n}"} for n in (1, 2)]
    assert azure.requests[1].headers["X-Trace"] == "1"
    assert threading.current_thread() not in threads


@pytest.mark.parametrize(
    ("token", "complaint"),
    [
        (lambda: 1 / 0, "token function failed: ZeroDivisionError"),
        (lambda: ("secret", 3600), "as a str, and gave a tuple"),
        (lambda: "secret\nrest", "line break"),
        (lambda: asyncio.Event().wait(), "No token came within 0.2 s"),
    ],
)
async def test_a_failing_token_function_is_a_model_error(azure, token, complaint):
    timeout = 0.2 if "within" in complaint else PATIENCE
    message = str(await failure(OpenAIChat("mine", provider=Azure(token=token), max_retries=0, timeout=timeout)))
    assert complaint in message
    assert "secret" not in message
    assert azure.requests == []


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("gemini-3", "/v1beta1/projects/from-file/locations/global/publishers/google/models/gemini-3:generateContent"),
        ("claude-4@1", "/v1/projects/from-file/locations/global/publishers/anthropic/models/claude-4@1:rawPredict"),
    ],
)
async def test_vertex_signs_in_with_default_credentials(vertex, google, monkeypatch, name, path):
    monkeypatch.setenv("GOOGLE_API_KEY", "not-for-vertex")
    monkeypatch.setenv("ANTHROPIC_API_KEY", "not-for-vertex")
    monkeypatch.setenv("GOOGLE_CLOUD_QUOTA_PROJECT", "payer")
    model = resolve_model(f"vertex:{name}")
    schema = {"type": "object", "properties": {"a": {"type": "string"}}}
    mode = model.output_mode(schema, with_tools=False)
    assert [(await model.generate(HI)).text for _ in range(2)] == ["Hello"] * 2

    for request in vertex.requests:
        assert request.path == path
        assert {k.lower(): v for k, v in credentials_of(request).items()} == {"authorization": "Bearer token-1"}
        assert request.headers["x-goog-user-project"] == "payer"
    assert len(google.requests) == 1
    assert model.output_mode(schema, with_tools=False) == mode


@pytest.mark.parametrize(
    ("kind", "arguments", "place"),
    [
        (Gemini, (), "projects/google/locations/europe-west4"),
        (Anthropic, (), "projects/claude/locations/us-east5"),
        (Anthropic, ("shop.test:given", "eu"), "projects/shop.test:given/locations/eu"),
    ],
)
async def test_project_and_location_come_from_arguments_then_variables(
    vertex, google, monkeypatch, kind, arguments, place
):
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "google")
    monkeypatch.setenv("GOOGLE_CLOUD_LOCATION", "europe-west4")
    monkeypatch.setenv("ANTHROPIC_VERTEX_PROJECT_ID", "claude")
    monkeypatch.setenv("CLOUD_ML_REGION", "us-east5")
    await kind("m", provider=Vertex(*arguments)).generate(HI)
    assert f"/{place}/" in vertex.requests[0].path


@pytest.mark.parametrize(
    ("location", "host"),
    [(None, "aiplatform"), ("us-east5", "us-east5-aiplatform"), ("eu", "aiplatform.eu.rep")],
)
def test_each_location_has_its_host(location, host):
    endpoint = Vertex("p", location).locate(None, None, "gemini")
    assert endpoint.base_url.startswith(f"https://{host}.googleapis.com/v1beta1/projects/p/")
    assert endpoint.vertex and endpoint.sign_in


async def test_concurrent_calls_share_one_refresh_that_neither_blocks_nor_ends_with_its_caller(vertex, google):
    asked, released = threading.Event(), threading.Event()

    def slowly(request):
        asked.set()
        released.wait(PATIENCE)
        return granted("slow")

    google.add(slowly)
    provider = Vertex()
    calls = [asyncio.create_task(kind("m", provider=provider).generate(HI)) for kind in [Gemini, Anthropic] * 5]
    await asyncio.to_thread(asked.wait, PATIENCE)
    calls[0].cancel()
    await asyncio.wait(calls[:1])
    released.set()
    assert [reply.text for reply in await asyncio.gather(*calls[1:])] == ["Hello"] * 9
    assert len(google.requests) == 1


async def test_a_token_is_renewed_before_it_expires(vertex, google):
    google.add(granted("brief", seconds=60), granted("lasting"))
    model = resolve_model("vertex:gemini-3")
    for _ in range(3):
        await model.generate(HI)
    assert [request.headers["Authorization"].split()[1] for request in vertex.requests] == ["brief", *["lasting"] * 2]


async def test_a_refused_sign_in_is_reported_and_not_remembered(vertex, google):
    google.add(Raw('{"error": "invalid_grant", "error_description": "The account is gone"}', 400))
    model = resolve_model("vertex:gemini-3")
    raised = await failure(model)
    assert "The account is gone" in str(raised)
    assert "application-default login" in str(raised)
    assert (raised.retryable, vertex.requests) == (False, [])
    assert (await model.generate(HI)).text == "Hello"


async def test_default_credentials_go_to_no_other_server_but_given_ones_do(mock, google):
    mock.add(error(401), hello)
    raised = await failure(Gemini("m", base_url=mock.origin, provider=Vertex("p")))
    assert "No key was sent: pass credentials to Vertex" in str(raised)
    await Gemini("m", base_url=mock.origin, provider=Vertex("p", credentials=Credentials("given"))).generate(HI)
    assert [request.headers["Authorization"] for request in mock.requests] == [None, "Bearer given"]
    assert google.requests == []


@pytest.mark.parametrize(
    ("provider", "options", "complaint"),
    [
        (lambda: Vertex("p"), {}, "absent.json"),
        (lambda: Vertex(credentials=Credentials("given")), {}, "Set GOOGLE_CLOUD_PROJECT"),
        (lambda: Vertex("p", "elsewhere.test/"), {}, "is no location"),
        (lambda: Vertex("p"), {"api_key": "key"}, "takes no api_key"),
    ],
)
async def test_vertex_says_what_it_lacks(vertex, provider, options, complaint):
    assert complaint in str(await failure(Gemini("m", provider=provider(), **options)))
    assert vertex.requests == []


async def test_a_missing_extra_is_named(vertex, monkeypatch):
    monkeypatch.setitem(sys.modules, "google.auth", None)
    assert "bide[vertex]" in str(await failure(resolve_model("vertex:gemini-3")))


@pytest.mark.parametrize(
    "make",
    [
        lambda: Gemini("m", provider=Azure()),
        lambda: OpenAIChat("m", provider=Vertex()),
        lambda: OpenAIChat("m", provider="azure"),
        lambda: OpenAIChat("m", provider=Azure),
        lambda: Azure(token="secret"),
        lambda: Vertex(credentials="secret.json"),
    ],
)
def test_what_does_not_belong_together_is_refused(make):
    with pytest.raises(UsageError) as caught:
        make()
    assert "secret" not in str(caught.value)
