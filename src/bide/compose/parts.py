"""What a graph is made of: nodes, edges and branches, as they were declared."""

import random
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from msgspec import Raw

from bide.agents.base import BaseAgent
from bide.compose.annotations import Path
from bide.compose.expected import Expected
from bide.engine.journal import Step
from bide.errors import InvalidGraph
from bide.functions import is_async

if TYPE_CHECKING:
    from bide.compose.calling import Call

START, END = "__start__", "__end__"


def shown(name: str) -> str:
    return "START" if name == START else "END" if name == END else repr(name)


def plain_text(name: str) -> str:
    """The value of a string enum's member, which is what can be stored."""
    return str.__str__(name)


class Work:
    """What a node does. A stream's type is that of its chunks, which is also that of the value that they join into."""

    kind: ClassVar[str]
    name = ""  # What a chain calls its node.
    takes: Any = Any
    gives: Any = Any
    takes_stream = gives_stream = False
    has_effect = False  # Otherwise it is replayed, and only the steps inside it have effects.

    async def run(self, call: "Call") -> Any:
        raise NotImplementedError

    def types(self) -> Iterable[Any]:
        """More annotations of values that pass inside it."""
        return ()

    def agents(self) -> Iterable[BaseAgent]:
        return ()

    def paths(self) -> Iterable[str]:
        """Those of the nodes and agents inside it."""
        return ()

    def check_child(self, step: Step) -> None:
        """Raise if an unfinished run can't go on with this child of the node's step."""


class Nestable:
    """A graph, compiled or not, which can be a node of another."""

    def _as_work(self) -> Work:
        raise NotImplementedError


@dataclass(frozen=True, slots=True)
class RetryPolicy:
    """Up to `attempts` in all. The first wait is about `wait` seconds, and each doubles, up to `max_wait`."""

    attempts: int = 5
    wait: float = 1
    max_wait: float = 60
    retry_if: Callable[[Exception], bool] | None = None

    def __post_init__(self) -> None:
        can_wait = all(isinstance(wait, int | float) and wait >= 0 for wait in (self.wait, self.max_wait))
        if not (type(self.attempts) is int and self.attempts >= 1 and can_wait):
            raise InvalidGraph("A retry policy needs 1 or more attempts, and waits of 0 or more seconds.")
        if not (self.retry_if is None or (callable(self.retry_if) and not is_async(self.retry_if))):
            raise InvalidGraph("retry_if must be a function of the error, and not async.")

    def delay(self, retry: int) -> float:
        return min(self.wait * 2.0 ** min(retry - 1, 32), self.max_wait) * random.uniform(0.75, 1)


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """`NodeOptions` explains the options. `constants` are by path, and None unless fields are mapped."""

    name: str
    label: str  # What messages call it.
    work: Work
    takes: Expected
    gives: Expected
    entry: Raw
    idempotent: bool = False
    retries: RetryPolicy | None = None
    timeout: float | None = None
    pause_before: bool = False
    pause_after: bool = False
    input_key: str | None = None
    output_key: str | None = None
    merge: Callable[[list[Any]], Any] | None = None
    constants: Mapping[Path, Any] | None = None
    more_types: tuple[Any, ...] = ()  # Those of its constants and its merge function.

    @property
    def reads_early(self) -> bool:
        """Whether it can start on a first chunk."""
        return self.work.takes_stream and not (self.pause_before or self.merge)

    def types(self) -> Iterable[Any]:
        """The annotations of the values that pass through it."""
        return self.takes.annotation, self.gives.annotation, *self.more_types, *self.work.types()


class Piece(NamedTuple):
    """What an edge carries: the part of its source's output at `take`, for the place `put` in its target's input."""

    take: Path = ()
    put: Path = ()
    extract: Callable[[Any], Any] | None = None


WHOLE = (Piece(),)


class Edge(NamedTuple):
    """A node runs if an edge that `wakes` it brings a token. A `conditional` one does so only if a branch picks it."""

    source: str
    target: str
    pieces: tuple[Piece, ...] = WHOLE
    conditional: bool = False
    wakes: bool = True


class Branch(NamedTuple):
    """`condition` gives one or more keys of `routes`."""

    condition: Node
    routes: Mapping[Hashable, tuple[str, ...]]
    default: tuple[str, ...] | None

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(name for names in (*self.routes.values(), self.default or ()) for name in names))
