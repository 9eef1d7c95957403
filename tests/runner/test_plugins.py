"""Middleware that is given to the runner."""

import asyncio
import gc
import weakref

import pytest

from bide import Middleware, ModelError, ParallelAgent, Runner, ToolCall, Toolset, UsageError
from bide.compose import Chain
from tests.agents.hooks import PAY, always, caller, paying
from tests.support import Crash, custom, requests_of, scripted


async def test_a_plugin_covers_every_agent_and_the_model_and_tool_nodes_of_graphs():
    async def lead(ctx, input):
        return await ctx.run(flow, "Go.")

    def note(subject):
        return lambda ctx, value: seen.append(f"{subject} {ctx.agent.name}")

    seen = []
    flow = Chain("flow").append(always("5")).append(paying([])).compile()
    boss = caller(ToolCall("inner", {"request": "Go."}), name="boss", tools=[caller(name="inner").as_tool()])
    plugin = Middleware(before_agent=note("agent"), before_model=note("model"), before_tool=note("tool"))
    await Runner(ParallelAgent("all", [boss, custom(lead)]), store="memory", middleware=[plugin]).run("Go.")
    assert sorted(seen) == [
        *(f"agent {name}" for name in ("all", "boss", "custom", "flow", "inner")),
        *(f"model {name}" for name in ("boss", "boss", "flow", "inner")),
        *(f"tool {name}" for name in ("boss", "flow")),
    ]


async def test_a_plugin_can_change_a_graphs_input_and_output_and_run_it_again():
    async def wrap_agent(ctx, input, call_next):
        return await call_next(await call_next(input + 1)) + 100

    flow = Chain("flow").append(lambda n: n * 2).compile()
    assert (await Runner(flow, store="memory", middleware=[Middleware(wrap_agent=wrap_agent)]).run(1)).output == 108


async def test_the_input_that_a_plugin_replaces_is_never_stored(store):
    agent = scripted("Noted.")
    redact = Middleware(before_run=lambda text: text.replace("hunter2", "***"))
    await Runner(agent, store=store, middleware=[redact]).run("It is hunter2.", run_id="r")
    assert requests_of(agent)[0].messages[0].text == "It is ***."
    assert b"hunter2" not in b"".join((await store.load("r")).batches)


def test_a_before_run_that_would_never_be_called_is_refused():
    with pytest.raises(UsageError, match="before_run"):
        Runner(scripted(middleware=[Middleware(before_run=str.lower)]))


async def test_a_plugin_can_answer_with_no_agent_run_also_when_a_sub_agent_has_the_conversation():
    transfer = ToolCall("transfer_to_agent", {"agent_name": "expert"})
    root = scripted(transfer, sub_agents=[scripted("Yes?", name="expert")])
    pong = Middleware(before_agent=lambda ctx, input: "pong" if input == "ping" else None)
    runner = Runner(root, store="memory", middleware=[pong])
    outputs = [(await runner.run(text, session_id="s")).output for text in ("ping", "Help.", "ping")]
    assert outputs == ["pong", "Yes?", "pong"]


async def test_after_run_comes_however_the_run_stopped_and_its_errors_are_only_logged(caplog):
    def crash(request):
        raise Crash

    async def hang(request):
        asked.set()
        await asyncio.Event().wait()

    statuses, asked = [], asyncio.Event()
    plugins = [Middleware(after_run=lambda result: statuses.append(result.status)), Middleware(after_run=len)]
    agent = scripted("Hi.", PAY, ModelError("Down"), crash, hang, tools=[paying([], confirm=True)])
    async with Runner(agent, store="memory", middleware=plugins) as runner:
        await runner.run("Go.")
        await runner.run("Go.")
        for error in ModelError, Crash:
            with pytest.raises(error):
                await runner.run("Go.")
        await runner.run("Go.").start()
        await asked.wait()
    assert statuses == ["completed", "paused", "failed", "crashed", "cancelled"]
    assert "after_run of Middleware failed" in caplog.text


class Closing(Toolset):
    def __init__(self, closed, name):
        super().__init__(lambda ctx: [])
        self._closed, self._name = closed, name

    async def close(self):
        self._closed.append(self._name)


async def test_closing_goes_from_the_inside_out_and_an_error_stops_nothing():
    def closing(name, **members):
        return Middleware(close=lambda: closed.append(name), **members)

    closed = []
    shared = closing("shared")
    own = closing("own", tools=[Closing(closed, "lent")])
    agent = scripted(tools=[Closing(closed, "tools").prefixed("a")], middleware=[shared, own])
    runner = Runner(agent, store="memory", middleware=[closing("first"), Middleware(close=lambda: 1 / 0), shared])
    with pytest.raises(ZeroDivisionError):
        await runner.close()
    assert closed == ["own", "shared", "first", "tools", "lent"]


async def test_what_an_undeclared_agent_holds_is_closed_but_not_kept_alive():
    async def lead(ctx, input):
        passing_by = Middleware()
        references.append(weakref.ref(passing_by))
        await ctx.run(scripted("Hi.", name="brief", middleware=[passing_by]))
        return await ctx.run(helper)

    closed, references = [], []
    own = Middleware(close=lambda: closed.append("own"))
    helper = scripted("Hi.", tools=[Closing(closed, "tools")], middleware=[own])
    async with Runner(custom(lead), store="memory") as runner:
        await runner.run("Go.")
        gc.collect()
        assert references[0]() is None
    assert closed == ["own", "tools"]
