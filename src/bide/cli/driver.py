"""Driving a run in this process: watching it, stopping it on a signal, and saying how it ended."""

import asyncio
import contextlib
import getpass
import os
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from typing import Any

from msgspec.structs import replace

from bide import (
    BideError,
    InterruptExpired,
    InvalidAnswer,
    MissingStateKey,
    Rejected,
    Result,
    Run,
    Runner,
    SessionBusy,
    StoreError,
)
from bide.cli import pauses, targets
from bide.cli.invocation import CANCELLED, FAILED, PAUSED, Invocation
from bide.cli.progress import Progress
from bide.cli.screen import as_text, readable
from bide.stores import MemoryStore

GRACE_SECONDS = 2.0
STOP_SIGNALS = signal.SIGINT, signal.SIGTERM


@contextlib.contextmanager
def handling_signals(handler: Callable[[], None]) -> Iterator[None]:
    previous = {number: signal.signal(number, lambda *_: handler()) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, old)


async def until_signal(serving: Coroutine[Any, Any, None]) -> int:
    """The first signal stops the runs at a safe point. The second leaves them as after a crash."""
    task = asyncio.create_task(serving)

    def on_signal() -> None:
        if task.cancelling():
            os._exit(CANCELLED)
        task.get_loop().call_soon_threadsafe(task.cancel)

    with handling_signals(on_signal), contextlib.suppress(asyncio.CancelledError):
        await task
        return 0
    return CANCELLED


def login_name() -> str | None:
    with contextlib.suppress(KeyError, OSError):  # A container's user may have none.
        return getpass.getuser()
    return None


class Driver:
    def __init__(self, call: Invocation, target: str, by: str | None = None) -> None:
        store = call.store  # Before the target can change the directory or the environment.
        if call.json:
            call.screen.reserve_stdout()
        self._root, found_at = targets.load(target)
        if call.target or not store.is_local:
            call.target = found_at
        self._runner = Runner(self._root, store=store, target=found_at)
        self._call, self._screen, self._by = call, call.screen, by or login_name()

    def start(self, prompt: Any, **options: Any) -> int:
        try:
            return self._see_through(partial(self._runner.run, targets.as_input(self._root, prompt), **options))
        except SessionBusy as error:
            if (last := error.run) is None:
                raise
            resume, abandon = (self._call.command(name, last.run_id) for name in ("resume", "abandon"))
            raise BideError(
                f"Session {last.session_id} is busy with a {last.status} run. Try `{resume}` or `{abandon}`. "
                "Or give --if-busy queue, alongside or replace."
            ) from None

    def resume(self, run_id: str, answers: dict[str, Any]) -> int:
        return self._see_through(partial(self._runner.resume, run_id, answers, by=self._by))

    def _see_through(self, begin: Callable[..., Run]) -> int:
        """On a terminal, go on through the run's pauses. Returns the exit status."""
        call = self._call
        result = call.wait(self._drive(begin))
        while result and result.status == "paused" and call.can_ask:
            try:
                answers = {result.interrupts[0].id: pauses.ask(self._screen, result.interrupts[0])}
            except (KeyboardInterrupt, EOFError):
                break
            self._screen.say()
            resume = partial(self._runner.resume, result.run_id)
            try:
                result = call.wait(self._drive(partial(resume, answers, by=self._by)))
            except InvalidAnswer as error:
                self._screen.error(error)
            except InterruptExpired as error:
                self._screen.error(error)
                result = call.wait(self._drive(resume))
        return self._report(result) if result else FAILED

    async def _drive(self, begin: Callable[..., Run]) -> Result | None:
        """Until the run stops. A failure is reported here, and gives None."""
        progress = Progress(self._screen, self._call.streams)
        run = begin(listeners=[] if self._call.json else [progress])
        with self._stopping_on_signals(run):
            await run.start()
            if (await self._runner.info(run.run_id)).status == "queued":
                self._screen.note((f"Run {run.run_id} is queued behind its session's unfinished run.", "yellow"))
            try:
                result = await run
            except (Exception, SystemExit) as error:
                progress.finish()
                await self._report_failure(run.run_id, error)
                return None
        if not isinstance(result.output, str | None):  # As it is stored, whatever its Python type.
            result = await self._call.archive.get(run.run_id)
        output = readable(result.output)
        if not progress.finish(output) and output is not None and not self._call.json:
            self._screen.say(as_text(output).removesuffix("\n"))
        return result

    @contextlib.contextmanager
    def _stopping_on_signals(self, run: Run) -> Iterator[None]:
        loop, signals = asyncio.get_running_loop(), 0
        give_up = threading.Timer(GRACE_SECONDS, self._give_up, [run.run_id])

        async def stop(now: bool) -> None:
            if not now:
                self._screen.note(("Stopping at the next safe point. Press Ctrl-C again to stop now.", "yellow"))
            await run.cancel("now" if now else "safe_point")

        def on_signal() -> None:
            nonlocal signals
            signals += 1
            asyncio.run_coroutine_threadsafe(stop(now=signals > 1), loop)
            if signals == 2:
                give_up.start()

        with handling_signals(on_signal):
            try:
                yield
            finally:
                give_up.cancel()

    def _give_up(self, run_id: str) -> None:
        """A sync tool can't be stopped, so the process ends under it. The resumed run asks what became of the call."""
        try:
            if self._call.json:
                self._screen.json(replace(asyncio.run(self._runner.get(run_id)), status="crashed"))
            self._screen.note(self._how_to_resume(run_id, "was cut off during a call"))
        finally:
            os._exit(CANCELLED)

    def _report(self, result: Result) -> int:
        if self._call.json:
            self._screen.json(result)
        elif result.status == "abandoned":
            self._screen.say(f"Run {result.run_id} was abandoned.")
        elif result.status == "paused":
            pauses.present_with_commands(self._call, result, shown=int(self._call.can_ask))
            self._screen.say(f"\nRun {result.run_id} is paused.", self._lost or "")
        elif result.status != "completed":
            what = "was stopped" if result.status == "cancelled" else f"is {result.status}"
            self._screen.say(self._how_to_resume(result.run_id, what))
        return {"completed": 0, "paused": PAUSED}.get(result.status, CANCELLED)

    async def _report_failure(self, run_id: str, error: BaseException) -> None:
        self._screen.error(error)
        if isinstance(error, MissingStateKey):  # A resume would only fail in the same way.
            self._screen.note(f"Run {run_id} failed. Start a new one, with --state KEY=VALUE.")
        elif isinstance(error, Rejected) and not self._lost:
            resume, abandon = (self._call.command(name, run_id) for name in ("resume", "abandon"))
            self._screen.note(f"Run {run_id} failed. `{resume}` asks again, and `{abandon}` closes it.")
        else:
            self._screen.note(self._how_to_resume(run_id, "failed"))
        if self._call.json:
            with contextlib.suppress(StoreError):
                self._screen.json(await self._runner.get(run_id))

    @property
    def _lost(self) -> str | None:
        return " The memory store can't keep it." if isinstance(self._call.store, MemoryStore) else None

    def _how_to_resume(self, run_id: str, what_happened: str) -> str:
        advice = self._lost or f" Go on with: {self._call.command('resume', run_id)}"
        return f"Run {run_id} {what_happened}.{advice}"
