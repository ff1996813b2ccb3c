"""The faults of a chaos soak. Each picks its victim among the sandbox's own processes, and notes it."""

import contextlib
import functools
import random
import resource
import sys
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import Literal

import psutil
import trio

from meshfleet.model.home import RUN_VARIABLE
from meshfleet.perf.sandbox import Sandbox
from meshfleet.perf.soak.journal import RUSH, Journal
from meshfleet.perf.soak.subscribing import DAEMON_GONE, subscription

Part = Literal["daemon", "launcher", "keeper", "agent", "client", "other"]
Fault = Callable[[], Awaitable[None]]

STALLED_SUBSCRIBERS = 5
USUAL_WAL_BYTES = 4 * 2**20


def census(sandbox: Sandbox) -> list[tuple[Part, psutil.Process]]:
    """The sandbox's processes, each with the part that it plays."""
    found: list[tuple[Part, psutil.Process]] = []
    for process in sandbox.processes():
        with contextlib.suppress(psutil.Error):
            found.append((_part_of(process), process))
    return found


def _part_of(process: psutil.Process) -> Part:
    argv = process.cmdline()
    if RUN_VARIABLE in process.environ():
        return "agent"
    if "meshfleet.daemon" in argv:
        return "daemon"
    if "meshfleet.processes.launcher" in argv:  # keepers are its forks, and only it is a daemon's child
        parent = process.parent()
        return "launcher" if parent and "meshfleet.daemon" in parent.cmdline() else "keeper"
    return "client" if "meshfleet.perf.soak.user" in argv or argv[-1:] == ["mcp"] else "other"


class Chaos:
    def __init__(self, sandbox: Sandbox, seed: int, backlog_url: str) -> None:
        self._sandbox = sandbox
        self._journal = Journal(sandbox.root)
        self._seed = seed
        self._random = random.Random(seed)
        self._backlog_url = backlog_url

    async def run(self, seconds_between_kills: float) -> None:
        """Daemon kills keep their own time, so that they also fall inside the other faults."""
        victims: list[Part] = ["launcher", "keeper", "agent", "client"]
        others: list[Fault] = [functools.partial(self._kill, part) for part in victims]
        others.append(self._stall_subscribers)
        if sys.platform == "linux":  # only there can one process limit another
            others.append(self._fill_store)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._repeat, [self._kill_busy_daemon], seconds_between_kills)
            nursery.start_soon(self._repeat, others, seconds_between_kills / 3)

    async def _repeat(self, faults: Sequence[Fault], interval: float) -> None:
        chance = random.Random(f"{self._seed} {interval}")
        while True:
            for fault in chance.sample(faults, len(faults)):
                await trio.sleep(chance.uniform(0, 2 * interval))
                await fault()

    async def _kill_busy_daemon(self) -> None:
        """Paced users are seldom inside a call, so they are told to rush first."""
        rush = self._sandbox.root / RUSH
        rush.touch()
        try:
            await trio.sleep(self._random.uniform(0.05, 0.15))
            await self._kill("daemon")
        finally:
            rush.unlink()

    async def _kill(self, part: Part) -> None:
        for _ in range(10):  # there may be none just now
            present = await trio.to_thread.run_sync(census, self._sandbox)
            if candidates := [process for played, process in present if played == part]:
                with contextlib.suppress(psutil.Error):
                    victim = self._random.choice(candidates)
                    victim.kill()
                    return self._journal.note("fault", name=f"{part} killed", pid=victim.pid, at=time.time())
            await trio.sleep(0.05)
        return None

    async def _stall_subscribers(self) -> None:
        """Subscribe to more mail than the sockets can buffer, read none of it, and leave without a goodbye."""
        with contextlib.suppress(*DAEMON_GONE):
            async with contextlib.AsyncExitStack() as stalled:
                for _ in range(STALLED_SUBSCRIBERS):
                    await stalled.enter_async_context(subscription(self._backlog_url))
                self._journal.note("fault", name="subscribers stalled")
                await trio.sleep(self._random.uniform(0.2, 1))

    async def _fill_store(self) -> None:
        """For a while, the kernel refuses the daemon's writes: all of them, or those past some offset."""
        log = self._sandbox.home / "events.log"
        inside_next_line = (log.stat().st_size if log.exists() else 0) + 50
        room = self._random.choice([0, inside_next_line, self._random.randrange(USUAL_WAL_BYTES)])
        try:
            for part, process in await trio.to_thread.run_sync(census, self._sandbox):
                if part == "daemon" and _limit_files(process, room):
                    self._journal.note("fault", name="store filled")
            await trio.sleep(self._random.uniform(0.2, 1))
        finally:
            # What the daemon started meanwhile has inherited the limit, and may pass it on.
            while sum(_limit_files(process, None) for process in self._sandbox.processes()):
                pass


def _limit_files(process: psutil.Process, size: int | None) -> bool:
    """Set a process's largest file size, or with None give it ours. Returns whether that changed anything."""
    usual, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    wanted = (usual if size is None else size, most)
    with contextlib.suppress(ProcessLookupError):
        return process.is_running() and resource.prlimit(process.pid, resource.RLIMIT_FSIZE, wanted) != wanted
    return False
