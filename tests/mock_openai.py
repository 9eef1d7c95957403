"""A scripted Chat Completions server on the loopback interface.

    with MockOpenAI(ToolCall("pay", {"amount": 5}), "Paid.") as server:
        agent = Agent("buyer", model=server.model())    # or model=server.model_string, or OPENAI_BASE_URL=server.url
        ...
        assert server.requests[1].messages[-1]["role"] == "tool"

A reply is text, a `ToolCall`, a list of those (and `Reasoning`), a `Message`, a `Raw` response, or a function of the
`Request` that returns one. Each is used once, in order; `default` answers when they have run out.
"""

import json
import ssl
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from bide.messages import Message, Reasoning, ToolCall, Usage
from bide.models import OpenAIChat
from tests.mock_server import PATIENCE, Json, MockServer, Raw, Request, error, event

__all__ = ["DONE", "PATIENCE", "USAGE", "MockOpenAI", "Raw", "Request", "chunk", "error", "event", "history_problem"]

USAGE = Usage(input_tokens=10, output_tokens=5)
Reply = str | ToolCall | list[str | Reasoning | ToolCall] | Message | Raw | Callable[[Request], "Reply"]


def chunk(finish_reason: str | None = None, **delta: Any) -> str:
    """One event of a stream, such as `chunk(content="Hi")` or `chunk("stop")`."""
    return event({"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})


DONE = event("[DONE]")


class MockOpenAI(MockServer):
    def __init__(self, *replies: Reply, default: Reply | None = None, tls: ssl.SSLContext | None = None) -> None:
        super().__init__(*replies, default=default, tls=tls)
        self._call_numbers = count(1)
        self.url = f"{self.origin}/v1"
        self.model_string = f"{self.url}#mock"

    def model(self, name: str = "mock", **options: Any) -> OpenAIChat:
        """A model for this server that retries without waiting."""
        model = OpenAIChat(name, **{"base_url": self.url, **options})
        model.backoff = 0
        return model

    def _problem(self, request: Request) -> str | None:
        return history_problem(request.messages)

    def _render(self, reply: Any, request: Request) -> Raw:
        if not isinstance(reply, Message):
            reply = Message.assistant(*(reply if isinstance(reply, list) else [reply]))
        calls = [
            {
                "id": call.id or f"call_{next(self._call_numbers)}",
                "type": "function",
                "function": {"name": call.name, "arguments": call.malformed or json.dumps(call.arguments)},
            }
            for call in reply.tool_calls
        ]
        finish_reason = reply.finish_reason or ("tool_calls" if calls else "stop")
        tokens = USAGE if reply.usage == Usage() else reply.usage
        usage = {"prompt_tokens": tokens.input_tokens, "completion_tokens": tokens.output_tokens}
        if request.body.get("stream"):
            events = [*_chunks(reply, calls), chunk(finish_reason), event({"choices": [], "usage": usage}), DONE]
            return Raw(events, headers={"Content-Type": "text/event-stream"})
        message = {"content": reply.text or None, "reasoning_content": reply.reasoning or None, "tool_calls": calls}
        choice = {"index": 0, "message": {"role": "assistant", **message}, "finish_reason": finish_reason}
        return Raw(json.dumps({"choices": [choice], "usage": usage}), headers={"Content-Type": "application/json"})


def history_problem(messages: list[Json]) -> str | None:
    """Why a strict provider would refuse these messages, if it would."""
    unanswered: list[str] = []
    for message in messages:
        if message["role"] == "tool":
            if message["tool_call_id"] not in unanswered:
                return f"The result {message['tool_call_id']!r} answers no open call"
            unanswered.remove(message["tool_call_id"])
            continue
        if unanswered:
            break
        calls = message.get("tool_calls", [])
        if message["role"] == "assistant" and not calls and not message["content"]:
            return "An assistant message is empty"
        for call in calls:
            if not call["id"] or call["id"] in unanswered:
                return f"The call id {call['id']!r} is empty or repeated"
            try:
                json.loads(call["function"]["arguments"])
            except ValueError:
                return f"The arguments of {call['id']!r} are not JSON"
            unanswered.append(call["id"])
    return f"The calls {unanswered} have no results" if unanswered else None


def _chunks(reply: Message, calls: list[Json]) -> Iterator[str]:
    """An empty chunk, the text word by word, then each call with its arguments in two halves."""
    yield chunk(role="assistant", content="")
    for key, text in (("reasoning_content", reply.reasoning), ("content", reply.text)):
        for i, word in enumerate(text.split(" ") if text else ()):
            yield chunk(**{key: f" {word}" if i else word})
    for index, call in enumerate(calls):
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        half = len(arguments) // 2
        yield chunk(tool_calls=[{**call, "index": index, "function": {"name": name, "arguments": arguments[:half]}}])
        yield chunk(tool_calls=[{"index": index, "function": {"arguments": arguments[half:]}}])
