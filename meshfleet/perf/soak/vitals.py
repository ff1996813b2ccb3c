"""The daemon's vital signs during a soak: sampling them, judging their drift, and drawing them."""

import collections
import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

from meshfleet.perf.report import Report, number
from meshfleet.perf.sandbox import Sandbox
from meshfleet.perf.work import Call

Series = dict[str, list[tuple[float, float]]]  # by name: the seconds since the start, and a value

RSS, DESCRIPTORS, TASKS, PROCESSES, WAL = "RSS (MiB)", "descriptors", "tasks", "processes", "WAL (MiB)"
LATENCY = "send_message, median (ms)"
WARM_UP = 0.2  # of the duration; drift compares the stretch of this length after it with the last

WIDTH, PANEL, LEFT, TOP, GAP = 800, 80, 60, 34, 42


def measure(sandbox: Sandbox, call: Call) -> dict[str, float]:
    health = call("get_health")
    daemon = psutil.Process(health["pid"])
    return {
        RSS: daemon.memory_info().rss / 2**20,
        DESCRIPTORS: daemon.num_fds(),
        TASKS: health["tasks"],
        PROCESSES: len(sandbox.processes()),
        WAL: (sandbox.home / "ledger.db-wal").stat().st_size / 2**20,
    }


def medians(points: Sequence[tuple[float, float]], step: float) -> list[tuple[float, float]]:
    buckets = collections.defaultdict(list)
    for at, value in points:
        buckets[at // step * step].append(value)
    return [(at, statistics.median(values)) for at, values in sorted(buckets.items())]


def judge_drift(report: Report, series: Series, duration: float) -> None:
    """For a daemon that lived through the whole soak."""
    growth = {}
    for name, points in series.items():
        early = [value for at, value in points if WARM_UP <= at / duration < 2 * WARM_UP]
        late = [value for at, value in points if at / duration >= 1 - WARM_UP]
        if early and late:
            before, after = statistics.median(early), statistics.median(late)
            report.figures |= {f"{name}, after warm-up": before, f"{name}, at the end": after}
            growth[name] = (after / before - 1) * 100 if before else 0
    # Too short a soak to tell misses the gate.
    report.gate("RSS growth after warm-up", growth.get(RSS, float("inf")), under=10, unit="%")
    report.gate("latency drift after warm-up", growth.get(LATENCY, float("inf")), under=50, unit="%")


def draw(path: Path, series: Series, duration: float, kills: Sequence[float]) -> None:
    """One panel for each series, from zero up. The warm-up is shaded, and each daemon kill has a tick."""
    height = TOP + len(series) * (PANEL + GAP)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{LEFT + WIDTH + 30}" height="{height}" '
        'font-family="sans-serif" font-size="12" fill="#333">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    legend = "red ticks: daemon kills" if kills else "shaded: warm-up"
    parts.append(f'<text x="{LEFT + WIDTH}" y="{TOP - 8}" text-anchor="end">{legend}</text>')
    for index, (name, points) in enumerate(series.items()):
        parts.append(f'<g transform="translate({LEFT} {TOP + index * (PANEL + GAP)})">')
        parts += [*_panel(name, points, duration, kills), "</g>"]
    path.write_text("\n".join([*parts, "</svg>\n"]))


def _panel(
    name: str, points: Sequence[tuple[float, float]], duration: float, kills: Sequence[float]
) -> Iterator[str]:
    highest = max((value for _, value in points), default=0) or 1
    step = 10 ** math.floor(math.log10(highest))
    top = (highest // step + 1) * step

    def x(at: float) -> str:
        return f"{min(at / duration, 1) * WIDTH:.1f}"

    if not kills:
        yield f'<rect width="{WIDTH * WARM_UP}" height="{PANEL}" fill="#f0f0f0"/>'
    yield f'<rect width="{WIDTH}" height="{PANEL}" fill="none" stroke="#bbb"/>'
    yield f'<text y="-8" font-weight="bold">{name}</text>'
    for y, value in (10, top), (PANEL, 0):
        yield f'<text x="-6" y="{y}" text-anchor="end">{number(value)}</text>'
    for at in (duration * fifth / 5 for fifth in range(6)):
        yield f'<text x="{x(at)}" y="{PANEL + 14}" text-anchor="middle" fill="#777">{number(at)} s</text>'
    yield f'<path stroke="#d33" d="{"".join(f"M{x(at)} {PANEL}v-6" for at in kills)}"/>'
    line = " ".join(f"{x(at)},{PANEL * (1 - value / top):.1f}" for at, value in points)
    yield f'<polyline fill="none" stroke="#1f6fb2" stroke-width="1.5" points="{line}"/>'
