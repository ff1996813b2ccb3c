"""Looking at fleets."""

import os
from typing import Annotated

import msgspec

from meshfleet.fleets.outputs import run_of
from meshfleet.model.paging import page
from meshfleet.model.records import AgentView, FleetView, Record
from meshfleet.model.spec import Arguments, Text
from meshfleet.model.states import FleetStatus, Status
from meshfleet.tools.caller import Caller
from meshfleet.tools.registry import Count, Id, Limit, operation

ERROR_PREVIEW = 600


class FleetStatusRequest(Arguments):
    fleet_id: Id | None = None
    offset: Count = 0


class FleetState(Record):
    fleet: FleetView
    counts: dict[Status, int]
    agents: list[AgentView]
    next_offset: int | None = None


@operation(FleetStatusRequest, agents="listed", read_only=True)
async def fleet_status(caller: Caller, args: FleetStatusRequest) -> FleetState:
    """A fleet and its agents, with previews of prompts and outputs. For more, pass next_offset as offset."""
    store, fleet_id = caller.store, caller.fleet_id(args.fleet_id)
    fleet = store.record(FleetView, "SELECT data FROM fleets WHERE id = ?", fleet_id)
    assert fleet
    views = (_live(caller, agent) for agent in store.agents_from(AgentView, fleet_id, args.offset))
    agents, more = page(views, limit=1000)
    return FleetState(
        fleet, store.status_counts(fleet_id), agents, args.offset + len(agents) if more else None
    )


def _live(caller: Caller, agent: AgentView) -> AgentView:
    # The keeper knows the pid first, and asking it saves a commit for each launch.
    if agent.status == "running" and (report := run_of(caller.mesh.home, agent).report("started")):
        agent.pid = report.pid or None
    if agent.error and len(agent.error) > ERROR_PREVIEW:
        agent.error = agent.error[:ERROR_PREVIEW] + "…"
    return agent


class ListFleets(Arguments):
    status: FleetStatus | None = None
    cwd: Annotated[Text, msgspec.Meta(description="Only fleets of this directory")] | None = None
    limit: Limit = 50
    cursor: Id | None = None


class FleetSummary(FleetView, kw_only=True):
    agent_count: int
    agents_complete: int
    agents_failed: int
    agents_running: int
    counts: dict[Status, int]


class Fleets(Record):
    fleets: list[FleetSummary]
    next_cursor: str | None = None


@operation(ListFleets, read_only=True)
async def list_fleets(caller: Caller, args: ListFleets) -> Fleets:
    """Fleets, newest first. For more, pass next_cursor as cursor."""
    store = caller.store
    filters: dict[str, object] = {}
    if args.status:
        filters["status = ?"] = args.status
    if args.cwd:
        filters["cwd = ?"] = os.path.realpath(os.path.join(caller.cwd, args.cwd))
    if args.cursor:
        filters["(created_at, rowid) < (SELECT created_at, rowid FROM fleets WHERE id = ?)"] = (
            caller.fleet_id(args.cursor)
        )
    where = " AND ".join(filters) or "1"
    newest = f"SELECT data FROM fleets WHERE {where} ORDER BY created_at DESC, rowid DESC"

    def summarise(fleet: FleetView) -> FleetSummary:
        counts = store.status_counts(fleet.id)
        return FleetSummary(
            **msgspec.structs.asdict(fleet),
            agent_count=sum(counts.values()),
            agents_complete=counts.get("complete", 0),
            agents_failed=counts.get("failed", 0),
            agents_running=counts.get("running", 0),
            counts=counts,
        )

    fleets, more = page(map(summarise, store.records(FleetView, newest, *filters.values())), args.limit)
    return Fleets(fleets, fleets[-1].id if more else None)
