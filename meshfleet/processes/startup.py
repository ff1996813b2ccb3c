"""Starting the daemon. Clients, the launcher and keepers all do it this way, with the standard library."""

import contextlib
import fcntl
import os
import signal
import sys
from collections.abc import Mapping

from meshfleet.model.home import RUN_VARIABLE, Home

# The daemon outlives its starter and serves other clients, so it gets nothing of the starter's keys.
# The certificate, proxy and hub variables are for downloading the optional embedding model.
_KEPT = {
    *("HOME", "PATH", "LANG", "LC_ALL", "TMPDIR", "XDG_CACHE_HOME", "LD_LIBRARY_PATH"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "HTTPS_PROXY", "https_proxy", "NO_PROXY"),
    *("HF_HOME", "HF_ENDPOINT"),
}
_KEPT_PREFIXES = ("MESHFLEET_", "AGENT_MESH_", "HF_HUB_")
MAX_LOG_BYTES = 2**20


def python_module(name: str) -> list[str]:
    """The argv that runs a module of ours, whatever the directory and PYTHONPATH hold."""
    return [sys.executable, "-E", "-P", "-m", name]


def start_daemon(home: Home, env: Mapping[str, str]) -> bool:
    """Start the daemon unless one runs or is starting, and say whether this call did.

    The lock is taken here and handed over as the daemon's standard input, so of many starters only
    one pays for an interpreter.
    """
    lock = os.open(home.lock, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        kept = {
            name: value
            for name, value in env.items()
            if name in _KEPT or (name.startswith(_KEPT_PREFIXES) and not name.endswith("TOKEN"))
        }
        kept.pop(RUN_VARIABLE, None)
        if os.path.exists(home.log) and os.path.getsize(home.log) > MAX_LOG_BYTES:
            os.replace(home.log, f"{home.log}.1")
        streams = [
            (os.POSIX_SPAWN_DUP2, lock, 0),
            (os.POSIX_SPAWN_OPEN, 1, home.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600),
            (os.POSIX_SPAWN_DUP2, 1, 2),
        ]
        argv = python_module("meshfleet.daemon")
        first = os.posix_spawn(
            argv[0],
            argv,
            {**kept, "MESHFLEET_HOME": home.path},
            file_actions=streams,
            setsid=True,
            setsigmask=(),
            setsigdef=(signal.SIGCHLD,),  # were it ignored, every git command would seem to succeed
        )
        with contextlib.suppress(ChildProcessError):
            os.waitpid(first, 0)  # it forks the daemon and exits, so the daemon is no child of ours
        return True
    except BlockingIOError:
        return False
    finally:
        os.close(lock)


def ask_keeper_for_daemon(run_folder: str) -> None:
    """How an agent starts the daemon: one of its own making would be ended along with it."""
    control = os.open(f"{run_folder}/control", os.O_WRONLY | os.O_NONBLOCK)
    try:
        os.write(control, b"revive\n")
    finally:
        os.close(control)
