"""Opening a SQLite store: its folder, its format version and its tables."""

import os
import sqlite3
import threading
import time
from contextlib import closing
from pathlib import Path

from bide.errors import StoreError
from bide.stores import owners

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"bide")
BUSY_SECONDS = 5.0
_REWRITER = 1 << 62 | 1 << 61  # No run has this owner.
# A journal or inbox row's id is its run's id in the high 32 bits and its position in the low ones, saving an index.
TABLES = (
    """CREATE TABLE runs (
        id INTEGER PRIMARY KEY, tenant TEXT NOT NULL, run_id TEXT, session_id TEXT NOT NULL, turn INTEGER NOT NULL,
        user_id TEXT, root TEXT NOT NULL, target TEXT, status TEXT NOT NULL, created REAL NOT NULL,
        owner INTEGER NOT NULL, stop TEXT, due REAL, inbox_size INTEGER NOT NULL DEFAULT 0)""",
    "CREATE UNIQUE INDEX runs_by_id ON runs (tenant, run_id)",
    "CREATE UNIQUE INDEX runs_by_session ON runs (tenant, session_id, turn)",
    "CREATE INDEX runs_by_status ON runs (status, tenant)",
    # Partial, so that a run pays only for what it uses.
    "CREATE INDEX runs_by_tenant ON runs (tenant) WHERE tenant != ''",
    "CREATE INDEX runs_by_user ON runs (tenant, user_id) WHERE user_id IS NOT NULL",
    "CREATE INDEX runs_by_due ON runs (due) WHERE due IS NOT NULL",
    "CREATE TABLE journal (id INTEGER PRIMARY KEY, records BLOB NOT NULL)",
    "CREATE TABLE inbox (id INTEGER PRIMARY KEY, message BLOB NOT NULL)",
    """CREATE TABLE shared (
        tenant TEXT, holder TEXT, key TEXT, value BLOB NOT NULL, PRIMARY KEY (tenant, holder, key)) WITHOUT ROWID""",
    """CREATE TABLE files (
        tenant TEXT NOT NULL, session_id TEXT NOT NULL, user_id TEXT NOT NULL, name TEXT NOT NULL,
        version INTEGER NOT NULL, key TEXT NOT NULL, media_type TEXT NOT NULL, padding BLOB, data BLOB NOT NULL,
        UNIQUE (tenant, session_id, user_id, name, version))""",
    "CREATE INDEX files_by_user ON files (tenant, user_id)",
)
_creating = threading.Lock()


def connect(path: Path) -> sqlite3.Connection:
    _create_file(path)
    connection = sqlite3.connect(path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False)
    try:
        connection.execute("PRAGMA synchronous = FULL")
        connection.execute("PRAGMA secure_delete = ON")
        if _is_empty(connection, path):
            _switch_to_wal(connection)
            connection.execute("BEGIN IMMEDIATE")
            if _is_empty(connection, path):  # Another process may have been faster.
                _create_tables(connection)
            connection.execute("COMMIT")
    except BaseException:
        connection.close()
        raise
    return connection


def connect_empty() -> sqlite3.Connection:
    """Stands in for a file that doesn't exist, so that reading creates nothing."""
    connection = sqlite3.connect(":memory:", isolation_level=None)
    _create_tables(connection)
    return connection


def _create_file(path: Path) -> None:
    # Only a file that is new may be opened beside SQLite: closing it drops this process's locks on it.
    with _creating:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))
        except FileExistsError:
            return
    if path.parent.name == ".bide":
        (path.parent / ".gitignore").write_text("*\n")


def _is_empty(connection: sqlite3.Connection, path: Path) -> bool:
    query = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
    application, version, tables = connection.execute(query).fetchone()
    if tables and application != APPLICATION_ID:
        raise StoreError(f"{path} is a SQLite file, but not a bide store. Give bide a file of its own.")
    if version > FORMAT:
        raise StoreError(f"The store {path} has format {version}, and this bide reads up to {FORMAT}. Upgrade bide.")
    return not tables


def _switch_to_wal(connection: sqlite3.Connection) -> None:
    # SQLite doesn't wait for this lock by itself.
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA auto_vacuum = FULL")
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.005)


def _create_tables(connection: sqlite3.Connection) -> None:
    for statement in (*TABLES, f"PRAGMA application_id = {APPLICATION_ID}", f"PRAGMA user_version = {FORMAT}"):
        connection.execute(statement)


def owners_of(path: Path) -> Path:
    return path.with_name(path.name + "-owners")


def begin(connection: sqlite3.Connection, path: Path) -> None:
    """Take the write lock. A big file takes long to rewrite, and that must not fail other processes' runs."""
    was_rewriting = False
    while True:
        try:
            connection.execute("BEGIN IMMEDIATE")
            return
        except sqlite3.OperationalError as error:
            rewriting = owners.is_alive(owners_of(path), _REWRITER)
            if error.sqlite_errorcode & 0xFF != sqlite3.SQLITE_BUSY or not (rewriting or was_rewriting):
                raise
            was_rewriting = rewriting


def scrub(connection: sqlite3.Connection, path: Path, *, rewrite: bool) -> None:
    """Remove what deleted rows leave behind.

    `secure_delete` zeroes a row where it lies, but not the copies that were left in a page's unused space when rows
    moved between pages. Only a `rewrite` drops those. The write-ahead log holds old pages, so it is cut to nothing.
    """
    if not rewrite:
        return _empty_log(connection, path)
    while True:
        try:
            owners.hold(owners_of(path), _REWRITER)
            break
        except (BlockingIOError, PermissionError):
            time.sleep(0.01)
    try:
        connection.execute("VACUUM")
        _empty_log(connection, path)
    finally:
        owners.release(owners_of(path), _REWRITER)


def _empty_log(connection: sqlite3.Connection, path: Path) -> None:
    deadline = time.monotonic() + BUSY_SECONDS
    # This waits for readers and writers by itself, but not for another checkpoint.
    while connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
        if time.monotonic() > deadline:
            raise StoreError(
                f"It is deleted, but its bytes stay in {path} while another program keeps reading that file. "
                "Delete it again when that program is done."
            )
        time.sleep(0.005)


def copy(source: Path, destination: Path) -> None:
    """A consistent copy of a store that may be in use."""
    if not source.exists():
        raise StoreError(f"There is no store at {source}.")
    try:
        os.close(os.open(destination, os.O_CREAT | os.O_EXCL, 0o600))
    except OSError as error:
        raise StoreError(f"Can't create {destination}: {error.strerror}. Choose another name.") from None
    try:
        with closing(connect(source)) as original, closing(sqlite3.connect(destination)) as duplicate:
            original.backup(duplicate)
    except BaseException as error:
        destination.unlink()
        raise explain(error, source) if isinstance(error, sqlite3.Error) else error from None


def explain(error: Exception, path: Path) -> StoreError:
    match getattr(error, "sqlite_errorcode", 0) & 0xFF:
        case sqlite3.SQLITE_BUSY | sqlite3.SQLITE_LOCKED:
            problem = "is locked by another program. Close that program, then try again"
        case sqlite3.SQLITE_CORRUPT | sqlite3.SQLITE_NOTADB:
            problem = "is corrupt, or is no SQLite file. Restore it from a backup, or choose another store"
        case sqlite3.SQLITE_FULL:
            problem = "can't grow because the disk is full. Free some space, then try again"
        case _:
            reason = getattr(error, "strerror", None) or error
            problem = f"can't be used ({reason}). Check its path, its permissions and the free space on its disk"
    return StoreError(f"The store {path} {problem}.")
