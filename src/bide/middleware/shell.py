"""A tool that runs shell commands."""

import asyncio
import codecs
import os
import shutil
import signal
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

from bide import Middleware, ToolError, UsageError, tool

INHERITED = ("PATH", "HOME", "USER", "LOGNAME", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "TMPDIR", "VIRTUAL_ENV")
TEXTS = {
    "not_started": "The command could not be started: {reason}.",
    "no_output": "[No output.]",
    "cut": "\n[Output truncated: {count} characters are left out here.]\n",
    "exit_code": "\n[Exit code {code}.]",
    "timed_out": "\n[Killed after {seconds:g} seconds. It may have partly taken effect.]",
}
# Nothing is ever written to its input, so `read` returns only once bide's process is gone, even by kill -9.
_GUARD = """
exec 3<&0 </dev/null
{ read -r _ <&3; kill -s KILL 0; } >/dev/null &
"$@" 2>&1 3<&-
code=$?; kill $!; wait; exit $code
"""
_GRACE_SECONDS = 1


class Shell(Middleware):
    """Adds `execute`. It is no sandbox: a command can do whatever this process's user can.

    Args:
        cwd: Where each command starts.
        confirm: Whether a command needs approval, or a predicate as for a tool.
        timeout: Seconds, after which the command and its process group are killed.
        max_chars: Of longer output, the start and the end are kept.
        env: Variables to set.
        inherit: The only variables that are passed on from this process.
        program: Gets the command as its last argument. The default is `bash -c`, or `sh -c` without bash.
        texts: Replace those in `TEXTS`.
    """

    changes_output = False

    def __init__(
        self,
        cwd: str | os.PathLike[str] = ".",
        *,
        confirm: bool | Callable[..., Any] = True,
        timeout: float = 120,
        max_chars: int = 30_000,
        env: Mapping[str, str] = {},
        inherit: Collection[str] = INHERITED,
        program: Sequence[str] = (),
        name: str = "execute",
        description: str | None = None,
        texts: Mapping[str, str] = {},
    ) -> None:
        self.cwd = Path(cwd).expanduser().resolve()
        if os.name != "posix":
            raise UsageError("Shell needs Linux or macOS. On Windows, use WSL.")
        if not self.cwd.is_dir():
            raise UsageError(f"{str(self.cwd)!r} is no folder. Create it, or check the path.")
        if timeout <= 0 or max_chars < 2 or isinstance(inherit, str) or isinstance(program, str):
            raise UsageError("A Shell needs a timeout above 0, max_chars above 1, and lists for inherit and program.")
        self._timeout, self._max_chars, self._env, self._inherit = timeout, max_chars, dict(env), inherit
        self._program, self._texts = program or (shutil.which("bash") or "/bin/sh", "-c"), TEXTS | dict(texts)
        self.tools = [tool(self.execute, name=name, description=description, confirm=confirm)]

    async def execute(self, command: str) -> AsyncIterator[str]:
        """Run a shell command.

        Each one starts afresh in the working folder and gets no input. What it leaves in the background is killed.
        """
        loop = asyncio.get_running_loop()
        env = {name: os.environ[name] for name in self._inherit if name in os.environ} | self._env
        arguments = ["/bin/sh", "-c", _GUARD, "sh", *self._program, command]
        try:
            transport, process = await loop.subprocess_exec(
                lambda: _Process(self._max_chars),
                *arguments,
                stderr=DEVNULL,
                cwd=self.cwd,
                env=env,
                start_new_session=True,
            )
        except (OSError, ValueError) as error:
            raise ToolError(self._texts["not_started"].format(reason=getattr(error, "strerror", error))) from None
        timer = loop.call_later(self._timeout, process.time_out)
        try:
            while (chunk := await process.chunks.get()) is not None:
                yield chunk
        finally:
            timer.cancel()
            process.kill()
            await process.closed.wait()
        left_out = process.count - self._max_chars
        ending = (self._texts["cut"].format(count=left_out) if left_out > 0 else "") + process.tail
        if process.timed_out:
            ending += self._texts["timed_out"].format(seconds=self._timeout)
        elif code := transport.get_returncode():
            ending += self._texts["exit_code"].format(code=code)
        if ending or not process.count:
            yield ending if process.count else ending.lstrip() or self._texts["no_output"]


class _Process(asyncio.SubprocessProtocol):
    """The first half of `max_chars` goes to `chunks` as it comes, and the last half is kept in `tail`."""

    count, tail = 0, ""
    timed_out = _killed = False

    def __init__(self, max_chars: int) -> None:
        self.chunks: asyncio.Queue[str | None] = asyncio.Queue()
        self.closed = asyncio.Event()
        self._tail_chars, self._head_chars = max_chars // 2, max_chars - max_chars // 2
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.SubprocessTransport)
        self._transport = transport

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        text, room = self._decoder.decode(data, final=not data), max(0, self._head_chars - self.count)
        if text[:room]:
            self.chunks.put_nowait(text[:room])
        self.count, self.tail = self.count + len(text), (self.tail + text[room:])[-self._tail_chars :]

    def process_exited(self) -> None:
        self.kill()
        # A process that has left the group may hold the pipes for ever.
        self._grace = asyncio.get_running_loop().call_later(_GRACE_SECONDS, self._transport.close)

    def connection_lost(self, exc: Exception | None) -> None:
        self._grace.cancel()
        self._transport.close()
        self.pipe_data_received(1, b"")
        self.chunks.put_nowait(None)
        self.closed.set()

    def time_out(self) -> None:
        self.timed_out = not self._killed
        self.kill()

    def kill(self) -> None:
        """Only once, since the group's id may be given out again."""
        if not self._killed:
            self._killed = True
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._transport.get_pid(), signal.SIGKILL)
