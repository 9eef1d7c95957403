"""What the workers run. A run's input is a command for its model, and files in `FOLDER` hold and release it."""

import asyncio
import contextlib
import os
from datetime import timedelta
from pathlib import Path

from bide import Agent, Context, Message, Runner, ToolCall, tool
from bide.errors import ModelError
from bide.events import TextDelta
from bide.stores import RunInfo

LONG_TEXT = ['é"\\😀' * 5000, *["same "] * 300, *map(str, range(300))]


async def gate(name: str) -> None:
    folder = Path(os.environ["FOLDER"])
    with (folder / f"{name}.reached").open("a") as file:
        file.write(f"{os.getpid()}\n")
    while not (folder / f"{name}.open").exists():
        await asyncio.sleep(0.01)


@tool(idempotent=True)
async def hold(name: str) -> int:
    await gate(name)
    return os.getpid()


@tool
async def pay(name: str) -> str:
    await gate(name)
    return "paid"


@tool(confirm=True)
def refund(name: str) -> str:
    return f"refunded {name}"


@tool(confirm=True, confirm_ttl=timedelta(milliseconds=50))
def hurry(name: str) -> str:
    return "hurried"


@tool
def whoami(ctx: Context[str], name: str) -> str:
    return ctx.deps


class Obedient:
    async def generate(self, messages, *, tools=(), settings=None) -> Message:
        if results := messages[-1].tool_results:
            return Message.assistant(f"{results[0].text} by {os.getpid()}")
        verb, _, rest = messages[-1].text.partition(" ")
        if verb == "fail":
            raise ModelError("The model is broken.")
        if verb in ("say", "long"):
            return Message.assistant(rest or "".join(LONG_TEXT))
        return Message.assistant(ToolCall(verb, {"name": rest}))

    @contextlib.asynccontextmanager
    async def stream(self, messages, **options):
        yield Stream(await self.generate(messages), messages[-1].text == "long")


class Stream:
    def __init__(self, message: Message, is_long: bool) -> None:
        self._message, self._is_long = message, is_long

    async def __aiter__(self):
        if self._is_long:
            for text in LONG_TEXT:
                yield TextDelta(text)
            await gate("long")
        else:
            for letter in self._message.text:
                yield TextDelta(letter)

    async def reply(self) -> Message:
        return self._message


def make_deps(run: RunInfo) -> str:
    return f"{run.tenant}/{run.user_id}"


agent = Agent("support", model=Obedient(), tools=[hold, pay, refund, hurry, whoami])
other = Agent("other", model=Obedient())
runner = Runner(agent, make_deps=make_deps, store=os.environ.get("WORKER_STORE", "memory"))
