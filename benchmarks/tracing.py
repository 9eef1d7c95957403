"""CPU per step with tracing off and on. Spans are encoded as for OTLP, but not sent. It needs the dev group."""

import asyncio
import statistics
import time

from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

from bide import Agent, Message, Runner, ToolCall
from bide.messages import Usage
from bide.tracing import Tracing


class Encoding(SpanExporter):
    def export(self, spans):
        encode_spans(spans).SerializeToString()
        return SpanExportResult.SUCCESS


class Adding:
    def __init__(self, steps):
        self.steps = steps

    async def generate(self, messages, *, tools=(), settings=None):
        if len(messages) > 2 * self.steps:
            return Message.assistant("Done.")
        return Message("assistant", (ToolCall("add", {"a": 1, "b": 2}),), "tool_calls", Usage(10, 5))


async def add(a: int, b: int) -> int:
    """Add."""
    return a + b


async def main():
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(Encoding(), max_queue_size=10_000))
    setups = {"off": [], "no SDK": [Tracing()], "on": [Tracing(provider)], "content": [Tracing(provider, content=True)]}
    for steps in (10, 1000):
        agent = Agent("adder", model=Adding(steps), tools=[add], max_turns=steps + 1)
        samples = {name: [] for name in setups}
        for _ in range(5):
            for name, middleware in setups.items():
                runner, start = Runner(agent, store="memory", middleware=middleware), time.process_time()
                for _ in range(1000 // steps):
                    await runner.run("Go")
                provider.force_flush()
                samples[name].append(time.process_time() - start)  # Seconds for 1,000 steps are ms for one.
        print(f"{steps} steps, ms each:", {name: round(statistics.median(each), 2) for name, each in samples.items()})


if __name__ == "__main__":
    asyncio.run(main())
