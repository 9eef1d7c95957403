"""What the tests of middleware share."""

from collections.abc import Callable
from typing import Any

from bide import Agent, Event, Middleware, ToolCall, tool
from bide.events import Retry, TextDelta
from bide.testing import Request, ScriptedModel
from tests.support import assert_valid

PAY = ToolCall("pay", {"amount": 5})


async def pass_on(ctx, value, call_next):
    return await call_next(value)


def passing(**members: Any) -> Middleware:
    return Middleware(**{"wrap_agent": pass_on, "wrap_model": pass_on, "wrap_tool": pass_on} | members)


def paying(paid: list[int], **options: Any):
    @tool(**options)
    async def pay(amount: int) -> str:
        paid.append(amount)
        return f"Paid {amount}."

    return pay


def caller(*calls: ToolCall | list[ToolCall], name: str = "agent", **options: Any) -> Agent:
    """It makes these calls, a turn for each, and then repeats the results. It depends only on the request."""

    def reply(request: Request) -> Any:
        assert_valid(request.messages)
        turn = sum(bool(message.tool_calls) for message in request.messages)
        results = " ".join(message.text for message in request.messages if message.role == "tool")
        return calls[turn] if turn < len(calls) else results or "Done."

    return Agent(name, model=always(reply), description="Does it.", **options)


def always(reply: str | Callable[[Request], Any]) -> ScriptedModel:
    return ScriptedModel(*[reply] * 50)


def shown(events: list[Event]) -> str:
    """The text that a reader of deltas is left with."""
    text = ""
    for event in events:
        text = "" if isinstance(event, Retry) else text + event.text if isinstance(event, TextDelta) else text
    return text


def assert_paired(events: list[Event]) -> None:
    """Each step starts once and then ends once."""
    started, ended = set(), set()
    for event in events:
        kind, _, edge = event.type.rpartition("_")
        if kind != "run" and edge in ("start", "end"):
            place = kind, event.address
            assert place not in ended and (place in started) == (edge == "end"), event
            (started if edge == "start" else ended).add(place)
    assert started == ended
