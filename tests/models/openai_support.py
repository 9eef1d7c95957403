"""What the tests of OpenAI's two protocols share."""

from dataclasses import dataclass, field, replace

import msgspec

from bide.messages import (
    Audio,
    Citation,
    File,
    Image,
    Message,
    Reasoning,
    ServerToolCall,
    ServerToolResult,
    Text,
    ToolCall,
    Video,
)
from bide.models.providers import Provider
from tests.mock_server import MockServer, Raw, event

OPENAI = "api.openai.com"
PNG, PNG_URL = Image("image/png", b"png", name="a.png"), "data:image/png;base64,cG5n"
PDF, PDF_URL = File("application/pdf", b"pdf", name="a.pdf"), "data:application/pdf;base64,cGRm"
WAV, MP4, CSV = Audio("audio/wav", b"wav"), Video("video/mp4", b"mp4"), File("text/csv", b"a,b", name="t.csv")


@dataclass
class Spec:
    name: str = "pay"
    description: str = "Pay a vendor."
    schema: dict = field(default_factory=lambda: {"type": "object"})


class Posing(Provider):
    """Has a model follow the rules of another host, while its requests go to the mock."""

    def __init__(self, server: MockServer, host: str) -> None:
        super().__init__("POSING", f"{server.origin}/v1", needs_key=False)
        self._host = host

    def locate(self, *arguments):
        return replace(super().locate(*arguments), host=self._host)


def stored(message: Message) -> Message:
    return msgspec.json.decode(msgspec.json.encode(message), type=Message)


def awkward_history() -> list[Message]:
    """What other providers, middleware and users may leave behind."""
    foreign = {"provider": "other", "opaque": {"signature": "secret"}}
    long, bad = ToolCall("pay", {"n": 1}, "functions.pay:" + "0" * 70, **foreign), ToolCall.parse("pay", "{", "2")
    return [
        Message.assistant("Welcome"),
        Message.system("Be brief."),
        Message.user(""),
        Message.user("See", PNG, "", PDF, CSV, WAV),
        Message.assistant(Reasoning("Hm", **foreign)),
        Message.assistant(""),
        Message.assistant(
            Reasoning("Hm", **foreign),
            ServerToolCall("web_search", {"query": "q"}, "s", **foreign),
            ServerToolResult("s", "web_search", "found", **foreign),
            long,
            Text("Paying", **foreign),
            Citation("https://example.com", **foreign),
            bad,
            PNG,
        ),
        Message.tool(long, "", PNG, PDF, CSV),
        Message.tool(bad, "Bad JSON", is_error=True),
        Message.system("Now finish."),
        Message.assistant(PNG),
        Message.user(),
    ]


def said(text: str, id: str = "msg_1", annotations=(), **fields) -> dict:
    part = {"type": "output_text", "text": text, "annotations": list(annotations)}
    return {"type": "message", "id": id, "role": "assistant", "status": "completed", "content": [part], **fields}


def called(number: int, arguments: str = "{}") -> dict:
    ids = {"id": f"fc_{number}", "call_id": f"call_{number}"}
    return {"type": "function_call", **ids, "name": "pay", "arguments": arguments}


def thought(*summary: str, id: str = "rs_1") -> dict:
    parts = [{"type": "summary_text", "text": text} for text in summary]
    return {"type": "reasoning", "id": id, "summary": parts, "encrypted_content": f"secret of {id}"}


def response(*output: dict, **fields) -> dict:
    return {"status": "completed", "error": None, "output": list(output), **fields}


def step(kind: str, index: int | None = 0, **fields) -> str:
    return event({"type": f"response.{kind}", "output_index": index, **fields})


def response_stream(*output: dict, **fields) -> Raw:
    """The items with no deltas, then the last event."""
    whole = response(*output, **fields)
    events = [step(f"output_item.{end}", i, item=item) for i, item in enumerate(output) for end in ("added", "done")]
    return Raw([*events, step(whole["status"], None, response=whole)])
