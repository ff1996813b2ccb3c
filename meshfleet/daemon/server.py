"""The daemon's nursery tree, and its life from start to idle exit."""

import contextlib
import functools
import gc
import logging
import os
import signal
import socket

import trio

from meshfleet.actors.mailbox import Wakeups
from meshfleet.actors.supervisor import supervise
from meshfleet.daemon.connections import Connections, refuse
from meshfleet.fleets.fleet import run_fleets, running_fleets
from meshfleet.fleets.mesh import Mesh, open_mesh
from meshfleet.ledger.event_log import copy_events
from meshfleet.mail.councils import keep_deadlines
from meshfleet.model.errors import MeshError
from meshfleet.model.home import Home
from meshfleet.model.records import now
from meshfleet.model.settings import Settings, load_settings
from meshfleet.tools.registry import operations

log = logging.getLogger(__name__)

FAREWELL_SECONDS = 0.05  # for replies and events that are on their way out


def serve(home: Home, listener: socket.socket) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    trio.run(_serve, home, listener)


async def _serve(home: Home, listening: socket.socket) -> None:
    async with contextlib.AsyncExitStack() as stack:
        listener = await stack.enter_async_context(
            trio.SocketListener(trio.socket.from_stdlib_socket(listening))
        )
        try:
            settings = load_settings(home, os.environ)
            mesh = await stack.enter_async_context(open_mesh(home))
        except MeshError as error:
            log.error("cannot start: %s", error)
            return await _explain(listener, error)
        with contextlib.suppress(OSError), open(f"{home.path}/.gitignore", "x") as ignored:
            ignored.write("*\n")  # the home may lie in a repository
        mesh.events_log = os.path.join(home.path, os.path.expanduser(settings.events_log or home.events_log))
        operations()
        gc.freeze()
        gc.enable()

        async with supervise() as actors:
            connections = Connections(mesh, settings, actors)
            actors.start("fleets", functools.partial(run_fleets, mesh))
            actors.start("councils", functools.partial(keep_deadlines, mesh.ledger))
            actors.start(
                "event log",
                functools.partial(copy_events, mesh.ledger, mesh.events_log, settings.events_log_bytes),
            )
            await connections.reopen_streams()
            actors.start("clients", lambda _: connections.accept(listener, connections.serve_client))
            actors.start("idleness", functools.partial(_leave_when_idle, mesh, settings, connections))
            actors.start("signals", functools.partial(_leave_on_signal, mesh))
            await mesh.leaving.wait()
            await trio.sleep(FAREWELL_SECONDS)
    return None


async def _explain(listener: trio.SocketListener, error: MeshError) -> None:
    """Tell the clients that are waiting why there is no daemon, and leave once they stop coming."""
    async with trio.open_nursery() as nursery:
        while True:
            with trio.move_on_after(0.1) as quiet:
                nursery.start_soon(refuse, await listener.accept(), error)
            if quiet.cancelled_caught:
                return


async def _leave_when_idle(mesh: Mesh, settings: Settings, connections: Connections, _: Wakeups) -> None:
    busy_at = now()
    ledger = os.stat(mesh.home.ledger)
    while not mesh.leaving.is_set():
        await trio.sleep(min(settings.idle_exit_ms / 4000, 2))
        if connections.open or running_fleets(mesh):
            busy_at = now()
        # With its home removed, this daemon could only get in the way of the next one.
        removed = not (
            os.path.exists(mesh.home.ledger) and os.path.samestat(ledger, os.stat(mesh.home.ledger))
        )
        if removed or now() - max(busy_at, connections.closed_at) >= settings.idle_exit_ms:
            mesh.leaving.set()


async def _leave_on_signal(mesh: Mesh, _: Wakeups) -> None:
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP) as signals:
        async for _signal in signals:
            mesh.leaving.set()
