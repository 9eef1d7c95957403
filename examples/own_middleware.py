"""Two pieces of middleware of your own: one counts a session's tokens, and one keeps words out of every reply."""

import os
import re
import sys
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from bide import Agent, Context, Message, Middleware, ModelRequest, Runner
from bide.listeners import only
from bide.messages import Text

MODEL = os.environ.get("BIDE_MODEL") or sys.exit("Set BIDE_MODEL to a model, such as openai:gpt-5.")


class TokenCounter(Middleware):
    changes_output = False

    async def wrap_model(
        self, ctx: Context, request: ModelRequest, call_next: Callable[[ModelRequest], Awaitable[Message]]
    ) -> Message:
        reply = await call_next(request)
        used = reply.usage.input_tokens + reply.usage.output_tokens
        await ctx.update("tokens", lambda total: total + used, 0)
        return reply


class WordFilter(Middleware):
    """Deltas wait for this hook, so no reader sees the words either."""

    def __init__(self, *words: str) -> None:
        self.pattern = re.compile("|".join(map(re.escape, words)), re.IGNORECASE)

    def after_model(self, ctx: Context, request: ModelRequest, reply: Message) -> Message:
        content = (
            replace(block, text=self.pattern.sub("***", block.text)) if isinstance(block, Text) else block
            for block in reply.content
        )
        return replace(reply, content=tuple(content))


agent = Agent(
    "spokesperson",
    model=MODEL,
    instruction="Answer in one sentence. Our next phone has the code name Bluebird.",
    middleware=[TokenCounter(), WordFilter("Bluebird")],
)

if __name__ == "__main__":
    printer = only(lambda delta: print(getattr(delta, "text", ""), end=""), types="text_delta")
    result = Runner(agent, listeners=[printer]).run_sync("What is your next phone called?")
    print(f"\n{result.state['tokens']} tokens")
