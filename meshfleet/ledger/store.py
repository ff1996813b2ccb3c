"""Reading the store, and changing it inside a transaction."""

import contextlib
import functools
import hashlib
import sqlite3
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec

from meshfleet.model.errors import InvalidRequest, NotFound
from meshfleet.model.records import Agent, Fleet, now
from meshfleet.model.states import Status

T = TypeVar("T")

encode = msgspec.json.Encoder().encode
_decoder: Callable[[Any], msgspec.json.Decoder[Any]] = functools.cache(msgspec.json.Decoder)


class Store:
    """Committed state. A transaction never spans an `await`, so no reader can see half of one."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database

    def rows(self, sql: str, *values: object) -> sqlite3.Cursor:
        """Use the cursor up, or drop it, before the next `await`."""
        return self.database.execute(sql, values)

    def value(self, sql: str, *values: object) -> Any:
        """The first column of the first row, or None."""
        row = self.database.execute(sql, values).fetchone()
        return row and row[0]

    def column(self, sql: str, *values: object) -> list[Any]:
        return [row[0] for row in self.database.execute(sql, values)]

    def record(self, kind: type[T], sql: str, *values: object) -> T | None:
        data = self.value(sql, *values)
        return None if data is None else _decoder(kind).decode(data)

    def records(self, kind: type[T], sql: str, *values: object) -> Iterator[T]:
        decode = _decoder(kind).decode
        return (decode(row[0]) for row in self.database.execute(sql, values))

    def meta(self, key: str) -> Any:
        return self.value("SELECT value FROM meta WHERE key = ?", key)

    def fleet(self, fleet_id: str) -> Fleet:
        if fleet := self.record(Fleet, "SELECT data FROM fleets WHERE id = ?", fleet_id):
            return fleet
        raise NotFound(f"Fleet {fleet_id} not found")

    def agent(self, agent_id: str) -> Agent:
        if agent := self.record(Agent, "SELECT data FROM agents WHERE id = ?", agent_id):
            return agent
        raise NotFound(f'Agent "{agent_id}" not found')

    def agents(self, fleet_id: str) -> list[Agent]:
        return list(self.agents_from(Agent, fleet_id))

    def agents_from(self, kind: type[T], fleet_id: str, position: int = 0) -> Iterator[T]:
        """A fleet's agents in order, decoded only as far as they are read."""
        in_order = "SELECT data FROM agents WHERE fleet_id = ? AND position >= ? ORDER BY position"
        return self.records(kind, in_order, fleet_id, position)

    def status_counts(self, fleet_id: str) -> dict[Status, int]:
        return dict(
            self.rows("SELECT status, count(*) FROM agents WHERE fleet_id = ? GROUP BY status", fleet_id)
        )

    def lineage(self, fleet: Fleet) -> Iterator[Fleet]:
        """The fleet, then the fleet whose agent spawned it, and so on to the root."""
        yield fleet
        while fleet.parent_fleet_id:
            yield (fleet := self.fleet(fleet.parent_fleet_id))

    def children(self, fleet_id: str) -> list[Fleet]:
        return list(self.records(Fleet, "SELECT data FROM fleets WHERE parent_fleet_id = ?", fleet_id))


class Transaction(Store):
    """One change. Those who listen to its topics hear of it once it is on disk, and never otherwise.

    The topics are ("fleet", id) and ("agent", id) for a changed record, ("roster", fleet id) for an
    agent that needs an actor, ("endings", fleet id), ("timeout", fleet id), ("inbox", name), "fleets",
    "councils" and "roster"; and "events" and "messages", alone and with a fleet's id.
    """

    def __init__(self, database: sqlite3.Connection) -> None:
        self.database = database
        self.topics: set[Hashable] = set()
        self.now = now()

    def execute(self, sql: str, *values: object) -> int:
        """Returns how many rows changed."""
        return self.database.execute(sql, values).rowcount

    def execute_many(self, sql: str, rows: Iterable[Sequence[object]]) -> None:
        self.database.executemany(sql, rows)

    @contextlib.contextmanager
    def savepoint(self) -> Iterator[None]:
        """Undo the block's writes if it raises."""
        self.execute("SAVEPOINT part")
        try:
            yield
        except Exception:
            if self.database.in_transaction:  # a storage error may have undone everything
                self.execute("ROLLBACK TO part")
            raise
        finally:
            if self.database.in_transaction:
                self.execute("RELEASE part")

    def set_meta(self, key: str, value: object) -> None:
        self.execute("INSERT OR REPLACE INTO meta VALUES (?, ?)", key, value)

    def issue(self, table: str, count: int = 1) -> int:
        """The first of `count` new sequence numbers for `messages` or `events`."""
        issued: int = self.value("SELECT issued FROM counters WHERE name = ?", table)
        self.execute(
            "UPDATE counters SET issued = issued + ?, present = present + ? WHERE name = ?",
            count,
            count,
            table,
        )
        return issued + 1

    def put_fleet(self, fleet: Fleet) -> None:
        self.execute(
            "INSERT INTO fleets VALUES (?, ?, ?, ?, ?, ?, ?) "
            "ON CONFLICT (id) DO UPDATE SET status = excluded.status, data = excluded.data",
            *(fleet.id, fleet.created_at, fleet.status, fleet.name, fleet.cwd, fleet.parent_fleet_id),
            encode(fleet),
        )
        self.topics.add(("fleet", fleet.id))

    def put_agent(self, agent: Agent) -> None:
        self.execute(
            "INSERT INTO agents VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (id) "
            "DO UPDATE SET status = excluded.status, ended = excluded.ended, data = excluded.data",
            *(agent.id, agent.fleet_id, agent.position, agent.status, agent.name, agent.role, agent.ended),
            encode(agent),
        )
        self.topics.add(("agent", agent.id))

    def emit(self, event: str, fleet_id: str | None, **fields: object) -> int:
        """Add to the event log, and return the event's number. Never pass it an agent's or user's prose."""
        seq = self.issue("events")
        line = {"event": event, "timestamp": self.now, "seq": seq, "fleet_id": fleet_id, **fields}
        data = encode({name: value for name, value in line.items() if value is not None})
        self.execute("INSERT INTO events VALUES (?, ?, ?)", seq, fleet_id, data)
        self.topics.update(("events", ("events", fleet_id)))
        return seq

    def remember(self, key: str, request: object, reply: object) -> None:
        self.execute(
            "INSERT INTO replies VALUES (?, ?, ?, ?)", key, _digest(request), self.now, encode(reply)
        )

    def once(
        self, key: str | None, request: object, kind: type[T], change: Callable[["Transaction"], T]
    ) -> T:
        """Make a change, unless a call with this idempotency key has made it already."""
        if not key:
            return change(self)
        if (reply := recall(self, key, request, kind)) is None:
            self.remember(key, request, reply := change(self))
        return reply


def recall(store: Store, key: str, request: object, kind: type[T]) -> T | None:
    """What an earlier call with this idempotency key was told."""
    row = store.rows("SELECT request, data FROM replies WHERE key = ?", key).fetchone()
    if row and row[0] != _digest(request):
        raise InvalidRequest("That idempotency_key was used for a different request. Use a new key for each.")
    return _decoder(kind).decode(row[1]) if row else None


def _digest(request: object) -> bytes:
    return hashlib.blake2b(encode(request), digest_size=16).digest()
