"""Recording an attempt: its launch, what it spends, and what follows from its end."""

from dataclasses import dataclass, field

import msgspec

from meshfleet.actors.restart import Restart
from meshfleet.fleets import limits
from meshfleet.fleets.moves import end, move, settle
from meshfleet.fleets.specialists import learn_from
from meshfleet.fleets.turns import wake_for_mail
from meshfleet.ledger.store import Store, Transaction
from meshfleet.model.outcome import Fault, Usage
from meshfleet.model.records import Agent, preview

GROUP_RESTART = Fault("group_restart", "Restarted because a sibling failed.")


@dataclass(kw_only=True)
class Harvest:
    """All that an ended run left."""

    fault: Fault | None
    pid: int | None = None
    output_bytes: int = 0
    output_head: bytes = b""  # all of it, unless it is too long for the ledger
    usage: Usage = field(default_factory=Usage)
    session_id: str | None = None
    model: str | None = None
    refused: list[str] = field(default_factory=list)
    diffstat: str | None = None


def is_ready(store: Store, agent: Agent) -> bool:
    """Whether everything that a pending agent depends on is complete."""
    unmet = (
        "SELECT 1 FROM needs JOIN agents ON id = dependency_id WHERE agent_id = ? AND status != 'complete'"
    )
    return not (agent.depends_on and agent.turn == 1 and store.value(unmet, agent.id))


def begin(tx: Transaction, seen: Agent, token_hash: str | None) -> bool:
    """Commit to a launch that was prepared from `seen`, unless things have changed since."""
    agent = tx.agent(seen.id)
    if (agent.status, agent.turn, agent.run) != ("pending", seen.turn, seen.run) or not is_ready(tx, agent):
        return False
    if fault := limits.obstacle(tx, tx.fleet(agent.fleet_id), tx.now):
        end(tx, agent, fault)
        settle(tx, agent.fleet_id)
        return False
    agent.run += 1
    agent.attempt += 1
    agent.retry_count = agent.attempt - 1
    agent.started_at, agent.run_started_at = agent.started_at or tx.now, tx.now
    agent.next_try_at = agent.pid = agent.reason = agent.error = None
    agent.token_hash, agent.checkout, agent.run_usage = token_hash, seen.checkout, Usage()
    move(tx, agent, "running")
    tx.emit(
        "agent_started",
        agent.fleet_id,
        agent_id=agent.id,
        turn=agent.turn,
        attempt=agent.attempt,
        run=agent.run,
    )
    limits.charge(tx, agent.fleet_id, launches=1)
    return True


def take_back(tx: Transaction, agent_id: str) -> None:
    """Undo a launch that a crash kept from reaching a keeper."""
    limits.charge(tx, tx.agent(agent_id).fleet_id, launches=-1)
    agent = tx.agent(agent_id)
    if agent.stop and agent.stop != GROUP_RESTART:
        end(tx, agent, agent.stop)
        settle(tx, agent.fleet_id)
    else:
        _return_attempt(tx, agent)


def spend(tx: Transaction, agent_id: str, so_far: Usage) -> None:
    """Take a run's usage so far. Reading its output again after a restart counts nothing twice."""
    agent = tx.agent(agent_id)
    more = None if so_far == agent.run_usage else so_far - agent.run_usage
    if more:
        agent.usage, agent.run_usage = agent.usage + more, so_far
        tx.put_agent(agent)
        tx.emit("agent_usage", agent.fleet_id, agent_id=agent_id, usage=agent.usage)
    limits.charge(tx, agent.fleet_id, more)


def conclude(tx: Transaction, agent_id: str, harvest: Harvest, restart: Restart | None = None) -> None:
    """Store a run's result, with the supervisor's decision if it failed in a way that may be retried."""
    spend(tx, agent_id, harvest.usage)
    agent = tx.agent(agent_id)
    _keep(tx, agent, harvest)
    stop = agent.stop
    fault = harvest.fault and (stop or harvest.fault)  # work that finished before its stop is done
    if fault == GROUP_RESTART:
        _return_attempt(tx, agent)
    elif fault and fault.retry and restart:
        _schedule_retry(tx, agent, fault, restart)
    else:
        if fault and fault.retry:
            error = f"Permanent failure after {agent.attempt} attempt(s). Last error: {fault.error}"
            fault = msgspec.structs.replace(fault, error=error)
        end(tx, agent, fault)
        learn_from(tx, agent)
        if stop in (None, GROUP_RESTART):
            wake_for_mail(tx, agent_id)
        settle(tx, agent.fleet_id)


def give_up(tx: Transaction, agent_id: str, fault: Fault) -> None:
    """End an agent whose launch cannot even be prepared."""
    agent = tx.agent(agent_id)
    if agent.status == "pending":
        end(tx, agent, fault)
        settle(tx, agent.fleet_id)


def _return_attempt(tx: Transaction, agent: Agent) -> None:
    """Send an agent back to wait, at no cost to it: its run ended through no fault of its own."""
    tx.emit("agent_requeued", agent.fleet_id, agent_id=agent.id, reason=agent.stop and agent.stop.reason)
    agent.attempt, agent.stop = agent.attempt - 1, None
    move(tx, agent, "pending")


def _keep(tx: Transaction, agent: Agent, harvest: Harvest) -> None:
    agent.pid = harvest.pid
    agent.runtime_model = harvest.model or agent.runtime_model or agent.model
    agent.refused_tools = list(dict.fromkeys(agent.refused_tools + harvest.refused))[:20]
    agent.diffstat = agent.diffstat if harvest.diffstat is None else harvest.diffstat
    reason = harvest.fault and harvest.fault.reason
    agent.runtime_agent = None if reason == "wrong_persona" else agent.agent_file
    if reason == "session_lost":
        agent.session_id, agent.session_usage = None, Usage()
    else:
        agent.session_id = harvest.session_id or agent.session_id
        agent.session_usage += harvest.usage
    # A failure that printed nothing leaves the partial output of the attempt before it.
    if harvest.output_bytes or harvest.fault is None:
        whole = len(harvest.output_head) == harvest.output_bytes
        tx.execute(
            "UPDATE turns SET output = ?, output_run = ? WHERE agent_id = ? AND turn = ?",
            *((harvest.output_head, None) if whole else (None, agent.run)),
            *(agent.id, agent.turn),
        )
        agent.output = preview(harvest.output_head[:1024].decode(errors="replace"))
        agent.output_bytes = harvest.output_bytes


def _schedule_retry(tx: Transaction, agent: Agent, fault: Fault, restart: Restart) -> None:
    delay_ms = round(restart.delay * 1000)
    agent.next_try_at, agent.reason, agent.error = tx.now + delay_ms, fault.reason, fault.error
    move(tx, agent, "pending")
    tx.emit(
        "agent_retry_scheduled",
        agent.fleet_id,
        agent_id=agent.id,
        from_attempt=agent.attempt,
        to_attempt=agent.attempt + 1,
        delay_ms=delay_ms,
        last_error=fault.reason,
    )
    for sibling in map(tx.agent, restart.siblings):
        if sibling.status == "running" and sibling.stop is None:
            sibling.stop, sibling.next_try_at = GROUP_RESTART, agent.next_try_at
            tx.put_agent(sibling)
            tx.emit("agent_group_restart", agent.fleet_id, agent_id=sibling.id, failed_agent_id=agent.id)
