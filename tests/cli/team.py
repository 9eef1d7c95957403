"""Agents for the command line to run. Their tools leave evidence in `effects`, in the working directory."""

import asyncio
import logging
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from bide import Agent, BaseAgent, Context, tool
from bide.tools import ask_user

logging.basicConfig()


def leave_evidence(line: str) -> None:
    with Path("effects").open("a") as file:
        file.write(line + "\n")


@tool(confirm=True)
def pay(vendor: str, amount: float, ctx: Context, memo: str = "none") -> str:
    """Pay a vendor."""
    leave_evidence(f"{vendor} {amount:g} {memo}")
    ctx.state["paid"] = amount
    return f"Paid {vendor}."


def chatter() -> str:
    """Print in every way."""
    print("printed")
    os.write(1, b"written\n")
    subprocess.run([sys.executable, "-S", "-c", "print('from a child')"], check=True)
    return "Done."


def fail(why: str) -> str:
    """Raise an error."""
    raise RuntimeError(why)


def block() -> str:
    """Wait until the test opens the pipe `gate` and closes it again."""
    leave_evidence("blocked")
    Path("gate").read_text()
    return "Released."


async def hang() -> str:
    """Never return."""
    leave_evidence("hanging")
    await asyncio.Event().wait()
    return ""


agent = Agent("buyer", model="openai:mock", tools=[pay, chatter, fail, block, hang, ask_user])


class Trip(BaseModel):
    nights: int


class Planner(BaseAgent):
    async def run(self, ctx: Context, input: Any) -> Trip:
        return ctx.interrupt("How long?", answer=Trip)


class Echo(BaseAgent):
    async def run(self, ctx: Context, input: Any) -> Any:
        return input


planner, echo = Planner("planner"), Echo("echo")
