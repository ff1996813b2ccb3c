"""What processes cost: clients, commands, spawns, many live agents, and a daemon with nothing to do."""

import functools
import subprocess
import time

import psutil

from meshfleet.perf.bench import Bench, WorkloadFailed, memory_mib
from meshfleet.perf.report import sample, timed
from meshfleet.perf.sandbox import MESHFLEET
from meshfleet.perf.work import Call, commands, eventually, finish


def clients(bench: Bench) -> None:
    report = bench.report
    bench.connect()
    ready = report.time("a client of a running daemon, ready", sample(bench.connect, bench.profile.starts))
    report.gate("a client of a running daemon is ready", ready.p50, under=40, unit="ms")
    relay = psutil.Process(bench.connect().process.pid)
    report.gate("a client's memory", memory_mib([relay]), under=10, unit="MiB")
    call = bench.sandbox.client().call
    report.time("ping, from Python", sample(lambda: call("ping"), bench.profile.calls))


def cli(bench: Bench) -> None:
    sandbox = bench.sandbox
    fleet = _run_fleet(sandbox.client().call, 3)
    for arguments in (["--version"], ["ls"], ["status", fleet], ["results", fleet]):
        run = functools.partial(
            subprocess.run,
            [*MESHFLEET, *arguments],
            env=sandbox.env,
            cwd=sandbox.project,
            capture_output=True,
            text=True,
        )
        if (first := run()).returncode:
            raise WorkloadFailed(first.stderr)
        bench.report.time(f"meshfleet {arguments[0]}", sample(run, bench.profile.starts))


def spawn_overhead(bench: Bench) -> None:
    """A fleet of `true` commands, against the same processes with no supervision."""
    report, size, starts = bench.report, bench.profile.fleet, bench.profile.starts
    call = bench.connect().call

    def bare() -> None:
        for process in [subprocess.Popen(["true"], env=bench.sandbox.env) for _ in range(size)]:
            process.wait()

    _run_fleet(call, 1)
    one = report.time("1 command, spawn to result", sample(lambda: _run_fleet(call, 1), 4 * starts))
    report.gate("the original's gate, a spawn", one.p50, under=100, unit="ms")
    ours = report.time(f"{size} commands, spawn to results", sample(lambda: _run_fleet(call, size), starts))
    floor = report.time(f"{size} commands, as bare processes", sample(bare, starts))
    report.gate("spawn overhead for an agent", (ours.p50 - floor.p50) / size, under=10, unit="ms")


def _run_fleet(call: Call, size: int) -> str:
    reply = finish(call, call("spawn_fleet", agents=commands(size, "true"))["fleet_id"])
    if reply["status"] != "complete":
        raise WorkloadFailed(f"A fleet of `true` commands ended with {reply['counts']}.")
    return str(reply["fleet_id"])


def live_agents(bench: Bench) -> None:
    report, sandbox, size = bench.report, bench.sandbox, bench.profile.live_agents
    call = bench.connect(MESHFLEET_MAX_PARALLEL=str(size)).call
    daemon = psutil.Process(call("get_health")["pid"])
    report.gate("an idle daemon's CPU", _cpu_percent(daemon, bench.profile.idle_seconds), under=1, unit="%")

    # Each says itself that it runs, by adding one byte.
    arrivals = sandbox.project / "arrivals"
    arrivals.touch()
    agents = commands(size, "sh", "-c", "echo >>arrivals; exec sleep 3600")
    started = time.perf_counter()
    fleet = call("spawn_fleet", agents=agents)["fleet_id"]
    eventually(lambda: arrivals.stat().st_size >= size, bench.profile.workload_seconds / 2)
    live = f"{size:,} live agents"
    report.figures[f"{live}: all started (ms)"] = (time.perf_counter() - started) * 1000
    report.figures[f"{live}: the daemon's CPU (%)"] = _cpu_percent(daemon, bench.profile.idle_seconds)
    report.figures[f"{live}: the daemon's memory (MiB)"] = memory_mib([daemon])
    report.figures[f"{live}: memory with keepers and agents (MiB)"] = memory_mib(sandbox.processes())
    report.time(f"ping beside {live}", sample(lambda: call("ping"), bench.profile.calls))

    def sleepers() -> int:
        return sum("MESHFLEET_AGENT_ID" in process.info["environ"] for process in sandbox.processes())

    report.require(f"{live} run under one daemon", [] if (found := sleepers()) == size else [f"{found} do"])
    report.figures[f"{live}: all cancelled (ms)"] = timed(lambda: call("cancel_fleet", fleet_id=fleet))
    report.require("cancelling leaves no process", [f"{left} are left"] if (left := sleepers()) else [])


def _cpu_percent(process: psutil.Process, seconds: float) -> float:
    before = sum(process.cpu_times()[:2])
    time.sleep(seconds)
    return (sum(process.cpu_times()[:2]) - before) / seconds * 100
