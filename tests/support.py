"""What many tests share."""

from collections.abc import Callable, Sequence
from typing import Any

from bide import Agent, BaseAgent, Event, Message, Result, Run, Runner
from bide.testing import Request, ScriptedModel


class Crash(BaseException):
    """Raised in a tool or step, it leaves the run as a killed process would: started, with no result and no owner."""


def scripted(*replies: Any, name: str = "agent", **options: Any) -> Agent:
    """An agent on a `ScriptedModel`, which is its `.model`."""
    return Agent(name, model=ScriptedModel(*replies), **options)


def requests_of(agent: Agent) -> list[Request]:
    """What the agent's scripted model was asked. Each request is checked to be valid."""
    assert isinstance(agent.model, ScriptedModel)
    for request in agent.model.requests:
        assert_valid(request.messages)
    return agent.model.requests


def results_seen(agent: Agent) -> list[str]:
    """The tool results in the agent's last request."""
    return [message.text for message in requests_of(agent)[-1].messages if message.role == "tool"]


def assert_valid(messages: Sequence[Message]) -> None:
    """Each call has an id of its own and exactly one result, right after it and in order."""
    waiting: list[str] = []
    for message in messages:
        if message.role == "tool":
            [result] = message.tool_results
            assert waiting and result.call_id == waiting.pop(0), messages
        else:
            assert not waiting, messages
            waiting = [call.id for call in message.tool_calls]
            assert all(waiting) and len(set(waiting)) == len(waiting), messages
    assert not waiting, messages


async def events_of(run: Run) -> list[Event]:
    return [event async for event in run]


async def answer(runner: Runner, paused: Result, value: Any) -> Result:
    """Answer a run's only interrupt, on a new runner with the same root and store."""
    [interrupt] = paused.interrupts
    async with Runner(runner.root, store=runner.store) as other:
        return await other.resume(paused.run_id, {interrupt.id: value})


def custom(run: Callable[..., Any], name: str = "custom", sub_agents: Sequence[BaseAgent] = ()) -> BaseAgent:
    """A custom agent whose `run` is this `async def (ctx, input)`."""
    kind = type("Custom", (BaseAgent,), {"run": staticmethod(run)})
    return kind(name, sub_agents=sub_agents)
