"""An analyst hands its findings to a reporter through the state that they share."""

import os
import sys

from bide import Agent, Context, Runner, SequentialAgent

MODEL = os.environ.get("BIDE_MODEL") or sys.exit("Set BIDE_MODEL to a model, such as openai:gpt-5.")


def load_sales(ctx: Context) -> dict[str, int]:
    """Load this year's sales by quarter."""
    ctx.state["sales"] = sales = {"Q1": 120, "Q2": 135, "Q3": 90, "Q4": 180}
    return sales


analyst = Agent(
    "analyst",
    model=MODEL,
    instruction="Load the sales, and list the two findings that matter most.",
    tools=[load_sales],
    output_key="findings",
)
reporter = Agent(
    "reporter",
    model=MODEL,
    instruction="Write a short report for the board.\nFigures: {sales?}\nFindings: {findings}",
)
agent = SequentialAgent("sales_report", [analyst, reporter])

if __name__ == "__main__":
    print(Runner(agent).run_sync("How did sales go this year?").output)
