"""OpenTelemetry spans for runs, by the GenAI semantic conventions."""

import re
import traceback
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import msgspec

from bide import Message, Middleware, ModelError, ModelRequest, Settings, UsageError
from bide.messages import Block, Media, Reasoning, ServerToolCall, ServerToolResult, Text, ToolCall, ToolResult
from bide.middleware import Observed

try:
    from opentelemetry import context, trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
except ImportError:
    raise ImportError("Tracing needs the extra `otel`: pip install 'bide[otel]'.") from None

__all__ = ["Tracing"]

Attributes = dict[str, Any]

# The first word of each kind's span name, and the attribute for the rest.
_NAMES = {
    "agent": ("invoke_agent", "gen_ai.agent.name"),
    "graph": ("invoke_workflow", "gen_ai.workflow.name"),
    "model": ("chat", "gen_ai.request.model"),
    "tool": ("execute_tool", "gen_ai.tool.name"),
    "node": ("node", "bide.node.name"),
    "step": ("step", "bide.step.name"),
}
_PROVIDERS = {
    "azure_openai": "azure.ai.openai",
    "google_gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "vertex": "gcp.vertex_ai",
    "xai": "x_ai",
}
_BASE64 = re.compile(r"(?<![\w+/-])[\w+/-]{512,}=*", re.ASCII)
_CURRENT_STEP = context.create_key("bide-step")
_W3C = TraceContextTextMapPropagator()


class Tracing(Middleware):
    """A span for each agent, graph, node, step, model call and tool call. The application sets up the SDK.

    Args:
        tracer_provider: The default is the global one.
        content: Also record messages, arguments, results, and errors' messages and tracebacks.
        max_chars: Where a text or value is cut, and how much of a conversation is kept, from its end.
    """

    changes_output = False

    def __init__(
        self, tracer_provider: trace.TracerProvider | None = None, *, content: bool = False, max_chars: int = 16_000
    ) -> None:
        if not isinstance(tracer_provider, trace.TracerProvider | None):
            raise UsageError(f"Tracing takes a TracerProvider, not a {type(tracer_provider).__name__}.")
        if type(content) is not bool or type(max_chars) is not int or max_chars < 1:
            raise UsageError("Tracing needs a content of True or False, and a max_chars of 1 or more.")
        self._tracer = trace.get_tracer("bide", tracer_provider=tracer_provider)
        self._content = _Content(max_chars) if content else None

    def observe(self, step: Observed) -> AbstractContextManager[None] | None:
        reference: Any = context.get_value(_CURRENT_STEP)
        outer = reference() if reference else None
        # With a second Tracing further out, two spans would count the same tokens.
        return None if outer is step else self._span(step, is_outermost=outer is None or step.is_root)

    @contextmanager
    def _span(self, step: Observed, is_outermost: bool) -> Iterator[None]:
        key = f"trace:{step.address}" if is_outermost else None
        span = self._tracer.start_span(
            f"{_NAMES[step.kind][0]} {step.name}",
            kind=trace.SpanKind.CLIENT if step.kind == "model" else trace.SpanKind.INTERNAL,
            attributes=_given(_identity(step)),
            links=[_link(earlier)] if key and (earlier := step.recall(key)) else None,
        )
        inside = trace.set_span_in_context(span)
        if key and span.is_recording():
            carrier: dict[str, str] = {}
            _W3C.inject(carrier, inside)
            step.remember(key, carrier)  # Now, since a killed process ends no span.
        # Weak, because pooled connections keep a copy of the context in which they were opened.
        token = context.attach(context.set_value(_CURRENT_STEP, weakref.ref(step), inside))
        try:
            yield
            if span.is_recording():
                self._describe(span, step)
        finally:
            context.detach(token)
            span.end()

    def _describe(self, span: trace.Span, step: Observed) -> None:
        span.set_attribute("bide.status", step.status)
        if error := step.exception:
            name = type(error).__qualname__
            span.set_attribute("error.type", name)
            # An error's message often quotes its input, or a URL with a key in it.
            span.set_status(trace.StatusCode.ERROR, self._content.text(step.error or name) if self._content else name)
            if self._content:
                span.add_event("exception", self._content.of_error(error))
        if destination := step.destination:
            span.update_name(f"chat {destination.model}")
            span.set_attributes(_given(_model_call(step)))
        if self._content:
            span.set_attributes(_given(self._content.of(step)))


def _link(carrier: dict[str, str]) -> trace.Link:
    return trace.Link(trace.get_current_span(_W3C.extract(carrier)).get_span_context())


def _given(attributes: Attributes) -> Attributes:
    return {name: value for name, value in attributes.items() if value is not None}


def _identity(step: Observed) -> Attributes:
    operation, name_attribute = _NAMES[step.kind]
    return {
        "gen_ai.operation.name": operation if name_attribute.startswith("gen_ai.") else None,
        "gen_ai.agent.name": step.agent if step.kind in ("model", "tool") else None,
        name_attribute: step.name,
        "gen_ai.tool.call.id": step.input.id if step.kind == "tool" else None,
        "gen_ai.tool.type": "function" if step.kind == "tool" else None,
        "gen_ai.conversation.id": step.session_id,
        "session.id": step.session_id,
        "user.id": step.user_id,
        "bide.run.id": step.run_id,
        "bide.address": step.address,
        "bide.node.kind": step.node_kind,
        "bide.resumed": step.resumed or None,
    }


def _reply(step: Observed) -> Message | None:
    """A reply that failed the call counts too, such as one that was cut off."""
    return step.exception.reply if isinstance(step.exception, ModelError) else step.output


def _model_call(step: Observed) -> Attributes:
    """Only these spans have tokens, so that a sum over a trace counts each once."""
    request, reply, usage, destination = step.input, _reply(step), step.usage, step.destination
    assert destination
    own = getattr(request.model, "settings", None)
    settings: Settings = own | request.settings if isinstance(own, Settings) else request.settings
    is_billed = usage.input_tokens or usage.output_tokens
    return {
        "gen_ai.provider.name": _PROVIDERS.get(destination.provider, destination.provider) or "custom",
        "server.address": destination.host,
        "server.port": destination.port,
        "gen_ai.request.model": destination.model,
        "gen_ai.request.stream": step.streamed or None,
        "gen_ai.request.temperature": settings.temperature,
        "gen_ai.request.top_p": settings.top_p,
        "gen_ai.request.top_k": settings.top_k,
        "gen_ai.request.max_tokens": settings.max_tokens,
        "gen_ai.request.seed": settings.seed,
        "gen_ai.request.stop_sequences": settings.stop,
        "gen_ai.output.type": "json" if settings.response_schema else None,
        "gen_ai.response.finish_reasons": [reply.finish_reason] if reply and reply.finish_reason else None,
        "gen_ai.usage.input_tokens": usage.input_tokens if is_billed else None,
        "gen_ai.usage.output_tokens": usage.output_tokens if is_billed else None,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens or None,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens or None,
        "http.response.status_code": step.exception.status if isinstance(step.exception, ModelError) else None,
    }


class _Content:
    """What is recorded only on request: of bounded size, and with no media or signatures."""

    def __init__(self, limit: int) -> None:
        self._limit = limit

    def of(self, step: Observed) -> Attributes:
        if step.kind == "model":
            return self._of_model(step.input, _reply(step)) if step.input else {}
        output = self._value(step.output)
        if step.kind == "tool":
            arguments = self._value(step.input.malformed or step.input.arguments)
            return {"gen_ai.tool.call.arguments": arguments, "gen_ai.tool.call.result": output}
        if step.kind in ("node", "step"):
            return {"bide.output": output}
        input = self._value(step.input)
        return {
            "gen_ai.input.messages": input and _json([{"role": "user", "parts": [_text_part(input)]}]),
            "gen_ai.output.messages": output
            and _json([{"role": "assistant", "parts": [_text_part(output)], "finish_reason": "stop"}]),
        }

    def of_error(self, error: Exception) -> Attributes:
        return {
            "exception.type": type(error).__qualname__,
            "exception.message": self.text(str(error)),
            "exception.stacktrace": self.text("".join(traceback.format_exception(error))),
        }

    def text(self, text: str) -> str:
        # Bytes that have become text, as in a data URL, are known only by their looks.
        kept = _BASE64.sub("[base64]", text[: self._limit + 512])
        is_cut = len(text) > self._limit + 512 or len(kept) > self._limit
        # An exporter drops a value that has a lone surrogate.
        return kept[: self._limit].encode(errors="backslashreplace").decode() + "…" * is_cut

    def _value(self, value: Any) -> str | None:
        return None if value is None else self.text(value if isinstance(value, str) else _json(_without_media(value)))

    def _of_model(self, request: ModelRequest, reply: Message | None) -> Attributes:
        latest = self._latest(request.messages)
        instruction, tools = self.text(request.instruction), [tool.name for tool in request.tools]
        return {
            "gen_ai.system_instructions": _json([_text_part(instruction)]) if instruction else None,
            "gen_ai.tool.definitions": _json([{"type": "function", "name": name} for name in tools]) if tools else None,
            "gen_ai.input.messages": f"[{','.join(latest)}]",
            "gen_ai.output.messages": reply and _json([self._message(reply) | {"finish_reason": _finish(reply)}]),
            "bide.messages_left_out": len(request.messages) - len(latest) or None,
        }

    def _latest(self, messages: Sequence[Message]) -> list[str]:
        """The JSON of the last message, and of those before it that fit. All would make a run's cost quadratic."""
        kept: list[str] = []
        room = self._limit
        for message in reversed(messages):
            room -= len(encoded := _json(self._message(message)))
            if room < 0 and kept:
                break
            kept.append(encoded)
        return kept[::-1]

    def _message(self, message: Message) -> dict[str, Any]:
        parts = [part for block in message.content if (part := self._part(block))]
        return {"role": message.role, "parts": parts + [_text_part(each.label) for each in _attached(message)]}

    def _part(self, block: Block) -> dict[str, Any] | None:
        if isinstance(block, Text | Reasoning):
            return {"type": "text" if isinstance(block, Text) else "reasoning", "content": self.text(block.text)}
        if isinstance(block, Media):
            return _text_part(block.label)
        if isinstance(block, ToolCall):
            arguments = self._arguments(block.malformed or block.arguments)
            return {"type": "tool_call", "id": block.id, "name": block.name, "arguments": arguments}
        if isinstance(block, ToolResult):
            return {"type": "tool_call_response", "id": block.call_id, "response": self.text(block.text)}
        if isinstance(block, ServerToolCall):
            call = {"type": block.name, "arguments": self._arguments(block.arguments)}
            return {"type": "server_tool_call", "id": block.id, "name": block.name, "server_tool_call": call}
        if isinstance(block, ServerToolResult):
            response = {"type": block.name, "text": self.text(block.text)}
            return {"type": "server_tool_call_response", "id": block.call_id, "server_tool_call_response": response}
        return None

    def _arguments(self, arguments: Any) -> Any:
        """They stay an object unless they had to be cut."""
        return arguments if (shown := self._value(arguments)) == _json(arguments) else shown


def _attached(message: Message) -> list[Media]:
    return [media for result in message.tool_results for media in result.media]


def _finish(reply: Message) -> str:
    return "tool_call" if reply.finish_reason == "tool_calls" else reply.finish_reason or "stop"


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "content": text}


def _without_media(value: Any) -> Any:
    """For JSON that may hold messages or blocks. A medium's URL goes too, since a signed one is a credential."""
    if isinstance(value, list):
        return [_without_media(item) for item in value]
    if not isinstance(value, dict):
        return value
    hidden = ("data", "url", "opaque") if "media_type" in value else ("opaque",) if "type" in value else ()
    return {key: _without_media(item) for key, item in value.items() if key not in hidden}


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()
