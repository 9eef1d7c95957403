"""Every version of every state key in a run, so that replayed code can see what it saw before."""

import threading

from bide.engine.records import Wrote


def is_shared(key: str) -> bool:
    """Whether the key outlives its session, and so is kept beside the journals."""
    return key.startswith(("user:", "app:"))


class Versions:
    """Version 0 of a key is its value in `base`, and each write makes the next. Values are JSON; None is absent."""

    def __init__(self, base: dict[str, bytes]) -> None:
        self.base = base
        self.writes: dict[str, list[Wrote]] = {}
        self.lock = threading.RLock()  # Sync tools use the state from their threads.
        self._built: dict[str, tuple[int, bytes | None]] = {}

    def rebase(self, base: dict[str, bytes]) -> None:
        self.base, self._built = base, {}

    def add(self, write: Wrote) -> int:
        writes = self.writes.setdefault(write.key, [])
        writes.append(write)
        return len(writes)

    def latest(self, key: str) -> int:
        return len(self.writes.get(key, ()))

    def value(self, key: str, version: int) -> bytes | None:
        writes = self.writes.get(key, [])
        built_version, value = self._built.get(key, (-1, None))
        start = version
        while start not in (0, built_version) and writes[start - 1].change == "append":
            start -= 1
        if start == 0:
            value = self.base.get(key)
        elif start != built_version:
            value = None if writes[start - 1].change == "delete" else bytes(writes[start - 1].value)
        if start < version:
            assert value is not None
            tails = (bytes(write.value)[1:-1] for write in writes[start:version])
            value = b"[%b]" % b",".join(filter(None, (value[1:-1], *tails)))
        self._built[key] = version, value
        return value

    def current(self, key: str) -> bytes | None:
        return self.value(key, self.latest(key))

    def snapshot(self) -> dict[str, bytes]:
        return {key: value for key in self.base | self.writes if (value := self.current(key)) is not None}
