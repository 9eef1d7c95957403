import asyncio
import gc
import os
import subprocess
import sys
import textwrap
import threading
import weakref

import pytest

from bide.models import close_connections
from tests.mock_openai import DONE, PATIENCE, Raw, chunk
from tests.models.support import HI, ask, is_closed, whole


async def test_models_share_one_connection_and_no_cookies(server):
    server.add(Raw(whole(content="Hi").body, headers={"Set-Cookie": "a=b"}), "Hello", "Hello")
    for stream in (False, False, True):
        await ask(server.model(base_url=server.url.replace("127.0.0.1", "localhost")), stream)
    assert [(request.connection, request.headers["Cookie"]) for request in server.requests] == [(0, None)] * 3


async def test_concurrent_requests_are_not_capped(server):
    everyone = threading.Barrier(120)
    server.default = lambda request: str(everyone.wait(PATIENCE))
    model = server.model(max_retries=0)
    replies = await asyncio.gather(*(model.generate(HI) for _ in range(120)))
    assert len({reply.text for reply in replies}) == 120


async def test_leaving_a_stream_early_closes_its_connection(server):
    server.add(Raw(chunk(content="Hi"), then="hang"))
    async with server.model().stream(HI) as stream:
        await anext(aiter(stream))
    assert await is_closed(server.requests[0])


@pytest.mark.parametrize("stream", [False, True])
async def test_cancelling_closes_the_connection(server, stream):
    loop = asyncio.get_running_loop()

    def cancel_and_hang(request):
        loop.call_soon_threadsafe(task.cancel)
        return Raw(chunk(content="Hi"), then="hang")

    server.add(cancel_and_hang)
    task = asyncio.create_task(ask(server.model(), stream))
    with pytest.raises(asyncio.CancelledError):
        await task
    [request] = server.requests
    assert await is_closed(request)


async def test_closing_connections_leaves_the_model_usable(server):
    server.default = "Hello"
    model = server.model(max_retries=0)
    await model.generate(HI)
    await close_connections()
    assert await is_closed(server.requests[0])
    assert (await model.generate(HI)).text == "Hello"


async def test_closing_connections_lets_a_request_in_flight_finish_first(server):
    go_on = threading.Event()
    server.add(Raw([chunk(content="Hel"), go_on, chunk(content="lo"), DONE]))
    async with server.model(max_retries=0).stream(HI) as stream:
        await anext(aiter(stream))
        await close_connections()
        go_on.set()
        assert (await stream.reply()).text == "Hello"
    assert await is_closed(server.requests[0])


def test_a_closed_loop_is_not_kept_alive(server):
    server.add("Hello")
    loop = asyncio.new_event_loop()
    loop.run_until_complete(server.model().generate(HI))
    loop.close()
    reference = weakref.ref(loop)
    del loop
    gc.collect()
    assert reference() is None
    assert server.requests[0].closed.wait(PATIENCE)


def run_script(server, script):
    prelude = f"""
        import asyncio, os, sys, threading
        from bide.messages import Message
        from bide.models import close_connections, resolve_model
        model = resolve_model({server.model_string!r})
        model.max_retries = 0
        async def ask():
            os.write(1, (await model.generate([Message.user("Hi")])).text.encode())
    """
    server.default = "."
    command = [sys.executable, "-W", "error", "-c", textwrap.dedent(prelude) + textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


SCRIPTS = {
    "several runs": """
        asyncio.run(ask())
        asyncio.run(ask())
    """,
    "two threads": """
        threads = [threading.Thread(target=asyncio.run, args=(ask(),)) for _ in range(2)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
    """,
    "a bare loop": """
        loop = asyncio.new_event_loop()
        loop.run_until_complete(ask())
        loop.run_until_complete(ask())
        loop.close()
    """,
    "a loop left open": """
        import warnings
        warnings.simplefilter("ignore", ResourceWarning)  # Python's own, about this loop. aiohttp would log as well.
        loop = asyncio.new_event_loop()
        loop.run_until_complete(ask())
        loop.run_until_complete(ask())
    """,
    "a loop closed from another": """
        loop = asyncio.new_event_loop()
        loop.run_until_complete(ask())
        async def main():
            loop.close()
            await ask()
        asyncio.run(main())
    """,
    "a daemon thread": """
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        for _ in range(2):
            asyncio.run_coroutine_threadsafe(ask(), loop).result()
    """,
}


@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_a_model_built_at_import_works_on_any_loop_and_exits_quietly(server, script):
    assert run_script(server, script) == ".."


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_leaves_its_parents_connection_alone(server):
    script = """
        loop = asyncio.new_event_loop()
        loop.run_until_complete(ask())
        if os.fork() == 0:
            asyncio.run(ask())
            sys.exit()
        os.wait()
        loop.run_until_complete(ask())
        loop.close()
    """
    assert run_script(server, script) == "..."
    assert [request.connection for request in server.requests] == [0, 1, 0]


def test_aiohttp_is_not_imported_before_the_first_request(server):
    assert run_script(server, "asyncio.run(close_connections()); print('aiohttp' in sys.modules)") == "False\n"
