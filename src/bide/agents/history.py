"""The conversation, as a view of the journal's tree of steps."""

from collections.abc import Sequence
from itertools import chain

from msgspec.structs import replace

from bide.agents.payloads import AGENT_OUTCOME, CALL, CALL_ENTRY, CALL_OUTCOME, ENTRY, NODE_ENTRY, TURN
from bide.agents.prompts import Prompts
from bide.engine.journal import Step
from bide.messages import Message, Text, ToolCall


def collect(step: Step, into: list[Message], prompts: Prompts | None = None) -> list[Message]:
    """Add the messages of a step and its children, in the order of their calls.

    What a tool runs stays inside it, and so does what a node runs, unless that was given the history.
    With `prompts`, a call that was cut off gets a result that says so.
    """
    if step.kind == "model":
        if step.output is not None:
            turn = step.result(TURN)
            into += [*turn.before, turn.reply]
    elif step.kind == "tool":
        assert step.parent
        call, author = CALL.load(step.started.input), step.parent.name
        if step.output is not None:
            into.append(step.result(CALL_OUTCOME).as_message(call, author))
        elif prompts and _has_begun(step):
            into.append(Message.tool(call, prompts.interrupted, is_error=True, author=author))
    elif step.kind in ("node", "call"):
        for child in step.children.values():
            if child.kind == "node" or (child.kind == "agent" and ENTRY.load(child.started.input).with_history):
                collect(child, into, prompts)
    elif not _is_apart(step):
        into += _own_input(step)
        before = len(into)
        for child in step.children.values():
            collect(child, into, prompts)
        if step.kind == "agent" and step.output is not None and (outcome := step.result(AGENT_OUTCOME)).spoken:
            text = outcome.text
            # A graph's output may be what an agent in it has just said.
            if not (len(into) > before and into[-1].role == "assistant" and into[-1].text == text):
                into.append(Message("assistant", (Text(text),), author=step.name))
    return into


def _is_apart(step: Step) -> bool:
    return step.kind == "agent" and bool(ENTRY.load(step.started.input).apart)


def _has_begun(call: Step) -> bool:
    if CALL_ENTRY.load(call.started.input).wrapped:
        return any(_has_begun(inner) for inner in call.children.values() if inner.kind == "call")
    return bool(call.attempts or call.children)


def visible_to(agent: Step, before_run: Sequence[Message], prompts: Prompts, latest: bool = False) -> list[Message]:
    """What an agent sees when it starts: at each level above it, whatever had ended by the time it was called.

    With `latest`, only the end is wanted, so each level is read back no further than to another agent's words.
    """
    lineage = agent.lineage()
    apart = _last_set_apart(lineage)
    messages = list(before_run if apart < 0 else _own_input(lineage[apart]))
    for step in lineage[apart + 1 :]:
        assert step.parent
        parts = []
        for sibling in reversed(step.parent.children.values()) if not _is_item(step) else ():
            if sibling.ended_before is not None and sibling.ended_before <= step.id:
                parts.append(collect(sibling, [], prompts))
                if (
                    latest
                    and step.kind == sibling.kind == "agent"
                    and any(_speaks_to(agent, message) for message in parts[-1])
                ):
                    break
        messages += chain.from_iterable(reversed(parts))
        if step.kind == "tool" and step.parent.kind != "node":
            messages = _without_open_calls(messages)
        messages += _own_input(step)
    return messages


def _is_item(step: Step) -> bool:
    return step.kind == "item" or (step.kind == "node" and NODE_ENTRY.load(step.started.input).item is not None)


def _last_set_apart(lineage: list[Step]) -> int:
    """The place of the last agent that was given an input and no history, or -1."""
    apart, enclosed = -1, False
    for index, step in enumerate(lineage):
        if step.kind == "agent" and (entry := ENTRY.load(step.started.input)).input:
            apart = index if entry.apart or (enclosed and not entry.with_history) else apart
        enclosed = step.kind in ("tool", "node", "model") or (enclosed and step.kind != "agent")
    return apart


def own_conversation(agent: Step) -> Step | None:
    """The agent, this one or one around it, with which the conversation leaves the session's own."""
    for step in reversed(agent.lineage()):
        assert step.parent
        if _is_apart(step):
            return step
        if step.kind == "agent":
            agent = step
        elif not (_is_single_node(step) and ENTRY.load(agent.started.input).with_history):
            return agent
        before = step.parent.children.get(f"{step.name}:{step.started.count - 1}")
        if before and (before.ended_before is None or before.ended_before > step.id):  # It runs twice at once.
            return agent
    return None


def _is_single_node(step: Step) -> bool:
    return step.kind == "node" and NODE_ENTRY.load(step.started.input).item is None


def _speaks_to(agent: Step, message: Message) -> bool:
    return message.role != "tool" and bool(message.text or message.media) and message.author != agent.name


def _without_open_calls(messages: list[Message]) -> list[Message]:
    """Seen from inside a call, that call and those beside it are under way, and were not cut off."""
    index = max(index for index, message in enumerate(messages) if message.role == "assistant")
    answered = {result.call_id for message in messages[index:] for result in message.tool_results}
    reply = messages[index]
    content = tuple(block for block in reply.content if not isinstance(block, ToolCall) or block.id in answered)
    return [*messages[:index], replace(reply, content=content), *messages[index + 1 :]]


def _own_input(step: Step) -> tuple[Message, ...]:
    input = ENTRY.load(step.started.input).input if step.kind == "agent" else None
    return input.as_messages() if input else ()
