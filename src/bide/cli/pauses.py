"""Putting an interrupt to a person: in place on a terminal, or as commands to run later."""

import contextlib
import sys
from typing import Any

from bide import Approve, Interrupt, Outcome, Reject, Rerun, Result
from bide.cli.invocation import Invocation, json_or_text
from bide.cli.screen import Screen, as_text, brief, exact, name_of
from bide.stores import MemoryStore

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


def present_with_commands(call: Invocation, result: Result, shown: int = 0) -> None:
    """The first `shown` interrupts are on the screen already."""
    for index, interrupt in enumerate(result.interrupts):
        if index >= shown:
            present(call.screen, interrupt)
        for options in () if isinstance(call.store, MemoryStore) else OPTIONS[interrupt.kind]:
            call.screen.say("  ", call.command("resume", result.run_id, "--id", interrupt.id, *options))


def ask(screen: Screen, interrupt: Interrupt) -> Any:
    """Raises `KeyboardInterrupt` or `EOFError` if the person leaves it open."""
    present(screen, interrupt)
    if interrupt.kind == "input":
        return _value(read_fresh(screen, "Answer: "), interrupt.answer_schema)
    if interrupt.kind == "confirm":
        reply = read_fresh(screen, "Approve? [y/N, edit, or a reason to reject] ").strip()
        if reply.lower() == "edit":
            return _edit(screen, interrupt.args or {})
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


def _edit(screen: Screen, shown: dict[str, Any]) -> Approve:
    screen.say(("Enter keeps a value. The call runs after the last one.", "dim"))
    edited = dict(shown)
    for key, value in shown.items():
        if text := screen.read(f"  {name_of(key)} [{brief(exact(value), 40)}]: "):
            edited[key] = text if isinstance(value, str) else json_or_text(text)
    return Approve(edited)


def _wants(schema: dict[str, Any], kind: str) -> bool:
    return schema.get("type") == kind


def _value(text: str, schema: dict[str, Any]) -> Any:
    if _wants(schema, "boolean") and (is_yes(text) or text.strip().lower() in ("n", "no")):
        return is_yes(text)
    return text if _wants(schema, "string") else json_or_text(text)
