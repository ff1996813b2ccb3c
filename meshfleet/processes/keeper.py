"""The keeper: a small process that owns one run of one agent, and needs no daemon to do it.

It starts the agent, copies its output to the run's folder, enforces its deadline and output cap, and
ends every process that it leaves behind. It speaks to the daemon through that folder:

    started   written before the agent is, and renamed to `exit` once it holds the result
    control   a FIFO of lines for the keeper: "stop", "timeout SECONDS", "revive"
    news      a FIFO that the keeper alone holds open for writing, and pokes when there is output
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import sys
import time
from typing import TypedDict

from meshfleet.model.home import find_home
from meshfleet.processes.startup import start_daemon

# The report keeps one size, so that it can be rewritten in place on a full disk.
REPORT_BYTES = 1024
PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
# Python ignores some of these, and a client may have ignored others; the agent must not inherit that.
_RESET = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)


class Plan(TypedDict):
    folder: str
    argv: list[str]
    env: dict[str, str]
    cwd: str
    umask: int
    timeout: float
    grace: float
    max_output_bytes: int


class Keeper:
    def __init__(self, plan: Plan, news: int, control: int) -> None:
        self.plan = plan
        self.news = news
        self.control = control
        self.born = time.monotonic()
        self.timeout = plan["timeout"]
        self.room = plan["max_output_bytes"]
        self.pid = 0
        self.code: int | None = None
        self.cause: str | None = None  # why the keeper ended it
        self.kill_at = float("inf")
        self.copies: dict[int, int] = {}  # from a pipe, to a file

    def run(self) -> None:
        os.setsid()
        adopt_orphans(True)
        report = self._create("started")
        self._write(report)
        try:
            signals = self._start()
        except (OSError, ValueError) as error:
            self.cause = "spawn_failed"
            self._write(report, error=str(error)[:150])
        else:
            try:
                self._write(report)
                self._watch(signals)
            finally:
                self._clean_up()
            self._write(report)
        os.rename(f"{self.plan['folder']}/started", f"{self.plan['folder']}/exit")
        self._poke()
        self._revive()

    def _create(self, name: str) -> int:
        # Exclusive, so that even a daemon gone wrong could not run one attempt twice.
        return os.open(f"{self.plan['folder']}/{name}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)

    def _write(self, report: int, error: str = "") -> None:
        fields = {
            "keeper": os.getpid(),
            "pid": self.pid,
            "code": self.code,
            "cause": self.cause,
            "error": error,
        }
        os.pwrite(report, json.dumps(fields).encode().ljust(REPORT_BYTES), 0)

    def _start(self) -> int:
        """Start the agent, and return a pipe that carries the keeper's signals."""
        signals, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        streams = [os.open(f"{self.plan['folder']}/prompt", os.O_RDONLY)]
        for name in ("stdout", "stderr"):
            source, sink = os.pipe()
            os.set_blocking(source, False)
            self.copies[source] = self._create(name)
            streams.append(sink)
        argv, env = self.plan["argv"], self.plan["env"]
        os.chdir(self.plan["cwd"])
        os.umask(self.plan["umask"])
        os.putenv("PATH", env.get("PATH", os.defpath))  # where `posix_spawnp` looks
        actions = [(os.POSIX_SPAWN_DUP2, stream, number) for number, stream in enumerate(streams)]
        # In a group of its own, so that a script's `kill 0` spares the keeper.
        self.pid = os.posix_spawnp(argv[0], argv, env, file_actions=actions, setpgroup=0, setsigdef=_RESET)
        for stream in streams:
            os.close(stream)
        return signals

    def _watch(self, signals: int) -> None:
        while self.code is None:
            due = self.kill_at if self.cause else self.born + self.timeout
            wait = min(max(0.0, due - time.monotonic()), 86_400)
            for ready in select.select([signals, self.control, *self.copies], [], [], wait)[0]:
                if ready == self.control:
                    self._obey(os.read(ready, 65_536).decode())
                elif ready != signals:
                    self._copy(ready)
                elif signal.SIGTERM in os.read(signals, 4096):
                    self._stop("killed")
            self._reap()
            if self.code is None and time.monotonic() >= self.kill_at:
                os.kill(self.pid, signal.SIGKILL)
                self.kill_at = float("inf")
            elif time.monotonic() >= self.born + self.timeout:
                self._stop("timeout")

    def _obey(self, lines: str) -> None:
        for line in lines.splitlines():
            match line.split():
                case ["stop"]:
                    self._stop("stopped")
                case ["timeout", seconds]:
                    self.timeout = float(seconds)
                case ["revive"]:
                    self._revive()

    def _stop(self, cause: str) -> None:
        """TERM goes to the main process alone: some CLIs clean up only when their children are still there."""
        if self.cause is None and self.code is None:
            self.cause = cause
            self.kill_at = time.monotonic() + self.plan["grace"]
            os.kill(self.pid, signal.SIGTERM)

    def _copy(self, source: int) -> None:
        if not (chunk := os.read(source, 2**20)):
            del self.copies[source]
            return
        kept = memoryview(chunk)[: self.room]
        self.room -= len(kept)
        loss = "output_limit" if len(kept) < len(chunk) else None
        try:
            while kept:
                kept = kept[os.write(self.copies[source], kept) :]
        except OSError:
            self.room, loss = 0, "storage"
        if loss:
            self._stop(loss)
            self.cause = self.cause or loss  # it may have exited already, but its output is not whole
        self._poke()

    def _poke(self) -> None:
        with contextlib.suppress(BlockingIOError):
            os.write(self.news, b".")

    def _reap(self) -> bool:
        """Collect the children that have ended, and say whether any is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.pid:
                    self.code = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True

    def _clean_up(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        # Killing a child hands its own children to the keeper, so this ends a tree level by level.
        # A process that cannot be killed (set-uid, or stuck in the kernel) must not hold back the result.
        give_up = time.monotonic() + 5
        while self._reap() and time.monotonic() < give_up:
            time.sleep(0.002)
            for child in _children() if self._reap() else ():
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.kill(child, signal.SIGKILL)
        for source in list(self.copies):
            with contextlib.suppress(BlockingIOError):
                while source in self.copies and self.cause not in ("output_limit", "storage"):
                    self._copy(source)

    def _revive(self) -> None:
        adopt_orphans(False)  # or the daemon would become our child, and be cleaned up
        with contextlib.suppress(OSError):
            start_daemon(find_home(), os.environ)
        adopt_orphans(True)


def adopt_orphans(adopt: bool) -> None:
    """On Linux, make processes below this one its children when their parents die."""
    if _prctl:
        _prctl(PR_SET_CHILD_SUBREAPER, int(adopt), 0, 0, 0)


def _children() -> list[int]:
    parent = str(os.getpid()).encode()
    found = []
    for entry in filter(str.isdigit, os.listdir("/proc") if _prctl else ()):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{entry}/stat", "rb", buffering=0) as stat:
            if stat.read().rpartition(b")")[2].split(None, 2)[1] == parent:
                found.append(int(entry))
    return found
