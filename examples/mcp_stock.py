"""An agent uses an MCP server's tools. Counting is safe to repeat, and an order needs approval."""

import asyncio
import os
import sys
from pathlib import Path

from bide import Agent, Runner
from bide.mcp import McpToolset

MODEL = os.environ.get("BIDE_MODEL") or sys.exit("Set BIDE_MODEL to a model, such as openai:gpt-5.")
SERVER = Path(__file__).parent / "servers" / "stock.py"

stock = McpToolset(command=sys.executable, args=[SERVER], idempotent=["count"], confirm=["order"])
agent = Agent("buyer", model=MODEL, description="Checks the stock, and orders what is low.", tools=[stock])


async def main() -> None:
    async with Runner(agent) as runner:  # Leaving it stops the server.
        result = await runner.run("Make sure that we have 10 of tea.")
        while result.status == "paused":
            question = result.interrupts[0]
            approved = input(f"Run {question.tool} with {question.args}? [y/N] ").strip().lower() == "y"
            result = await runner.resume(result.run_id, {question.id: approved})
        print(result.output)


if __name__ == "__main__":
    asyncio.run(main())
