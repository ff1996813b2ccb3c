"""What a run found, and showing it."""

import math
import sys
import time
from collections.abc import Callable, Sequence

import msgspec
from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

EXAMPLES = 3  # of a broken invariant's violations


class Timing(msgspec.Struct):
    """In milliseconds."""

    p50: float
    p95: float
    p99: float
    samples: int

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Timing":
        ordered = sorted(samples)
        p50, p95, p99 = (ordered[math.ceil(len(ordered) * share) - 1] for share in (0.5, 0.95, 0.99))
        return cls(p50, p95, p99, len(ordered))


class Check(msgspec.Struct):
    ok: bool
    detail: str


class Report(msgspec.Struct, omit_defaults=True):
    """An invariant holds on any machine. A gate is a limit on a measurement, so a busy machine can miss it."""

    about: dict[str, object] = {}
    timings: dict[str, Timing] = {}
    figures: dict[str, float] = {}
    comparison: dict[str, dict[str, float]] = {}
    gates: dict[str, Check] = {}
    invariants: dict[str, Check] = {}

    def time(self, name: str, samples: Sequence[float]) -> Timing:
        self.timings[name] = Timing.of(samples)
        return self.timings[name]

    def gate(self, name: str, value: float, *, under: float, unit: str) -> None:
        self.gates[f"{name}: under {under:g} {unit}"] = Check(value < under, f"{number(value)} {unit}")

    def require(self, name: str, violations: Sequence[str]) -> None:
        rest = [f"and {len(violations) - EXAMPLES} more"] if len(violations) > EXAMPLES else []
        self.invariants[name] = Check(not violations, "\n".join([*violations[:EXAMPLES], *rest]))

    def passed(self, *, gates: bool) -> bool:
        return all(check.ok for check in [*self.invariants.values(), *(self.gates.values() if gates else ())])

    def show(self) -> None:
        console = Console(width=None if sys.stdout.isatty() else 150, markup=False, highlight=False)
        console.print(", ".join(f"{name}: {value}" for name, value in self.about.items()))
        tables = [
            _table("Milliseconds", {name: msgspec.structs.asdict(row) for name, row in self.timings.items()}),
            _table("Figure", {name: {"value": value} for name, value in self.figures.items()}),
            _table("Lower is better", self.comparison),
            _verdicts("Gate", self.gates),
            _verdicts("Invariant", self.invariants),
        ]
        for table in tables:
            if table.rows:
                console.print(table)


def _table(title: str, rows: dict[str, dict[str, float]]) -> Table:
    headings = list(dict.fromkeys(heading for row in rows.values() for heading in row))
    table = Table(title, *(Column(heading, justify="right") for heading in headings), box=box.SIMPLE_HEAD)
    for name, row in rows.items():
        table.add_row(name, *(number(row[heading]) if heading in row else "-" for heading in headings))
    return table


def _verdicts(title: str, checks: dict[str, Check]) -> Table:
    table = Table("", title, Column("", overflow="fold"), box=box.SIMPLE_HEAD)
    for name, check in checks.items():
        table.add_row(Text("ok", "green") if check.ok else Text("FAILED", "bold red"), name, check.detail)
    return table


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def timed(action: Callable[[], object]) -> float:
    """How many milliseconds `action` takes."""
    started = time.perf_counter()
    action()
    return (time.perf_counter() - started) * 1000


def sample(action: Callable[[], object], times: int) -> list[float]:
    return [timed(action) for _ in range(times)]
