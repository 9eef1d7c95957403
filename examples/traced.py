"""Spans go to the collector in OTEL_EXPORTER_OTLP_ENDPOINT or, with none set, to the terminal.

pip install 'bide[otel]' opentelemetry-sdk opentelemetry-exporter-otlp-proto-http
"""

import os
import sys

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter

from bide import Agent, Runner
from bide.tracing import Tracing

MODEL = os.environ.get("BIDE_MODEL") or sys.exit("Set BIDE_MODEL to a model, such as openai:gpt-5.")
tracer = trace.get_tracer("shop")


def count_stock(product: str) -> int:
    """How many of a product are in stock."""
    with tracer.start_as_current_span("query warehouse"):  # It nests under the tool's span.
        return 12


agent = Agent("clerk", model=MODEL, instruction="You answer questions about stock.", tools=[count_stock])

if __name__ == "__main__":
    has_collector = os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or os.environ.get(
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"
    )
    exporter = OTLPSpanExporter() if has_collector else ConsoleSpanExporter(formatter=lambda span: f"{span.name}\n")
    provider = TracerProvider(resource=Resource.create({"service.name": "shop"}))
    provider.add_span_processor(BatchSpanProcessor(exporter))
    trace.set_tracer_provider(provider)

    print(Runner(agent, middleware=[Tracing()]).run_sync("How many kettles are left?").output)
