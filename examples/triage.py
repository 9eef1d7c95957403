"""A triage agent transfers the conversation to a specialist, who also gets the next message."""

import os
import sys

from bide import Agent, Runner

MODEL = os.environ.get("BIDE_MODEL") or sys.exit("Set BIDE_MODEL to a model, such as openai:gpt-5.")


def find_invoice(number: int) -> dict[str, object]:
    """Look up an invoice."""
    return {"number": number, "amount": 49, "due": "1 March"}


billing = Agent("billing", model=MODEL, description="Answers questions about invoices.", tools=[find_invoice])
support = Agent("support", model=MODEL, description="Solves technical problems.")
agent = Agent(
    "triage",
    model=MODEL,
    description="Finds the right specialist.",
    instruction="Don't answer yourself. Transfer to the right specialist.",
    sub_agents=[billing, support],
)

if __name__ == "__main__":
    runner, session_id = Runner(agent), None
    for message in "How much is invoice 17?", "And when is it due?":
        result = runner.run_sync(message, session_id=session_id)
        session_id = result.session_id
        print(f"you: {message}\n{result.messages[-1].author}: {result.output}")
