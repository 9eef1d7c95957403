"""The thread that does a SQLite store's disk work. Writes that wait together share one transaction and one sync."""

import asyncio
import contextlib
import os
import queue
import sqlite3
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from bide.errors import BideError
from bide.stores import sqlite_file

T = TypeVar("T")


@dataclass(slots=True)
class _Job:
    work: Callable[[sqlite3.Connection], Any]
    writes: bool
    future: "asyncio.Future[Any]"
    result: Any = None
    error: BaseException | None = None


class SQLiteThread:
    """Starts on first use, and again after `stop` or a fork."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._connection: sqlite3.Connection | None = None
        self._reset()
        _instances.add(self)

    def _reset(self) -> None:
        self._running: tuple[threading.Thread, queue.SimpleQueue[_Job | None]] | None = None
        self._submitting = threading.Lock()
        self._connected = threading.Lock()

    def submit(self, work: Callable[[sqlite3.Connection], T], *, writes: bool) -> "asyncio.Future[T]":
        """`work` may refuse with a `BideError`, but only before it has changed anything."""
        job = _Job(work, writes, asyncio.get_running_loop().create_future())
        with self._submitting:
            if self._running is None:
                jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
                self._running = threading.Thread(target=self._serve, args=[jobs], name="bide-store", daemon=True), jobs
                self._running[0].start()
            self._running[1].put(job)
        return job.future

    def stop(self) -> threading.Thread | None:
        """Returns the thread, which ends once its work is done."""
        with self._submitting:
            running, self._running = self._running, None
            if running:
                running[1].put(None)
        return running and running[0]

    def _serve(self, waiting: "queue.SimpleQueue[_Job | None]") -> None:
        while self._serve_group(waiting):
            pass
        with self._connected:
            self._disconnect()

    def _serve_group(self, waiting: "queue.SimpleQueue[_Job | None]") -> bool:
        taken = [waiting.get()]
        while not waiting.empty():
            taken.append(waiting.get())
        jobs = [job for job in taken if job]
        with self._connected:
            if writes := [job for job in jobs if job.writes]:
                self._write(writes)
            for job in jobs:
                if not job.writes:
                    self._read(job)
        for loop in {job.future.get_loop() for job in jobs}:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(_deliver, [job for job in jobs if job.future.get_loop() is loop])
        return taken[-1] is not None

    def _connect(self) -> sqlite3.Connection:
        self._connection = self._connection or sqlite_file.connect(self._path)
        return self._connection

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
            self._connection = None

    def _read(self, job: _Job) -> None:
        try:
            if self._connection or self._path.exists():
                job.result = job.work(self._connect())
            else:
                with contextlib.closing(sqlite_file.connect_empty()) as connection:
                    job.result = job.work(connection)
        except Exception as error:
            job.error = self._explain(error)

    def _write(self, jobs: list[_Job]) -> None:
        try:
            connection = self._connect()
            sqlite_file.begin(connection, self._path)
            for job in jobs:
                try:
                    job.result, job.error = job.work(connection), None
                except BideError as refusal:
                    job.error = refusal
            connection.execute("COMMIT")
        except Exception as error:
            self._disconnect()  # This rolls back.
            for job in jobs:
                if len(jobs) > 1 and getattr(error, "sqlite_errorcode", 0) != sqlite3.SQLITE_BUSY:
                    self._write([job])  # One bad job must not fail the others.
                else:
                    job.error = self._explain(error)

    def _explain(self, error: Exception) -> BideError:
        return error if isinstance(error, BideError) else sqlite_file.explain(error, self._path)


def _deliver(jobs: list[_Job]) -> None:
    for job in jobs:
        if job.future.cancelled():
            continue
        if job.error:
            job.future.set_exception(job.error)
        else:
            job.future.set_result(job.result)


# A connection must not cross a fork: the child would believe that it holds its parent's locks.
_instances: "weakref.WeakSet[SQLiteThread]" = weakref.WeakSet()
_held_for_fork: list[SQLiteThread] = []


def _before_fork() -> None:
    for instance in list(_instances):
        instance._connected.acquire()
        _held_for_fork.append(instance)
        instance._disconnect()


def _after_fork(in_child: bool) -> None:
    while _held_for_fork:
        instance = _held_for_fork.pop()
        instance._reset() if in_child else instance._connected.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
    )
