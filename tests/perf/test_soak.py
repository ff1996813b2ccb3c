import contextlib
import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import trio

from meshfleet.perf.profile import load_profile
from meshfleet.perf.report import Report
from meshfleet.perf.sandbox import Sandbox
from meshfleet.perf.soak import vitals
from meshfleet.perf.soak.checker import Checker
from meshfleet.perf.soak.journal import Journal
from meshfleet.perf.soak.plants import PLANTS
from meshfleet.perf.soak.run import Soak

CAUGHT_BY = {
    "lost-write": "no acknowledged write is lost or doubled",
    "double-run": "no attempt runs twice",
    "wrong-result": "results are what the agents produced",
    "disorder": "inboxes keep their order",
    "stuck-fleet": "every fleet ends",
    "stray-process": "no process is left",
    "missing-event": "events.log agrees with the ledger",
    "logged-crash": "no unexpected error",
}


def violations(soak):
    return {name: set(find()) for name, find in Checker(soak.sandbox, soak.call).invariants().items()}


def test_chaos_breaks_no_invariant_and_each_planted_fault_breaks_its_own(tmp_path):
    with contextlib.closing(Sandbox(tmp_path)) as sandbox:
        soak = Soak(sandbox, load_profile("smoke"), chaos=True)
        trio.run(soak.work)
        soak.judge(report := Report(), tmp_path / "soak.svg")
        assert {name: check.detail for name, check in report.invariants.items() if not check.ok} == {}
        assert report.figures["daemon killed"] > 0

        assert CAUGHT_BY.keys() == PLANTS.keys()
        before = violations(soak)
        assert set(CAUGHT_BY.values()) == before.keys()
        for plant, invariant in CAUGHT_BY.items():
            PLANTS[plant](sandbox)
            after = violations(soak)
            assert after[invariant] - before[invariant], plant
            before = after
    assert sandbox.processes() == []


def test_a_plain_soak_draws_its_chart_and_fails_only_for_what_was_planted(tmp_path):
    command = "soak --profile smoke --duration 1.5s --plant stray-process --json"
    argv = [sys.executable, "-m", "meshfleet.perf", *command.split()]
    done = subprocess.run(argv, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    report = json.loads(done.stdout)
    assert [name for name, check in report["invariants"].items() if not check["ok"]] == ["no process is left"]
    lines = ElementTree.parse(tmp_path / "soak.svg").findall(".//{*}polyline")
    assert [bool(line.get("points")) for line in lines] == [True] * 6


@pytest.mark.parametrize(
    ("rss", "ok"),
    [
        (lambda at: 80, True),
        (lambda at: min(80, 40 + 4 * at), True),  # all of it in the warm-up
        (lambda at: 80 + at / 4, False),
    ],
)
def test_the_memory_gate_sees_a_leak_and_not_the_warm_up(rss, ok):
    vitals.judge_drift(report := Report(), {vitals.RSS: [(at, rss(at)) for at in range(100)]}, 100)
    assert report.gates["RSS growth after warm-up: under 10 %"].ok is ok


def test_the_journal_survives_a_writer_that_was_killed_in_mid_line(tmp_path):
    journal = Journal(tmp_path)
    (tmp_path / "journal").write_text('\n{"kind": "sent", "id": "to')
    journal.note("sent", id="whole")
    assert [entry["id"] for entry in journal.read()["sent"]] == ["whole"]
