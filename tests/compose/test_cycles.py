"""Who runs in each pass through a cycle, and the limit on passes."""

import asyncio
import random
from collections import Counter, defaultdict
from itertools import count, pairwise

import pytest

from bide import Context, Runner
from bide.compose import END, START, Graph, InvalidGraph, Join, NoOutput, TooManySteps
from tests.compose.wires import returns, same, wired, yield_turns


async def add_one(n):
    return n + 1


def counting_to(last: int, paths: str = "START up", **nodes) -> Graph:
    graph = wired(paths, **{"up": add_one, **nodes})
    return graph.add_branch("up", lambda n: "up" if n < last else END, ["up", END])


async def test_the_limit_counts_passes_and_names_the_node():
    assert await counting_to(3).compile(max_steps=3).invoke(0) == 3
    with pytest.raises(TooManySteps, match=r"'up'.*3 passes"):
        await counting_to(4).compile(max_steps=3).invoke(0)


async def test_nodes_outside_cycles_do_not_count():
    graph = counting_to(0, "START a b c up", a=add_one, b=add_one, c=add_one)
    assert await graph.compile(max_steps=1).invoke(0) == 4


async def test_the_work_before_the_limit_is_kept(store):
    seen = []

    async def up(n: int, ctx: Context) -> int:
        seen.append(n)
        ctx.state["reached"] = n + 1
        return n + 1

    graph = counting_to(5, up=up)
    runner = Runner(graph.compile(max_steps=3), store=store)
    with pytest.raises(TooManySteps):
        await runner.run(0, run_id="r")
    assert (await runner.get("r")).state == {"reached": 3}
    assert (await Runner(graph.compile(), store=store).resume("r")).output == 5
    assert seen == [0, 1, 2, 3, 4]


async def test_a_subgraph_has_a_limit_of_its_own():
    graph = wired("START inner END", inner=counting_to(5).compile(max_steps=5))
    assert await graph.compile(max_steps=1).invoke(0) == 5


async def test_values_that_multiply_in_a_cycle_reach_the_limit():
    """Each value that `head` sends comes back twice, so a hundred passes would never end."""
    visits = count()

    def again(n):
        assert next(visits) < 1000
        return "twice" if n == 1 else []

    graph = wired("START head, twice head, head END", head=returns(0), twice=add_one)
    graph.add_branch("head", returns("twice"), ["twice"]).add_branch("twice", again, ["twice"])
    with pytest.raises(TooManySteps):
        await graph.compile().invoke(0)


async def test_a_join_in_a_cycle_runs_once_in_each_pass():
    joined = []
    graph = wired(
        "START up short join, long longer join total",
        up=add_one,
        short=same,
        long=same,
        longer=same,
        join=Join(),
        total=lambda both: joined.append(both) or both["short"],
    )
    graph.add_branch("up", lambda n: "long" if n % 2 else [], ["long"])
    graph.add_branch("total", lambda n: "up" if n < 3 else END, ["up", END])
    assert await graph.compile().invoke(0) == 3
    assert joined == [{"short": 1, "longer": 1}, {"short": 2}, {"short": 3, "longer": 3}]


async def test_a_join_after_a_cycle_waits_for_its_last_pass():
    graph = wired("START up, START side join END", up=add_one, side=same, join=Join())
    graph.add_branch("up", lambda n: "up" if n < 3 else "join", ["up", "join"])
    assert await graph.compile().invoke(0) == {"up": 3, "side": 0}


async def test_a_side_node_runs_in_each_pass_and_the_end_takes_the_last_value():
    logged = []
    graph = wired("START up log, up END", up=add_one, log=logged.append)
    assert await graph.add_branch("up", lambda n: "up" if n < 3 else [], ["up"]).compile().invoke(0) == 3
    assert logged == [1, 2, 3]


async def test_what_enters_a_cycle_comes_once():
    seen = []
    graph = wired("START up use, START once use", up=add_one, once=same, use=Join(), back=lambda both: both["up"])
    graph.add_branch("use", lambda both: seen.append(both) or ("back" if both["up"] < 2 else END), ["back", END])
    await graph.add_edge("back", "up").compile().invoke(0)
    assert seen == [{"up": 1, "once": 0}, {"up": 2}]


@pytest.mark.parametrize("seed", range(4))
async def test_a_state_machine_follows_its_one_value(seed):
    rng = random.Random(seed)
    for _ in range(15):
        names = [f"n{n}" for n in range(rng.randint(1, 7))]
        order = [START, *names, END]
        ways = {a: list({b: 0, **dict.fromkeys(rng.choices(names, k=2))}) for a, b in pairwise(order)}
        walk = [START]
        while walk[-1] != END:
            walk.append(rng.choice(ways[walk[-1]]) if len(walk) < 30 else ways[walk[-1]][0])
        graph = Graph("g")
        for name in rng.sample(names, len(names)):
            graph.add_node(name, lambda trail, name=name: [*trail, name])
        for name, targets in ways.items():
            graph.add_branch(name, lambda trail, walk=walk: walk[len(trail)], targets)
        assert await graph.compile().invoke([START]) == walk[:-1]


class Program:
    """Random sequences, forks, choices and loops, nested: as a graph, and as the plain Python that it should equal."""

    def __init__(self, rng: random.Random) -> None:
        self.rng, self.graph, self.names = rng, Graph("g"), count()
        self.visits: defaultdict[str, list[int]] = defaultdict(list)

    def node(self):
        name, salt = f"n{next(self.names)}", self.rng.randrange(1000)

        def plain(n):
            self.visits[name].append(n)
            return (n * 31 + salt + len(self.visits[name])) % 10007

        async def delayed(n):
            await yield_turns(self.rng.randrange(4))
            return plain(n)

        self.graph.add_node(name, delayed, merge=sum)
        return name, name, plain

    def block(self, depth: int):
        """Its first node, its last node and its function."""
        shape = self.rng.choice(["line", "fork", "choice", "loop", "loop"]) if depth else None
        return getattr(self, shape)(depth - 1) if shape else self.node()

    def line(self, depth):
        (first, middle, before), (after, last, rest) = self.block(depth), self.block(depth)
        self.graph.add_edge(middle, after)
        return first, last, lambda n: rest(before(n))

    def fork(self, depth, picks=None):
        (first, _, before), (last, _, after) = self.node(), self.node()
        sides = [self.block(depth), self.block(self.rng.randint(0, depth))]
        for start, end, _ in sides:
            self.graph.add_edge(end, last)
            if not picks:
                self.graph.add_edge(first, start)
        if picks:
            self.graph.add_branch(first, picks, {0: sides[0][0], 1: sides[1][0]})

        def plain(n):
            n = before(n)
            return after(sum(sides[side][2](n) for side in (picks(n) if picks else (0, 1))))

        return first, last, plain

    def choice(self, depth):
        return self.fork(depth, lambda n: [[0], [1], [0, 1]][n % 3])

    def loop(self, depth):
        """A loop that begins with another shares its head."""
        (first, end, body), (last, _, after) = self.block(depth), self.node()
        self.graph.add_branch(end, lambda n: n % 3 == 0, {True: first, False: last})

        def plain(n):
            while (n := body(n)) % 3 == 0:
                pass
            return after(n)

        return first, last, plain


@pytest.mark.parametrize("seed", range(4))
async def test_nested_loops_and_forks_equal_plain_python(seed):
    rng = random.Random(seed)
    for _ in range(15):
        program = Program(rng)
        first, last, plain = program.block(4)
        flow = program.graph.add_edge(START, first).add_edge(last, END).compile(max_steps=1000)
        output, visits = plain(1), dict(program.visits)
        program.visits.clear()
        assert await flow.invoke(1) == output
        assert program.visits == visits


class Tangle:
    """Edges between any nodes. Each value is the name of the visit that made it."""

    def __init__(self, rng: random.Random) -> None:
        self.rng, self.graph = rng, Graph("g")
        self.inputs: defaultdict[str, list[list[str]]] = defaultdict(list)
        self.sent: defaultdict[str, list[str]] = defaultdict(list)
        names = [f"n{n}" for n in range(rng.randint(2, 8))]
        edges = {(rng.choice([START, *names[:n]]), name) for n, name in enumerate(names)}
        edges |= {(rng.choice([START, *names]), rng.choice(names)) for _ in range(rng.randint(1, 8))}
        edges |= {(rng.choice(names), "out") for _ in range(2)}
        for name in [*rng.sample(names, len(names)), "out"]:
            self.graph.add_node(name, self.node(name), merge=list)
        self.graph.add_edge("out", END)
        self.always = defaultdict(list)
        for source, target in rng.sample(sorted(edges), len(edges)):
            if rng.random() < (0.3 if source < target else 0.9):
                self.graph.add_branch(source, self.condition(target, rng.random()), [target])
            else:
                self.graph.add_edge(source, target)
                self.always[source].append(target)

    def node(self, name):
        async def run(values):
            self.inputs[name].append(values)
            visit = f"{name}.{len(self.inputs[name])}"
            await yield_turns(self.rng.randrange(5))
            for target in self.always[name]:
                self.sent[target].append(visit)
            return visit

        return run

    def condition(self, target, salt):
        def picks(visit):
            if int(visit.split(".")[1]) > 4 or random.Random(f"{visit}{salt}").random() < 0.4:
                return []
            self.sent[target].append(visit)
            return target

        return picks

    async def run(self):
        self.inputs.clear()
        self.sent = defaultdict(list, {target: ["start.1"] for target in self.always[START]})
        flow = self.graph.compile(max_concurrency=self.rng.choice([None, None, 1]))
        try:
            output = await asyncio.wait_for(flow.invoke("start.1"), 60)
        except NoOutput:
            output = None
        return output, dict(self.inputs)


@pytest.mark.parametrize("seed", range(8))
async def test_any_tangle_delivers_each_value_once_whatever_the_delays(seed):
    rng = random.Random(seed)
    for _ in range(20):
        tangle = Tangle(rng)
        try:
            output, inputs = await tangle.run()
        except InvalidGraph as error:
            assert "has no branch" in str(error)
            continue
        received = {name: Counter(value for values in visits for value in values) for name, visits in inputs.items()}
        assert received == {name: Counter(values) for name, values in tangle.sent.items()}
        assert output == (f"out.{len(inputs['out'])}" if "out" in inputs else None)
        assert await tangle.run() == (output, inputs)
