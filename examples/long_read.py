"""A long read stays within a small window and a budget. Words are counted in place of tokens."""

import os
import sys

from bide import Agent, ModelRequest, Runner, ToolError, tool
from bide.middleware import Budget, BudgetExceeded, Reflect, Summarize, ToolSearch

MODEL = os.environ.get("BIDE_MODEL") or sys.exit("Set BIDE_MODEL to a model, such as openai:gpt-5.")
LOG = ["The pump was serviced.", "A valve began to leak.", "The valve was replaced.", "The pump ran hot."]


@tool(idempotent=True)
def read_log(day: int) -> str:
    """Read one day of the plant's log, from day 1 on."""
    if not 1 <= day <= len(LOG):
        raise ToolError(f"The log has days 1 to {len(LOG)}.")
    return "All readings were normal. " * 40 + LOG[day - 1]


def count_words(request: ModelRequest) -> int:
    return sum(len(message.text.split()) for message in request.messages)


agent = Agent(
    "inspector",
    model=MODEL,
    instruction="Read the whole log, one day at a time, and say what needs attention.",
    middleware=[ToolSearch([read_log]), Summarize(max_tokens=400, counter=count_words), Reflect(), Budget(calls=12)],
)

if __name__ == "__main__":
    try:
        print(Runner(agent).run_sync("How is the plant?").output)
    except BudgetExceeded as error:
        print(error)
