"""The setting of one workload: a fresh sandbox, a server to measure, and the report to fill."""

import contextlib
import os
import random
import shutil
import socket
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from meshfleet.model.errors import MeshError
from meshfleet.perf.profile import Profile
from meshfleet.perf.report import Report
from meshfleet.perf.sandbox import MESHFLEET, McpClient, Sandbox

OUR_SERVER = (*MESHFLEET, "mcp")

# Servers pass the prompt as an argument or on standard input, and may or may not ask for JSON events.
STAND_IN = r"""#!/bin/sh
[ "$1" = run ] || exit 0
case "$* $(cat)" in *keep-running*) exec sleep 3600 ;; esac
case "$*" in *json*) ;; *) echo finished; exit ;; esac
printf '{"type":"%s","sessionID":"ses_1","part":{%s}}\n' \
    step_start '' \
    text '"type":"text","text":"finished"' \
    step_finish '"reason":"stop","tokens":{"input":1,"output":1,"reasoning":0,"cache":{"read":0,"write":0}}'
"""


class WorkloadFailed(Exception):
    """The server answered, but did not do the work, so its time would mean nothing."""


@dataclass
class Bench:
    sandbox: Sandbox
    server: Sequence[str]
    profile: Profile
    report: Report
    chance: random.Random

    def connect(self, **variables: str) -> McpClient:
        """A new MCP client, as ready as an editor's: it has the list of tools."""
        client = self.sandbox.mcp(self.server, greet=True, **variables)
        client.request("tools/list")
        return client

    def live_fleet(self, client: McpClient, size: int) -> tuple[str, list[str]]:
        agents = [{"role": f"worker-{index}", "prompt": "keep-running"} for index in range(size)]
        spawned = client.call("spawn_fleet", agents=agents)
        return spawned["fleet_id"], spawned["agent_ids"]

    def mail(self, fleet: str, sender: str, recipient: str) -> dict[str, object]:
        addresses = {"fleet_id": fleet, "from_agent_id": sender, "to_agent_id": recipient}
        return {**addresses, "type": "result", "payload": self.chance.randbytes(100).hex()}


Workload = Callable[[Bench], None]


def run_workload(
    workload: Workload, root: Path, profile: Profile, report: Report, server: Sequence[str] = OUR_SERVER
) -> None:
    """A workload that fails or overruns breaks an invariant, and the next one still runs."""
    sandbox = Sandbox(
        root / "sandbox", MESHFLEET_SSE_PORT=str(_free_port())
    )  # the original's has a fixed one
    sandbox.env["PATH"] += os.pathsep + os.environ.get("PATH", "")  # for a peer's interpreter
    sandbox.install("opencode", STAND_IN)
    deadline = time.monotonic() + profile.workload_seconds
    watchdog = threading.Timer(profile.workload_seconds, _kill_all, [sandbox])
    watchdog.start()
    try:
        workload(Bench(sandbox, server, profile, report, random.Random(profile.seed)))
    except (MeshError, WorkloadFailed, EOFError, OSError, ValueError, LookupError) as error:
        overran = f"It took over {profile.workload_seconds:g} s (workload_seconds)."
        cause = overran if time.monotonic() >= deadline else f"{type(error).__name__}: {error!s:.300}"
        report.require(f"{workload.__name__} runs to its end", [cause])
    finally:
        watchdog.cancel()
        sandbox.close()
        shutil.rmtree(sandbox.root)


def _kill_all(sandbox: Sandbox) -> None:
    for process in sandbox.processes():
        with contextlib.suppress(psutil.Error):
            process.kill()


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def memory_mib(processes: Sequence[psutil.Process]) -> float:
    """PSS, which splits shared pages among their users. Where there is none (macOS), the private pages."""
    usages = [process.memory_full_info() for process in processes]
    return sum(getattr(usage, "pss", usage.uss) for usage in usages) / 2**20
