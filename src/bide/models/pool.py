"""One connection pool for each event loop, closed with that loop at the latest."""

import asyncio
import atexit
import os
import threading
from asyncio import AbstractEventLoop
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING
from weakref import WeakSet

if TYPE_CHECKING:
    from aiohttp import ClientSession

_pools: dict[AbstractEventLoop, "Pool"] = {}
_hooked_loops: WeakSet[AbstractEventLoop] = WeakSet()


class Pool:
    """`async with` it for the length of a request, so that it isn't closed meanwhile."""

    def __init__(self, loop: AbstractEventLoop, session: "ClientSession") -> None:
        self.session = session
        self._loop = loop
        self._requests = 0
        self._retired = False

    async def __aenter__(self) -> None:
        self._requests += 1

    async def __aexit__(self, *exc_info: object) -> None:
        self._requests -= 1
        if self._retired:
            await self.retire()

    async def retire(self) -> None:
        self._retired = True
        if not self._requests:
            await self.close()

    async def close(self) -> None:
        if _pools.get(self._loop) is self:
            del _pools[self._loop]
            await self.session.close()


def current_pool(open_session: Callable[[], "ClientSession"]) -> Pool:
    loop = asyncio.get_running_loop()
    if (pool := _pools.get(loop)) is None:
        pool = _pools[loop] = Pool(loop, open_session())
        if loop not in _hooked_loops:
            _hooked_loops.add(loop)
            _hook_close(loop)
    return pool


async def close_connections() -> None:
    """Close this event loop's connections to models, once no request is in flight. A later request opens new ones."""
    if pool := _pools.get(asyncio.get_running_loop()):
        await pool.retire()


def _hook_close(loop: AbstractEventLoop) -> None:
    # asyncio tells nobody that a loop is closing, and afterwards its sockets can't be closed cleanly.
    close_loop = loop.close

    def close() -> None:
        if loop in _pools and not loop.is_running():
            _close_on_stopped_loop(loop)
        close_loop()

    loop.close = close  # type: ignore[method-assign]


def _close_on_stopped_loop(loop: AbstractEventLoop) -> None:
    closing = _pools[loop].close()
    if asyncio._get_running_loop() is None:
        loop.run_until_complete(closing)
    else:
        # A thread runs one loop at a time.
        thread = threading.Thread(target=loop.run_until_complete, args=(closing,))
        thread.start()
        thread.join()


@atexit.register
def _close_all() -> None:
    for loop, pool in list(_pools.items()):
        if loop.is_running():
            with suppress(TimeoutError):
                asyncio.run_coroutine_threadsafe(pool.close(), loop).result(timeout=1)
        elif not loop.is_closed():
            _close_on_stopped_loop(loop)


def _disown_after_fork() -> None:
    if _pools:
        import ctypes

        # The sockets are the parent's, and a finalizer would close them under it, so these are never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(_pools.values())))
        _pools.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)
