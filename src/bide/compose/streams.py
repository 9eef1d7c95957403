"""A node's chunks on their way to other nodes, and the one value that they join into."""

import asyncio
import copy
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from msgspec.structs import replace

from bide.agents.payloads import Packed
from bide.errors import UnstorableValue
from bide.messages import Block, Message, Reasoning, Text, Usage

JOINABLE = (str, bytes, list, dict, Message, int, float, bool, type(None))
STREAM_END = object()
_CHUNKS_PER_TURN = 64


class Broken(BaseException):
    """Unwinds a node that was reading chunks which are now void. Like a cancellation, it leaves no result."""


class Stream:
    """Keeps every chunk, since each reader gets them all."""

    packed: Packed | None = None
    broken = False

    def __init__(self) -> None:
        self._chunks: list[Any] = []
        self._readers: list[Callable[[Any], None]] = []
        self._over = asyncio.Event()

    def put(self, chunk: Any) -> None:
        self._chunks.append(chunk)
        for reader in self._readers:
            reader(chunk)

    def end(self, packed: Packed | None) -> None:
        """None voids the chunks."""
        if not self._over.is_set():
            self.packed, self.broken = packed, packed is None
            self._over.set()
            self.put(STREAM_END)
            self._readers = []

    def subscribe(self, reader: Callable[[Any], None]) -> None:
        """It gets every chunk from the first, and then `STREAM_END`."""
        for chunk in self._chunks:
            reader(chunk)
        if not self._over.is_set():
            self._readers.append(reader)

    async def settled(self) -> None:
        await self._over.wait()
        if self.broken:
            raise Broken


class Outlet:
    """Where a node puts its chunks. `on_first` hands the stream on, and is None if nobody would read it."""

    stream: Stream | None = None

    def __init__(self, on_first: Callable[[Stream], None] | None) -> None:
        self._on_first = on_first

    @property
    def is_read(self) -> bool:
        return self._on_first is not None

    def put(self, chunk: Any) -> None:
        if self._on_first:
            if self.stream is None:
                self.stream = Stream()
                self._on_first(self.stream)
            self.stream.put(chunk)

    def void(self) -> None:
        """Take back the chunks so far. If there were any, readers now wait for the whole value."""
        if self.stream:
            self.stream.end(None)
            self._on_first = None


CLOSED = Outlet(None)


async def take_turns(count: int) -> None:
    """Without this, a producer that never waits would keep its readers, a cancel and other runs from going on."""
    if count % _CHUNKS_PER_TURN == 1:
        await asyncio.sleep(0)


def own_copy(chunk: Any) -> Any:
    return chunk if type(chunk) in (str, Message, int, float, bool, bytes) else copy.deepcopy(chunk)


def join_chunks(chunks: Sequence[Any]) -> Any:
    """Concatenates text, bytes, lists and messages, merges dicts key by key, and keeps the last number or boolean."""
    present = [chunk for chunk in chunks if chunk is not None]
    if len(present) <= 1:
        return present[0] if present else None
    kind, *others = {float if type(chunk) is int else type(chunk) for chunk in present}
    if others or kind not in JOINABLE:
        kinds = " and ".join(sorted({type(chunk).__name__ for chunk in present}))
        raise UnstorableValue(f"Chunks of type {kinds} can't be joined into one value. Give the node a join function.")
    if kind is str or kind is bytes:
        return kind().join(present)
    if kind is list:
        return list(chain.from_iterable(present))
    if kind is dict:
        by_key: dict[Any, list[Any]] = {}
        for key, item in chain.from_iterable(chunk.items() for chunk in present):
            by_key.setdefault(key, []).append(item)
        return {key: join_chunks(items) for key, items in by_key.items()}
    return _joined_messages(present) if kind is Message else present[-1]


def _joined_messages(chunks: list[Message]) -> Message:
    if len(roles := {chunk.role for chunk in chunks}) > 1:
        raise UnstorableValue(f"Chunks with the roles {' and '.join(sorted(roles))} can't be joined into one message.")
    runs: list[Block | list[str]] = []
    for block in chain.from_iterable(chunk.content for chunk in chunks):
        if type(block) is not Text or block.provider:
            runs.append(block)
        elif runs and isinstance(runs[-1], list):
            runs[-1].append(block.text)
        else:
            runs.append([block.text])
    content = [Text("".join(run)) if isinstance(run, list) else run for run in runs]
    # A model's reasoning comes with its last chunk, and providers want it back before the text.
    content.sort(key=lambda block: type(block) is not Reasoning)
    return replace(chunks[-1], content=tuple(content), usage=sum((chunk.usage for chunk in chunks), Usage()))
