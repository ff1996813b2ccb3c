import json
import shlex
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from meshfleet.perf.__main__ import app
from meshfleet.perf.bench import OUR_SERVER
from meshfleet.perf.profile import READY, load_profile
from meshfleet.perf.report import Report, Timing


def perf(folder, *arguments):
    """Run it away from the checkout, and see that it leaves nothing behind."""
    temporary = folder / "tmp"
    temporary.mkdir(exist_ok=True)
    argv = [sys.executable, "-m", "meshfleet.perf", *arguments]
    env = {"TMPDIR": str(temporary), "PATH": "/usr/bin:/bin"}
    done = subprocess.run(argv, cwd=folder, env=env, capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    assert list(temporary.iterdir()) == []
    return done


def test_load_runs_every_workload(tmp_path):
    done = perf(tmp_path, "load", "--profile", "smoke", "--json")
    assert done.returncode == 0, done.stdout
    report = json.loads(done.stdout)
    assert all(0 < row["p50"] <= row["p95"] <= row["p99"] for row in report["timings"].values())
    assert report["timings"]["send_message, in bulk"]["samples"] == 40
    assert "start-up, large over small: under 1.5 x" in report["gates"]
    assert report["invariants"]["4 live agents run under one daemon"]["ok"]


def test_compare_gives_both_figures_and_their_ratio(tmp_path):
    peer = shlex.join(OUR_SERVER)
    done = perf(tmp_path, "compare", "--peer", peer, "--profile", "smoke", "--only", "batches", "--json")
    assert done.returncode == 0, done.stdout
    (row,) = json.loads(done.stdout)["comparison"].values()
    assert row["peer / meshfleet"] == row["peer"] / row["meshfleet"]


def test_a_peer_that_never_answers_is_stopped_and_named(tmp_path):
    (tmp_path / "hasty.toml").write_text("workload_seconds = 0.2")
    done = perf(tmp_path, "compare", "--peer", "sleep 600", "--profile", "hasty.toml", "--only", "batches")
    assert done.returncode == 1
    (line,) = (line for line in done.stdout.splitlines() if "peer: batches" in line)
    assert "FAILED" in line and "It took over 0.2 s" in line


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("load --profile huge", "smoke"),
        ("load --only nothing", "footprint"),
        ("compare --peer no-such-program", "no-such-program"),
        ("soak --duration soon", "30m"),
        ("soak --duration 48h", "86400"),
        ("soak --plant weeds", "lost-write"),
        ("soak --chart /no/such/folder/soak.svg", "written"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(arguments, cause):
    result = CliRunner().invoke(app, arguments.split())
    assert result.exit_code == 2
    assert cause in result.output


def test_profiles_override_the_quick_one_however_they_were_saved(tmp_path):
    assert {load_profile(path.stem).duration for path in READY.glob("*.toml")} == {5, 60, 1800}
    (tmp_path / "mine.toml").write_bytes(b"\xef\xbb\xbfcalls = 7\r\n\r\nseed = 2\r\n")
    mine = load_profile(str(tmp_path / "mine.toml"), seed=3, duration=None)
    assert (mine.calls, mine.seed, mine.duration) == (7, 3, 60)


def test_percentiles_are_nearest_ranks():
    assert Timing.of(range(200, 0, -1)) == Timing(100, 190, 198, 200)
    assert Timing.of([7]) == Timing(7, 7, 7, 1)


def test_a_missed_gate_fails_only_where_gates_count_and_a_broken_invariant_always():
    report = Report()
    report.gate("slow", 5, under=5, unit="ms")
    assert (report.passed(gates=True), report.passed(gates=False)) == (False, True)
    report.require("nothing is lost", ["one is"])
    assert not report.passed(gates=False)
