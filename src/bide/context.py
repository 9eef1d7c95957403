"""What a tool or a custom agent can do inside a run."""

from collections.abc import Awaitable, Callable, Iterable, MutableMapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVarTuple, overload

from msgspec import Raw, Struct
from typing_extensions import TypeVar

from bide.artifacts import Artifacts, ReadOnlyArtifacts, RecordedArtifacts
from bide.engine import steps
from bide.engine.questions import dump_data
from bide.engine.records import Emitted, now
from bide.engine.scope import Scope, current
from bide.engine.state import State
from bide.errors import UsageError
from bide.functions import annotation_of
from bide.values import codec_for

if TYPE_CHECKING:
    from bide.agents.base import BaseAgent
    from bide.agents.usage import ModelCall
    from bide.agents.visit import Visit
    from bide.messages import Message
    from bide.models import Model, Settings, ToolSpec

D = TypeVar("D", default=Any)
T = TypeVar("T")
Item = TypeVar("Item")
Args = TypeVarTuple("Args")


class Actions(Struct, omit_defaults=True):
    """What a tool or agent wants to happen once it has ended."""

    return_directly: bool = False
    break_loop: bool = False
    exit: bool = False
    transfer: str | None = None


class Context(Generic[D]):
    """Take it through a parameter annotated `Context`, which the model never sees."""

    _explain: Callable[[Exception], str | None] | None = None
    _inner_actions: Callable[[], Actions | None] | None = None

    def __init__(self, scope: Scope, visit: "Visit", call_id: str | None = None, *, read_only: bool = False) -> None:
        self._scope, self._visit, self._execution = scope, visit, scope.execution
        self._fixed_state = State(scope, read_only=True) if read_only else None
        self._actions: Actions | None = None
        self.call_id = call_id
        """The id of the tool call, or None outside a tool."""

    @property
    def state(self) -> MutableMapping[str, Any]:
        """The session's JSON values, shared by all agents. `user:` and `app:` keys outlive it; `temp:` keys don't."""
        return self._here().state if self._fixed_state is None else self._fixed_state

    @property
    def artifacts(self) -> Artifacts:
        """The session's files, and its user's. Each call is a step."""
        if self._fixed_state is not None:
            return ReadOnlyArtifacts(self._execution.store, self.session_id, self.user_id)
        return RecordedArtifacts(self._scope, self._line)

    @property
    def deps(self) -> D:
        """What the application passed as `deps`. It is never stored."""
        deps: D = self._execution.environment.deps
        return deps

    @property
    def agent(self) -> "BaseAgent":
        return self._visit.seat.agent

    @property
    def run_id(self) -> str:
        return self._execution.info.run_id

    @property
    def session_id(self) -> str:
        return self._execution.info.session_id

    @property
    def tenant(self) -> str:
        """That of `Runner.scoped`, or else empty."""
        return self._execution.info.tenant

    @property
    def user_id(self) -> str | None:
        return self._execution.info.user_id

    @property
    def idempotency_key(self) -> str:
        """The same on every attempt of this call or step, and different for every other."""
        return self._here().idempotency_key

    @overload
    def interrupt(self, info: Any, answer: type[T]) -> T: ...
    @overload
    def interrupt(self, info: Any, answer: Any = Any) -> Any: ...
    def interrupt(self, info: Any, answer: Any = Any) -> Any:
        """Pause the run to ask. On resume the function is executed again from its top, and this returns the answer."""
        return steps.interrupt(self._line(awaited=False), info, answer)

    @overload
    def step(
        self, name: str, fn: Callable[[*Args], Awaitable[T]], *args: *Args, idempotent: bool = ...
    ) -> Awaitable[T]: ...
    @overload
    def step(self, name: str, fn: Callable[[*Args], T], *args: *Args, idempotent: bool = ...) -> Awaitable[T]: ...
    def step(self, name: str, fn: Callable[[*Args], Any], *args: *Args, idempotent: bool = False) -> Awaitable[Any]:
        """Run `fn(*args)` once and store its result, which is rebuilt from its return annotation."""
        return steps.call(self._line(), name, fn, args, idempotent)

    def run(self, agent: "BaseAgent[T]", input: Any = None, *, include_history: bool | None = None) -> Awaitable[T]:
        """Run an agent and return its output. With no `input`, it gets that of the agent that calls it.

        From a tool, a node or a hook around a call, an agent sees only its `input`, unless `include_history` is set.
        With `include_history=False` that holds anywhere, and its messages stay out of the history.
        """
        return self._visit.run_child(self._line(), agent, input, include_history)

    @property
    def last_agent(self) -> str | None:
        """In a custom agent: whom its latest `ctx.run` ended with. That is another agent if there was a transfer."""
        return self._visit.last_agent()

    def generate(
        self,
        model: "Model | str",
        messages: "Sequence[Message]",
        *,
        tools: "Sequence[ToolSpec]" = (),
        settings: "Settings | None" = None,
    ) -> "Awaitable[Message]":
        """Call a model as a step. It counts in the run's usage, joins no history, and passes only `wrap_request`."""
        from bide.agents.asking import generate

        return generate(self._line(), self._visit, model, messages, tools, settings)

    @property
    def model_calls(self) -> "Sequence[ModelCall]":
        """The requests of the whole run that have ended, nested agents and earlier stretches included, in order."""
        calls: list[ModelCall] = self._execution.environment.ledger.calls()
        return calls

    def explain(self, error: Exception) -> str | None:
        """In `wrap_tool`: what the model would be told of an error from `call_next`. None if it would fail the run."""
        return self._explain(error) if self._explain else None

    @property
    def is_answer(self) -> bool:
        """In `wrap_tool`: whether the result from `call_next` is to be the agent's output, which no model reads."""
        actions = self._inner_actions() if self._inner_actions else None
        return bool(actions and (actions.return_directly or actions.exit))

    def conversation_key(self, name: str) -> str:
        """A state key for this agent in this conversation.

        It lasts for the session. If the agent has a conversation of its own, as in a tool or a map, it is a `temp:`
        key that no other has.
        """
        return self._visit.conversation_key(name)

    @overload
    def map(
        self,
        fn: "Callable[[Context[D], Item], Awaitable[T]]",
        items: Iterable[Item],
        *,
        concurrency: int = ...,
        on_error: Literal["raise"] = ...,
    ) -> Awaitable[list[T]]: ...
    @overload
    def map(
        self,
        fn: "Callable[[Context[D], Item], Awaitable[T]]",
        items: Iterable[Item],
        *,
        concurrency: int = ...,
        on_error: Literal["collect"],
    ) -> Awaitable[list[T | Exception]]: ...
    def map(
        self, fn: Callable[..., Awaitable[Any]], items: Iterable[Any], *, concurrency: int = 16, on_error: str = "raise"
    ) -> Awaitable[list[Any]]:
        """Run `fn(ctx, item)` for each item, and return the results in order. Each item pauses and resumes alone.

        With `on_error="collect"`, an item that fails has its exception in place of its result.
        """
        steps.check_map(concurrency, on_error)
        return steps.map_items(
            self._line(),
            lambda scope, item: fn(Context(scope, self._visit, self.call_id), item),
            codec_for(annotation_of(fn, "return")),
            list(items),
            concurrency,
            collect=on_error == "collect",
        )

    def update(self, key: str, fn: Callable[[Any], T], default: Any = None) -> Awaitable[T]:
        """Set a key to `fn(its value, else default)` atomically, and return that. `fn` may be called more than once."""
        return steps.update(self._line(), key, fn, default)

    def emit(self, data: Any) -> None:
        """Store a `custom` event. Code that is being replayed doesn't emit it again."""
        scope = self._here()
        scope.check_active()
        if not scope.replaying:
            self._execution.journal.add(Emitted(scope.step.id, now(), Raw(dump_data(data, "The emitted data"))))
            self._execution.commit_soon()

    def return_directly(self) -> None:
        """Make this call's result the agent's answer, once the turn's other tools have ended."""
        self._act().return_directly = True

    def break_loop(self) -> None:
        """Leave the innermost `LoopAgent`, once the turn's tools have ended."""
        self._act().break_loop = True

    def exit(self) -> None:
        """End the run with this tool's or agent's result, once the turn's tools have ended."""
        self._act().exit = True

    def transfer(self, name: str) -> None:
        """Hand the conversation to another agent, once the turn's tools have ended."""
        self._visit.seat.target(name)
        self._act().transfer = name

    def _act(self) -> Actions:
        if self._line(awaited=False) is not self._scope or self._scope.step.kind not in ("tool", "call", "agent"):
            raise UsageError("Only a tool or agent itself can exit, transfer or leave a loop, not its steps or items.")
        self._actions = self._actions or Actions()
        return self._actions

    def _here(self) -> Scope:
        """A step's function may use its caller's context. What it does then belongs to the step."""
        reference = current.get(None)
        scope = reference() if reference else None
        return scope if scope and scope.execution is self._execution else self._scope

    def _line(self, awaited: bool = True) -> Scope:
        if self._fixed_state is not None:
            raise UsageError("This context is read-only. Take steps and ask questions in a tool.")
        self._visit.check_not_exiting()
        return steps.own_line(self._here(), awaited)

    def _check_unchanged(self) -> None:
        """Refuse a change that was made in place through a read-only context."""
        if self._fixed_state is not None:
            self._fixed_state.save(final=True)
