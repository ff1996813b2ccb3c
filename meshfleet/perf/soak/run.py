"""Running a soak: set the stage, keep users at work, watch the daemon, let all come to rest, and check."""

import collections
import contextlib
import functools
import itertools
import json
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import psutil
import trio

from meshfleet.actors.supervisor import background
from meshfleet.client.blocking import BlockingClient
from meshfleet.model.errors import MeshError
from meshfleet.perf.profile import Profile
from meshfleet.perf.report import Report, progress
from meshfleet.perf.sandbox import Sandbox
from meshfleet.perf.soak import vitals
from meshfleet.perf.soak.chaos import Chaos
from meshfleet.perf.soak.checker import Checker
from meshfleet.perf.soak.journal import Journal
from meshfleet.perf.soak.plants import PLANTS
from meshfleet.perf.soak.subscribing import DAEMON_GONE, subscription
from meshfleet.perf.work import commands, eventually, finish, follow
from meshfleet.processes.startup import python_module

SETTINGS = {
    "MESHFLEET_RETRY_BASE_MS": "100",
    "MESHFLEET_STOP_GRACE_MS": "200",
    "MESHFLEET_HEARTBEAT_MS": "1000",
    "MESHFLEET_EVENTS_LOG_BYTES": str(4 * 2**20),  # so that a long soak rotates the log
    "SOAK_PYTHON": sys.executable,
}
BACKLOG_MESSAGES = 100  # of 60 KB: more than a loopback connection buffers
SAMPLES = 400
PATIENCE_SECONDS = 60  # for a call to return, and for the last fleets to end


class Soak:
    def __init__(self, sandbox: Sandbox, profile: Profile, *, chaos: bool) -> None:
        self.sandbox = sandbox
        self.series: vitals.Series = collections.defaultdict(list)
        self._profile = profile
        self._chaos = chaos
        self._journal = Journal(sandbox.root)
        self._step = max(profile.duration / SAMPLES, 0.25)
        self._stopping = trio.Event()
        self._pushed: str | None = None  # the last message that the subscriber got

        sandbox.env |= SETTINGS
        for name in ("soak-agent", "opencode"):
            sandbox.install(name, Path(__file__).with_name("agent.sh").read_text())
        self.call = sandbox.client().call
        spawned = self.call("spawn_fleet", agents=commands(profile.users + 2, "soak-agent"))
        self._post_office = finish(self.call, spawned["fleet_id"])["fleet_id"]
        backlog, self._watched, *self._inboxes = spawned["agent_ids"]
        for number in range(BACKLOG_MESSAGES):
            self.call(
                "send_message", to_agent_id=backlog, type="result", payload=f"backlog {number} ".ljust(60_000)
            )
        self._backlog_url, self._watched_url = (
            self.call("subscribe_inbox", agent_id=inbox)["stream_url"] for inbox in (backlog, self._watched)
        )
        # The daemon imports the rest now: under a limit on file size, Python would cache half a module.
        with contextlib.closing(sandbox.mcp()) as editor:
            editor.call("route_work", description="anything")
        self._at_rest = vitals.measure(sandbox, self.call)
        self._started = time.time()

    async def work(self) -> None:
        """Returns once the users have left, and all that they began has ended or has had its time."""
        async with background() as subscriber:
            subscriber.start_soon(self._subscribe)
            async with trio.open_nursery() as users:
                for seat in range(self._profile.users):
                    users.start_soon(self._keep_user, seat)
                with trio.move_on_after(self._profile.duration):
                    async with background() as during:
                        if self._chaos:
                            chaos = Chaos(self.sandbox, self._profile.seed, self._backlog_url)
                            during.start_soon(chaos.run, self._profile.seconds_between_kills)
                        during.start_soon(self._watch)
                        await self._guard_disk()
                self._stopping.set()
            progress("waiting for the last fleets to end")
            await trio.to_thread.run_sync(eventually, self._is_at_rest, PATIENCE_SECONDS)

    async def _keep_user(self, seat: int) -> None:
        for life in itertools.count():
            user = {
                "name": f"user-{seat}.{life}",
                "seed": self._profile.seed,
                "pause": 1 / self._profile.steps_per_second,
                "through_mcp": seat % 2 == 1,
                "post_office": self._post_office,
                "inboxes": [self._watched, *self._inboxes],
                "own_inbox": self._inboxes[seat],
            }
            argv = [*python_module("meshfleet.perf.soak.user"), json.dumps(user)]
            with (self.sandbox.root / "users.log").open("ab") as log:
                process = await trio.lowlevel.open_process(
                    argv, stdin=subprocess.PIPE, stderr=log, env=self.sandbox.env, cwd=self.sandbox.project
                )
            assert process.stdin
            async with process.stdin, background() as nursery:
                nursery.start_soon(self._dismiss, process)
                code = await process.wait()
            if code >= 0 or self._stopping.is_set():
                return

    async def _dismiss(self, user: trio.Process) -> None:
        await self._stopping.wait()
        assert user.stdin
        await user.stdin.aclose()
        await trio.sleep(PATIENCE_SECONDS)
        self._journal.note("surprise", text=f"a user's call did not return in {PATIENCE_SECONDS} s")
        user.kill()

    async def _subscribe(self) -> None:
        """Follow one inbox for the whole soak, and resume from the cursor whenever the daemon has gone."""
        self._journal.note("subscribed", inbox=self._watched)
        cursor = 0
        while True:
            with contextlib.suppress(*DAEMON_GONE):
                async with subscription(f"{self._watched_url}&cursor={cursor}") as socket:
                    while frame := json.loads(await socket.get_message()):
                        cursor, self._pushed = frame["cursor"], frame["message"]["id"]
                        self._journal.note("pushed", id=self._pushed)
            await trio.sleep(0.1)

    async def _watch(self) -> None:
        # It never starts a daemon: that is for the users, the launcher and the keepers.
        with BlockingClient(self.sandbox.env, start=False) as client:
            measure = functools.partial(vitals.measure, self.sandbox, client.call)
            while True:
                with contextlib.suppress(MeshError, psutil.Error, FileNotFoundError):
                    for name, value in (await trio.to_thread.run_sync(measure)).items():
                        self.series[name].append((time.time() - self._started, value))
                await trio.sleep(self._step)

    async def _guard_disk(self) -> None:
        """Show progress, and return if the sandbox outgrows its limit."""
        while (used := await trio.to_thread.run_sync(self._disk_mib)) < self._profile.max_disk_mib:
            await trio.sleep(min(max(self._profile.duration / 10, 5), 60))
            rss = self.series[vitals.RSS][-1][1] if self.series else 0
            elapsed = time.time() - self._started
            progress(
                f"{elapsed:.0f} s of {self._profile.duration:g}: {rss:.0f} MiB RSS, {used:.0f} MiB on disk"
            )
        self._journal.note(
            "surprise", text=f"the soak ended early, with {used:.0f} MiB on disk (max_disk_mib)"
        )

    def _disk_mib(self) -> float:
        # A file may go while `du` looks, which only changes its exit code.
        listing = subprocess.run(["du", "-sk", self.sandbox.root], capture_output=True).stdout
        return int(listing.split()[0]) / 1024

    def _is_at_rest(self) -> bool:
        checker = Checker(self.sandbox, self.call)
        lagging = itertools.chain(checker.processes(), checker.endings(), checker.event_log())
        try:
            if self.call("get_health")["running_fleets"] or any(lagging):
                return False
            mail = list(follow(self.call, "get_inbox", "messages", agent_id=self._watched))
        except MeshError:  # the last fault may have been just now
            return False
        return not mail or mail[-1]["id"] == self._pushed

    def judge(self, report: Report, chart: Path | None) -> None:
        checker = Checker(self.sandbox, self.call)
        for name, violations in checker.invariants().items():
            report.require(name, list(violations()))
        journal = checker.journal
        counted = {
            "messages acknowledged": "sent",
            "fleets spawned": "spawned",
            "agent runs": "began",
            "calls with an unknown outcome": "outcome_unknown",
            "calls refused by a full store": "store_was_full",
        }
        report.figures |= {name: len(journal[kind]) for name, kind in counted.items()}
        report.figures |= sorted(collections.Counter(fault["name"] for fault in journal["fault"]).items())
        report.figures["MiB on disk"] = self._disk_mib()
        report.require(
            "work was done",
            [f"no user got as far as '{kind}'" for kind in ("sent", "spawned") if not journal[kind]],
        )

        latencies = [(entry["at"] - self._started, entry["ms"]) for entry in journal["latency"]]
        self.series[vitals.LATENCY] = vitals.medians(latencies, 4 * self._step)
        if latencies:
            report.time("send_message", [ms for _, ms in latencies])
        largest_wal = max((size for _, size in self.series[vitals.WAL]), default=0)
        report.gate("largest WAL", largest_wal, under=16, unit="MiB")
        if not self._chaos:
            vitals.judge_drift(report, self.series, self._profile.duration)
            now = vitals.measure(self.sandbox, self.call)
            for name in (vitals.DESCRIPTORS, vitals.TASKS):
                report.gate(f"{name} at rest", now[name] - self._at_rest[name], under=5, unit="more")
        if chart:
            kills = [
                fault["at"] - self._started for fault in journal["fault"] if fault["name"] == "daemon killed"
            ]
            vitals.draw(chart, self.series, self._profile.duration, kills)
            report.about["chart"] = str(chart)


def soak(
    sandbox: Sandbox,
    profile: Profile,
    report: Report,
    *,
    chaos: bool,
    plants: Sequence[str],
    chart: Path | None,
) -> None:
    run = Soak(sandbox, profile, chaos=chaos)
    try:
        trio.run(run.work)
    except* KeyboardInterrupt:
        raise KeyboardInterrupt from None
    for plant in plants:
        PLANTS[plant](sandbox)
    progress("checking")
    run.judge(report, chart)
