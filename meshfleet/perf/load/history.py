"""Whether anything grows with history: the same calls on a small ledger and a large one, in turns."""

import contextlib
import functools
import os
from collections.abc import Callable

import psutil

from meshfleet.model.records import now
from meshfleet.perf.bench import Bench
from meshfleet.perf.report import Timing, progress, sample, timed
from meshfleet.perf.sandbox import Sandbox
from meshfleet.perf.work import commands, eventually, finish

MOST_GROWTH = 1.5
MESSAGES_FOR_AN_AGENT = 10
PAST_FLEET = 100  # agents
PAGE = 10  # what the small ledger can fill, so that both give replies of one size


class History:
    """A ledger that was filled through the public operations. Its oldest fleet is the one that is probed."""

    def __init__(self, bench: Bench, sandbox: Sandbox, messages: int) -> None:
        self.label = f"{messages:,} messages"
        self._bench = bench
        self._sandbox = sandbox
        self._call = call = sandbox.client().call
        spawned = call("spawn_fleet", agents=commands(3, "echo", "finished"), name="probed")
        self._fleet = finish(call, spawned["fleet_id"])["fleet_id"]
        self._sender, self._quiet, self._deep = spawned["agent_ids"]
        progress(f"  filling a ledger with {self.label}")
        step = PAST_FLEET * MESSAGES_FOR_AN_AGENT
        for done in range(0, messages, step):
            self._add_past_fleet(min(step, messages - done))
        call("send_messages", messages=[bench.mail(self._fleet, self._sender, self._quiet) for _ in range(5)])

    def _add_past_fleet(self, messages: int) -> None:
        """One process fails, and all that depend on it are skipped. Half of the mail goes to one deep inbox."""
        first, *rest = commands(max(1, messages // MESSAGES_FOR_AN_AGENT), "false")
        agents = [first | {"name": "first"}, *(agent | {"depends_on": ["first"]} for agent in rest)]
        spawned = self._call("spawn_fleet", agents=agents, max_attempts=1)
        fleet, ids = finish(self._call, spawned["fleet_id"])["fleet_id"], spawned["agent_ids"]
        mail = [
            self._bench.mail(fleet, ids[0], self._bench.chance.choice(ids))
            if number % 2
            else self._bench.mail(self._fleet, self._sender, self._deep)
            for number in range(messages)
        ]
        self._call("send_messages", messages=mail)

    def start_up(self) -> float:
        with contextlib.suppress(psutil.NoSuchProcess):
            daemon = psutil.Process(self._call("stop_daemon")["pid"])
            eventually(lambda: daemon.status() == psutil.STATUS_ZOMBIE, 60)
        return timed(lambda: self._call("get_health"))

    def probes(self) -> dict[str, Callable[[], float]]:
        """Each makes one call over MCP, and returns its time."""
        call, fleet, deep = self._sandbox.mcp().call, self._fleet, self._deep

        def probe(tool: str, **arguments: object) -> Callable[[], float]:
            return functools.partial(timed, functools.partial(call, tool, **arguments))

        def ack() -> float:
            sent = call("send_message", **self._bench.mail(fleet, self._sender, deep))
            return probe("ack_message", agent_id=deep, message_id=sent["message_id"])()

        return {
            "get_inbox": probe("get_inbox", agent_id=self._quiet),
            "get_inbox, a page of a deep one": probe("get_inbox", agent_id=deep, limit=PAGE),
            "get_inbox, since, of a deep one": probe("get_inbox", agent_id=deep, since=now()),
            "fleet_status": probe("fleet_status", fleet_id=fleet),
            "fleet_status, by name": probe("fleet_status", fleet_id="probed"),
            "list_fleets": probe("list_fleets", limit=PAGE),
            "list_fleets, by status": probe("list_fleets", status="complete", cwd=".", limit=PAGE),
            "collect_results": probe("collect_results", fleet_id=fleet),
            "wait_fleet": probe("wait_fleet", fleet_id=fleet),
            "read_output": probe("read_output", agent_id=deep),
            "read_events": probe("read_events", limit=PAGE),
            "read_events, of a fleet": probe("read_events", fleet_id=fleet, limit=PAGE),
            "list_messages, of a fleet": probe("list_messages", fleet_id=fleet, limit=PAGE),
            "get_health": probe("get_health"),
            "send_message": probe("send_message", **self._bench.mail(fleet, self._sender, deep)),
            "ack_message": ack,
        }


def history(bench: Bench) -> None:
    report, profile = bench.report, bench.profile
    # It shares the HOME, by which the sandbox knows its processes.
    other = Sandbox(bench.sandbox.root, MESHFLEET_HOME=str(bench.sandbox.root / "large"))
    with contextlib.closing(other):
        small, large = (
            History(bench, bench.sandbox, profile.ledgers[0]),
            History(bench, other, profile.ledgers[1]),
        )

        def contrast(name: str, times: int, *probes: Callable[[], float]) -> Timing:
            turns = [[probe() for probe in probes] for _ in range(times)]
            before, after = (
                report.time(f"{name}, {ledger.label}", samples)
                for ledger, samples in zip((small, large), zip(*turns, strict=True), strict=True)
            )
            report.gate(f"{name}, large over small", after.p50 / before.p50, under=MOST_GROWTH, unit="x")
            return after

        contrast("start-up", profile.starts, small.start_up, large.start_up)
        on_small, on_large = small.probes(), large.probes()
        timings = {name: contrast(name, profile.calls, on_small[name], on_large[name]) for name in on_small}
        report.gate(f"get_inbox beside {large.label}", timings["get_inbox"].p50, under=1, unit="ms")
        own_time = timings["ack_message"].p50 - _fsync(bench).p50
        report.gate(f"ack_message beside {large.label}, the fsync aside", own_time, under=1, unit="ms")


def _fsync(bench: Bench) -> Timing:
    with (bench.sandbox.root / "page").open("wb", buffering=0) as file:

        def rewrite() -> None:
            os.pwrite(file.fileno(), bytes(4096), 0)
            os.fsync(file.fileno())

        return bench.report.time("a bare write and fsync", sample(rewrite, bench.profile.calls))
