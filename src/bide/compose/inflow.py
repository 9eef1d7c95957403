"""A node's input, put together from what its links have brought: as one value, or chunk by chunk."""

import asyncio
import copy
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from functools import cache, partial
from typing import Any

from bide.agents.payloads import Packed
from bide.compose.annotations import Path, choices, class_of, field_type
from bide.compose.expected import Expected, expected
from bide.compose.packing import NO_CHUNKS, Packer
from bide.compose.parts import WHOLE, Node, Piece
from bide.compose.plan import Link
from bide.compose.streams import STREAM_END, Broken, Outlet, Stream, own_copy
from bide.compose.tokens import Token
from bide.errors import InvalidInput
from bide.messages import Message

Part = tuple[str, Path, Any]  # Its source, its place and its value.


class Inflow:
    """A token with no link is the input as it is. `holds` must end well too, though they bring nothing."""

    def __init__(
        self, node: Node, arrivals: Sequence[tuple[Link | None, Token]], packer: Packer, holds: Sequence[Stream] = ()
    ) -> None:
        self._node, self._arrivals, self._packer, self._holds = node, arrivals, packer, holds
        self._streams: list[tuple[Link | None, Stream]] = []
        for link, token in arrivals:
            if isinstance(token, Stream):
                self._streams.append((link, token))
        self.may_wait = bool(self._streams or holds)
        self.has_chunks = bool(self._streams) and node.reads_early and not self._needs_whole()

    async def ready(self) -> None:
        """Wait until the node can start."""
        if not self.has_chunks:
            await self.settled()
        for link, stream in self._streams:
            if stream.broken or (link and not link.pieces):
                await stream.settled()

    async def settled(self) -> None:
        """Wait until everything that it rests on has finished."""
        for stream in (*(stream for _, stream in self._streams), *self._holds):
            await stream.settled()

    def value(self) -> Any:
        """A new copy, of the node's input type. It must have settled."""
        try:
            return self._node.takes.check(self._whole())
        except ValueError as error:
            raise self._unfit(error) from error.__cause__

    def packed(self) -> Packed:
        return self._packer.pack(self.value(), f"The input of {self._node.label}")

    @property
    def is_whole(self) -> bool:
        return all(stream.packed for _, stream in self._streams)

    async def chunks(self) -> AsyncGenerator[Any, None]:
        """Of the node's input type. If the first chunk isn't, such as part of a record, the whole comes as one."""
        fit, count = _chunk_check(self._node.takes), 0
        try:
            if not self._needs_whole():
                async with aclosing(self._unchecked()) as chunks:
                    async for chunk in chunks:
                        try:
                            fitted = fit(chunk)
                        except ValueError:
                            if count:
                                raise
                            break
                        # A model's last chunk has all but its text.
                        if not (count and isinstance(chunk, Message) and fitted == ""):
                            count += 1
                            yield fitted
                    else:
                        return
        except ValueError as error:
            raise self._unfit(error) from error.__cause__
        await self.settled()
        yield self.value()

    async def relay(self, outlet: Outlet) -> Any:
        """Pass the chunks on, and return the value."""
        if self.has_chunks and outlet.is_read:
            async for chunk in self.chunks():
                outlet.put(chunk)
        if self.may_wait:
            await self.settled()
        return NO_CHUNKS if [_packed(token) for _, token in self._arrivals] == [NO_CHUNKS] else self.value()

    def _needs_whole(self) -> bool:
        """A record that is given only some of its fields would fill in the others."""
        pieces = [piece for link, _ in self._arrivals for piece in _pieces(link)]
        is_record = not issubclass(_sole_class(self._node.takes.annotation) or dict, Mapping)
        by_field = is_record and self._node.input_key is None
        return bool(self._node.merge) or any(piece.extract or (piece.put and by_field) for piece in pieces)

    def _unfit(self, error: ValueError) -> InvalidInput:
        return InvalidInput(f"The input of {self._node.label} is wrong: {error}.")

    def _whole(self) -> Any:
        node, unpack = self._node, self._packer.unpack
        if len(self._arrivals) == 1:
            link, token = self._arrivals[0]
            if link is None or link.is_plain:
                return unpack(_packed(token))
        parts = self._constants()
        for link, token in self._arrivals:
            for piece in _pieces(link):
                parts.append(_part(link, piece, unpack(_packed(token))))
        if node.merge:
            value = node.merge([_assembled([part]) for part in parts])
        else:
            value = _assembled(parts) if parts or node.constants is not None else None
        return value if node.input_key is None else _at(value, (node.input_key,), "it")

    def _constants(self) -> list[Part]:
        constants = self._node.constants
        return [("a constant", path, copy.deepcopy(value)) for path, value in constants.items()] if constants else []

    async def _unchecked(self) -> AsyncGenerator[Any, None]:
        owners: dict[Any, str] = {}
        if constants := self._constants():
            yield _assembled(constants)
        is_plain = self._node.input_key is None and all(_pieces(link) in (WHOLE, ()) for link, _ in self._arrivals)
        async with aclosing(self._interleaved()) as arriving:
            async for link, chunk in arriving:
                as_it_is = is_plain and type(chunk) is not dict
                for each in (chunk,) if as_it_is else self._chunks_for(link, chunk, owners):
                    yield each
        if self._node.input_key is not None or any(piece.take for link, _ in self._arrivals for piece in _pieces(link)):
            self._whole()  # Only now does a missing key show.

    async def _interleaved(self) -> AsyncGenerator[tuple[Link | None, Any], None]:
        queue: asyncio.Queue[tuple[Link | None, Stream, Any]] = asyncio.Queue()
        flowing = 0
        for link, token in self._arrivals:
            if not _pieces(link):
                continue
            if isinstance(token, Stream):
                token.subscribe(partial(lambda *item: queue.put_nowait(item), link, token))
                flowing += 1
            elif token != NO_CHUNKS:
                yield link, self._packer.unpack(token)
        while flowing:
            link, stream, chunk = await queue.get()
            if stream.broken:
                raise Broken
            if chunk is STREAM_END:
                flowing -= 1
            else:
                yield link, own_copy(chunk)

    def _chunks_for(self, link: Link | None, chunk: Any, owners: dict[Any, str]) -> Iterator[Any]:
        """What one chunk of a source makes for the node. A chunk without the wanted key makes nothing."""
        parts = []
        for piece in _pieces(link):
            with suppress(_NoField):
                parts.append(_part(link, piece, chunk))
        if not parts:
            return
        chunk, (source, put, _) = _assembled(parts), parts[0]
        for key in chunk if type(chunk) is dict and len(put) < 2 else ():
            if owners.setdefault(key, source) != source:
                raise _clash(key, owners[key], source)
        with suppress(_NoField):
            yield chunk if link is None or self._node.input_key is None else _at(chunk, (self._node.input_key,), "it")


class _NoField(ValueError):
    pass


def _sole_class(annotation: Any) -> type | None:
    kinds = {class_of(choice) for choice in choices(annotation)} - {type(None)}
    return kinds.pop() if len(kinds) == 1 else None


def _chunk_check(type: Expected) -> Callable[[Any], Any]:
    """A chunk has only part of a text, or some keys of a dict, so it isn't held to what must be true of the whole."""
    kind = _sole_class(type.annotation) or object

    @cache
    def check_at(key: Any) -> Callable[[Any], Any]:
        try:
            return _chunk_check(expected(field_type(type.annotation, (key,), reading=False)))
        except LookupError:
            return lambda item: item

    def check(chunk: Any) -> Any:
        if isinstance(chunk, str | Message):
            if kind is str:
                return chunk if isinstance(chunk, str) else chunk.text
            if kind in (int, float):
                raise ValueError("a chunk is text, which may be only some digits of a number")
        if isinstance(chunk, dict) and issubclass(kind, Mapping):
            return {key: check_at(key)(item) for key, item in chunk.items()}
        return type.check(chunk)

    return check


def _pieces(link: Link | None) -> tuple[Piece, ...]:
    return link.pieces if link else WHOLE


def _packed(token: Token) -> Packed:
    packed = token.packed if isinstance(token, Stream) else token
    assert packed
    return packed


def _part(link: Link | None, piece: Piece, output: Any) -> Part:
    source = link.source.node.label if link else ""
    value = _at(output, piece.take, f"the output of {source}") if piece.take else output
    return source, piece.put, piece.extract(value) if piece.extract else value


def _at(value: Any, path: Path, what: str) -> Any:
    for key in path:
        try:
            value = value[key] if isinstance(value, Mapping) or isinstance(key, int) else getattr(value, key)
        except (LookupError, AttributeError, TypeError):
            raise _NoField(f"{what} has no {'.'.join(map(str, path))!r}") from None
    return value


def _assembled(parts: Iterable[Part]) -> Any:
    parts = list(parts)
    if len(parts) == 1 and not parts[0][1]:
        return parts[0][2]
    whole: dict[Any, Any] = {}
    owners: dict[Path, str] = {}
    for source, path, value in parts:
        if not path and not isinstance(value, Mapping):
            raise ValueError(
                f"{len(parts)} outputs meet there, and that of {source} is a {type(value).__name__}, not a dict. "
                "Give the sources an output_key, or the node a merge function"
            )
        inner = whole
        for key in path[:-1]:
            inner = inner.setdefault(key, {})
        for key, item in [(path[-1], value)] if path else value.items():
            if key in inner:
                raise _clash(key, owners[*path[:-1], key], source)
            inner[key], owners[*path[:-1], key] = item, source
    return whole


def _clash(key: Any, one: str, other: str) -> ValueError:
    return ValueError(f"both {one} and {other} set the key {key!r}. Rename one, or give the node a merge function")
