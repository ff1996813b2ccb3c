"""The same workloads against Meshfleet and another MCP server, in turns."""

import collections
import statistics
from collections.abc import Sequence
from pathlib import Path

import msgspec

from meshfleet.perf.bench import OUR_SERVER, Workload, run_workload
from meshfleet.perf.profile import Profile
from meshfleet.perf.report import Report, progress

OURS, PEER = "meshfleet", "peer"
LARGEST_ROSTER = 1000  # the original takes minutes to register ten times as many


def compare(
    root: Path, profile: Profile, report: Report, peer: Sequence[str], workloads: Sequence[Workload]
) -> None:
    """Each figure is the median over the rounds, of a total or of a call's p50."""
    profile = msgspec.structs.replace(profile, rosters=[min(max(profile.rosters), LARGEST_ROSTER)])
    servers = [(OURS, OUR_SERVER), (PEER, peer)]
    results: dict[str, dict[str, list[float]]] = collections.defaultdict(lambda: {OURS: [], PEER: []})
    for workload in workloads:
        for number in range(1, profile.rounds + 1):
            for name, server in servers:
                progress(f"{workload.__name__} on {name}, round {number} of {profile.rounds}")
                run_workload(workload, root, profile, found := Report(), server)
                medians = {f"{figure} (ms)": timing.p50 for figure, timing in found.timings.items()}
                for figure, value in (medians | found.figures).items():
                    results[figure][name].append(value)
                for invariant, check in found.invariants.items():
                    if report.invariants.setdefault(f"{name}: {invariant}", check).ok:
                        report.invariants[f"{name}: {invariant}"] = check
            servers.reverse()  # so that neither always follows the other's writes
    for figure, by_server in results.items():
        row = {name: statistics.median(values) for name, values in by_server.items() if values}
        report.comparison[figure] = row | (
            {"peer / meshfleet": row[PEER] / row[OURS]} if len(row) == 2 else {}
        )
