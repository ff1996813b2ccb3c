"""The single writer: the only code that commits."""

import contextlib
import logging
import sqlite3
from collections.abc import AsyncIterator, Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, cast

import trio

from meshfleet.actors.mailbox import Mailbox, Switchboard
from meshfleet.actors.supervisor import background
from meshfleet.ledger.schema import open_database
from meshfleet.ledger.store import Store, Transaction
from meshfleet.model.errors import StorageError

T = TypeVar("T")

log = logging.getLogger(__name__)

MAX_WAITING = 4096


@dataclass(slots=True)
class _Change(Generic[T]):
    apply: Callable[[Transaction], T]
    done: trio.Event = field(default_factory=trio.Event)
    result: T | None = None
    error: Exception | None = None


class Ledger(Switchboard):
    """Read through `store`, change through `write`, and hear of changes through `listen`."""

    def __init__(self, database: sqlite3.Connection) -> None:
        super().__init__()
        self.store = Store(database)
        self.trouble: str | None = None  # why the last commit failed
        self._database = database
        self._mailbox = Mailbox[_Change[Any]](MAX_WAITING)

    async def write(self, apply: Callable[[Transaction], T]) -> T:
        """Run `apply` alone on the latest state, and return its result once its writes are on disk.

        If it raises, nothing of it is kept and the exception is the caller's. If the caller is
        cancelled, the change is made either whole or not at all.
        """
        change = _Change(apply)
        await self._mailbox.send(change)
        await change.done.wait()
        if change.error:
            raise change.error
        return cast(T, change.result)

    def write_soon(self, apply: Callable[[Transaction], object]) -> None:
        """For a change that nobody waits for, and whose loss does no harm."""
        self._mailbox.offer(_Change(apply))

    async def run(self) -> None:
        while True:
            batch = await self._mailbox.receive_all()
            for topic in self._commit(batch):
                self.announce(topic)
            for change in batch:
                change.done.set()

    def _commit(self, batch: list[_Change[Any]]) -> set[Hashable]:
        # This blocks the event loop for one fsync. Requests that arrive meanwhile form the next batch.
        topics: set[Hashable] = set()
        before = self._database.total_changes
        try:
            self._database.execute("BEGIN IMMEDIATE")
            for change in batch:
                topics |= self._apply(change, alone=len(batch) == 1)
            if self._database.in_transaction:
                self._database.execute("COMMIT")
                self.trouble = self.trouble if self._database.total_changes == before else None
        except sqlite3.Error as error:
            if not self.trouble:
                log.error("the ledger cannot be written: %s", error)
            self.trouble = str(error)
            self._fail(batch)
            return {"trouble"}
        return topics

    def _fail(self, batch: list[_Change[Any]]) -> None:
        """Fail each change that needs to write. A repeat of one that is stored must still be told so."""
        with contextlib.suppress(sqlite3.Error):
            self._database.rollback()
        self._database.execute("PRAGMA query_only = ON")
        for change in batch:
            try:
                change.result, change.error = change.apply(Transaction(self._database)), None
            except sqlite3.Error:
                change.error = StorageError(
                    f"The ledger could not be written ({self.trouble}), so nothing was changed."
                )
            except Exception as error:
                change.error = error
        self._database.execute("PRAGMA query_only = OFF")

    def _apply(self, change: _Change[Any], *, alone: bool) -> set[Hashable]:
        transaction = Transaction(self._database)
        try:
            # A savepoint copies every page that is touched, and a lone change needs none.
            with contextlib.nullcontext() if alone else transaction.savepoint():
                change.result = change.apply(transaction)
        except sqlite3.OperationalError:
            raise  # the storage failed, and not this change
        except Exception as error:
            change.error = error
            if alone:
                self._database.rollback()
            return set()
        return transaction.topics


@contextlib.asynccontextmanager
async def open_ledger(path: str) -> AsyncIterator[Ledger]:
    with contextlib.closing(open_database(path)) as database:
        ledger = Ledger(database)
        async with background() as nursery:
            nursery.start_soon(ledger.run)
            yield ledger
