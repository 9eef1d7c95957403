"""What `Middleware.observe` sees of a step while it executes."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

from msgspec import Raw

from bide.agents.live import origin, path_of
from bide.agents.payloads import AGENT_OUTCOME, CALL, CALL_OUTCOME, NODE_ENTRY, PACKED, TURN
from bide.agents.usage import billed_for, is_request
from bide.engine import failures
from bide.engine.records import Noted
from bide.engine.scope import Scope
from bide.messages import Usage
from bide.models.base import Destination, destination_of
from bide.values import PLAIN, decode

log = logging.getLogger("bide")
Kind = Literal["agent", "graph", "node", "step", "model", "tool"]
Observer = Callable[["Observed"], AbstractContextManager[Any] | None]


class Observed:
    """One stretch of one step. A step that pauses is observed again when it is resumed.

    Attributes:
        name: That of the agent, graph, node, step, model or tool.
        resumed: Whether it had started before the run was last resumed.
        status: `"running"` until it ends. A tool call that gave the model an error has `"failed"`.
        error: The type and message of what made it fail.
        exception: That error itself.
    """

    status: Literal["running", "completed", "failed", "paused", "cancelled"] = "running"
    error: str | None = None
    exception: Exception | None = None

    def __init__(self, scope: Scope, kind: Kind) -> None:
        self._scope, self._step, self._journal = scope, scope.step, scope.execution.journal
        info = scope.execution.info
        self.kind, self.run_id, self.session_id, self.user_id = kind, info.run_id, info.session_id, info.user_id
        self.name: str = decode(self._step.started.input) if kind == "model" else self._step.name
        self.resumed = self._step.id < scope.execution.first_new_step

    @property
    def path(self) -> tuple[str, ...]:
        return path_of(self._step)

    @property
    def agent(self) -> str:
        """The name of the innermost agent or graph that it is, or is in."""
        return str(origin(self.run_id, self._step)["agent"])

    @property
    def address(self) -> str:
        return self._step.address

    @property
    def is_root(self) -> bool:
        return self._step.id == 1

    @property
    def node_kind(self) -> str | None:
        """For a node, such as `"function"` or `"map"`."""
        return NODE_ENTRY.load(self._step.started.input).kind if self.kind == "node" else None

    @property
    def input(self) -> Any:
        """A tool's `ToolCall`, or an agent's or node's input as JSON. Once it has ended, a model's `ModelRequest`."""
        if self.kind == "tool":
            return CALL.load(self._step.started.input)
        return self._scope.subject() if callable(self._scope.subject) else self._scope.subject

    @property
    def output(self) -> Any:
        """A model's reply, or else JSON data. It is None unless the step has a result."""
        if (raw := self._step.output) is None:
            return None
        match self.kind:
            case "model":
                return TURN.load(raw).reply
            case "tool":
                raw = CALL_OUTCOME.load(raw).value
            case "node":
                raw = PACKED.load(raw).json
            case "agent" | "graph":
                raw = AGENT_OUTCOME.load(raw).output
        return decode(raw)

    @property
    def usage(self) -> Usage:
        """The tokens of a model call."""
        # It has children if a deploy put middleware around it. They are the requests then.
        if self.kind != "model" or self._step.children or not (self.exception or self._step.output):
            return Usage()
        return billed_for(failures.store(self.exception)) if self.exception else self._step.result(TURN).reply.usage

    @property
    def destination(self) -> Destination | None:
        """Once a model call has ended: its `model`, `provider`, `host` and `port`. Of a `Failover`, who answered."""
        if self.kind != "model" or not (request := self.input):
            return None
        reply = self.output or getattr(self.exception, "reply", None)
        return destination_of(request.model, getattr(reply, "model", None))

    @property
    def streamed(self) -> bool:
        """Whether it is a model call that asks for a stream."""
        return self.kind == "model" and self._step.kind != "generate" and self._scope.execution.environment.stream

    def remember(self, key: str, value: Any) -> None:
        """Store a JSON value with the run, where only `recall` sees it."""
        self._journal.add(Noted(key, Raw(PLAIN.dump(value, f"The value of {key!r}"))))

    def recall(self, key: str) -> Any:
        """The latest value that was remembered in this run, in any process, or None."""
        return decode(self._journal.notes.get(key, b"null"))

    def _end(self, ending: BaseException | None) -> None:
        if isinstance(ending, Exception):
            self.status, self.exception, self.error = "failed", ending, str(failures.store(ending))
        elif ending:
            execution = self._scope.execution
            is_pause = self._scope.paused and not (execution.stop_at or isinstance(ending, asyncio.CancelledError))
            self.status = "failed" if execution.error else "paused" if is_pause else "cancelled"
            self.exception = execution.error
            self.error = str(failures.store(execution.error)) if execution.error else None
        else:
            self.error = self._step.result(CALL_OUTCOME).error if self.kind == "tool" else None
            self.status, self.exception = "failed" if self.error else "completed", self._scope.reported


class Observers:
    """Those of one agent and of all around it."""

    def __init__(self, observers: Sequence[Observer], graph: Scope | None) -> None:
        self.observers, self._graph = observers, graph and graph.step

    def __call__(self, scope: Scope) -> AbstractContextManager[None]:
        step = scope.step
        kind: Any = "graph" if step is self._graph else "model" if is_request(step) else step.kind
        is_seen = kind in ("agent", "graph", "node", "step", "tool") or is_request(step)
        return self._observing(Observed(scope, kind)) if is_seen else nullcontext()

    @contextmanager
    def _observing(self, observed: Observed) -> Iterator[None]:
        entered = []
        for observer in self.observers:
            with _logged():
                if manager := observer(observed):
                    manager.__enter__()
                    entered.append(manager)
        ending = None
        try:
            yield
        except BaseException as error:
            ending = error
            raise
        finally:
            observed._end(ending)
            for manager in reversed(entered):
                with _logged():
                    manager.__exit__(None, None, None)


@contextmanager
def _logged() -> Iterator[None]:
    try:
        yield
    except Exception:
        log.exception("An observer failed")
