import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from bide import Message, ModelError, Settings, UsageError
from bide.messages import File, Image, Usage
from bide.models import Again, RateLimit, Retrying
from bide.testing import ScriptedModel
from tests.mock_openai import PATIENCE, Raw, chunk
from tests.models.support import HI, failure, is_closed


class Echo:
    """Notes what it is asked, and answers once it is `open`."""

    def __init__(self, tokens=0):
        self.asked, self.open, self.tokens = [], asyncio.Event(), tokens
        self.open.set()

    async def generate(self, messages, *, tools=(), settings=None):
        self.asked.append(messages[0].text[:9])
        await self.open.wait()
        return Message("assistant", usage=Usage(self.tokens))


@pytest.fixture
def clock(monkeypatch):
    """The limit's clock, which stands still until a test moves it."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("bide.models.rate_limit.time", clock)
    return clock


def limited(echo, period=3600, **limits):
    limit = RateLimit(**limits)
    limit.period = period
    return Retrying(echo, rate_limit=limit)


async def started(model, *texts, **options):
    """A task for each text, after each has come as far as it can."""
    tasks = [asyncio.create_task(model.generate([Message.user(text)], **options)) for text in texts]
    for _ in range(10 + 3 * len(tasks)):
        await asyncio.sleep(0)
    return tasks


async def cancelled(*tasks):
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def test_requests_over_the_limit_wait_for_the_next_minute_in_order(clock):
    tasks = await started(limited(echo := Echo(), period=2**-7, requests_per_minute=2), *"abcde")
    assert echo.asked == list("ab")
    clock.now += 2**-7
    await tasks[3]
    assert echo.asked == list("abcd")
    clock.now += 2**-7
    await tasks[4]


async def test_every_attempt_counts_as_a_request():
    inner = ScriptedModel(*(ModelError("Busy") for _ in range(3)))
    model = Retrying(inner, retry_if=lambda attempt: Again(wait=0), rate_limit=RateLimit(requests_per_minute=2))
    await cancelled(*await started(model, "a"))
    assert len(inner.requests) == 2


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("x" * 4000, {}),
        (File.from_bytes(b"x" * 4000), {}),
        (Image.from_url("https://example.com/a.png"), {}),
        ("", {"settings": Settings(max_tokens=1000)}),
        ("", {"tools": [SimpleNamespace(name="f", description="x" * 3993, schema={})]}),
    ],
    ids=["text", "text file", "image", "max_tokens", "tools"],
)
async def test_tokens_are_estimated_from_the_whole_request(content, options):
    await cancelled(*await started(limited(echo := Echo(), tokens_per_minute=2500), *[content] * 3, **options))
    assert len(echo.asked) == 2


@pytest.mark.parametrize(("reported", "admitted"), [(1, 3), (5000, 1)])
async def test_the_reported_tokens_replace_the_estimate(reported, admitted):
    model = limited(echo := Echo(reported), tokens_per_minute=1500)
    echo.open.clear()
    tasks = await started(model, *["x" * 4000] * 3)
    assert len(echo.asked) == 1
    echo.open.set()
    await cancelled(*await started(model, *["x" * 9000] * 3), *tasks)
    assert len(echo.asked) == admitted


async def test_a_call_larger_than_the_limit_gets_its_turn_and_no_small_one_overtakes_it(clock):
    model = limited(echo := Echo(), period=2**-7, tokens_per_minute=100)
    tasks = await started(model, "first", "large" + " " * 999, "small")
    assert echo.asked == ["first"]
    clock.now += 2**-7
    await tasks[1]
    assert len(echo.asked) == 2
    clock.now += 2**-7
    await tasks[2]


async def test_tokens_reported_after_their_minute_do_not_count_in_a_later_one(clock):
    model = limited(echo := Echo(60), tokens_per_minute=100)
    echo.open.clear()
    tasks = await started(model, "slow")
    clock.now += 3600
    tasks += await started(model, "next")
    echo.open.set()
    await asyncio.gather(*tasks)
    await cancelled(*await started(model, "last"))
    assert echo.asked == ["slow", "next", "last"]


async def test_calls_in_flight_are_capped_across_models_and_a_cancel_gives_way():
    echo, limit = Echo(), RateLimit(max_in_flight=2)
    echo.open.clear()
    one, other = Retrying(echo, rate_limit=limit), Retrying(echo, rate_limit=limit)
    a, b, c, d, e = await started(one, *"ab") + await started(other, *"cde")
    assert echo.asked == list("ab")
    await cancelled(a, c)
    await started(one)
    assert echo.asked == list("abd")
    echo.open.set()
    await asyncio.gather(b, d, e)
    assert echo.asked == list("abde")


async def test_a_failed_call_holds_no_slot_and_neither_does_its_wait_for_a_retry():
    inner = ScriptedModel(ModelError("Final"), ModelError("Busy", retryable=True, retry_after=100), "Done")
    model = Retrying(inner, rate_limit=RateLimit(max_in_flight=1))
    await failure(model)
    backing_off, other = await started(model, "a", "b")
    assert other.result().text == "Done"
    await cancelled(backing_off)


async def test_leaving_a_stream_early_frees_the_slot_and_the_connection_at_once(server):
    server.add(Raw(chunk(content="Hi"), then="hang"))
    echo, limit = Echo(), RateLimit(max_in_flight=1)
    async with server.model(rate_limit=limit).stream(HI) as stream:
        await anext(aiter(stream))
        await started(model := Retrying(echo, rate_limit=limit), "waiting")
        assert echo.asked == []
    await started(model)
    assert echo.asked == ["waiting"]
    assert await is_closed(server.requests[0])


def test_threads_with_their_own_loops_share_a_limit():
    limit, inside, counts, together = RateLimit(max_in_flight=2), [], [], threading.Barrier(4)

    async def reply(request):
        inside.append(None)
        await asyncio.sleep(0)
        counts.append(len(inside))
        inside.pop()
        return "Done"

    async def work():
        model = Retrying(ScriptedModel(*[reply] * 25), rate_limit=limit)
        together.wait(PATIENCE)
        async with asyncio.timeout(PATIENCE):
            await asyncio.gather(*(model.generate(HI) for _ in range(25)))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(asyncio.run, [work() for _ in range(4)]))
    assert len(counts) == 100 and max(counts) <= 2


def test_a_waiter_whose_loop_was_closed_holds_nobody_up(clock):
    model = limited(echo := Echo(), requests_per_minute=1)
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda loop, context: None)
    loop.run_until_complete(started(model, "first", "abandoned"))
    loop.close()
    clock.now += 3600
    asyncio.run(started(model, "next"))
    assert echo.asked == ["first", "next"]


async def test_thousands_of_waiters_go_in_order_with_little_work_each(clock):
    reads = []
    clock.monotonic = lambda: reads.append(None) or 0
    model = limited(echo := Echo(), max_in_flight=3, requests_per_minute=9999)
    echo.open.clear()
    tasks = await started(model, *(texts := [str(n) for n in range(2000)]))
    echo.open.set()
    await asyncio.gather(*tasks)
    assert echo.asked == texts
    assert len(reads) < 10 * len(texts)


@pytest.mark.parametrize("limits", [{"max_in_flight": 1}, {"requests_per_minute": 9}, {"tokens_per_minute": 9}])
def test_nothing_is_kept_of_calls_whose_minute_has_passed(clock, limits):
    async def call():
        await model.generate(HI)
        return weakref.ref(asyncio.get_running_loop())

    model = limited(Echo(), **limits)
    loop = asyncio.run(call())
    clock.now += 3600
    asyncio.run(call())
    gc.collect()
    assert loop() is None


@pytest.mark.parametrize(
    "limits", [{}, {"max_in_flight": 0}, {"requests_per_minute": 0.5}, {"tokens_per_minute": -1, "max_in_flight": 1}]
)
def test_senseless_limits_are_refused(limits):
    with pytest.raises(UsageError):
        RateLimit(**limits)
