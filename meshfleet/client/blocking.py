"""A client for plain code: the CLI, and threads. It imports nothing heavy, and replies are plain JSON."""

import contextlib
import functools
import json
import os
import socket
from collections.abc import Mapping
from typing import Any, BinaryIO, cast

from meshfleet.client.connection import OUTCOME_UNKNOWN, error_in, open_connection
from meshfleet.model.errors import InvalidRequest, Unavailable
from meshfleet.model.wire import MAX_LINE_BYTES, TOO_LONG


def request_line(operation: str, arguments: bytes) -> bytes:
    line = b'{"operation":%s,"arguments":%s}' % (json.dumps(operation).encode(), arguments)
    if len(line) >= MAX_LINE_BYTES:
        raise InvalidRequest(TOO_LONG)
    return line


def result_in(reply: bytes | bytearray | None) -> bytes | bytearray:
    """The JSON of a reply. Raises the error that it holds, or `Unavailable` if none came."""
    if reply is None:
        raise Unavailable(OUTCOME_UNKNOWN)
    if not reply.startswith(b"+"):
        raise error_in(reply.removeprefix(b"-"))
    return reply[1:]


def _exchange(link: tuple[socket.socket, BinaryIO], line: bytes) -> bytes:
    link[0].sendall(line)
    return link[1].readline()


class BlockingClient:
    """One call at a time. It connects when it needs to, and so again after the daemon has gone."""

    def __init__(
        self, env: Mapping[str, str] = os.environ, cwd: str | None = None, *, start: bool = True
    ) -> None:
        self._connect = functools.partial(open_connection, "operations", env, cwd, start=start)
        self._link: tuple[socket.socket, BinaryIO] | None = None

    def call(self, operation: str, /, **arguments: object) -> Any:
        """Raises a `MeshError`. After `Unavailable`, the call may or may not have taken effect."""
        line = request_line(operation, json.dumps(arguments).encode()) + b"\n"
        reply = b""
        try:
            if self._link:
                # These two errors mean that the daemon left without reading the call, so it can be made anew.
                try:
                    reply = _exchange(self._link, line)
                except (BrokenPipeError, ConnectionResetError):
                    self.close()
            if not self._link:
                connection = self._connect()
                replies = cast(BinaryIO, connection.makefile("rb", 2**16))
                self._link = connection, replies
                with contextlib.suppress(ConnectionError):
                    reply = _exchange((connection, replies), line)
        finally:
            if not (whole := reply.endswith(b"\n")):  # also on Ctrl-C, or the next call would get this reply
                self.close()
        return json.loads(result_in(reply if whole else None))

    def close(self) -> None:
        for part in self._link or ():
            part.close()
        self._link = None

    def __enter__(self) -> "BlockingClient":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
