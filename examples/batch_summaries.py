"""Summarise the files that you name, then the summaries. Kill it and run the same command: it goes on where it was."""

import asyncio
import hashlib
import os
import sys
from pathlib import Path

from rich.progress import Progress

from bide import Event, Runner, RunNotFound
from bide.compose import Chain, Map
from bide.events import NodeEnd
from bide.templates import PromptTemplate

MODEL = os.environ.get("BIDE_MODEL") or sys.exit("Set BIDE_MODEL to a model, such as openai:gpt-5.")


def read(path: str) -> str:
    if not (text := Path(path).read_text(encoding="utf-8-sig").strip()):
        raise ValueError("It is empty.")
    return text


def gather(summaries: list[str | Exception]) -> str:
    good = [summary for summary in summaries if isinstance(summary, str)]
    if not good:
        raise ValueError("No file could be summarised.")
    return "\n".join(good)


summarise = (
    Chain("summarise")
    .append(read, idempotent=True)  # If it is cut off, it may simply run again.
    .append(PromptTemplate("Summarise this in one sentence:\n\n{text}"))
    .append(MODEL)
)
flow = (
    Chain("batch")
    .append(Map(summarise, concurrency=4, on_error="collect"))
    .append(gather, idempotent=True)
    .append(PromptTemplate("Sum up these notes in two sentences:\n\n{notes}"))
    .append(MODEL)
    .compile()
)


async def main(paths: list[str]) -> None:
    run_id = "batch-" + hashlib.sha256(repr(paths).encode()).hexdigest()[:8]
    with Progress() as progress:
        bar = progress.add_task(run_id, total=len(paths))

        def count(event: Event) -> None:
            if isinstance(event, NodeEnd) and event.item is not None:
                progress.advance(bar)
                if event.error:
                    print(f"Skipped {paths[event.item]}: {event.error}")

        async with Runner(flow, listeners=[count]) as runner:
            try:
                async for event in runner.events(run_id):  # What earlier processes got done.
                    count(event)
                result = await runner.get(run_id)
            except RunNotFound:
                result = await runner.run(paths, run_id=run_id)
            if result.status != "completed":
                result = await runner.resume(run_id)
    print(result.messages[-1].text)


if __name__ == "__main__":
    asyncio.run(main([os.path.abspath(path) for path in sys.argv[1:]] or sys.exit("Name some text files.")))
