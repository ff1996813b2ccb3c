"""`meshfleet mcp`: passes lines between an MCP client and the daemon, and hides the daemon's restarts.

Every editor window and every agent runs one, so it stays on the standard library.
"""

import collections
import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable

from meshfleet.client.connection import OUTCOME_UNKNOWN, open_connection
from meshfleet.model.errors import MeshError
from meshfleet.model.wire import MAX_LINE_BYTES, TOO_LONG, error_line, request_id_in

INVALID_REQUEST = -32600
INTERNAL_ERROR = -32603
LAST_REPLIES_SECONDS = 1.0
BUFFER_BYTES = 2**16

_printing = threading.Lock()


def to_client(line: bytes) -> None:
    with _printing:
        try:
            while line:
                line = line[os.write(1, line) :]
        except OSError:
            os._exit(0)  # nobody is left to tell


def _fields(line: bytes) -> dict[str, object]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(fields := json.loads(line), dict):
            return fields
    return {}


class Link:
    """One connection to the daemon. When it ends, each call that is still open gets an error.

    The exception is a last line that the daemon surely never read, which goes to `resend`.
    """

    def __init__(self, handshake: bytes | None, resend: Callable[[bytes], None]) -> None:
        self._socket = open_connection("mcp")
        self._replies = self._socket.makefile("rb", BUFFER_BYTES)
        self._resend = resend
        self._lock = threading.Lock()
        self._open = True
        self._last: bytes | None = None
        # Requests are parsed only after a reply has gone out, which keeps that off a call's path.
        self._unparsed: collections.deque[bytes] = collections.deque()
        self._calls: set[str] = set()
        if handshake:  # the client has had its reply to this already
            with contextlib.suppress(OSError):
                self._socket.sendall(handshake)
                self._replies.readline()
                self._socket.sendall(b'{"jsonrpc":"2.0","method":"notifications/initialized"}\n')
        threading.Thread(target=self._pass_replies, daemon=True).start()

    def send(self, line: bytes) -> bool:
        """False means that the daemon had gone, and that the line is still the caller's to send."""
        with self._lock:
            if not self._open:
                return False
            self._unparsed.append(line)
            self._last = line
        try:
            self._socket.sendall(line)
        except OSError:
            return self._take_back() is None
        return True

    def _take_back(self) -> bytes | None:
        """The last line, for whichever thread asks first, unless its call has been answered for."""
        with self._lock:
            line, self._last = self._last, None
            self._take_stock()
            if line:
                self._calls.discard(json.dumps(_fields(line).get("id")))
            return line

    def is_idle(self) -> bool:
        with self._lock:
            self._take_stock()
            return not self._calls

    def _take_stock(self) -> None:
        while self._unparsed:
            match _fields(self._unparsed.popleft()):
                case {"method": "notifications/cancelled", "params": {"requestId": request_id}}:
                    self._calls.discard(json.dumps(request_id))
                case {"method": _, "id": request_id} if request_id is not None:
                    self._calls.add(json.dumps(request_id))

    def _pass_replies(self) -> None:
        unread = None
        try:
            while (line := self._replies.readline()).endswith(b"\n"):
                to_client(line)
                with self._lock:
                    self._take_stock()
                    self._calls.discard(json.dumps(_fields(line).get("id")))
        except ConnectionResetError:  # the daemon left with input unread
            unread = self._take_back()
        with self._lock:
            self._open, self._last = False, None
            self._take_stock()
            while self._calls:
                to_client(error_line(json.loads(self._calls.pop()), INTERNAL_ERROR, OUTCOME_UNKNOWN) + b"\n")
        if unread:
            self._resend(unread)


class Relay:
    def __init__(self) -> None:
        self._link: Link | None = None
        self._handshake: bytes | None = None
        self._forwarding = threading.Lock()

    def run(self) -> None:
        for stream in (0, 1):
            os.set_blocking(stream, True)
        with open(0, "rb", BUFFER_BYTES, closefd=False) as requests:
            while line := requests.readline(MAX_LINE_BYTES):
                if len(line) < MAX_LINE_BYTES:
                    self._forward(line if line.endswith(b"\n") else line + b"\n")
                    continue
                ends = line[:300], line[-300:]
                while not line.endswith(b"\n") and (line := requests.readline(2**20)):
                    ends = ends[0], (ends[1] + line)[-300:]
                to_client(error_line(request_id_in(b"".join(ends)), INVALID_REQUEST, TOO_LONG) + b"\n")
        # A script may write its requests and close the pipe.
        give_up = time.monotonic() + LAST_REPLIES_SECONDS
        while self._link and not self._link.is_idle() and time.monotonic() < give_up:
            time.sleep(0.005)

    def _forward(self, line: bytes) -> None:
        with self._forwarding:
            try:
                while not (self._link and self._link.send(line)):
                    self._link = Link(self._handshake, self._forward)
            except MeshError as error:
                print(f"meshfleet: {error}", file=sys.stderr)
                if (request_id := _fields(line).get("id")) is not None:
                    to_client(error_line(request_id, INTERNAL_ERROR, str(error)) + b"\n")
            if b'"initialize"' in line and _fields(line).get("method") == "initialize":
                self._handshake = line
