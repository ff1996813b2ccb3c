"""Lines over a socket."""

import contextlib
import os

import trio

from meshfleet.model.errors import InvalidRequest
from meshfleet.model.wire import MAX_LINE_BYTES, TOO_LONG

RECEIVE_BYTES = 256 * 1024


class Lines:
    """Any number of tasks may send; one may receive.

    It uses the socket directly where `trio.SocketStream` would yield to the scheduler, because a call's
    latency is mostly the count of those turns.
    """

    def __init__(self, stream: trio.SocketStream) -> None:
        self._stream = stream
        self._descriptor = stream.socket.fileno()
        self._buffer = bytearray()
        self._searched = 0
        self._sending = trio.StrictFIFOLock()

    def close(self) -> None:
        self._stream.socket.close()

    async def receive(self) -> bytearray | None:
        """The next line, or None once the peer has gone. If cancelled, nothing is lost.

        Raises `trio.BrokenResourceError` if the peer went without reading all that it was sent.
        """
        if self._buffer:
            await trio.lowlevel.checkpoint()  # a client that pipelines must not starve the others
        while (end := self._buffer.find(b"\n", self._searched)) < 0:
            self._searched = len(self._buffer)
            if self._searched > MAX_LINE_BYTES:
                raise InvalidRequest(TOO_LONG)
            await trio.lowlevel.wait_readable(self._descriptor)
            try:
                data = os.read(self._descriptor, RECEIVE_BYTES)
            except BlockingIOError:
                continue
            except ConnectionError as error:
                raise trio.BrokenResourceError from error
            if not data:
                return None
            self._buffer += data
        line = self._buffer[:end]
        del self._buffer[: end + 1]
        self._searched = 0
        return line

    async def send(self, line: bytes) -> None:
        """Send a whole line, or raise `trio.BrokenResourceError`. If cancelled halfway, it hangs up."""
        data = line + b"\n"
        try:
            self._sending.acquire_nowait()
        except trio.WouldBlock:
            await self._sending.acquire()
        try:
            rest = memoryview(data)
            while rest:
                try:
                    rest = rest[os.write(self._descriptor, rest) :]
                except BlockingIOError:
                    await trio.lowlevel.wait_writable(self._descriptor)
        except OSError as error:
            raise trio.BrokenResourceError from error
        except trio.Cancelled:
            with contextlib.suppress(OSError):
                self._stream.socket.shutdown(trio.socket.SHUT_RDWR)
            raise
        finally:
            self._sending.release()
