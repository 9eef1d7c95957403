"""A scripted HTTP server on the loopback interface. It runs in threads, so any test or process can call it.

A reply is a `Raw` response, a dict to send as JSON, or a function of the `Request` that returns one. Each is used once,
in order; `default` answers when they have run out.
"""

import json
import socket
import ssl
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from email.message import Message as Headers
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Literal, Self
from urllib.parse import parse_qsl

Json = dict[str, Any]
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


def error(status: int, message: str = "It went wrong", headers: dict[str, str] | None = None, **fields: Any) -> Raw:
    return Raw(json.dumps({"error": {"message": message, **fields}}), status, headers or {})


def event(data: Json | str) -> str:
    return f"data: {data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)}\n\n"


class MockServer:
    def __init__(self, *replies: Any, default: Any = None, tls: ssl.SSLContext | None = None) -> None:
        self.replies = deque(replies)
        self.default = default
        self.requests: list[Request] = []
        self._server = _Server(self, tls)
        self._thread = threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True)
        self.port = self._server.server_port
        self.origin = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._server.shutdown()
        self._server.server_close()
        for connection in self._server.connections:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def add(self, *replies: Any) -> None:
        self.replies.extend(replies)

    def _answer(self, request: Request) -> Raw:
        self.requests.append(request)
        if problem := self._problem(request):
            return error(400, problem, type="invalid_request_error")
        try:
            reply = self.replies.popleft()
        except IndexError:
            reply = error(400, "The mock has no reply left") if self.default is None else self.default
        while callable(reply):
            reply = reply(request)
        return reply if isinstance(reply, Raw) else self._render(reply, request)

    def _problem(self, request: Request) -> str | None:
        """Why the request is refused, if it is."""
        return None

    def _render(self, reply: Any, request: Request) -> Raw:
        return Raw(json.dumps(reply), headers={"Content-Type": "application/json"})


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, mock: MockServer, tls: ssl.SSLContext | None) -> None:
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
        data = self.rfile.read(int(self.headers["Content-Length"]))
        is_form = self.headers.get_content_type() == "application/x-www-form-urlencoded"
        body = dict(parse_qsl(data.decode())) if is_form else json.loads(data)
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
