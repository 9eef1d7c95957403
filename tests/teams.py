"""Props for the tests of teams, sessions and cancelling."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from bide import Agent, BaseAgent, Result, Runner, Store, ToolCall, tool
from tests.mock_openai import PATIENCE
from tests.support import requests_of, scripted

EXIT_LOOP = ToolCall("exit_loop")


class Bank:
    """`pay` needs approval, and `paid` has each amount that it really paid."""

    def __init__(self) -> None:
        self.paid: list[int] = []
        self.pay = tool(self.send, name="pay", confirm=True)

    async def send(self, amount: int) -> str:
        self.paid.append(amount)
        return f"paid {amount}"

    def payer(self, name: str = "payer", amount: int = 5, **options: Any) -> Agent:
        """An agent that asks to pay, and then answers "<name> done"."""
        return scripted(pay(amount), f"{name} done", name=name, tools=[self.pay], **options)


class Gate:
    """Holds a model call or a tool until the test opens it."""

    def __init__(self) -> None:
        self._reached, self._opened = asyncio.Event(), asyncio.Event()
        self.open = self._opened.set
        self.entered = self.passed = 0

    async def hold(self) -> str:
        self.entered += 1
        self._reached.set()
        await soon(self._opened.wait())
        self.passed += 1
        return "passed"

    def then(self, reply: Any) -> Callable[[Any], Awaitable[Any]]:
        """A scripted reply that comes once the gate is open."""

        async def held(request: Any) -> Any:
            await self.hold()
            return reply

        return held

    async def reached(self) -> None:
        await soon(self._reached.wait())


async def soon(work: Awaitable[Any]) -> Any:
    async with asyncio.timeout(PATIENCE):
        return await work


def pay(amount: int = 5) -> ToolCall:
    return ToolCall("pay", {"amount": amount})


def transfer(name: str) -> ToolCall:
    return ToolCall("transfer_to_agent", {"agent_name": name})


def exit_with(text: str) -> ToolCall:
    return ToolCall("exit", {"final_result": text})


def said(author: str, text: str) -> str:
    return f"For context: [{author}] said: {text}"


def seen(agent: Agent, request: int = -1) -> list[str]:
    """The texts of one of the agent's requests, without the system message."""
    return [message.text for message in requests_of(agent)[request].messages if message.role != "system"]


def asked(*agents: Agent) -> list[int]:
    """How often each agent's model was called."""
    return [len(requests_of(agent)) for agent in agents]


async def run(root: BaseAgent, store: Store | str = "memory", input: Any = "go", **options: Any) -> Result:
    async with Runner(root, store=store) as runner:
        return await runner.run(input, **options)


async def resume(root: BaseAgent, store: Store, stopped: Result, *answers: Any, **options: Any) -> Result:
    """Resume on a new runner. The answers go to the first interrupts, in order."""
    by_id = {stopped.interrupts[index].id: answer for index, answer in enumerate(answers)}
    async with Runner(root, store=store) as runner:
        return await runner.resume(stopped.run_id, by_id, **options)
