import enum
import html
import re

import pytest

from bide import Agent, BaseAgent, LoopAgent, ParallelAgent, SequentialAgent
from bide.compose import END, START, Chain, From, Graph, Map, RunTools, Workflow
from bide.testing import ScriptedModel

NAMES = [
    'say "hi"',
    'x"] --> y["z',
    "a]b)c}d|e",
    "two\nlines",
    "end",
    "<script>alert(1)</script><br>",
    "审批 订单",
    "direction LR",
    "%%{init: {}}%%",
    "`**b**` _i_ $$x$$",
    "#35; &amp;",
    "style a:b#c;",
    "fa:fa-car www.example.com",
    "1. first\\",
]


def same(value):
    return value


def look_up(word: str) -> str:
    """Look a word up."""
    return word


def agent(name: str, **options) -> Agent:
    return Agent(name, model=ScriptedModel(), description="Helps.", **options)


def read(chart: str) -> tuple[list[str], list[str]]:
    """Each box, after the frames around it, and each edge. It fails on a line of any other form."""
    header, *lines = chart.split("\n")
    assert header == "flowchart TD"
    labels, frames, boxes, edges = {}, [], [], []
    text = r'"((?:[\w .,()→-]|#\d+;)+)"'
    for line in map(str.strip, lines):
        if line == "end":
            frames.pop()
        elif box := re.fullmatch(rf"(subgraph )?(n\d+)[\[(/]+{text}[\])/]+", line):
            assert box[2] not in labels
            labels[box[2]] = html.unescape(box[3].replace("#", "&#"))
            boxes.append(" > ".join([*frames, labels[box[2]]]))
            frames += [labels[box[2]]] if box[1] else []
        else:
            edge = re.fullmatch(rf"(n\d+) (-->|-\.->|---|--o)(?:\|{text}\|)? (n\d+)", line)
            assert edge and not frames, line
            label = f"|{html.unescape(edge[3].replace('#', '&#'))}|" if edge[3] else ""
            edges.append(f"{labels[edge[1]]} {edge[2]}{label} {labels[edge[4]]}")
    assert not frames
    return boxes, edges


def test_a_branch_is_dashed_and_labelled_by_its_routes_before_and_after_compiling():
    size = enum.Enum("Size", "SMALL")
    graph = Graph("g").add_node("draft", same).add_node("send", ScriptedModel(), pause_before=True)
    graph.add_edge(START, "draft").add_edge("send", END)
    graph.add_branch("draft", same, {False: "draft", size.SMALL: "send", "": "send"}, default=END)
    assert graph.to_mermaid() == graph.compile().to_mermaid()
    assert read(graph.to_mermaid())[1] == [
        "START --> draft",
        "draft -.->|False| draft",
        'draft -.->|SMALL, ""| send (model, pause before)',
        "draft -.->|default| END",
        "send (model, pause before) --> END",
    ]


def test_subgraphs_maps_and_agents_are_drawn_inside_their_graph():
    inner = Chain("inner").append(same)
    chain = Chain("c").append(Map(inner), "all").append(agent("judge", tools=[look_up]), "check")
    boxes, edges = read(chain.to_mermaid())
    assert "all (each item) > all > same" in boxes
    assert {"all (each item) --> check (judge)", "check (judge) --- look_up"} <= set(edges)
    assert "tools --- look_up" in read(Chain("c").append(RunTools([look_up])).to_mermaid())[1]


def test_a_workflows_edges_name_their_fields():
    workflow = Workflow("w").add_node("a", same, From(START, "user.name"))
    workflow.add_node("b", same, {"n": From(START, "n", data_only=True), "x": From("a", "y"), "all": From("a")})
    assert read(workflow.set_output(From("b")).to_mermaid())[1] == [
        "START -->|user.name| a",
        "START --o|n| b",
        "a -->|y → x, → all| b",
        "b --> END",
    ]


def test_a_tree_shows_its_patterns_tools_and_transfers():
    expert = agent("expert", tools=[look_up]).as_tool()
    loop = LoopAgent("revise", [agent("write", tools=[expert]), agent("judge", tools=[expert])], 3)
    both = ParallelAgent("both", [Chain("flow").append(same).compile(), BaseAgent("own", "", [agent("part")])])
    root = agent("root", sub_agents=[SequentialAgent("steps", [loop, both]), agent("help", hand_over_to="root")])
    boxes, edges = read(root.to_mermaid())
    assert "steps (sequence) > both (parallel) > flow > same" in boxes
    assert sum(box.endswith("expert") for box in boxes) == 1
    assert set(edges) == {
        "root -.->|transfer| steps (sequence)",
        "root -.->|transfer| help",
        "help -->|hands over| root",
        "revise (loop) --> both (parallel)",
        "write --> judge",
        "judge -.->|up to 3 rounds| write",
        "write ---|tool| expert",
        "judge ---|tool| expert",
        "expert --- look_up",
        "own -.-> part",
        "START --> same",
        "same --> END",
    }


def named_everywhere(text: str) -> BaseAgent:
    """Only routes and fields can have characters that don't print."""
    name = text if text.isprintable() else "plain"
    inner = Workflow("w").add_node(name, same, {(text,): From(START, (text,))}).set_output(From(name))
    graph = Graph("g").add_node(name, inner).add_edge(name, END).add_branch(START, same, {text: name})
    return SequentialAgent("s", [agent(name), graph.compile()])


@pytest.mark.parametrize("text", NAMES)
def test_a_name_is_only_ever_text(text):
    chart, name = named_everywhere(text).to_mermaid(), text if text.isprintable() else "plain"
    boxes, edges = read(chart)
    assert {f"s (sequence) > {name}", f"s (sequence) > g > {name} > {name}"} <= set(boxes)
    assert {f"START -.->|{text}| {name}", f"START -->|{text}| {name}"} <= set(edges)
    assert not re.search(r"direction\s|www\.", chart)


def test_long_graphs_and_deep_trees_need_no_recursion():
    chain, tree = Chain("long"), agent("a")
    for _ in range(10_000):
        chain.append(same)
    for depth in range(1100):
        tree = SequentialAgent(f"s{depth}", [tree])
    assert chain.to_mermaid().count("-->") == 10_001
    assert tree.to_mermaid().count("subgraph") == 1100
