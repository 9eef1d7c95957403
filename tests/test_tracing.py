"""Spans as a collector gets them: from the real SDK and its OTLP exporter, decoded by a receiver on loopback."""

import asyncio
import base64
import gc
import json
import logging
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import AsyncIterator, Iterator
from contextvars import copy_context
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

import pytest
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from bide import (
    Agent,
    Context,
    Image,
    Message,
    Middleware,
    ModelError,
    ParallelAgent,
    Reject,
    ReplayMismatch,
    Rerun,
    Runner,
    Settings,
    ToolCall,
    ToolError,
    UsageError,
    tool,
)
from bide.compose import Chain, Map, RetryPolicy
from bide.messages import Reasoning, ServerToolCall, ServerToolResult, Text, Usage
from bide.models import Azure, Failover, resolve_model
from bide.testing import ScriptedModel
from bide.tracing import Tracing
from tests.mock_openai import PATIENCE, MockOpenAI, error
from tests.support import Crash, answer, custom, scripted

ERROR, CLIENT = 2, 3
PNG = b"\x89PNG\r\n\x1a\n" + b"pixels" * 3


@dataclass
class Span:
    name: str
    attributes: dict[str, Any]
    proto: Any

    def __getitem__(self, name: str) -> Any:
        return self.attributes.get(name)

    def json(self, name: str) -> Any:
        return json.loads(self[name])


def plain(value: Any) -> Any:
    inner = getattr(value, value.WhichOneof("value"))
    return [plain(item) for item in inner.values] if value.HasField("array_value") else inner


class Collector(HTTPServer):
    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Receiving)
        self.origin, self.bodies, self.headers = f"http://127.0.0.1:{self.server_port}", [], []
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{self.origin}/v1/traces")))
        self.span = self.provider.get_tracer("test").start_as_current_span

    def runner(self, root: Any, *others: Middleware, store: Any = "memory", **options: Any) -> Runner:
        return Runner(root, store=store, middleware=[Tracing(self.provider, **options), *others])

    def sent(self) -> bytes:
        assert self.provider.force_flush()
        return b"".join(self.bodies)

    def spans(self, prefix: str = "") -> list[Span]:
        resources = ExportTraceServiceRequest.FromString(self.sent()).resource_spans
        protos = [span for resource in resources for scope in resource.scope_spans for span in scope.spans]
        return [
            Span(proto.name, {each.key: plain(each.value) for each in proto.attributes}, proto)
            for proto in sorted(protos, key=lambda proto: proto.start_time_unix_nano)
            if proto.name.startswith(prefix)
        ]

    def paths(self) -> list[str]:
        """Each span with its ancestors, all of which must have ended."""
        spans = {span.proto.span_id: span.proto for span in self.spans()}

        def path(span: Any) -> str:
            return f"{path(spans[span.parent_span_id])} > {span.name}" if span.parent_span_id else span.name

        return [path(span) for span in spans.values()]

    def tokens(self) -> tuple[int, ...]:
        return tuple(sum(s[f"gen_ai.usage.{side}_tokens"] or 0 for s in self.spans()) for side in ("input", "output"))

    def endings(self) -> list[tuple[str, str, bool]]:
        return [(span.name, span["bide.status"], span.proto.status.code == ERROR) for span in self.spans()]


class Receiving(BaseHTTPRequestHandler):
    server: Collector

    def do_POST(self) -> None:
        self.server.bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.headers.append(self.headers)
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, format: str, *args: Any) -> None:
        pass


@pytest.fixture
def collector(caplog: pytest.LogCaptureFixture, monkeypatch: pytest.MonkeyPatch) -> Iterator[Collector]:
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    with Collector() as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.provider.shutdown()
        server.shutdown()
    # A failing observer, a refused attribute and a context that can't be detached are only logged.
    records = caplog.get_records("call")
    assert [r for r in records if r.name.startswith("opentelemetry") or r.levelno >= logging.ERROR] == []


def add(a: int, b: int) -> int:
    """Add."""
    return a + b


@tool(confirm=True)
def pay() -> str:
    """Pay."""
    return "paid"


ADD = ToolCall("add", {"a": 1, "b": 2}, "call_1")
CHAT = "chat ScriptedModel"


async def test_a_run_is_a_tree_of_spans_with_the_conventions_attributes(collector):
    with MockOpenAI(ADD, "Three.") as server:
        model = resolve_model(server.model_string, settings=Settings(max_tokens=9, temperature=1))
        agent = Agent("clerk", model=model, tools=[add], settings=Settings(temperature=0, stop="END"))
        async with collector.runner(agent) as runner:
            await runner.run("1 + 2?", run_id="r", session_id="s", user_id="u")

    below = ["", " > chat mock", " > execute_tool add", " > chat mock"]
    assert collector.paths() == [f"invoke_agent clerk{rest}" for rest in below]
    root, first, call, last = collector.spans()
    common = {"gen_ai.agent.name": "clerk", "gen_ai.conversation.id": "s", "session.id": "s", "user.id": "u"}
    common |= {"bide.run.id": "r", "bide.status": "completed"}
    assert root.attributes == common | {"gen_ai.operation.name": "invoke_agent", "bide.address": "clerk:0"}
    assert call.attributes == common | {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "add",
        "gen_ai.tool.type": "function",
        "gen_ai.tool.call.id": "call_1",
        "bide.address": "clerk:0/add:0",
    }
    assert first.attributes == common | {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "mock",
        "gen_ai.request.stream": True,
        "gen_ai.request.temperature": 0.0,
        "gen_ai.request.max_tokens": 9,
        "gen_ai.request.stop_sequences": ["END"],
        "gen_ai.response.finish_reasons": ["tool_calls"],
        "gen_ai.usage.input_tokens": 10,
        "gen_ai.usage.output_tokens": 5,
        "server.address": "127.0.0.1",
        "server.port": server.port,
        "bide.address": "clerk:0/model:0",
    }
    assert (last["gen_ai.response.finish_reasons"], last.proto.kind) == (["stop"], CLIENT)


async def test_every_gen_ai_name_is_one_of_the_conventions(collector):
    settings = Settings(temperature=1, top_p=1, top_k=1, max_tokens=1, seed=1, response_schema={"type": "object"})
    reply = Message("assistant", (Text("Three."),), "stop", Usage(4, 3, 2, 1))
    agent = scripted(ADD, reply, tools=[add], instruction="Add.", settings=settings)
    await collector.runner(Chain("flow").append(agent).compile(), content=True).run("Go")

    used = {name for span in collector.spans() for name in span.attributes if name.startswith("gen_ai.")}
    assert len(used) == 27 and used <= {v for v in vars(gen_ai_attributes).values() if isinstance(v, str)}
    operations = {span["gen_ai.operation.name"] for span in collector.spans()} - {None}
    assert operations <= {each.value for each in gen_ai_attributes.GenAiOperationNameValues}


@pytest.mark.parametrize(
    ("prefix", "provider"),
    [
        ("anthropic", "anthropic"),
        ("gemini", "gcp.gemini"),
        ("mistral", "mistral_ai"),
        ("xai", "x_ai"),
        ("ollama", "ollama"),
        ("azure", "azure.ai.openai"),
    ],
)
async def test_a_refused_request_has_its_provider_and_status_but_not_its_message(collector, prefix, provider):
    with MockOpenAI() as server:
        server._answer = lambda request: error(403, "SECRET")
        options = {"provider": Azure()} if prefix == "azure" else {}
        model = resolve_model(f"{prefix}:m", base_url=server.origin, api_key="key", **options)
        async with collector.runner(Agent("a", model=model)) as runner:
            with pytest.raises(ModelError, match="SECRET"):
                await runner.run("Hi")

    assert collector.endings() == [("invoke_agent a", "failed", True), ("chat m", "failed", True)]
    [chat] = collector.spans("chat")
    assert (chat["gen_ai.provider.name"], chat["http.response.status_code"]) == (provider, 403)
    assert chat["error.type"] == "ModelError" and b"SECRET" not in collector.sent()


async def test_a_failover_is_named_after_the_model_that_answered(collector):
    with MockOpenAI(error(400)) as down, MockOpenAI("Hi.") as up:
        model = Failover(down.model("m"), Failover(up.model("m"), ScriptedModel()))
        async with collector.runner(Agent("a", model=model)) as runner:
            await runner.run("Hi")
    [chat] = collector.spans("chat")
    assert (chat.name, chat["gen_ai.request.model"], chat["server.port"]) == ("chat m", "m", up.port)


async def test_tokens_add_up_to_the_runs_through_hooks_nested_agents_a_failure_and_a_pause(collector, store):
    async def twice(ctx, request, call_next):
        await ctx.generate(ScriptedModel("Noted."), [Message.user("Note")])
        await call_next(request)
        return await call_next(request)

    cut_off = Message("assistant", (Text("Th"),), "length", Usage(100, 50))
    helper = scripted(
        "a",
        "b",
        name="helper",
        description="Helps.",
        middleware=[Middleware(wrap_model=twice), Tracing(collector.provider)],
    )
    calls = [ToolCall("helper", {"request": "Help"}), ToolCall("pay")]
    runner = collector.runner(scripted(calls, cut_off, "Done.", tools=[helper.as_tool(), pay]), store=store)
    paused = await runner.run("Go", run_id="r")
    with pytest.raises(ModelError):
        await runner.resume("r", {paused.interrupts[0].id: True})
    usage = (await runner.resume("r")).usage

    assert collector.tokens() == (usage.input_tokens, usage.output_tokens)
    reasons = [span["gen_ai.response.finish_reasons"][0] for span in collector.spans("chat")]
    assert reasons == ["tool_calls", "stop", "stop", "stop", "length", "stop"]


async def test_tokens_count_once_if_a_deploy_put_middleware_around_an_unfinished_call(collector, store):
    def crash(request):
        raise Crash

    agent = scripted(crash, "Hi.")
    with pytest.raises(Crash):
        await Runner(agent, store=store).run("Hi", run_id="r")
    await collector.runner(agent, Middleware(before_model=lambda ctx, request: None), store=store).resume("r")
    assert collector.tokens() == (1, 1)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("kind", [ValueError, ToolError])
@pytest.mark.parametrize("content", [False, True])
async def test_a_tools_error_marks_only_its_span_and_shows_its_message_on_request(collector, kind, content, wrapped):
    def look_up(key: str) -> str:
        """Look up."""
        raise kind(f"{key}: no such \udc80")

    agent = scripted(ToolCall("look_up", {"key": "SECRET"}), "SECRET", tools=[look_up], instruction="SECRET")
    hooks = [Middleware(before_tool=lambda ctx, call: None)] * wrapped
    await collector.runner(agent, *hooks, content=content).run("SECRET")

    [failed] = [span for span in collector.spans() if span.proto.status.code == ERROR]
    assert (failed.name, failed["error.type"]) == ("execute_tool look_up", kind.__name__)
    assert (b"SECRET" in collector.sent()) == ("SECRET" in failed.proto.status.message) == content
    stacks = [plain(event.attributes[2].value) for event in failed.proto.events]
    assert ["in look_up" in stack for stack in stacks] == [True] * content


async def test_an_error_that_no_code_can_catch_is_recorded_too(collector):
    names = iter(["first", "second"])

    async def run(ctx, input):
        await ctx.step(next(names), lambda: 1)
        ctx.interrupt("Go on?")

    runner = collector.runner(custom(run))
    paused = await runner.run("Go")
    with pytest.raises(ReplayMismatch):
        await runner.resume(paused.run_id, {paused.interrupts[0].id: 1})
    assert collector.spans()[-1]["error.type"] == "ReplayMismatch"


async def test_a_pause_and_a_rejection_are_no_errors_and_each_resume_links_to_the_stretch_before(collector, store):
    agent = scripted(ToolCall("pay"), ToolCall("pay"), "Done.", tools=[pay])
    result = await collector.runner(agent, store=store).run("Go")
    for decision in (True, Reject("No.")):
        with collector.span("request"):
            result = await collector.runner(agent, store=store).resume(
                result.run_id, {result.interrupts[0].id: decision}
            )

    first, second, third = roots = collector.spans("invoke_agent")
    assert len({root.proto.trace_id for root in roots}) == 3
    links = [(span, link.trace_id, link.span_id) for span in collector.spans() for link in span.proto.links]
    assert links == [(new, old.proto.trace_id, old.proto.span_id) for old, new in [(first, second), (second, third)]]
    calls = [(span["bide.status"], span["bide.resumed"]) for span in collector.spans("execute_tool")]
    assert calls == [("paused", None), ("completed", True)] * 2
    assert len(collector.spans("chat")) == 3 and not any(failed for *_, failed in collector.endings())


async def test_a_pause_is_no_error_in_a_span_of_ones_own_and_one_agents_tracing_links_too(collector, store):
    def ask(ctx: Context) -> str:
        """Ask."""
        with collector.span("own"):
            return ctx.interrupt("Name?", str)

    inner = scripted(ToolCall("ask"), "Done.", tools=[ask], middleware=[Tracing(collector.provider)])
    runner = Runner(custom(lambda ctx, input: ctx.run(inner), sub_agents=[inner]), store=store)
    await answer(runner, await runner.run("Go"), "Kim")

    first, second = collector.spans("invoke_agent")
    assert [link.span_id for link in second.proto.links] == [first.proto.span_id]
    assert len(collector.spans("own")) == 2 and not any(failed for *_, failed in collector.endings())


async def test_a_run_links_to_its_trace_from_before_a_crash(collector, store):
    def send() -> str:
        """Send."""
        raise Crash

    runner = collector.runner(scripted(ToolCall("send"), tools=[send]), store=store)
    with pytest.raises(Crash):
        await runner.run("Go", run_id="r")
    await runner.resume("r")
    first, second = collector.spans("invoke_agent")
    assert [link.span_id for link in second.proto.links] == [first.proto.span_id]


KILLED = """
import os, signal
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider, export
from bide import Agent, Runner, ToolCall
from bide.testing import ScriptedModel
from bide.tracing import Tracing

def send() -> str:
    "Send."
    os.kill(os.getpid(), signal.SIGKILL)

provider = TracerProvider()
provider.add_span_processor(export.SimpleSpanProcessor(OTLPSpanExporter()))
agent = Agent("agent", model=ScriptedModel(ToolCall("send")), tools=[send])
Runner(agent, middleware=[Tracing(provider)]).run_sync("Go", run_id="r")
"""


def python(*arguments: str | Path, **variables: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=PATIENCE)


async def test_a_run_links_to_the_trace_of_a_process_that_was_killed(collector):
    def send() -> str:
        """Send."""
        return "sent"

    assert python("-c", KILLED, OTEL_EXPORTER_OTLP_ENDPOINT=collector.origin).returncode == -signal.SIGKILL
    [chat] = collector.spans()
    async with collector.runner(scripted("Done.", tools=[send]), store=None) as runner:
        paused = await runner.resume("r")
        assert (await runner.resume("r", {paused.interrupts[0].id: Rerun()})).output == "Done."
    [link] = collector.spans("invoke_agent")[0].proto.links
    assert (link.trace_id, link.span_id) == (chat.proto.trace_id, chat.proto.parent_span_id)


@pytest.mark.parametrize("when", ["now", "safe_point"])
async def test_a_cancel_is_no_error(collector, when):
    started, stopping = asyncio.Event(), asyncio.Event()

    async def wait() -> None:
        """Wait."""
        started.set()
        await stopping.wait()

    run = await collector.runner(scripted(ToolCall("wait"), tools=[wait])).run("Go").start()
    await started.wait()
    if when == "safe_point":
        asyncio.get_running_loop().call_soon(stopping.set)
    await run.cancel(when)
    assert collector.endings() == [
        ("invoke_agent agent", "cancelled", False),
        (CHAT, "completed", False),
        ("execute_tool wait", "cancelled" if when == "now" else "completed", False),
    ]


async def test_spans_of_ones_own_nest_around_the_run_and_in_tools_hooks_and_steps(collector):
    def mark(name: str) -> None:
        with collector.span(name):
            pass

    def in_thread() -> None:
        """Sync."""
        mark("sync")

    async def on_loop(ctx: Context) -> None:
        """Async."""
        with collector.span("async"):
            await ctx.step("save", mark, "saving")

    async def around(ctx, value, call_next):
        with collector.span("hook"):
            return await call_next(value)

    agent = scripted([ToolCall("in_thread"), ToolCall("on_loop")], "Done.", tools=[in_thread, on_loop])
    runner = collector.runner(agent, Middleware(wrap_model=around, wrap_tool=around))
    with collector.span("request"):
        await asyncio.to_thread(runner.run_sync, "Go")
        mark("after")

    paths = collector.paths()
    assert {path for path in paths if not any(other.startswith(f"{path} >") for other in paths)} == {
        f"request > invoke_agent agent > hook > {CHAT}",
        "request > invoke_agent agent > execute_tool in_thread > hook > sync",
        "request > invoke_agent agent > execute_tool on_loop > hook > async > step save > saving",
        "request > after",
    }


async def test_parallel_branches_and_map_items_keep_their_own_parents(collector):
    everyone = asyncio.Barrier(4)

    async def item(ctx, number):
        with collector.span(f"{ctx.agent.name}{number}"):
            await everyone.wait()
            await ctx.step(f"{ctx.agent.name}{number}", lambda: None)

    branches = [custom(lambda ctx, input: ctx.map(item, [1, 2]), name) for name in "ab"]
    await collector.runner(ParallelAgent("both", sub_agents=branches)).run("Go")
    assert sorted(path for path in collector.paths() if "step" in path) == [
        f"invoke_agent both > invoke_agent {name} > {name}{n} > step {name}{n}" for name in "ab" for n in (1, 2)
    ]


async def test_graphs_and_nodes_have_spans_whether_they_stream_branch_retry_or_map(collector):
    attempts = iter([ValueError("SECRET")])

    async def words(text: str) -> AsyncIterator[str]:
        with collector.span("in words"):
            for word in text:
                yield word

    async def shout(chunks: AsyncIterator[str]) -> AsyncIterator[str]:
        async for chunk in chunks:
            with collector.span("in shout"):
                yield chunk.upper()

    def split(text: str) -> list[str]:
        with collector.span("in split"):
            return list(text)

    def flaky(letter: str) -> str:
        for failure in attempts:
            raise failure
        return letter

    flow = Chain("flow").append(words).append(shout).parallel({"split": split, "model": ScriptedModel("Hi")})
    flow.append(lambda both: both["split"], "pick").append(Map(flaky), "each", retries=RetryPolicy(2, 0))
    assert (await collector.runner(flow.compile()).run("x")).output == ["X"]

    assert sorted(path.removeprefix("invoke_workflow flow") for path in collector.paths()) == [
        "",
        " > node each",
        " > node each > node each",
        " > node each > node each",
        " > node model",
        f" > node model > {CHAT}",
        " > node pick",
        " > node shout",
        " > node shout > in shout",
        " > node split",
        " > node split > in split",
        " > node words",
        " > node words > in words",
    ]
    each = [(span["bide.node.kind"], span["error.type"]) for span in collector.spans("node each")]
    assert each == [("map", None), ("function", "ValueError"), ("function", None)]
    assert b"SECRET" not in collector.sent()


@pytest.mark.parametrize("leaving", ["break", "close", "cancel"])
async def test_leaving_the_event_stream_early_ends_every_span_and_keeps_the_callers_context(collector, leaving):
    left = asyncio.Event()

    async def late(request):
        await left.wait()
        return "Done."

    async def relay():
        async for event in run:
            yield event

    run = collector.runner(scripted(ADD, late, tools=[add])).run("Go")
    with collector.span("request"):
        async for event in (events := relay() if leaving == "close" else aiter(run)):
            with collector.span("handling"):
                if event.type == "tool_end":
                    break
        if leaving != "break":
            await asyncio.create_task(events.aclose() if leaving == "close" else run.cancel("now"))
        del events
        gc.collect()
        with collector.span("next"):
            left.set()
    await run

    assert not trace.get_current_span().get_span_context().is_valid
    below = ["", f" > {CHAT}", " > execute_tool add"]
    agents = [f"request > invoke_agent agent{rest}" for rest in below]
    assert set(collector.paths()) == {"request", "request > handling", "request > next", *agents}


async def test_closing_a_graphs_stream_from_another_task_ends_every_span(collector):
    async def endless(text: str) -> AsyncIterator[str]:
        with collector.span("own"):
            yield text
            await asyncio.Event().wait()

    flow = Chain("flow").append(endless).compile().copy(middleware=[Tracing(collector.provider)])
    with collector.span("request"):
        chunks = flow.stream("Go")
        assert await anext(chunks) == "Go"
        await asyncio.create_task(chunks.aclose())
        with collector.span("next"):
            pass
    assert collector.paths()[-2:] == ["request > invoke_workflow flow > node endless > own", "request > next"]
    assert not any(failed for *_, failed in collector.endings())


async def test_content_is_recorded_on_request_in_the_conventions_form(collector):
    search = [ServerToolCall("web_search", {"q": "sum"}, "s"), ServerToolResult("s", "web_search", "Found")]
    thought = Reasoning("Hm", opaque={"signature": "SECRET"})
    agent = scripted([thought, ADD], [*search, "三"], tools=[add], instruction="Add.")
    await collector.runner(agent, content=True).run("1 + 2?")

    root, first, call, last = collector.spans()
    asked = {"role": "user", "parts": [{"type": "text", "content": "1 + 2?"}]}
    parts = [{"type": "reasoning", "content": "Hm"}, {"type": "tool_call", "id": "call_1", "name": "add"}]
    parts[1]["arguments"] = {"a": 1, "b": 2}
    result = {"role": "tool", "parts": [{"type": "tool_call_response", "id": "call_1", "response": "3"}]}
    assert first.json("gen_ai.system_instructions") == [{"type": "text", "content": "Add."}]
    assert first.json("gen_ai.tool.definitions") == [{"type": "function", "name": "add"}]
    assert first.json("gen_ai.output.messages") == [{"role": "assistant", "parts": parts, "finish_reason": "tool_call"}]
    assert last.json("gen_ai.input.messages") == [asked, {"role": "assistant", "parts": parts}, result]
    types = [part["type"] for part in last.json("gen_ai.output.messages")[0]["parts"]]
    assert types == ["server_tool_call", "server_tool_call_response", "text"]
    assert (call["gen_ai.tool.call.arguments"], call["gen_ai.tool.call.result"]) == ('{"a":1,"b":2}', "3")
    assert root.json("gen_ai.input.messages") == [asked] and '"三"' in root["gen_ai.output.messages"]
    assert b"SECRET" not in collector.sent()


async def test_media_never_reach_a_span(collector):
    image, linked = Image.from_bytes(PNG, name="cat.png"), Image.from_url("https://example.com/a.png?sig=SECRET")

    async def snap(ctx: Context) -> list[Any]:
        """Snap."""

        def read() -> bytes:
            return PNG * 100

        data = await ctx.step("read", read)
        return [f"data:image/png;base64,{base64.b64encode(data).decode()}", image]

    def attach(text: str) -> Message:
        return Message.user(text, image, linked)

    agent = scripted(ToolCall("snap"), ["Here", image], tools=[snap])
    await collector.runner(
        Chain("flow").append(attach).append(agent).append(attach, "again").compile(), content=True
    ).run("Go")

    sent = collector.sent()
    assert [text for text in (b"pixels", base64.b64encode(PNG)[:12], b"SECRET") if text in sent] == []
    assert collector.spans("chat")[1]["gen_ai.input.messages"].count('"content":"[image cat.png]"') == 2
    assert collector.spans("step")[0]["bide.output"] == "[base64]"


async def test_long_content_is_cut_and_stays_json(collector):
    def echo(text: str) -> str:
        """Echo."""
        return text

    calls = [ToolCall("echo", {"text": "word " * 1000}), *[ToolCall("echo", {"text": "Hi"})] * 20]
    agent = scripted(*calls, "Done.", tools=[echo], max_turns=30)
    await collector.runner(agent, content=True, max_chars=500).run("Go")

    chats = collector.spans("chat")
    assert collector.spans("execute_tool")[0]["gen_ai.tool.call.result"] == "word " * 100 + "…"
    assert max(len(str(value)) for span in collector.spans() for value in span.attributes.values()) < 700
    counts = [len(chat.json("gen_ai.input.messages")) + (chat["bide.messages_left_out"] or 0) for chat in chats]
    assert counts == list(range(1, 44, 2))


async def test_a_context_that_outlives_the_run_keeps_none_of_it(collector):
    kept, deps = [], ScriptedModel()

    async def connect() -> None:
        """Connect."""
        kept.append(copy_context())

    await collector.runner(scripted(ToolCall("connect"), "Done.", tools=[connect])).run("Go", deps=deps)
    reference = weakref.ref(deps)
    del deps
    await asyncio.sleep(0)
    gc.collect()
    assert kept and reference() is None


async def test_without_an_sdk_nothing_happens(collector):
    agent = scripted(ADD, "Three.", tools=[add])
    assert (await Runner(agent, store="memory", middleware=[Tracing(content=True)]).run("Go")).output == "Three."


@pytest.mark.parametrize("options", [{"tracer_provider": True}, {"content": "false"}, {"max_chars": 0}])
def test_wrong_options_are_refused(options):
    with pytest.raises(UsageError):
        Tracing(**options)


def test_only_the_api_is_needed_and_its_absence_names_the_extra():
    script = "import sys; sys.modules[sys.argv[1]] = None; import bide.middleware; print('Fine'); import bide.tracing"
    without = python("-c", script, "opentelemetry")
    assert without.stdout == "Fine\n" and without.stderr.endswith("pip install 'bide[otel]'.\n")
    assert python("-c", script, "opentelemetry.sdk").returncode == 0


def test_the_example_sends_to_the_collector_and_with_the_headers_that_the_environment_names(collector):
    with MockOpenAI(ToolCall("count_stock", {"product": "kettle"}), "Twelve.") as server:
        done = python(
            Path(__file__).parent.parent / "examples" / "traced.py",
            BIDE_MODEL=server.model_string,
            OTEL_EXPORTER_OTLP_TRACES_ENDPOINT=f"{collector.origin}/v1/traces",
            OTEL_EXPORTER_OTLP_HEADERS="Authorization=Basic%20YTpiYw==,x-other=4",
        )
    assert (done.stdout, done.stderr) == ("Twelve.\n", "")
    assert "invoke_agent clerk > execute_tool count_stock > query warehouse" in collector.paths()
    assert (collector.headers[0]["Authorization"], collector.headers[0]["x-other"]) == ("Basic YTpiYw==", "4")
