"""Finding the fleet or agent that a caller means: by id, by name, or by the start of an id.

Names repeat from one project to the next, so those of the caller's directory come first.
"""

from collections.abc import Iterable, Iterator

from meshfleet.ledger.store import Store
from meshfleet.model.errors import InvalidRequest, NotFound
from meshfleet.model.records import Agent

SHORTEST_PREFIX = 4
# In a long history any four hex digits start some id, so a typo such as "face" would reach a stranger.
SHORTEST_FOREIGN_PREFIX = 8
RECENT_FLEETS = 100  # how far back an agent's name is sought when no fleet is given

_NEWEST = "ORDER BY created_at DESC, rowid DESC LIMIT"


def find_fleet_id(store: Store, given: str, cwd: str) -> str:
    found: str | None = (
        store.value("SELECT id FROM fleets WHERE id = ?", given)
        or store.value(f"SELECT id FROM fleets WHERE name = ? AND +cwd = ? {_NEWEST} 1", given, cwd)
        or store.value(f"SELECT id FROM fleets WHERE name = ? {_NEWEST} 1", given)
        or _by_prefix(store, "fleets", given, SHORTEST_PREFIX)
    )
    if found is None:
        raise NotFound(f"Fleet {given:.100} not found. list_fleets shows the ids and names.")
    return found


def recent_fleets(store: Store, cwd: str) -> Iterator[str]:
    yield from store.column(f"SELECT id FROM fleets WHERE cwd = ? {_NEWEST} ?", cwd, RECENT_FLEETS)
    yield from store.column(f"SELECT id FROM fleets {_NEWEST} ?", RECENT_FLEETS)


def find_agent_id(store: Store, given: str, fleets: Iterable[str]) -> str | None:
    """A name, a role or a short prefix is sought in these fleets, and the first that has it decides."""
    if store.value("SELECT 1 FROM agents WHERE id = ?", given):
        return given
    matches = ["name = ?2", "role = ?2"]
    if len(given) >= SHORTEST_PREFIX:
        matches.append("substr(id, 1, length(?2)) = ?2")
    for fleet in fleets:
        for match in matches:
            if found := store.column(f"SELECT id FROM agents WHERE fleet_id = ?1 AND {match}", fleet, given):
                return _only(found, given)
    return _by_prefix(store, "agents", given, SHORTEST_FOREIGN_PREFIX)


def find_agent(store: Store, given: str, fleets: Iterable[str]) -> Agent:
    if agent_id := find_agent_id(store, given, fleets):
        return store.agent(agent_id)
    raise NotFound(f'Agent "{given:.100}" not found. fleet_status shows the ids and names.')


def _by_prefix(store: Store, table: str, given: str, shortest: int) -> str | None:
    if len(given) < shortest:
        return None
    matches = store.column(
        f"SELECT id FROM {table} WHERE id >= ? AND id < ? LIMIT 10", given, given + "\uffff"
    )
    return _only(matches, given) if matches else None


def _only(matches: list[str], given: str) -> str:
    if len(matches) > 1:
        raise InvalidRequest(
            f'"{given}" could be any of {", ".join(matches[:10])}. Use a name or a whole id.'
        )
    return matches[0]
