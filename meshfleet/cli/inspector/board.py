"""The fleets on view, kept in step with the ledger.

An event says which agent to look at again, and the ledger says what became of it. So no rule about
states is repeated here, and only the times of attempts are taken from the events themselves.
"""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any

import msgspec

from meshfleet.cli.inspector.link import PACE_SECONDS, Link
from meshfleet.model.errors import NotFound
from meshfleet.model.records import AgentView, FleetView
from meshfleet.model.spec import MAX_AGENTS
from meshfleet.model.states import Status
from meshfleet.model.wire import LONGEST_WAIT_MS

RECENT_FLEETS = 20

_ENDINGS: dict[str, Status] = {
    "agent_completed": "complete",
    "agent_retry_scheduled": "failed",
    "agent_failed_permanent": "failed",
    "agent_interrupted_recovered": "interrupted",
    "agent_cancelled": "cancelled",
    "agent_requeued": "cancelled",
}
_CHANGING_NOTHING = {"heartbeat", "receipt_written"}


@dataclass(slots=True)
class Attempt:
    run: int
    turn: int
    started_at: int
    ended_at: int | None = None
    status: Status = "running"
    reason: str | None = None


@dataclass(eq=False)
class Branch:
    """A fleet. Its agents and their attempts are read only while it is unfolded."""

    fleet: FleetView
    counts: dict[Status, int]
    unfolded: bool
    agents: dict[str, AgentView] = field(default_factory=dict)  # in the fleet's order
    attempts: dict[str, list[Attempt]] = field(default_factory=lambda: defaultdict(list))
    cursor: int = 0
    reading: asyncio.Lock = field(default_factory=asyncio.Lock)

    def record(self, event: dict[str, Any]) -> None:
        attempts = self.attempts[event["agent_id"]]
        if event["event"] == "agent_started":
            attempts.append(Attempt(event["run"], event["turn"], event["timestamp"]))
        elif event["event"] in _ENDINGS and attempts and attempts[-1].ended_at is None:
            last = attempts[-1]
            last.ended_at, last.status = event["timestamp"], _ENDINGS[event["event"]]
            last.reason = event.get("reason") or event.get("last_error")


class Board:
    """One fleet and those below it, or with no `root_id`, all that run and the latest that have ended."""

    def __init__(self, link: Link, root_id: str | None, on_change: Callable[[], None]) -> None:
        self.branches: dict[str, Branch] = {}
        self._link = link
        self._root_id = root_id
        self._on_change = on_change
        self._foreign: set[str] = set()

    async def follow(self) -> None:
        news = await self._link.read("read_events", limit=1)
        await self._survey()
        while True:
            self._on_change()
            await asyncio.sleep(0 if news.get("more") else PACE_SECONDS)
            changed: list[str] = []
            while not changed:
                news = await self._link.read("read_events", cursor=news["cursor"], wait_ms=LONGEST_WAIT_MS)
                changed = [e.get("fleet_id") for e in news["events"] if e["event"] not in _CHANGING_NOTHING]
            # A fleet's cost counts those below it, so its ancestors have changed too.
            for fleet_id in dict.fromkeys(above for one in changed for above in self._lineage(one)):
                await self._update(fleet_id)

    async def unfold(self, branch: Branch) -> None:
        branch.unfolded = True
        await self._update(branch.fleet.id)
        self._on_change()

    def label(self, agent_id: str) -> str:
        found = (branch.agents[agent_id] for branch in self.branches.values() if agent_id in branch.agents)
        return next((agent.label for agent in found), agent_id)

    def _lineage(self, fleet_id: str | None) -> list[str]:
        if fleet_id is None or fleet_id in self._foreign:
            return []
        branch = self.branches.get(fleet_id)
        return [fleet_id, *self._lineage(branch.fleet.parent_fleet_id if branch else None)]

    async def _survey(self) -> None:
        if self._root_id:
            await self._update(self._root_id)
        else:
            async for branch in self._list(status="running"):
                self.branches[branch.fleet.id] = branch
        # A fleet is younger than the one that spawned it, so the list need not be read past the oldest root.
        oldest = min((branch.fleet.created_at for branch in self.branches.values()), default=float("inf"))
        wanted, nested = 0 if self._root_id else RECENT_FLEETS, []
        async for branch in self._list():
            if branch.fleet.parent_fleet_id:
                nested.append(branch)
            elif wanted:
                wanted -= 1
                self.branches.setdefault(branch.fleet.id, branch)
            if not wanted and branch.fleet.created_at < oldest:
                break
        for branch in reversed(nested):
            if branch.fleet.parent_fleet_id in self.branches:
                branch.unfolded = True if self._root_id else branch.unfolded
                self.branches.setdefault(branch.fleet.id, branch)
        for branch in itertools.islice(self.branches.values(), 1):
            branch.unfolded = True
        for branch in list(self.branches.values()):
            if branch.unfolded and not branch.cursor:
                await self._update(branch.fleet.id)

    async def _list(self, **filters: object) -> AsyncIterator[Branch]:
        cursor = None
        while True:
            reply = await self._link.read("list_fleets", cursor=cursor, limit=100, **filters)
            for fleet in reply["fleets"]:
                yield Branch(msgspec.convert(fleet, FleetView), fleet["counts"], fleet["status"] == "running")
            if not (cursor := reply.get("next_cursor")):
                return

    async def _update(self, fleet_id: str) -> None:
        try:
            if branch := self.branches.get(fleet_id) or await self._adopt(fleet_id):
                async with branch.reading:
                    await self._catch_up(branch)
        except NotFound:  # it was pruned
            self.branches.pop(fleet_id, None)

    async def _adopt(self, fleet_id: str) -> Branch | None:
        reply = await self._link.read("fleet_status", fleet_id=fleet_id, offset=MAX_AGENTS)
        fleet = msgspec.convert(reply["fleet"], FleetView)
        if self._root_id in (None, fleet_id) or fleet.parent_fleet_id in self.branches:
            return self.branches.setdefault(fleet_id, Branch(fleet, reply["counts"], unfolded=True))
        self._foreign.add(fleet_id)
        return None

    async def _catch_up(self, branch: Branch) -> None:
        touched: set[str] = set()
        more = wants_agents = branch.unfolded
        while more:
            news = await self._link.read("read_events", fleet_id=branch.fleet.id, cursor=branch.cursor)
            branch.cursor, more = news["cursor"], news.get("more", False)
            for event in news["events"]:
                if "agent_id" in event and event["event"] not in _CHANGING_NOTHING:
                    touched.add(event["agent_id"])
                    branch.record(event)
        # Read only the pages that hold a touched agent, and then whatever follows the agents known so far.
        stale = [position for position, agent_id in enumerate(branch.agents) if agent_id in touched]
        read_to = 0
        for position in stale:
            if position >= read_to:
                read_to = position + await self._read_page(branch, position)
        if not stale:
            await self._read_page(branch, len(branch.agents) if wants_agents else MAX_AGENTS)
        while wants_agents and (known := len(branch.agents)) < sum(branch.counts.values()):
            await self._read_page(branch, known)
            wants_agents = len(branch.agents) > known  # a damaged ledger must not hold the view here

    async def _read_page(self, branch: Branch, offset: int) -> int:
        reply = await self._link.read("fleet_status", fleet_id=branch.fleet.id, offset=offset)
        branch.fleet, branch.counts = msgspec.convert(reply["fleet"], FleetView), reply["counts"]
        branch.agents.update((agent.id, agent) for agent in msgspec.convert(reply["agents"], list[AgentView]))
        return len(reply["agents"])
