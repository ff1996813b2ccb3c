"""Starting, stopping and steering fleets. These only write the ledger; actors do the rest."""

from typing import Annotated

import msgspec
import trio

from meshfleet.fleets import moves, spawning, turns
from meshfleet.fleets.launching import timeout_ms
from meshfleet.ledger.store import Transaction, recall
from meshfleet.model.errors import InvalidRequest, Refused
from meshfleet.model.outcome import Fault
from meshfleet.model.records import Fleet, Record
from meshfleet.model.spec import AgentSpec, Arguments, Dollars, FleetSpec, Positive, Text
from meshfleet.model.states import FleetStatus, Status
from meshfleet.model.wire import LONGEST_WAIT_MS
from meshfleet.tools.caller import Caller
from meshfleet.tools.registry import Id, operation, seconds_to_wait
from meshfleet.tools.templates import expand

CANCELLED = Fault("cancelled", "Cancelled. resume_fleet runs it again.")


class SpawnFleet(FleetSpec, kw_only=True):
    template: Id | None = None
    variables: Annotated[dict[str, str], msgspec.Meta(description="Values for {{name}}")] = {}
    idempotency_key: Annotated[Id, msgspec.Meta(description="A repeat returns the first reply")] | None = None


class Spawned(Record):
    fleet_id: str
    agent_ids: list[str]


@operation(SpawnFleet, agents="listed")
async def spawn_fleet(caller: Caller, args: SpawnFleet) -> Spawned:
    """Start coding agents in parallel, supervised and retried. Returns at once; then call wait_fleet.
    Options at the top level are the agents' defaults.

    The fleet goes on with no client connected. Its options are described in [fleets.md](fleets.md).
    """
    key = args.idempotency_key and caller.scoped("spawn_fleet", args.idempotency_key)
    spawned = recall(caller.store, key, args, Spawned) if key else None
    if spawned is None:
        sponsor, spec = caller.sponsor(), expand(caller, args, args.template, args.variables)
        fleet = spawning.draft_fleet(caller.mesh, sponsor, spec)
        recruits = await spawning.recruit(caller.mesh, sponsor, fleet, spec.agents)

        def create(tx: Transaction) -> Spawned:
            spawning.create_fleet(tx, sponsor, fleet, recruits)
            return Spawned(fleet.id, [agent.id for agent in recruits.agents])

        spawned = await caller.mesh.ledger.write(lambda tx: tx.once(key, args, Spawned, create))
    caller.last_fleet_id = spawned.fleet_id
    return spawned


class AttachAgent(AgentSpec, kw_only=True):
    fleet_id: Id
    idempotency_key: Id | None = None


class Attached(Record):
    agent_id: str
    fleet_id: str
    role: str
    agent_file: str | None
    message: str


@operation(AttachAgent)
async def attach_agent(caller: Caller, args: AttachAgent) -> Attached:
    """Add one agent to a running fleet."""
    key = args.idempotency_key and caller.scoped("attach_agent", args.idempotency_key)
    if key and (attached := recall(caller.store, key, args, Attached)):
        return attached
    fleet, sponsor = caller.managed_fleet(args.fleet_id), caller.sponsor()
    _require_running(fleet)
    recruits = await spawning.recruit(caller.mesh, sponsor, fleet, [args])
    (agent,) = recruits.agents

    def attach(tx: Transaction) -> Attached:
        _require_running(tx.fleet(fleet.id))
        spawning.add_agents(tx, sponsor, fleet.id, recruits)
        return Attached(
            agent.id, fleet.id, agent.role, agent.agent_file, f"{agent.label} has joined the fleet."
        )

    return await caller.mesh.ledger.write(lambda tx: tx.once(key, args, Attached, attach))


def _require_running(fleet: Fleet) -> None:
    if fleet.status != "running" or fleet.reason:
        state = "stopping" if fleet.status == "running" else fleet.status
        raise Refused(f"Fleet {fleet.id} is {state}, not running")


class CancelFleet(Arguments):
    fleet_id: Id | None = None
    agent_id: Id | None = None


class Cancelled(Record):
    ok: bool
    fleet_id: str
    status: FleetStatus
    counts: dict[Status, int]


@operation(CancelFleet, agents="listed", waits=True)
async def cancel_fleet(caller: Caller, args: CancelFleet) -> Cancelled:
    """Stop a fleet, or only agent_id, with all that it spawned.

    It returns when the processes are gone. Results that were complete stay.
    """
    store, ledger = caller.store, caller.mesh.ledger
    if args.agent_id:
        agent = caller.find_agent(args.agent_id, args.fleet_id)
        fleet = caller.managed_fleet(args.fleet_id or agent.fleet_id)
        if agent.fleet_id != fleet.id:
            raise InvalidRequest(f"Agent {agent.id} is not in fleet {fleet.id}.")
    elif args.fleet_id:
        agent, fleet = None, caller.managed_fleet(args.fleet_id)
    else:
        raise InvalidRequest("Pass fleet_id, or agent_id.")

    def cancel(tx: Transaction) -> list[str]:
        tops = (
            [c for c in tx.children(fleet.id) if c.parent_agent_id == agent.id]
            if agent
            else [tx.fleet(fleet.id)]
        )
        for top in tops:
            moves.halt(tx, top, CANCELLED)
        if agent:
            moves.stop(tx, tx.agent(agent.id), CANCELLED)
            moves.settle(tx, fleet.id)
        running = "SELECT id FROM agents WHERE fleet_id = ? AND status = 'running'"
        below = [one for top in tops for each in moves.tree(tx, top) for one in tx.column(running, each.id)]
        return [agent.id, *below] if agent else below

    stopping = await ledger.write(cancel)
    with trio.move_on_after(seconds_to_wait(LONGEST_WAIT_MS)) as patience:
        for agent_id in stopping:
            with ledger.listen(("agent", agent_id)) as changes:
                while store.agent(agent_id).stop:
                    await changes.receive()
    return Cancelled(
        not patience.cancelled_caught, fleet.id, store.fleet(fleet.id).status, store.status_counts(fleet.id)
    )


class ResumeFleet(Arguments):
    fleet_id: Id
    max_tokens: Positive | None = None
    max_cost_usd: Dollars | None = None


class Resumed(Record):
    fleet_id: str
    agent_ids: list[str]


@operation(ResumeFleet)
async def resume_fleet(caller: Caller, args: ResumeFleet) -> Resumed:
    """Run again the agents that did not complete, optionally with a new budget.

    They continue their conversations, with fresh attempts, in the environment of this caller.
    """
    fleet_id, sponsor = caller.managed_fleet(args.fleet_id).id, caller.sponsor()

    def resume(tx: Transaction) -> list[str]:
        fleet = tx.fleet(fleet_id)
        fleet.options.max_tokens = args.max_tokens or fleet.options.max_tokens
        fleet.options.max_cost_usd = args.max_cost_usd or fleet.options.max_cost_usd
        tx.put_fleet(fleet)
        return [agent.id for agent in turns.resume(tx, fleet, sponsor)]

    return Resumed(fleet_id, await caller.mesh.ledger.write(resume))


class FollowUp(Arguments):
    agent_id: Id
    prompt: Text
    fleet_id: Id | None = None


class FollowedUp(Record):
    agent_id: str
    fleet_id: str
    turn: int


@operation(FollowUp)
async def follow_up(caller: Caller, args: FollowUp) -> FollowedUp:
    """Give a finished agent another turn in the same conversation. Then call wait_fleet."""
    found = caller.find_agent(args.agent_id, args.fleet_id)
    caller.managed_fleet(found.fleet_id)
    sponsor = caller.sponsor()

    def add_turn(tx: Transaction) -> FollowedUp:
        agent = tx.agent(found.id)
        turns.follow_up(tx, agent, args.prompt, sponsor)
        return FollowedUp(agent.id, agent.fleet_id, agent.turn)

    return await caller.mesh.ledger.write(add_turn)


class SetFleetTimeout(Arguments):
    fleet_id: Id
    timeout_ms: Positive


class Timeout(Record):
    ok: bool
    timeout_ms: int


@operation(SetFleetTimeout)
async def set_fleet_timeout(caller: Caller, args: SetFleetTimeout) -> Timeout:
    """Set the time limit of each attempt, running ones too. An agent's own timeout_ms wins."""
    fleet_id = caller.managed_fleet(args.fleet_id).id

    def set_timeout(tx: Transaction) -> None:
        tx.put_fleet(msgspec.structs.replace(tx.fleet(fleet_id), timeout_ms=args.timeout_ms))
        tx.emit("fleet_timeout_set", fleet_id, timeout_ms=args.timeout_ms)
        tx.topics.add(("timeout", fleet_id))

    await caller.mesh.ledger.write(set_timeout)
    return Timeout(True, args.timeout_ms)


class OneFleet(Arguments):
    fleet_id: Id


@operation(OneFleet, read_only=True)
async def get_fleet_timeout_ms(caller: Caller, args: OneFleet) -> Timeout:
    """The time limit of each attempt in a fleet."""
    return Timeout(True, timeout_ms(None, caller.fleet(args.fleet_id)))
