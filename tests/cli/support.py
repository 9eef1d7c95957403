"""Three ways to run `bide`: in this process, as a process, and as a process on a terminal."""

import io
import json
import os
import pty
import re
import select
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import pytest

from bide import ToolCall
from bide.cli import main

PATIENCE = 30
PAY = ToolCall("pay", {"vendor": "Acme", "amount": 25000})
HOSTILE = "[bold]a[/oops] :smile: \x1b]0;title\x07\x1b[2J\x9b\r\u202eb"
HOSTILE_AS_TEXT = r"[bold]a[/oops] :smile: \u001b]0;title\u0007\u001b[2J\u009b"
_COMMAND = [sys.executable, "-P", "-m", "bide"]
# Opening a terminal makes it the controlling one of a new session, so that Ctrl-C sends a signal.
_ON_TERMINAL = ["sh", "-c", 'exec "$@" <>"$0" >&0 2>&0']


class Done(NamedTuple):
    status: int
    out: str
    err: str

    def commands(self) -> list[list[str]]:
        """The arguments of each `bide resume` that it suggests."""
        return [shlex.split(line) for line in re.findall(r"bide (resume .*)", self.out + self.err)]

    def assert_refused(self, status: int, text: str) -> None:
        assert (self.status, self.out) == (status, ""), self
        [line] = self.err.splitlines()
        assert line.startswith("bide: ") and text in line


def assert_inert(text: str) -> None:
    assert not set(text) & set("\x1b\x07\x9b\r\u202e")


def until(condition: Callable[[], Any]) -> None:
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def finish(process: "subprocess.Popen[str]", input: str | None = None, patience: float = PATIENCE) -> Done:
    out, err = process.communicate(input, timeout=patience)
    return Done(process.returncode, out, err)


class Terminal:
    def __init__(self, process: "subprocess.Popen[str]", descriptor: int) -> None:
        self.process, self._descriptor = process, descriptor
        self.raw, self._seen = b"", 0

    @property
    def text(self) -> str:
        return re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]|\r", "", self.raw.decode(errors="ignore"))

    def type(self, keys: str) -> None:
        os.write(self._descriptor, keys.encode())

    def expect(self, text: str, then_type: str = "") -> None:
        until(lambda: self._drain() or text in self.text[self._seen :])
        assert text in self.text[self._seen :], self.text
        self._seen = self.text.index(text, self._seen) + len(text)
        self.type(then_type)

    def wait(self) -> int:
        until(self._drain)
        return self.process.returncode

    def _drain(self) -> bool:
        """Read what has been printed, and return whether that is all."""
        has_ended = self.process.poll() is not None
        while select.select([self._descriptor], [], [], 0)[0]:
            self.raw += os.read(self._descriptor, 65536)
        return has_ended


class CommandLine:
    def __init__(self, folder: Path, capsys: pytest.CaptureFixture[str], monkeypatch: pytest.MonkeyPatch) -> None:
        self._folder, self._capsys, self._monkeypatch = folder, capsys, monkeypatch
        self._cleanup = ExitStack()

    def __call__(self, *arguments: str, stdin: bytes = b"") -> Done:
        """In this process. Not for running an agent with `--json`, which takes over the process's output."""
        self._monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        modules, path = set(sys.modules), list(sys.path)
        status = main(arguments)
        sys.path[:] = path
        for name in set(sys.modules) - modules:
            if str(self._folder) in str(vars(sys.modules[name]).get("__spec__")):
                del sys.modules[name]
        return Done(status, *self._capsys.readouterr())

    def process(self, *arguments: str, prefix: list[str] | None = None, **options: Any) -> "subprocess.Popen[str]":
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*(prefix or ()), *_COMMAND, *arguments]
        process = self._cleanup.enter_context(subprocess.Popen(command, text=True, **pipes | options))
        self._cleanup.callback(process.kill)
        return process

    def terminal(self, *arguments: str) -> Terminal:
        ours, theirs = pty.openpty()
        self._cleanup.callback(os.close, ours)
        self._cleanup.callback(os.close, theirs)
        process = self.process(*arguments, prefix=[*_ON_TERMINAL, os.ttyname(theirs)], start_new_session=True)
        return Terminal(process, ours)

    def result(self, run_id: str, *options: str) -> Any:
        return json.loads(self("show", run_id, "--json", *options).out)

    def effects(self) -> list[str]:
        path = self._folder / "effects"
        return path.read_text().splitlines() if path.exists() else []

    def close(self) -> None:
        self._cleanup.close()
