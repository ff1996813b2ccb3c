"""Every change to an agent's state, as a function of a transaction.

Each does all that follows from it: the events, the dependants, the fleet's own state. So the ledger
is consistent after any commit, and an actor only ever has to catch up with it.
"""

from collections.abc import Iterator

from meshfleet.ledger.store import Store, Transaction
from meshfleet.model.outcome import Fault
from meshfleet.model.records import Agent, Fleet
from meshfleet.model.states import ACTIVE, MOVES, Status, end_for, fleet_status

_END_EVENTS: dict[Status, str] = {
    "complete": "agent_completed",
    "failed": "agent_failed_permanent",
    "interrupted": "agent_interrupted_recovered",
    "cancelled": "agent_cancelled",
    "skipped": "agent_skipped",
}


def move(tx: Transaction, agent: Agent, status: Status) -> None:
    if status not in MOVES[agent.status]:
        raise AssertionError(f"agent {agent.id} cannot go from {agent.status} to {status}")
    agent.status = status
    tx.put_agent(agent)


def end(tx: Transaction, agent: Agent, fault: Fault | None, status: Status | None = None) -> None:
    """End an agent's turn, and skip those who needed it. Follow it with `settle`."""
    _end_one(tx, agent, fault, status)
    dependants = "SELECT agent_id FROM needs WHERE dependency_id = ?"
    if fault is None:
        tx.topics.update(("agent", dependant) for dependant in tx.column(dependants, agent.id))
        return
    unmet = [agent]
    while unmet:
        dependency = unmet.pop()
        for dependant in map(tx.agent, tx.column(dependants, dependency.id)):
            if dependant.status == "pending" and dependant.turn == 1:
                _end_one(tx, dependant, missing(dependency))
                unmet.append(dependant)


def missing(dependency: Agent) -> Fault:
    return Fault(
        "dependency", f"It depends on {dependency.label}, which is {dependency.status}. See resume_fleet."
    )


def _end_one(tx: Transaction, agent: Agent, fault: Fault | None, status: Status | None = None) -> None:
    status = status or (end_for(fault.reason) if fault else "complete")
    agent.reason, agent.error = (fault.reason, fault.error) if fault else (None, None)
    agent.completed_at, agent.next_try_at, agent.stop = tx.now, None, None
    # An error's text can quote the agent's stderr, so the log gets the reason in its place.
    details: dict[Status, dict[str, object]] = {
        "failed": {"attempts": agent.attempt, "last_error": agent.reason},
        "interrupted": {"started_at": agent.started_at, "recovered_at": tx.now},
    }
    agent.ended = tx.emit(
        _END_EVENTS[status], agent.fleet_id, agent_id=agent.id, reason=agent.reason, **details.get(status, {})
    )
    move(tx, agent, status)
    tx.topics.add(("endings", agent.fleet_id))


def settle(tx: Transaction, fleet_id: str) -> None:
    """End the fleet if none of its agents is active."""
    if tx.value("SELECT 1 FROM agents WHERE fleet_id = ? AND status IN ('pending', 'running')", fleet_id):
        return
    fleet = tx.fleet(fleet_id)
    if fleet.status == "running":
        fleet.status, fleet.completed_at = fleet_status(tx.status_counts(fleet_id)), tx.now
        tx.put_fleet(fleet)
        tx.emit("fleet_completed", fleet_id, status=fleet.status, reason=fleet.reason)


def stop(tx: Transaction, agent: Agent, fault: Fault) -> None:
    """End a waiting agent now, and ask a running one's actor to stop its process."""
    if agent.status == "pending":
        never_ran = agent.attempt == 0 and fault.reason != "cancelled"
        end(tx, agent, fault, "skipped" if never_ran else None)
    elif agent.status == "running" and (agent.stop is None or agent.stop.reason == "group_restart"):
        agent.stop = fault
        tx.put_agent(agent)


def tree(store: Store, fleet: Fleet) -> Iterator[Fleet]:
    """The fleet, and all that its agents spawned."""
    yield fleet
    for child in store.children(fleet.id):
        yield from tree(store, child)


def halt(tx: Transaction, top: Fleet, fault: Fault) -> None:
    """Stop a fleet and every fleet below it."""
    for fleet in list(tree(tx, top)):
        if fleet.status == "running":
            fleet.reason = fleet.reason or fault.reason
            tx.put_fleet(fleet)
            active = "SELECT id FROM agents WHERE fleet_id = ? AND status IN ('pending', 'running')"
            # Dependants first where the order allows, so that they end for this reason and not by a skip.
            for agent_id in tx.column(f"{active} ORDER BY position DESC", fleet.id):
                stop(tx, tx.agent(agent_id), fault)
            settle(tx, fleet.id)


def requeue(tx: Transaction, agent: Agent) -> None:
    """Give an ended agent a fresh set of attempts."""
    assert agent.status not in ACTIVE
    agent.attempt = agent.retry_count = 0
    agent.completed_at = agent.ended = agent.reason = agent.error = None
    move(tx, agent, "pending")
    tx.topics.add(("roster", agent.fleet_id))
