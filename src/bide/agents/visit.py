"""Running an agent as a step: its input and output, and the exit, loop exit or transfer that ends it."""

import contextlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from msgspec import Raw

from bide.agents import history
from bide.agents.base import BaseAgent, Seat
from bide.agents.instructions import Instruction
from bide.agents.live import path_of
from bide.agents.middleware import NO_HOOKS, Middleware, Stack, Subject, distinct, hook
from bide.agents.observing import Observers
from bide.agents.payloads import AGENT_OUTCOME, ENTRY, AgentOutcome, Entry, Input, Source
from bide.agents.prompts import Prompts
from bide.agents.routing import check_resumable
from bide.agents.usage import Ledger
from bide.agents.wrapping import WrappedAgent
from bide.context import Actions, Context
from bide.engine.journal import Step
from bide.engine.scope import Scope
from bide.engine.steps import committed
from bide.errors import ReplayMismatch, TooManyTransfers, UsageError
from bide.messages import Message
from bide.models.base import RunMemory
from bide.models.settings import Settings
from bide.values import PLAIN, decode, digest

PLACE_NOTES = ("In agent", "In node")
EVERY_AGENT = "*"


@dataclass(slots=True)
class Environment:
    """What all the agents of one run share."""

    deps: Any
    stream: bool
    prompts: Prompts
    hide_transfers: bool
    max_transfers: int
    global_instruction: Instruction
    history: Sequence[Message]  # The session so far, and this run's input.
    settings: Mapping[str, Settings]  # The run's own, by agent or under EVERY_AGENT.
    models: RunMemory
    ledger: Ledger
    plugins: tuple[Middleware, ...]
    on_visit: Callable[[BaseAgent], None]  # The runner learns of agents that nothing declares, to close what they hold.

    def settings_for(self, step: Step, own: Settings) -> Settings:
        """A key is a name or the end of a path. That of a graph or node covers all in it. Inner and longer keys win."""
        if not self.settings:
            return own
        own |= self.settings.get(EVERY_AGENT)
        for outer, inner in pairwise([*step.lineage(), step]):
            if outer is step or "node" in (outer.kind, inner.kind):
                path = path_of(outer)
                for start in reversed(range(len(path))):
                    own |= self.settings.get("/".join(path[start:]))
        return own


def note_place(error: Exception, step: Step) -> None:
    """Say where an error arose, once."""
    if not any(note.startswith(PLACE_NOTES) for note in getattr(error, "__notes__", ())):
        name = step.name if step.kind == "agent" else "/".join(path_of(step))
        error.add_note(f"{PLACE_NOTES[step.kind != 'agent']} {name!r}, at {step.address}.")


def _transferred_to(agent: Step) -> Step | None:
    last = next(reversed(agent.children.values()), None)
    return last if last and last.kind == "agent" and ENTRY.load(last.started.input).transfer else None


class Output(NamedTuple):
    value: Any
    source: Source
    raw: Raw | None = None


class _Exit(BaseException):
    """A child has ended the run, so the code of the custom agent that ran it must not go on."""


class Visit:
    """One entry into an agent."""

    scope: Scope
    latest: Output | None = None  # If the agent returns its latest child's output, that keeps its type.
    last_child: Step | None = None
    exit: Step | None = None  # The child that has ended the run.
    break_loop = is_loop = False
    was_overruled = False  # Middleware gave its output.
    middleware: tuple[Middleware, ...] = ()
    guards: "tuple[tuple[Middleware, Visit], ...]" = ()  # Each `wrap_request` around it, and whose that is.
    rewrites: tuple[tuple[Input, Input], ...] = ()  # Inputs in the history that middleware has replaced.
    earlier_entries: tuple[Message, ...] = ()  # What it had said and done when middleware ran it again.
    answered = True  # Its output is an answer of its own, fit for `output_key`.
    on_halt: Callable[[Scope], None] | None = None  # It is told of each graph in it whose node fails or pauses.

    def __init__(
        self, caller: "Visit | None", scope: Scope, seat: Seat, entry: Entry, input: Input, given: Any = None
    ) -> None:
        """Take the agent's address in `scope`. It runs once `run` is awaited."""
        self.seat, self._caller = seat, caller
        self.transfers: int = (caller.transfers if caller else 0) + entry.transfer
        ordered = bool(caller and (caller.seat.agent._speaks or scope is not caller.scope)) and not entry.transfer
        fingerprint = digest([given]) if entry.input else ""  # As it was given, before defaults were filled in.
        stored = Raw(ENTRY.dump(entry, f"The input of {seat.agent.name!r}"))
        self.scope = scope.child("agent", seat.agent.name, stored, fingerprint, ordered=ordered)
        self._entry: Entry = ENTRY.load(self.scope.step.started.input)
        self.input = self._entry.input or input
        if caller and caller.rewrites and scope is caller.scope:
            self.rewrites = caller.rewrites
        if caller and caller.guards:
            self.guards = caller.guards
        if (plugins := scope.execution.environment.plugins) or seat.agent.middleware:
            self.middleware = distinct(plugins, seat.agent.middleware)
            for each in self.middleware:
                if hook(each, "wrap_request") and all(each is not known for known, _ in self.guards):
                    self.guards += ((each, self),)
        scope.execution.environment.on_visit(seat.agent)
        if self.middleware or scope.observe:
            self._add_observers()

    def _add_observers(self) -> None:
        scope = self.scope
        observers = list(scope.observe.observers) if isinstance(scope.observe, Observers) else []
        observers += [own for each in self.middleware if (own := hook(each, "observe")) and own not in observers]
        if observers:
            scope.observe = Observers(observers, scope if hasattr(self.seat.agent, "invoke") else None)
            scope.subject = self.input.as_json

    def stack(self, subject: Subject, own_hooks: bool = True) -> Stack:
        middleware, guards = self.middleware if own_hooks else (), self.guards if subject == "model" else ()
        stack = Stack(middleware, subject) if middleware or guards else NO_HOOKS[subject]
        for guard, owner in guards:
            stack.add_innermost(guard, partial(owner._guard, guard))
        return stack

    def _guard(self, guard: Middleware, ctx: Context[Any], request: Any, call_next: Any) -> Any:
        return guard.wrap_request(Context(ctx._scope, self), request, call_next)

    def conversation_key(self, name: str) -> str:
        """`ctx.conversation_key`."""
        agent, step = self.seat.agent, self.scope.step
        apart = history.own_conversation(step) if getattr(agent, "include_history", True) else step
        if apart is None:
            return f"{name}:{agent.name}"
        return f"temp:{name}:{agent.name}:{self.scope.execution.journal.opened.nonce}-{apart.id}"

    def child(
        self, scope: Scope, agent: BaseAgent, input: Any = None, *, with_history: bool = False, apart: bool = False
    ) -> "Visit":
        if not isinstance(agent, BaseAgent):
            raise UsageError(f"ctx.run takes an agent, not {agent!r:.100}. For a function, use ctx.step.")
        scope.safe_point()
        # A model agent runs another only in a tool, which no transfer may leave.
        declared = self.seat.agent._tree.get(agent.name) is agent and not self.seat.agent._transfers
        seat = (self.seat.find(agent.name) if declared else None) or Seat(agent)
        own_input = None if input is None else agent._store_input(input)
        # An agent that is itself the tool or the node goes on with the input that was recorded.
        given = None if scope.step.kind in ("tool", "call", "node") and not scope.attempting else input
        entry = Entry(own_input or (self.input if apart else None), declared, with_history=with_history, apart=apart)
        return Visit(self, scope, seat, entry, self.input, given)

    def run_child(self, scope: Scope, agent: BaseAgent, input: Any, with_history: bool | None) -> Awaitable[Any]:
        """`ctx.run`. The address is taken here, not at the await."""
        child = self.child(scope, agent, input, with_history=bool(with_history), apart=with_history is False)

        async def run() -> Any:
            outcome = await child.run()
            # An exit goes no further than a tool, step or item.
            return self.adopt(child, outcome) if scope is self.scope else child.load(outcome)

        async def finish() -> Any:
            output = await committed(child.scope, run)
            self.check_not_exiting()
            return output

        return finish()

    def last_agent(self) -> str | None:
        """`ctx.last_agent`."""
        step = self.last_child
        while step and (target := _transferred_to(step)):
            step = target
        return step.name if step else None

    def check_not_exiting(self) -> None:
        """An exit stands even if the code swallows it."""
        if self.exit:
            raise _Exit

    def run(self) -> Awaitable[AgentOutcome]:
        return self.scope.run(self._perform, AGENT_OUTCOME)

    def load(self, outcome: AgentOutcome) -> Any:
        return self.scope.reload(lambda: self.seat.codec_of(outcome.source).load(outcome.output))

    def adopt(self, child: "Visit", outcome: AgentOutcome) -> Any:
        """Return a child's output, and take over its exit or loop exit."""
        output, self.last_child = child.load(outcome), child.scope.step
        # Of gathered children that exit, the first called counts, whichever ended first.
        if self.exit is None or (outcome.exit and child.scope.step.id < self.exit.id):
            self.exit = child.scope.step if outcome.exit else None
            if child.seat.parent:
                self.latest = Output(output, outcome.source, outcome.output)
            elif outcome.exit:  # A replay can find the agent whose type an output has only within the tree.
                self.latest = Output(decode(outcome.output), "", outcome.output)
            else:
                self.latest = Output(output, self.seat.agent.name, outcome.output)
        self.break_loop |= outcome.break_loop
        return output

    async def _perform(self, scope: Scope) -> AgentOutcome:
        agent, entry = self.seat.agent, self._entry
        if self._caller and not entry.declared:
            try:
                check_resumable(self.seat, scope.step)
            except ReplayMismatch as error:
                raise scope.execution.abort(error) from None
        try:
            if entry.route:
                return await self._transfer(entry.route[0], entry.route[1:])
            if agent._speaks:
                await scope.execution.commit()  # Users' code may take long, and what came before is not stored yet.
            ctx: Context[Any] = Context(scope, self)
            output = await scope.settle(self._run_code(ctx))
            if self.exit and self.latest:
                scope.raise_error_beside(self.exit)
                output = self.latest.value
            return await self._conclude(output, ctx._actions or Actions())
        except Exception as error:
            note_place(error, scope.step)
            raise

    async def _run_code(self, ctx: Context[Any]) -> Any:
        with contextlib.suppress(_Exit):
            if self.middleware and (stack := self.stack("agent")):
                if not self.seat.agent._speaks:
                    self.scope.own_kinds += ("agent",)
                return await WrappedAgent(self, ctx).run(stack)
            return await self.run_agent(ctx)

    async def run_agent(self, ctx: Context[Any]) -> Any:
        with contextlib.suppress(_Exit):
            return await self.seat.agent.run(ctx, self.seat.agent._load_input(self.input))

    async def _conclude(self, output: Any, actions: Actions) -> AgentOutcome:
        agent = self.seat.agent
        passed_on = self.latest if self.latest and self.latest.value is output else None
        source = passed_on.source if passed_on and (self.exit or agent._output_codec is PLAIN) else agent.name
        source = source if self.answered else ""  # What it said on leaving is mere text.
        raw = Raw(self.seat.codec_of(source).dump(output, f"The output of {agent.name!r}"))
        exit, break_loop = bool(self.exit) or actions.exit, self.break_loop or actions.break_loop
        if agent.output_key and self.answered:
            self.scope.state[agent.output_key] = decode(raw)
        # Called as a tool, an agent is alone in its tree and has nobody to hand over to.
        successor = agent.hand_over_to if agent.hand_over_to and self.seat.find(agent.hand_over_to) else None
        target = None if exit or break_loop else actions.transfer or successor
        # A transfer that has happened stands, whatever the code says now.
        begun = _transferred_to(self.scope.step)
        self.scope.check_nothing_skipped(but=begun)
        if target := begun.name if begun else target:
            return await self._transfer(target)
        spoken = (
            (agent._speaks or self.was_overruled) and output is not None and not (passed_on and passed_on.raw == raw)
        )
        return AgentOutcome(raw, source, spoken, exit, break_loop and self._in_loop())

    def _in_loop(self) -> bool:
        """Whether a loop exit has a loop to leave, with no tool, step or item in between."""
        caller = self._caller
        return bool(caller and caller.scope is self.scope.parent and (caller.is_loop or caller._in_loop()))

    async def _transfer(self, name: str, route: tuple[str, ...] = ()) -> AgentOutcome:
        seat = self.seat.find(name)
        if seat is None:
            raise UsageError(f"{self.seat.agent.name!r} transfers to {name!r}, which is no longer in its tree.")
        if self.transfers >= self.scope.execution.environment.max_transfers and not self.scope.replaying:
            raise TooManyTransfers(
                f"Agents transferred {self.transfers} times in a row, last from {self.seat.agent.name!r} to {name!r}. "
                "Make their descriptions say who answers what, or raise the runner's max_transfers and resume."
            )
        self.scope.safe_point()
        entry = Entry(declared=True, transfer=True, route=route)
        outcome = await Visit(self, self.scope, seat, entry, self.input).run()
        return AgentOutcome(outcome.output, outcome.source, False, outcome.exit, outcome.break_loop)
