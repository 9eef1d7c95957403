"""Where an agent's files are kept: in the run's state, or in a folder that it can't leave."""

import base64
import errno
import io
import os
import posixpath
import stat
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import IO, Any, Protocol

from bide import Context, UsageError

Enter = Callable[[str], bool]
DENIED = (".bide", ".env", ".env.*")


class Backend(Protocol):
    """A tree of files. Paths are relative to its root, as in `notes/a.txt`, and a failure is an `OSError`.

    The methods block, so call them from a sync tool or through `ctx.step`, which run in a thread.

    Attributes:
        external: Whether a write changes anything but `ctx.state`.
    """

    external: bool

    def open(self, ctx: Context[Any], path: str) -> IO[bytes]:
        """The file, for reading. It is seekable, and the caller closes it."""

    def write(self, ctx: Context[Any], path: str, data: bytes) -> None:
        """Create or replace the file at once, with any folders that it needs."""

    def walk(self, ctx: Context[Any], folder: str, enter: Enter = lambda folder: False) -> Iterator[str]:
        """What is in a folder and in each subfolder that `enter` accepts, relative to it. Folders end with `/`."""


class StateBackend:
    """Files in `ctx.state`, one to a key, so they are as durable as the run and never touch the disk.

    Args:
        prefix: Goes before each path. `"temp:file:"` keeps files for a run, and `"user:file:"` for a user.
    """

    external = False

    def __init__(self, prefix: str = "file:") -> None:
        self.prefix = prefix

    def open(self, ctx: Context[Any], path: str) -> IO[bytes]:
        if (value := ctx.state.get(self.prefix + _normal(path))) is None:
            raise _error(errno.ENOENT)
        return io.BytesIO(value.encode() if isinstance(value, str) else base64.b64decode(value["base64"]))

    def write(self, ctx: Context[Any], path: str, data: bytes) -> None:
        if path.endswith("/") or (key := self.prefix + _normal(path)) == self.prefix:
            raise _error(errno.EISDIR)
        if len(key) > 256 or not key.isprintable():
            raise OSError(errno.EINVAL, "The path is too long, or has a character that can't be printed")
        try:
            ctx.state[key] = data.decode()
        except UnicodeDecodeError:
            ctx.state[key] = {"base64": base64.b64encode(data).decode()}

    def walk(self, ctx: Context[Any], folder: str, enter: Enter = lambda folder: False) -> Iterator[str]:
        folder = _normal(folder)
        start = self.prefix + f"{folder}/".lstrip("/")
        paths = [key.removeprefix(start) for key in ctx.state if key.startswith(start)]
        if folder and not paths:
            raise _error(errno.ENOTDIR if self.prefix + folder in ctx.state else errno.ENOENT)
        entered: dict[str, bool] = {}
        for path in sorted(paths):
            end = 0
            while (end := path.find("/", end + 1)) > 0:
                if (parent := path[: end + 1]) not in entered:
                    yield parent
                    entered[parent] = enter(parent)
                if not entered[parent]:
                    break
            else:
                yield path


class LocalBackend:
    """The files under `root`, on a POSIX system. No `..`, absolute path or symbolic link leads out of it.

    Args:
        root: A folder that exists.
        deny: Patterns of names that can't be listed, read or written, at any depth and in any case.
    """

    external = True

    def __init__(self, root: str | os.PathLike[str], *, deny: Sequence[str] = DENIED) -> None:
        self.root = Path(root).expanduser().resolve()
        if os.name != "posix":
            raise UsageError("LocalBackend needs Linux or macOS. On Windows, use WSL or a backend of your own.")
        if not self.root.is_dir():
            raise UsageError(f"{str(self.root)!r} is no folder. Create it, or check the path.")
        if isinstance(deny, str):
            raise UsageError(f"deny is a list of patterns, such as [{deny!r}].")
        self._deny = tuple(deny)

    def open(self, ctx: Context[Any], path: str) -> IO[bytes]:
        *folders, name = self._parts(path) or ["."]
        with self._folder(folders) as folder:
            _check_file(name, folder)
            return os.fdopen(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb")

    def write(self, ctx: Context[Any], path: str, data: bytes) -> None:
        if path.endswith("/"):
            raise _error(errno.EISDIR)
        *folders, name = self._parts(path) or ["."]
        with self._folder(folders, create=True) as folder:
            old = None
            with suppress(FileNotFoundError):
                old = _check_file(name, folder)
            # A rename would replace even a read-only file.
            if old and not (old.st_mode & 0o222 and os.access(name, os.W_OK, dir_fd=folder)):
                raise PermissionError(errno.EACCES, "The file is read-only")
            temporary = f".bide-{uuid.uuid4().hex}.tmp"
            descriptor = os.open(
                temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else 0o666, dir_fd=folder
            )
            try:
                with os.fdopen(descriptor, "wb") as file:
                    file.write(data)
                    file.flush()
                    if old:
                        with suppress(PermissionError):
                            os.fchown(descriptor, old.st_uid, old.st_gid)
                        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))
                    os.fsync(descriptor)
                os.replace(temporary, name, src_dir_fd=folder, dst_dir_fd=folder)
            except BaseException:
                os.unlink(temporary, dir_fd=folder)
                raise
            os.fsync(folder)

    def walk(self, ctx: Context[Any], folder: str, enter: Enter = lambda folder: False) -> Iterator[str]:
        start = self._parts(folder)
        pending = self._entries(start, "")
        while pending:
            path, is_real_folder = pending.pop()
            yield path
            if is_real_folder and enter(path):
                with suppress(OSError):  # It can't be read, or has just gone.
                    pending += self._entries([*start, *path.split("/")[:-1]], path)

    def _entries(self, parts: Sequence[str], prefix: str) -> list[tuple[str, bool]]:
        """Last first. A link to a folder is listed but not entered, since it may make a cycle."""
        found = []
        with self._folder(parts) as folder, os.scandir(folder) as entries:
            for entry in entries:
                with suppress(OSError):
                    if entry.is_symlink():
                        self._parts("/".join([*parts, entry.name]))
                    if not is_denied(entry.name, self._deny):
                        found.append((prefix + entry.name + "/" * entry.is_dir(), entry.is_dir(follow_symlinks=False)))
        return sorted(found, reverse=True)

    def _parts(self, path: str) -> Sequence[str]:
        """The real place that a path leads to, links followed, as names from the root."""
        try:
            given = self.root / ("" if path == "/" else path)
            parts = Path(os.path.realpath(given)).relative_to(self.root).parts
        except ValueError:
            raise _outside() from None
        if any(is_denied(name, self._deny) for name in (*parts, *given.parts[len(self.root.parts) :])):
            raise PermissionError(errno.EACCES, "This name is off limits")
        return parts

    @contextmanager
    def _folder(self, parts: Sequence[str], create: bool = False) -> Iterator[int]:
        """Opened name by name and through no link, so one that appears after the check leads nowhere."""
        folder = os.open(self.root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for name in parts:
                if create:
                    with suppress(FileExistsError):
                        os.mkdir(name, dir_fd=folder)
                folder, parent = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder), folder
                os.close(parent)
            yield folder
        finally:
            os.close(folder)


def is_denied(name: str, patterns: Sequence[str] = DENIED) -> bool:
    return any(fnmatchcase(name.lower(), pattern.lower()) for pattern in patterns)


def _check_file(name: str, folder: int) -> os.stat_result:
    status = os.stat(name, dir_fd=folder, follow_symlinks=False)
    if stat.S_ISDIR(status.st_mode):
        raise _error(errno.EISDIR)
    if not stat.S_ISREG(status.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file")
    # Closing a file drops all of this process's locks on it, which would lose an open SQLite store's commits.
    database = name.removesuffix("-wal").removesuffix("-shm").removesuffix("-owners")
    if os.access(f"{database}-shm", os.F_OK, dir_fd=folder):
        raise PermissionError(errno.EACCES, "The file belongs to a database that is in use")
    return status


def _normal(path: str) -> str:
    if (normal := posixpath.normpath(path.lstrip("/"))).partition("/")[0] == "..":
        raise _outside()
    return "" if normal == "." else normal


def _outside() -> OSError:
    return PermissionError(errno.EACCES, "It is outside the root folder. Use a relative path, such as notes/a.txt")


def _error(code: int) -> OSError:
    return OSError(code, os.strerror(code))
