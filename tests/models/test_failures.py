import itertools
import json
import socket
import time
from email.utils import formatdate
from typing import get_args

import pytest
from openai.types.responses import ResponseError

from bide.errors import ContextOverflow, ModelError, UsageError
from bide.events import Retry, TextDelta
from bide.models import OpenAIChat, Settings
from tests.mock_openai import MockOpenAI, Raw, chunk, error, event
from tests.models.protocols import PROTOCOLS, model_for, sample
from tests.models.support import HI, ask, everything_shown, failure, is_closed, streamed

KEY = "sk-very-secret-1234"


async def first_retry(model):
    """Leaves the stream before the wait begins."""
    async with model.stream(HI) as stream:
        return await anext(aiter(stream))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("retries", [0, 1, 3])
async def test_n_retries_make_n_plus_one_calls_and_raise_the_last_error(server, retries, stream):
    server.add(*(error(500 + n, f"Failure {n}") for n in range(9)))
    with pytest.raises(ModelError, match=f"Failure {retries}") as caught:
        await ask(server.model(max_retries=retries), stream)
    assert (caught.value.status, len(server.requests)) == (500 + retries, retries + 1)


@pytest.mark.parametrize(
    ("response", "retryable"),
    [
        *((error(status), True) for status in (408, 409, 429, 500, 529)),
        *((error(status), False) for status in (400, 401, 403, 404, 422)),
        (error(429, code="insufficient_quota"), False),
        (error(400, headers={"x-should-retry": "true"}), True),
        (error(500, headers={"x-should-retry": "false"}), False),
        (Raw('{"err', 401, then="cut"), False),
    ],
)
async def test_only_temporary_failures_are_retried(server, response, retryable):
    server.default = response
    raised = await failure(server.model())
    assert (raised.status, raised.retryable) == (response.status, retryable)
    assert len(server.requests) == (3 if retryable else 1)


async def test_a_retried_stream_says_so_and_starts_again(server):
    server.add(Raw(chunk(content="Wrong")), "Right")
    [void, retry, text], reply = await streamed(server.model())
    assert (void, text, reply.text) == (TextDelta("Wrong"), TextDelta("Right"), "Right")
    assert isinstance(retry, Retry)
    assert retry.attempt == 1
    assert "before the model had finished" in retry.error


async def test_the_wait_doubles_up_to_a_limit_with_jitter(server, monkeypatch):
    waits = []

    async def sleep(seconds):
        waits.append(seconds)

    server.default = error(500)
    with monkeypatch.context() as patch:
        patch.setattr("asyncio.sleep", sleep)
        await failure(OpenAIChat("mock", base_url=server.url, max_retries=7))
    for wait, most in zip(waits, [0.5, 1, 2, 4, 8, 8, 8], strict=True):
        assert 0.75 * most <= wait <= most
    assert len(set(waits)) == 7


@pytest.mark.parametrize(
    ("headers", "delay"),
    [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "1.5"}, 1.5),
        ({"Retry-After": "7", "retry-after-ms": "250"}, 0.25),
        ({"Retry-After": "Wed, 21 Oct 2015 07:28:00 GMT"}, 0),
        *(({"Retry-After": nonsense}, 0) for nonsense in ("soon", "nan", "-3")),
    ],
)
async def test_retry_after_sets_the_wait(server, headers, delay):
    server.add(error(429, headers=headers))
    assert (await first_retry(server.model())).delay == delay


async def test_an_endless_retry_after_is_ignored(server):
    server.add(error(429, headers={"retry-after": "inf"}), "Hello")
    assert (await server.model(retry_if=lambda attempt: True).generate(HI)).text == "Hello"


async def test_retry_after_may_be_a_date(server):
    server.add(error(503, headers={"Retry-After": formatdate(time.time() + 110, usegmt=True)}))
    assert 10 < (await first_retry(server.model())).delay <= 110


async def test_a_very_long_retry_after_is_reported_instead_of_waited_for(server):
    server.add(error(429, headers={"Retry-After": "3600"}))
    raised = await failure(server.model())
    assert "wait 3600 s" in str(raised)
    assert (raised.retryable, len(server.requests)) == (True, 1)


@pytest.mark.parametrize(
    "body",
    [
        '{"error": {"message": "No luck"}}',
        '{"error": "No luck"}',
        '{"message": "No luck"}',
        '{"detail": [{"msg": "No luck"}]}',
        '[{"error": {"message": "No luck"}}]',
        '{"error": {"message": "Provider error", "metadata": {"raw": "No luck"}}}',
        "<html>\nNo luck" + "x" * 9999,
    ],
    ids=range(7),
)
async def test_the_providers_reason_is_shown_on_one_short_line(server, body):
    server.add(Raw(body, 400))
    [line] = str(await failure(server.model())).splitlines()
    assert "No luck" in line
    assert len(line) < 1200


OVERFLOWS = [
    {"message": "Too much", "code": "context_length_exceeded"},
    {"message": "Too much", "type": "too_many_prompt_tokens"},
    {"message": "Too much", "type": "request_too_large"},
    {"message": "This input exceeds the context window"},
    {"message": "Prompt is too long: 9 tokens > 8"},
    {"message": "The maximum context length is 8 tokens"},
    {"message": "The input token count (9) exceeds the maximum of 8"},
    {"message": "Context size has been exceeded"},
    {"message": "The request exceeds the available context size"},
    {"message": "Input length and max_tokens exceed context limit"},
    {"message": "Provider error", "metadata": {"raw": "prompt too long"}},
]


@pytest.mark.parametrize("fields", OVERFLOWS, ids=range(len(OVERFLOWS)))
async def test_a_context_overflow_is_known_whatever_its_status_and_is_not_retried(server, fields):
    for status in (200, 400, 500):
        server.add(error(status, headers={"x-should-retry": "true"}, **fields))
        raised = await failure(server.model())
        assert (type(raised), raised.status, raised.retryable) == (ContextOverflow, status, False)
        assert "Shorten the conversation" in str(raised)
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    "response",
    [
        error(429, "The input token count exceeds the maximum for your tier"),
        error(200, "The input token count exceeds the maximum for your tier", code=429),
        error(413, "Over 6000 tokens per minute, so reduce the length of the messages"),
        error(400, "The description is too long"),
        error(504, "context deadline exceeded"),
    ],
)
async def test_a_rate_limit_or_another_excess_is_no_overflow(server, response):
    server.add(response)
    assert type(await failure(server.model(max_retries=0))) is ModelError


RESPONSE_CODES = get_args(ResponseError.model_fields["code"].annotation)
TEMPORARY_CODES = ("server_error", "rate_limit_exceeded", "vector_store_timeout")


@pytest.mark.parametrize(
    ("protocol", "fields", "retryable"),
    [
        *(("anthropic", {"type": f"{kind}_error"}, True) for kind in ("overloaded", "api", "rate_limit", "timeout")),
        *(("anthropic", {"type": f"{kind}_error"}, False) for kind in ("invalid_request", "billing", "permission")),
        ("gemini", {"code": 503, "status": "UNAVAILABLE"}, True),
        ("gemini", {"code": 429, "status": "RESOURCE_EXHAUSTED"}, True),
        ("gemini", {"code": 400}, False),
        ("gemini", {"status": "INVALID_ARGUMENT"}, False),
        ("gemini", {"status": "FAILED_PRECONDITION"}, False),
        *(("openai-responses", {"code": code}, code in TEMPORARY_CODES) for code in RESPONSE_CODES),
        ("openai-responses", {"code": "model_not_found"}, False),
        ("openai-responses", {"code": "unsupported_parameter"}, False),
        ("openai-chat", {"code": ["odd"], "type": {}}, True),
    ],
)
async def test_an_error_in_mid_stream_is_judged_by_its_kind(mock, protocol, fields, retryable):
    ending = event({"type": "error", "error": {"message": "No luck", **fields}})
    mock.default = Raw([*sample(protocol, stream=True)[:3], ending])
    with pytest.raises(ModelError, match="No luck") as caught:
        await streamed(model_for(protocol, mock.origin, max_retries=1))
    assert (caught.value.status, caught.value.retryable, len(mock.requests)) == (200, retryable, 1 + retryable)


@pytest.mark.parametrize("status", [200, 429])
@pytest.mark.parametrize(("delay", "wait"), [("12.5s", 12.5), ("7s", 7), ("soon", 0), ("-1s", 0), ({"seconds": 1}, 0)])
async def test_googles_retry_delay_sets_the_wait(mock, status, delay, wait):
    mock.add(error(status, code=429, details=[None, {"reason": "quota"}, {"retryDelay": delay}]))
    assert (await first_retry(model_for("gemini", mock.origin, max_retries=1))).delay == wait


@pytest.mark.parametrize(
    ("message", "advice"),
    [
        ("API key not valid", "Check api_key"),
        ("Incorrect API key", "Check api_key"),
        ("Your credit balance is too low", "billing"),
        ("Unknown field", "the settings"),
    ],
)
async def test_the_advice_for_a_400_fits_its_words(mock, message, advice):
    mock.add(error(400, message))
    assert advice in str(await failure(model_for("gemini", mock.origin, api_key=KEY)))


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_the_advice_for_a_404_fits_the_protocol(mock, protocol):
    mock.add(error(404))
    message = str(await failure(model_for(protocol, mock.origin)))
    assert "model's name" in message
    assert ("/v1" in message) == protocol.startswith("openai")


@pytest.mark.parametrize("status", [200, 400])
async def test_an_error_of_any_shape_is_a_model_error(server, status):
    nested = ["[" * depth + "]" * depth for depth in range(800, 1000, 8)]
    for odd in [json.dumps(value) for value in (1, [], [1], {}, True, "\ud800")] + nested:
        server.add(Raw(f'{{"error": {{"message": {odd}, "code": {odd}, "details": {odd}}}}}', status))
        assert (await failure(server.model(max_retries=0))).status == status


async def test_a_server_that_is_down_is_named():
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{not_listening.getsockname()[1]}"
        raised = await failure(OpenAIChat("m", base_url=f"http://{address}", max_retries=0, timeout=5))
    assert f"{address}: No connection" in str(raised)
    assert (raised.status, raised.retryable) == (None, True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("piece", "status"), [(chunk(content="x" * 999), 200), ("x" * 9999, 200), ("x" * 9999, 500)], ids=range(3)
)
async def test_an_endless_response_is_cut_off_and_not_retried(server, piece, status, stream):
    server.add(Raw(itertools.repeat(piece), status))
    model = server.model()
    model.max_reply_bytes = 100_000
    with pytest.raises(ModelError, match="longer than") as caught:
        await ask(model, stream)
    [request] = server.requests
    assert not caught.value.retryable
    assert await is_closed(request)


async def test_a_redirect_is_not_followed(server):
    with MockOpenAI("Hello") as elsewhere:
        server.add(Raw("", 307, {"Location": f"{elsewhere.url}/chat/completions"}))
        raised = await failure(server.model(api_key=KEY))
    assert (raised.status, raised.retryable, elsewhere.requests) == (307, False, [])
    assert elsewhere.url in str(raised)


@pytest.mark.parametrize(
    "response",
    [
        error(401, f"Bad key {KEY}."),
        error(200, KEY),
        Raw(KEY),
        Raw("x" * 990 + KEY, 400),
        Raw("", 200, {f"{KEY} ": ""}),
    ],
    ids=["refused", "reported", "garbled", "at the cut", "invalid HTTP"],
)
async def test_an_echoed_key_is_not_shown(server, response):
    server.default = response
    model = server.model(api_key=KEY)
    assert KEY[:8] not in everything_shown(await failure(model)) + repr(model)


async def test_a_retry_notice_does_not_show_the_key(server):
    server.add(error(500, f"Bad key {KEY}"))
    assert "Bad key ***" in (await first_retry(server.model(api_key=KEY))).error


async def test_credentials_in_the_url_or_in_extra_headers_are_sent_but_not_shown(server):
    server.add(lambda request: error(401, f"p@ssword {request.path} {request.headers}"))
    url = server.url.replace("//", "//me:p%40ssword@") + "/?api-key=in-the-query&v=1"
    settings = Settings(extra_headers={"api-key": KEY})
    shown = everything_shown(await failure(server.model(base_url=url), settings=settings)) + repr(settings)

    [request] = server.requests
    assert request.path == "/v1/chat/completions?api-key=in-the-query&v=1"
    assert request.headers["Authorization"] == "Basic bWU6cEBzc3dvcmQ="
    assert [secret for secret in ("ssword", "bWU6", "in-the-query", KEY) if secret in shown] == []


async def test_a_one_letter_key_does_not_mangle_the_message(server):
    server.add(error(400, "Context exceeded"))
    assert "Context exceeded" in str(await failure(server.model(api_key="x")))


@pytest.mark.parametrize(
    "options", [{"name": ""}, {"max_retries": -1}, {"timeout": 0}, {"connect_timeout": 0}, {"api_key": b"x"}]
)
def test_senseless_options_are_refused(options):
    with pytest.raises(UsageError):
        OpenAIChat(**{"name": "m", **options})
