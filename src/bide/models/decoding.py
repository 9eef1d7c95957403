"""What all reply decoders share."""

from collections.abc import Callable
from typing import TypeVar

import msgspec

from bide.models.failures import garbled

T = TypeVar("T")


def event_reader(kind: type[T]) -> Callable[[bytes], T]:
    """Reads the JSON of one event, or raises `Failure`."""
    decode = msgspec.json.Decoder(kind).decode

    def read(data: bytes) -> T:
        try:
            return decode(data)
        except (ValueError, RecursionError) as error:
            if data.lstrip()[:1] in b"{[":
                raise garbled(str(error)) from None
            raise garbled(data.decode(errors="replace"), retryable=False) from None

    return read
