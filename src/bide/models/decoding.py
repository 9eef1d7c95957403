"""What all reply decoders share."""

import re
from collections.abc import Callable
from typing import TypeVar

import msgspec

from bide.errors import UnstorableValue
from bide.models.failures import garbled
from bide.values import check_plain

T = TypeVar("T")
_FIRST, _SECOND = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_SURROGATES = re.compile(
    rb'(?P<whole>\\\\|%b%b)|(?P<first>%b)(?=")|(?<=")(?P<second>%b)|%b|%b' % ((_FIRST, _SECOND) * 3)
)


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


def storable(value: T) -> T:
    """JSON that goes into a reply unread, provided that the store could give it back."""
    try:
        check_plain(value, "A field")
    except UnstorableValue:
        raise garbled("it holds JSON that is nested too deeply to be stored") from None
    return value


class SurrogateMender:
    """Some servers cut an escaped character in two between events, and a JSON parser refuses either half."""

    def __init__(self) -> None:
        self._first_half = b""

    def mend(self, data: bytes) -> bytes:
        """Move a first half that ends a string to its second half. Any other half becomes U+FFFD."""
        if rb"\ud" not in data and rb"\uD" not in data:
            return data
        earlier = self._first_half

        def mended(match: re.Match[bytes]) -> bytes:
            if match["first"]:
                self._first_half = match["first"]
                return b""
            if match["second"] and earlier:
                return earlier + match["second"]
            return match["whole"] or rb"\ufffd"

        return _SURROGATES.sub(mended, data)
