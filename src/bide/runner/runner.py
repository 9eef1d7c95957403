"""Starting and resuming runs."""

import asyncio
import contextlib
import contextvars
import secrets
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypedDict, Unpack

from bide.agents import middleware as agent_middleware
from bide.agents.base import BaseAgent, T_co
from bide.agents.middleware import Middleware, hook
from bide.agents.prompts import Language
from bide.agents.toolbox import toolsets_in
from bide.errors import UsageError
from bide.functions import resolved
from bide.models import close_connections
from bide.runner.active import ActiveRuns
from bide.runner.archive import Archive
from bide.runner.feed import Listener, checked
from bide.runner.opening import IfBusy, Resume, Start
from bide.runner.run import Cancelled, Run
from bide.runner.settings import RunSettings
from bide.runner.stored import Result
from bide.stores import Store, When
from bide.tools import Toolset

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
        self._active = ActiveRuns(self.store)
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
        or crashed, `if_busy` raises `SessionBusy` or, with `"replace"`, stops and abandons it.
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

    async def cancel(self, run_id: str, when: When = "safe_point", timeout: float | None = 30) -> Cancelled:
        for run in self._active.here():
            if run.run_id == run_id and run._execution and (outcome := await run.cancel(when, timeout)) != "finished":
                return outcome
        return await super().cancel(run_id, when, timeout)

    async def close(self) -> None:
        """Cancel the runs on this event loop now, wait until that is saved, and free threads and connections."""
        await self._active.stop_all()
        async with contextlib.AsyncExitStack() as closing:
            closing.push_async_callback(super().close)
            closing.push_async_callback(self._close_connections)
            for each in list(self._resources.values()):
                if isinstance(each, Middleware):
                    closing.push_async_callback(_close, each)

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
            for each in list(self._resources.values()):
                if isinstance(each, Toolset):
                    closing.push_async_callback(each.close)

    def _block_on(self, run: Run) -> Result:
        async def main() -> Result:
            try:
                return await run
            finally:
                await self._close_connections()
                await Archive.close(self)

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


async def _close(middleware: Middleware) -> None:
    await resolved(middleware.close())


def _in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
