import asyncio

import pytest

from bide import Message, ModelError, Settings, ToolCall, UsageError
from bide.errors import ReplyRejected
from bide.events import Retry, TextDelta
from bide.messages import Reasoning, Usage
from bide.models import Again, Retrying
from bide.testing import ScriptedModel
from tests.mock_openai import Raw, chunk, error
from tests.models.support import HI, ask, failure, is_closed, streamed

HINT, OTHER = Message.user("Be brief."), Message.user("Hello")


def busy():
    return ModelError("Busy", status=503, retryable=True)


def retrying(*replies, **options):
    model = Retrying(ScriptedModel(*replies), **options)
    model.backoff = 0
    return model


def is_bad(attempt):
    return attempt.reply.text.startswith("Bad")


def in_turn(*verdicts):
    return lambda attempt: verdicts[attempt.number - 1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("status", "verdict", "calls"), [(400, True, 3), (400, Again(), 3), (400, None, 1), (500, False, 1), (500, None, 3)]
)
async def test_retry_if_widens_narrows_or_leaves_the_usual_rule(server, status, verdict, calls, stream):
    async def retry_if(attempt):
        return verdict

    server.default = error(status)
    with pytest.raises(ModelError) as caught:
        await ask(server.model(retry_if=retry_if), stream)
    assert (caught.value.status, len(server.requests)) == (status, calls)


async def test_retry_if_sees_each_failure_with_its_input():
    seen, errors = [], [busy(), busy()]
    model = retrying(*errors, max_retries=1, retry_if=seen.append, settings=Settings(seed=1))
    assert await failure(model, settings=Settings(top_k=2)) is errors[1]
    assert [(a.number, a.error, a.model, a.messages, a.settings, a.reply.content) for a in seen] == [
        (number, raised, model, HI, Settings(seed=1, top_k=2), ()) for number, raised in enumerate(errors, 1)
    ]


async def test_retry_if_sees_what_that_attempt_had_streamed(server):
    call = {"index": 0, "id": "1", "function": {"name": "pay", "arguments": '{"amo'}}
    pieces = [chunk(reasoning_content="Hm"), chunk(content="Pay"), chunk(content="ing"), chunk(tool_calls=[call])]
    server.add(Raw(chunk(content="First")), Raw(pieces), "Done")
    seen = []
    await streamed(server.model(retry_if=seen.append))
    assert seen[0].reply.text == "First"
    assert seen[1].reply.content == Message.assistant(Reasoning("Hm"), "Paying", ToolCall.parse("pay", '{"amo')).content
    assert not seen[0].reply.is_answer


@pytest.mark.parametrize("fatal", [ModelError("Fatal", retryable=True), KeyError("Fatal")])
@pytest.mark.parametrize("predicate", ["retry_if", "reject_if"])
async def test_a_predicate_that_raises_ends_the_call_with_its_error(predicate, fatal):
    def refuse(attempt):
        raise fatal

    model = retrying(busy() if predicate == "retry_if" else "Bad", "Unused", **{predicate: refuse})
    with pytest.raises(type(fatal)) as caught:
        await model.generate(HI)
    assert (caught.value, len(model.model.requests)) == (fatal, 1)


async def test_a_bug_in_a_model_is_not_retried():
    with pytest.raises(KeyError):
        await retrying(KeyError("bug"), "Unused", retry_if=lambda attempt: True).generate(HI)


async def test_a_rejected_reply_is_voided_and_its_tokens_are_counted(server):
    server.add("Bad", error(500), "Good")
    [void, rejected, failed, text], reply = await streamed(server.model(reject_if=is_bad))
    assert (void, rejected, text) == (TextDelta("Bad"), Retry("The reply was rejected.", 1, 0), TextDelta("Good"))
    assert (failed.attempt, reply.text, reply.usage) == (2, "Good", Usage(20, 10))
    assert [request.messages for request in server.requests] == [[{"role": "user", "content": "Hi"}]] * 3


@pytest.mark.parametrize("stream", [False, True])
async def test_a_reply_rejected_for_the_last_time_is_an_error_with_the_reason_and_the_bill(server, stream):
    server.add("Bad 1", "Bad 2")
    with pytest.raises(ReplyRejected, match="Too rude") as caught:
        await ask(server.model(max_retries=1, reject_if=lambda attempt: Again(reason="Too rude.")), stream)
    assert (caught.value.reply.text, Usage(**caught.value.tokens)) == ("Bad 2", Usage(20, 10))


async def test_a_final_failure_carries_the_bill_of_the_replies_rejected_before_it(server):
    server.add("Bad", error(400))
    assert Usage(**(await failure(server.model(reject_if=is_bad))).tokens) == Usage(10, 5)
    assert ModelError("Another").tokens == {}


async def test_other_messages_last_for_one_attempt_and_kept_ones_stay():
    verdicts = in_turn(Again(messages=[OTHER]), Again(keep=[HINT]), Again(messages=[OTHER], keep=[OTHER]), True)
    model = retrying(*(busy() for _ in range(4)), "Done", max_retries=4, retry_if=verdicts)
    given = list(HI)
    await model.generate(given)
    sent = [request.messages for request in model.model.requests]
    assert sent == [HI, [OTHER], [*HI, HINT], [OTHER, OTHER], [*HI, HINT, OTHER]]
    assert given == HI


async def test_changed_settings_last_for_the_rest_of_that_call_only():
    own, changed = Settings(seed=1, max_tokens=5), Settings(seed=1, max_tokens=50)
    verdicts = in_turn(Again(settings=Settings(max_tokens=50)), True)
    model = retrying(busy(), busy(), "One", "Two", retry_if=verdicts, settings=own)
    await model.generate(HI)
    await model.generate(HI)
    assert [request.settings for request in model.model.requests] == [own, changed, changed, own]


@pytest.mark.parametrize(
    ("verdict", "delay"), [(True, 30), (Again(reason="Later"), 30), (Again(wait=0), 0), (Again(wait=900), 900)]
)
async def test_a_given_wait_wins_over_the_servers(verdict, delay):
    model = retrying(ModelError("Later", retry_after=30), retry_if=lambda attempt: verdict)
    async with model.stream(HI) as stream:
        assert await anext(aiter(stream)) == Retry("Later", 1, delay)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_cancel_during_the_wait_ends_the_call(stream):
    judged = asyncio.Event()
    model = retrying(busy(), "Unused", retry_if=lambda attempt: judged.set() or Again(wait=3600))
    task = asyncio.create_task(ask(model, stream))
    await judged.wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert len(model.model.requests) == 1


async def test_leaving_a_retried_stream_closes_its_connection(server):
    server.add(error(500), Raw(chunk(content="Hi"), then="hang"))
    async with server.model().stream(HI) as stream:
        async for delta in stream:
            if delta == TextDelta("Hi"):
                break
    assert await is_closed(server.requests[1])


async def test_concurrent_calls_count_their_own_attempts():
    async def fail_until_hinted(request):
        await asyncio.sleep(0)
        return request.messages[0].text if HINT in request.messages else busy()

    model = retrying(*[fail_until_hinted] * 20, max_retries=1, retry_if=lambda attempt: Again(keep=[HINT]))
    replies = await asyncio.gather(*(model.generate([Message.user(str(n))]) for n in range(10)))
    assert [reply.text for reply in replies] == list("0123456789")


async def test_a_retry_cannot_change_the_model():
    with pytest.raises(UsageError, match="Failover"):
        await retrying(busy(), retry_if=lambda attempt: Again(model=ScriptedModel())).generate(HI)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: retrying(max_retries=1.5),
        lambda: retrying(retry_if=True),
        lambda: retrying(rate_limit=10),
        lambda: retrying(settings={"seed": 1}),
        lambda: Retrying("openai:gpt-5"),
        lambda: Retrying(retrying()),
        lambda: Retrying(ScriptedModel),
        lambda: Again(wait=-1),
        lambda: Again(wait=float("nan")),
        lambda: Again(keep=HINT),
        lambda: Again(messages=["Hi"]),
        lambda: Again(settings={"seed": 1}),
    ],
)
def test_misuse_is_refused(mistake):
    with pytest.raises(UsageError):
        mistake()
