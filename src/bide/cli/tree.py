"""A stored run, drawn as a tree."""

import re
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime

from bide import Result
from bide import events as e
from bide.cli.screen import STATUS_STYLES, Part, Screen, brief, call_of, counted, name_of, readable
from bide.messages import Usage
from bide.stores import RunInfo

ITEMS_SHOWN = 5


@dataclass
class _Node:
    label: str
    style: str = ""
    started: float | None = None  # Only a step has times.
    ended: float | None = None
    tokens: str = ""
    is_item: bool = False
    failed: bool = False
    children: "list[_Node]" = field(default_factory=list)

    @property
    def is_bare(self) -> bool:
        """Under middleware a call has one more level, with nothing of its own to show."""
        return self.started is None and bool(self.children and re.fullmatch(r"(model|call|generate) \d+", self.label))


def local_time(time: datetime) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}"


def draw(screen: Screen, info: RunInfo, result: Result, events: list[e.StoredEvent], every_item: bool) -> None:
    tree = _Tree()
    for event in events:
        tree.add(event)
    for node in reversed(tree.nodes.values()):  # Children come first.
        shown = [each for child in node.children for each in (child.children if child.is_bare else [child])]
        node.children = shown if every_item else _sample(shown)
    status = result.status, STATUS_STYLES.get(result.status, "")
    screen.say((info.run_id, "bold"), "  ", status, f"  {_duration(tree.clock)}  {_tokens(result.usage)}")
    user = f", user {info.user_id}" if info.user_id else ""
    user += f", tenant {info.tenant}" if info.tenant else ""
    screen.say((f"started {local_time(info.created)}, session {info.session_id}{user}", "dim"))
    screen.write(*_lines(tree.nodes[""], shutil.get_terminal_size().columns if screen.out.isatty() else 10**6))


class _Tree:
    def __init__(self) -> None:
        self.nodes = {"": _Node("")}
        self.clock = 0.0  # Seconds of running, so that a day's wait for a person is no part of a step's time.
        self._last: datetime | None = None

    def add(self, event: e.StoredEvent) -> None:
        if self._last and not (isinstance(event, e.RunStart) or getattr(event, "status", "") == "abandoned"):
            self.clock += max((event.time - self._last).total_seconds(), 0)
        self._last = event.time
        address = re.sub(r"(?<=\d)#(after|branch):\d+$", "", event.address)  # These go under their node.
        if isinstance(event, e.StateChanged) and address not in self.nodes:  # `ctx.update` is named after its key.
            address = re.sub(rf"/{re.escape(event.key)}:\d+$", "", address)
        node = self._node_at(address)
        match event:
            case e.AgentStart():
                self._start(
                    node, event.agent + ("" if event.input is None else f": {brief(readable(event.input))}"), "bold"
                )
            case e.ModelStart():
                self._start(node, "model")
            case e.ToolStart():
                self._start(node, call_of(event.call), "cyan")
            case e.StepStart():
                self._start(node, f"step {event.name}")
            case e.NodeStart():
                node.is_item = event.item is not None
                kind = "" if event.kind in ("function", event.name) else f" ({event.kind})"
                self._start(node, f"item {event.item}" if node.is_item else event.name + kind, "blue")
            case e.MessageEvent() if event.message.text:
                node.children.append(_Node(brief(event.message.text)))
            case e.AgentEnd() | e.ModelEnd() | e.ToolEnd() | e.StepEnd() | e.NodeEnd():
                self._end(node, event)
            case _ if remark := _remark(event):
                node.children.append(_Node(*remark))

    def _node_at(self, address: str) -> _Node:
        """`ctx.map` and its items have no events of their own, so a node is made for each part of an address."""
        if address not in self.nodes:
            *ancestors, key = re.split(r"(?<=\d)/", address)  # Each part ends in a count, and a name may hold a slash.
            self.nodes[address] = _Node("START" if key == "__start__:0" else key.replace(":", " "))
            self._node_at("/".join(ancestors)).children.append(self.nodes[address])
        return self.nodes[address]

    def _start(self, node: _Node, label: str, style: str = "") -> None:
        node.label, node.style, node.started = label, style, self.clock

    def _end(self, node: _Node, event: e.AgentEnd | e.ModelEnd | e.ToolEnd | e.StepEnd | e.NodeEnd) -> None:
        node.ended, node.failed = self.clock, bool(event.error)
        if event.error:
            node.children.append(_Node(brief(event.error, 300), "red"))
        elif isinstance(event, e.ModelEnd):
            node.tokens = f"  {_tokens(event.usage)}"
        elif isinstance(event, e.NodeEnd):
            if event.kind not in ("model", "tool", "tools", "map", "graph"):  # What is inside those shows it.
                node.children.append(_Node(f"← {brief(readable(event.output))}"))
        elif not isinstance(event, e.AgentEnd):
            output = event.output if isinstance(event, e.StepEnd) else event.result and event.result.text
            node.children.append(_Node(f"← {brief(output)}"))


def _sample(children: list[_Node]) -> list[_Node]:
    """Of a map's items, the first few that are done, that failed and that are unfinished."""
    kept, seen = [], Counter[str]()
    for child in children:
        outcome = "unfinished" if child.ended is None else "failed" if child.failed else "done"
        seen[outcome] += child.is_item
        if not child.is_item or seen[outcome] <= ITEMS_SHOWN:
            kept.append(child)
    if len(kept) < len(children):
        outcomes = ", ".join(f"{number:,} {outcome}" for outcome, number in sorted(seen.items()) if number)
        kept.append(_Node(f"… {counted(seen.total(), 'item')}: {outcomes}. --all shows each.", "dim"))
    return kept


def _remark(event: e.StoredEvent) -> tuple[str, str] | None:
    match event:
        case e.StateChanged(change="delete"):
            return f"state {name_of(event.key)} deleted", "magenta"
        case e.StateChanged():
            sign = "+=" if event.change == "append" else "="
            return f"state {name_of(event.key)} {sign} {brief(event.value)}", "magenta"
        case e.Interrupted(interrupt=interrupt):
            return f"asked {interrupt.id}: {brief(interrupt.info)}", "yellow"
        case e.Answered():
            by = f" by {event.by}" if event.by else ""
            return f"answered{by} at {local_time(event.time)}: {brief(event.answer)}", "green"
        case e.Received(message=message):
            content = " ".join([message.text, *(media.label for media in message.media)])
            return f"received at {local_time(event.time)}: {brief(content)}", "green"
        case e.ArtifactChanged():
            change = f"saved as version {event.version}" if event.version else "deleted"
            return f"artifact {name_of(event.name)} {change}", "magenta"
        case e.Branched():
            names = ("END" if name == "__end__" else name for name in event.targets)
            return f"branch to {brief(', '.join(names)) or 'nothing'}", ""
        case e.Transfer():
            return f"transfer to {event.target}", ""
        case e.Custom():
            return f"emitted {brief(event.data)}", ""
        case e.RunStart(resumed=True):
            return f"resumed at {local_time(event.time)}", "dim"
        case e.RunEnd():
            return f"{event.status} at {local_time(event.time)}", "dim"
    return None


def _lines(root: _Node, width: int) -> Iterator[Part]:
    """Without recursion, since agents may nest deeper than Python does."""
    waiting = [(root, "", "")]
    while waiting:
        node, branch, indent = waiting.pop()
        if node is not root:
            details = node.tokens
            if node.started is not None:
                details = f"  {'unfinished' if node.ended is None else _duration(node.ended - node.started)}{details}"
            label = brief(node.label, max(width - len(branch) - len(details) - 1, 30))
            yield from ((branch, "dim"), (label, node.style), (details, "dim"), "\n")
        for index, child in enumerate(reversed(node.children)):
            waiting.append((child, indent + ("├─ " if index else "└─ "), indent + ("│  " if index else "   ")))


def _duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:,.1f} s"


def _tokens(usage: Usage) -> str:
    return f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"
