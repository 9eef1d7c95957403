"""The requests that a run has made to models, as a view of its journal."""

from msgspec import Raw, Struct

from bide.agents.payloads import TURN
from bide.engine.journal import Journal, Step
from bide.engine.records import NULL, Ended, Failed, Failure, Started
from bide.errors import ModelError
from bide.messages import Usage
from bide.values import decode


class ModelCall(Struct, frozen=True):
    """A request that has ended, well or not, and the tokens that were billed for it."""

    model: str
    usage: Usage


def is_request(step: Step) -> bool:
    """A model step under middleware is none itself: its children are."""
    return step.kind in ("request", "generate", "model") and step.started.input != NULL


def billed_for(failure: Failure) -> Usage:
    """The tokens of a request that failed."""
    return Usage(**decode(failure.attributes.get("tokens", Raw(b"{}")))) if failure.is_a(ModelError) else Usage()


class Ledger:
    def __init__(self, journal: Journal) -> None:
        self._journal, self._read = journal, 0
        self._calls: list[ModelCall] = []
        self._parents: set[int] = set()

    def calls(self) -> list[ModelCall]:
        """The same list each time, which only grows."""
        steps, records = self._journal.steps, self._journal.records[self._read :]
        self._read += len(records)
        for record in records:
            if isinstance(record, Started):
                self._parents.add(record.parent)
            elif isinstance(record, (Ended, Failed)) and is_request(step := steps[record.step]):
                if step.id in self._parents:  # By then, a deploy had put middleware around it.
                    continue
                name = decode(step.started.input)
                if isinstance(record, Ended):
                    reply = step.result(TURN).reply
                    self._calls.append(ModelCall(reply.model or name, reply.usage))
                else:
                    self._calls.append(ModelCall(name, billed_for(record.failure)))
        return self._calls
