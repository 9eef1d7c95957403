"""A caller's stream, as the input of a graph."""

import asyncio
from collections.abc import AsyncIterable
from typing import Any

from bide.compose.inflow import Inflow
from bide.compose.packing import NO_CHUNKS, Packer
from bide.compose.parts import Node
from bide.compose.streams import Broken, Outlet, join_chunks, own_copy, take_turns
from bide.engine.scope import Scope
from bide.errors import InvalidInput, UnstorableValue


class Source(Inflow):
    """It can be read only once, so its chunks are kept for a replay."""

    _reading: asyncio.Timeout | None = None

    def __init__(self, node: Node, chunks: AsyncIterable[Any], packer: Packer) -> None:
        super().__init__(node, (), packer)
        self._source = aiter(chunks)
        self._read: list[Any] = []

    async def relay(self, outlet: Outlet) -> Any:
        for chunk in self._read:
            outlet.put(chunk)
        try:
            async with asyncio.timeout(None) as self._reading:
                async for chunk in self._source:
                    self._read.append(own_copy(chunk))
                    outlet.put(self._read[-1])
                    await take_turns(len(self._read))
        except TimeoutError:
            if self._reading and self._reading.expired():
                raise Broken from None
            raise
        finally:
            self._reading = None
        return self.value() if self._read else NO_CHUNKS

    def give_up(self, halted: Scope | None) -> None:
        """The stream may never end, so an error mustn't wait for that, unless a graph around it will be retried."""
        while halted and not halted.retry_if:
            halted = halted.parent
        if self._reading and not halted and self._reading.when() is None:
            self._reading.reschedule(0)

    def _whole(self) -> Any:
        try:
            return join_chunks(self._read)
        except UnstorableValue:
            kinds = " and ".join(sorted({type(chunk).__name__ for chunk in self._read}))
            raise InvalidInput(f"its chunks of type {kinds} can't be joined. Put each in a list") from None
