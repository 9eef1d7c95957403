"""The contract between the engine and a store. A store keeps bytes, and never looks inside them."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection
from datetime import datetime
from typing import Literal, NamedTuple, Self

from msgspec import Struct

from bide.errors import RunBusy, RunFinished, SessionBusy
from bide.events import FINISHED, Status

When = Literal["now", "after_model", "after_tools", "safe_point"]


class RunInfo(Struct, frozen=True, kw_only=True):
    """A run in a listing. `turn` is its place in its session, and `target` is what the command line ran.

    A turn with an empty `run_id` only holds messages and state for its session, and is never listed.
    """

    run_id: str
    session_id: str
    turn: int = 0
    user_id: str | None = None
    root: str
    target: str | None = None
    status: Status = "running"
    created: datetime
    tenant: str = ""

    def check_resumable(self) -> None:
        """Raise `RunFinished` or `RunBusy` if its status rules a resume out."""
        if self.status in FINISHED:
            raise RunFinished(f"Run {self.run_id!r} is {self.status}, so it has moved on and can't be resumed.")
        if self.status == "running":
            raise RunBusy(self.run_id)


class Batch(Struct, frozen=True):
    """What one commit writes: all of it, or nothing.

    `records` goes at `position` in the run's journal, counted from 0. A `status` ends the owner's hold on the run.
    `shared` sets or, with None, deletes `user:` and `app:` keys, provided that those in `expected` hold these values.

    Attributes:
        inbox_size: If set, the batch is written only if the run's inbox has just that many messages.
        due: With the status `paused`: when its first question expires.
    """

    position: int
    records: bytes
    status: Status | None = None
    shared: dict[str, bytes | None] = {}
    expected: dict[str, bytes | None] = {}
    inbox_size: int | None = None
    due: datetime | None = None

    @property
    def wakes_at(self) -> datetime | None:
        return self.due if self.status == "paused" else None

    def holds(self, inbox_size: int, shared: dict[str, bytes]) -> bool:
        """Whether its conditions are met by an inbox of this size, and by these shared keys."""
        return self.inbox_size in (None, inbox_size) and all(shared.get(k) == v for k, v in self.expected.items())


class StoredRun(Struct, frozen=True):
    info: RunInfo
    batches: list[bytes]
    inbox: list[bytes] = []


class Folder(NamedTuple):
    """Whose files: a session's, or with no `session_id`, a user's. Erasing that session or user erases them."""

    user_id: str | None
    session_id: str | None


class FileInfo(Struct, frozen=True):
    name: str
    version: int
    media_type: str
    size: int


class Store(ABC):
    """Where runs live. Any thread and event loop may call it. Its own failures are `StoreError`s.

    A run has at most one owner, named by a number that is new for each claim. A `running` run whose owner has died
    or released it is reported as `crashed`. Ids and names are printable text of 1 to 256 characters.

    Each method sees only the runs, sessions, shared keys and files of `tenant`, unless it says otherwise. Two tenants
    may use the same ids.
    """

    is_local = True
    """Whether only this machine's user can write to it, so that a run's `target` may be trusted."""
    tenant = ""
    _unscoped: "Store | None" = None

    def scoped(self, tenant: str) -> Self:
        """The same store, on the same connections, for another tenant. So keep all that changes in shared objects."""
        view = copy.copy(self)
        view.tenant, view._unscoped = tenant, self._unscoped or self
        return view

    @abstractmethod
    async def create(self, info: RunInfo, owner: int, batch: Batch) -> None:
        """Add a run. Raises `RunExists`, or `SessionBusy` if `info.turn` is not its session's next turn.

        The batch has no conditions.
        """

    @abstractmethod
    async def claim(self, info: RunInfo, owner: int, batch: Batch) -> None:
        """Take a run over. Raises `RunNotFound`.

        Raises `RunBusy` if its owner is alive, if `batch.position` is no longer free, or if a condition fails.
        """

    @abstractmethod
    async def append(self, info: RunInfo, owner: int, batch: Batch) -> int | None:
        """Write a batch durably, and return the size of the run's inbox, or None if a condition of the batch fails.

        Raises `RunLost` if `owner` doesn't have the run. Sending the last batch again changes nothing.
        After None the owner still has the run, even if the batch had a status.
        """

    @abstractmethod
    async def release(self, owner: int) -> None:
        """Give up a run. This works even while the store can't be written."""

    @abstractmethod
    async def load(self, run_id: str, after: int = 0) -> StoredRun:
        """The run without its first `after` batches, and its whole inbox. Raises `RunNotFound`.

        The batches are never older than the status.
        """

    @abstractmethod
    async def post(self, run_id: str, message: bytes) -> None:
        """Add to the end of a run's inbox. Raises `RunNotFound`, or `RunFinished` if it is completed or abandoned."""

    @abstractmethod
    async def load_session(self, session_id: str, before_turn: int | None = None) -> list[StoredRun]:
        """The session's runs, oldest first."""

    @abstractmethod
    async def list_runs(
        self, *, status: Status | None = None, session_id: str | None = None, user_id: str | None = None, limit: int
    ) -> list[RunInfo]:
        """Newest first."""

    @abstractmethod
    async def shared_state(self, user_id: str | None) -> dict[str, bytes]:
        """The `app:` keys, and this user's `user:` keys."""

    @abstractmethod
    async def request_stop(self, run_id: str, when: When) -> bool:
        """Leave a request for the run's live owner, or return False if it has none. Requests only tighten."""

    @abstractmethod
    async def stop_requests(self, owners: Collection[int]) -> dict[int, When]:
        """What was asked of these owners, of any tenant, while they still have their runs."""

    @abstractmethod
    async def due_runs(self, root: str) -> list[RunInfo]:
        """This root's runs, of all tenants, that are crashed, drained or queued, or paused and due. Oldest first."""

    @abstractmethod
    async def tenants(self) -> list[str]:
        """All tenants that have a session."""

    @abstractmethod
    async def list_sessions(self, *, user_id: str | None = None, limit: int) -> list[RunInfo]:
        """The first turn of each session, newest first."""

    @abstractmethod
    async def delete_session(self, session_id: str, *, turns: int | None = None) -> None:
        """Erase it with its files. Raises `SessionBusy` if a run has a live owner, or if it has other than `turns`.

        Pruning gives `turns`, for many sessions in a row, so then a store may skip slow scrubbing of its disk.
        """

    @abstractmethod
    async def delete_user(self, user_id: str) -> None:
        """Erase the user's sessions, `user:` keys and files. Raises `SessionBusy` if a run has a live owner."""

    @abstractmethod
    async def prune(self, info: RunInfo, kept: bytes, *, delete_if_alone: bool) -> bool:
        """Replace a finished run by a turn with no id whose only batch is `kept`, or delete a session of one run.

        Either way its inbox goes. Returns whether the run was there.
        """

    @abstractmethod
    async def save_file(self, folder: Folder, name: str, media_type: str, data: bytes, key: str) -> int:
        """Add the file's next version, from 1, and return its number. If one has this `key`, return that one's."""

    @abstractmethod
    async def load_file(self, folder: Folder, name: str, version: int | None = None) -> tuple[FileInfo, bytes] | None:
        """The default is the latest version."""

    @abstractmethod
    async def list_files(self, folder: Folder) -> list[FileInfo]:
        """Every version of every file, in the order of their names' code points and then of their versions."""

    @abstractmethod
    async def delete_file(self, folder: Folder, name: str) -> None:
        """Erase all its versions, if it has any."""

    async def close(self) -> None:  # noqa: B027
        """Free threads and connections. A later call opens them again."""


def holder_of(key: str, user_id: str | None) -> str:
    """Whose a shared key is: a user's id, or "" for the whole app."""
    return user_id or "" if key.startswith("user:") else ""


def tightened(earlier: When | None, when: When) -> When:
    """The request that stops a run as soon as either of these would."""
    return when if earlier in (None, when) else "now" if "now" in (earlier, when) else "safe_point"


def too_late(run_id: str) -> RunFinished:
    return RunFinished(f"Run {run_id!r} has ended, so the message was not taken. Start a new run with it.")


def session_in_use(session_id: str) -> SessionBusy:
    return SessionBusy(f"Another caller is running session {session_id!r}. Try again when that run has ended.")
