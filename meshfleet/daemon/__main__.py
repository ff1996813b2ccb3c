"""The daemon's first steps, before any heavy import. `processes.startup` runs this, holding the lock."""

import contextlib
import gc
import os
import resource
import socket

from meshfleet.model.home import Home, find_home

LONGEST_SOCKET_PATH = 100  # `bind` fails at 104 bytes on macOS, and at 108 on Linux
WANTED_DESCRIPTORS = 65_536  # one for each running agent, client and subscriber


def detach() -> None:
    """Leave the starter's process tree, and let go of all that it had open but the lock."""
    if os.fork():
        os._exit(0)
    os.chdir("/")
    os.umask(0o077)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    os.closerange(3, min(soft, WANTED_DESCRIPTORS))
    os.dup(0)  # held until exit, and inherited by no child
    null = os.open(os.devnull, os.O_RDONLY)
    os.dup2(null, 0)
    os.close(null)
    with contextlib.suppress(ValueError, OSError):
        most = WANTED_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, WANTED_DESCRIPTORS)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))


def listen(home: Home) -> socket.socket:
    """Clients can connect from here on, and wait in the backlog while the rest loads."""
    path = f"{home.path}/daemon.sock"
    if len(os.fsencode(path)) > LONGEST_SOCKET_PATH:
        import tempfile

        path = tempfile.mkdtemp(prefix="meshfleet-", dir="/tmp") + "/daemon.sock"
    forget_endpoint(home)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    os.chmod(path, 0o600)
    listener.listen(socket.SOMAXCONN)
    # Kept for the next daemon where it can be, so that one can start on a full disk.
    if home.socket_path() != path:
        with open(home.endpoint, "w") as endpoint:
            endpoint.write(path)
    return listener


def forget_endpoint(home: Home) -> None:
    """Remove the folder that a socket outside the home had."""
    if (path := home.socket_path()) and path.startswith("/tmp/meshfleet-") and not path.startswith(home.path):
        with contextlib.suppress(OSError):
            os.unlink(path)
            os.rmdir(os.path.dirname(path))


def main() -> None:
    detach()
    home = find_home()
    listener = listen(home)
    gc.disable()  # imports make many objects and no garbage
    from meshfleet.daemon.server import serve

    try:
        serve(home, listener)
    finally:
        forget_endpoint(home)


if __name__ == "__main__":
    main()
