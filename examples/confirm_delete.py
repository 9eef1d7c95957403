"""A file is deleted only after a person has approved that very call."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from bide import Agent, Approve, Reject, Runner, tool

MODEL = os.environ.get("BIDE_MODEL") or sys.exit("Set BIDE_MODEL to a model, such as openai:gpt-5.")


@tool(confirm=True)
def delete_file(path: Path) -> str:
    """Delete a file for good."""
    path.unlink()
    return f"Deleted {path}."


agent = Agent("janitor", model=MODEL, instruction="You tidy up files.", tools=[delete_file])


def main(path: Path) -> None:
    runner = Runner(agent)
    result = runner.run_sync(f"Delete {path}")
    while result.status == "paused":  # The run is on disk now. Any process could answer, days later.
        question = result.interrupts[0]
        approved = input(f"Run {question.tool} with {question.args}? [y/N] ").strip().lower() == "y"
        result = runner.resume_sync(result.run_id, {question.id: Approve() if approved else Reject("Keep it.")})
    print(result.output)


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        log = Path(folder, "old.log")
        log.touch()
        main(log)
        print("The file is still there." if log.exists() else "The file is gone.")
