"""A writer revises until a critic is content, for three rounds at most."""

import os
import sys

from bide import Agent, BaseAgent, Context, LoopAgent, Runner, SequentialAgent
from bide.tools import exit_loop

MODEL = os.environ.get("BIDE_MODEL") or sys.exit("Set BIDE_MODEL to a model, such as openai:gpt-5.")

writer = Agent(
    "writer",
    model=MODEL,
    instruction="Write what the user asks for. If the critic has spoken, revise your text. Reply with the text only.",
    output_key="draft",
)
critic = Agent(
    "critic",
    model=MODEL,
    instruction="If this draft is good, call exit_loop. Otherwise name the one thing to improve.\n\n{draft}",
    tools=[exit_loop],
)


class LastDraft(BaseAgent):
    """A loop outputs what its last agent did, which here is the critic."""

    async def run(self, ctx: Context, input: str) -> str:
        return str(ctx.state["draft"])


agent = SequentialAgent("desk", [LoopAgent("revise", [writer, critic], max_iterations=3), LastDraft("result")])

if __name__ == "__main__":
    print(Runner(agent).run_sync("Write a slogan for a bicycle shop.").output)
