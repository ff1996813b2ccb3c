"""The routing index of one daemon, and how it follows the ledger.

A writer only notes which agent to look at again. The next search reads what was committed, so a
failed transaction leaves no trace, and a daemon that never routes never builds an index.
"""

from contextlib import ExitStack

import trio

from meshfleet.fleets.mesh import Mesh
from meshfleet.ledger.store import Transaction, encode
from meshfleet.model.records import now
from meshfleet.model.roster import Capability
from meshfleet.model.settings import Settings
from meshfleet.routing.bitsets import slots
from meshfleet.routing.index import Index, Profile
from meshfleet.routing.ranking import Match, rank
from meshfleet.routing.semantic import likeness
from meshfleet.routing.vocabulary import load_vocabulary

KEPT = 10_000  # the newest capabilities, besides those of running fleets and of a fleet that is named
RECENT_MS = 3_600_000
RECENT_FLEETS = 100


def put_capability(tx: Transaction, capability: Capability) -> None:
    """The roster finds a new one by itself. After replacing one, call `Roster.touch`."""
    tx.execute(
        "INSERT INTO capabilities VALUES (?, ?, ?) "
        "ON CONFLICT (agent_id) DO UPDATE SET fleet_id = excluded.fleet_id, data = excluded.data",
        *(capability.agent_id, capability.fleet_id, encode(capability)),
    )


def count_outcome(tx: Transaction, agent_id: str, key: str, *, success: bool) -> None:
    tx.execute(
        "INSERT INTO outcomes VALUES (?1, ?2, ?3, ?4) ON CONFLICT (agent_id, capability_key) "
        "DO UPDATE SET successes = successes + ?3, failures = failures + ?4",
        *(agent_id, key.strip().casefold(), success, not success),
    )


class Roster:
    def __init__(self, mesh: Mesh) -> None:
        self._store = mesh.store
        self._listening = ExitStack()  # for as long as the daemon lives
        self._rewritten = self._listening.enter_context(mesh.ledger.listen("roster"))
        self._reset()

    def _reset(self) -> None:
        self._index = Index()
        self._stale: set[str] = set()
        self._whole: set[str] = set()  # fleets whose every capability has been asked for
        self._newest: int | None = None  # the last row that was seen
        self._seen: object = None
        self._fleets_seen: object = None
        self._running = self._recent = frozenset[str]()
        self._limit = 2 * KEPT

    def touch(self, agent_id: str) -> None:
        """Call it inside the transaction that changes the agent's capability or outcomes."""
        if self._newest is not None:
            self._stale.add(agent_id)

    async def route(
        self, task: str, top_n: int, fleet_id: str | None, settings: Settings, cwd: str
    ) -> list[Match]:
        vocabulary = load_vocabulary(settings.taxonomy, settings.synonyms, cwd)
        await self._catch_up(fleet_id)
        index = self._index
        for fleets in [frozenset([fleet_id])] if fleet_id else [self._recent, None]:
            similar = (
                await likeness(task, _texts(index, _members(index, fleets))) if settings.semantic else {}
            )
            among, ended = _members(index, fleets), index.everyone ^ _members(index, self._running)
            matches = rank(index, task, vocabulary, top_n, among=among, ended=ended, similar=similar)
            if matches or among == index.everyone:
                break
        return matches

    def is_running(self, fleet_id: str) -> bool:
        return fleet_id in self._running

    async def _catch_up(self, fleet_id: str | None) -> None:
        while True:
            self._look(fleet_id)
            if not self._stale:
                return
            for _ in range(min(len(self._stale), 100)):
                self._read(self._stale.pop())
            if self._stale:
                await trio.lowlevel.checkpoint()

    def _look(self, fleet_id: str | None) -> None:
        """Note what has to be read."""
        store = self._store
        if self._rewritten.drain() or len(self._index.entries) > self._limit:
            self._reset()
        minute = now() // 60_000
        state = store.database.total_changes, minute, fleet_id
        if state == self._seen:
            return
        self._seen = state
        self._running = frozenset(store.column("SELECT id FROM fleets WHERE status = 'running'"))
        fleets = self._running, store.value("SELECT max(rowid) FROM fleets"), minute
        if fleets != self._fleets_seen:
            self._fleets_seen, self._recent = fleets, self._running | self._lately_ended()

        added = "SELECT rowid, agent_id FROM capabilities WHERE rowid > ? ORDER BY rowid DESC LIMIT ?"
        rows = store.rows(added, self._newest or 0, KEPT).fetchall()
        self._newest = rows[0][0] if rows else self._newest or 0
        self._stale.update(agent_id for _, agent_id in rows)
        if len(rows) == KEPT:
            self._whole.clear()
        for wanted in (self._running | {fleet_id or ""}) - self._whole:
            self._whole.add(wanted)
            self._stale.update(store.column("SELECT agent_id FROM capabilities WHERE fleet_id = ?", wanted))
        needed = _members(self._index, self._running | {fleet_id or ""}).bit_count() + len(self._stale)
        self._limit = max(self._limit, needed + 2 * KEPT)

    def _lately_ended(self) -> set[str]:
        return set(
            self._store.column(
                "SELECT id FROM (SELECT id, data FROM fleets ORDER BY created_at DESC LIMIT ?) "
                "WHERE json_extract(CAST(data AS TEXT), '$.completed_at') > ?",
                *(RECENT_FLEETS, now() - RECENT_MS),
            )
        )

    def _read(self, agent_id: str) -> None:
        store = self._store
        if found := store.record(Capability, "SELECT data FROM capabilities WHERE agent_id = ?", agent_id):
            self._index.add(Profile(agent_id, found.fleet_id, found.role, found.skills))
            for row in store.rows("SELECT * FROM outcomes WHERE agent_id = ?", agent_id):
                self._index.set_outcomes(*row)


def _members(index: Index, fleets: frozenset[str] | None) -> int:
    return index.everyone if fleets is None else index.by_fleet.any_of(fleets)


def _texts(index: Index, among: int) -> list[str]:
    if among == index.everyone:
        return list(index.by_text.keys)
    return list(dict.fromkeys(index.entries[slot].profile.text for slot in slots(among)))
