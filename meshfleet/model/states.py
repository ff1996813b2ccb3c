"""The life of an agent, as a table.

An agent is `pending` while it waits: for its dependencies, for a slot, or for its next attempt. It is
`running` from the moment a launch is on disk until the result of that launch is. Every other state is
an end, which only a new turn or a resume leaves, and always by way of `pending`.

A fleet has no moves of its own. Its state is a function of its agents'.
"""

from collections.abc import Collection
from typing import Literal

from meshfleet.model.outcome import Reason

Status = Literal["pending", "running", "complete", "failed", "interrupted", "cancelled", "skipped"]
FleetStatus = Literal["running", "complete", "failed", "interrupted", "cancelled"]

ACTIVE: frozenset[Status] = frozenset({"pending", "running"})

MOVES: dict[Status, set[Status]] = {
    "pending": {"running", "failed", "interrupted", "cancelled", "skipped"},
    "running": {"pending", "complete", "failed", "interrupted", "cancelled"},
    "complete": {"pending"},
    "failed": {"pending"},
    "interrupted": {"pending"},
    "cancelled": {"pending"},
    "skipped": {"pending"},
}

# Every other reason is the agent's own failure.
_ENDS: dict[Reason, Status] = {
    "cancelled": "cancelled",
    "killed": "interrupted",
    "lost": "interrupted",
    "dependency": "skipped",
}


def end_for(reason: Reason) -> Status:
    return _ENDS.get(reason, "failed")


def fleet_status(agents: Collection[Status]) -> FleetStatus:
    if not ACTIVE.isdisjoint(agents):
        return "running"
    for worst in ("failed", "interrupted", "cancelled"):
        if worst in agents:
            return worst
    return "failed" if "skipped" in agents else "complete"
