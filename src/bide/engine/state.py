"""`ctx.state`: one step's window on the values that the whole run shares."""

import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass, replace
from itertools import islice, takewhile
from typing import TYPE_CHECKING, Any

from msgspec import Raw

from bide.engine.merge import ABSENT, Unmergeable, merge
from bide.engine.records import NULL, OUTSIDE, Change, Read, Wrote, assignment, now
from bide.engine.versions import is_shared
from bide.errors import MissingUser, StateConflict, UsageError
from bide.values import check_name, check_plain, decode, encode

if TYPE_CHECKING:
    from bide.engine.scope import Scope

_KEYS = ""  # Stands for the list of keys in a Read record. Its version is how many keys had been written.


@dataclass(slots=True)
class _Copy:
    """A value in the hands of users' code, and the version and JSON that it had when last read or saved."""

    key: str
    value: Any
    version: int
    raw: bytes | None
    was_read: bool


class State(MutableMapping[str, Any]):
    """Reads give the step its own copies, which are compared with the originals to find changes made in place.

    Code that is executed again reads the versions it read before, and the writes it already made are skipped.
    """

    _earlier: Counter[str] | None = None  # The version of each key, if it looks back.

    def __init__(self, scope: "Scope", read_only: bool = False) -> None:
        self._scope, self._execution, self._read_only = scope, scope.execution, read_only
        self._journal = scope.execution.journal
        self._versions = self._journal.state
        self._copies: dict[str, _Copy] = {}
        self._outdated: list[_Copy] = []
        self._unrecorded: list[tuple[str, int]] = []
        self._reads: Counter[tuple[int, str]] = Counter()
        self._writes: Counter[tuple[int, str]] = Counter()

    def look_back_to(self, record: object) -> None:
        """Read the session's keys as they were before this record. Only for a read-only state."""
        before = takewhile(lambda each: each is not record, self._journal.records)
        self._earlier = Counter(each.key for each in before if type(each) is Wrote)

    def __getitem__(self, key: str) -> Any:
        with self._versions.lock:
            version, copy = self._look(key), self._copies.get(key)
            raw = self._versions.value(key, version)
            if copy and copy.raw != raw and self._save_change(copy):
                version = self._look(key)
                raw = self._versions.value(key, version)
            if not copy or copy.raw != raw:
                copy = self._hold(_Copy(key, _load(raw), version, raw, True))
            copy.version, copy.was_read = version, True
        if copy.value is ABSENT:
            raise KeyError(key)
        return copy.value

    def __setitem__(self, key: str, value: Any) -> None:
        check_key(key, self._execution.info.user_id)
        with self._versions.lock:
            old = self._copies.get(key)
            in_place = bool(old and old.value is value and _is_mutable(value))
            seen = old if old and (old.was_read or in_place) else None
            raw = None if value is ABSENT else _dump(key, value, old.raw if old else None)
            version = self._write(key, raw, seen, in_place)
            self._copies[key] = _Copy(key, value, version, raw, False)

    def __delitem__(self, key: str) -> None:
        with self._versions.lock:
            self[key]
            self[key] = ABSENT

    def __contains__(self, key: object) -> bool:
        with self._versions.lock:
            return isinstance(key, str) and self._versions.value(key, self._look(key)) is not None

    def __iter__(self) -> Iterator[str]:
        with self._versions.lock:
            for key in list(self._execution.outside):
                self._execution.refresh(key)
            keys = dict.fromkeys([*self._versions.base, *islice(self._versions.writes, self._look(_KEYS))])
            return iter([key for key in keys if key in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"State({dict(self)!r})"

    def setdefault(self, key: str, default: Any = None) -> Any:
        with self._versions.lock:
            return super().setdefault(key, default)

    def save(self, final: bool = False, writer: "State | None" = None) -> None:
        """Write the changes made in place. Copies that a later read replaced are looked at only in the end."""
        with self._versions.lock:
            for copy in [*(self._outdated if final else ()), *self._copies.values()]:
                (writer if writer is not None else self)._save_change(copy)

    def changed_in_place(self) -> list[str]:
        """The keys whose copies have changes that are not saved yet."""
        held = [copy for copy in self._copies.values() if _is_mutable(copy.value)]
        return [copy.key for copy in held if _dump(copy.key, copy.value, copy.raw) != copy.raw]

    def record_reads(self) -> None:
        """Reads matter only to code that is executed again, so they are recorded once it goes on to more."""
        if self._unrecorded:
            self._journal.add(Read(self._scope.step.id, self._scope.position, self._unrecorded))
            self._unrecorded = []

    def _hold(self, copy: _Copy) -> _Copy:
        if (old := self._copies.get(copy.key)) and _is_mutable(old.value):
            self._outdated.append(old)
        self._copies[copy.key] = copy
        return copy

    def _look(self, key: str) -> int:
        """The version that this read sees: the recorded one, else the latest."""
        scope = self._scope
        if self._earlier is not None and key != _KEYS and not is_shared(key):
            return self._earlier[key]
        recording = not (self._read_only or scope.paused)
        if recording:
            place = scope.position, key
            recorded = self._journal.reads.get(scope.step.id, {}).get(place, [])
            self._reads[place] += 1
            if self._reads[place] <= len(recorded):
                return recorded[self._reads[place] - 1]
        self._execution.refresh(key)
        version = len(self._versions.writes) if key == _KEYS else self._versions.latest(key)
        if recording and (key == _KEYS or key.isprintable()):
            self._unrecorded.append((key, version))
        return version

    def _save_change(self, copy: _Copy) -> bool:
        if not _is_mutable(copy.value):
            return False
        try:
            raw = _dump(copy.key, copy.value, copy.raw)
            if raw == copy.raw:
                return False
            copy.version = self._write(copy.key, raw, copy, in_place=True)
        except Exception:
            copy.value, copy.raw = ABSENT, None  # It is refused once, not again at each later step.
            raise
        copy.raw = raw
        return True

    def _write(self, key: str, raw: bytes | None, seen: _Copy | None, in_place: bool) -> int:
        """Returns the version that the writer's value is now based on."""
        scope, versions = self._scope, self._versions
        if self._read_only:
            raise UsageError(f"The state is read-only here, so {key!r} can't be changed. Change it in a tool.")
        scope.check_active()
        self._execution.refresh(key)
        place, checksum = (scope.position, key), zlib.crc32(raw or b"")
        recorded = self._journal.writes.get(scope.step.id, {}).get(place, [])
        if self._writes[place] < len(recorded):
            version, first_checksum = recorded[self._writes[place]]
            if first_checksum == checksum or scope.replaying:
                self._writes[place] += 1
                return seen.version if seen and versions.value(key, version) != raw else version
            # A new attempt took another course than the one that was cut off. What it writes counts.
            self._reads[place] = max(self._reads[place], len(self._journal.reads.get(scope.step.id, {}).get(place, [])))
            seen = seen and self._with_writes(seen, [each for each, _ in recorded[self._writes[place] :]], raw)
        current = versions.current(key)
        merged = self._reconcile(seen, raw, current, in_place) if seen and seen.raw != current else raw
        self.record_reads()
        self._journal.add(Wrote(scope.step.id, now(), key, *_difference(current, merged), scope.position, checksum))
        self._writes[place] = len(self._journal.writes[scope.step.id][place])
        return seen.version if seen and merged != raw else versions.latest(key)

    def _with_writes(self, seen: _Copy, earlier: list[int], ours: bytes | None) -> _Copy:
        """What was read, as earlier attempts changed it, so that only the rest of the new change is merged in."""
        key, versions, base = seen.key, self._versions, _load(seen.raw)
        try:
            for version in earlier:
                before, after = _load(versions.value(key, version - 1)), _load(versions.value(key, version))
                base = merge(before, after, base, ours_win=False)
            merge(base, _load(ours), _load(versions.current(key)), ours_win=False)
        except Unmergeable:
            return seen
        return replace(seen, raw=None if base is ABSENT else encode(base))

    def _reconcile(self, seen: _Copy, ours: bytes | None, theirs: bytes | None, in_place: bool) -> bytes | None:
        """The key changed after this step read it. Keep both changes if they fit together."""
        step, steps = self._scope.step, self._journal.steps
        writers = {write.step for write in self._versions.writes[seen.key][seen.version :]} - {step.id}
        rivals = [steps[writer] for writer in writers - {OUTSIDE} if step not in steps[writer].lineage()]
        if not (in_place or rivals or OUTSIDE in writers):
            return ours  # An assignment that follows its own children's writes replaces them.
        try:
            merged = merge(_load(seen.raw), _load(ours), _load(theirs), ours_win=not writers)
        except Unmergeable:
            rival = rivals[0].address if rivals else "another run" if OUTSIDE in writers else "its own child"
            raise StateConflict(
                f"state[{seen.key!r}] was changed by {rival} after {step.address} read it, and this write would "
                "undo that change. Read the key just before writing it, or use ctx.update."
            ) from None
        return None if merged is ABSENT else encode(merged)


def check_key(key: str, user_id: str | None) -> None:
    check_name(key, "A state key")
    if key.startswith("user:") and user_id is None:
        raise MissingUser(f"The state key {key!r} belongs to a user. Start the run with a user_id.")


def initial_writes(state: Mapping[str, Any], user_id: str | None) -> list[Wrote]:
    """The values that a caller starts a run or a session with."""
    if not isinstance(state, Mapping):
        raise UsageError(f"state must be a dict, not a {type(state).__name__}.")
    for key in state:
        check_key(key, user_id)
    return [assignment(0, key, _dump(key, value, None)) for key, value in state.items()]


def _is_mutable(value: Any) -> bool:
    return type(value) in (list, dict)


def _load(raw: bytes | None) -> Any:
    return ABSENT if raw is None else decode(raw)


def _dump(key: str, value: Any, known: bytes | None) -> bytes:
    """Encode a value, checking only the part that is new since it was `known`."""
    try:
        raw = encode(value)
    except (TypeError, ValueError, RecursionError):
        raw = b""
    if type(value) is list and (tail := _appended(known, raw)):
        check_plain(value[-len(decode(tail)) :], f"What was appended to state[{key!r}]")
    elif raw != known or not _is_mutable(value):
        check_plain(value, f"state[{key!r}]")
    return raw


def _appended(old: bytes | None, new: bytes) -> bytes | None:
    """The list of the items that `new` has after all those of `old`, if that is the only difference."""
    if old == b"[]" != new and new.startswith(b"["):
        return new
    if old and old.startswith(b"[") and new.startswith(old[:-1]) and new[len(old) - 1] == ord(","):
        return b"[" + new[len(old) :]
    return None


def _difference(old: bytes | None, new: bytes | None) -> tuple[Change, Raw]:
    if new is None:
        return "delete", NULL
    tail = _appended(old, new)
    return ("append", Raw(tail)) if tail else ("set", Raw(new))
