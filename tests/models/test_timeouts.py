import asyncio
import socket
import threading
import time

import pytest

from bide.errors import ModelError
from bide.events import TextDelta
from bide.messages import Message
from bide.models import OpenAIChat
from tests.mock_openai import DONE, chunk
from tests.mock_server import Raw, event
from tests.models.protocols import PROTOCOLS, model_for, sample
from tests.models.support import HI, ask, failure, is_closed, streamed

KEEP_ALIVES = {
    "openai-chat": chunk(content=""),
    "openai-responses": event({"type": "keepalive"}),
    "anthropic": "event: ping\n" + event({"type": "ping"}),
    "gemini": event({"candidates": [{"content": {"role": "model", "parts": [{"text": ""}]}}]}),
}


@pytest.fixture
async def clock(monkeypatch):
    """`clock(seconds)` moves the event loop's time on, from any thread."""
    loop, skipped = asyncio.get_running_loop(), []
    monkeypatch.setattr(loop, "time", lambda: time.monotonic() + sum(skipped))
    return skipped.append


def for_ever(piece, clock):
    while True:
        yield piece
        clock(1)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("kind", ["own", "comment", "whitespace"])
async def test_keep_alives_do_not_keep_a_stalled_stream_alive(mock, clock, protocol, kind):
    keep_alive = {"own": KEEP_ALIVES[protocol], "comment": ": still here\n\n", "whitespace": " \n"}[kind]
    begun = threading.Event()

    def body():
        yield from sample(protocol, stream=True)[:-3]
        yield begun
        yield from for_ever(keep_alive, clock)

    mock.add(Raw(body()))
    with pytest.raises(ModelError, match=r"nothing of the reply for 100 s.*timeout") as caught:
        async with model_for(protocol, mock.origin, timeout=100).stream(HI) as stream:
            async for _ in stream:
                begun.set()
    assert caught.value.retryable
    assert await is_closed(mock.requests[0])


async def test_whitespace_does_not_keep_a_whole_reply_alive(server, clock):
    server.add(Raw(for_ever("\n", clock)))
    assert "nothing of the reply for 100 s" in str(await failure(server.model(timeout=100, max_retries=0)))


async def test_an_error_whose_body_stalls_keeps_its_status(server, clock):
    server.add(Raw(for_ever(" ", clock), 401))
    assert (await failure(server.model(timeout=100))).status == 401


async def test_a_stalled_stream_is_retried(server):
    server.add(Raw(chunk(content="Hi"), then="hang"))
    server.default = "Hello"
    assert (await ask(server.model(timeout=0.3, max_retries=9), stream=True)).text == "Hello"


async def test_a_stall_after_the_end_of_the_answer_loses_nothing(server, clock):
    server.add(Raw([chunk(content="Hi") + chunk("stop")], then="hang"))
    async with server.model(timeout=100, max_retries=0).stream(HI) as stream:
        async for _ in stream:
            asyncio.get_running_loop().call_soon(clock, 200)
        assert (await stream.reply()).text == "Hi"


@pytest.mark.parametrize("slow", ["reader", "server"])
async def test_a_stream_that_moves_may_take_longer_than_the_timeout(server, clock, slow):
    gates = [threading.Event() for _ in range(4)]
    server.add(Raw([*(piece for gate in gates for piece in (chunk(content="a"), gate)), chunk("stop"), DONE]))
    waiting = iter(gates)

    def go_on():
        clock(70 * (slow == "server"))
        asyncio.get_running_loop().call_later(0.02, next(waiting).set)

    async with server.model(timeout=100, max_retries=0).stream(HI) as stream:
        async for _ in stream:
            if slow == "reader":
                clock(500)
                await asyncio.sleep(0.02)
            asyncio.get_running_loop().call_soon(go_on)
        assert (await stream.reply()).text == "aaaa"


async def test_a_piece_that_came_while_the_loop_was_blocked_is_not_late(server, clock):
    asked, written = threading.Event(), threading.Event()

    def body():
        yield from (chunk(content="a"), asked, chunk("stop", content="b") + DONE)
        written.set()

    def block_the_loop():
        asked.set()
        written.wait()
        clock(500)

    server.add(Raw(body()))
    async with server.model(timeout=100, max_retries=0).stream(HI) as stream:
        assert await anext(aiter(stream)) == TextDelta("a")
        asyncio.get_running_loop().call_soon(block_the_loop)
        assert (await stream.reply()).text == "ab"


@pytest.mark.parametrize(
    ("scheme", "size", "option", "complaint"),
    [
        ("https", 1, "connect_timeout", "No connection: timed out"),
        ("https", 1, "timeout", "sent nothing"),
        ("http", 1, "timeout", "sent nothing"),
        ("http", 30_000_000, "timeout", "sent nothing"),
    ],
    ids=["connecting", "connecting within the timeout", "waiting", "sending"],
)
async def test_a_silent_server_times_out(scheme, size, option, complaint):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"{scheme}://127.0.0.1:{silent.getsockname()[1]}"
        with pytest.raises(ModelError, match=complaint) as caught:
            await OpenAIChat("m", base_url=url, max_retries=0, **{option: 0.2}).generate([Message.user("x" * size)])
    assert (caught.value.status, caught.value.retryable) == (None, True)
    assert not asyncio.current_task().cancelling()


async def test_a_finished_request_is_not_interrupted_later(server, clock):
    server.add("One", "Two")
    model = server.model(timeout=100, max_retries=0)
    await streamed(model)
    clock(500)
    await asyncio.sleep(0.02)
    assert (await model.generate(HI)).text == "Two"
