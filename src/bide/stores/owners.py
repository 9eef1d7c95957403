"""Which owners are alive on this machine.

Each owner locks one byte, at its own number, of an empty file. The system drops the lock the moment its process
dies, a forked child doesn't inherit it, and it works across containers that share the folder.
"""

import os
import sys
import threading
from pathlib import Path

if sys.platform == "win32":
    import msvcrt

    def _lock(file: int, byte: int, exclusive: bool) -> None:
        os.lseek(file, byte, os.SEEK_SET)
        msvcrt.locking(file, msvcrt.LK_NBLCK, 1)

    def _unlock(file: int, byte: int) -> None:
        os.lseek(file, byte, os.SEEK_SET)
        msvcrt.locking(file, msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    def _lock(file: int, byte: int, exclusive: bool) -> None:
        fcntl.lockf(file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB, 1, byte)

    def _unlock(file: int, byte: int) -> None:
        fcntl.lockf(file, fcntl.LOCK_UN, 1, byte)


# Closing any descriptor of a file drops all of the process's locks on it, so the process has one for each file.
_open: dict[Path, tuple[int, set[int]]] = {}
_guard = threading.Lock()


def hold(path: Path, owner: int) -> None:
    with _guard:
        file, owners = _file(path)
        try:
            _lock(file, owner, exclusive=True)
            owners.add(owner)
        finally:
            _close_if_idle(path)


def release(path: Path, owner: int) -> None:
    with _guard:
        if path in _open and owner in _open[path][1]:
            _open[path][1].remove(owner)
            _unlock(_open[path][0], owner)
            _close_if_idle(path)


def is_alive(path: Path, owner: int) -> bool:
    with _guard:
        file, owners = _file(path)
        try:
            if owner in owners:
                return True
            _lock(file, owner, exclusive=False)
            _unlock(file, owner)
        except (BlockingIOError, PermissionError):
            return True
        finally:
            _close_if_idle(path)
        return False


def _file(path: Path) -> tuple[int, set[int]]:
    if path not in _open:
        _open[path] = os.open(path, os.O_RDWR | os.O_CREAT, 0o600), set()
    return _open[path]


def _close_if_idle(path: Path) -> None:
    if not _open[path][1]:
        os.close(_open.pop(path)[0])


def _forget_parent() -> None:
    global _guard
    _guard = threading.Lock()
    while _open:
        os.close(_open.popitem()[1][0])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_parent)
