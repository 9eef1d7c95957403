"""A compiled graph: an agent like any other, which can also be called in memory."""

import asyncio
import copy
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from bide.agents.base import BaseAgent, T_co
from bide.agents.conversation import with_call_ids
from bide.agents.payloads import Input, Packed
from bide.agents.visit import Output
from bide.compose.annotations import choices
from bide.compose.calling import Call
from bide.compose.control import Subgraph
from bide.compose.inflow import Inflow
from bide.compose.nodes import make_node
from bide.compose.packing import NO_CHUNKS, Packer, Shaped
from bide.compose.parts import Nestable
from bide.compose.source import Source
from bide.compose.streams import CLOSED, STREAM_END, Outlet, Stream
from bide.context import Context
from bide.engine.journal import Step
from bide.engine.tasks import wait_out
from bide.errors import InvalidInput, NoOutput, OutcomeUnknown, StreamBroken, UsageError
from bide.messages import Block, Message
from bide.values import PLAIN, Codec, decode

if TYPE_CHECKING:
    from bide.runner.feed import Listener
    from bide.runner.settings import RunSettings

_LIST = "list"


class CallOptions(TypedDict, total=False):
    """As for `Runner.run`."""

    state: Mapping[str, Any] | None
    deps: Any
    settings: "RunSettings | None"
    listeners: "Sequence[Listener]"


class Flow(BaseAgent[T_co], Nestable):
    """It can't be changed, and holds no run state. For a durable run, give it to a `Runner`."""

    _output_codec, _can_be_steered = PLAIN, False
    _throwaway_store: object = None  # These three are set on a copy, for one call in memory.
    _source: AsyncIterable[Any] | None = None
    _outlet = CLOSED

    def __init__(self, subgraph: Subgraph, description: str) -> None:
        super().__init__(subgraph.name, description or f"Runs the {subgraph.name} flow.")
        self._subgraph = subgraph
        # To other agents, one that takes messages is like a model agent: as a tool, it is given text.
        takes_messages = any(choice in (Message, list[Message]) for choice in choices(subgraph.takes))
        self._takes = Any if takes_messages else subgraph.takes
        self._node = make_node(self.name, subgraph, {})
        self._packer = Packer(subgraph.types())

    async def invoke(self, input: Any, **options: Unpack[CallOptions]) -> T_co:
        """Run in memory, and return the output. Nothing is kept, so a pause is an error."""
        return await copy.copy(self)._call(input, options)

    def stream(self, input: Any, **options: Unpack[CallOptions]) -> AsyncGenerator[Any, None]:
        """`invoke`, but yield the output's chunks as they come. Closing the generator cancels the run."""
        return self._stream(input, options)

    async def collect(self, chunks: AsyncIterable[Any], **options: Unpack[CallOptions]) -> T_co:
        """`invoke` on a stream."""
        return await self._reading(chunks)._call(None, options)

    def transform(self, chunks: AsyncIterable[Any], **options: Unpack[CallOptions]) -> AsyncGenerator[Any, None]:
        """`stream` on a stream."""
        return self._reading(chunks)._stream(None, options)

    async def run(self, ctx: Context[Any], input: Packed) -> Any:
        packer, node = self._packer, self._node
        if ctx._scope.execution.store is self._throwaway_store:
            ctx._scope.execution.resumable = False
        inflow = Inflow(node, [(None, input)], packer)
        if self._source is not None:
            inflow = Source(node, self._source, packer)
            ctx._visit.on_halt = inflow.give_up
        output = await self._subgraph.run(Call(node, ctx._scope, ctx._visit, packer, inflow, self._outlet))
        if output is NO_CHUNKS:
            if not self._outlet.is_read:
                raise NoOutput(f"{self.name!r} ended with an empty stream, where a value is needed.")
            self._outlet.stream = self._outlet.stream or Stream()
            return None
        if (shape := packer.pack(output, f"The output of {self.name!r}").shape) is not None:
            ctx._visit.latest = Output(output, (self.name, shape))
        return output

    def _as_work(self) -> Subgraph:
        return self._subgraph

    def _reading(self, chunks: AsyncIterable[Any]) -> "Flow[T_co]":
        if not isinstance(chunks, AsyncIterable):
            raise UsageError(f"collect and transform take an async iterable, not a {type(chunks).__name__}.")
        flow = copy.copy(self)
        flow._source = chunks
        return flow

    async def _call(self, input: Any, options: CallOptions) -> T_co:
        """Only for a copy."""
        from bide.runner import Runner

        wants_chunks = self._outlet.is_read or self._source is not None
        runner = Runner(self, store="memory", stream=wants_chunks)
        self._throwaway_store = runner.store
        result = await runner.run(input, **options)
        for question in result.interrupts:
            where = "/".join(question.path)
            if question.kind == "unknown_outcome":
                raise OutcomeUnknown(f"In {where}: {question.info} Only a Runner can take that answer.")
            raise UsageError(f"{where} paused for a person, which a call in memory can't wait for. Use a Runner.")
        return result.output

    async def _stream(self, input: Any, options: CallOptions) -> AsyncGenerator[Any, None]:
        queue: asyncio.Queue[Any] = asyncio.Queue()
        flow = copy.copy(self)
        outlet = flow._outlet = Outlet(lambda stream: stream.subscribe(queue.put_nowait))
        run = asyncio.create_task(flow._call(input, options))
        run.add_done_callback(lambda _: queue.put_nowait(STREAM_END))
        try:
            while (chunk := await queue.get()) is not STREAM_END:
                yield chunk
            output = await run
        finally:
            await wait_out([run], cancel=True)
            if not run.cancelled():
                run.exception()  # Seen, so that asyncio doesn't log it.
        if outlet.stream is None:
            yield output
        elif outlet.stream.broken:
            error = StreamBroken(f"A node of {self.name!r} was retried, so the chunks so far are void. See .output.")
            error.output = output
            raise error

    def _store_input(self, value: Any) -> Input:
        if self._source is not None:
            return Input()
        items = value if isinstance(value, list | tuple) else [value]
        if items and all(isinstance(item, Message) for item in items):
            is_list = items is value and self._fits(list(items))
            input = Input(messages=with_call_ids(items), shape=_LIST if is_list else None)
        elif any(isinstance(item, Block) for item in items) and not (self._takes is not Any and self._fits(value)):
            input = Input(messages=(Message.user(*items),))
        else:
            # Text, as from a command line, may be the JSON of the type.
            if isinstance(value, str) and self._takes is not Any and not self._fits(value):
                with suppress(ValueError, RecursionError):
                    value = decode(value)
            packed = self._packer.pack(value, f"The input of {self.name!r}")
            input = Input(packed.json, shape=packed.shape)
        try:
            Inflow(self._node, [(None, self._load_input(input))], self._packer).value()
        except InvalidInput as error:
            raise UsageError(str(error)) from None
        return input

    def _fits(self, value: Any) -> bool:
        with suppress(ValueError):
            self._node.takes.check(value)
            return True
        return False

    def _input_value(self, input: Input) -> Any:
        return self._packer.unpack(self._load_input(input))

    def _load_input(self, input: Input) -> Packed:
        """One message comes bare, unless it was given to this graph in a list. Text is a message if it has to be."""
        messages = input.messages
        if not messages:
            if self._takes is not Any or not isinstance(text := decode(input.value), str) or self._fits(text):
                return Packed(input.value, input.shape)
            messages = input.as_messages()
        is_one = len(messages) == 1 and input.shape != _LIST
        return self._packer.pack(messages[0] if is_one else list(messages), "The input")

    @property
    def _gives(self) -> Any:
        return self._subgraph.gives

    def _types(self) -> list[Any]:
        return list(self._subgraph.types())

    def _in_nodes(self) -> Iterable[BaseAgent]:
        return self._subgraph.agents()

    def _node_paths(self) -> Iterable[str]:
        return (f"{self.name}/{path}" for path in self._subgraph.paths())

    def _check_node(self, step: Step) -> None:
        self._subgraph.check_child(step)

    def _codec_of_shape(self, shape: Any) -> Codec:
        return Shaped(self._packer, shape)
