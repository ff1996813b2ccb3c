"""What the tests through a real daemon share. The `mesh` fixture is a `TestMesh` in a fresh sandbox."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from meshfleet.model.errors import Unavailable
from meshfleet.perf.sandbox import MESHFLEET, Sandbox


def sh(script, role="worker", prompt="go", **options):
    """The spec of a `command` agent that runs a shell script."""
    return {"role": role, "prompt": prompt, "runtime": "command", "command": ["sh", "-c", script], **options}


def py(code, role="worker", prompt="go", **options):
    return {"role": role, "prompt": prompt, "command": [sys.executable, "-c", code], **options}


def idle(*names):
    """Agents that stay until they are stopped."""
    return [sh("exec sleep 600", role=name, name=name) for name in names]


def gated(script="echo done", gate="gate", **options):
    """An agent that notes its start in `starts`, and runs `script` once the project has the file `gate`."""
    wait = f'echo "$MESHFLEET_AGENT_NAME" >> starts; until [ -e {gate} ]; do sleep 0.02; done'
    return sh(f"{wait}; {script}", **options)


def until(condition, seconds=40):
    """Poll until `condition()` is true, and return its value. The limit only ends a test that has failed."""
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.01)
    return value


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class TestMesh(Sandbox):
    __test__ = False

    def __init__(self, root, **variables):
        super().__init__(root, **{"MESHFLEET_RETRY_BASE_MS": "20", **variables})
        self.reconnect()

    def reconnect(self, **variables):
        """Make later calls come from a new client, with these variables added to the sandbox's own."""
        self.env.update(variables)
        self.call = self.client().call

    def spawn(self, *agents, **options):
        """Returns the fleet's id and its agents' ids."""
        spawned = self.call("spawn_fleet", agents=agents, **options)
        return spawned["fleet_id"], spawned["agent_ids"]

    def wait(self, fleet):
        while not (reply := self.call("wait_fleet", fleet_id=fleet))["done"]:
            pass
        return reply

    def run(self, *agents, **options):
        """Run a fleet to its end, and return its results."""
        return self.wait(self.spawn(*agents, **options)[0])["results"]

    def agents(self, fleet):
        return self.call("fleet_status", fleet_id=fleet)["agents"]

    def pids(self, fleet):
        """Wait until every agent of the fleet has a process."""
        return until(lambda: all(pids := [agent.get("pid") for agent in self.agents(fleet)]) and pids)

    def events(self, fleet=None, name=None):
        found, reply = [], {"cursor": 0, "more": True}
        while reply.get("more"):
            reply = self.call("read_events", fleet_id=fleet, cursor=reply["cursor"])
            found += reply["events"]
        return [event for event in found if name in (None, event["event"])]

    def lines(self, name):
        """The lines of a file that agents write in the project."""
        path = self.project / name
        return path.read_text().splitlines() if path.exists() else []

    def cli(self, *arguments, input="", **variables):
        options = {
            "env": {**self.env, **variables},
            "cwd": self.project,
            "capture_output": True,
            "text": True,
        }
        return subprocess.run([*MESHFLEET, *arguments], input=input, **options)

    def as_agent(self, agent_id, *, mcp=False):
        """A client that is bound to a running agent, as one inside it would be."""
        runs = self.home / "runs"
        folder = until(lambda: max(runs.glob(f"{agent_id}.*/started"), default=None)).parent
        return (self.mcp if mcp else self.client)(MESHFLEET_RUN=str(folder))

    def kill_daemon(self):
        pid = self.call("get_health")["pid"]
        os.kill(pid, signal.SIGKILL)
        until(lambda: not alive(pid))
        return pid

    def retrying(self, operation, **arguments):
        while True:
            try:
                return self.call(operation, **arguments)
            except Unavailable:
                continue

    def daemons(self):
        """The pids of this sandbox's daemons, found without asking one."""
        ours = {process.pid for process in self.processes()}
        everyone = psutil.process_iter(["cmdline"])
        return [
            one.pid
            for one in everyone
            if one.pid in ours and "meshfleet.daemon" in (one.info["cmdline"] or ())
        ]

    def agent_processes(self):
        """What runs in this sandbox on an agent's behalf."""
        return [process for process in self.processes() if "MESHFLEET_AGENT_ID" in process.info["environ"]]

    def fake_opencode(self, body):
        """Install an `opencode` whose runs are this Python code. See `fake_opencode.py` for what it can use."""
        prelude = (Path(__file__).parent / "fake_opencode.py").read_text()
        self.install("opencode", f"#!{sys.executable} -S\n{prelude}\n{body}\n")

    def opencode_runs(self):
        return [json.loads(line) for line in self.lines("opencode-runs.jsonl")]
