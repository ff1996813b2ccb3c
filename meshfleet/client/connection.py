"""Reaching the daemon, and starting it where there is none. Like the relay, this loads nothing heavy."""

import contextlib
import json
import os
import socket
import time
from collections.abc import Mapping

from meshfleet.model import wire
from meshfleet.model.errors import MeshError, Unavailable, error_for
from meshfleet.model.home import Home, find_home
from meshfleet.processes.startup import ask_keeper_for_daemon, start_daemon

PATIENCE_SECONDS = 60
MOST_STARTS = 5

OUTCOME_UNKNOWN = (
    "The Meshfleet daemon went away during this call, so its outcome is unknown. Nothing else is lost. "
    "Check before you repeat it, or repeat it with the same idempotency_key."
)


class NotRunning(Unavailable):
    """There is no daemon, and the caller did not want one started."""


def open_connection(
    protocol: str, env: Mapping[str, str] = os.environ, cwd: str | None = None, *, start: bool = True
) -> socket.socket:
    """A socket on which the daemon has accepted this client."""
    home = find_home(env)
    run = home.own_run(env)
    try:
        give_up = time.monotonic() + PATIENCE_SECONDS
        starts = 0
        while starts <= MOST_STARTS and time.monotonic() < give_up:
            # Only a client that can start a daemon of its own build, and has not, may ask for that.
            build = [] if run or starts or not start else wire.build()
            if connection := _greet(home, _hello(protocol, build, env, cwd, run)):
                return connection
            if not start:
                raise NotRunning("The Meshfleet daemon is not running.")
            if run:
                ask_keeper_for_daemon(run)
                time.sleep(0.05)
            else:
                os.makedirs(home.path, 0o700, exist_ok=True)
                os.chmod(home.path, 0o700)
                starts += start_daemon(home, env)
                time.sleep(0.003)
    except OSError as error:
        raise Unavailable(f"The Meshfleet daemon of {home.path} cannot be reached: {error}") from None
    raise Unavailable(f"The Meshfleet daemon did not start. See {home.log}.")


def _hello(
    protocol: str, build: list[int], env: Mapping[str, str], cwd: str | None, run: str | None
) -> bytes:
    token = None
    if run:
        with open(f"{run}/token") as file:
            token = file.read()
    umask = os.umask(0o077)
    os.umask(umask)
    fields = {
        "protocol": protocol,
        "build": build,
        "pid": os.getpid(),
        "cwd": os.path.realpath(cwd) if cwd else os.getcwd(),
        "env": dict(env),
        "umask": umask,
        "token": token,
    }
    return json.dumps(fields).encode() + b"\n"


def _greet(home: Home, hello: bytes) -> socket.socket | None:
    path = home.socket_path()
    with contextlib.ExitStack() as on_failure, contextlib.suppress(ConnectionError, FileNotFoundError):
        # The hello holds keys, and a stale path in /tmp may be another user's by now.
        if not path or os.stat(os.path.dirname(path)).st_uid != os.getuid():
            return None
        connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        connection.connect(path)
        connection.settimeout(PATIENCE_SECONDS)
        connection.sendall(hello)
        with connection.makefile("rb") as replies:
            reply = replies.readline()
        if reply == b"{}\n":
            connection.settimeout(None)
            on_failure.pop_all()
            return connection
        if reply:
            raise error_in(reply)
    return None


def error_in(reply: bytes | bytearray) -> MeshError:
    fields = json.loads(reply)
    return error_for(fields["code"], fields["error"])
