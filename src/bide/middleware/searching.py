"""Globs and regular expressions that a model wrote, so they must end whatever they are."""

import marshal
import re
import subprocess
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase

_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_MAX_ALTERNATIVES = 100

# `re` holds the GIL and can't be interrupted, so it runs in a process, which also ends itself if it is orphaned.
_MATCHER = """
import faulthandler, marshal, re, sys
pattern, flags, texts, seconds = marshal.loads(sys.stdin.buffer.read())
faulthandler.dump_traceback_later(seconds + 1, exit=True)
try:
    regex = re.compile(pattern, flags)
except Exception as error:
    sys.exit(str(error))

def by_line(text):
    lines = text.removesuffix("\\n").split("\\n") if text else []
    return {number: match.start() for number, match in enumerate(map(regex.search, lines)) if match}

def across_lines(text):
    found, number, place, start = {}, 0, 0, 0
    for match in regex.finditer(text):
        if match.start() == len(text) and text[-1:] in "\\n":
            break
        number += text.count("\\n", place, match.start())
        start, place = text.rfind("\\n", place, match.start()) + 1 or start, match.start()
        found.setdefault(number, place - start)
        for more in range(text.count("\\n", place, max(place, match.end() - 1))):
            found[number + more + 1] = 0
    return found

sys.stdout.buffer.write(marshal.dumps(list(map(across_lines if flags & re.DOTALL else by_line, texts))))
"""


class BadPattern(ValueError):
    pass


def matching_lines(pattern: str, flags: int, texts: Sequence[str], seconds: float) -> list[dict[int, int]]:
    """For each text, the lines that match and where, both from 0. With DOTALL a match may span lines."""
    command = [sys.executable, "-I", "-S", "-W", "error", "-c", _MATCHER]
    request = marshal.dumps((pattern, int(flags), list(texts), seconds))
    try:
        done = subprocess.run(command, input=request, capture_output=True, timeout=seconds, start_new_session=True)
    except subprocess.TimeoutExpired:
        raise TimeoutError from None
    if done.returncode:
        raise BadPattern(done.stderr.decode(errors="replace").strip()[-300:])
    found: list[dict[int, int]] = marshal.loads(done.stdout)
    return found


class Glob:
    """`*`, `?` and `[…]` within a name, `**` for any folders, and `{a,b}`. It can tell which folders to enter."""

    def __init__(self, pattern: str) -> None:
        pending, self._patterns = [pattern], list[list[str]]()
        while pending:
            if braces := _BRACES.search(each := pending.pop()):
                pending += [each[: braces.start()] + choice + each[braces.end() :] for choice in braces[1].split(",")]
            else:
                self._patterns.append([part for part in each.split("/") if part not in ("", ".")])
            if len(pending) + len(self._patterns) > _MAX_ALTERNATIVES:
                raise BadPattern(f"it has over {_MAX_ALTERNATIVES} alternatives")

    def matches(self, path: str) -> bool:
        return any(len(parts) in _reached(parts, path) for parts in self._patterns)

    def may_match_below(self, folder: str) -> bool:
        return any(_reached(parts, folder) - {len(parts)} for parts in self._patterns)


def _reached(parts: list[str], path: str) -> set[int]:
    """How many of a pattern's parts the path can have used up. Keeping every count avoids backtracking."""
    counts = {0}
    for name in [*path.rstrip("/").split("/"), None]:
        for index, part in enumerate(parts):
            if part == "**" and index in counts:
                counts.add(index + 1)
        if name is not None:
            counts = {n + (parts[n] != "**") for n in counts if n < len(parts) and _fits(name, parts[n])}
    return counts


def _fits(name: str, part: str) -> bool:
    return name == part or fnmatchcase(name, part)  # Names such as [id].tsx are meant literally.
