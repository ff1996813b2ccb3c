"""A view of the ledger for long reads, in another thread or process than the writer's."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from meshfleet.ledger.store import Store
from meshfleet.model.home import Home


@contextlib.contextmanager
def frozen_store(home: Home) -> Iterator[Store]:
    """The store as it is at the first read. The writer goes on meanwhile."""
    address = f"{Path(home.ledger).as_uri()}?mode=ro"
    with contextlib.closing(sqlite3.connect(address, uri=True, isolation_level=None)) as database:
        database.execute("BEGIN")
        yield Store(database)
