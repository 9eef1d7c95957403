"""Everything bide raises. Each message says what went wrong and what to do about it."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bide.messages import Message
    from bide.stores import RunInfo


class BideError(Exception):
    """The base of all of bide's errors."""


class UsageError(BideError, ValueError):
    """An agent, tool, model or runner was set up or called wrongly."""


class RunNotFound(BideError):
    def __init__(self, run_id: str) -> None:
        super().__init__(f"There is no run {run_id!r} in this store. Check the id and the store.")


class RunExists(BideError):
    def __init__(self, run_id: str) -> None:
        super().__init__(f"Run {run_id!r} already exists. Resume it, or choose another id.")


class RunBusy(BideError):
    def __init__(self, run_id: str) -> None:
        super().__init__(f"Run {run_id!r} was taken by another caller. Read it again to see where it stands.")


class RunLost(BideError):
    def __init__(self, run_id: str) -> None:
        super().__init__(f"Run {run_id!r} was taken over elsewhere, so it stopped here. Its new owner finishes it.")


class RunFinished(BideError):
    """The run has ended for good, so there is nothing to resume."""


class SessionBusy(BideError):
    """The session has an unfinished run. `run` is that one, unless another caller had only just started it."""

    run: "RunInfo | None" = None


class SessionNotFound(BideError):
    def __init__(self, session_id: str) -> None:
        super().__init__(f"There is no session {session_id!r} for this user. Check the id and the user_id.")


class SessionExists(BideError):
    def __init__(self, session_id: str) -> None:
        super().__init__(f"Session {session_id!r} already exists. Use it, or choose another id.")


class UnknownInterrupt(BideError):
    """The interrupt was never asked, or is already answered."""


class InterruptExpired(BideError):
    """The approval's time is up, so it counts as rejected."""


class InvalidAnswer(BideError):
    """The answer doesn't fit its interrupt. The run is unchanged."""


class ReplayMismatch(BideError):
    """The code no longer matches the run's journal. The run resumes once it does."""


class UnstorableValue(BideError):
    """A value would not come back from the store as it went in."""


class MissingUser(UsageError, UnstorableValue):
    """A `user:` key or artifact was written in a run that has no `user_id`."""


class ArtifactTooLarge(UsageError):
    """An artifact is over the size limit. Nothing was stored."""


class MissingArtifact(BideError):
    """An instruction names an artifact that doesn't exist."""


class StoreError(BideError):
    """The store can't be read or written."""


class MissingStateKey(BideError):
    """An instruction names a key that the state lacks."""


class TooManyTurns(BideError):
    """An agent needed more model calls than its `max_turns`."""


class TooManyTransfers(BideError):
    """Agents kept handing the conversation to each other."""


class InvalidGraph(UsageError):
    """A graph's wiring or types are wrong. It is raised before anything runs."""


class InvalidInput(BideError, ValueError):
    """What reached a node can't be made into its input. It is never retried."""


class InvalidRoute(BideError):
    """A branch picked something that is none of its targets."""


class NoOutput(BideError):
    """A graph ended with no value at `END`."""


class TooManySteps(BideError):
    """A cycle needed more passes than its graph's `max_steps`."""


class NodeTimeout(BideError, TimeoutError):
    """A node that is safe to run again took longer than its `timeout`."""


class StreamBroken(BideError):
    """A node was retried after some of its chunks had been handed over. `output` is the graph's whole output."""

    output: object


class LimitReached(BideError):
    """A limit on the whole run stops it, so no map collects this error and no node retries it."""


class ToolError(BideError):
    """Raise this in a tool to give the model the whole message as an error result."""


class OutcomeUnknown(BideError):
    """Raise this in a tool or step whose effect may or may not have happened. The run pauses for a person."""


class StateConflict(OutcomeUnknown):
    """A state write would undo what a concurrent step wrote since the key was read."""


class Rejected(BideError):
    """A person answered a step's unknown outcome, or a pause at a node, with `Reject`."""


class CallRejected(Rejected):
    """A person rejected a tool call. The message is what the model is told."""


class ModelError(BideError):
    """A model call failed.

    Attributes:
        status: The HTTP status, if there was one.
        retry_after: How many seconds the server asked to wait.
        reply: The reply that was not accepted, if there was one. It is not stored.
        tokens: The fields of the `Usage` that was billed all the same. It counts in the run's.
    """

    reply: "Message | None" = None
    tokens: dict[str, int] = {}  # noqa: RUF012

    def __init__(
        self, message: str, *, status: int | None = None, retryable: bool = False, retry_after: float | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.retryable, self.retry_after = status, retryable, retry_after


class IncompleteReply(ModelError):
    """The model was cut off, filtered or refused, so its text is no answer. `reason` is its `finish_reason`."""

    reason: str


class ContextOverflow(ModelError):
    """The conversation is longer than the model's context window."""


class UnsupportedContent(ModelError):
    """The model's protocol has no way to send a block, or to honour a setting."""


class ReplyRejected(ModelError):
    """The model's `reject_if` refused the reply of its last attempt."""


class InvalidOutput(ModelError):
    """An agent's answer still didn't fit its `output_type` after the corrections allowed."""
