"""Everything the command line prints goes through here, so that no text can steer the terminal."""

import contextlib
import io
import json
import logging
import os
import re
import sys
import threading
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click
import msgspec

from bide import BideError, Message, ToolCall

if TYPE_CHECKING:
    from rich.status import Status

Part = str | tuple[str, str]
"""Text, or text and its style: `"bold"`, `"dim"` or a colour."""

STATUS_STYLES = {"completed": "green", "failed": "red", "crashed": "red"}
STATUS_STYLES |= dict.fromkeys(["paused", "cancelled", "queued", "drained"], "yellow")
# Controls, bidirectional marks and surrogates. Each is escaped by itself, so it can't matter where a stream is split.
_ACTIVE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# Unicode calls these printable, but they draw nothing.
_BLANK = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)
_PASSWORD = re.compile(r"(\w://[^\s:/@]*:)\S*(?=@)|([?&]\w*password=)[^\s&]*")


class OutputError(BideError):
    """Standard output can't be written."""


def without_passwords(text: str) -> str:
    """Those in URLs. A store's may reach any message, as when it is typed in the wrong place."""
    return _PASSWORD.sub(lambda match: f"{match[1] or match[2]}***", text)


def _escaped(character: str) -> str:
    return json.dumps(character)[1:-1]


def exact(value: Any) -> str:
    """JSON on one line, in which every character can be seen."""
    text = json.dumps(value, ensure_ascii=False)
    return "".join(c if c.isprintable() and not _BLANK.match(c) else _escaped(c) for c in text)


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def stored_message(value: Any) -> Message | None:
    """The message that a value is the JSON of, if any."""
    if isinstance(value, dict) and {"role", "content"} <= value.keys() <= set(Message.__struct_fields__):
        with contextlib.suppress(ValueError, BideError):
            return msgspec.convert(value, Message)
    return None


def readable(value: Any) -> Any:
    """A stored output, with each message in it as its text."""
    if (message := stored_message(value)) and message.text:
        return message.text
    if isinstance(value, dict):
        return dict(zip(value, map(readable, value.values()), strict=True))
    return list(map(readable, value)) if isinstance(value, list) else value


def brief(value: Any, width: int = 80) -> str:
    """The start of a value, on one line."""
    whole = as_text(value)
    text = " ".join(whole[: width * 4].split())
    return text if len(text) <= width and len(whole) <= width * 4 else text[: width - 1] + "…"


def name_of(key: str) -> str:
    """A name that a model chose, in quotes unless it is plainly one word."""
    return key if re.fullmatch(r"[\w:.-]+", key, re.ASCII) else exact(key)


def call_of(call: ToolCall) -> str:
    arguments = (
        f"{name_of(key)}={brief(json.dumps(value, ensure_ascii=False), 60)}" for key, value in call.arguments.items()
    )
    return f"{name_of(call.name)}({brief(call.malformed or ', '.join(arguments), 160)})"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def describe(error: BaseException) -> str:
    """An error that isn't bide's own also gets its type, and the last line of the user's code that it came through."""
    if isinstance(error, BideError):
        return str(error)
    libraries = os.path.dirname(os.__file__), str(Path(__file__).parent.parent), "<"
    places = [
        f" ({os.path.basename(frame.filename)}, line {frame.lineno})"
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(libraries) and "site-packages" not in frame.filename
    ]
    return f"{type(error).__name__}: {error}".removesuffix(": ") + "".join(places[-1:])


class Screen:
    """Results go to standard output. Progress and errors go to standard error."""

    out: TextIO
    err: TextIO

    def __init__(self) -> None:
        self.out, self.err = (stream or io.TextIOWrapper(io.BytesIO()) for stream in (sys.stdout, sys.stderr))
        self.tracebacks = False
        self._line_is_open = False
        self._spinner: Status | None = None
        self._lock = threading.RLock()  # Tools log from their own threads.

    def reserve_stdout(self) -> None:
        """From now on, whatever else this process or its children print goes to standard error."""
        self.out.flush()
        self.out = os.fdopen(os.dup(1), "w", closefd=False)
        os.dup2(2, 1)

    def say(self, *parts: Part) -> None:
        self.end_line()
        self.write(*parts, "\n")

    def end_line(self) -> None:
        if self._line_is_open:
            self.write("\n")

    def note(self, *parts: Part) -> None:
        with self._lock, contextlib.suppress(OSError):  # Losing a note is no reason to stop a run.
            self.end_line()
            self._put(self.err, (*parts, "\n"))

    def error(self, error: BaseException | str, context: str = "") -> None:
        if self.tracebacks and not isinstance(error, str):
            self.note(without_passwords("".join(traceback.format_exception(error)).rstrip()))
        text = context + (error if isinstance(error, str) else describe(error))
        self.note(("bide: ", "red"), brief(without_passwords(text[:10_000]), 1000))

    def json(self, value: Any) -> None:
        self.say(json.dumps(msgspec.to_builtins(value)))

    def write(self, *parts: Part) -> None:
        """Print to standard output, without ending the line."""
        with self._lock:
            try:
                if text := self._put(self.out, parts):
                    self._line_is_open = not text.endswith("\n")
            except OSError as error:
                self._line_is_open = False
                raise OutputError(f"Can't write the output: {error.strerror}.") from None

    def read(self, prompt: str) -> str:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  It gives `input` line editing.
        self.stop_spinner()
        try:
            return input(prompt)
        except (EOFError, KeyboardInterrupt):
            self._line_is_open = True
            raise

    def spin(self, label: str) -> None:
        """Show a spinner, or change its label, until something is printed."""
        from rich.console import Console
        from rich.text import Text

        with self._lock:
            text = Text(_render(label, styled=False), "dim")
            if self._spinner:
                self._spinner.update(text)
            elif not self._line_is_open:
                console = Console(file=self.out, markup=False, emoji=False, highlight=False)
                self._spinner = console.status(text, spinner_style="dim")
                self._spinner.start()
                console.show_cursor()  # A killed process could not bring it back.

    def stop_spinner(self) -> None:
        with self._lock:
            if spinner := self._spinner:
                self._spinner = None
                spinner.stop()

    def _put(self, stream: TextIO, parts: tuple[Part, ...]) -> str:
        self.stop_spinner()
        styled = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        text = "".join(_render(part, styled) for part in parts)
        stream.write(text.encode(stream.encoding, "backslashreplace").decode(stream.encoding))
        stream.flush()
        return text


def _render(part: Part, styled: bool) -> str:
    text, style = (part, "") if isinstance(part, str) else part
    text = _ACTIVE.sub(lambda match: _escaped(match[0]), text.replace("\r\n", "\n"))
    if not (styled and style and text):
        return text
    colour = None if style in ("bold", "dim") else style
    return click.style(text, colour, bold=style == "bold" or None, dim=style == "dim" or None)


class LogLines(logging.Handler):
    def __init__(self, screen: Screen) -> None:
        super().__init__(logging.WARNING)
        self._screen = screen

    def emit(self, record: logging.LogRecord) -> None:
        if error := record.exc_info and record.exc_info[1]:
            self._screen.error(error, f"{record.getMessage()}: ")
        else:
            self._screen.error(record.getMessage())
