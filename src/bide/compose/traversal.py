"""Running a graph: each node as soon as it can, to its own end or pause."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Any

from bide.agents.payloads import PACKED, Packed
from bide.compose import branching
from bide.compose.calling import Call, run_node
from bide.compose.inflow import Inflow
from bide.compose.packing import NO_CHUNKS
from bide.compose.plan import Place, Plan
from bide.compose.streams import CLOSED, Broken, Outlet, Stream
from bide.compose.tokens import Arrivals, Tokens
from bide.engine import questions
from bide.engine.execution import Pause
from bide.engine.scope import Paused, Scope
from bide.engine.tasks import wait_out
from bide.errors import NoOutput, Rejected
from bide.values import PLAIN

_NOTHING = object()


async def traverse(plan: Plan, call: Call) -> Any:
    """The graph's output. Its nodes are the children of the call's step."""
    scope = call.scope
    scope.forks = True
    while True:
        traversal = _Traversal(plan, call)
        await traversal.run()
        if not traversal.must_replay:
            break
        scope.rewind()
    if scope.paused:
        # A broken reader may go on with an answer that is given elsewhere.
        raise scope.pause(Paused.FOR_STOP if traversal.was_broken else Paused.FOR_ANSWER)
    if traversal.was_broken:
        raise Broken
    await _close_abandoned(plan, scope)
    if traversal.output is _NOTHING:
        raise NoOutput(f"{plan.name!r} ended with no value, since every way to END was skipped. Check its branches.")
    return traversal.output


class _Traversal:
    output: Any = _NOTHING
    was_broken = False
    must_replay = False  # A node finished on a retry, after others had read chunks of its first attempt.
    _error: BaseException | None = None
    _has_spare = _cancelled = False
    _busy = 0

    def __init__(self, plan: Plan, call: Call) -> None:
        self._plan, self._call, self._scope = plan, call, call.scope
        self._execution, self._context = call.scope.execution, contextvars.copy_context()
        self._tokens = Tokens(plan, lambda place, arrivals: self._jobs.append(partial(self._visit, place, arrivals)))
        self._jobs: deque[Callable[[], Awaitable[None]]] = deque([partial(self._visit, plan.start, [])])
        self._workers: set[asyncio.Task[None]] = set()
        self._slots = asyncio.Semaphore(plan.max_concurrency) if plan.max_concurrency else None
        self._guesses: list[Stream] = []  # Decisions that were made on first chunks, and are not stored yet.

    async def run(self) -> None:
        self._wake()
        try:
            while self._workers:
                await asyncio.wait(self._workers)
        except asyncio.CancelledError:
            self._cancelled = True
            await wait_out(self._workers, cancel=True)
            raise
        finally:
            if self._scope.halting:
                self._scope.halting, self._execution.branches = False, self._execution.branches - 1
        if self._error:
            raise self._error

    def _wake(self) -> None:
        """Have one spare worker. It gets a job only if the others are waiting, so a line of nodes needs one task."""
        if not self._has_spare:
            self._has_spare = True
            self._workers.add(worker := asyncio.create_task(self._work(), context=self._context.copy()))
            worker.add_done_callback(self._workers.discard)

    async def _work(self) -> None:
        self._has_spare, is_extra = False, self._busy > 0
        self._busy += 1
        self._execution.branches += is_extra
        try:
            while self._jobs and not self._cancelled:
                job = self._jobs.popleft()
                if self._jobs:
                    self._wake()
                await self._guarded(job)
                if self._busy > 1 and not self._jobs:
                    await self._guarded(self._execution.checkpoint)  # The others may take long.
        finally:
            self._busy -= 1
            self._execution.branches -= is_extra

    async def _guarded(self, job: Callable[[], Awaitable[None]]) -> None:
        try:
            await job()
        except Pause:
            self._scope.pause(self._scope.paused or Paused.FOR_STOP)
        except Broken:
            self.was_broken = True
        except BaseException as error:
            if not isinstance(error, Exception):
                self._jobs.clear()
            if self._error is None or not isinstance(error, Exception):
                self._error = error
            if not self._scope.halting:
                self._scope.halting, self._execution.branches = True, self._execution.branches + 1
        if (self._error or self._scope.paused) and self._call.visit.on_halt:
            self._call.visit.on_halt(self._scope)

    async def _visit(self, place: Place, arrivals: Arrivals) -> None:
        call, node, plan = self._call, place.node, self._plan
        inflow = call.inflow if place is plan.start else Inflow(node, arrivals, call.packer, tuple(self._guesses))
        if inflow.may_wait:
            await self._execution.checkpoint()
            await inflow.ready()
        if place is plan.end:
            self.output = await _voiding(call.outlet, inflow.relay(call.outlet))
            return
        is_read = place.streams_to_node or (place.streams_to_end and call.outlet.is_read)
        outlet = Outlet(lambda stream: self._hand_on(place, key, stream)) if is_read else CLOSED
        if place is plan.start:
            key = f"{node.name}:0"
            value = await _voiding(outlet, inflow.relay(outlet))
            packed = value if value is NO_CHUNKS else call.packer.pack(value, f"The input of {plan.name!r}")
        else:
            if self._slots:
                await self._take_slot(self._slots)
            try:
                self._scope.safe_point()
                scope = self._scope.child("node", node.name, node.entry)
                key = scope.step.key
                packed = await run_node(node, call, inflow, outlet, scope)
            except BaseException:
                outlet.void()
                raise
            finally:
                if self._slots:
                    self._slots.release()
        if outlet.stream:
            self.must_replay |= outlet.stream.broken
            outlet.stream.end(packed)
        else:
            picked = await branching.decide(place, key, packed, call) if place.branches else []
            self._tokens.pass_on(place, place.unconditional + picked, packed)

    async def _take_slot(self, slots: asyncio.Semaphore) -> None:
        if slots.locked():
            await self._execution.checkpoint()
        await slots.acquire()

    def _hand_on(self, place: Place, key: str, stream: Stream) -> None:
        self._jobs.append(partial(self._pass_stream, place, key, stream))
        self._wake()

    async def _pass_stream(self, place: Place, key: str, stream: Stream) -> None:
        """A decision is stored only after the node that it rests on, so until then it holds up what it starts."""
        if not place.branches:
            self._tokens.pass_on(place, place.unconditional, stream)
            return
        guesses = await branching.guess(place, stream, self._call)
        self._guesses.append(hold := Stream())
        try:
            self._tokens.pass_on(place, place.unconditional + branching.links_to(place, guesses), stream)
            self._wake()
            await stream.settled()
            await branching.decide(place, key, stream, self._call, guesses)
        except BaseException:
            hold.end(None)
            raise
        hold.end(NO_CHUNKS)
        self._guesses.remove(hold)


async def _voiding(outlet: Outlet, work: Awaitable[Any]) -> Any:
    try:
        return await work
    except BaseException:
        outlet.void()
        raise


async def _close_abandoned(plan: Plan, scope: Scope) -> None:
    """A node that a first chunk had picked may not be picked again after a crash. Its effect must not go unnoticed."""
    skipped = scope.skipped()
    if skipped and any(place.decides_early for place in plan.places.values()):
        for step in skipped:
            if (place := plan.places.get(step.name)) and place.node.reads_early:
                await scope.again(step).run(partial(_abandon, place.node.idempotent), PACKED)
    if skipped:
        scope.check_nothing_skipped()


async def _abandon(idempotent: bool, scope: Scope) -> Packed:
    step = scope.step
    if not questions.was_doubted(step) and ((step.in_doubt and not idempotent) or any(step.doubts_below())):
        info = (
            f"{step.name} was cut off and may have taken effect. Its branch now leads elsewhere, so it won't run again."
        )
        questions.put_in_doubt(scope, PLAIN, info)
    with suppress(Rejected):
        questions.known_outcome(scope, PLAIN, idempotent=True)
    return NO_CHUNKS
