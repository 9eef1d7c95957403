"""A batch for the tests to kill: `python -m tests.compose.batch FOLDER SIZE` dies by SIGKILL halfway."""

import os
import signal
import sys
from pathlib import Path

from bide import Runner
from bide.compose import Chain, Flow, Map

RUN = "batch"
CONCURRENCY = 16


def is_poison(item: int) -> bool:
    return item % 100 == 7


def build(ledger: Path, fatal_item: int | None = None) -> Flow[list[int | Exception]]:
    """Each call adds its item to the ledger."""

    async def double(item: int) -> int:
        with ledger.open("ab", buffering=0) as file:
            file.write(b"%d\n" % item)
        if item == fatal_item:
            os.kill(os.getpid(), signal.SIGKILL)
        if is_poison(item):
            raise ValueError(item)
        return 2 * item

    return Chain("batch").append(Map(double, CONCURRENCY, "collect"), idempotent=True).compile()


if __name__ == "__main__":
    folder, size = Path(sys.argv[1]), int(sys.argv[2])
    runner = Runner(build(folder / "ledger", size // 2), store=f"sqlite:///{folder}/bide.db")
    runner.run_sync(list(range(size)), run_id=RUN)
