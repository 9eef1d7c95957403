"""Two agents gather evidence at once, unaware of each other. A third weighs it."""

import os
import sys

from bide import Agent, ParallelAgent, Runner, SequentialAgent

MODEL = os.environ.get("BIDE_MODEL") or sys.exit("Set BIDE_MODEL to a model, such as openai:gpt-5.")

evidence = ParallelAgent(
    "evidence",
    [
        Agent("advocate", model=MODEL, instruction="Give the two best reasons in favour.", output_key="pros"),
        Agent("sceptic", model=MODEL, instruction="Give the two best reasons against.", output_key="cons"),
    ],
)
reporter = Agent(
    "reporter",
    model=MODEL,
    instruction="Weigh the evidence, and recommend one course.\nIn favour: {pros}\nAgainst: {cons}",
)
agent = SequentialAgent("review", [evidence, reporter])

if __name__ == "__main__":
    print(Runner(agent).run_sync("Should our shop open on Sundays?").output)
