"""Who can do what, and who should do this."""

from typing import Annotated

from msgspec import Meta

from meshfleet.fleets.roster import Roster, count_outcome, put_capability
from meshfleet.fleets.specialists import PERSONA, credit_persona
from meshfleet.ledger.store import Store, Transaction
from meshfleet.mail.addresses import resolve
from meshfleet.model.errors import InvalidRequest, NotFound
from meshfleet.model.mail import EVERYONE, ORCHESTRATOR
from meshfleet.model.paging import page
from meshfleet.model.records import Record
from meshfleet.model.roster import Capability
from meshfleet.model.spec import Arguments, Label, Positive, Text
from meshfleet.model.states import ACTIVE, Status
from meshfleet.routing.ranking import Match
from meshfleet.tools.caller import Caller
from meshfleet.tools.registry import Id, Limit, operation

MOST_MATCHES = 200
MOST_SKILL_TEXT = 20_000

# The last two are what a careless client makes of an id that it lacks.
_RESERVED = {ORCHESTRATOR, EVERYONE, "undefined", "null"}


class RegisterCapability(Arguments):
    role: Label
    skills: list[Text]
    agent_id: Label | None = None
    fleet_id: Id | None = None
    model: Label | None = None
    context_window: Positive | None = None


class Registered(Record):
    ok: bool
    agent_id: str
    fleet_id: str


@operation(RegisterCapability)
async def register_capability(caller: Caller, args: RegisterCapability) -> Registered:
    """Say what an agent is good at, for route_work. Replaces its earlier entry.

    An id that no agent has joins the fleet as an outside member, which can be routed to and mailed.
    An agent registers only itself, and may leave both ids out.
    """
    if sum(map(len, args.skills)) > MOST_SKILL_TEXT:
        raise InvalidRequest(f"`skills` may hold at most {MOST_SKILL_TEXT:,} characters in all.")
    agent_id, fleet_id = _registrant(caller, args)

    def register(tx: Transaction) -> None:
        capability = Capability(
            agent_id=agent_id,
            fleet_id=fleet_id,
            role=args.role,
            skills=args.skills,
            model=args.model,
            context_window=args.context_window,
            registered_at=tx.now,
        )
        put_capability(tx, capability)
        caller.mesh.part(Roster).touch(agent_id)

    await caller.mesh.ledger.write(register)
    return Registered(True, agent_id, fleet_id)


def _registrant(caller: Caller, args: RegisterCapability) -> tuple[str, str]:
    store = caller.store
    agent_id = caller.acting_as(args.agent_id, caller.agent.fleet_id) if caller.agent else args.agent_id
    if agent_id is None:
        raise InvalidRequest("Pass agent_id.")
    if agent_id.casefold() in _RESERVED or agent_id.startswith(PERSONA):
        raise InvalidRequest(f'"{agent_id}" cannot be the id of an agent. Pass a real one.')
    if own := store.value("SELECT fleet_id FROM agents WHERE id = ?", agent_id):
        if args.fleet_id and caller.fleet_id(args.fleet_id) != own:
            raise InvalidRequest(f"Agent {agent_id} is in fleet {own}, not in {args.fleet_id}.")
        return agent_id, own
    fleet_id = caller.fleet_id(args.fleet_id)
    named = store.value("SELECT id FROM agents WHERE fleet_id = ? AND name = ?", fleet_id, agent_id)
    return named or agent_id, fleet_id


class RouteWork(Arguments):
    description: Text
    top_n: Limit = 1
    fleet_id: Id | None = None


class Routed(Record, kw_only=True):
    agent_id: str
    score: float
    role: str
    weight: float
    fleet_id: str
    running: bool  # for an outside member, whether its fleet runs
    status: Status | None = None
    why: list[str]
    successes: int = 0
    failures: int = 0


class Matches(Record):
    matches: list[Routed]
    more: bool = False  # `top_n` asked for more than one reply holds


@operation(RouteWork, agents="listed", read_only=True)
async def route_work(caller: Caller, args: RouteWork) -> Matches:
    """Rank the registered agents for a task, best first.

    No fit gives an empty list. See [routing.md](routing.md).
    """
    roster = caller.mesh.part(Roster)
    fleet_id = args.fleet_id and caller.fleet_id(args.fleet_id)
    top_n = min(args.top_n, MOST_MATCHES + 1)
    matches = await roster.route(args.description, top_n, fleet_id, caller.settings, caller.cwd)
    return Matches(*page((_routed(caller.store, roster, match) for match in matches), MOST_MATCHES))


def _routed(store: Store, roster: Roster, match: Match) -> Routed:
    status = store.value("SELECT status FROM agents WHERE id = ?", match.agent_id)
    return Routed(
        agent_id=match.agent_id,
        score=match.score,
        role=match.role,
        weight=match.weight,
        fleet_id=match.fleet_id,
        running=status in ACTIVE if status else roster.is_running(match.fleet_id),
        status=status,
        why=[str(reason) for reason in match.reasons],
        successes=match.successes,
        failures=match.failures,
    )


class RecordOutcome(Arguments):
    agent_id: Id
    capability_key: Annotated[Label, Meta(description="The kind of work, such as 'sql'")]
    success: bool


class Recorded(Record):
    ok: bool
    agent_id: str
    capability_key: str
    success: bool


@operation(RecordOutcome)
async def record_routing_outcome(caller: Caller, args: RecordOutcome) -> Recorded:
    """Tell route_work how an agent did at one kind of work.

    It counts for the agent's persona too. An agent rates only those in fleets that it spawned.
    """
    store, key = caller.store, args.capability_key
    agent_id = resolve(store, args.agent_id, caller.last_fleet_id)
    fleet_id = store.value(
        "SELECT fleet_id FROM agents WHERE id = ?1 UNION SELECT fleet_id FROM capabilities WHERE agent_id = ?1",
        agent_id,
    )
    if fleet_id is None:
        raise NotFound(f'Agent "{args.agent_id}" not found. route_work shows the ids.')
    if caller.agent:
        caller.require_charge_of(store.fleet(fleet_id))

    def record(tx: Transaction) -> None:
        count_outcome(tx, agent_id, key, success=args.success)
        credit_persona(tx, agent_id, key, success=args.success)
        caller.mesh.part(Roster).touch(agent_id)

    await caller.mesh.ledger.write(record)
    return Recorded(True, agent_id, key, args.success)
