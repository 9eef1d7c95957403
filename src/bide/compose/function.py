"""A function as a node: sync or async, taking and giving a value or a stream."""

import asyncio
import inspect
from collections import abc
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import aclosing, closing
from functools import partial
from typing import Any, get_args, get_origin

from bide.agents.live import announcer
from bide.compose.annotations import choices, class_of, name_of
from bide.compose.calling import Call
from bide.compose.packing import NO_CHUNKS
from bide.compose.parts import Work
from bide.compose.streams import JOINABLE, join_chunks, own_copy, take_turns
from bide.errors import InvalidGraph
from bide.events import NodeDelta
from bide.functions import annotation_of, in_thread, is_async, layers, resolved, underlying
from bide.messages import as_texts
from bide.schemas import result_json
from bide.tools.parameters import split_parameters
from bide.values import as_text

_STREAMS = (abc.AsyncIterator, abc.AsyncIterable, abc.AsyncGenerator)
_SYNC_STREAMS = (abc.Iterator, abc.Iterable, abc.Generator)
Join = Callable[[list[Any]], Any]


class Function(Work):
    kind, has_effect = "function", True

    def __init__(self, fn: Callable[..., Any], join: Join | None = None) -> None:
        self._fn, self._join, self._is_async = fn, join, is_async(fn)
        self._read_parameters()
        self.gives = fn if isinstance(fn, type) else annotation_of(fn, "return")
        called = [*layers(fn), underlying(fn)]
        yields = any(inspect.isasyncgenfunction(each) or inspect.isgeneratorfunction(each) for each in called)
        is_stream = class_of(self.gives) in _STREAMS + (_SYNC_STREAMS if yields else ())
        self.gives_stream = yields or is_stream
        if self.gives_stream:
            self.gives = _chunk_type(self.gives) if is_stream else Any
            kinds = [class_of(choice) for choice in choices(self.gives)]
            if not join and not all(kind is None or issubclass(kind, JOINABLE) for kind in kinds):
                raise InvalidGraph(f"its chunks of type {name_of(self.gives)} can't be joined. Give it a join function")
        elif join:
            raise InvalidGraph("it has a join function, but doesn't stream")

    def _read_parameters(self) -> None:
        try:
            parameters, self._contexts = split_parameters(self._fn)
            names = list(inspect.signature(self._fn).parameters)
        except ValueError:  # A builtin with no signature.
            self._input: str | int | None = 0
            self._contexts = []
            return
        first, rest = next(iter(parameters.values()), None), list(parameters.values())[1:]
        variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
        if unfilled := [each.name for each in rest if each.default is each.empty and each.kind not in variadic]:
            raise InvalidGraph(
                f"nothing fills its parameter {unfilled[0]!r}. A node takes one input, which may be a dataclass or a "
                "dict, and a parameter annotated Context"
            )
        self._input = None
        if first and first.kind is not first.VAR_KEYWORD:
            self._input = 0 if first.name == names[0] and first.kind is not first.KEYWORD_ONLY else first.name
            self.takes = annotation_of(self._fn, first.name)
        if (get_origin(self.takes) or self.takes) in _STREAMS:
            self.takes, self.takes_stream = _chunk_type(self.takes), True
            if not self._is_async:
                raise InvalidGraph("it reads a stream, so it must be async")

    def run(self, call: Call) -> Coroutine[Any, Any, Any]:
        if self.takes_stream:
            return self._apply_to_chunks(call)
        return self._apply(call, None if self._input is None else call.inflow.value())

    async def _apply_to_chunks(self, call: Call) -> Any:
        async with aclosing(call.inflow.chunks()) as chunks:
            return await self._apply(call, chunks)

    def _bound(self, input: Any, ctx: Any) -> Callable[[], Any]:
        fn = partial(self._fn, **dict.fromkeys(self._contexts, ctx)) if self._contexts else self._fn
        if self._input == 0:
            return partial(fn, input)
        return partial(fn, **{self._input: input}) if isinstance(self._input, str) else fn

    async def _apply(self, call: Call, input: Any) -> Any:
        bound = self._bound(input, call.context() if self._contexts else None)
        if self._is_async:
            result = bound()
        else:
            result = await in_thread(partial(_drained, bound, call), call.deadline.abandon if call.deadline else None)
        if inspect.isawaitable(result):
            result = await result
        if isinstance(result, AsyncIterator):
            result = await _collected(result, call)
        if not isinstance(result, _Chunks):
            return result
        return (self._join or join_chunks)(result) if result else NO_CHUNKS


class Condition(Function):
    """A branch's function. It has no effects, so it needs no thread and can only read the state."""

    async def _apply(self, call: Call, input: Any) -> Any:
        ctx = call.context(read_only=True) if self._contexts else None
        if self._is_async:
            await call.scope.execution.checkpoint()  # It may take long, and the node's output is not stored yet.
        choice = await resolved(self._bound(input, ctx)())
        if ctx:
            ctx._check_unchanged()
        return choice


def _chunk_type(stream: Any) -> Any:
    return (get_args(stream) or [Any])[0]


class _Chunks(list[Any]):
    """What a function has yielded."""


def _drained(bound: Callable[[], Any], call: Call) -> Any:
    """Call a sync function, in its thread."""
    if not inspect.isgenerator(result := bound()):
        return result
    chunks, send, scope = _Chunks(), _sender(call), call.scope
    with closing(result):
        for chunk in result:
            # A thread can't be stopped, but a generator can be, where it yields.
            if scope.closed or (scope.task and scope.task.cancelling()):
                raise asyncio.CancelledError
            chunks.append(own_copy(chunk))
            scope.execution.loop.call_soon_threadsafe(send, chunks[-1])
    return chunks


async def _collected(stream: AsyncIterator[Any], call: Call) -> _Chunks:
    chunks, send = _Chunks(), _sender(call)
    try:
        async for chunk in stream:
            chunks.append(own_copy(chunk))
            send(chunks[-1])
            await take_turns(len(chunks))
    finally:
        if inspect.isasyncgen(stream):
            await stream.aclose()
    return chunks


def _sender(call: Call) -> Callable[[Any], None]:
    announce, scope = announcer(call.scope), call.scope

    def send(chunk: Any) -> None:
        if not scope.closed:
            call.outlet.put(chunk)
            if scope.execution.on_live_event:
                announce(NodeDelta(as_text(result_json(as_texts(chunk), [])), call.node.name))

    return send
