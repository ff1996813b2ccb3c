"""Following one run from the daemon: its output, its signs of life, and the judgement of its end."""

import signal

import trio

from meshfleet.fleets.attempts import Harvest
from meshfleet.fleets.outputs import INLINE_BYTES, make_durable, open_file, output_file
from meshfleet.model.outcome import Fault
from meshfleet.model.records import Agent, now
from meshfleet.model.settings import Settings
from meshfleet.processes import trees
from meshfleet.processes.runs import Report, Run
from meshfleet.runtimes import RUNTIMES
from meshfleet.runtimes.base import Children

CHUNK_BYTES = 256 * 1024
IDLE_CPU_SHARE = 0.03  # timers and collectors use about this much of a core in a process that is stuck
LINGER_MS = 15_000  # how long a CLI may stay silent after its final result; some go on after one
STDERR_BYTES = 64 * 1024

LOST = Fault(
    "lost",
    "The agent died together with its supervision (a reboot, or a kill of its keeper), so its work may be "
    "half done. resume_fleet runs it again.",
)
KILLED = Fault(
    "killed", "The agent was ended from outside, so it was not retried. resume_fleet runs it again."
)
STOPPED = Fault("watchdog", "The agent had stalled, and was stopped.", retry=True)
# Nobody gets these by accident, unlike the SIGKILL of a machine that is out of memory.
_DELIBERATE = {code for number in (signal.SIGINT, signal.SIGTERM) for code in (-number, 128 + number)}


class Watch:
    def __init__(self, agent: Agent, run: Run, settings: Settings) -> None:
        assert agent.runtime
        self.run = run
        self.reader = RUNTIMES[agent.runtime].reader(agent.session_usage)
        self.beats = (now() - agent.run_started_at) // settings.heartbeat_ms
        self.next_beat = now() + settings.heartbeat_ms
        self.missed = 0  # heartbeats in a row with no sign of life
        self._heard_at = now()  # when the CLI last printed an event
        self._stopped_for: Fault | None = None
        self._settings = settings
        self._output = output_file(agent)
        self._read = 0
        self._written = 0
        self._line = bytearray()
        self._printed = 0
        self._cpu_seconds: float | None = None

    async def catch_up(self, *, last: bool = False) -> None:
        """Feed the reader what the CLI has printed since, and write the output that it makes of it."""
        while self._output != "stdout":
            with open_file(self.run, "stdout") as stdout:
                stdout.seek(self._read)
                chunk = stdout.read(CHUNK_BYTES)
            self._read += len(chunk)
            self._heard_at = now() if chunk else self._heard_at
            drained = len(chunk) < CHUNK_BYTES
            *ends, rest = (chunk + b"\n" if last and drained else chunk).split(b"\n")
            for end in ends:
                line = b"".join((self._line, end))
                self._line.clear()
                if line:
                    self._append(self.reader.feed(line))
            self._line += rest
            if drained:
                return
            await trio.lowlevel.checkpoint()

    def _append(self, text: str) -> None:
        # After a restart the same text comes again, so it overwrites: a reader's offsets stay true.
        for start in range(0, len(text), CHUNK_BYTES):
            piece = text[start : start + CHUNK_BYTES].encode(errors="replace")
            self.run.write_at(self._output, self._written, piece)
            self._written += len(piece)

    async def beat(self, *, called: bool) -> None:
        """Count one heartbeat. `called` is whether the agent has used a mesh tool since the last."""
        self.beats, self.next_beat = self.beats + 1, now() + self._settings.heartbeat_ms
        printed = self.run.size("stdout") + self.run.size("stderr")
        self.missed = 0 if called or printed > self._printed else self.missed + 1
        self._printed = printed
        # Looking at processes is costly, so it waits until the verdict is a beat away.
        if self.missed < self._settings.max_missed_heartbeats - 1:
            self._cpu_seconds = None
            return
        tree = await trio.to_thread.run_sync(trees.survey, self.run)
        idling = IDLE_CPU_SHARE * self._settings.heartbeat_ms / 1000
        computing = self._cpu_seconds is not None and tree.cpu_seconds > self._cpu_seconds + idling
        self._cpu_seconds = tree.cpu_seconds
        if self.reader.is_working(Children(tree.children, tree.in_other_groups, computing)):
            self.missed = 0

    def reason_to_stop(self) -> Fault | None:
        if self.missed >= (patience := self._settings.max_missed_heartbeats):
            silence = f"no sign of life for {patience * self._settings.heartbeat_ms / 1000:g} s"
            advice = "If that is normal, raise max_missed_heartbeats."
            return Fault("watchdog", f"Stopped after {silence}. {advice}", retry=True)
        lingers = self.reader.finished and now() >= self._heard_at + LINGER_MS
        return STOPPED if lingers else self.reader.hopeless

    def next_look(self) -> int:
        """When something may be due although nothing has happened."""
        lingering = self.reader.finished and not self._stopped_for
        return min(self.next_beat, self._heard_at + LINGER_MS) if lingering else self.next_beat

    def stop(self, fault: Fault) -> None:
        if self._stopped_for is None:
            self._stopped_for = fault
            self.run.tell("stop")

    async def harvest(self, report: Report | None, timeout_ms: int) -> Harvest:
        """`report` is the keeper's last word, or None if it left none."""
        await self.catch_up(last=True)
        size = self.run.size(self._output)
        if size > INLINE_BYTES:
            await trio.to_thread.run_sync(make_durable, self.run, self._output)
        with open_file(self.run, self._output) as output:
            head = output.read(min(size, INLINE_BYTES))
        return Harvest(
            fault=self._judge(report, timeout_ms),
            pid=(report.pid or None) if report else None,
            output_bytes=size,
            output_head=head,
            usage=self.reader.usage,
            session_id=self.reader.session_id,
            model=self.reader.model,
            refused=self.reader.refused,
        )

    def _judge(self, report: Report | None, timeout_ms: int) -> Fault | None:
        cause, code = (report.cause, report.code) if report else (None, None)
        if report and cause == "spawn_failed":
            hint = "Check that the program is installed and on PATH, and that the directory exists."
            return Fault(
                "spawn_failed", f"The agent could not be started: {report.error}. {hint}", retry=True
            )
        if cause == "output_limit":
            limit = self._settings.max_output_bytes
            return Fault(
                "output_limit", f"It printed over {limit} bytes. Raise max_output_bytes, or write to a file."
            )
        if cause == "storage":
            return Fault(
                "storage", "Its output could not be stored. Free some disk space, then use resume_fleet."
            )

        stderr = self.run.tail("stderr", STDERR_BYTES)
        if code is not None and cause is None and code not in _DELIBERATE:
            return self.reader.verdict(code, stderr)
        if self.reader.finished:  # it had given its result, and only lingered
            return self.reader.verdict(0, stderr)
        if cause == "timeout":
            advice = "Raise timeout_ms, or split the task."
            return Fault("timeout", f"Timed out after {timeout_ms} ms. {advice}", retry=True)
        if cause == "stopped":
            return self.reader.hopeless or self._stopped_for or STOPPED
        return LOST if code is None else KILLED
