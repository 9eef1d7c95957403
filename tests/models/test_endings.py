"""In no protocol does a blocked, refused or cut-off reply pass for an agent's answer."""

import pytest

from bide import Agent, Runner
from bide.errors import ContextOverflow, IncompleteReply, ModelError
from bide.stores import MemoryStore
from tests.mock_server import Raw, error
from tests.models.protocols import PROTOCOLS, model_for, sample
from tests.models.support import ask, failure, recording, streamed, whole


def chat(reason):
    return "openai-chat", '"finish_reason": "tool_calls"', f'"finish_reason": "{reason}"'


def responses(reason):
    ending = f'"status": "incomplete", "incomplete_details": {{"reason": "{reason}"}}, "output"'
    return "openai-responses", '"status": "completed", "output"', ending


def anthropic(reason):
    return "anthropic", '"stop_reason": "tool_use"', f'"stop_reason": "{reason}"'


def gemini(reason):
    return "gemini", "STOP", reason


ENDINGS = [
    (*chat("length"), "length"),
    (*chat("content_filter"), "content_filter"),
    (*chat("model_context_window_exceeded"), "context_overflow"),
    ("openai-chat", '"content"', '"refusal"', "refusal"),
    (*responses("max_output_tokens"), "length"),
    (*responses("content_filter"), "content_filter"),
    ("openai-responses", '"output_text", "text"', '"refusal", "refusal"', "refusal"),
    (*anthropic("max_tokens"), "length"),
    (*anthropic("refusal"), "refusal"),
    (*anthropic("model_context_window_exceeded"), "context_overflow"),
    (*gemini("MAX_TOKENS"), "length"),
    (*gemini("SAFETY"), "content_filter"),
    (*gemini("OTHER"), "error"),
]
whole_or_streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@whole_or_streamed
@pytest.mark.parametrize(("protocol", "normal", "other", "reason"), ENDINGS, ids=range(len(ENDINGS)))
async def test_an_ending_is_named_and_its_call_is_not_run(mock, protocol, normal, other, reason, stream):
    bought = []

    def buy(item: str, sizes: list[int]) -> None:
        bought.append(item)

    def ending(request):
        streams = request.body.get("stream") or "stream" in request.path
        return Raw("".join(sample(protocol, streams)).replace(normal, other))

    mock.add(ending, ending)
    model = model_for(protocol, mock.origin)
    reply = await ask(model, stream)
    assert (reply.finish_reason, reply.is_answer) == (reason, False)

    with pytest.raises(ModelError) as caught:
        await Runner(Agent("agent", model=model, tools=[buy]), store=MemoryStore()).run("Hi")
    assert not bought
    if reason == "context_overflow":
        assert isinstance(caught.value, ContextOverflow)
    elif reason != "length":  # After a call that was cut off, the model is asked again.
        assert caught.value.reason == reason


@whole_or_streamed
async def test_an_unknown_reason_for_an_incomplete_response_is_passed_on(mock, stream):
    protocol, normal, other = responses("solar_flare")
    mock.add(Raw("".join(sample(protocol, stream)).replace(normal, other)))
    reply = await ask(model_for(protocol, mock.origin), stream)
    assert (reply.finish_reason, reply.finish_detail) == ("error", "solar_flare")


async def test_anthropics_reason_for_a_refusal_is_passed_on(mock):
    mock.add(recording("anthropic", "refusal-stream")[1])
    _, reply = await streamed(model_for("anthropic", mock.origin))
    assert reply.finish_detail.startswith("cyber: This request triggered restrictions")


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("status", [200, 400])
@pytest.mark.parametrize(
    "fields",
    [
        {"message": "The prompt triggered the content management policy", "code": "content_filter"},
        {"message": "Not allowed", "code": "image_content_policy_violation"},
        {"message": "Not allowed", "code": "bio_policy"},
        {"message": "Your prompt was flagged as potentially violating our usage policy", "code": "invalid_prompt"},
        {"message": "Output blocked by content filtering policy", "type": "invalid_request_error"},
        {"message": "Input data may contain inappropriate content", "code": "data_inspection_failed"},
    ],
    ids=range(6),
)
async def test_a_safety_block_that_comes_as_an_error_is_known_and_is_not_retried(mock, protocol, status, fields):
    mock.default = error(status, **fields)
    raised = await failure(model_for(protocol, mock.origin, max_retries=1))
    assert (type(raised), raised.status, len(mock.requests)) == (IncompleteReply, status, 1)
    assert raised.reason == "content_filter"
    assert fields["message"] in str(raised)


async def test_an_error_that_only_mentions_a_policy_is_no_safety_block(server):
    server.add(error(400, "Invalid schema for function 'content_filter_policy'", code="invalid_function_parameters"))
    assert type(await failure(server.model())) is ModelError


async def test_an_empty_delta_beside_a_whole_message_does_not_hide_it(server):
    body = whole(content="Hello").body.replace('"message"', '"delta": {"role": "assistant", "content": ""}, "message"')
    server.add(Raw(body))
    assert (await ask(server.model(), stream=False)).text == "Hello"
