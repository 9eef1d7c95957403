"""A supervisor with two workers: one plans its way through the stock figures, and one writes to a file."""

import os
import sys

from bide import Agent, Runner
from bide.middleware import StateBackend
from bide.prebuilt import DeepAgent, PlanExecute, Supervisor

MODEL = os.environ.get("BIDE_MODEL") or sys.exit("Set BIDE_MODEL to a model, such as openai:gpt-5.")


def stock(product: str) -> int:
    """How many of a product are in stock."""
    return {"kettle": 3, "teapot": 40}.get(product, 0)


analyst = PlanExecute("analyst", model=MODEL, tools=[stock], description="Answers questions about the stock.")
writer = DeepAgent("writer", model=MODEL, backend=StateBackend(), description="Writes documents to files.")
lead = Agent("lead", model=MODEL, instruction="Give the work to one agent at a time. When all is done, sum it up.")
agent = Supervisor("shop", lead, [analyst, writer])

if __name__ == "__main__":
    result = Runner(agent).run_sync("Are we short of kettle or teapot? Write an order for 10 of that to order.md.")
    print(result.output)
    print(result.state.get("file:order.md", "No order was written."))
