"""Where runs are kept."""

import os

from bide.errors import UsageError
from bide.stores.base import Batch, FileInfo, Folder, RunInfo, Store, StoredRun, When
from bide.stores.memory import MemoryStore
from bide.stores.network import PostgresStore, RedisStore
from bide.stores.sqlite import SQLiteStore

__all__ = [
    "Batch",
    "FileInfo",
    "Folder",
    "MemoryStore",
    "PostgresStore",
    "RedisStore",
    "RunInfo",
    "SQLiteStore",
    "Store",
    "StoredRun",
    "When",
    "open_store",
]


def open_store(url: str | None = None) -> Store:
    """The store at `url`, else at `BIDE_STORE`, else `.bide/bide.db`. Nothing is created or connected to yet."""
    url = url or os.environ.get("BIDE_STORE") or "sqlite:///.bide/bide.db"
    if url == "memory":
        return MemoryStore()
    if str(url).startswith(("postgresql://", "postgres://")):
        return PostgresStore(url)
    if str(url).startswith(("redis://", "rediss://")):
        return RedisStore(url)
    scheme, _, path = str(url).partition(":///")
    if scheme == "sqlite" and path and path != ":memory:":
        return SQLiteStore(path)
    # The rest of a URL may hold a password.
    shown = f"{url.partition('://')[0]}://…" if "://" in str(url) else "…" if "password" in str(url) else url
    raise UsageError(
        f"Unknown store '{shown}'. Use 'memory', 'sqlite:///relative.db', 'sqlite:////absolute/path.db', "
        "'postgresql://…' or 'redis://…'."
    )
