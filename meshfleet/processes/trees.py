"""Questions about process trees. They are asked rarely, so psutil is loaded only then."""

import contextlib
import os
import sys
import time
from dataclasses import dataclass

from meshfleet.model.home import RUN_VARIABLE
from meshfleet.processes.runs import Run

KEEPERS_SEE_ALL = sys.platform == "linux"  # elsewhere, a keeper cannot adopt orphans


@dataclass(frozen=True)
class Tree:
    children: int = 0
    in_other_groups: int = 0
    cpu_seconds: float = 0.0


def survey(run: Run) -> Tree:
    """What runs below the agent's main process."""
    import psutil

    report = run.report("started")
    children = in_other_groups = 0
    cpu_seconds = 0.0
    with contextlib.suppress(psutil.Error):
        for process in psutil.Process(report.keeper).children(recursive=True) if report else ():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                cpu_seconds += sum(process.cpu_times()[:4])
                if report and process.pid != report.pid and process.status() != psutil.STATUS_ZOMBIE:
                    children += 1
                    in_other_groups += os.getpgid(process.pid) != report.pid
    return Tree(children, in_other_groups, cpu_seconds)


def sweep(run: Run) -> None:
    """Kill what is left of a run that no keeper cleaned up: all that carry its mark, and their children."""
    import psutil

    report = run.report("started")
    session = report.keeper if report and os.path.getmtime(run.path("started")) > psutil.boot_time() else None

    def belongs(pid: int, environment: dict[str, str] | None) -> bool:
        # An environment reads empty if it was cleared, and also for a moment during each exec.
        # The session alone would not do, because its number may be another's by now.
        with contextlib.suppress(OSError):
            if environment == {} and os.getsid(pid) == session:
                return True
        return (environment or {}).get(RUN_VARIABLE) == run.folder

    # A process may fork or exec between the look and the kill, so look until twice nothing is found.
    quiet = 0
    for _ in range(100):
        found = [one for one in psutil.process_iter(["environ"]) if belongs(one.pid, one.info["environ"])]
        if (quiet := 0 if found else quiet + 1) == 2:
            return
        for process in found:
            with contextlib.suppress(psutil.Error):
                for doomed in [process, *process.children(recursive=True)]:
                    with contextlib.suppress(psutil.Error):
                        doomed.kill()
        time.sleep(0.01)


def booted_at() -> int:
    import psutil

    return int(psutil.boot_time() * 1000)


def enclosing_run(pid: int, runs: str) -> str | None:
    """The run folder under `runs` of the agent that a process descends from, whatever its own environment."""
    import psutil

    with contextlib.suppress(psutil.Error):
        for ancestor in psutil.Process(pid).parents():
            with contextlib.suppress(psutil.Error):
                if os.path.dirname(folder := ancestor.environ().get(RUN_VARIABLE, "")) == runs:
                    return folder
    return None
