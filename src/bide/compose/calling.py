"""Running one node as a step: its pauses, retries and timeout."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from msgspec import Raw

from bide.agents.live import announcer
from bide.agents.payloads import PACKED, Packed
from bide.agents.visit import Visit, note_place
from bide.compose.expected import Expected
from bide.compose.inflow import Inflow
from bide.compose.packing import Packer
from bide.compose.parts import Node
from bide.compose.streams import Outlet
from bide.context import Context
from bide.engine import failures, questions
from bide.engine.deadline import Deadline
from bide.engine.journal import Step
from bide.engine.records import Suspended
from bide.engine.scope import Scope
from bide.errors import InvalidInput, LimitReached, NodeTimeout, OutcomeUnknown, Rejected, TooManySteps, UnstorableValue
from bide.events import Retry
from bide.interrupts import Reject
from bide.schemas import wrapped
from bide.values import Codec, decode, digest, encode

T = TypeVar("T")
log = logging.getLogger("bide")
_GATE = "?confirm"
_NEVER_RETRIED = (LimitReached, InvalidInput, Rejected, TooManySteps)
_STOP_CHECK_SECONDS = 0.1


@dataclass(slots=True)
class Call:
    """One execution of a node. `visit` is that of the outermost graph."""

    node: Node
    scope: Scope
    visit: Visit
    packer: Packer
    inflow: Inflow
    outlet: Outlet
    deadline: Deadline | None = None

    def context(self, read_only: bool = False) -> Context[Any]:
        return Context(self.scope, self.visit, read_only=read_only)

    def pack(self, output: Any) -> Packed:
        """Hold an output to the node's type, and make it ready to be stored."""
        node = self.node
        if isinstance(output, Packed):  # An empty stream.
            return output
        name = f"The output of {node.label}"
        try:
            checked = node.gives.check(output)
        except ValueError as error:
            raise UnstorableValue(f"{name} is wrong: {error}.") from None
        return self.packer.pack(checked, name)


async def run_node(node: Node, caller: Call, inflow: Inflow, outlet: Outlet, scope: Scope) -> Packed:
    """Run a node at the address of `scope`. A retry is a resume of the node, so nothing that finished in it repeats."""
    step, parent = scope.step, caller.scope
    while True:
        call = Call(node, scope, caller.visit, caller.packer, inflow, outlet)
        if node.retries:
            scope.retry_if = partial(_should_retry, call)
        if scope.observe:
            scope.subject = partial(_input_json, call)
        try:
            try:
                packed = await scope.run(partial(_perform, call), PACKED)
                break
            finally:
                if scope.task and scope.task.cancelling():  # It came while a thread ran, or the function swallowed it.
                    raise asyncio.CancelledError
        except Exception as error:
            outlet.void()
            if step.failed or not (node.retries and step.retries):
                note_place(error, step)
                raise
            await _wait_to_retry(parent, step, node.retries.delay(step.retries), error)
        scope = parent.again(step)
    # A question that was asked stands, whatever the graph says now.
    if node.pause_after or f"{step.key}#after:0" in parent.step.children:
        return await run_beside(parent.child("gate", f"{step.key}#after"), partial(_pause_after, call, packed), PACKED)
    return packed


async def run_beside(scope: Scope, body: Callable[[Scope], Awaitable[T]], codec: Codec) -> T:
    """Run a step that follows a node, and whose errors name that node."""
    try:
        return await scope.run(body, codec)
    except Exception as error:
        note_place(error, scope.step)
        raise


def _should_retry(call: Call, error: Exception) -> bool:
    policy = call.node.retries
    if not policy or call.scope.step.retries + 1 >= policy.attempts:
        return False
    if isinstance(error, _NEVER_RETRIED):
        return False
    try:
        return policy.retry_if is None or bool(policy.retry_if(error))
    except Exception:
        log.exception("The retry_if of node %r failed, so the node is not retried", call.node.name)
        return False


async def _perform(call: Call, scope: Scope) -> Packed:
    try:
        return await _ask_or_work(call)
    except InvalidInput as error:
        # After a deploy. As the node's own error, a map could collect it, and nobody would hear of the effect.
        if not (scope.attempting or scope.position) and (scope.step.in_doubt or any(scope.step.doubts_below())):
            raise scope.mismatch(f"another type of input than it began with ({str(error).rstrip('.')})") from None
        raise


async def _ask_or_work(call: Call) -> Packed:
    node, scope, step = call.node, call.scope, call.scope.step
    if node.pause_before or _GATE in step.questions:
        approved = _ask(scope, f"Paused before {node.name}.", await _whole_input(call), node.takes, call.packer.pack)
        call.inflow = Inflow(node, [(None, approved)], call.packer)
    if step.in_doubt and (not node.idempotent or questions.was_doubted(step)):
        await _show_input(call)
    if known := questions.known_outcome(scope, node.gives.codec, node.idempotent):
        return call.pack(known.value)
    scope.args = None
    if node.work.has_effect:
        return await questions.attempt(scope, partial(_effect, call), node.gives.codec)
    if step.in_doubt:
        scope.execution.journal.add(Suspended(step.id, False))  # A person has said to go on.
    try:
        return await _work(call)
    except OutcomeUnknown as doubt:
        if not (call.deadline and call.deadline.expired):
            raise
        await _show_input(call)
        questions.put_in_doubt(scope, node.gives.codec, str(doubt))


async def _whole_input(call: Call) -> Packed:
    await call.inflow.settled()
    return call.inflow.packed()


def _input_json(call: Call) -> Any:
    """For observers. It is None if it is wrong, and while its chunks still come."""
    with suppress(Exception):
        return decode(call.inflow.packed().json) if call.inflow.is_whole else None


async def _show_input(call: Call) -> None:
    """Whoever is asked if a node took effect needs to know on what."""
    with suppress(Exception):  # If the input is wrong, the node says so once it runs.
        call.scope.args = {"value": decode((await _whole_input(call)).json)}


async def _effect(call: Call) -> Packed:
    try:
        return await _work(call)
    except OutcomeUnknown:
        await _show_input(call)
        raise
    except UnstorableValue as error:
        if call.node.idempotent:
            raise
        await _show_input(call)
        raise OutcomeUnknown(f"{error} The node did run: answer with its Outcome.") from error


async def _work(call: Call) -> Packed:
    node = call.node
    if node.timeout is None:
        output = await node.work.run(call)
    else:
        call.deadline = Deadline(call.scope, node.timeout)
        late = partial(NodeTimeout, f"{node.name!r} timed out after {node.timeout:g} s.")
        output = await call.deadline.run(node.work.run(call), node.idempotent or not node.work.has_effect, late)
    if call.inflow.may_wait:
        await call.inflow.settled()  # Its result must not be stored before what it was made from.
    return call.pack(output)


async def _pause_after(call: Call, packed: Packed, scope: Scope) -> Packed:
    return _ask(scope, f"Paused after {call.node.name}.", packed, call.node.gives, call.packer.pack)


def _ask(scope: Scope, info: str, value: Packed, type: Expected, pack: Callable[[Any, str], Packed]) -> Packed:
    """Show a value, and return it or what the person put in its place."""

    def accept(answer: Raw) -> Packed:
        decision: Any = questions.decode_decision(answer)
        if isinstance(decision, Reject):
            raise Rejected(f"{info} It was rejected{': ' * bool(decision.reason)}{decision.reason}")
        if decision.args is None or decision.args == scope.args:
            return value
        return pack(type.check(type.codec.load(encode(decision.args["value"]))), "The answer")

    def schema() -> dict[str, Any]:
        return wrapped(type.codec.schema(), "value") | {"additionalProperties": False}

    scope.args = {"value": decode(value.json)}
    return questions.ask(scope, _GATE, "confirm", info, schema, accept, digest([scope.args]))


async def _wait_to_retry(parent: Scope, step: Step, delay: float, error: Exception) -> None:
    announcer(parent, step)(Retry(str(failures.store(error)), step.retries, delay))
    await parent.execution.commit()
    loop = parent.execution.loop
    until = loop.time() + delay
    while True:
        parent.safe_point()
        if loop.time() >= until:
            return
        await asyncio.sleep(min(until - loop.time(), _STOP_CHECK_SECONDS))
