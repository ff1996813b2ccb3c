"""Whatever dies, nothing acknowledged is lost, nothing runs twice and nothing is left running."""

import contextlib
import fcntl
import json
import os
import signal
import sqlite3
import subprocess
import sys

import psutil
import pytest
from harness import alive, gated, idle, sh, until

from meshfleet.model import wire
from meshfleet.model.errors import StorageError


def ledger_says(mesh, fleet):
    """A fleet's status, read with no client, so that asking starts no daemon."""
    with contextlib.closing(sqlite3.connect(mesh.home / "ledger.db")) as database:
        return database.execute("SELECT status FROM fleets WHERE id = ?", [fleet]).fetchone()[0]


def log_agrees(mesh):
    return [json.loads(line) for line in (mesh.home / "events.log").read_text().splitlines()] == mesh.events()


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_agents_outlive_their_editor_and_the_daemon_which_returns_unasked(mesh, how):
    editor = mesh.mcp()
    chatty = sh("echo chatty >> starts; until [ -e gate ]; do echo tick; sleep 0.02; done; echo end")
    agents = [gated(name="quiet"), chatty, sh("cat", depends_on=["quiet"])]
    fleet = editor.call("spawn_fleet", agents=agents)["fleet_id"]
    daemon = editor.call("get_health")["pid"]
    until(lambda: len(mesh.lines("starts")) == 2)
    assert editor.process.pid not in [parent.pid for parent in psutil.Process(daemon).parents()]
    editor.close()
    os.kill(daemon, how)
    until(lambda: not alive(daemon))
    (mesh.project / "gate").touch()

    until(lambda: ledger_says(mesh, fleet) == "complete")
    quiet, printed, dependant = mesh.wait(fleet)["results"]
    assert (
        quiet["output"] == "done\n"
        and printed["output"].endswith("tick\nend\n")
        and "done" in dependant["output"]
    )
    assert sorted(mesh.lines("starts")) == ["chatty", "quiet"]
    until(lambda: log_agrees(mesh))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
def test_a_retry_that_is_waiting_survives_the_daemon_and_keeps_its_time(mesh, how):
    mesh.reconnect(MESHFLEET_RETRY_BASE_MS="1000")
    fleet, _ = mesh.spawn(sh('[ "$MESHFLEET_ATTEMPT" = 2 ]'))
    due = until(lambda: mesh.agents(fleet)[0].get("next_try_at"))
    os.kill(mesh.call("get_health")["pid"], how)
    until(lambda: ledger_says(mesh, fleet) == "complete")
    assert mesh.events(fleet, "agent_started")[1]["timestamp"] >= due


def test_agents_that_die_with_everything_are_interrupted_and_can_be_resumed(mesh):
    fleet, _ = mesh.spawn(sh("echo kept"), sh("echo partial; [ -e gate ] || exec sleep 600"))
    until(lambda: mesh.agents(fleet)[0]["status"] == "complete")
    until(lambda: mesh.call("read_output", agent_id=mesh.agents(fleet)[1]["id"])["output"])
    everything = mesh.processes()
    for process in everything:
        process.suspend()
    for process in everything:
        process.kill()
    until(lambda: not mesh.processes())

    reply = mesh.wait(fleet)
    kept, lost = reply["results"]
    assert (reply["status"], kept["output"]) == ("interrupted", "kept\n")
    assert (lost["status"], lost["reason"], lost["output"]) == ("interrupted", "lost", "partial\n")
    assert "resume_fleet" in lost["error"]
    assert len(mesh.events(fleet, "agent_interrupted_recovered")) == 1
    (mesh.project / "gate").touch()
    mesh.call("resume_fleet", fleet_id=fleet)
    assert mesh.wait(fleet)["status"] == "complete"


def test_a_killed_keeper_leaves_no_orphan_and_a_killed_launcher_is_replaced(mesh):
    fleet, _ = mesh.spawn(sh("(env -i /bin/sleep 600 & echo $! >> orphans); sleep 600 & wait"))
    keeper = psutil.Process(mesh.pids(fleet)[0]).parent()
    until(lambda: mesh.lines("orphans"))
    launcher = keeper.parent()
    launcher.kill()
    keeper.kill()
    assert mesh.wait(fleet)["status"] == "interrupted"
    assert not mesh.agent_processes() and not alive(int(mesh.lines("orphans")[0]))
    assert mesh.run(sh("echo again"))[0]["output"] == "again\n"


DOOMED_DAEMON = """
import os, signal, sys
import meshfleet.daemon.__main__, meshfleet.daemon.server, meshfleet.fleets.spawning
module, owner, name, when = sys.argv[1:]
holder = getattr(sys.modules[module], owner) if owner else sys.modules[module]
real = getattr(holder, name)

def die():
    open(os.environ["HOME"] + "/died", "w").close()
    os.kill(os.getpid(), signal.SIGKILL)

async def die_after(*args):
    await real(*args)
    die()

setattr(holder, name, {"before": lambda *_: die(), "after": die_after, "within": lambda *a: (real(*a), die())}[when])
meshfleet.daemon.__main__.main()
"""


@pytest.mark.parametrize(
    "step",
    [
        "meshfleet.fleets.spawning::create_fleet:within",
        "meshfleet.fleets.agent::prepare:before",
        "meshfleet.fleets.attempts::begin:within",
        "meshfleet.processes.runs:Launcher:launch:before",
        "meshfleet.processes.runs:Run:fifo:before",
        "meshfleet.processes.runs:Launcher:launch:after",
        "meshfleet.fleets.watching:Watch:harvest:before",
        "meshfleet.fleets.attempts::conclude:within",
        "meshfleet.fleets.fleet::discard_environment:before",
    ],
)
def test_a_kill_at_any_step_of_launch_or_finish_runs_the_agent_once(mesh, step):
    mesh.home.mkdir()
    with open(mesh.home / "daemon.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run(
            [sys.executable, "-c", DOOMED_DAEMON, *step.split(":")], stdin=lock, env=mesh.env, check=True
        )
    spec = sh("echo $MESHFLEET_ATTEMPT >> starts; echo done", max_attempts=1)
    fleet = mesh.retrying("spawn_fleet", agents=[spec], idempotency_key="k")["fleet_id"]
    until((mesh.root / "died").exists)
    (result,) = mesh.retrying("wait_fleet", fleet_id=fleet)["results"]
    assert (result["status"], result["output"], mesh.lines("starts")) == ("complete", "done\n", ["1"])
    assert not mesh.agent_processes()
    until(lambda: log_agrees(mesh) and not any((mesh.home / "environments").iterdir()))


def test_usage_is_counted_once_when_output_is_read_again(mesh):
    mesh.fake_opencode(
        "import time\nstep('one', reason='tool-calls')\nwhile not os.path.exists('gate'): time.sleep(0.01)\nstep('two')"
    )
    fleet, _ = mesh.spawn({"role": "r", "prompt": "p"})
    until(lambda: mesh.agents(fleet)[0].get("usage"))
    mesh.kill_daemon()
    mesh.call("ping")
    (mesh.project / "gate").touch()
    (result,) = mesh.wait(fleet)["results"]
    assert (result["output"], result["usage"]["input_tokens"]) == ("one\n\ntwo", 200)
    assert mesh.call("fleet_status", fleet_id=fleet)["fleet"]["usage"] == result["usage"]


def test_a_newer_client_replaces_the_daemon_under_running_agents(mesh, monkeypatch):
    fleet, _ = mesh.spawn(gated())
    pids, old = mesh.pids(fleet), mesh.call("get_health")["pid"]
    monkeypatch.setattr(wire, "build", lambda: [0, 1])
    assert mesh.client().call("get_health")["pid"] == old
    monkeypatch.setattr(wire, "build", lambda: [999])
    assert mesh.client().call("get_health")["pid"] != old
    monkeypatch.undo()
    assert mesh.pids(fleet) == pids
    (mesh.project / "gate").touch()
    assert (mesh.wait(fleet)["status"], len(mesh.lines("starts"))) == ("complete", 1)


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's file size")
def test_a_full_disk_gives_errors_and_loses_nothing(mesh):
    mesh.expect_tracebacks = True
    fleet, (agent, other) = mesh.spawn(gated(), *idle("other"))
    mesh.pids(fleet)
    daemon = psutil.Process(mesh.call("get_health")["pid"])
    room = daemon.rlimit(psutil.RLIMIT_FSIZE)
    daemon.rlimit(psutil.RLIMIT_FSIZE, ((mesh.home / "ledger.db-wal").stat().st_size + 100_000, room[1]))
    sent = []

    def send(key):
        return mesh.call(
            "send_message", to_agent_id=other, type="alert", payload="x", idempotency_key=str(key)
        )

    with pytest.raises(StorageError, match="nothing was changed"):
        for key in range(100):
            sent.append(send(key)["message_id"])
    assert send(0)["message_id"] == sent[0]
    with pytest.raises(StorageError):
        mesh.spawn(sh("touch ran"))
    until(lambda: [path.name for path in (mesh.home / "environments").iterdir()] == [fleet])
    (mesh.project / "gate").touch()
    until(lambda: "StorageError" in (mesh.home / "daemon.log").read_text())
    assert mesh.call("get_health")["status"] == "error"
    assert sent and [message["id"] for message in mesh.call("get_inbox", agent_id=other)["messages"]] == sent

    daemon.rlimit(psutil.RLIMIT_FSIZE, room)
    until(lambda: mesh.call("read_output", agent_id=agent)["eof"])
    assert (mesh.agents(fleet)[0]["output"], len(mesh.lines("starts"))) == ("done\n", 1)
    assert mesh.call("get_health")["status"] == "ok"
    with contextlib.closing(sqlite3.connect(mesh.home / "ledger.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
