"""An agent works in the current folder, by its AGENTS.md and skills. Each write and command needs approval."""

import os
import sys
from pathlib import Path

from bide import Agent, Approve, Reject, Runner
from bide.middleware import AgentsMd, Filesystem, LocalBackend, Shell, Skills

MODEL = os.environ.get("BIDE_MODEL") or sys.exit("Set BIDE_MODEL to a model, such as openai:gpt-5.")

middleware = [Filesystem(LocalBackend(".")), Shell(".")]
if Path("AGENTS.md").exists():
    middleware.append(AgentsMd())
if Path(".agents/skills").exists():
    middleware.append(Skills(".agents/skills"))
agent = Agent("coder", model=MODEL, instruction="You work on the project in this folder.", middleware=middleware)


def main(task: str) -> None:
    runner = Runner(agent)
    result = runner.run_sync(task)
    while result.status == "paused":
        question = result.interrupts[0]
        approved = input(f"Run {question.tool} with {question.args}? [y/N] ").strip().lower() == "y"
        result = runner.resume_sync(result.run_id, {question.id: Approve() if approved else Reject()})
    print(result.output)


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]) or "What is this project about?")
