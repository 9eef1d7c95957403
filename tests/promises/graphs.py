"""Real graphs, built from random stages.

A node's tag comes from its name and input, and its output ends with that tag, so no two visits have the same one.
Nothing depends on where a stream's chunks end, since a resumed run gets a finished stream as one chunk.
"""

from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import replace
from typing import Any

from bide import BaseAgent, Context, Message
from bide.compose import END, START, Chain, Graph, Map, RetryPolicy
from bide.testing import Request, ScriptedModel
from tests.promises.agents import OutOfStock, Place, Script, build, build_tool, tag_of_entry
from tests.promises.shapes import Node, Stage
from tests.promises.world import World, fingerprint, text_of

STREAMING = ("speaker", "reader", "relay", "model", "subgraph")


def build_graph(node: Node, world: World, place: Place) -> BaseAgent:
    async def enter(input: Any, ctx: Context) -> str:
        return tag_of_entry(place.name, input, ctx)

    async def leave(value: Any) -> str:
        return fingerprint(text_of(value))

    graph = Graph(place.name, description=node.kind).add_edge(START, "enter").add_edge("leave", END)
    graph.add_node("enter", enter, idempotent=True).add_node("leave", leave, idempotent=True)
    _wire(graph, node.stages, world, place, "enter", "leave")
    return graph.compile(max_concurrency=node.max_concurrency)


def _wire(graph: Graph, stages: Sequence[Stage], world: World, place: Place, first: str, last: str) -> Graph:
    """The last stage also follows each one that nothing else does."""
    names = [f"{place.name}n{index}" for index in range(len(stages))]
    sources = [set(stage.after) for stage in stages]
    sources[-1] |= set(range(len(stages) - 1)).difference(*sources)
    for index, (name, stage) in enumerate(zip(names, stages, strict=True)):
        # A node that streams has passed its output on before it ends, so in a cycle it may run beside itself.
        lane = None if stage.work in STREAMING else place.lane and f"lane_{name}"
        node, options = _node(stage, world, replace(place, name=name, lane=lane))
        if len(sources[index]) > 1 or any(other.back == index for other in stages):
            options.setdefault("merge", _merge(world, name))
        graph.add_node(name, node, **options)
        if not sources[index]:
            graph.add_edge(first, name)
        targets = [other for other, after in zip(names, sources, strict=True) if index in after] or [last]
        if stage.branch:
            back = [] if stage.back is None else [names[stage.back]]
            graph.add_branch(name, _condition(stage.branch, world, targets, back), targets + back)
        else:
            for target in targets:
                graph.add_edge(name, target)
    return graph


def _merge(world: World, name: str) -> Callable[[list[Any]], str]:
    def merge(values: list[Any]) -> str:
        world.features.update(["join"] * (len(values) > 1))
        return fingerprint(name, *map(text_of, values))

    return merge


def _condition(kind: str, world: World, targets: list[str], back: list[str]) -> Callable[..., Any]:
    def by_value(value: Any) -> list[str]:
        text = text_of(value)
        number = int(fingerprint(targets, text[0] if kind == "chunk" else text), 16)
        goes_back = bool(back) and number % 3 == 0
        world.features.update([f"{kind} branch"] + ["cycle"] * goes_back)
        return back if goes_back else [name for bit, name in enumerate(targets) if number >> bit & 1] or targets[:1]

    async def by_chunk(chunks: AsyncIterator[Any]) -> list[str]:
        return by_value(await anext(chunks))

    return by_chunk if kind == "chunk" else by_value


def _node(stage: Stage, world: World, place: Place) -> tuple[Any, dict[str, Any]]:
    world.kinds[place.name] = stage.work
    options: dict[str, Any] = {f"pause_{stage.pause}": True} if stage.pause else {}
    if stage.retried:
        options["retries"] = RetryPolicy(2, 0, retry_if=lambda error: not world.features.add("retry"))
    if stage.work in ("model", "tool", "agent"):
        options["merge"] = _merge(world, place.name)
    match stage.work:
        case "model":
            return _Model(stage, world, place), options
        case "tool":
            return build_tool(stage.call, world, place.next(0)), options
        case "agent":
            return build(stage.agent, world, place.next(0)), options
        case "subgraph":
            return _wire(Graph(place.name), stage.inner, world, place, START, END), options
        case "map" | "map_collect":
            return _map(stage, world, place, options)
    return getattr(_Function(stage, world, place), stage.work), options | {"idempotent": stage.call.idempotent}


def _map(stage: Stage, world: World, place: Place, options: dict[str, Any]) -> tuple[Map, dict[str, Any]]:
    collect, name = stage.work == "map_collect", place.name
    place = replace(place, lane=None, guarded=place.guarded or collect)

    async def check(value: Any) -> str:
        if int(tag := fingerprint(text_of(value)), 16) % 2:
            world.features.add("poison item")
            raise OutOfStock(tag)
        return tag

    def items(values: list[Any]) -> list[str]:
        return [fingerprint(name, item, *map(text_of, values)) for item in range(2)]

    if collect or stage.inner[0].work.startswith("map"):
        node, own = _node(stage.inner[0], world, place.next(0))
        node = Chain(name).append(node, place.next(0).name, **own)
        node = node.append(check, idempotent=True) if collect else node
    else:
        node, options = _node(stage.inner[0], world, place)
        world.features.add("map node")
    concurrency = 1 + int(fingerprint(name), 16) % 2
    return Map(node, concurrency, "collect" if collect else "raise"), options | {"merge": items}


def _stumble(stage: Stage, world: World, place: Place, tag: str) -> None:
    if stage.flaky and (stage.retried or not place.guarded):
        world.stumble(tag)


class _Model:
    def __init__(self, stage: Stage, world: World, place: Place) -> None:
        self._stage, self._world, self._place = stage, world, place

    async def generate(self, messages: Sequence[Message], **options: Any) -> Message:
        return await ScriptedModel(self._reply).generate(messages, **options)

    def stream(self, messages: Sequence[Message], **options: Any) -> Any:
        return ScriptedModel(self._reply).stream(messages, **options)

    async def _reply(self, request: Request) -> str:
        reply = f"{fingerprint(self._place.name, request.messages)} and more"
        _stumble(self._stage, self._world, self._place, reply)
        self._world.call(reply)
        await self._world.take_time()
        return reply


class _Function:
    """One that streams asks, fails and takes effect after its first chunk."""

    def __init__(self, stage: Stage, world: World, place: Place) -> None:
        self._stage, self._world, self._place = stage, world, place

    def sync(self, value: Any, ctx: Context) -> str:
        script = self._script(text_of(value), ctx)
        for index, op in enumerate(self._stage.call.body):
            script.do_now(op.kind, f"{script.tag}.{index}")
        return self._finish(script, "")

    async def function(self, value: Any, ctx: Context) -> str:
        return await self._work(text_of(value), ctx)

    async def speaker(self, value: Any, ctx: Context) -> AsyncIterator[str]:
        yield (opening := fingerprint(text_of(value)))
        yield await self._work(text_of(value), ctx, opening)

    async def reader(self, chunks: AsyncIterator[Any], ctx: Context) -> str:
        return await self._work("".join([text_of(chunk) async for chunk in chunks]), ctx)

    async def relay(self, chunks: AsyncIterator[Any], ctx: Context) -> AsyncIterator[str]:
        text = ""
        async for chunk in chunks:
            text += text_of(chunk)
            yield text_of(chunk)
        yield await self._work(text, ctx, text)

    async def _work(self, input: str, ctx: Context, sent: str = "") -> str:
        script = self._script(input, ctx)
        await self._world.take_time()
        await script.do(self._stage.call.body)
        rest = self._finish(script, sent)
        await self._world.take_time()
        return rest

    def _script(self, input: str, ctx: Context) -> Script:
        return Script(self._world, ctx, self._place, fingerprint(self._place.name, input))

    def _finish(self, script: Script, sent: str) -> str:
        call, tag = self._stage.call, script.tag
        _stumble(self._stage, self._world, self._place, tag)
        rest = script.close() + tag
        if call.finish == "effect":
            self._world.effect(tag, sent + rest, script.ctx.idempotency_key, call.idempotent)
        else:
            self._world.call(tag)
        return rest
