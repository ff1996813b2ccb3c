"""`python -m meshfleet.perf`. Exits with 1 when a gate or an invariant fails, and with 2 on bad input."""

import contextlib
import os
import platform
import re
import shlex
import shutil
import signal
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import msgspec
import typer

import meshfleet
from meshfleet.model.errors import InvalidRequest
from meshfleet.perf import compare as comparing
from meshfleet.perf.bench import Workload, run_workload
from meshfleet.perf.load import history, inside, processes, streams
from meshfleet.perf.profile import Profile, load_profile
from meshfleet.perf.report import Report, progress
from meshfleet.perf.sandbox import Sandbox
from meshfleet.perf.soak import run as soaking
from meshfleet.perf.soak.plants import PLANTS
from meshfleet.perf.workloads import WORKLOADS

LOAD: list[Workload] = [
    *WORKLOADS,
    *(inside.ranking, inside.ledger, inside.actors, streams.websockets, history.history),
    *(processes.clients, processes.cli, processes.spawn_overhead, processes.live_agents),
]

app = typer.Typer(
    help="Measure and stress Meshfleet, in a throwaway home and on loopback only.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

ProfileName = Annotated[str, typer.Option("--profile", help="quick, full, smoke, or a TOML file.")]
Only = Annotated[str | None, typer.Option(metavar="A,B", help="Run only these workloads.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
Keep = Annotated[bool, typer.Option("--keep", help="Keep the throwaway folder, with its ledger and logs.")]


def _profile(name: str, **overrides: object) -> Profile:
    try:
        return load_profile(name, **overrides)
    except InvalidRequest as error:
        raise typer.BadParameter(str(error)) from None


def _known(names: list[str] | None, choices: list[str]) -> list[str]:
    if unknown := [name for name in names or () if name not in choices]:
        raise typer.BadParameter(f"{unknown[0]} is not one of: {', '.join(choices)}.")
    return names or []


def _chosen(only: str | None, workloads: list[Workload]) -> list[Workload]:
    names = _known(only.split(",") if only else None, [workload.__name__ for workload in workloads])
    return [workload for workload in workloads if not names or workload.__name__ in names]


def _command(text: str) -> list[str]:
    """The peer runs in the sandbox's folder, so paths from this one are made absolute."""
    try:
        words = [os.path.expanduser(word) for word in shlex.split(text)]
    except ValueError as error:
        raise typer.BadParameter(f"--peer cannot be split into words: {error}.") from None
    if not (words and (program := shutil.which(words[0]))):
        raise typer.BadParameter(f"--peer must begin with a program, and '{text}' does not.")
    rest = (os.path.abspath(word) if os.path.isfile(word) else word for word in words[1:])
    return [os.path.abspath(program), *rest]


def _seconds(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([smh]?)", text.strip().lower())):
        raise typer.BadParameter(f"{text} is not a duration such as 90, 90s, 30m or 2h.")
    return float(match[1]) * {"m": 60, "h": 3600}.get(match[2], 1)


def _end_as_on_ctrl_c() -> None:
    """So that a run which is told to stop still closes its sandbox."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda *_: signal.raise_signal(signal.SIGINT))


@contextlib.contextmanager
def _reporting(profile: Profile, *, as_json: bool, keep: bool = False) -> Iterator[tuple[Path, Report]]:
    """A throwaway folder, and a report that is printed when the block ends."""
    _end_as_on_ctrl_c()
    machine = f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores"
    about = {"meshfleet": meshfleet.__version__, "python": platform.python_version(), "machine": machine}
    report = Report(about=about | {"seed": profile.seed})
    root = Path(tempfile.mkdtemp(prefix="mf-perf-"))
    try:
        yield root, report
    finally:
        if keep:
            progress(f"kept {root}")
        else:
            shutil.rmtree(root)
    passed = report.passed(gates=profile.gates)
    if as_json:
        print(msgspec.json.encode({"ok": passed, **msgspec.to_builtins(report)}).decode())
    else:
        report.show()
    raise typer.Exit(0 if passed else 1)


@app.command()
def load(only: Only = None, profile_name: ProfileName = "quick", as_json: AsJson = False) -> None:
    """Time each part, through what users call and in process, and check the gates."""
    profile, workloads = _profile(profile_name), _chosen(only, LOAD)
    with _reporting(profile, as_json=as_json) as (root, report):
        for number, workload in enumerate(workloads, start=1):
            progress(f"{workload.__name__} ({number} of {len(workloads)})")
            run_workload(workload, root, profile, report)


@app.command()
def compare(
    peer: Annotated[str, typer.Option(metavar="COMMAND", help="How to start the other MCP server.")],
    only: Only = None,
    profile_name: ProfileName = "quick",
    as_json: AsJson = False,
) -> None:
    """Run the same MCP workloads against Meshfleet and another server, in turns."""
    profile, workloads, argv = _profile(profile_name), _chosen(only, WORKLOADS), _command(peer)
    with _reporting(profile, as_json=as_json) as (root, report):
        report.about["peer"] = peer
        comparing.compare(root, profile, report, argv, workloads)


@app.command()
def soak(
    duration: Annotated[
        float | None, typer.Option(parser=_seconds, metavar="TIME", help="Such as 90s, 30m or 2h.")
    ] = None,
    chaos: Annotated[
        bool, typer.Option("--chaos", help="Kill processes, stall subscribers and fill the store meanwhile.")
    ] = False,
    seed: Annotated[int | None, typer.Option(help="Of the work and the faults.")] = None,
    plant: Annotated[
        list[str] | None,
        typer.Option(metavar="FAULT", help=f"Do damage for the checker to find: {', '.join(PLANTS)}."),
    ] = None,
    chart: Annotated[Path, typer.Option(dir_okay=False, help="Where the SVG chart goes.")] = Path("soak.svg"),
    profile_name: ProfileName = "quick",
    as_json: AsJson = False,
    keep: Keep = False,
) -> None:
    """Do mixed work for a long time, track the daemon's resources, and check that nothing was lost."""
    profile, plants = _profile(profile_name, duration=duration, seed=seed), _known(plant, list(PLANTS))
    if not os.access(chart.parent, os.W_OK):
        raise typer.BadParameter(f"{chart} cannot be written. Give --chart another place.")
    with (
        _reporting(profile, as_json=as_json, keep=keep) as (root, report),
        contextlib.closing(Sandbox(root)) as sandbox,
    ):
        soaking.soak(sandbox, profile, report, chaos=chaos, plants=plants, chart=chart)


if __name__ == "__main__":
    app(prog_name="python -m meshfleet.perf")
