"""Press Ctrl-C while it works, then run the command that it prints. No month is archived twice."""

import asyncio
import os
import signal
import sys

from bide import Agent, Runner

MODEL = os.environ.get("BIDE_MODEL") or sys.exit("Set BIDE_MODEL to a model, such as openai:gpt-5.")


async def archive(month: str) -> str:
    """Archive one month's orders."""
    print(f"Archiving {month}...", flush=True)
    await asyncio.sleep(1)
    return "Done."


agent = Agent("archivist", model=MODEL, instruction="Archive one month at a time.", tools=[archive])


async def main(run_id: str | None) -> None:
    async with Runner(agent) as runner, asyncio.TaskGroup() as tasks:
        run = runner.resume(run_id) if run_id else runner.run("Archive January to June.")

        def stop() -> None:
            tasks.create_task(run.cancel(when="safe_point"))  # A call that has begun gets to finish.
            print("Stopping...", flush=True)

        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, stop)
        result = await run
    print(f"Go on with: python {sys.argv[0]} {result.run_id}" if result.status == "cancelled" else result.output)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1] if sys.argv[1:] else None))
