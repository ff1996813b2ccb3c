"""Who can be mailed, and under which names. A typo is an error, and never a new inbox."""

from collections.abc import Iterable

from meshfleet.ledger.lookup import find_agent_id
from meshfleet.ledger.store import Store
from meshfleet.model.errors import InvalidRequest, NotFound
from meshfleet.model.mail import ORCHESTRATOR

NAMED_IN_ERRORS = 30


def resolve(store: Store, given: str, fleet_id: str | None, otherwise: Iterable[str] = ()) -> str:
    """The id behind an id, a name, a unique role or `orchestrator`: in the fleet, or with none, in `otherwise`."""
    if len(given) == len(ORCHESTRATOR) and given.lower() == ORCHESTRATOR:
        if fleet_id is None:
            raise InvalidRequest("Each fleet has its own orchestrator. Pass fleet_id.")
        return store.fleet(fleet_id).parent_agent_id or ORCHESTRATOR
    known = "SELECT 1 FROM agents WHERE id = ?1 UNION ALL SELECT 1 FROM capabilities WHERE agent_id = ?1"
    if store.value(known, given):
        return given
    if agent_id := find_agent_id(store, given, [fleet_id] if fleet_id else otherwise):
        return agent_id
    raise NotFound(f'Agent "{given:.100}" not found. {_valid_names(store, fleet_id)}')


def inbox_of(agent_id: str, fleet_id: str | None) -> str:
    return f"{ORCHESTRATOR}:{fleet_id}" if agent_id == ORCHESTRATOR else agent_id


def members(store: Store, fleet_id: str) -> list[str]:
    """A fleet's agents in order, then those that only registered a capability in it."""
    spawned = store.column("SELECT id FROM agents WHERE fleet_id = ? ORDER BY position", fleet_id)
    return spawned + _registered_only(store, fleet_id)


def _registered_only(store: Store, fleet_id: str) -> list[str]:
    return store.column(
        "SELECT agent_id FROM capabilities WHERE fleet_id = ? "
        "AND NOT EXISTS (SELECT 1 FROM agents WHERE id = agent_id) ORDER BY rowid",
        fleet_id,
    )


def _valid_names(store: Store, fleet_id: str | None) -> str:
    if fleet_id is None:
        return "fleet_status shows the ids and names."
    names = store.column(
        "SELECT coalesce(name, role) || ' (' || id || ')' FROM agents WHERE fleet_id = ? ORDER BY position",
        fleet_id,
    )
    names += _registered_only(store, fleet_id)
    rest = f", and {len(names) - NAMED_IN_ERRORS} more" if len(names) > NAMED_IN_ERRORS else ""
    return f"Valid in this fleet: {', '.join([ORCHESTRATOR, *names[:NAMED_IN_ERRORS]])}{rest}."
