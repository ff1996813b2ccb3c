"""A throwaway home, and an MCP client that works with any stdio server. The tests use both too."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from meshfleet.client.blocking import BlockingClient
from meshfleet.model.errors import MeshError, Unavailable, error_for
from meshfleet.processes.startup import python_module

MESHFLEET = python_module("meshfleet")


class McpClient:
    """One session with a server that is started from `argv`."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], cwd: Path, *, greet: bool = True) -> None:
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            argv, env=env, cwd=cwd, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL
        )
        self._ids = itertools.count(1)
        if greet:
            self.initialize()

    def initialize(self) -> Any:
        client = {"name": "meshfleet-perf", "version": "1"}
        reply = self.request("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=client)
        self.write(b'{"jsonrpc":"2.0","method":"notifications/initialized"}')
        return reply

    def write(self, line: bytes) -> None:
        assert self.process.stdin
        self.process.stdin.write(line + b"\n")
        self.process.stdin.flush()

    def read(self) -> Any:
        assert self.process.stdout
        if line := self.process.stdout.readline():
            return json.loads(line)
        raise EOFError("the server has closed its output")

    def send(self, method: str, /, **params: object) -> int:
        number = next(self._ids)
        self.write(json.dumps({"jsonrpc": "2.0", "id": number, "method": method, "params": params}).encode())
        return number

    def request(self, method: str, /, **params: object) -> Any:
        number = self.send(method, **params)
        while (reply := self.read()).get("id") != number:
            pass
        if "error" in reply:
            text = reply["error"]["message"]
            raise Unavailable(text) if "outcome is unknown" in text else MeshError(text)
        return reply["result"]

    def call(self, tool: str, /, **arguments: object) -> Any:
        result = self.request("tools/call", name=tool, arguments=arguments)
        reply = json.loads(result["content"][0]["text"])
        if result.get("isError"):
            raise error_for(reply.get("code", ""), reply["error"])
        return reply

    def close(self) -> None:
        with contextlib.suppress(BrokenPipeError), self.process:
            self.process.kill()


class Sandbox:
    """A HOME, a MESHFLEET_HOME and a project folder under `root`. Closing it ends all that ran there."""

    def __init__(self, root: Path, **variables: str) -> None:
        self.root = root.resolve()
        self.home = self.root / "mesh"
        self.project = self.root / "project"
        self.bin = self.root / "bin"
        for folder in (self.project, self.bin):
            folder.mkdir(parents=True, exist_ok=True)
        path = os.pathsep.join([str(self.bin), os.path.dirname(sys.executable), "/usr/local/bin", os.defpath])
        self.env = {"HOME": str(self.root), "MESHFLEET_HOME": str(self.home), "PATH": path, **variables}
        self._opened = contextlib.ExitStack()

    def client(self, **variables: str) -> BlockingClient:
        return self._opened.enter_context(BlockingClient({**self.env, **variables}, str(self.project)))

    def mcp(
        self, argv: Sequence[str] = (*MESHFLEET, "mcp"), *, greet: bool = True, **variables: str
    ) -> McpClient:
        client = McpClient(argv, {**self.env, **variables}, self.project, greet=False)
        self._opened.callback(client.close)
        if greet:
            client.initialize()
        return client

    def install(self, name: str, script: str) -> None:
        """Put a program first on the PATH."""
        (self.bin / name).write_text(script)
        (self.bin / name).chmod(0o755)

    def processes(self) -> list[psutil.Process]:
        """Every live process that was started with this sandbox's HOME."""
        everyone = psutil.process_iter(["environ"])
        return [
            process for process in everyone if (process.info["environ"] or {}).get("HOME") == str(self.root)
        ]

    def close(self) -> None:
        self._opened.close()
        # One may start another before it dies, as the launcher does for a daemon.
        while left := self.processes():
            for process in left:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            time.sleep(0.01)
