"""The daemon's side of a run: launch it, adopt it, command it, and learn how it ended."""

import array
import contextlib
import json
import os
import socket
import subprocess
from collections.abc import Callable, Iterator
from typing import Literal

import msgspec
import trio

from meshfleet.processes.keeper import Plan
from meshfleet.processes.startup import python_module

Cause = Literal["spawn_failed", "timeout", "stopped", "killed", "output_limit", "storage"]

EAGER_POKES = 8
POKE_INTERVAL = 0.02


class Report(msgspec.Struct):
    keeper: int
    pid: int
    code: int | None  # negative for a signal
    cause: Cause | None  # why the keeper ended it
    error: str


class Run:
    """A run's folder. While `news` has a writer the keeper lives; after that, the files tell the rest:

    `exit` is there: it ended. Only `started` is there: the keeper was killed. Neither: it never began.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder

    def path(self, name: str) -> str:
        return f"{self.folder}/{name}"

    def create(self, **files: bytes) -> None:
        os.makedirs(self.folder, exist_ok=True)
        for name, content in files.items():
            self.write_at(name, 0, content, os.O_TRUNC)

    def write_at(self, name: str, offset: int, content: bytes, flags: int = 0) -> None:
        descriptor = os.open(self.path(name), os.O_WRONLY | os.O_CREAT | flags, 0o600)
        try:
            if os.pwrite(descriptor, content, offset) < len(content):
                raise OSError(f"no room to write {self.path(name)}")
        finally:
            os.close(descriptor)

    def report(self, name: Literal["started", "exit"]) -> Report | None:
        try:
            with open(self.path(name), "rb", buffering=0) as file:
                return msgspec.json.decode(file.read(), type=Report)
        except (FileNotFoundError, msgspec.DecodeError):
            return None

    def tail(self, name: str, size: int) -> str:
        try:
            with open(self.path(name), "rb", buffering=0) as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - size))
                return file.read().decode(errors="replace")
        except FileNotFoundError:
            return ""

    def size(self, name: str) -> int:
        try:
            return os.stat(self.path(name)).st_size
        except FileNotFoundError:
            return 0

    def tell(self, command: str) -> None:
        """Send the keeper a command. One that has gone needs none."""
        with contextlib.suppress(OSError), self.fifo("control", os.O_RDWR) as control:
            os.write(control, f"{command}\n".encode())

    @contextlib.contextmanager
    def fifo(self, name: str, mode: int) -> Iterator[int]:
        descriptor = os.open(self.path(name), mode | os.O_NONBLOCK)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    async def until_gone(self, on_output: Callable[[], object], patience: float) -> None:
        """Return when the keeper has gone. Cancelling this only stops listening."""
        with contextlib.suppress(FileNotFoundError), self.fifo("news", os.O_RDONLY) as news:
            pokes = 0
            while True:
                try:
                    if not os.read(news, 65_536):
                        return
                except BlockingIOError:
                    # Not every kernel wakes a reader when a FIFO loses its writer.
                    with trio.move_on_after(patience):
                        await trio.lowlevel.wait_readable(news)
                    continue
                on_output()
                if (pokes := pokes + 1) > EAGER_POKES:  # a chatty agent must not keep the daemon busy
                    await trio.sleep(POKE_INTERVAL)


class Launcher:
    """The daemon's handle on the launcher process, which is started when needed and again if it dies."""

    def __init__(self) -> None:
        self.dismissed = False
        self._process: subprocess.Popen[bytes] | None = None
        self._socket: trio.socket.SocketType | None = None
        self._turn = trio.StrictFIFOLock()

    def ensure_running(self) -> trio.socket.SocketType:
        if self._socket is None or self._process is None or self._process.poll() is not None:
            if self._socket:
                self._socket.close()
            ours, theirs = socket.socketpair()
            with theirs:
                argv = python_module("meshfleet.processes.launcher")
                self._process = subprocess.Popen(argv, stdin=theirs.fileno(), start_new_session=True)
            self._socket = trio.socket.from_stdlib_socket(ours)
        return self._socket

    async def launch(self, run: Run, plan: Plan) -> None:
        """Hand the run to a keeper. From here on its FIFOs have a writer, even while they are in transit."""
        body = json.dumps(plan).encode()  # unlike msgspec, it carries an environment that is not UTF-8
        request = len(body).to_bytes(8) + body
        for name in ("news", "control"):
            os.mkfifo(run.path(name), 0o600)
        async with self._turn:
            launcher = self.ensure_running()
            with (
                trio.CancelScope(shield=True),  # half a request would spoil the next
                run.fifo("news", os.O_RDWR) as news,
                run.fifo("control", os.O_RDWR) as control,
            ):
                rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [news, control]).tobytes())]
                sent = await launcher.sendmsg([request], rights)
                while sent < len(request):
                    sent += await launcher.send(request[sent:])

    async def aclose(self) -> None:
        """Unless it was dismissed, the launcher takes the daemon's exit for a crash, and starts another."""
        if self._socket and self.dismissed:
            with self._socket, contextlib.suppress(OSError), trio.move_on_after(2, shield=True):
                await self._socket.send(bytes(8))
        elif self._socket:
            self._socket.detach()  # it closes with the process, and so together with the lock
