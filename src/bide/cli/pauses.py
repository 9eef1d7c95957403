"""Putting an interrupt to a person: in place on a terminal, or as commands to run later."""

import contextlib
import sys
from collections.abc import Iterator
from datetime import UTC, datetime
from typing import Any

import msgspec

from bide import Approve, Interrupt, Message, Outcome, Reject, Rerun, Result, UsageError
from bide.cli.invocation import Invocation, json_or_text
from bide.cli.screen import Screen, as_text, brief, exact, name_of, readable, stored_message
from bide.cli.tree import local_time
from bide.messages import Text
from bide.stores import MemoryStore

MOST_SHOWN = 20
_HEADINGS = {"confirm": "Approval needed", "input": "Question", "unknown_outcome": "Unknown outcome"}
OPTIONS: dict[str, list[tuple[str, ...]]] = {
    "confirm": [("--approve",), ("--reject", "WHY")],
    "input": [("--answer", "JSON")],
    "unknown_outcome": [("--rerun",), ("--outcome", "JSON"), ("--reject", "WHY")],
}


def present(screen: Screen, interrupt: Interrupt) -> None:
    """Nothing is shortened, and no argument can pass for another."""
    lines = as_text(interrupt.info).strip().split("\n")
    if interrupt.kind != "input":
        lines += [f"  {name_of(key)} = {exact(value)}" for key, value in (interrupt.args or {}).items()]
    elif interrupt.answer_schema and not _wants(interrupt.answer_schema, "string"):
        lines.append(f"The answer must fit {exact(interrupt.answer_schema)}")
    if interrupt.error:
        lines.append(f"The last answer was refused: {brief(interrupt.error, 1000)}")
    screen.say()
    screen.say((_HEADINGS[interrupt.kind], "yellow"), (f"  {' › '.join(interrupt.path)}", "dim"))
    for line in lines:
        screen.say(("│ ", "yellow"), line)
    if interrupt.expires_at:  # Outside the bar, where no argument can pass for it.
        wording = "It expired at {}, so it" if has_expired(interrupt) else "It expires at {}, and then"
        screen.say(wording.format(local_time(interrupt.expires_at)), " counts as rejected.")


def has_expired(interrupt: Interrupt) -> bool:
    return interrupt.expires_at is not None and interrupt.expires_at <= datetime.now(UTC)


def present_with_commands(call: Invocation, result: Result, shown: int = 0) -> None:
    """The first `shown` interrupts are on the screen already."""
    for index, interrupt in enumerate(result.interrupts[:MOST_SHOWN]):
        if index >= shown:
            present(call.screen, interrupt)
        ways = [()] if has_expired(interrupt) else [("--id", interrupt.id, *way) for way in OPTIONS[interrupt.kind]]
        for options in () if isinstance(call.store, MemoryStore) else ways:
            call.screen.say("  ", call.command("resume", result.run_id, *options))
    if (more := len(result.interrupts) - MOST_SHOWN) > 0:
        call.screen.say(f"\nAnd {more:,} more. For all of them: {call.command('show', result.run_id, '--json')}")


def ask(screen: Screen, interrupt: Interrupt) -> Any:
    """Raises `KeyboardInterrupt` or `EOFError` if the person leaves it open."""
    present(screen, interrupt)
    if interrupt.kind == "input":
        return _value(read_fresh(screen, "Answer: "), interrupt.answer_schema)
    if interrupt.kind == "confirm":
        reply = read_fresh(screen, "Approve? [y/N, edit, or a reason to reject] ").strip()
        if reply.lower() == "edit":
            return _edit(screen, interrupt)
        return Approve() if is_yes(reply) else Reject("" if reply.lower() in ("n", "no") else reply)
    while True:
        match read_fresh(screen, "Did it take effect? [yes / rerun / reject] ").strip().lower():
            case "y" | "yes":
                return Outcome(_value(screen.read("Its result: "), interrupt.answer_schema))
            case "rerun":
                return Rerun()
            case "reject":
                return Reject(screen.read("Why: "))


def is_yes(reply: str) -> bool:
    return reply.strip().lower() in ("y", "yes", "true", "confirm")


def read_fresh(screen: Screen, prompt: str) -> str:
    """Keys that were typed before the question appeared are no answer to it."""
    with contextlib.suppress(ImportError):
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)
    return screen.read(prompt)


def _edit(screen: Screen, interrupt: Interrupt) -> Approve:
    screen.say(("Enter keeps a value. The run goes on after the last one.", "dim"))
    args = fields = interrupt.args or {}
    if not interrupt.tool and isinstance(value := args.get("value"), dict) and value and not stored_message(value):
        fields = {f"value.{key}": field for key, field in value.items()}
    for key, value in fields.items():
        if text := screen.read(f"  {name_of(key)} [{brief(exact(readable(value)), 40)}]: "):
            args = edited(args, key, text)
    return Approve(args)


def edited(shown: dict[str, Any], key: str, text: str) -> dict[str, Any]:
    """With one value typed anew. A dotted key reaches into an object, and text stays text even if it is digits."""
    head, dot, rest = key.partition(".")
    if key not in shown and dot and isinstance(shown.get(head), dict):
        return shown | {head: edited(shown[head], rest, text)}
    if key not in shown:  # A typo must not pass for an edit, and approve what was there.
        raise UsageError(f"There is no {key!r} to edit. Choose from: {', '.join(_keys(shown)) or 'nothing'}.")
    old, new = shown[key], json_or_text(text)
    if (message := stored_message(old)) and not stored_message(new):
        return shown | {key: msgspec.to_builtins(Message(message.role, (Text(text),), author=message.author))}
    return shown | {key: text if isinstance(old, str) else new}


def _keys(shown: dict[str, Any]) -> Iterator[str]:
    for key, value in shown.items():
        yield from (key, *(f"{key}.{field}" for field in (value if isinstance(value, dict) else ())))


def _wants(schema: dict[str, Any], kind: str) -> bool:
    return schema.get("type") == kind


def _value(text: str, schema: dict[str, Any]) -> Any:
    if _wants(schema, "boolean") and (is_yes(text) or text.strip().lower() in ("n", "no")):
        return is_yes(text)
    return text if _wants(schema, "string") else json_or_text(text)
