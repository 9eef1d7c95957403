import asyncio

import pytest

from bide import Message, ModelError, Settings, UsageError
from bide.events import Retry, TextDelta
from bide.messages import Usage
from bide.models import Again, Failover
from bide.testing import ScriptedModel
from tests.mock_openai import Raw, chunk, error
from tests.models.support import HI, ask, failure, is_closed, streamed


def named(name, *replies):
    """A model that fails once its replies have run out."""
    model = ScriptedModel(*replies, *(ModelError(f"{name} is down") for _ in range(9)))
    model.name = name
    return model


def asked(server):
    return [request.body["model"] for request in server.requests]


@pytest.mark.parametrize("stream", [False, True])
async def test_each_model_uses_up_its_own_retries_first(server, stream):
    server.add(*[error(500)] * 4, "Done")
    model = Failover(server.model("a", max_retries=1), server.model("b", max_retries=2), server.model("c"))
    reply = await ask(model, stream)
    assert (reply.text, reply.model, asked(server)) == ("Done", "b", list("aabbb"))


async def test_when_all_fail_the_last_error_is_raised_with_the_whole_bill(server):
    server.add("Rejected", "Rejected", error(401), error(404))
    picky = server.model("a", max_retries=1, reject_if=lambda attempt: True)
    raised = await failure(Failover(picky, server.model("b"), f"{server.url}#c"))
    assert (raised.status, Usage(**raised.tokens), asked(server)) == (404, Usage(20, 10), list("aabc"))


async def test_the_reply_counts_the_tokens_of_the_models_before(server):
    server.add("Rejected", "Done")
    picky = server.model("a", max_retries=0, reject_if=lambda attempt: True)
    assert (await Failover(picky, server.model("b")).generate(HI)).usage == Usage(20, 10)


async def test_a_stream_voids_the_text_of_the_failed_model_which_the_chooser_sees(server):
    server.add(Raw(chunk(content="One")), Raw(chunk(content="Two")))
    seen, first = [], server.model(max_retries=1)
    model = Failover(first, choose=lambda attempt: seen.append(attempt) or named("b", "Done"))
    deltas, reply = await streamed(model)
    assert [Retry if isinstance(delta, Retry) else delta.text for delta in deltas] == [
        "One",
        Retry,
        "Two",
        Retry,
        "Done",
    ]
    [attempt] = seen
    assert (attempt.number, attempt.model, attempt.messages, attempt.reply.text) == (1, first, HI, "Two")
    assert attempt.error.retryable and reply.model == "b"


@pytest.mark.parametrize(("status", "models"), [(429, "ab"), (400, "a")])
async def test_when_decides_which_failures_to_go_on_after(server, status, models):
    async def when(attempt):
        return attempt.error.status == 429

    server.default = error(status)
    await failure(Failover(server.model("a", max_retries=0), server.model("b", max_retries=0), when=when))
    assert asked(server) == list(models)


async def test_each_model_has_its_own_settings_under_those_of_the_call(server):
    server.add(error(400), "Done")
    a, b = server.model("a", settings=Settings(seed=1, top_p=0.5)), server.model("b", settings=Settings(seed=2))
    await Failover(a, b).generate(HI, settings=Settings(temperature=0))
    sent = [[request.body.get(name) for name in ("seed", "top_p", "temperature")] for request in server.requests]
    assert sent == [[1, 0.5, 0], [2, None, 0]]


async def test_a_chooser_may_change_the_input_and_the_settings():
    short, spare = [Message.user("Short")], named("spare", "Done")

    async def choose(attempt):
        return Again(model=spare, messages=short, settings=Settings(seed=1), reason="Too long")

    deltas, _ = await streamed(Failover(named("a"), choose=choose))
    assert deltas == [Retry("Too long", 1, 0), TextDelta("Done")]
    assert (spare.requests[0].messages, spare.requests[0].settings) == (short, Settings(seed=1))


async def test_a_chooser_may_name_a_model_or_leave_it_to_the_order(server):
    server.add("Done")
    model = Failover(named("a"), named("b"), choose=lambda a: Again() if a.number == 1 else server.model_string)
    assert (await model.generate(HI)).model == "mock"
    assert [len(tried.requests) for tried in model.models] == [1, 1]


@pytest.mark.parametrize("choice", [None, False])
async def test_a_chooser_may_give_up(choice):
    assert str(await failure(Failover(named("a"), named("b", "Unused"), choose=lambda attempt: choice))) == "a is down"


async def test_an_error_of_the_chooser_ends_the_call():
    def choose(attempt):
        raise ModelError("No budget", retryable=True)

    assert str(await failure(Failover(named("a"), named("b", "Unused"), choose=choose))) == "No budget"


@pytest.mark.parametrize(("max_switches", "last"), [(0, "a"), (1, "b"), (None, "c"), (9, "c")])
async def test_max_switches_limits_the_models_tried(max_switches, last):
    assert str(await failure(Failover(*map(named, "abc"), max_switches=max_switches))) == f"{last} is down"


@pytest.mark.parametrize(("max_switches", "calls"), [(None, 2), (5, 6)])
async def test_a_chooser_that_never_gives_up_is_stopped(max_switches, calls):
    only = named("a")
    await failure(Failover(only, choose=lambda attempt: only, max_switches=max_switches))
    assert len(only.requests) == calls


async def test_outside_a_run_every_call_begins_with_the_first_model():
    model = Failover(named("a", ModelError("Once"), "Back"), named("b", "Spare"))
    assert [(await model.generate(HI)).text for _ in range(2)] == ["Spare", "Back"]


@pytest.mark.parametrize(("name", "label"), [("gpt", "gpt"), ("a", "a (2)")])
async def test_a_reply_names_its_model_however_nested_and_apart_from_a_namesake(name, label):
    model = Failover(Failover(named("a"), named("b")), Failover(named("gpt-mini"), named(name, "Done")))
    assert (await model.generate(HI)).model == label


async def test_neither_a_bug_nor_a_cancel_is_failed_over():
    async def cancelled(request):
        asyncio.current_task().cancel()
        await asyncio.Event().wait()

    model = Failover(named("a", KeyError("bug"), cancelled), spare := named("b", "Unused"))
    for kind in KeyError, asyncio.CancelledError:
        with pytest.raises(kind):
            await asyncio.create_task(model.generate(HI))
    assert spare.requests == []


async def test_leaving_a_stream_early_closes_the_connection(server):
    server.add(Raw(chunk(content="Hi"), then="hang"))
    async with Failover(server.model("a"), server.model("b")).stream(HI) as stream:
        await anext(aiter(stream))
    assert await is_closed(server.requests[0])
    assert asked(server) == ["a"]


def test_the_output_mode_is_one_that_every_model_has(server):
    native, guided = server.model(output_mode="native"), server.model(output_mode="guided")
    models = [Failover(native, other) for other in (native, guided, named("own"))] + [Failover(native, choose=print)]
    assert [model.output_mode({"type": "object"}, False) for model in models] == ["native", "guided", "tool", "tool"]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: Failover(named("a")),
        lambda: Failover([named("a"), named("b")]),
        lambda: Failover(named("a"), "nonsense"),
        lambda: Failover(named("a"), named("b"), max_switches=-1),
        lambda: Failover(named("a"), named("b"), max_switches="2"),
        lambda: Failover(named("a"), choose=named("b")),
    ],
)
def test_misuse_is_refused(mistake):
    with pytest.raises(UsageError):
        mistake()
