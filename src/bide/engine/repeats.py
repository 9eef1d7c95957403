"""Media that pass through several steps are stored once in a run. Each later copy is a tab and the first one's hash.

Compact JSON has no raw tab, so no value of a user's can be mistaken for such a reference.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator

_LONG = 2048
_DATA = re.compile(rb'"data":(?:"([A-Za-z0-9+/=]{%d,})"|\t"(\w+)")' % _LONG)


def _hash(data: bytes) -> bytes:
    return hashlib.sha256(data).hexdigest().encode()


def shortened(batch: bytes, stored: set[bytes]) -> bytes:
    """`stored` has the hashes of the run's media so far, and gains the new ones."""

    def shorten(match: re.Match[bytes]) -> bytes:
        if (key := _hash(match[1])) in stored:
            return b'"data":\t"%s"' % key
        stored.add(key)
        return match[0]

    return batch if len(batch) < _LONG else _DATA.sub(shorten, batch)


def restored(batches: Iterable[bytes], media: dict[bytes, bytes]) -> Iterator[bytes]:
    """`media` is filled by hash."""

    def restore(match: re.Match[bytes]) -> bytes:
        return media[match[2]] if match[2] else media.setdefault(_hash(match[1]), match[0])

    return (_DATA.sub(restore, batch) for batch in batches)
