"""Random trees of agents and graphs, as plain data that Hypothesis can print and shrink."""

from typing import NamedTuple, TypeVar

from hypothesis import strategies as st

T = TypeVar("T")
READS = ("ask", "read", "peek")
WRITES = ("set", "append", "hold", "note", "delete", "set_user_key")
STEPS = ("step", "sync_step", "idempotent_step", "caught_step")
UPDATES = ("update", "update_app_key")
MAPS = ("map", "map_collect")
RUNS = ("run", "gather")
FAILURES = ("flaky_step", "flaky_code")
KINDS = ("model", "custom", "sequential", "parallel", "loop", "graph")
WORKS = ("function", "sync", "speaker", "reader", "relay", "model", "tool", "agent", "subgraph", "map", "map_collect")


class Op(NamedTuple):
    """One line of a tool, a custom agent or a map's function."""

    kind: str
    agents: "tuple[Node, ...]" = ()
    body: "tuple[Op, ...]" = ()


class Call(NamedTuple):
    """A tool, and a model's call of it. After its body it has an effect, fails, or just returns."""

    style: str
    finish: str = "return"
    body: tuple[Op, ...] = ()
    agent: "Node | None" = None
    idempotent: bool = False
    confirm: bool = False
    twice: bool = False


class Stage(NamedTuple):
    """A node of a graph. It follows the stages `after`, or else START, and its branch may lead `back` to one."""

    work: str
    after: tuple[int, ...] = ()
    call: Call = Call("async", "effect")
    agent: "Node | None" = None
    inner: "tuple[Stage, ...]" = ()
    branch: str = ""
    back: int | None = None
    pause: str = ""
    retried: bool = False
    flaky: bool = False


class Node(NamedTuple):
    kind: str
    children: "tuple[Node, ...]" = ()
    turns: tuple[tuple[Call, ...], ...] = ()
    body: tuple[Op, ...] = ()
    ending: str = "answer"
    flaky: bool = False
    parallel_tools: bool = True
    stages: tuple[Stage, ...] = ()
    max_concurrency: int | None = None


class _Shaper:
    """Makes each choice from one byte. Zero picks the simplest, so a tree shrinks with its bytes."""

    def __init__(self, choices: bytes) -> None:
        self._choices = iter(choices)
        self._room = self._pick(1, 2, 3, 4, 5, 6)  # Nesting stops after this many agents.

    def node(self, in_loop: bool = False, graphs: int = 1) -> Node:
        self._room -= 1
        kind = self._pick(*(KINDS[:-1] if self._room > 0 else KINDS[:2]), *["graph"] * graphs)
        if kind == "graph":
            return Node(kind, stages=self._stages(2, 5), max_concurrency=self._pick(None, None, 1, 2))
        ending = self._pick("answer", "answer", "answer", "exit", *["exit_loop"] * 4 * in_loop)
        if kind == "custom":
            return Node(kind, body=self._body(READS + WRITES + STEPS + UPDATES + FAILURES, 1, 5), ending=ending)
        if kind != "model":
            size = 1 if kind == "loop" else 2
            return Node(kind, tuple(self.node(in_loop or kind == "loop") for _ in self._some(size, size + 1)))
        children = tuple(self.node(in_loop) for _ in self._some(0, 2) if self._room > 0)
        turns = tuple(tuple(self._call() for _ in self._some(1, 3)) for _ in range(self._pick(0, 1, 1, 1, 2)))
        ending = "transfer" if children or self._rarely() else ending
        return Node(kind, children, turns, ending=ending, flaky=self._rarely(), parallel_tools=not self._rarely())

    def _stages(self, least: int, most: int) -> tuple[Stage, ...]:
        stages: list[Stage] = []
        for index in self._some(least, most):
            after = {self._pick(index - 1, index - 1, *range(-1, index)) for _ in self._some(1, 2)} - {-1}
            stage = self._stage(reads=bool(after) and stages[max(after)].work in ("speaker", "relay", "model"))
            back = self._pick(index, *after) if self._rarely() else None
            branch = self._pick("value", "chunk") if back is not None or self._pick(False, False, True) else ""
            stages.append(stage._replace(after=tuple(sorted(after)), branch=branch, back=back))
        return tuple(stages)

    def _stage(self, reads: bool = False) -> Stage:
        plain = WORKS[: WORKS.index("agent")]
        work = self._pick(*plain, *WORKS[len(plain) :] * (1 + (self._room > 0)), *["reader", "relay"] * 6 * reads)
        pause = self._pick("before", "after") if self._rarely() else ""
        stage = Stage(work, pause=pause, retried=self._pick(False, False, True), flaky=self._pick(False, False, True))
        if work in plain or self._room < 0:
            work = work if work in plain else "speaker"
            call = self._leaf("sync" if work == "sync" else "async", ("effect", "effect", "return"), self._rarely())
            return stage._replace(work=work, call=call)
        if work == "agent":
            return stage._replace(agent=self.node())
        self._room -= 1
        return stage._replace(inner=self._stages(1, 3) if work == "subgraph" else (self._stage(),))

    def _call(self) -> Call:
        style, confirm, twice = self._pick("async", "sync", "agent"), self._rarely(), self._rarely()
        if style == "agent" and self._room > 0:
            return Call(style, agent=self.node(), twice=twice)
        return self._leaf(style, ("effect", "effect", "return", "fail"), confirm)._replace(twice=twice)

    def _leaf(self, style: str, finishes: tuple[str, ...], confirm: bool) -> Call:
        finish, idempotent = self._pick(*finishes), self._pick(False, True)
        # An Outcome stands for a call's result. It can't bring back the writes that were lost with that result.
        kinds = READS if finish == "effect" and not idempotent else READS + WRITES
        body = self._body(kinds, 0, 2, nests=False) if style == "sync" else self._body(kinds + STEPS + UPDATES, 0, 3)
        return Call("sync" if style == "sync" else "async", finish, body, None, idempotent, confirm)

    def _body(self, kinds: tuple[str, ...], least: int, most: int, nests: bool = True) -> tuple[Op, ...]:
        return tuple(self._op(kinds, nests) for _ in self._some(least, most))

    def _op(self, kinds: tuple[str, ...], nests: bool) -> Op:
        kind = self._pick(*kinds, "ask", "ask", *(MAPS + RUNS) * 2 * (nests and self._room > 0))
        if kind in MAPS:
            self._room -= 1
            return Op(kind, body=self._body(READS + WRITES + STEPS + UPDATES + FAILURES, 1, 2))
        return Op(kind, tuple(self.node() for _ in range({"run": 1, "gather": self._pick(1, 2)}.get(kind, 0))))

    def _pick(self, *options: T) -> T:
        return options[next(self._choices, 0) % len(options)]

    def _some(self, least: int, most: int) -> range:
        return range(self._pick(*range(least, most + 1)))

    def _rarely(self) -> bool:
        return self._pick(False, False, False, False, True)


def trees() -> st.SearchStrategy[Node]:
    # With a draw for each choice, Hypothesis spends most of its examples on near copies of earlier ones.
    return st.binary(min_size=256, max_size=256).map(lambda choices: _Shaper(choices).node(graphs=4))
