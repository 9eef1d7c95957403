"""Server-sent events. Every protocol names an event's kind in its JSON, so only the data is kept."""

# Some servers break off a stream with a bare JSON error, or answer with a whole JSON reply instead.
_JSON_LINE_STARTS = b'{}[]" \t'


class EventSplitter:
    def __init__(self) -> None:
        self._open_line: list[bytes] = []
        self._data: list[bytes] = []
        self._after_cr = False

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the data of each event that `chunk` completes. An empty chunk ends the input."""
        events = []
        data = self._data
        for line in self._lines(chunk or b"\n\n\n"):
            if not line:
                if event := b"\n".join(data).strip():
                    events.append(event)
                data.clear()
            elif line.startswith(b"data:"):
                data.append(line[5:])
            elif line[0] in _JSON_LINE_STARTS:
                data.append(line)
        return events

    def _lines(self, chunk: bytes) -> list[bytes]:
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        lines = chunk.splitlines()
        unfinished = lines.pop() if lines and chunk[-1] not in b"\r\n" else None
        if lines and self._open_line:
            lines[0] = b"".join([*self._open_line, lines[0]])
            self._open_line.clear()
        if unfinished:
            self._open_line.append(unfinished)
        return lines
