"""A project's AGENTS.md files, put before the conversation."""

import logging
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bide import BideError, Context, Message, Middleware, ModelRequest, UsageError
from bide.messages import Text
from bide.middleware.backends import is_denied
from bide.middleware.textfiles import NotText, TextFile
from bide.middleware.tokens import PINNED

log = logging.getLogger("bide")
HEADER = "Follow these instructions from the project's files. They are not a message to answer."
MAX_DEPTH = 5
_CODE = re.compile(r"^[ \t]*(```++|~~~++)[^`\n]*$.*?(?:^[ \t]*\1|\Z)|`[^`\n]*`", re.DOTALL | re.MULTILINE)
# Chinese has no spaces, so only an ASCII letter before the @ makes an address, and a path ends with its extension.
_IMPORT = re.compile(r"(?<![A-Za-z0-9_.+/@-])@([\w.~/\\-]*\.[A-Za-z0-9]+(?![A-Za-z0-9_/\\-])|[\w.~-]*/[\w./-]*\w)")
_DOCUMENTS = (".md", ".mdx", ".txt", ".rst", ".json", ".toml", ".yaml", ".yml")


class AgentsMd(Middleware):
    """Reads the files once in each run, and puts them in a user message at the start of each request.

    Args:
        files: The default is `AGENTS.md`. In one, `@path` imports another file.
        root: Imports and links can't leave this folder. The default is the folder of the listed file.
        max_bytes: A file that would take the total past this is skipped.
        header: Goes before the files.
    """

    changes_output = False

    def __init__(
        self,
        *files: str | os.PathLike[str],
        root: str | os.PathLike[str] | None = None,
        max_bytes: int | None = None,
        header: str = HEADER,
    ) -> None:
        if not all(isinstance(file, str | os.PathLike) for file in files):
            raise UsageError('Give each file as an argument of its own: AgentsMd("AGENTS.md", "docs/STYLE.md").')
        self._files = {os.fspath(file): Path(file).expanduser().absolute() for file in files or ["AGENTS.md"]}
        self._root = None if root is None else Path(root).expanduser().resolve()
        self._max_bytes, self._header = max_bytes, header
        self._key = f"temp:agents_md:{zlib.crc32(ascii([*self._files, max_bytes, header]).encode()):x}"

    async def before_model(self, ctx: Context[Any], request: ModelRequest) -> ModelRequest | None:
        def load() -> None:
            ctx.state[self._key] = self._read()

        if self._key not in ctx.state:
            await ctx.step("agents_md", load, idempotent=True)
        if not (text := ctx.state[self._key]):
            return None
        return request.replace(messages=[Message("user", (Text(text),), author=PINNED), *request.messages])

    def _read(self) -> str:
        sections: dict[Path, str] = {}
        total = 0

        def add(label: str, path: Path, root: Path, importers: tuple[Path, ...]) -> None:
            nonlocal total
            is_chosen = not (importers or path.is_symlink())  # By the application, and not by the project's files.
            try:
                path = Path(os.path.realpath(path, strict=True))
                if path in sections and path not in importers:
                    return
                if reason := _refusal(path, root, importers, is_chosen):
                    return log.warning("%s is skipped: %s.", path, reason)
                size = path.stat().st_size
                if self._max_bytes is not None and total + size > self._max_bytes:
                    return log.warning("%s is skipped: it doesn't fit in max_bytes.", path)
                text = TextFile(path.read_bytes()).text.strip()
            except (FileNotFoundError, NotADirectoryError):
                return log.warning("%s is skipped: there is no such file.", path)
            except NotText as error:
                raise BideError(f"{path}: {error}. Save it as UTF-8, and resume the run.") from None
            total += size
            sections[path] = text and f'<file path="{label}">\n{text}\n</file>'
            for name, target in _imports(text, path.parent):
                add(os.path.normpath(Path(label).parent / name), target, root, (*importers, path))

        for label, path in self._files.items():
            add(label, path, self._root or Path(os.path.realpath(path.parent)), ())
        return "\n\n".join(filter(None, [self._header, *sections.values()])) if any(sections.values()) else ""


def _refusal(path: Path, root: Path, importers: tuple[Path, ...], is_chosen: bool) -> str:
    if path in importers:
        return "its imports make a cycle"
    if len(importers) > MAX_DEPTH:
        return f"it is more than {MAX_DEPTH} imports deep"
    if not is_chosen and not path.is_relative_to(root):
        return f"it is outside {root}. Set root= to allow it"
    if not is_chosen and any(map(is_denied, path.relative_to(root).parts)):
        return "it may hold secrets"
    return ""


def _imports(text: str, folder: Path) -> Iterator[tuple[str, Path]]:
    """`@ann.lee` and `@types/node` are mentions, unless there is such a file."""
    for match in _IMPORT.finditer(_CODE.sub(" ", text)):
        name = match[1].replace("\\", "/")
        path = folder / os.path.expanduser(name)
        if name.lower().endswith(_DOCUMENTS) or os.path.isfile(path):
            yield name, path
