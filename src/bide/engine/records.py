"""The storage format of a run: records, each a JSON array that starts with its tag.

`step` is a step's number within its run, and 0 is the run itself. `time` is Unix milliseconds. `at` counts the
steps and questions that the code had asked for when it touched the state.
"""

import time
from typing import Literal

import msgspec
from msgspec import Raw, Struct

from bide.events import Status
from bide.interrupts import InterruptKind

NULL = Raw(b"null")
OUTSIDE = -1  # In place of a step: the value of a shared key, as another run left it.
Change = Literal["set", "append", "delete"]


def now() -> int:
    return time.time_ns() // 1_000_000


class _Record(Struct, array_like=True, gc=False):
    pass


class Opened(_Record, tag="open"):
    """`options` are what the layers above want to know again when the run is resumed."""

    time: int
    nonce: str
    input: Raw
    named_session: bool
    options: Raw = NULL


class Kept(_Record, tag="kept"):
    """Stands in for a pruned run, with what its session still needs. Its state writes follow."""

    messages: Raw


class Resumed(_Record, tag="resume"):
    time: int
    options: Raw = NULL


class Stopped(_Record, tag="stop"):
    time: int
    status: Status
    error: str | None = None


class Started(_Record, tag="start"):
    step: int
    time: int
    parent: int
    kind: str
    name: str
    count: int
    input: Raw
    digest: str


class Attempted(_Record, tag="try"):
    """The step's effect may happen from here on. `args` pins arguments that would vary on another attempt."""

    step: int
    args: Raw


class Suspended(_Record, tag="wait"):
    """The step unwound cleanly. `for_answer` means that only an answer can move it on."""

    step: int
    for_answer: bool


class Ended(_Record, tag="end", omit_defaults=True):
    """If `same_as` names a step, the output is that one's, and is not stored again."""

    step: int
    time: int
    output: Raw
    same_as: int = 0


class Failure(Struct, omit_defaults=True):
    """An exception. `types` has the module and name of its class, then those of its bases."""

    types: list[tuple[str, str]]
    message: str
    args: Raw
    attributes: dict[str, Raw] = {}
    members: "list[Failure]" = []

    def is_a(self, *kinds: type) -> bool:
        return any((kind.__module__, kind.__qualname__) in self.types for kind in kinds)

    def __str__(self) -> str:
        name = self.types[0][1].rpartition(".")[2]
        return f"{name}: {self.message}" if self.message else name


class Failed(_Record, tag="fail"):
    """`causes` are the children whose errors this step passed on.

    `cut_off` means that its effect is still in doubt, and `retried` that it goes on as a failed run does on resume.
    """

    step: int
    time: int
    failure: Failure
    causes: list[int]
    cut_off: bool = False
    retried: bool = False


class Asked(_Record, tag="ask"):
    step: int
    time: int
    key: str
    id: str
    kind: InterruptKind
    info: Raw
    schema: Raw
    args: Raw
    error: str | None
    digest: str


class Answered(_Record, tag="answer"):
    id: str
    time: int
    answer: Raw
    by: str | None


class Read(_Record, tag="read"):
    """The versions that unfinished code saw: one (key, version) for each read."""

    step: int
    at: int
    seen: list[tuple[str, int]]


class Wrote(_Record, tag="write"):
    """Makes the key's next version. `checksum` is of the value as the code gave it, before any merge."""

    step: int
    time: int
    key: str
    change: Change
    value: Raw
    at: int = 0
    checksum: int = 0


def assignment(step: int, key: str, value: bytes | None) -> Wrote:
    """A write that no code will replay."""
    return Wrote(step, now(), key, "delete" if value is None else "set", NULL if value is None else Raw(value))


class Emitted(_Record, tag="emit"):
    step: int
    time: int
    data: Raw


class Noted(_Record, tag="note"):
    """What an observer keeps with the run."""

    key: str
    value: Raw


RunRecord = Opened | Resumed | Stopped | Kept | Noted
StepRecord = Started | Attempted | Suspended | Ended | Failed | Asked | Answered | Read | Wrote | Emitted
Record = RunRecord | StepRecord
decode_batch = msgspec.json.Decoder(list[Record]).decode
