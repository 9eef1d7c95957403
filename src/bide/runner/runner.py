"""Starting and resuming runs."""

import asyncio
import contextlib
import contextvars
import secrets
import weakref
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Self, TypedDict, Unpack

from msgspec.structs import replace

from bide.agents import middleware as agent_middleware
from bide.agents.base import BaseAgent, T_co
from bide.agents.middleware import Middleware, hook
from bide.agents.payloads import MESSAGE
from bide.agents.prompts import Language
from bide.agents.toolbox import toolsets_in
from bide.errors import RunBusy, RunNotFound, UsageError
from bide.events import Status
from bide.functions import resolved
from bide.messages import Message, scrubbed
from bide.models import close_connections
from bide.runner.active import ActiveRuns
from bide.runner.archive import Archive
from bide.runner.control import Cancelled
from bide.runner.feed import Listener, checked
from bide.runner.following import Dispatcher
from bide.runner.recovery import Recovery
from bide.runner.resuming import Resume, Takeover
from bide.runner.run import Run
from bide.runner.settings import RunSettings
from bide.runner.starting import Start
from bide.runner.stored import Result
from bide.runner.turns import IfBusy
from bide.stores import RunInfo, Store, When
from bide.tools import Toolset
from bide.values import check_name

_MOST_TRANSFERS = 300  # Each nests one step deeper, and steps nest 400 deep at most.


class _Options(TypedDict, total=False):
    deps: Any
    settings: RunSettings | None
    listeners: Sequence[Listener]


class _RunOptions(_Options, total=False):
    run_id: str | None
    session_id: str | None
    user_id: str | None
    state: Mapping[str, Any] | None
    if_busy: IfBusy


class _ResumeOptions(_Options, total=False):
    by: str | None


class Runner(Archive[T_co]):
    """Runs one root agent on one store. `async with` closes it, and is optional in a script.

    Args:
        root: The agent.
        store: A `Store`, `"memory"` or `"sqlite:///path"`. The default is `BIDE_STORE`, else `.bide/bide.db`.
        middleware: Plugins, which apply to every agent, outside the agent's own middleware.
        listeners: Sync or async functions that get every event of every run.
        deps: What tools get as `ctx.deps`, unless a run brings its own.
        make_deps: A function, sync or async, from a `RunInfo` to the `deps` of a run that brings none, such as one
            that is recovered.
        recover: Take over this root's crashed, drained and queued runs, of all tenants, and fire expiries.
        remote: Execute nothing here, and hand each run to `bide worker`. It needs PostgreSQL.
        stream: Whether models are asked to stream.
        language: That of bide's own prompts.
        hide_transfers: Leave transfer calls and their results out of what models see.
        max_transfers: How often agents may transfer in a row.
        target: Where the command line finds the root, such as `"/app/agent.py:agent"`. It is stored with each run.
    """

    root: BaseAgent

    def __init__(
        self,
        root: BaseAgent[T_co],
        *,
        store: Store | str | None = None,
        middleware: Sequence[Middleware] = (),
        listeners: Sequence[Listener] = (),
        deps: Any = None,
        make_deps: Callable[[RunInfo], Any] | None = None,
        recover: bool = False,
        remote: bool = False,
        stream: bool = True,
        language: Language = "en",
        hide_transfers: bool = False,
        max_transfers: int = 25,
        target: str | None = None,
    ) -> None:
        if not isinstance(root, BaseAgent):
            raise UsageError(f"A runner needs an agent, not {root!r:.100}.")
        if not 1 <= max_transfers <= _MOST_TRANSFERS:
            raise UsageError(f"max_transfers must be 1 to {_MOST_TRANSFERS}. For more, use a Supervisor or a loop.")
        root._check_as_root()
        super().__init__(store, language=language)
        self.root, self.listeners, self.deps, self.stream = root, checked(listeners), deps, stream
        self.hide_transfers, self.max_transfers, self.target = hide_transfers, max_transfers, target
        self.middleware = agent_middleware.checked(middleware)
        if remote and (recover or deps is not None):
            raise UsageError(
                "A remote runner executes nothing, so it takes no deps and leaves recovery to the workers."
            )
        if not (make_deps is None or callable(make_deps)):
            raise UsageError("make_deps must be a function of a RunInfo.")
        self.make_deps, self.recover, self.remote = make_deps, recover, remote
        self._expects_takeover = recover or remote
        self._dispatcher = _dispatcher_for(self.store) if remote else None
        self._active, self._whole = ActiveRuns(self.store), weakref.ref(self)
        # Weak, because code may build a new agent for each run.
        self._resources = weakref.WeakValueDictionary[int, Middleware | Toolset]()
        self._note_middleware(self.middleware)
        for agent in root._everyone():
            self._note_resources(agent)
            if any(hook(each, "before_run") and each not in self.middleware for each in agent.middleware):
                raise UsageError(f"A middleware of {agent.name!r} has before_run. Give it to Runner(middleware=...).")

    def run(
        self,
        input: Any,
        *,
        run_id: str | None = None,
        session_id: str | None = None,
        user_id: str | None = None,
        state: Mapping[str, Any] | None = None,
        deps: Any = None,
        settings: RunSettings | None = None,
        listeners: Sequence[Listener] = (),
        if_busy: IfBusy = "error",
    ) -> Run[T_co]:
        """A new run on text, content blocks, messages or the root's input type.

        Runs with one `session_id` are one conversation with one state. If that session's last run is running, paused
        or crashed, `if_busy` decides: `"error"` raises `SessionBusy`, `"queue"` waits for it, `"replace"` stops and
        abandons it, and `"alongside"` waits only until it is paused.
        `settings` override those of every agent or, as a dict, of the named ones. They are stored with the run.
        """
        run_id = secrets.token_hex(8) if run_id is None else run_id
        state = {} if state is None else state
        start = Start(self, input, run_id, session_id, user_id, state, deps, settings, if_busy)
        return Run(self, run_id, start, self._with_own(listeners))

    def resume(
        self,
        run_id: str,
        answers: Mapping[str, Any] | None = None,
        *,
        by: str | None = None,
        deps: Any = None,
        settings: RunSettings | None = None,
        listeners: Sequence[Listener] = (),
    ) -> Run[T_co]:
        """Continue a paused, cancelled, failed or crashed run. `answers` are by interrupt id, and stored with `by`.

        `settings` replace those that the run was given before.
        """
        resume = Resume(self, run_id, {} if answers is None else answers, by, deps, settings)
        return Run(self, run_id, resume, self._with_own(listeners))

    def run_sync(self, input: Any, **options: Unpack[_RunOptions]) -> Result[T_co]:
        """`run`, for code that isn't async. It works in a notebook too."""
        return self._block_on(self.run(input, **options))

    def resume_sync(
        self, run_id: str, answers: Mapping[str, Any] | None = None, **options: Unpack[_ResumeOptions]
    ) -> Result[T_co]:
        """`resume`, for code that isn't async."""
        return self._block_on(self.resume(run_id, answers, **options))

    async def advance(self, run_id: str, *, listeners: Sequence[Listener] = ()) -> Result[T_co] | None:
        """Go on with a run if it is crashed, drained or next in its queue, or if an approval has expired.

        Otherwise return None, so it is safe to call at any time, from any number of processes.
        """
        run = Run[T_co](self, run_id, Takeover(self, run_id), self._with_own(listeners))
        try:
            await run.start()
        except (RunBusy, RunNotFound):
            return None
        return await run

    async def send(self, run_id: str, input: Any) -> None:
        """Store a user message, which the model gets before its next call. Raises `RunFinished` if it is too late."""
        check_name(run_id, "run_id")
        if not self.root._can_be_steered:
            raise UsageError(f"{self.root.name!r} is a graph, which takes input only at its start or at a pause.")
        given = await self._admitted(input)
        parts = given if isinstance(given, list | tuple) else [given]
        message = given if isinstance(given, Message) else Message.user(*parts)
        if message.role != "user" or message.tool_calls or message.tool_results or not (message.text or message.media):
            raise UsageError("send takes text, content blocks or one user message, and not an empty one.")
        await self.store.post(run_id, MESSAGE.dump(replace(message, author=None), "The message"))

    async def cancel(self, run_id: str, when: When = "safe_point", timeout: float | None = 30) -> Cancelled:
        for run in self._active.here():
            is_it = run.run_id == run_id and run._runner.store.tenant == self.store.tenant and run._control.execution
            if is_it and (outcome := await run.cancel(when, timeout)) != "finished":
                return outcome
        return await super().cancel(run_id, when, timeout)

    async def drain(self, timeout: float | None = 30) -> None:
        """Stop all runs at a safe point, or after `timeout` at once, for another process to take over.

        From then on this runner recovers nothing, and a run that it is given is stored and left to others too.
        """
        if self._is_view:
            raise UsageError("Drain the runner itself, not one that is scoped to a tenant.")
        self._active.draining = (timeout,)
        await self._stop_all(lambda run: run._drain(timeout))

    async def __aenter__(self) -> Self:
        self._start_recovery()
        return self

    async def close(self) -> None:
        """Cancel the runs that execute on this event loop now, wait until that is saved, and free what it holds."""
        await self._stop_all(Run._leave)
        if self._is_view:
            return
        await self._active.join_threads()
        async with contextlib.AsyncExitStack() as closing:
            closing.push_async_callback(super().close)
            closing.push_async_callback(self._close_connections)
            for each in list(self._resources.values()):
                if isinstance(each, Middleware):
                    closing.push_async_callback(_close, each)

    async def _stop_all(self, stop: Callable[[Run], None]) -> None:
        recovery = self._active.recovery
        if self._is_view or not (recovery and recovery.is_here):
            return await self._active.stop_all(stop, self.store.tenant)
        await recovery.stop()
        await self._active.stop_all(stop, self.store.tenant)
        await recovery.finish()
        if self._active.recovery is not recovery:  # A run that came meanwhile has started it again.
            await self._stop_all(stop)

    def _start_recovery(self) -> None:
        active = self._active
        if self.recover and not active.draining and not (active.recovery and active.recovery.is_alive):
            active.recovery = Recovery(self._whole() or self)

    def _add(self, run: Run) -> None:
        self._active.add(run)
        if self._active.draining:
            run._drain(*self._active.draining)
        elif self.recover and not isinstance(run._opening, Takeover):
            self._start_recovery()

    def _session_moved(self, run: RunInfo) -> None:
        self._active.wake(run)
        if (recovery := self._active.recovery) and recovery.is_here:
            recovery.session_moved(run)

    async def _mark(self, info: RunInfo, position: int, status: Status, error: str | None = None) -> None:
        await super()._mark(info, position, status, error)
        if self._dispatcher:
            await self._dispatcher.dispatch_next(info)

    async def _admitted(self, input: Any) -> Any:
        """What plugins make of an input before it is stored."""
        for plugin in self.middleware:
            if (other := await resolved(plugin.before_run(input))) is not None:
                input = other
        with contextlib.suppress(RecursionError):  # It is refused for its depth next.
            return scrubbed(input)
        return input

    def _with_own(self, listeners: Sequence[Listener]) -> tuple[Listener, ...]:
        return self.listeners + tuple(each for each in checked(listeners) if each not in self.listeners)

    def _note_resources(self, agent: BaseAgent) -> None:
        self._note_middleware(agent.middleware)
        for toolset in agent._toolsets():
            self._resources[id(toolset)] = toolset

    def _note_middleware(self, middleware: Sequence[Middleware]) -> None:
        for each in middleware:
            self._resources[id(each)] = each
            for toolset in toolsets_in(each.tools):
                self._resources[id(toolset)] = toolset

    async def _close_connections(self) -> None:
        """Those on this event loop. They open again when they are needed."""
        async with contextlib.AsyncExitStack() as closing:
            closing.push_async_callback(close_connections)
            if self._dispatcher:
                closing.push_async_callback(self._dispatcher.close)
            for each in list(self._resources.values()):
                if isinstance(each, Toolset):
                    closing.push_async_callback(each.close)

    def _block_on(self, run: Run) -> Result:
        if self.recover:
            raise UsageError(
                "A runner that recovers runs needs a lasting event loop. Use `async with`, and await runs."
            )

        async def main() -> Result:
            try:
                return await run
            finally:
                await self._close_connections()
                if self._owns_store:
                    await self.store.close()

        if not _in_event_loop():
            return asyncio.run(main())
        with ThreadPoolExecutor(1) as thread:
            result = thread.submit(contextvars.copy_context().run, asyncio.run, main())
            try:
                return result.result()
            except KeyboardInterrupt:
                with contextlib.suppress(RuntimeError):  # It has just ended.
                    if run._driver:
                        run._driver.get_loop().call_soon_threadsafe(run._give_up)
                raise


def _dispatcher_for(store: Store) -> Dispatcher:
    from bide.worker import dispatcher_for

    return dispatcher_for(store)


async def _close(middleware: Middleware) -> None:
    await resolved(middleware.close())


def _in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
