"""Limits over a tree of fleets. What an agent spends counts for its fleet and every fleet above it."""

from meshfleet.fleets.moves import halt
from meshfleet.fleets.sponsor import Sponsor
from meshfleet.ledger.store import Store, Transaction
from meshfleet.model.errors import Refused
from meshfleet.model.outcome import Fault, Usage
from meshfleet.model.records import Fleet

# With no `max_launches`, a tree may use its user's own attempts and this many more.
SPARE_LAUNCHES = 200


def grant(tx: Transaction, fleet: Fleet) -> None:
    """Start a fleet's clock and its count of launches."""
    options, settings = fleet.options, fleet.settings
    fleet.deadline = tx.now + (options.max_wall_ms or settings.max_wall_ms)
    fleet.launch_limit = fleet.launches + (options.max_launches or settings.max_launches or SPARE_LAUNCHES)


def establish(tx: Transaction, fleet: Fleet) -> None:
    """Give a new fleet its limits, within those of its parent."""
    grant(tx, fleet)
    fleet.depth_limit = fleet.depth - 1 + (fleet.options.max_depth or fleet.settings.max_depth)
    if fleet.parent_fleet_id is None:
        return
    parent = tx.fleet(fleet.parent_fleet_id)
    fleet.deadline = min(fleet.deadline, parent.deadline)
    fleet.depth_limit = min(fleet.depth_limit, parent.depth_limit)
    if fleet.depth > fleet.depth_limit:
        raise Refused(f"Fleets may nest {parent.depth_limit} deep here (max_depth). Do this work yourself.")


def admit(tx: Transaction, fleet_id: str, sponsor: Sponsor, *, agents: int, attempts: int) -> None:
    """Make room for work that a user adds, and refuse work that the limits would not let start."""
    lineage = list(tx.lineage(tx.fleet(fleet_id)))
    for fleet in lineage:
        if sponsor.agent_id is None and not (fleet.options.max_launches or fleet.settings.max_launches):
            fleet.launch_limit += attempts
            tx.put_fleet(fleet)
        fault = _overspent(fleet, tx.now) or (sponsor.agent_id and _out_of_launches(fleet, agents))
        if fault:
            raise Refused(fault.error)


def obstacle(store: Store, fleet: Fleet, at: int) -> Fault | None:
    """Why no agent of this fleet may be launched now."""
    faults = (_overspent(above, at) or _out_of_launches(above, 1) for above in store.lineage(fleet))
    return next(filter(None, faults), None)


def charge(tx: Transaction, fleet_id: str, usage: Usage | None = None, launches: int = 0) -> None:
    """Count what was spent, and stop each tree that has crossed a limit."""
    for fleet in list(tx.lineage(tx.fleet(fleet_id))):
        if launches or usage:
            fleet.launches += launches
            fleet.usage += usage or Usage()
            tx.put_fleet(fleet)
        if fault := _overspent(fleet, tx.now):
            halt(tx, fleet, fault)


def _overspent(fleet: Fleet, at: int) -> Fault | None:
    most_tokens, most_cost = fleet.options.max_tokens, fleet.options.max_cost_usd
    if most_cost and (cost := fleet.usage.cost_usd or 0) > most_cost:
        return Fault(
            "max_cost_usd", f"The fleet spent ${cost:g}, over its max_cost_usd of {most_cost:g}. {_RAISE}"
        )
    if most_tokens and (tokens := fleet.usage.tokens) > most_tokens:
        return Fault(
            "max_tokens", f"The fleet used {tokens} tokens, over its max_tokens of {most_tokens}. {_RAISE}"
        )
    if at >= fleet.deadline:
        return Fault("max_wall_ms", f"The fleet ran out of time (max_wall_ms). {_RENEW}")
    return None


def _out_of_launches(fleet: Fleet, wanted: int) -> Fault | None:
    if fleet.launches + wanted <= fleet.launch_limit:
        return None
    used = f"{fleet.launches} of {fleet.launch_limit}"
    return Fault("max_launches", f"The fleet's tree has used {used} launches (max_launches). {_RENEW}")


_RAISE = "Its user can raise that with resume_fleet."
_RENEW = "Its user can renew that with resume_fleet."
