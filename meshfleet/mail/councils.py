"""Councils: a proposal, votes kept as receipts on it, and the rules that decide it."""

import re
from collections.abc import Iterable

from meshfleet.actors.mailbox import Wakeups
from meshfleet.ledger.store import Store, Transaction, encode
from meshfleet.ledger.writer import Ledger
from meshfleet.mail.inboxes import receipts_of, require_message, write_receipt
from meshfleet.model.errors import InvalidRequest, NotFound, Refused
from meshfleet.model.mail import Council, CouncilStatus, Receipt
from meshfleet.model.records import Record, now

# A voter's first vote has no number, and each change takes the next.
VOTE = re.compile(r"r-(ack|decline)(?::(\d{1,9}))?")
MAX_TOTAL_WEIGHT = 10**7


class Tally(Record, kw_only=True):
    status: CouncilStatus
    quorum: int
    approvals: list[str]
    declines: list[str]
    pending: list[str]
    required_signoffs: list[str]
    signoffs_met: bool
    reachable: bool
    approval_weight: int
    decline_weight: int
    pending_weight: int
    total_weight: int
    weights: dict[str, int] | None = None


def latest_votes(receipts: Iterable[Receipt]) -> dict[str, tuple[int, bool]]:
    """Each voter's standing vote, as its number and whether it approves."""
    votes = sorted(
        (int(vote[2] or 0), receipt.timestamp, vote[1] == "decline", receipt.agent_id)
        for receipt in receipts
        if (vote := VOTE.fullmatch(receipt.action))
    )
    return {voter: (number, not declines) for number, _, declines, voter in votes}


def count(council: Council, receipts: Iterable[Receipt], at: int) -> Tally:
    votes = latest_votes(receipts)
    approvals = [voter for voter in council.voters if voter in votes and votes[voter][1]]
    declines = [voter for voter in council.voters if voter in votes and not votes[voter][1]]
    pending = [voter for voter in council.voters if voter not in votes]
    approving, declining, silent = (_weigh(council, voters) for voters in (approvals, declines, pending))
    signers = set(council.required_signoffs)
    signed = signers.issubset(approvals)
    reachable = signers.isdisjoint(declines) and approving + silent >= council.quorum
    overdue = council.deadline is not None and at >= council.deadline
    support = approving + silent if overdue and council.silence_policy == "approve" else approving

    status = council.status
    if status == "open":
        if not reachable:
            status = "rejected"
        elif signed and support >= council.quorum:
            status = "ratified"
        elif overdue:
            status = "expired"
    return Tally(
        status=status,
        quorum=council.quorum,
        approvals=approvals,
        declines=declines,
        pending=pending,
        required_signoffs=council.required_signoffs,
        signoffs_met=signed,
        reachable=reachable,
        approval_weight=approving,
        decline_weight=declining,
        pending_weight=silent,
        total_weight=approving + declining + silent,
        weights=council.weights,
    )


def _weigh(council: Council, voters: Iterable[str]) -> int:
    weights = council.weights or {}
    return sum(weights.get(voter, 1) for voter in voters)


def check(council: Council) -> None:
    """Refuse a council that no vote could decide as its proposer meant."""
    for what, named in (("weights", council.weights or {}), ("required_signoffs", council.required_signoffs)):
        if strangers := set(named).difference(council.voters):
            raise InvalidRequest(f"{what} names {', '.join(sorted(strangers))}, who cannot vote here.")
    total = _weigh(council, council.voters)
    if total > MAX_TOTAL_WEIGHT:
        raise InvalidRequest(f"The voters' total weight {total} is over the limit of {MAX_TOTAL_WEIGHT}.")
    if council.quorum > total:
        raise InvalidRequest(f"The quorum {council.quorum} is above the voters' total weight of {total}.")


def put_council(tx: Transaction, council: Council) -> None:
    tx.execute(
        "INSERT OR REPLACE INTO councils VALUES (?, ?, ?, ?, ?)",
        *(council.message_id, council.fleet_id, council.status, council.deadline, encode(council)),
    )
    tx.topics.add("councils")


def require_council(store: Store, message_id: str) -> Council:
    if council := store.record(Council, "SELECT data FROM councils WHERE message_id = ?", message_id):
        return council
    raise NotFound(f"No such ratification: {message_id:.100}")


def settle(tx: Transaction, council: Council, via: str) -> Tally:
    """Count, and store the status if that decides it."""
    tally = count(council, receipts_of(tx, council.message_id), tx.now)
    if tally.status != council.status:
        council.status, council.resolved_at = tally.status, tx.now
        put_council(tx, council)
        tx.emit(
            "ratification_resolved",
            council.fleet_id,
            message_id=council.message_id,
            status=tally.status,
            via=via,
        )
    return tally


def vote(
    tx: Transaction, council: Council, voter: str, approve: bool, note: str | None
) -> tuple[bool, Tally]:
    """Returns whether the vote stands in the tally. After the close, only a repeat of one that did."""
    if voter not in council.voters:
        raise Refused(
            f"{voter} is not a voter in this council. Its voters: {', '.join(council.voters[:30])}."
        )
    tally = settle(tx, council, "vote")  # the deadline may have passed a moment ago
    number, standing = latest_votes(receipts_of(tx, council.message_id)).get(voter, (-1, None))
    if standing == approve or tally.status != "open":
        return standing == approve, tally
    action = ("r-ack" if approve else "r-decline") + (f":{number + 1}" if number >= 0 else "")
    write_receipt(tx, require_message(tx, council.message_id), voter, action, note)
    return True, settle(tx, council, "vote")


def sweep(tx: Transaction) -> dict[str, CouncilStatus]:
    """Settle every open council, and return the status of each."""
    still_open = list(tx.records(Council, "SELECT data FROM councils WHERE status = 'open'"))
    return {council.message_id: settle(tx, council, "sweep").status for council in still_open}


async def keep_deadlines(ledger: Ledger, mailbox: Wakeups) -> None:
    with ledger.listen("councils", mailbox=mailbox):
        while True:
            due = ledger.store.value("SELECT min(deadline) FROM councils WHERE status = 'open'")
            if due is None:
                await mailbox.receive()
            elif due <= now():
                await ledger.write(sweep)
            else:
                await mailbox.wait(until=due)
