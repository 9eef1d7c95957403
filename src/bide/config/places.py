"""Places in a file, and the errors that name them."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath

from pydantic.alias_generators import to_camel

from bide import UsageError

Keys = tuple[str | int, ...]
SUFFIXES = (".yaml", ".yml")


class ConfigError(UsageError):
    """A file is wrong, or needs a permission. `key` is a path such as `tools[0].name`, or empty."""

    file: Path
    line: int
    key: str


@dataclass(frozen=True)
class Place:
    """`place / "tools" / 0` is a place inside it."""

    file: Path
    lines: dict[Keys, int]
    keys: Keys = ()

    def __truediv__(self, key: str | int) -> "Place":
        if isinstance(key, str) and (*self.keys, key) not in self.lines and (*self.keys, to_camel(key)) in self.lines:
            key = to_camel(key)
        return replace(self, keys=(*self.keys, key))

    def error(self, problem: str, line: int | None = None) -> ConfigError:
        outward = (self.keys[:length] for length in range(len(self.keys), -1, -1))
        line = line or next((self.lines[keys] for keys in outward if keys in self.lines), 1)
        key = "".join(f"[{key}]" if isinstance(key, int) else f".{key:.60}" for key in self.keys).removeprefix(".")
        error = ConfigError(": ".join(filter(None, [f"{self.file}:{line}", key[:200], problem])))
        error.file, error.line, error.key = self.file, line, key
        return error

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """What a constructor refuses is a mistake at this place."""
        try:
            yield
        except ConfigError:
            raise
        except ValueError as error:
            raise self.error(str(error)) from error

    def path_to(self, written: str) -> Path:
        """A path that is written here, which must stay in this file's folder."""
        folder, path = self.file.parent, self.file.parent / written.replace("\\", "/")
        if PureWindowsPath(written).anchor:
            raise self.error(f"{written!r:.200} is absolute. Write it relative to this file.")
        try:
            is_inside = path.resolve().is_relative_to(folder.resolve())
        except (OSError, RuntimeError, ValueError) as error:
            raise self.error(f"{written!r:.200} can't be followed: {error!s:.200}") from None
        if not is_inside:
            raise self.error(f"{written!r:.200} leads out of this file's folder.")
        return path


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    close = difflib.get_close_matches(word[:100], list(choices), 1)
    return f" Did you mean {close[0]!r}?" if close else ""
