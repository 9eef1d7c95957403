"""Many machines: runs as jobs on Procrastinate's queue, in the PostgreSQL that holds their journals."""

from bide.runner.following import Dispatcher
from bide.stores import Store
from bide.worker.worker import CONCURRENCY, DRAIN_SECONDS, Worker, queue_for

__all__ = ["CONCURRENCY", "DRAIN_SECONDS", "Worker", "dispatcher_for"]


def dispatcher_for(store: Store) -> Dispatcher:
    """What a remote runner hands its runs to. It connects at its first use."""
    return queue_for(store)
