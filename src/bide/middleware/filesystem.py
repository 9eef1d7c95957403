"""Tools that list, search, read and change files."""

import io
import posixpath
import re
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count, islice
from typing import IO, Annotated, Any, Literal

from pydantic import Field

from bide import Context, Image, Middleware, Tool, ToolError, UsageError, tool
from bide.middleware.backends import Backend, StateBackend
from bide.middleware.searching import BadPattern, Glob, matching_lines
from bide.middleware.textfiles import NotText, TextFile, open_text, with_newlines

FromOne = Annotated[int, Field(ge=1, le=10**9)]
FromZero = Annotated[int, Field(ge=0, le=10**9)]
MAX_PDF_PAGES = 20
MAX_IMAGE_BYTES = 3_750_000  # The strictest provider takes 5 MB of base64, and one refusal spoils a conversation.
_BATCH_CHARS = 4_000_000
_EXTENSIONS = {
    "c": "c,h",
    "cpp": "cpp,cc,cxx,hpp,hh,h",
    "csharp": "cs",
    "js": "js,jsx,mjs,cjs",
    "javascript": "js,jsx,mjs,cjs",
    "kotlin": "kt,kts",
    "markdown": "md,mdx",
    "py": "py,pyi",
    "python": "py,pyi",
    "ruby": "rb",
    "rust": "rs",
    "ts": "ts,tsx",
    "typescript": "ts,tsx",
    "yaml": "yaml,yml",
}
TEXTS = {
    "failed": "{path}: {reason}.",
    "not_text": "{path} is not Unicode text: {reason}. It was left as it is.",
    "too_large": "{path} is too large for this: the limit is {limit} bytes.",
    "bad_pattern": "The pattern is not valid: {reason}.",
    "timed_out": "[Stopped after {seconds:g} seconds. Ask for less, or use a simpler pattern.]",
    "more": "[There is more. Go on with offset={offset}.]",
    "too_many": "[Only the first {count} are shown. Use a narrower path or pattern.]",
    "empty_folder": "The folder is empty.",
    "no_files": "No files found.",
    "no_matches": "No matches found.",
    "unsearched": "[Too large or unreadable, so not searched ({count}): {paths}]",
    "not_unicode": "[Not valid UTF-8, so only ASCII text can match ({count}): {paths}]",
    "empty_file": "The file is empty.",
    "past_end": "The file has only {count} lines.",
    "long_line": " [The line goes on. Read it with offset={offset}, limit=1, column={column}.]",
    "undecodable": "[\ufffd may stand for bytes that are not valid UTF-8.]",
    "no_images": "{path} is an image, and reading images is turned off.",
    "no_pdf": "Reading a PDF needs the extra `pdf`: pip install 'bide[pdf]'.",
    "bad_pdf": "{path} can't be read as a PDF: {reason}",
    "bad_pages": "{path} has {count} pages. Ask for up to {limit} of them, as in pages='1-{last}'.",
    "page": "[Page {page} of {count}]",
    "blank_page": "[It has no text. It may be a scan.]",
    "wrote": "Wrote {path}.",
    "edited": "Replaced {count} in {path}.",
    "old_empty": "old_string is empty. To create a file, write it.",
    "old_absent": "old_string is not in {path}. Read the file, and copy the text exactly, without line numbers.",
    "old_repeated": "old_string is in {path} {count} times. Add text around it, or set replace_all.",
}


class Filesystem(Middleware):
    """Adds `ls`, `read_file`, `write_file`, `edit_file`, `glob` and `grep`.

    Args:
        backend: Where the files are. The default is a `StateBackend`.
        confirm: Whether a write needs approval, or a predicate as for a tool. By default, if the backend is external.
        overrides: By a tool's name: options such as `{"name": "cat"}`, another tool, or None to turn it off.
        images: Whether `read_file` shows images, which needs a model with vision.
        skip: Names of folders that searches don't enter, unless they start there.
        max_chars: The most that one call returns.
        max_line_chars: Longer lines are cut, unless one is read alone.
        max_file_bytes: Larger files can be read in parts, but not searched or changed.
        timeout: Seconds for a search or a read.
        texts: Replace those in `TEXTS`.
    """

    changes_output = False

    def __init__(
        self,
        backend: Backend | None = None,
        *,
        confirm: bool | Callable[..., Any] | None = None,
        overrides: Mapping[str, Mapping[str, Any] | Tool | Callable[..., Any] | None] = {},
        images: bool = False,
        skip: Collection[str] = (".git", ".venv", "__pycache__", "node_modules"),
        max_chars: int = 40_000,
        max_line_chars: int = 2000,
        max_file_bytes: int = 20_000_000,
        timeout: float = 10,
        texts: Mapping[str, str] = {},
    ) -> None:
        self.backend = backend = StateBackend() if backend is None else backend
        if not hasattr(backend, "external"):
            raise UsageError(f"{backend!r} is no backend. For a folder, use Filesystem(LocalBackend(folder)).")
        if min(max_chars, max_line_chars, max_file_bytes, timeout) <= 0:
            raise UsageError("The limits of a Filesystem must be above 0.")
        self._images, self._skip, self._timeout, self._texts = images, skip, timeout, TEXTS | dict(texts)
        self._max_chars, self._max_line_chars, self._max_file_bytes = max_chars, max_line_chars, max_file_bytes
        self._writing = threading.Lock()  # The calls of one reply run at once, and may edit one file.
        confirm = backend.external if confirm is None else confirm
        own: list[Tool] = [
            tool(self.ls, idempotent=True),
            tool(self.read_file, idempotent=True),
            tool(self.write_file, confirm=confirm, idempotent=True),
            tool(self.edit_file, confirm=confirm, idempotent=not backend.external),
            tool(self.glob, idempotent=True),
            tool(self.grep, idempotent=True),
        ]
        if unknown := (set(overrides) - {each.name for each in own}) | (set(texts) - set(TEXTS)):
            raise UsageError(f"A Filesystem has no tool or text named {min(unknown)!r}.")
        chosen = [(each, overrides.get(each.name, {})) for each in own]
        self.tools = [tool(each, **new) if isinstance(new, Mapping) else new for each, new in chosen if new is not None]

    def ls(self, ctx: Context[Any], path: str = ".") -> str:
        """List a folder. The names of folders end with a slash.

        Args:
            path: Relative to the root folder, like every path.
        """
        with self._explaining(path):
            return self._listing(self.backend.walk(ctx, path), "too_many") or self._say("empty_folder")

    def read_file(
        self,
        ctx: Context[Any],
        file_path: str,
        offset: FromOne = 1,
        limit: FromOne = 2000,
        column: FromOne = 1,
        pages: str = "",
    ) -> str | Image:
        """Read a file. Each line comes after its number and a tab, which are not in the file.

        Args:
            file_path: Relative to the root folder.
            offset: The first line.
            limit: How many lines.
            column: Where to start in the first line.
            pages: Of a PDF, such as "3" or "1-20".
        """
        deadline = time.monotonic() + self._timeout
        with self._explaining(file_path), self.backend.open(ctx, file_path) as file:
            head = file.read(16)
            file.seek(0)
            if re.match(rb"(?s)\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP", head):
                if not self._images:
                    raise self._error("no_images", path=file_path)
                data = self._whole(file, file_path, MAX_IMAGE_BYTES)
                return Image.from_bytes(data, name=posixpath.basename(file_path))
            is_pdf = head.startswith(b"%PDF-")
            with io.StringIO(self._pdf_text(file, file_path, pages, deadline)) if is_pdf else open_text(file) as text:
                width = self._max_chars if limit == 1 else min(self._max_line_chars, self._max_chars)
                lines = self._numbered(text, offset, column, width, deadline)
                shown = self._listing(lines, "more", limit, offset) or self._say("empty_file")
        return f"{shown}\n{self._say('undecodable')}" if "\ufffd" in shown else shown

    def write_file(self, ctx: Context[Any], file_path: str, content: str) -> str:
        """Create a text file, or replace all of one.

        Args:
            file_path: Relative to the root folder. Missing folders are created.
        """
        with self._explaining(file_path), self._writing:
            try:
                old = self._load(ctx, file_path)
            except FileNotFoundError:
                old = TextFile(b"")
            self.backend.write(ctx, file_path, old.rewritten(content))
        return self._say("wrote", path=file_path)

    def edit_file(
        self, ctx: Context[Any], file_path: str, old_string: str, new_string: str, replace_all: bool = False
    ) -> str:
        """Replace exact text in a file.

        Args:
            old_string: It must be in the file just once, unless replace_all is set.
        """
        if not (old := with_newlines(old_string)):
            raise self._error("old_empty")
        with self._explaining(file_path), self._writing:
            file = self._load(ctx, file_path)
            if not (found := file.text.count(old)):
                raise self._error("old_absent", path=file_path)
            if not replace_all and file.text.find(old, file.text.find(old) + 1) >= 0:  # Two may overlap.
                raise self._error("old_repeated", path=file_path, count=max(found, 2))
            if len(file.text) + found * (len(new_string) - len(old)) > self._max_file_bytes:
                raise self._error("too_large", path=file_path, limit=self._max_file_bytes)
            self.backend.write(ctx, file_path, file.replaced(old, with_newlines(new_string)))
        return self._say("edited", path=file_path, count=found)

    def glob(self, ctx: Context[Any], pattern: str, path: str = ".") -> str:
        """Find files by name.

        Args:
            pattern: Such as "*.md", or "src/**/*.{js,ts}" for any depth.
            path: The folder to search.
        """
        with self._explaining(posixpath.join(path, pattern).removeprefix("./")):
            found = self._files(ctx, path, pattern, time.monotonic() + self._timeout)
            return self._listing(found, "too_many") or self._say("no_files")

    def grep(
        self,
        ctx: Context[Any],
        pattern: str,
        path: str = ".",
        glob: str = "",
        type: str = "",
        output_mode: Literal["files_with_matches", "content", "count"] = "files_with_matches",
        ignore_case: bool = False,
        multiline: bool = False,
        context: FromZero = 0,
        head_limit: FromZero = 0,
        offset: FromZero = 0,
    ) -> str:
        """Search the text of files.

        Args:
            pattern: A Python regular expression.
            path: A folder or a file.
            glob: Only files such as "*.py" or "src/**/*.ts".
            type: Only files of a type or extension, such as "py".
            output_mode: "content" gives the lines, and "count" how many match in each file.
            multiline: Lets a match span lines, with "." matching line ends too.
            context: Lines to show before and after each match.
            head_limit: The most lines of output, or 0 for all.
            offset: Lines of output to skip.
        """
        deadline = time.monotonic() + self._timeout
        flags = re.IGNORECASE * ignore_case | (re.DOTALL | re.MULTILINE) * multiline
        type = type.lower().lstrip("*.")
        endings = tuple(f".{each}" for each in _EXTENSIONS.get(type, type).split(",")) if type else ""
        doubts: dict[str, list[str]] = {"unsearched": [], "not_unicode": []}

        def output() -> Iterator[str]:
            for batch in self._batches(ctx, (each for each in paths if each.lower().endswith(endings)), doubts):
                matches = matching_lines(pattern, flags, list(batch.values()), _time_left(deadline))
                for (name, text), found in zip(batch.items(), matches, strict=True):
                    if found and output_mode == "content":
                        yield from self._content(name, text, found, context)
                    elif found:
                        yield f"{name}:{len(found)}" if output_mode == "count" else name

        with self._explaining(path):
            paths: Iterable[str] = self._files(ctx, path, glob if "/" in glob else f"**/{glob or '*'}", deadline)
            try:
                next(self.backend.walk(ctx, path), None)
            except NotADirectoryError:
                paths = [path]
            shown = self._listing(islice(output(), offset, None), "more", head_limit, offset)
        notes = [self._say(why, count=len(each), paths=", ".join(each[:5])) for why, each in doubts.items() if each]
        return "\n".join([shown or self._say("no_matches"), *notes])

    def _files(self, ctx: Context[Any], path: str, pattern: str, deadline: float) -> Iterator[str]:
        """The pattern's leading folders join the path, so that the backend judges any `..` or `/` in them."""
        lead = re.split(r"[*?[{]", pattern, maxsplit=1)[0].rfind("/") + 1
        folder, glob = posixpath.join(path, pattern[:lead]), Glob(pattern[lead:])

        def enter(below: str) -> bool:
            return posixpath.basename(below[:-1]) not in self._skip and glob.may_match_below(below)

        try:
            for each in self.backend.walk(ctx, folder, enter):
                _time_left(deadline)
                if not each.endswith("/") and glob.matches(each):
                    yield posixpath.join(folder, each).removeprefix("./").removeprefix("./")
        except FileNotFoundError:
            if not lead:
                raise

    def _batches(
        self, ctx: Context[Any], paths: Iterable[str], doubts: dict[str, list[str]]
    ) -> Iterator[dict[str, str]]:
        batch: dict[str, str] = {}
        size = 0
        for path in paths:
            try:
                with self.backend.open(ctx, path) as file, open_text(file) as text:
                    self._check_size(file, path, self._max_file_bytes)
                    batch[path] = text.read()
            except NotText:
                continue
            except (OSError, ToolError):
                doubts["unsearched"].append(path)
                continue
            if "\ufffd" in batch[path]:
                doubts["not_unicode"].append(path)
            if (size := size + len(batch[path]) + 1000) > _BATCH_CHARS:  # Many small files take time too.
                yield batch
                batch, size = {}, 0
        yield batch

    def _content(self, path: str, text: str, found: dict[int, int], context: int) -> Iterator[str]:
        lines, width, done = text.removesuffix("\n").split("\n"), min(self._max_line_chars, self._max_chars), 0
        for match in found:
            for number in range(max(done, match - context), done := min(match + context + 1, len(lines))):
                line, mark = lines[number], ":" if number in found else "-"
                start = max(0, min(found.get(number, 0) - width // 2, len(line) - width))
                cut = "…" * (start > 0) + line[start : start + width] + "…" * (start + width < len(line))
                yield f"{path}{mark}{number + 1}{mark}{cut}"

    def _numbered(self, text: IO[str], offset: int, column: int, width: int, deadline: float) -> Iterator[str]:
        """A line is read in pieces, since it may be as long as the file."""
        for number in count(1):
            skip, kept, is_line = column - 1 if number == offset else 0, "", False
            while piece := text.readline(1 << 16):
                _time_left(deadline)
                is_line = True
                if number >= offset and len(kept) <= width:
                    kept += piece.removesuffix("\n")[skip:]
                    skip = max(0, skip - len(piece))
                if piece.endswith("\n"):
                    break
            if not is_line:
                if 1 < number <= offset:
                    raise self._error("past_end", count=number - 1)
                return
            if number >= offset:
                next_column = width + (column if number == offset else 1)
                rest = self._say("long_line", offset=number, column=next_column) if len(kept) > width else ""
                yield f"{number:6}\t{kept[:width]}{rest}"

    def _pdf_text(self, file: IO[bytes], path: str, pages: str, deadline: float) -> str:
        try:
            from pypdf import PdfReader
        except ImportError:
            raise self._error("no_pdf") from None
        self._check_size(file, path, self._max_file_bytes)
        try:
            every = PdfReader(file).pages
            span = re.fullmatch(r"(\d+)(?:-(\d+))?", pages.replace(" ", "") or f"1-{len(every)}")
            wanted = range(int(span[1]), min(int(span[2] or span[1]), len(every)) + 1) if span else range(0)
            if not (0 < len(wanted) <= MAX_PDF_PAGES and wanted[0]):
                last = min(len(every), MAX_PDF_PAGES)
                raise self._error("bad_pages", path=path, count=len(every), limit=MAX_PDF_PAGES, last=last)
            lines = []
            for page in wanted:
                _time_left(deadline)
                text = every[page - 1].extract_text().strip() or self._say("blank_page")
                lines += [self._say("page", page=page, count=len(every)), text]
        except (ToolError, TimeoutError):
            raise
        except Exception as error:  # A damaged file can raise nearly anything.
            raise self._error("bad_pdf", path=path, reason=error) from None
        return "\n".join(lines)

    def _listing(self, lines: Iterable[str], more: str, limit: int = 0, offset: int = 0) -> str:
        """As many lines as fit and come in time, and a note if those aren't all."""
        shown: list[str] = []
        size = 0
        try:
            for line in lines:
                if shown and ((size + len(line)) > self._max_chars or len(shown) == limit):
                    shown.append(self._say(more, count=len(shown), offset=offset + len(shown)))
                    break
                shown.append(line)
                size += len(line) + 1
        except TimeoutError:
            if not shown:
                raise
            shown.append(self._say("timed_out", seconds=self._timeout))
        return "\n".join(shown).encode(errors="replace").decode()  # A file's name may be any bytes.

    def _load(self, ctx: Context[Any], path: str) -> TextFile:
        with self.backend.open(ctx, path) as file:
            return TextFile(self._whole(file, path, self._max_file_bytes))

    def _whole(self, file: IO[bytes], path: str, limit: int) -> bytes:
        self._check_size(file, path, limit)
        return file.read()

    def _check_size(self, file: IO[bytes], path: str, limit: int) -> None:
        place = file.tell()
        if file.seek(0, io.SEEK_END) > limit:
            raise self._error("too_large", path=path, limit=limit)
        file.seek(place)

    @contextmanager
    def _explaining(self, path: str) -> Iterator[None]:
        """An `OSError`'s own message would show where the root is."""
        try:
            yield
        except TimeoutError:
            raise self._error("timed_out", seconds=self._timeout) from None
        except OSError as error:
            raise self._error("failed", path=path, reason=error.strerror or type(error).__name__) from None
        except NotText as error:
            raise self._error("not_text", path=path, reason=error) from None
        except BadPattern as error:
            raise self._error("bad_pattern", reason=error) from None

    def _say(self, key: str, **values: Any) -> str:
        return self._texts[key].format(**values)

    def _error(self, key: str, **values: Any) -> ToolError:
        return ToolError(self._say(key, **values))


def _time_left(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise TimeoutError
    return seconds
