"""Accepting connections: who is there, and which protocol they speak. One's fault never reaches another."""

import contextlib
import functools
import gc
import hmac
import importlib
import json
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import msgspec
import trio

from meshfleet.actors.supervisor import Supervisor, background
from meshfleet.fleets.fleet import running_fleets
from meshfleet.fleets.launching import hash_token
from meshfleet.fleets.mesh import Mesh
from meshfleet.fleets.sponsor import Environment
from meshfleet.model import wire
from meshfleet.model.errors import InvalidRequest, MeshError, Refused
from meshfleet.model.lines import Lines
from meshfleet.model.records import Agent, now
from meshfleet.model.settings import Settings
from meshfleet.processes import trees
from meshfleet.tools.caller import Caller
from meshfleet.tools.registry import answer, error_reply, operations

log = logging.getLogger(__name__)

HELLO_SECONDS = 10

Handler = Callable[[trio.SocketStream], Awaitable[None]]


class _Call(msgspec.Struct):
    operation: str
    arguments: Any = {}


class Connections:
    def __init__(self, mesh: Mesh, settings: Settings, actors: Supervisor) -> None:
        self.open = 0
        self.closed_at = 0
        self._mesh = mesh
        self._settings = settings
        self._actors = actors
        self._build = wire.build()
        self._stream_port: int | None = None
        self._opening = trio.Lock()

    async def accept(self, listener: trio.SocketListener, handle: Handler) -> None:
        await trio.serve_listeners(functools.partial(self._guard, handle), [listener])

    async def _guard(self, handle: Handler, stream: trio.SocketStream) -> None:
        self.open += 1
        try:
            try:
                await handle(stream)
            except* (trio.BrokenResourceError, trio.ClosedResourceError, trio.TooSlowError):
                pass
        except Exception:
            log.exception("a connection failed")
        finally:
            self.open -= 1
            self.closed_at = now()

    async def serve_client(self, stream: trio.SocketStream) -> None:
        lines = Lines(stream)
        try:
            with trio.fail_after(HELLO_SECONDS):
                hello = _read_hello(await lines.receive())
            if hello["build"] > self._build:
                self._mesh.leaving.set()
            if self._mesh.leaving.is_set():
                await trio.sleep_forever()  # hanging up with the exit tells the client when to try again
            caller = Caller(
                mesh=self._mesh,
                cwd=hello["cwd"],
                environment=Environment(hello["env"], hello["umask"]),
                agent=self._identify(hello["token"], hello["pid"]),
                stream_port=self.stream_port,
            )
            if hello["protocol"] == "mcp":
                await _load("meshfleet.daemon.mcp_frontend")
                from meshfleet.daemon.mcp_frontend import serve_mcp as serve
            else:
                serve = _serve_operations
            await lines.send(b"{}")
            await serve(caller, lines)
        except MeshError as error:
            await lines.send(error_reply(error))

    def _identify(self, token: str | None, pid: int) -> Agent | None:
        """The agent that this client belongs to: by its token, or if its CLI hid that, by its ancestry."""
        mesh = self._mesh
        if token is None and running_fleets(mesh) and (run := trees.enclosing_run(pid, mesh.home.runs)):
            with contextlib.suppress(OSError):
                token = Path(run, "token").read_text()
        if token is None:
            return None
        agent = mesh.store.record(Agent, "SELECT data FROM agents WHERE id = ?", token.partition(".")[0])
        if agent and hmac.compare_digest(agent.token_hash or "", hash_token(token)):
            return agent
        raise Refused(
            "This agent token is not valid: its run is over. To act as a user, unset MESHFLEET_RUN."
        )

    async def stream_port(self) -> int:
        """Start serving websockets if that has not been done, on the port of last time where it is free."""
        async with self._opening:
            if self._stream_port is None:
                wanted = self._settings.stream_port or self._mesh.store.meta("stream_port") or 0
                try:
                    (listener,) = await trio.open_tcp_listeners(wanted, host="127.0.0.1")
                except OSError:
                    (listener,) = await trio.open_tcp_listeners(0, host="127.0.0.1")
                self._actors.start("streams", lambda _: self.accept(listener, self._serve_subscriber))
                self._stream_port = listener.socket.getsockname()[1]
        if (port := self._stream_port) != self._mesh.store.meta("stream_port"):
            await self._mesh.ledger.write(lambda tx: tx.set_meta("stream_port", port))
        return port

    async def _serve_subscriber(self, stream: trio.SocketStream) -> None:
        await _load("meshfleet.daemon.streams")
        from meshfleet.daemon.streams import serve_stream

        await serve_stream(self._mesh, stream)

    async def reopen_streams(self) -> None:
        """URLs that an earlier daemon gave out go on working."""
        if self._mesh.store.meta("stream_port"):
            with contextlib.suppress(MeshError, OSError):
                await self.stream_port()


_loaded: set[str] = set()


async def _load(module: str) -> None:
    """Import a heavy frontend when it is first needed, in a thread, so that agents are tended meanwhile."""
    if module not in _loaded:
        gc.disable()  # imports make many objects and no garbage
        try:
            await trio.to_thread.run_sync(importlib.import_module, module)
            gc.freeze()
        finally:
            gc.enable()
        _loaded.add(module)


def _read_hello(line: bytearray | None) -> dict[str, Any]:
    kinds = {
        "protocol": str,
        "build": list,
        "pid": int,
        "cwd": str,
        "env": dict,
        "umask": int,
        "token": str | None,
    }
    with contextlib.suppress(ValueError, RecursionError):
        # Unlike msgspec, `json` carries an environment that is not UTF-8.
        hello = json.loads(line or b"")
        if isinstance(hello, dict) and all(
            name in hello and isinstance(hello[name], kinds[name]) for name in kinds
        ):
            return hello
    raise InvalidRequest("This socket is for Meshfleet's own clients. Use `meshfleet mcp`.")


async def refuse(stream: trio.SocketStream, error: MeshError) -> None:
    with contextlib.suppress(trio.BrokenResourceError, MeshError), trio.move_on_after(1):
        async with stream:
            lines = Lines(stream)
            await lines.receive()
            await lines.send(error_reply(error))


async def _serve_operations(caller: Caller, lines: Lines) -> None:
    """One call at a time. A reply is "+" or "-" and then its JSON, and hanging up cancels the call."""
    while (line := await lines.receive()) is not None:
        try:
            call = msgspec.json.decode(line, type=_Call)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            await lines.send(b"-" + error_reply(InvalidRequest(f"The request is not valid JSON: {error}")))
            continue
        if call.operation in operations() and operations()[call.operation].waits:
            async with background() as nursery:
                nursery.start_soon(_raise_on_hang_up, lines)
                reply, failed = await answer(caller, call.operation, call.arguments)
        else:
            reply, failed = await answer(caller, call.operation, call.arguments)
        await lines.send((b"-" if failed else b"+") + reply)


async def _raise_on_hang_up(lines: Lines) -> None:
    await lines.receive()
    raise trio.BrokenResourceError
