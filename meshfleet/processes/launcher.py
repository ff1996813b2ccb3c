"""The launcher: forks keepers, which saves an interpreter start for each.

Its standard input is a socket from the daemon. A request is an 8-byte length that carries the keeper's
two FIFOs, then the plan as JSON. A length of zero says goodbye. If the socket ends without one while
fleets are active, the daemon has crashed or been signalled, and the launcher starts another.
"""

import contextlib
import gc
import json
import os
import signal
import socket
import sys
import time

from meshfleet.model.home import find_home
from meshfleet.processes.keeper import Keeper
from meshfleet.processes.startup import start_daemon


def serve(daemon: socket.socket) -> bool:
    """Fork a keeper for each request. Returns whether the daemon said goodbye."""
    while True:
        header, fifos, _, _ = socket.recv_fds(daemon, 8, 2)
        if not (size := int.from_bytes(header)):
            return bool(header)
        plan = daemon.recv(size, socket.MSG_WAITALL)
        # A keeper that never starts shows as FIFOs without a writer, so errors need no reply.
        with contextlib.suppress(OSError):
            if len(plan) == size and len(fifos) == 2 and os.fork() == 0:
                become_keeper(plan, *fifos)
        for fifo in fifos:
            os.close(fifo)


def become_keeper(plan: bytes, news: int, control: int) -> None:
    try:
        os.dup2(2, 0)  # lets go of the daemon's socket, which would hide the launcher's death
        os.set_inheritable(news, False)
        os.set_inheritable(control, False)
        Keeper(json.loads(plan), news, control).run()
    except BaseException:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # nobody waits for keepers
    gc.disable()  # a collection would copy the pages that keepers share with the launcher
    with contextlib.suppress(ConnectionError):
        if serve(socket.socket(fileno=0)):
            return
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    home = find_home()
    # The dying daemon may hold its lock a moment longer than its socket.
    for _ in range(10):
        time.sleep(0.1)
        with contextlib.suppress(OSError):
            if not os.listdir(home.environments) or start_daemon(home, os.environ):
                return


if __name__ == "__main__":
    main()
