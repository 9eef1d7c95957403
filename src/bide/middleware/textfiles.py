"""Text files as people save them: with a byte-order mark or none, and with any line ends."""

import codecs
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from typing import IO

_MARKS = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}
_LINE_END = re.compile(r"\r\n?|\n")


class NotText(ValueError):
    """The file is binary, or in an encoding that it doesn't declare."""


def _mark_of(data: bytes) -> tuple[bytes, str]:
    return next(((mark, encoding) for mark, encoding in _MARKS.items() if data.startswith(mark)), (b"", "utf-8"))


def with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def open_text(file: IO[bytes]) -> IO[str]:
    """For showing a file of any size. Line ends become `\\n`, and bytes that don't decode become U+FFFD."""
    mark, encoding = _mark_of(head := file.read(8192))
    if "\0" in head.decode(encoding, "replace"):
        raise NotText("it is binary")
    file.seek(len(mark))
    return io.TextIOWrapper(file, encoding, "replace")


class TextFile:
    """A whole file, exactly. Its `text` has `\\n` for line ends, and what it gives back has the file's own form."""

    def __init__(self, data: bytes) -> None:
        self._mark, self._encoding = _mark_of(data)
        try:
            self._raw = data[len(self._mark) :].decode(self._encoding)
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise NotText(f"line {line} is not valid {self._encoding.upper()}") from None
        if "\0" in self._raw:
            raise NotText("it is binary")
        self.text = with_newlines(self._raw)
        self._ends = _LINE_END.findall(self._raw) if "\r" in self._raw else []
        self._usual_end = Counter(self._ends).most_common(1)[0][0] if self._ends else "\n"

    def rewritten(self, text: str) -> bytes:
        """Text that has a `\\r` has chosen its own line ends."""
        text = text.removeprefix("\ufeff") if self._mark else text
        return self._encoded(text if "\r" in text else text.replace("\n", self._usual_end))

    def replaced(self, old: str, new: str) -> bytes:
        """Each line keeps its end, even where they are mixed. `old` and `new` have `\\n`."""
        if not self._ends:
            return self._encoded(self.text.replace(old, new))

        def ended(text: str, ends: Iterator[str]) -> str:
            first, *lines = text.split("\n")
            return first + "".join([next(ends, self._usual_end) + line for line in lines])

        ends, count = iter(self._ends), old.count("\n")
        first, *rest = self.text.split(old)
        pieces = [ended(first, ends)]
        for piece in rest:
            pieces += ended(new, iter(list(islice(ends, count)))), ended(piece, ends)
        return self._encoded("".join(pieces))

    def _encoded(self, text: str) -> bytes:
        return self._mark + text.encode(self._encoding)
