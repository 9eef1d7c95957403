"""Turning the history into messages that are valid for one agent's model."""

import secrets
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import chain, repeat
from operator import attrgetter

from msgspec.structs import replace

from bide.agents.prompts import Prompts
from bide.errors import UsageError
from bide.messages import Message, ServerToolCall, Text, ToolCall, ToolResult
from bide.values import encode

TRANSFER_TOOL = "transfer_to_agent"
ANSWER_TOOL = "set_model_response"
MAX_RESULT_CHARS = 100_000
_KEPT_OF_TOO_LONG = 500
AsContext = Callable[[Message], Message | None]


def new_call_id() -> str:
    return f"call_{secrets.token_hex(8)}"


def with_call_ids(messages: Iterable[Message]) -> tuple[Message, ...]:
    """In a history that was written by hand, calls and results without ids are paired in order."""
    named, unanswered = [], deque[str]()
    for message in messages:
        content = list(message.content)
        if message.role != "tool":
            unanswered.clear()
        for index, block in enumerate(content):
            if isinstance(block, ToolCall) and not block.id:
                unanswered.append(new_call_id())
                content[index] = replace(block, id=unanswered[-1])
            elif isinstance(block, ToolResult) and not block.call_id and unanswered:
                content[index] = replace(block, call_id=unanswered.popleft())
        named.append(replace(message, content=tuple(content)))
    return tuple(named)


def paired(messages: Iterable[Message], prompts: Prompts) -> list[Message]:
    """Give each call exactly one result, right after it: the latest that came, or else a stand-in."""
    ordered: list[Message] = []
    places: dict[str, int] = {}
    for message in messages:
        if message.role != "tool":
            calls = message.tool_calls
            if any(call.id in places for call in calls):  # Some servers count their ids from 0 in each request.
                content = (
                    replace(b, id=f"{b.id}_{len(ordered)}") if type(b) is ToolCall else b for b in message.content
                )
                message = replace(message, content=tuple(content))
            ordered.append(message)
            for original, call in zip(calls, message.tool_calls, strict=True):
                places[original.id] = len(ordered)
                ordered.append(Message.tool(call, prompts.not_run, is_error=True, author=message.author))
            continue
        for result in message.tool_results:
            if (place := places.get(result.call_id)) is not None:
                [stand_in] = ordered[place].tool_results
                ordered[place] = replace(ordered[place], content=(replace(result, call_id=stand_in.call_id),))
    return ordered


def made_valid(messages: list[Message], prompts: Prompts) -> list[Message]:
    """A history that middleware has cut or rewritten, as every provider takes it."""
    if not all(map(isinstance, messages, repeat(Message))):
        raise UsageError("A request's messages must be of type Message.")
    expected = list(chain.from_iterable(map(attrgetter("_opens"), messages)))
    has_distinct_ids = len(set(filter(None, expected))) == len(expected) - expected.count(None)
    if not (has_distinct_ids and expected == list(map(attrgetter("_answers"), messages))):
        messages = paired(with_call_ids(messages), prompts)
    first = next((index for index, message in enumerate(messages) if message.role != "system"), len(messages))
    if first == len(messages) or messages[first].role != "user":
        messages = [*messages[:first], Message.user(prompts.go_on), *messages[first:]]
    return messages


def rewritten(messages: list[Message], old: Sequence[Message], new: Sequence[Message]) -> list[Message]:
    """The history with the last occurrence of an input replaced."""
    for start in reversed(range(len(messages) - len(old) + 1)) if old else ():
        if messages[start : start + len(old)] == list(old):
            return [*messages[:start], *new, *messages[start + len(old) :]]
    return [*messages, *new]


def without_calls(messages: Iterable[Message], *tools: str) -> list[Message]:
    kept = []
    for message in messages:
        content = tuple(
            block for block in message.content if not (isinstance(block, ToolCall | ToolResult) and block.name in tools)
        )
        if content:
            kept.append(message if len(content) == len(message.content) else replace(message, content=content))
    return kept


def with_plain_answers(messages: list[Message], agent: str) -> list[Message]:
    """Other agents' typed answers as what they said, without the answer tool or the notes that corrected them."""
    others = {message.author for message in messages if message.role == "assistant"} - {None, agent}
    answers = {call.id: call for message in messages for call in message.tool_calls if call.name == ANSWER_TOOL}
    shown: list[Message] = []
    for message in messages:
        if message.author not in others:
            shown.append(message)
        elif message.role != "user":
            shown += without_calls([message], ANSWER_TOOL)
            for result in message.tool_results:
                if (call := answers.get(result.call_id)) and not result.is_error:
                    shown.append(replace(Message.assistant(encode(call.arguments).decode()), author=message.author))
    return shown


def since_latest_input(messages: list[Message], agent: str) -> list[Message]:
    """The last message from the user or another agent, and the agent's own since."""
    for index, message in reversed(list(enumerate(messages))):
        is_input = message.author != agent and (message.role == "user" or message.author is not None)
        if is_input and (message.text or message.tool_calls or message.media):
            return messages[index:]
    return messages


def capped(message: Message, limit: int, prompts: Prompts) -> Message:
    """One huge result would otherwise make every later request of its session fail."""
    result = message.content[0] if message.role == "tool" else None
    if not isinstance(result, ToolResult) or len(result.text) <= limit:
        return message
    text = result.text[:limit] + prompts.result_cut.format(kept=limit, size=len(result.text))
    return replace(message, content=(replace(result, text=text),))


def without_unsendable(messages: list[Message], prompts: Prompts, too_long: bool) -> list[Message]:
    """What follows the last reply was refused, and must not make every later request of the session fail too."""
    sent = max((index + 1 for index, message in enumerate(messages) if message.role == "assistant"), default=0)
    kept = messages[:sent]
    for message in messages[sent:]:
        notes = [prompts.left_out.format(what=each.label) for each in message.media]
        if too_long and len(text := message.text) > _KEPT_OF_TOO_LONG:
            text = text[:_KEPT_OF_TOO_LONG] + prompts.left_out.format(what="…")
        elif notes:
            text = message.text
        else:
            kept.append(message)
            continue
        text = "\n".join(filter(None, [text, *notes]))
        results = [replace(result, text=text, media=()) for result in message.tool_results]
        kept.append(replace(message, content=tuple(results or [Text(text)])))
    return kept


def as_context(message: Message, prompts: Prompts) -> Message | None:
    """Another agent's message, as a user message that reports it. Its reasoning is left out."""
    author = message.author
    lines = [prompts.returned.format(author=author, tool=r.name, text=r.text) for r in message.tool_results]
    said = [message.text, *(each.label for each in message.media), *(f"[{c.url}]" for c in message.citations if c.url)]
    if message.role != "tool" and any(said):
        lines.append(prompts.said.format(author=author, text=" ".join(filter(None, said))))
    for block in message.content:
        if isinstance(block, ToolCall | ServerToolCall):
            arguments = encode(block.arguments).decode()
            lines.append(prompts.called.format(author=author, tool=block.name, arguments=arguments))
    media = [replace(each, provider="", opaque=None) for each in message.media]
    return replace(Message.user("\n".join(lines), *media), author=author) if lines else None
