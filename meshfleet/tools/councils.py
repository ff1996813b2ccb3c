"""Deciding together: proposals, votes and tallies."""

from typing import Annotated

import msgspec

from meshfleet.ledger.store import Transaction
from meshfleet.mail import councils
from meshfleet.mail.addresses import resolve
from meshfleet.mail.councils import Tally
from meshfleet.mail.inboxes import Draft, check_size
from meshfleet.model.mail import EVERYONE, Council, CouncilStatus, SilencePolicy
from meshfleet.model.records import Record
from meshfleet.model.spec import MAX_AGENTS, Arguments, Positive
from meshfleet.tools.caller import Caller
from meshfleet.tools.mail import Note, OneMessage, deliver, route
from meshfleet.tools.registry import Id, operation

Voters = Annotated[list[Id], msgspec.Meta(max_length=MAX_AGENTS)]


class OpenRatification(Arguments):
    subject: Annotated[str, msgspec.Meta(pattern=r"\S", max_length=4000)]
    quorum: Positive
    proposer: Id | None = None
    fleet_id: Id | None = None
    payload: str | None = None
    voters: Voters | None = None
    required_signoffs: Voters = []
    deadline: Annotated[float, msgspec.Meta(ge=0, le=2**53, description="Epoch ms")] | None = None
    silence_policy: SilencePolicy = "abstain"
    weights: dict[str, Annotated[int, msgspec.Meta(ge=1, le=10**6)]] | None = None


class Opened(Record):
    message_id: str
    tally: Tally


@operation(OpenRatification, agents="listed")
async def open_ratification(caller: Caller, args: OpenRatification) -> Opened:
    """Put a proposal to the fleet's vote. It passes when approving weight reaches the quorum.

    The rules are in [mail.md](mail.md#councils).
    """
    payload = args.subject if args.payload is None else args.payload
    check_size(payload)

    def open_council(tx: Transaction) -> Opened:
        proposer, _, fleet_id, others = route(caller, args.proposer, EVERYONE, args.fleet_id)
        assert others

        def ids(names: list[str]) -> list[str]:
            return list(dict.fromkeys(resolve(tx, name, fleet_id) for name in names))

        voters = others if args.voters is None else ids(args.voters)
        recipients = list(dict.fromkeys(others + [voter for voter in voters if voter != proposer]))
        council = Council(
            message_id="",
            proposer=proposer,
            fleet_id=fleet_id,
            subject=args.subject,
            quorum=args.quorum,
            voters=voters,
            required_signoffs=ids(args.required_signoffs),
            opened_at=tx.now,
            deadline=None if args.deadline is None else int(args.deadline),
            silence_policy=args.silence_policy,
            status="open",
            weights=args.weights and {resolve(tx, name, fleet_id): n for name, n in args.weights.items()},
        )
        councils.check(council)
        # Without the mark, a voter could not tell this question from one that wants an answer by mail.
        proposal = Draft(proposer, EVERYONE, fleet_id, "question", payload, "cast_vote", recipients)
        council.message_id = deliver(tx, caller, [proposal])[0].id
        councils.put_council(tx, council)
        tx.emit("ratification_opened", fleet_id, message_id=council.message_id)
        return Opened(council.message_id, councils.settle(tx, council, "open"))

    return await caller.mesh.ledger.write(open_council)


class CastVote(Arguments):
    message_id: Id
    approve: bool
    agent_id: Id | None = None
    note: Note | None = None


class Voted(Record):
    ok: bool
    status: CouncilStatus
    tally: Tally
    message: str | None = None


@operation(CastVote, agents="listed")
async def cast_vote(caller: Caller, args: CastVote) -> Voted:
    """Vote on a proposal: a question whose correlation_id is 'cast_vote'.

    A voter may change its vote while the council is open. A later vote does not count, and `ok` is false.
    """

    def vote(tx: Transaction) -> Voted:
        council = councils.require_council(tx, args.message_id)
        voter = caller.acting_as(args.agent_id, council.fleet_id)
        stands, tally = councils.vote(tx, council, voter, args.approve, args.note)
        late = f"The council has closed as {tally.status}, so this vote does not count."
        return Voted(stands, tally.status, tally, None if stands else late)

    return await caller.mesh.ledger.write(vote)


class Tallied(Record):
    status: CouncilStatus
    tally: Tally


@operation(OneMessage, agents="listed")
async def tally_ratification(caller: Caller, args: OneMessage) -> Tallied:
    """A proposal's votes and status."""
    tally = await caller.mesh.ledger.write(
        lambda tx: councils.settle(tx, councils.require_council(tx, args.message_id), "tally")
    )
    return Tallied(tally.status, tally)


class Swept(Record):
    checked: int
    resolved: dict[str, CouncilStatus]


@operation(Arguments)
async def sweep_ratifications(caller: Caller, args: Arguments) -> Swept:
    """Settle all open proposals now. Deadlines also fire by themselves."""
    statuses = await caller.mesh.ledger.write(councils.sweep)
    return Swept(len(statuses), {council: status for council, status in statuses.items() if status != "open"})
