"""The questions that a paused run asks, and the answers that they take."""

from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

InterruptKind = Literal["confirm", "input", "unknown_outcome"]


class Interrupt(Struct, frozen=True, kw_only=True):
    """An open question.

    `answer_schema` is the JSON Schema of the value that an answer carries: the answer itself for `input`,
    `Approve.args` for `confirm`, and `Outcome.value` for `unknown_outcome`. `error` says why an earlier answer
    was refused.
    """

    id: str
    kind: InterruptKind
    info: Any
    path: tuple[str, ...]
    address: str
    answer_schema: dict[str, Any]
    expires_at: datetime | None = None
    tool: str | None = None
    args: dict[str, Any] | None = None
    call_id: str | None = None
    error: str | None = None


class Approve(Struct, frozen=True, tag="approve", omit_defaults=True):
    """Run the call. `args` edits it: give every required argument; optional ones keep the values shown."""

    args: dict[str, Any] | None = None


class Reject(Struct, frozen=True, tag="reject", omit_defaults=True):
    """Don't run the call. The model is told, with the reason."""

    reason: str = ""


class Rerun(Struct, frozen=True, tag="rerun"):
    """The call with an unknown outcome did not take effect, so run it again."""


class Outcome(Struct, frozen=True, tag="outcome"):
    """The call with an unknown outcome did take effect, with this result."""

    value: Any = None


Decision = Approve | Reject | Rerun | Outcome
