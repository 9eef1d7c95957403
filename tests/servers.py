"""Real PostgreSQL and Redis servers on loopback, in temporary folders.

The `postgres` and `redis` fixtures start one for the test session, or for each pytest-xdist worker. Without the
program a test skips, or fails if `BIDE_REQUIRE_SERVERS` is set. Scripts use `with Postgres() as server`.
"""

import contextlib
import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import pytest

SERVERS = ["postgres", "redis"]
ALL_STORES = ["memory", "sqlite", *SERVERS]
CHOSEN_SERVERS = SERVERS if os.environ.get("BIDE_ALL_STORES") else []
"""For the tests that would take too long on servers every time."""


class Server:
    stop_signal = signal.SIGTERM
    crash_signal = signal.SIGTERM

    def __init__(self, *settings: str) -> None:
        """`settings` are added to the server's command line."""
        self.settings, self.password = settings, secrets.token_hex(8)
        self.process: subprocess.Popen[bytes] | None = None
        self._as_user: dict[str, Any] = {}

    def __enter__(self) -> Self:
        # Not under pytest's own folder, which only its user may enter.
        self.folder = Path(tempfile.mkdtemp(prefix="bide-server-"))
        try:
            self._install()
            for attempts_left in range(3, -1, -1):  # Another program may take the port first.
                self.port = free_port()
                with contextlib.suppress(*[ChildProcessError] if attempts_left else []):
                    self.start()
                    break
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self.stop(crash=True)
        shutil.rmtree(self.folder)

    def start(self) -> None:
        """Returns once it takes calls. It keeps its port and its data."""
        with (log := self.folder / "log").open("ab") as file:
            self.process = subprocess.Popen(self._command(), cwd=self.folder, stdout=file, stderr=file, **self._as_user)
        deadline = time.monotonic() + 60
        while self.process.poll() is None and time.monotonic() < deadline:
            if self._is_ready():
                return
            time.sleep(0.01)
        raise ChildProcessError(f"The server didn't start:\n{log.read_text()[-2000:]}")

    def stop(self, *, crash: bool = False) -> None:
        """With `crash` it gets no chance to write anything more."""
        if self.process:
            self.process.send_signal(self.crash_signal if crash else self.stop_signal)
            self.process.wait(60)
            self.process = None

    def restart(self, *, crash: bool = False) -> None:
        self.stop(crash=crash)
        self.start()

    def new_url(self, **options: object) -> str:
        """The URL of a store of its own, which is empty."""
        pairs = {self.namespace: f"test_{secrets.token_hex(6)}"} | options
        return self.url + "?" + "&".join(f"{name}={value}" for name, value in pairs.items())

    namespace: str

    @property
    def url(self) -> str:
        raise NotImplementedError

    def _install(self) -> None:
        raise NotImplementedError

    def _command(self) -> list[Any]:
        raise NotImplementedError

    def _is_ready(self) -> bool:
        raise NotImplementedError


class Postgres(Server):
    namespace = "schema"
    stop_signal, crash_signal = signal.SIGINT, getattr(signal, "SIGQUIT", signal.SIGTERM)

    @property
    def url(self) -> str:
        return f"postgresql://bide:{self.password}@127.0.0.1:{self.port}/postgres"

    def ask(self, query: str) -> list[Any]:
        import psycopg

        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(query)
            return cursor.fetchall() if cursor.description else []

    def _install(self) -> None:
        debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), key=lambda path: float(path.parent.name))
        self._programs = program("initdb", "postgresql", *debian[::-1]).resolve().parent
        (self.folder / "password").write_text(self.password)
        if hasattr(os, "geteuid") and os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            import pwd

            nobody = pwd.getpwnam("nobody")
            self._as_user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            for path in self.folder, self.folder / "password":
                os.chown(path, nobody.pw_uid, nobody.pw_gid)
        options = "-D data -U bide --pwfile password -A password -E UTF8 --no-locale --no-sync".split()  # noqa: SIM905
        command = [self._programs / "initdb", *options]
        subprocess.run(command, cwd=self.folder, check=True, stdout=subprocess.DEVNULL, **self._as_user)

    def _command(self) -> list[Any]:
        place = "-h", "127.0.0.1", "-p", str(self.port), "-k", ""
        return [self._programs / "postgres", "-D", "data", *place, *self.settings]

    def _is_ready(self) -> bool:
        with contextlib.suppress(OSError):
            lines = (self.folder / "data" / "postmaster.pid").read_text().split()
            return bool(self.process) and lines[:1] == [str(self.process.pid)] and lines[-1] == "ready"
        return False


class Redis(Server):
    namespace = "prefix"
    crash_signal = getattr(signal, "SIGKILL", signal.SIGTERM)

    @property
    def url(self) -> str:
        return f"redis://:{self.password}@127.0.0.1:{self.port}/0"

    def ask(self, *command: object) -> Any:
        import redis

        with redis.Redis.from_url(self.url, protocol=2) as client:
            return client.execute_command(*command)

    def _install(self) -> None:
        self._program = program("redis-server", "redis-server")

    def _command(self) -> list[Any]:
        place = "--bind", "127.0.0.1", "--port", str(self.port), "--requirepass", self.password
        self._starts = self._times_ready() + 1
        return [self._program, *place, "--save", "", "--appendonly", "yes", "--appendfsync", "always", *self.settings]

    def _times_ready(self) -> int:
        return (self.folder / "log").read_text().count("Ready to accept connections")

    def _is_ready(self) -> bool:
        return self._times_ready() == self._starts


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def program(name: str, package: str, *folders: Path) -> Path:
    if found := shutil.which(name, path=os.pathsep.join([*map(str, folders), os.environ.get("PATH", "")])):
        return Path(found)
    give_up = pytest.fail if os.environ.get("BIDE_REQUIRE_SERVERS") else pytest.skip
    give_up(f"{name} is not installed. On Debian: apt-get install {package}")


@pytest.fixture(scope="session")
def postgres() -> Iterator[Postgres]:
    with Postgres("-c", "fsync=off") as server:  # Only a power cut would show it, and each schema has many files.
        yield server


@pytest.fixture(scope="session")
def redis() -> Iterator[Redis]:
    with Redis() as server:
        yield server
