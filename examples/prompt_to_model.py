"""A prompt template feeds a model, and the reply is printed as it is written."""

import asyncio
import os
import sys

from bide.compose import Chain
from bide.templates import PromptTemplate

MODEL = os.environ.get("BIDE_MODEL") or sys.exit("Set BIDE_MODEL to a model, such as openai:gpt-5.")

flow = Chain("explainer").append(PromptTemplate("In one sentence, what is {topic}?")).append(MODEL).compile()


async def main() -> None:
    async for chunk in flow.stream({"topic": "a write-ahead log"}):
        print(chunk.text, end="", flush=True)
    print()


if __name__ == "__main__":
    asyncio.run(main())
