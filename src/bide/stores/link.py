"""The way to a store's server: a pool of connections, time limits, retries, and the heartbeat that renews leases.

All of it lives on a thread with its own event loop, so any loop may call, and a blocked one loses no lease.
"""

import asyncio
import contextlib
import contextvars
import logging
import os
import selectors
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from bide.errors import BideError, StoreError

T = TypeVar("T")
Rows = Sequence[Sequence[Any]]
RELEASE_SECONDS = 1.0
logger = logging.getLogger("bide")


class Server(ABC):
    """A kind of server. Each procedure is one round trip, is atomic, and does no harm if it is sent twice."""

    name: str
    """Without the password."""
    passwords: Sequence[str]

    @abstractmethod
    async def connect(self) -> Any: ...

    @abstractmethod
    async def prepare(self, connection: Any) -> None:
        """Check the server and the format, and create what is missing."""

    @abstractmethod
    async def call(self, connection: Any, procedure: str, arguments: Sequence[Any]) -> Rows: ...

    @abstractmethod
    async def disconnect(self, connection: Any) -> None:
        """This must not wait for the server."""

    @abstractmethod
    def may_pass(self, error: Exception) -> bool:
        """Whether it is worth trying again on a new connection."""

    def check_format(self, found: int, newest: int) -> None:
        if found > newest:
            raise StoreError(
                f"The store {self.name} has format {found}, and this bide reads up to {newest}. Upgrade bide."
            )


class Link:
    """Starts on first use, and again after `stop` or a fork."""

    def __init__(self, server: Server, lease: float, timeout: float, connections: int) -> None:
        self.server, self.lease, self.timeout, self.connections = server, lease, timeout, connections
        self.reached = False
        self._reset()
        _links.add(self)

    def _reset(self) -> None:
        self.owners: set[int] = set()  # Whose leases the heartbeat renews.
        self._pool: _Pool | None = None
        self._lock = threading.Lock()

    async def call(self, procedure: str, *arguments: Any) -> Rows:
        """It goes on if its caller is cancelled."""
        return await self._submit(lambda pool: pool.call(procedure, arguments))

    async def take(self, owner: int, procedure: str, *arguments: Any) -> Rows:
        """A call that starts `owner`'s lease."""
        self.owners.add(owner)
        try:
            return await self._submit(lambda pool: pool.take(owner, procedure, arguments))
        except StoreError:
            await self.release(owner)  # It may have been written all the same.
            raise

    async def release(self, owner: int) -> None:
        """If the server can't be told, the lease runs out by itself."""
        if owner in self.owners:
            self.owners.discard(owner)
            await self._submit(lambda pool: pool.release(owner))

    def stop(self) -> threading.Thread | None:
        """Returns the thread, which ends once its calls have."""
        with self._lock:
            pool, self._pool = self._pool, None
            if pool:
                pool.loop.call_soon_threadsafe(pool.stopping.set)
        return pool.thread if pool else None

    def _submit(self, work: "Callable[[_Pool], Coroutine[Any, Any, T]]") -> "asyncio.Future[T]":
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        with self._lock:
            pool = self._pool = self._pool or _Pool(self)
            pool.loop.call_soon_threadsafe(pool.start, work, future, context=contextvars.Context())
        return future


class _Pool:
    def __init__(self, link: Link) -> None:
        self._link, self._server = link, link.server
        # A forked child would share an epoll or kqueue object with its parent.
        self.loop = asyncio.SelectorEventLoop(getattr(selectors, "PollSelector", selectors.SelectSelector)())
        self.stopping = asyncio.Event()
        self._idle: list[Any] = []
        self._slots = asyncio.Semaphore(link.connections)
        self._calls: set[asyncio.Task[Any]] = set()
        self._chores: set[asyncio.Task[Any]] = set()  # Nobody waits for these.
        self._taking: dict[int, asyncio.Task[Any]] = {}
        self.thread = threading.Thread(target=self._run, name="bide-store", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._serve())

    async def _serve(self) -> None:
        self._spawn(self._beat(), self._chores)
        await self.stopping.wait()
        await asyncio.gather(*self._calls, return_exceptions=True)
        for chore in self._chores:
            chore.cancel()
        await asyncio.gather(*self._chores, return_exceptions=True)
        await self._drop_idle()

    def _spawn(self, work: Coroutine[Any, Any, T], tasks: "set[asyncio.Task[Any]]") -> "asyncio.Task[T]":
        tasks.add(task := self.loop.create_task(work))
        task.add_done_callback(tasks.discard)
        return task

    def start(self, work: "Callable[[_Pool], Coroutine[Any, Any, T]]", future: "asyncio.Future[T]") -> None:
        def deliver(task: "asyncio.Task[T]") -> None:
            with contextlib.suppress(RuntimeError):  # The caller's loop has closed.
                error = task.exception()
                future.get_loop().call_soon_threadsafe(_settle, future, None if error else task.result(), error)

        self._spawn(work(self), self._calls).add_done_callback(deliver)

    async def call(self, procedure: str, arguments: Sequence[Any], seconds: float = 0, urgent: bool = False) -> Rows:
        seconds = seconds or self._link.timeout
        problem, delay = "", 0.0
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds), contextlib.nullcontext() if urgent else self._slots:
                while True:
                    try:
                        return await self._attempt(procedure, arguments)
                    except BideError:
                        raise
                    except Exception as error:
                        if (task := asyncio.current_task()) and task.cancelling():  # A driver may raise its own.
                            raise asyncio.CancelledError from None
                        problem = str(error).strip().partition("\n")[0] or type(error).__name__
                        # A server that has never answered is more likely a wrong address than a restart.
                        if not (self._link.reached and self._server.may_pass(error)):
                            break
                    await asyncio.sleep(delay)
                    delay = min(2 * delay + 0.02, 0.5)
        for password in self._server.passwords:
            problem = problem.replace(password, "…")
        problem = problem or f"no answer in {seconds:g} s"
        raise StoreError(f"The store {self._server.name} can't be used ({problem}). Check its server and its URL.")

    async def _attempt(self, procedure: str, arguments: Sequence[Any]) -> Rows:
        is_new = not self._idle
        connection = await self._server.connect() if is_new else self._idle.pop()
        try:
            if is_new:
                await self._server.prepare(connection)
                self._link.reached = True
            rows = await self._server.call(connection, procedure, arguments)
        except BaseException:
            self._idle.append(connection)
            await self._drop_idle()  # What broke this one has probably broken them all.
            raise
        self._idle.append(connection)
        return rows

    async def _drop_idle(self) -> None:
        idle, self._idle = self._idle, []
        for connection in idle:
            await self._server.disconnect(connection)

    async def take(self, owner: int, procedure: str, arguments: Sequence[Any]) -> Rows:
        self._taking[owner] = asyncio.current_task()  # type: ignore[assignment]
        try:
            return await self.call(procedure, arguments)
        finally:
            self._taking.pop(owner, None)

    async def release(self, owner: int) -> None:
        async def tell() -> None:
            if cancelled_claim := self._taking.get(owner):
                await asyncio.wait([cancelled_claim])
            with contextlib.suppress(StoreError):
                await self.call("release", [owner], self._link.lease)

        await asyncio.wait([self._spawn(tell(), self._chores)], timeout=RELEASE_SECONDS)

    async def _beat(self) -> None:
        link, period = self._link, self._link.lease / 4
        next_beat = self.loop.time() + period
        while True:
            await asyncio.sleep(next_beat - self.loop.time())
            next_beat = self.loop.time() + period
            try:
                if owners := list(link.owners):
                    await self.call("renew", [owners, link.lease], period, urgent=True)
            except StoreError as error:
                logger.warning("Leases were not renewed. %s", error)


def _settle(future: "asyncio.Future[Any]", result: Any, error: BaseException | None) -> None:
    if not future.cancelled():
        future.set_exception(error) if error else future.set_result(result)


_links: "weakref.WeakSet[Link]" = weakref.WeakSet()
_inherited: list[_Pool | None] = []


def _forget_parent() -> None:
    for link in _links:
        _inherited.append(link._pool)  # Collecting its connections would close them for the parent too.
        link._reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
