"""Real `bide worker` processes on one store."""

import asyncio
import os
import subprocess
import sys
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, Self

from bide.functions import resolved
from tests.servers import Postgres

APP = Path(__file__).with_name("app.py")


async def until(condition: Callable[[], Any | Awaitable[Any]]) -> Any:
    async with asyncio.timeout(30):
        while not (value := await resolved(condition())):
            await asyncio.sleep(0.02)
    return value


class Fleet:
    def __init__(self, server: Postgres, folder: Path, lease: float) -> None:
        self.server, self.url, self.folder = server, server.new_url(lease=lease), folder
        self.workers: dict[int, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for worker in self.workers.values():
            worker.kill()
            worker.wait()
        print(self.log)

    def start(self, *options: str) -> int:
        environment = os.environ | {"WORKER_STORE": self.url, "FOLDER": str(self.folder)}
        with (self.folder / "log").open("ab") as log:
            command = [sys.executable, "-m", "bide", "worker", APP, *options]
            worker = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        self.workers[worker.pid] = worker
        return worker.pid

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text() if self.workers else ""

    def visitors(self, gate: str) -> list[int]:
        path = self.folder / f"{gate}.reached"
        return [*map(int, path.read_text().split())] if path.exists() else []

    async def reached(self, gate: str, times: int = 1) -> int:
        """The process that was the last to get there."""
        return (await until(lambda: self.visitors(gate)[times - 1 :]))[-1]

    def open(self, gate: str) -> None:
        (self.folder / f"{gate}.open").touch()

    def ask_queue(self, query: str) -> list[Any]:
        """The at sign stands for the queue's schema."""
        schema = self.url.partition("schema=")[2].partition("&")[0]
        [(name,)] = self.server.ask(f"SELECT nspname FROM pg_namespace WHERE nspname LIKE '{schema}_jobs_%'")
        return self.server.ask(query.replace("@", name))
