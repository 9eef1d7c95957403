"""Many machines: runs as jobs on Procrastinate's queue, in the PostgreSQL that holds their journals."""

from bide.runner.following import Dispatcher
from bide.stores import Store


def dispatcher_for(store: Store) -> Dispatcher:
    raise NotImplementedError
