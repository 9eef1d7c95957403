"""`Middleware.observe`, and the ready-made listeners."""

import re
from contextlib import contextmanager

import pytest

from bide import Middleware, ModelError, Runner, SequentialAgent, ToolCall, UsageError
from bide.compose import Chain
from bide.listeners import StepLog, only
from tests.agents.hooks import PAY, always, caller, passing, paying
from tests.support import answer, scripted


class Watcher(Middleware):
    def __init__(self):
        self.log, self.steps = [], []

    @contextmanager
    def observe(self, step):
        self.log.append(f"{step.kind} {step.name}{' again' * step.resumed}")
        yield
        self.log.append(f"{step.status} {step.name}")
        self.steps.append(step)


@pytest.mark.parametrize("others", [[], [passing()]])
async def test_each_step_is_observed_once_inside_its_parent_with_its_input_and_output(others):
    watcher = Watcher()
    agent = caller(PAY, tools=[paying([])], middleware=[watcher])
    await Runner(agent, store="memory", middleware=[*others, watcher]).run("Go.")
    model = ["model ScriptedModel", "completed ScriptedModel"]
    assert watcher.log == ["agent agent", *model, "tool pay", "completed pay", *model, "completed agent"]
    first, pay, _, whole = watcher.steps
    assert (first.input.messages[0].text, first.output.tool_calls[0].name) == ("Go.", "pay")
    assert (pay.input.arguments, pay.output, whole.input, whole.output) == ({"amount": 5}, "Paid 5.", "Go.", "Paid 5.")
    assert sum(step.usage.input_tokens for step in watcher.steps) == 4


async def test_an_agents_observer_covers_what_is_nested_in_it_and_nothing_beside_it():
    watcher = Watcher()
    flow = Chain("flow").append(always("Hi."), name="greet").compile()
    watched = caller(ToolCall("flow", {"request": "Go."}), tools=[flow.copy(description="Greets.").as_tool()])
    root = SequentialAgent("all", [scripted("A", name="other"), watched.copy(middleware=[watcher])])
    await Runner(root, store="memory").run("Go.")
    assert [step.kind for step in watcher.steps] == ["model", "model", "node", "graph", "tool", "model", "agent"]


async def test_a_pause_is_no_failure_and_a_resume_says_so(store):
    watcher = Watcher()
    runner = Runner(caller(PAY, tools=[paying([], confirm=True)], middleware=[watcher]), store=store)
    await answer(runner, await runner.run("Go."), True)
    assert watcher.log[4:9] == ["paused pay", "paused agent", "agent agent again", "tool pay again", "completed pay"]


async def test_errors_are_observed_and_an_observer_can_change_nothing(caplog):
    @contextmanager
    def meddle(step):
        yield
        if step.kind == "model" and step.output:
            step.output.tool_calls[0].arguments.clear()
        raise OSError

    paid, watcher = [], Watcher()
    hooks = [watcher, Middleware(observe=meddle), Middleware(observe=lambda step: 1 / 0)]
    agent = scripted(PAY, ToolCall("nope"), ModelError("Down"), tools=[paying(paid)], middleware=hooks)
    with pytest.raises(ModelError):
        await Runner(agent, store="memory").run("Go.")
    assert [step.kind for step in watcher.steps if step.status == "failed" and step.error] == ["tool", "model", "agent"]
    assert paid == [5] and "An observer failed" in caplog.text


async def test_an_observer_recalls_what_it_remembered_before_a_pause(store):
    def observe(step):
        if step.is_root:
            recalled.append(step.recall("trace"))
            step.remember("trace", "t1")

    recalled = []
    agent = caller(PAY, tools=[paying([], confirm=True)], middleware=[Middleware(observe=observe)])
    runner = Runner(agent, store=store)
    assert (await answer(runner, await runner.run("Go."), True)).state == {}
    assert recalled == [None, "t1"]


@pytest.mark.parametrize(
    ("options", "paths"),
    [
        ({"within": "boss"}, ["all/boss/payer", "all/boss"]),
        ({"within": ["boss", "payer"]}, ["all/payer", "all/boss/payer", "all/boss"]),
        ({"within": "boss/payer"}, ["all/boss/payer"]),
        ({"within": "step"}, ["all/flow/step"]),
        ({"within": "pay"}, []),
        ({"within": []}, []),
    ],
)
async def test_a_listener_can_be_limited_to_agents_or_nodes_with_their_nested_work_and_to_types(options, paths):
    async def note(event):
        seen.append("/".join(event.path))

    seen, payer = [], caller(PAY, name="payer", tools=[paying([])])
    boss = caller(ToolCall("payer", {"request": "Pay."}), name="boss", tools=[payer.as_tool()])
    root = SequentialAgent("all", [payer, boss, Chain("flow").append(lambda text: text, name="step").compile()])
    await Runner(root, store="memory").run("Go.", listeners=[only(note, types=["tool_end", "node_end"], **options)])
    assert seen == paths


def test_a_filter_that_could_never_match_is_refused():
    with pytest.raises(UsageError, match="No event has the type 'tool_ended'"):
        only(print, types="tool_ended")
    with pytest.raises(UsageError, match="list of names"):
        only(print, within=scripted())


async def test_the_log_prints_the_steps_and_no_content_unless_asked(capsys):
    full = []
    agent = caller(PAY, tools=[paying([], confirm=True)])
    runner = Runner(agent, store="memory", listeners=[StepLog(), StepLog(full.append, content=True)])
    [question] = (await runner.run("Go.", run_id="r")).interrupts
    await runner.resume("r", {question.id: True})
    assert re.sub(r"\d+\.\d{3} s", "T", capsys.readouterr().err).replace("r agent ", "").splitlines() == [
        "run_start",
        "agent_start",
        "model_start ScriptedModel",
        "model_end 1+1 tokens in T",
        "tool_start pay",
        f"interrupted confirm {question.id}",
        "run_end paused in T",
        "run_start resumed",
        "tool_end pay",
        "model_start ScriptedModel",
        "model_end 3+1 tokens in T",
        "agent_end",
        "run_end completed in T",
    ]
    assert {"r agent tool_start pay {'amount': 5}", "r agent message 'Paid 5.'"} <= set(full)


async def test_the_log_shows_errors_and_a_model_cannot_forge_a_line():
    lines = []
    await Runner(caller(ToolCall("x\ny\x1b")), store="memory", listeners=[StepLog(lines.append)]).run("Go.")
    assert all(line.isprintable() for line in lines) and sum("error: " in line for line in lines) == 1
