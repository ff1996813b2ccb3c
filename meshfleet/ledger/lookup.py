"""Finding the fleet or agent that a caller means: by id, by name, or by the start of an id."""

from meshfleet.ledger.store import Store
from meshfleet.model.errors import InvalidRequest, NotFound
from meshfleet.model.records import Agent, Fleet

SHORTEST_PREFIX = 4
RECENT_FLEETS = 100  # how far back an agent's name is sought when no fleet is given


def find_fleet_id(store: Store, given: str) -> str:
    """A name means the newest fleet that has it."""
    found: str | None = (
        store.value("SELECT id FROM fleets WHERE id = ?", given)
        or store.value(
            "SELECT id FROM fleets WHERE name = ? ORDER BY created_at DESC, rowid DESC LIMIT 1", given
        )
        or _by_prefix(store, "fleets", given)
    )
    if found is None:
        raise NotFound(f"Fleet {given:.100} not found. list_fleets shows the ids and names.")
    return found


def find_fleet(store: Store, given: str) -> Fleet:
    return store.fleet(find_fleet_id(store, given))


def find_agent_id(store: Store, given: str, fleet_id: str | None) -> str | None:
    """A name or role is sought in the fleet, or with no fleet, in the newest that has it."""
    if store.value("SELECT 1 FROM agents WHERE id = ?", given):
        return given
    recent = "SELECT id FROM fleets ORDER BY created_at DESC, rowid DESC LIMIT ?"
    for fleet in [fleet_id] if fleet_id else store.column(recent, RECENT_FLEETS):
        for column in ("name", "role"):
            named = store.column(f"SELECT id FROM agents WHERE fleet_id = ? AND {column} = ?", fleet, given)
            if named:
                return _only(named, given)
    return _by_prefix(store, "agents", given)


def find_agent(store: Store, given: str, fleet_id: str | None = None) -> Agent:
    if agent_id := find_agent_id(store, given, fleet_id):
        return store.agent(agent_id)
    raise NotFound(f'Agent "{given:.100}" not found. fleet_status shows the ids and names.')


def _by_prefix(store: Store, table: str, given: str) -> str | None:
    if len(given) < SHORTEST_PREFIX:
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
