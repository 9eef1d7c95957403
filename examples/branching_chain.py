"""A model judges a message, a branch picks who answers it, and both ways meet again."""

import os
import sys

from bide import Agent, Runner
from bide.compose import Chain, Passthrough
from bide.templates import PromptTemplate

MODEL = os.environ.get("BIDE_MODEL") or sys.exit("Set BIDE_MODEL to a model, such as openai:gpt-5.")

judge = Chain("judge").append(PromptTemplate("{text}\n\nIs this customer angry? Say yes or no.")).append(MODEL)
helpdesk = Agent("helpdesk", model=MODEL, instruction="You work for a tea shop. Answer in one sentence.")


def route(mail: dict[str, str]) -> str:
    return "escalate" if mail["angry"].strip().lower().startswith("yes") else "answer"


def escalate(text: str) -> str:
    return "We are sorry. A manager will call you today."


def sign(reply: str) -> str:
    return f"{reply} (The Tea Shop)"


flow = (
    Chain("inbox", input_type=str)
    .parallel({"angry": judge, "text": Passthrough()})
    .branch(route, {"escalate": escalate, "answer": helpdesk}, input_key="text")
    .append(sign)
    .compile()
)

if __name__ == "__main__":
    for message in "How long should green tea steep?", "My teapot arrived broken, and I am furious.":
        print(Runner(flow).run_sync(message).output)
