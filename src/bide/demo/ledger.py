"""The demo's evidence: a file, apart from the store, to which every model call and tool adds a line as it executes."""

import json
import os
from pathlib import Path
from typing import NamedTuple

VARIABLE = "BIDE_DEMO_LEDGER"


class Entry(NamedTuple):
    pid: int
    what: str
    key: str  # The same if one call executes again.


def append(what: str, key: str = "") -> None:
    if path := os.environ.get(VARIABLE):
        with open(path, "a") as file:
            file.write(json.dumps(Entry(os.getpid(), what, key)) + "\n")


def read(path: Path) -> list[Entry]:
    return [Entry(*json.loads(line)) for line in path.read_text().splitlines()] if path.exists() else []
