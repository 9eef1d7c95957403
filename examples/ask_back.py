"""A book recommender pauses to ask the reader a question, and goes on with the answer."""

import os
import sys
from typing import Literal

from bide import Agent, Runner
from bide.tools import ask_user

MODEL = os.environ.get("BIDE_MODEL") or sys.exit("Set BIDE_MODEL to a model, such as openai:gpt-5.")
SHELVES = {
    "mystery": ["The Moonstone", "The Hound of the Baskervilles"],
    "science fiction": ["The Time Machine", "Frankenstein"],
}


def find_books(genre: Literal["mystery", "science fiction"]) -> list[str]:
    """List the books that are in stock."""
    return SHELVES[genre]


agent = Agent(
    "recommender",
    model=MODEL,
    instruction="Recommend one book that is in stock. If you don't know the reader's genre, call ask_user first.",
    tools=[ask_user, find_books],
)

if __name__ == "__main__":
    runner = Runner(agent)
    result = runner.run_sync("What should I read next?")
    while result.status == "paused":
        answers = {question.id: input(f"{question.info} ") for question in result.interrupts}
        result = runner.resume_sync(result.run_id, answers)
    print(result.output)
