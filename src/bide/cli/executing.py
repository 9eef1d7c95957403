"""The commands that import an agent."""

import contextlib
import json
import os
import re
import secrets
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any, get_args

import click

from bide import Approve, File, Interrupt, Outcome, Reject, Rerun, UnknownInterrupt, UsageError
from bide.cli import configs, targets
from bide.cli.driver import Driver
from bide.cli.invocation import FAILED, Invocation, assignments, command, json_or_text, tenant_option
from bide.cli.pauses import OPTIONS, edited
from bide.runner import IfBusy

_session = click.option("--session", "session_id", metavar="ID", help="The conversation to start or continue.")
_user = click.option("--user", "user_id", metavar="ID", help="Whose session and user: state this is.")
_state = click.option(
    "--state",
    metavar="KEY=VALUE",
    multiple=True,
    callback=assignments,
    help="JSON if it parses, else text. Repeatable.",
)
_if_busy = click.option(
    "--if-busy",
    type=click.Choice(get_args(IfBusy)),
    metavar="MODE",
    default="error",
    help="If the session has an unfinished run: error (the default), queue, replace or alongside.",
)


@command
@configs.takes_options
@click.argument("target")
@click.argument("prompt", required=False)
@click.option("--attach", metavar="FILE", multiple=True, help="A path or URL, or TYPE=URL. Repeatable.")
@click.option("--run-id", metavar="ID", help="Name the run. An id that exists is refused.")
@_session
@_user
@_state
@_if_busy
@tenant_option
def run(call: Invocation, target: str, prompt: str | None, attach: tuple[str, ...], **options: Any) -> int:
    """Start a run of an agent or a graph.

    TARGET is file.py (its agent, root_agent, flow or graph), file.py:name or module:name. PROMPT is text, or the JSON
    of the target's input. Without it, it is read from standard input. On a terminal each pause is asked in place;
    elsewhere the run pauses and prints how to answer. Ctrl-C stops at a safe point, and a second one stops now.

    \b
    Examples:
      bide run buyer.py "Pay Acme 25000" --state team=ops
      bide run reader.py "What is due?" --attach invoice.pdf
      bide run batch.py '["a.txt", "b.txt"]'
      bide run agent.yaml "Pay Acme 25000" --tools tools.py
      git diff | bide run review.py:critic --json

    Exit status: 0 completed, 3 paused, 130 cancelled, 1 failed, 2 bad usage.
    """
    try:
        files = [_attachment(source) for source in attach]
    except UsageError as error:
        raise click.BadParameter(str(error), param_hint="--attach") from None
    driver = Driver(call, target)
    if prompt is None or prompt == "-":
        is_piped = sys.stdin and not sys.stdin.isatty()
        prompt = _decoded(sys.stdin.buffer.read()) if is_piped else call.screen.read("> ") if call.can_ask else None
    return driver.start([*filter(None, [prompt]), *files] if files else prompt or None, **options)


def _attachment(source: str) -> File:
    typed = re.fullmatch(r"((?:image|audio|video|text|application)/[\w.+-]+(?:; ?charset=[\w-]+)?)=(.+)", source)
    media_type, source = typed.groups() if typed and not os.path.exists(source) else ("", source)
    return (File.from_url if "://" in source else File.from_path)(source, media_type)


@command
@configs.takes_options
@click.argument("target")
@_session
@_user
@_state
@_if_busy
@tenant_option
def chat(
    call: Invocation, target: str, session_id: str | None, user_id: str | None, state: dict[str, Any], if_busy: IfBusy
) -> int:
    """Talk with an agent, in one session.

    TARGET is as for `bide run`. Each line is a message, and Ctrl-D leaves. So does a run that stays paused or is
    stopped, with its exit status.

    \b
    Example:
      bide chat buyer.py --session ops
    """
    driver, session_id = Driver(call, target), session_id or secrets.token_hex(4)
    if call.can_ask:
        again = call.command("chat", target, "--session", session_id, *(["--user", user_id] if user_id else []))
        call.screen.say((f"Ctrl-D leaves. Come back with: {again}", "dim"))
    for message in _messages(call):
        if message.strip():
            status = driver.start(message, session_id=session_id, user_id=user_id, state=state, if_busy=if_busy)
            if status and not (status == FAILED and call.can_ask):
                return status
            state = {}
    return 0


def _messages(call: Invocation) -> Iterator[str]:
    if not call.can_ask:
        yield from (_decoded(line) for line in (sys.stdin.buffer if sys.stdin else ()))
        return
    with contextlib.suppress(EOFError):
        while True:
            call.screen.say()
            yield call.screen.read("> ")
    call.screen.end_line()


def _decoded(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").rstrip("\n")
    except UnicodeDecodeError as error:
        raise click.UsageError(
            f"The piped prompt is not UTF-8 (byte {error.start}). Convert it, as with iconv."
        ) from None


@command
@click.argument("run_id", metavar="RUN")
@click.option("--id", "interrupt_id", metavar="ID", help="The interrupt to answer, if several are waiting.")
@click.option("--approve", is_flag=True, help="Run the call, or pass the value, that waits for approval.")
@click.option(
    "--edit",
    metavar="KEY=VALUE",
    multiple=True,
    callback=partial(assignments, parse=str),
    help="With --approve, change an argument, or a node's value or value.FIELD.",
)
@click.option("--reject", metavar="WHY", help="Don't run the call. The model is told why. At a node, the run fails.")
@click.option("--answer", metavar="JSON", help="Answer a question. What isn't JSON is taken as text.")
@click.option("--rerun", is_flag=True, help="The call with an unknown outcome had no effect: run it again.")
@click.option("--outcome", metavar="JSON", help="The call with an unknown outcome took effect, with this result.")
@click.option("--by", metavar="NAME", help="Who answers. Default: your login name.")
@click.option("--target", metavar="TARGET", help="Where the agent is, in place of what the run remembers.")
@configs.tools_option
@configs.allow_option
@tenant_option
def resume(
    call: Invocation, run_id: str, interrupt_id: str | None, by: str | None, target: str | None, **flags: Any
) -> int:
    """Go on with an unfinished run, and answer its pauses.

    Nothing that has finished runs again. With no answer given, a terminal asks in place.

    \b
    Examples:
      bide resume po-1 --approve
      bide resume po-1 --approve --edit amount=4000
      bide resume po-1 --id 3f9a1c07be --reject "Over budget"
      bide resume trip --answer '{"nights": 2}'

    Exit status: 0 completed, 3 paused, 130 cancelled, 1 failed, 2 bad usage.
    """
    edits, tools, allow = flags.pop("edit"), flags.pop("tools"), flags.pop("allow")
    given = {name: value for name, value in flags.items() if value is not None and value is not False}
    if len(given) > 1 or (interrupt_id is not None and not given):
        raise click.UsageError("Give one of --approve, --reject, --answer, --rerun and --outcome.")
    if edits and "approve" not in given:
        raise click.UsageError("--edit goes with --approve.")
    info = call.info(run_id)
    info.check_resumable()
    answers = {}
    for name, text in given.items():
        interrupt = _chosen(call.wait(call.archive.get(run_id)).interrupts, interrupt_id)
        answers[interrupt.id] = _answer(interrupt, name, text, edits)
    # Whoever can write to a shared store must not get to choose what this machine imports.
    call.target, target = target, target or (info.target if call.store.is_local else None)
    if not target:
        raise click.UsageError(f"Run {run_id!r} has no target to go by. Say where {info.root!r} is, with --target.")
    if tools or allow:  # The run remembers only those that it began with.
        call.target = target = configs.with_options(target, tools, allow)
    return Driver(call, target, by).resume(run_id, answers)


def _chosen(waiting: list[Interrupt], interrupt_id: str | None) -> Interrupt:
    matches = [interrupt for interrupt in waiting if interrupt_id in (None, interrupt.id)]
    ids = ", ".join(interrupt.id for interrupt in waiting) or "none"
    if len(matches) > 1:
        raise click.UsageError(f"{len(matches)} interrupts are waiting. Choose one with --id: {ids}.")
    if not matches and interrupt_id is None:
        raise UnknownInterrupt("No interrupt is waiting. Resume the run without an answer.")
    if not matches:
        raise UnknownInterrupt(
            f"Interrupt {interrupt_id!r} was never asked, or is answered or has expired. Open now: {ids}."
        )
    return matches[0]


def _answer(interrupt: Interrupt, name: str, text: Any, edits: dict[str, Any]) -> Any:
    fitting = [options[0] for options in OPTIONS[interrupt.kind]]
    if interrupt.kind == "confirm" and name == "answer" and text in ("true", "false"):
        return text == "true"
    if f"--{name}" not in fitting:
        raise click.UsageError(f"Interrupt {interrupt.id} takes {' or '.join(fitting)}, not --{name}.")
    match name:
        case "approve":
            args = interrupt.args or {}
            for key, typed in edits.items():
                args = edited(args, key, typed)
            return Approve(args if edits else None)
        case "reject":
            return Reject(text)
        case "rerun":
            return Rerun()
    value = json_or_text(text)
    if value is text and text.lstrip().startswith(("{", "[", '"')):
        raise click.UsageError(f"--{name} is not valid JSON: {text}")
    return Outcome(value) if name == "outcome" else value


@command
@configs.takes_options
@click.argument("target")
def graph(call: Invocation, target: str) -> None:
    """Print an agent or a graph as a Mermaid flowchart.

    TARGET is as for `bide run`. Nothing runs, and what the target prints as it is imported goes to standard error.

    \b
    Example:
      bide graph orders.py > orders.mmd
    """
    with contextlib.redirect_stdout(sys.stderr):
        root, _ = targets.load(target)
    (call.screen.json if call.json else call.screen.say)(root.to_mermaid())


@command
@click.argument("request", required=False)
@click.option("--model", envvar="BIDE_MODEL", metavar="MODEL", help="Such as openai:gpt-5. Default: BIDE_MODEL.")
@click.option("--reject", is_flag=True, help="Reject the purchase, without asking.")
def demo(call: Invocation, request: str | None, model: str | None, reject: bool) -> int:
    """Watch an approval outlive its process, with no API key.

    One process assesses a purchase, pauses for approval and exits. A second resumes it from SQLite. With no model it
    replays a recording of a real one; with a model it takes any REQUEST. Without --store, the store is temporary.

    \b
    Examples:
      bide demo
      bide demo --model openai:gpt-5 "Buy a keyboard for 300 yuan."
    """
    from bide.demo.tour import tour

    return tour(call, request, model, reject)


COMMANDS = [run, resume, chat, graph, demo, configs.schema]
