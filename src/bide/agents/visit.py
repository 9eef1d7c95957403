"""Running an agent as a step: its input and output, and the exit, loop exit or transfer that ends it."""

from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Raw

from bide.agents.base import BaseAgent, Seat
from bide.agents.instructions import Instruction
from bide.agents.payloads import AGENT_OUTCOME, ENTRY, AgentOutcome, Entry, Input, Source
from bide.agents.prompts import Prompts
from bide.agents.routing import check_resumable
from bide.context import Actions, Context
from bide.engine.scope import Scope
from bide.engine.steps import committed
from bide.errors import ReplayMismatch, TooManyTransfers, UsageError
from bide.messages import Message
from bide.values import decode, digest

MAX_TRANSFERS = 25


@dataclass(slots=True)
class Environment:
    """What all the agents of one run share."""

    deps: Any
    stream: bool
    prompts: Prompts
    hide_transfers: bool
    global_instruction: Instruction
    history: Sequence[Message]  # The session so far, and this run's input.


class _Exit(BaseException):
    """A child has ended the run, so the code of the custom agent that ran it must not go on."""


class Visit:
    """One entry into an agent."""

    scope: Scope
    output: tuple[Any, Source] | None = None  # Of the latest child. If the agent returns it, it keeps its type.
    exit = break_loop = is_loop = False
    answered = True  # Its output is an answer of its own, fit for `output_key`.

    def __init__(self, caller: "Visit | None", scope: Scope, seat: Seat, entry: Entry, input: Input) -> None:
        """Take the agent's address in `scope`. It runs once `run` is awaited."""
        self.seat, self.input, self._caller = seat, entry.input or input, caller
        self.transfers: int = caller.transfers + 1 if caller and entry.transfer else 0
        ordered = bool(caller and (caller.seat.agent._speaks or scope is not caller.scope)) and not entry.transfer
        fingerprint = digest([entry.input]) if entry.input else ""
        stored = Raw(ENTRY.dump(entry, f"The input of {seat.agent.name!r}"))
        self.scope = scope.child("agent", seat.agent.name, stored, fingerprint, ordered=ordered)

    def child(self, scope: Scope, agent: BaseAgent, input: Any = None, *, with_history: bool = False) -> "Visit":
        if not isinstance(agent, BaseAgent):
            raise UsageError(f"ctx.run takes an agent, not {agent!r:.100}. For a function, use ctx.step.")
        scope.safe_point()
        declared = self.seat.agent._tree.get(agent.name) is agent
        seat = (self.seat.find(agent.name) if declared else None) or Seat(agent)
        own_input = None if input is None else agent._store_input(input)
        return Visit(self, scope, seat, Entry(own_input, declared, with_history=with_history), self.input)

    def run_child(self, scope: Scope, agent: BaseAgent, input: Any) -> Awaitable[Any]:
        """`ctx.run`. The address is taken here, not at the await."""
        child = self.child(scope, agent, input)

        async def finish() -> Any:
            outcome = await committed(child.scope, child._perform, AGENT_OUTCOME)
            if scope is not self.scope:  # An exit goes no further than a tool, step or item.
                return child.load(outcome)
            output = self.adopt(child, outcome)
            if outcome.exit:
                raise _Exit
            return output

        return finish()

    def run(self) -> Awaitable[AgentOutcome]:
        return self.scope.run(self._perform, AGENT_OUTCOME)

    def load(self, outcome: AgentOutcome) -> Any:
        return self.seat.codec_of(outcome.source).load(outcome.output)

    def adopt(self, child: "Visit", outcome: AgentOutcome) -> Any:
        """Return a child's output, and take over its exit or loop exit."""
        output = child.load(outcome)
        if not self.exit:
            # Only within the tree can a replay find the agent whose type the output has.
            self.output = output, outcome.source if child.seat.parent else self.seat.agent.name
        self.exit |= outcome.exit
        self.break_loop |= outcome.break_loop
        return output

    async def _perform(self, scope: Scope) -> AgentOutcome:
        agent, entry = self.seat.agent, ENTRY.load(scope.step.started.input)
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
            try:
                output = await scope.settle(agent.run(ctx, agent._load_input(self.input)))
            except _Exit:
                assert self.output
                output = self.output[0]
            return await self._conclude(output, ctx._actions or Actions())
        except Exception as error:
            if not any(note.startswith("In agent ") for note in getattr(error, "__notes__", ())):
                error.add_note(f"In agent {agent.name!r}, at {scope.step.address}.")
            raise

    async def _conclude(self, output: Any, actions: Actions) -> AgentOutcome:
        agent = self.seat.agent
        passed_on = self.output is not None and self.output[0] is output
        source = self.output[1] if self.output and passed_on else agent.name
        raw = Raw(self.seat.codec_of(source).dump(output, f"The output of {agent.name!r}"))
        exit, break_loop = self.exit or actions.exit, self.break_loop or actions.break_loop
        if agent.output_key and self.answered:
            self.scope.state[agent.output_key] = decode(raw)
        if (target := actions.transfer or agent.hand_over_to) and not (exit or break_loop):
            return await self._transfer(target)
        spoken = agent._speaks and not passed_on and output is not None
        return AgentOutcome(raw, source, spoken, exit, break_loop and self._in_loop())

    def _in_loop(self) -> bool:
        """Whether a loop exit has a loop to leave, with no tool, step or item in between."""
        caller = self._caller
        return bool(caller and caller.scope is self.scope.parent and (caller.is_loop or caller._in_loop()))

    async def _transfer(self, name: str, route: tuple[str, ...] = ()) -> AgentOutcome:
        seat = self.seat.find(name)
        if seat is None:
            raise UsageError(f"{self.seat.agent.name!r} hands over to {name!r}, which is not in its tree of agents.")
        if self.transfers == MAX_TRANSFERS:
            raise TooManyTransfers(
                f"Agents transferred {MAX_TRANSFERS} times in a row, last from {self.seat.agent.name!r} to {name!r}. "
                "Make their descriptions say who answers what."
            )
        self.scope.safe_point()
        entry = Entry(declared=True, transfer=True, route=route)
        outcome = await Visit(self, self.scope, seat, entry, self.input).run()
        return AgentOutcome(outcome.output, outcome.source, False, outcome.exit, outcome.break_loop)
