"""Models and tools for the tests of long conversations."""

from collections.abc import Callable
from typing import Any

from bide import Message, ToolCall, tool
from bide.testing import Request
from tests.support import Crash, assert_valid


class Responder:
    """A model that answers with a function of the request, and reports no usage."""

    def __init__(self, answer: Callable[[Request], Any], name: str = "responder") -> None:
        self.answer, self.name, self.requests = answer, name, []

    async def generate(self, messages, *, tools=(), settings=None):
        assert_valid(messages)
        self.requests.append(request := Request(list(messages), list(tools), settings))
        reply = self.answer(request)
        return reply if isinstance(reply, Message) else Message.assistant(reply)


def crash(request: Request) -> None:
    raise Crash


@tool(idempotent=True)
async def fetch(size: int = 400) -> str:
    """Get a page."""
    return "x" * size


@tool(confirm=True)
async def pay() -> str:
    """Pay the bill."""
    return "paid"


FETCH, PAY = ToolCall("fetch"), ToolCall("pay")


def rounds() -> list[Message]:
    """A history with replies of several calls."""
    history = [Message.user("first")]
    for number, width in enumerate([2, 3, 0, 1, 3]):
        calls = [ToolCall("fetch", id=f"c{number}_{index}") for index in range(width)]
        history += [Message.assistant(f"reply {number}", *calls), *(Message.tool(call, "page") for call in calls)]
        history += [] if calls else [Message.user("second")]
    return history


def texts(request: Request) -> list[str]:
    return [message.text for message in request.messages]
