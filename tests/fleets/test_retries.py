"""Retries, timeouts, the watchdog and restart strategies, on real processes."""

import os
import signal

import pytest
from harness import alive, gated, idle, py, sh, until


def test_a_failing_agent_is_tried_three_times_after_the_delays_that_are_logged(mesh):
    mesh.reconnect(MESHFLEET_RETRY_BASE_MS="", AGENT_MESH_RETRY_BASE_MS="150")
    fleet, _ = mesh.spawn(
        sh("echo $MESHFLEET_ATTEMPT >> starts; echo partial; cat >&2; exit 7", prompt="SECRET")
    )
    reply = mesh.wait(fleet)
    (result,) = reply["results"]
    assert (reply["status"], result["reason"], result["output"]) == ("failed", "exit_code", "partial\n")
    assert result["error"] == "Permanent failure after 3 attempt(s). Last error: Exited with code 7. SECRET"
    assert mesh.lines("starts") == ["1", "2", "3"]
    assert mesh.agents(fleet)[0]["retry_count"] == 2

    retries, starts = mesh.events(fleet, "agent_retry_scheduled"), mesh.events(fleet, "agent_started")
    for nominal, retry, start in zip((150, 300), retries, starts[1:], strict=True):
        assert 0.8 * nominal <= retry["delay_ms"] <= 1.2 * nominal
        assert start["timestamp"] >= retry["timestamp"] + retry["delay_ms"]
    assert [event["attempts"] for event in mesh.events(fleet, "agent_failed_permanent")] == [3]
    until(lambda: "fleet_completed" in (mesh.home / "events.log").read_text())
    assert not any(word in (mesh.home / "events.log").read_text() for word in ("SECRET", "partial"))


def test_exit_zero_is_never_retried_whatever_it_prints(mesh):
    scripts = [
        "echo src/fallback.ts >&2; echo ok",
        "echo 'Error: expected 1 to equal 2' >&2; echo ok",
        "true",
    ]
    results = mesh.run(*(sh(f"echo x >> starts; {script}") for script in scripts))
    assert [(r["status"], r["output"]) for r in results] == [("complete", "ok\n")] * 2 + [("complete", "")]
    assert len(mesh.lines("starts")) == 3


def test_a_crash_and_a_missing_program_are_retried(mesh):
    crashing = sh('[ "$MESHFLEET_ATTEMPT" = 2 ] || kill -9 $$; echo survived')
    missing = {"role": "r", "prompt": "p", "command": ["no-such-program"], "max_attempts": 2}
    survived, lost, cli = mesh.run(crashing, missing, {"role": "r", "prompt": "p"})
    assert (survived["status"], survived["output"]) == ("complete", "survived\n")
    assert (
        lost["reason"] == "spawn_failed"
        and "after 2 attempt" in lost["error"]
        and "no-such-program" in lost["error"]
    )
    assert cli["reason"] == "spawn_failed" and "opencode" in cli["error"]


def test_a_deliberate_kill_is_not_followed_by_a_relaunch(mesh):
    fleet, _ = mesh.spawn(*idle("a"))
    os.kill(mesh.pids(fleet)[0], signal.SIGTERM)
    (result,) = mesh.wait(fleet)["results"]
    assert (result["status"], result["reason"]) == ("interrupted", "killed")
    assert len(mesh.events(fleet, "agent_started")) == 1


def test_a_timeout_ends_every_descendant_and_each_attempt_once(mesh):
    mesh.reconnect(MESHFLEET_STOP_GRACE_MS="100")
    escaping = (
        "import os, signal, subprocess, time\n"
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "if os.fork() == 0:\n"
        "    orphan = subprocess.Popen(['/bin/sleep', '600'], env={}, start_new_session=True)\n"
        "    print(orphan.pid, file=open('orphans', 'a'), flush=True)\n"
        "    os._exit(0)\n"
        "time.sleep(600)"
    )
    fleet, _ = mesh.spawn(
        py(escaping, timeout_ms=1000, max_attempts=2), sh("sleep 600 & echo $! >> orphans; echo done")
    )
    timed_out, left_a_child = mesh.wait(fleet)["results"]
    assert timed_out["reason"] == "timeout" and "1000 ms" in timed_out["error"]
    assert (left_a_child["status"], left_a_child["output"]) == ("complete", "done\n")
    assert len(mesh.events(fleet, "agent_started")) == 3
    assert len(mesh.events(fleet, "agent_failed_permanent")) == 1
    assert len(mesh.lines("orphans")) > 1 and not any(alive(int(pid)) for pid in mesh.lines("orphans"))


def test_the_timeout_is_the_agents_else_the_fleets_else_the_settings(mesh):
    fleet, _ = mesh.spawn(sh("true"))
    assert mesh.call("get_fleet_timeout_ms", fleet_id=fleet)["timeout_ms"] == 1_800_000
    mesh.reconnect(AGENT_MESH_AGENT_TIMEOUT_MS="100")
    nap = "sleep 0.4"
    assert [r.get("reason") for r in mesh.run(sh(nap), sh(nap, timeout_ms=60_000), max_attempts=1)] == [
        "timeout",
        None,
    ]
    results = mesh.run(sh(nap), sh(nap, timeout_ms=100), timeout_ms=60_000, max_attempts=1)
    assert [r.get("reason") for r in results] == [None, "timeout"]


def test_set_fleet_timeout_shortens_and_extends_running_agents(mesh):
    extended, _ = mesh.spawn(sh("sleep 3.3"), timeout_ms=3000, max_attempts=1)
    mesh.pids(extended)
    assert mesh.call("set_fleet_timeout", fleet_id=extended, timeout_ms=60_000) == {
        "ok": True,
        "timeout_ms": 60_000,
    }
    shortened, _ = mesh.spawn(*idle("a"), max_attempts=1)
    mesh.pids(shortened)
    mesh.call("set_fleet_timeout", fleet_id=shortened, timeout_ms=1)
    assert mesh.wait(shortened)["results"][0]["reason"] == "timeout"
    assert mesh.wait(extended)["status"] == "complete"


def test_the_watchdog_stops_only_agents_without_a_sign_of_life(mesh):
    mesh.reconnect(MESHFLEET_HEARTBEAT_MS="100", MESHFLEET_MAX_MISSED_HEARTBEATS="12")
    mesh.fake_opencode("import time; step('the answer'); time.sleep(600)")
    fleet, _ = mesh.spawn(
        sh("exec sleep 600", max_attempts=2),
        sh("sleep 3; echo quiet tool"),
        py("import time\nend = time.time() + 2\nwhile time.time() < end: pass"),
        py("import time\nfor _ in range(25): print(flush=True); time.sleep(0.1)"),
        {"role": "hangs after its result", "prompt": "p"},
    )
    stalled, *healthy = mesh.wait(fleet)["results"]
    assert stalled["reason"] == "watchdog" and "after 2 attempt" in stalled["error"]
    assert [result["status"] for result in healthy] == ["complete"] * 4
    assert healthy[-1]["output"] == "the answer"
    assert mesh.events(fleet, "heartbeat")[0]["tick"] == 1
    assert mesh.events(fleet, "heartbeat_max_missed")[0]["max_missed"] == 12
    assert not mesh.agent_processes()


@pytest.mark.parametrize(
    ("strategy", "restarted"), [("one_for_one", "b"), ("one_for_all", "abc"), ("rest_for_one", "bc")]
)
def test_a_strategy_restarts_siblings_that_still_run_at_no_cost_to_them(mesh, strategy, restarted):
    fails_once = gated('[ "$MESHFLEET_ATTEMPT" = 2 ]', gate="fail", name="b")
    steady = [gated(name=name, max_attempts=1) for name in "ac"]
    fleet, _ = mesh.spawn(
        steady[0], fails_once, steady[1], sh("echo d >> starts", name="d"), strategy=strategy
    )
    until(lambda: len(mesh.lines("starts")) == 4 and mesh.agents(fleet)[3]["status"] == "complete")
    (mesh.project / "fail").touch()
    until(lambda: len(mesh.lines("starts")) == 4 + len(restarted))
    (mesh.project / "gate").touch()
    assert mesh.wait(fleet)["status"] == "complete"
    assert sorted(mesh.lines("starts")) == sorted("abcd" + restarted)


def test_a_cli_is_judged_by_its_events_and_a_retry_continues_its_conversation(mesh):
    mesh.fake_opencode(
        "if 'CUT' in prompt: step('half', reason='length')\n"
        "elif attempt == 1: step('first', reason='tool-calls'); sys.exit(1)\n"
        "else: step('second')"
    )
    cut, retried = mesh.run({"role": "r", "prompt": "CUT"}, {"role": "r", "prompt": "--help"})
    assert (cut["status"], cut["reason"], cut["output"]) == ("failed", "cut_off", "half")
    assert (retried["output"], retried["usage"]) == ("second", {"input_tokens": 200, "cost_usd": 0.02})
    first, second = (run for run in mesh.opencode_runs() if "CUT" not in run["prompt"])
    assert first["prompt"].endswith("\n--help") and "--help" not in first["argv"]
    assert "ses_1" not in " ".join(first["argv"]) and "ses_1" in " ".join(second["argv"])
    assert "do not redo" in second["prompt"]
