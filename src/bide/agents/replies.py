"""Receiving a model's reply, and judging it before it is stored."""

from collections.abc import Callable
from contextlib import aclosing

from msgspec.structs import asdict, replace

from bide.agents.conversation import new_call_id
from bide.errors import ContextOverflow, IncompleteReply, ModelError
from bide.events import ModelDelta
from bide.messages import Message, ToolCall
from bide.models.base import Model, Request, Response, respond

_INCOMPLETE = {
    "length": "was cut off at its token limit. Raise max_tokens in its settings, then resume",
    "context_overflow": "was cut off at the end of the model's context window. Shorten the conversation",
    "content_filter": "was stopped by the provider's content filter",
    "refusal": "was a refusal",
    "error": "was given up by the provider. Resume to ask again",
    "malformed_call": "was again a tool call that the provider could not read. Resume to ask again",
}


async def receive(model: Model, request: Request, on_delta: Callable[[ModelDelta], None]) -> Response:
    async with aclosing(respond(model, request)) as responding:
        async for item in responding:
            if isinstance(item, Response):
                response = item
            else:
                for delta in item:
                    on_delta(delta)
    return response


def signed(reply: Message, author: str, call_ids: set[str]) -> Message:
    """Give the reply its author, and each call an id that is not in `call_ids`, which gains it."""
    content = list(reply.content)
    for index, block in enumerate(content):
        if type(block) is ToolCall:
            if not block.id or block.id in call_ids:
                content[index] = block = replace(block, id=new_call_id())
            call_ids.add(block.id)
    return replace(reply, content=tuple(content), author=author)


def check_whole(agent: str, reply: Message, may_correct: bool) -> None:
    """Raise for a reply that is no answer, unless the model can be told so and asked again."""
    reason = reply.finish_reason or ""
    is_broken_call = reason == "malformed_call" or (reason == "length" and reply.tool_calls)
    if reason not in _INCOMPLETE or (is_broken_call and may_correct):
        return
    message = f"The reply to {agent!r} {_INCOMPLETE[reason]}."
    if reply.finish_detail:
        message += f" The provider says: {reply.finish_detail!r:.300}."
    if reason == "context_overflow":
        raise refusing(reply, ContextOverflow(message))
    error = IncompleteReply(message)
    error.reason = reason
    raise refusing(reply, error)


def refusing(reply: Message, error: ModelError) -> ModelError:
    """The error, with the reply that caused it and the tokens that were billed for that."""
    if reply.text:
        error.args = (f"{error} It began: {reply.text[:200]!r}",)
    error.reply, error.tokens = reply, asdict(reply.usage)
    return error
