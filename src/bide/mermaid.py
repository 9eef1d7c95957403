"""Agents and graphs as Mermaid flowcharts. Ids are made up, so a name only ever appears as an escaped label."""

import itertools
import re
from collections.abc import Iterable, Iterator
from enum import Enum

from bide.agents import Agent, BaseAgent, LoopAgent, ParallelAgent, SequentialAgent
from bide.compose.components import RunAgent, RunTools
from bide.compose.control import EachItem, Subgraph
from bide.compose.flow import Flow
from bide.compose.parts import END, START, Node
from bide.compose.plan import Link, Place, Plan
from bide.tools import Tool

Lines = Iterator["str | Lines"]
"""What is nested is yielded, not delegated to, so that depth costs no stack."""

_BOX, _AGENT, _TOOL, _TERMINAL = "[{}]", "([{}])", "[/{}/]", "(({}))"
# Only a lone separator inside a name is safe. Mermaid reads "direction TB" even in quotes, and links "www.".
_UNSAFE = re.compile(r"(?<=direction) |(?<=www)\.|(?!(?<=[^\W_])[ _.-][^\W_])[\W_]", re.IGNORECASE)


def draw(root: BaseAgent) -> str:
    drawing = _Drawing()
    whole = drawing.plan(root._subgraph.plan) if isinstance(root, Flow) else drawing.agent(drawing.new_id(), root, {})
    lines, depth, stack = ["flowchart TD"], 1, [whole]
    while stack:
        line = next(stack[-1], None)
        if line is None:
            stack.pop()
        elif not isinstance(line, str):
            stack.append(line)
        else:
            depth -= line == "end"
            lines.append("  " * min(depth, 10) + line)
            depth += line.startswith("subgraph")
    return "\n".join([*lines, *drawing.edges])


class _Drawing:
    def __init__(self) -> None:
        self.edges: list[str] = []  # They come last, since a subgraph claims every node that is mentioned in it.
        self._numbers = itertools.count()
        self._agent_tools: dict[int, str] = {}

    def new_id(self) -> str:
        return f"n{next(self._numbers)}"

    def agent(
        self, at: str, agent: BaseAgent, tree: dict[str, str], name: str = "", notes: Iterable[str] = ()
    ) -> Lines:
        """`tree` has the ids of the agents in its tree, by name. `name` and `notes` are those of its node."""
        tree = tree or {each: self.new_id() for each in agent._tree} | {agent.name: at}
        ids = [tree[child.name] for child in agent.sub_agents]
        inner: Lines = (self.agent(tree[child.name], child, tree) for child in agent.sub_agents)
        name, notes = (
            _text(name or agent.name),
            [*([_text(agent.name)] if name not in ("", agent.name) else []), *notes],
        )
        if isinstance(agent, Flow):
            yield _frame(at, _label(name, notes), self.plan(agent._subgraph.plan))
        elif isinstance(agent, ParallelAgent):
            yield _frame(at, _label(name, ["parallel", *notes]), inner)
        elif isinstance(agent, SequentialAgent | LoopAgent):
            yield _frame(at, _label(name, ["loop" if isinstance(agent, LoopAgent) else "sequence", *notes]), inner)
            for source, target in itertools.pairwise(ids):
                self._edge(source, "-->", target)
            if isinstance(agent, LoopAgent) and ids:
                limit = agent.max_iterations
                self._edge(ids[-1], "-.->", ids[0], f"up to {limit} rounds" if limit else "again")
        else:
            yield at + _AGENT.format(_label(name, notes))
            yield self._tools(at, agent.tools.values() if isinstance(agent, Agent) else ())
            yield inner
            for target in ids:
                self._edge(at, "-.->", target, "transfer" if isinstance(agent, Agent) else "")
        if agent.hand_over_to in tree:
            self._edge(at, "-->", tree[agent.hand_over_to], "hands over")

    def plan(self, plan: Plan) -> Lines:
        ids = {place: self.new_id() for place in plan.places.values()}
        for place, at in ids.items():
            yield self._node(at, place.node)
            routes = _routes(place)
            for link in place.outgoing:
                if link.conditional:
                    self._edge(at, "-.->", ids[link.target], ", ".join(routes[link.target.node.name]))
                else:
                    self._edge(at, "-->" if link.wakes else "--o", ids[link.target], ", ".join(_fields(link)))

    def _node(self, at: str, node: Node) -> Lines:
        work, name = node.work, _text(node.name)
        notes = ["pause before"] * node.pause_before + ["pause after"] * node.pause_after
        if node.name in (START, END):
            yield at + _TERMINAL.format('"START"' if node.name == START else '"END"')
        elif isinstance(work, RunAgent):
            yield self.agent(at, work.agent, {}, node.name, notes)
        elif isinstance(work, Subgraph):
            yield _frame(at, _label(name, notes), self.plan(work.plan))
        elif isinstance(work, EachItem):
            yield _frame(at, _label(name, ["each item"]), self._node(self.new_id(), work.item))
        else:
            kind = [] if work.kind in ("function", node.name) else [work.kind]
            yield at + (_TOOL if work.kind == "tool" else _BOX).format(_label(name, kind + notes))
            yield self._tools(at, work._tools.values() if isinstance(work, RunTools) else ())

    def _tools(self, caller: str, tools: Iterable[Tool]) -> Lines:
        for tool in tools:
            at = self.new_id()
            if not tool._agent:
                yield at + _TOOL.format(_label(_text(tool.name), []))
            elif id(tool._agent) in self._agent_tools:
                at = self._agent_tools[id(tool._agent)]
            else:
                self._agent_tools[id(tool._agent)] = at
                yield self.agent(at, tool._agent, {})
            self._edge(caller, "---", at, "tool" if tool._agent else "")

    def _edge(self, source: str, arrow: str, target: str, label: str = "") -> None:
        self.edges.append(f'  {source} {arrow}|"{label}"| {target}' if label else f"  {source} {arrow} {target}")


def _frame(at: str, label: str, inside: Lines) -> Lines:
    yield from (f"subgraph {at}[{label}]", inside, "end")


def _routes(place: Place) -> dict[str, list[str]]:
    """By target."""
    routes: dict[str, list[str]] = {}
    for branch in place.branches:
        for route, targets in [*branch.routes.items(), ("default", branch.default or ())]:
            name = route.name if isinstance(route, Enum) else "END" if route == END else str(route)
            for target in targets:
                routes.setdefault(target, []).append(_text(name))
    return routes


def _fields(link: Link) -> Iterator[str]:
    key = link.target.node.input_key
    for piece in link.pieces:
        take, put = (_text(".".join(map(str, path))) if path else "" for path in (piece.take, piece.put))
        if take or put:
            yield take if take == put or not put else f"{take} → {put}".lstrip()
    if key is not None:
        yield f"takes {_text(key)}"


def _label(name: str, notes: list[str]) -> str:
    return f'"{name} ({", ".join(notes)})"' if notes else f'"{name}"'


def _text(name: str) -> str:
    return _UNSAFE.sub(lambda match: f"#{ord(match[0])};", name or '""')
