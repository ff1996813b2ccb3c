"""How agents have fared."""

import collections
import math
from collections.abc import Iterator

import trio

from meshfleet.ledger.store import Store
from meshfleet.model.outcome import NO_USAGE, Usage
from meshfleet.model.records import Record
from meshfleet.model.spec import Arguments
from meshfleet.model.states import FleetStatus, Status
from meshfleet.tools.caller import Caller
from meshfleet.tools.registry import Count, Id, operation

ROWS_AT_A_TIME = 300  # about a millisecond's work, after which other calls get their turn


class GetMetrics(Arguments):
    fleet_id: Id | None = None
    since: Count = 0


class Figures(Record, kw_only=True):
    agents: int
    counts: dict[Status, int]
    retries: int
    success_rate: float | None = None
    p50_ms: int | None = None
    p95_ms: int | None = None
    max_ms: int | None = None
    usage: Usage
    unknown_cost_agents: int


class Metrics(Record):
    fleets: dict[FleetStatus, int]
    total: Figures
    runtimes: dict[str, Figures]


class _Agent(Record, gc=False):
    """The few fields of a stored agent that count here."""

    status: Status
    runtime: str = "imported"
    retry_count: int = 0
    started_at: int | None = None
    completed_at: int | None = None
    usage: Usage = NO_USAGE


class _Tally:
    def __init__(self) -> None:
        self.counts: collections.Counter[Status] = collections.Counter()
        self.durations: list[int] = []
        self.usage = Usage()
        self.retries = self.unpriced = 0

    def add(self, agent: _Agent) -> None:
        self.counts[agent.status] += 1
        self.retries += agent.retry_count
        if agent.status == "complete" and agent.started_at and agent.completed_at:
            self.durations.append(agent.completed_at - agent.started_at)
        if agent.usage is not NO_USAGE:
            self.usage += agent.usage
            self.unpriced += agent.usage.cost_usd is None and agent.usage.tokens > 0

    def absorb(self, other: "_Tally") -> None:
        self.counts += other.counts
        self.durations += other.durations
        self.usage += other.usage
        self.retries += other.retries
        self.unpriced += other.unpriced

    def figures(self) -> Figures:
        self.durations.sort()
        judged = self.counts["complete"] + self.counts["failed"] + self.counts["interrupted"]
        return Figures(
            agents=self.counts.total(),
            counts=dict(self.counts),
            retries=self.retries,
            success_rate=self.counts["complete"] / judged if judged else None,
            p50_ms=self._percentile(0.5),
            p95_ms=self._percentile(0.95),
            max_ms=self._percentile(1),
            usage=self.usage,
            unknown_cost_agents=self.unpriced,
        )

    def _percentile(self, share: float) -> int | None:
        return self.durations[math.ceil(share * len(self.durations)) - 1] if self.durations else None


@operation(GetMetrics, listed=False, waits=True, read_only=True)
async def get_metrics(caller: Caller, args: GetMetrics) -> Metrics:
    """Success rate, durations, tokens and cost of agents, in all and for each runtime.

    It counts one fleet, or those created from the timestamp `since` on. `success_rate` is the share of
    complete agents among the complete, failed and interrupted. Durations are those of complete agents,
    from the first launch to the end. `retries` are those of each agent's latest turn.
    """
    store = caller.store
    fleets: collections.Counter[FleetStatus] = collections.Counter()
    tallies: dict[str, _Tally] = collections.defaultdict(_Tally)
    stretch = "SELECT data FROM agents WHERE fleet_id = ? AND position >= ? ORDER BY position LIMIT ?"
    rows = 0
    for fleet_id, status in _fleets(store, args.fleet_id and caller.fleet_id(args.fleet_id), args.since):
        fleets[status] += 1
        position = 0
        while True:
            agents = list(store.records(_Agent, stretch, fleet_id, position, ROWS_AT_A_TIME))
            for agent in agents:
                tallies[agent.runtime].add(agent)
            position, rows = position + len(agents), rows + len(agents) + 1
            if rows >= ROWS_AT_A_TIME:
                rows = 0
                await trio.lowlevel.checkpoint()
            if len(agents) < ROWS_AT_A_TIME:
                break
    total, runtimes = _Tally(), {}
    for runtime, tally in sorted(tallies.items()):
        runtimes[runtime] = tally.figures()
        total.absorb(tally)
        await trio.lowlevel.checkpoint()
    return Metrics(dict(fleets), total.figures(), runtimes)


def _fleets(store: Store, only: str | None, since: int) -> Iterator[tuple[str, FleetStatus]]:
    """No cursor is open between two items."""
    if only:
        yield from store.rows(
            "SELECT id, status FROM fleets WHERE id = ? AND created_at >= ?", only, since
        ).fetchall()
        return
    later = (
        "SELECT id, status, created_at, rowid FROM fleets WHERE (created_at, rowid) > (?, ?) "
        "ORDER BY created_at, rowid LIMIT ?"
    )
    after = since, -1
    while found := store.rows(later, *after, ROWS_AT_A_TIME).fetchall():
        yield from (row[:2] for row in found)
        after = found[-1][2:]
