"""A scripted Chat Completions server on the loopback interface. It runs in threads, so any test or process can call it.

    with MockOpenAI(ToolCall("pay", {"amount": 5}), "Paid.") as server:
        agent = Agent("buyer", model=server.model())    # or model=server.model_string, or OPENAI_BASE_URL=server.url
        ...
        assert server.requests[1].messages[-1]["role"] == "tool"

A reply is text, a `ToolCall`, a list of those (and `Reasoning`), a `Message`, a `Raw` response, or a function of the
`Request` that returns one. Each is used once, in order; `default` answers when they have run out.
"""

import json
import socket
import ssl
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from email.message import Message as Headers
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import Any, Literal, Self

from bide.messages import Message, Reasoning, ToolCall, Usage
from bide.models import OpenAIChat

Json = dict[str, Any]
USAGE = Usage(input_tokens=10, output_tokens=5)
PATIENCE = 30


@dataclass
class Request:
    path: str
    headers: Headers
    body: Json
    connection: int
    """Counts the server's connections from 0."""
    closed: threading.Event
    """Set once this request's connection has closed."""

    @property
    def messages(self) -> list[Json]:
        return self.body["messages"]


@dataclass
class Raw:
    """A response as given. The body may come in pieces, and an `Event` among them holds back the rest until it is set.

    `then` is what follows the body: a proper end, a `cut` connection, or a `hang` until the client leaves.
    """

    body: str | bytes | Iterable[str | bytes | threading.Event] = b""
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)
    then: Literal["end", "cut", "hang"] = "end"


Reply = str | ToolCall | list[str | Reasoning | ToolCall] | Message | Raw | Callable[[Request], "Reply"]


def error(status: int, message: str = "It went wrong", headers: dict[str, str] | None = None, **fields: Any) -> Raw:
    return Raw(json.dumps({"error": {"message": message, **fields}}), status, headers or {})


def event(data: Json | str) -> str:
    return f"data: {data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)}\n\n"


def chunk(finish_reason: str | None = None, **delta: Any) -> str:
    """One event of a stream, such as `chunk(content="Hi")` or `chunk("stop")`."""
    return event({"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})


DONE = event("[DONE]")


class MockOpenAI:
    def __init__(self, *replies: Reply, default: Reply | None = None, tls: ssl.SSLContext | None = None) -> None:
        self.replies = deque(replies)
        self.default = default
        self.requests: list[Request] = []
        self._call_numbers = count(1)
        self._server = _Server(self, tls)
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True)
        self.port = self._server.server_port
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}/v1"
        self.model_string = f"{self.url}#mock"

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._server.shutdown()
        self._server.server_close()
        for connection in self._server.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def add(self, *replies: Reply) -> None:
        self.replies.extend(replies)

    def model(self, name: str = "mock", **options: Any) -> OpenAIChat:
        """A model for this server that retries without waiting."""
        model = OpenAIChat(name, **{"base_url": self.url, **options})
        model.backoff = 0
        return model

    def _answer(self, request: Request) -> Raw:
        self.requests.append(request)
        if problem := history_problem(request.messages):
            return error(400, problem, type="invalid_request_error")
        try:
            reply = self.replies.popleft()
        except IndexError:
            reply = error(400, "The mock has no reply left") if self.default is None else self.default
        while callable(reply):
            reply = reply(request)
        if isinstance(reply, Raw):
            return reply
        if not isinstance(reply, Message):
            reply = Message.assistant(*(reply if isinstance(reply, list) else [reply]))
        return self._render(reply, request.body.get("stream", False))

    def _render(self, reply: Message, stream: bool) -> Raw:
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
        if stream:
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


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, mock: MockOpenAI, tls: ssl.SSLContext | None) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.mock = mock
        self.connections: list[socket.socket] = []


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def handle(self) -> None:
        self.server.connections.append(self.connection)
        self.number = self.server.connections.index(self.connection)
        self.closed = threading.Event()
        with suppress(OSError):
            super().handle()
        self.closed.set()

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        response = self.server.mock._answer(Request(self.path, self.headers, body, self.number, self.closed))
        self.send_response(response.status)
        for name, value in {**response.headers, "Transfer-Encoding": "chunked"}.items():
            self.send_header(name, value)
        self.end_headers()
        for piece in [response.body] if isinstance(response.body, str | bytes) else response.body:
            if isinstance(piece, threading.Event):
                piece.wait(PATIENCE)
            elif data := piece.encode() if isinstance(piece, str) else piece:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        if response.then == "end":
            self.wfile.write(b"0\r\n\r\n")
            return
        if response.then == "hang":
            self.rfile.read()
        self.close_connection = True

    def log_message(self, format: str, *args: Any) -> None:
        pass
