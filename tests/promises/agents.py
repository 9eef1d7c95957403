"""Real agents, tools and models, built from a random tree.

Concurrent branches share a list, a dict and two counters, where only the order of their changes is a race. All that
reaches a model or an output comes from a lane: a state key that one line of execution has to itself.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from bide import Agent, BaseAgent, Context, LoopAgent, Message, ParallelAgent, SequentialAgent, Tool, ToolCall, tool
from bide.messages import Usage
from bide.tools import exit, exit_loop
from tests.promises.shapes import MAPS, READS, RUNS, STEPS, WRITES, Call, Node, Op
from tests.promises.world import World, fingerprint
from tests.support import assert_valid

ENDING_TOOLS = ("exit", "exit_loop", "transfer_to_agent")


class OutOfStock(LookupError):
    pass


@dataclass(frozen=True)
class Place:
    """Where a part of the tree sits. It has no lane if it may run beside itself."""

    name: str = "a"
    lane: str | None = "lane"
    guarded: bool = False  # An error here is caught above, so it must not be one that comes only once.

    def next(self, index: int) -> "Place":
        return replace(self, name=f"{self.name}{index}")

    def branch(self, index: int) -> "Place":
        return replace(self.next(index), lane=self.lane and f"lane_{self.name}{index}")


def build(node: Node, world: World, place: Place = Place()) -> BaseAgent:
    world.kinds[place.name] = node.kind
    if node.kind == "custom":
        return _Custom(node, world, place)
    if node.kind == "graph":
        from tests.promises.graphs import build_graph  # Graphs and agents contain each other.

        return build_graph(node, world, place)
    at = place.branch if node.kind == "parallel" else place.next
    children = [build(child, world, at(index)) for index, child in enumerate(node.children)]
    if node.kind == "model":
        return _model_agent(node, world, place, children)
    if node.kind == "loop":
        return LoopAgent(place.name, children, 2, description=node.kind)
    return (ParallelAgent if node.kind == "parallel" else SequentialAgent)(place.name, children, description=node.kind)


def _model_agent(node: Node, world: World, place: Place, children: list[BaseAgent]) -> Agent:
    tools, turns = [exit, exit_loop], []
    for turn, calls in enumerate(node.turns):
        turns.append([])
        within = replace(place, name=f"{place.name}t{turn}")
        for index, call in enumerate(calls):
            here = within.branch(index) if len(calls) > 1 and node.parallel_tools else within.next(index)
            tools.append(build_tool(call, world, replace(here, lane=None) if call.twice else here))
            turns[-1] += [tools[-1]] * (1 + call.twice)
    return Agent(
        place.name,
        model=_Model(node, world, place, turns),
        description=node.kind,
        instruction=f"So far: {{{place.lane}?}}" if place.lane else "",
        output_key=place.lane,
        tools=tools,
        sub_agents=children,
        parallel_tools=node.parallel_tools,
    )


class _Model:
    """Its reply is a function of the request alone, and any change to the request changes its tag."""

    def __init__(self, node: Node, world: World, place: Place, turns: list[list[Tool]]) -> None:
        self._node, self._world, self._place, self._turns = node, world, place, turns

    async def generate(self, messages: Sequence[Message], *, tools: Any = (), settings: Any = None) -> Message:
        world, tag = self._world, fingerprint(self._place.name, messages)
        assert_valid(messages)
        if self._node.flaky and not self._place.guarded:
            world.stumble(tag)
        world.call(tag)
        await world.take_time()
        calls = [
            ToolCall(name, dict.fromkeys(required, f"{tag}.{index}") | given, f"{tag}.{index}")
            for index, (name, required, given) in enumerate(self._calls(messages, tools, tag))
        ]
        world.features.update(call.name for call in calls if call.name in ENDING_TOOLS)
        world.features.update(["several calls"] * (len(calls) > 1))
        return Message("assistant", Message.assistant(tag, *calls).content, "stop", Usage(len(messages), 1))

    def _calls(self, messages: Sequence[Message], tools: Any, tag: str) -> list[tuple[str, list[str], dict[str, str]]]:
        entries = turn = 0
        for reply in (message for message in messages if message.role == "assistant"):
            ended = not reply.tool_calls or reply.tool_calls[-1].name in ENDING_TOOLS
            entries, turn = (entries + 1, 0) if ended else (entries, turn + 1)
        calls = [(each.name, each.schema["required"], {}) for each in (*self._turns, [])[turn]]
        if turn < len(self._turns) - 1 or (calls and int(tag, 16) % 2):
            return calls
        # An ending comes alone, or beside the last calls. On a second entry there is no transfer, so a chain ends.
        if self._node.ending == "transfer" and entries % 2 == 0 and tools[-1].name == "transfer_to_agent":
            targets = tools[-1].schema["properties"]["agent_name"]["enum"]
            calls.append((tools[-1].name, [], {"agent_name": targets[int(tag, 16) // 2 % len(targets)]}))
        elif self._node.ending in ENDING_TOOLS:
            calls.append((self._node.ending, ["final_result"] if self._node.ending == "exit" else [], {}))
        return calls


def build_tool(call: Call, world: World, place: Place) -> Tool:
    if call.agent:
        return build(call.agent, world, place).as_tool(include_history=call.twice)
    place = replace(place, guarded=True)

    def finish(script: Script, amount: int) -> str:
        world.features.update([f"{call.style} tool"] + ["idempotent tool"] * call.idempotent)
        result = f"{script.close()} x {amount}"
        if call.finish == "effect":
            return world.effect(script.tag, result, script.ctx.idempotency_key, call.idempotent)
        world.call(script.tag)
        if call.finish == "fail":
            world.features.add("failing tool")
            raise OutOfStock(result)
        return result

    def in_thread(tag: str, ctx: Context, amount: int = 1) -> str:
        script = Script(world, ctx, place, tag)
        for index, op in enumerate(call.body):
            script.do_now(op.kind, f"{tag}.{index}")
        return finish(script, amount)

    async def on_loop(tag: str, ctx: Context, amount: int = 1) -> str:
        script = Script(world, ctx, place, tag)
        await script.do(call.body)
        try:
            return finish(script, amount)
        finally:
            await world.take_time()

    fn = in_thread if call.style == "sync" else on_loop
    return tool(fn, name=place.name, confirm=call.confirm, idempotent=call.idempotent)


class _Custom(BaseAgent):
    def __init__(self, node: Node, world: World, place: Place) -> None:
        runs = [(place.next(index), op) for index, op in enumerate(node.body) if op.kind == "run"]
        super().__init__(place.name, node.kind, [build(op.agents[0], world, at) for at, op in runs])
        self._node, self._world, self._place = node, world, place

    async def run(self, ctx: Context, input: str) -> str:
        script = Script(self._world, ctx, self._place, tag_of_entry(self.name, input, ctx))
        await script.do(self._node.body)
        if self._node.ending == "exit":
            ctx.exit()
        elif self._node.ending == "exit_loop":
            ctx.break_loop()
        return script.close()


def tag_of_entry(name: str, input: Any, ctx: Context) -> str:
    """An agent may be entered twice with one input."""
    key = f"entries of {name} for {input}"
    ctx.state[key] = entry = ctx.state.get(key, 0) + 1
    return fingerprint(key, entry)


class Script:
    """One execution of the body of a tool, a custom agent, a node or a map's function."""

    def __init__(self, world: World, ctx: Context, place: Place, tag: str) -> None:
        self.ctx, self.tag = ctx, tag
        self._world, self._place, self._lane = world, place, place.lane or tag
        self._seen: list[Any] = []
        self._peeked: list[int] = []  # These are races, so they reach no result. A replay must still see the same.
        self._held: list[tuple[list[str], str]] = []

    def close(self) -> str:
        for log, tag in self._held:
            log.append(tag)
        return fingerprint(self.tag, self._seen)

    def do_now(self, kind: str, tag: str) -> None:
        state = self.ctx.state
        self._world.features.add(kind)
        match kind:
            case "ask":
                self._seen.append(self.ctx.interrupt(tag, answer=str))
            case "read":
                self._seen.append(state.get(self._lane))
            case "peek":
                self._peeked.append(len(state["log"]))
            case "set":
                state[self._lane] = fingerprint(state.get(self._lane), self._seen, tag)
            case "delete":
                self._seen.append(state.pop(self._lane, None))
            case "append":
                state["log"].append(tag)
            case "hold":
                self._held.append((state["log"], tag))
            case "note":
                state.setdefault("notes", {})[tag] = fingerprint(self._seen)
            case "set_user_key":
                state[f"user:{self._lane}"] = fingerprint(state.get(f"user:{self._lane}"), tag)

    async def do(self, body: Sequence[Op]) -> None:
        for index, op in enumerate(body):
            await self._world.take_time()
            tag, place = f"{self.tag}.{index}", self._place.next(index)
            if op.kind in READS + WRITES:
                self.do_now(op.kind, tag)
                continue
            self._world.features.add(op.kind)
            if op.kind in STEPS:
                self._seen.append(await self._step(op.kind, tag))
            elif op.kind in RUNS:
                self._seen.append(await self._run(op, tag, place))
            elif op.kind in MAPS:
                self._seen.append(await self._map(op, tag, place))
            elif op.kind.startswith("update"):
                await self.ctx.update("count" if op.kind == "update" else "app:count", lambda count: count + 1, 0)
            elif op.kind == "flaky_step" and not place.guarded:
                await self.ctx.step(tag, self._world.stumble, tag)
            elif not place.guarded:
                self._world.stumble(tag)

    async def _step(self, kind: str, tag: str) -> str:
        world, ctx, idempotent = self._world, self.ctx, kind == "idempotent_step"

        def in_thread(seen: list[Any], peeked: list[int]) -> str:
            if kind == "caught_step":
                world.call(tag)
                raise OutOfStock(tag)
            if idempotent:
                ctx.state["log"].append(tag)
            return world.effect(tag, fingerprint(tag, seen), ctx.idempotency_key, idempotent)

        async def on_loop(seen: list[Any], peeked: list[int]) -> str:
            await world.take_time()
            result = in_thread(seen, peeked)
            await world.take_time()
            return result

        try:
            fn = in_thread if kind == "sync_step" else on_loop
            return await ctx.step(tag, fn, self._seen, self._peeked, idempotent=idempotent)
        except OutOfStock as error:
            return f"caught {error}"

    async def _run(self, op: Op, tag: str, place: Place) -> Any:
        ctx, world = self.ctx, self._world
        if op.kind == "run":
            declared = [agent for agent in ctx.agent.sub_agents if agent.name == place.name]
            return await ctx.run(declared[0] if declared else build(op.agents[0], world, place), tag)
        if len(op.agents) == 1:
            agents = [build(op.agents[0], world, replace(place, lane=None))] * 2
        else:
            agents = [build(node, world, place.branch(index)) for index, node in enumerate(op.agents)]
        return await asyncio.gather(*[ctx.run(agent, f"{tag}.{index}") for index, agent in enumerate(agents)])

    async def _map(self, op: Op, tag: str, place: Place) -> list[str]:
        collect = op.kind == "map_collect"
        place = replace(place, lane=None, guarded=place.guarded or collect)

        async def each(ctx: Context, item: int) -> str:
            script = Script(self._world, ctx, place, f"{tag}.{item}")
            await script.do(op.body)
            result = script.close()
            if collect and item == 0:
                raise OutOfStock(result)
            return result

        concurrency = 1 + int(fingerprint(tag), 16) % 2
        results = await self.ctx.map(each, [0, 1], concurrency=concurrency, on_error="collect" if collect else "raise")
        return [repr(result) for result in results]
