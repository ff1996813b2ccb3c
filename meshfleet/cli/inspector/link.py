"""The daemon, as seen from Textual's asyncio loop. Cancelling a call hangs up, which ends its wait."""

import asyncio
import concurrent.futures
import contextlib
import socket
import threading
from collections.abc import Callable, Mapping
from typing import Any

import msgspec

from meshfleet.client.blocking import request_line, result_in
from meshfleet.client.connection import open_connection
from meshfleet.model.errors import Unavailable
from meshfleet.model.wire import MAX_LINE_BYTES

PACE_SECONDS = 0.1  # the rest after each piece of news, so that a flood comes in batches
REDIAL_SECONDS = 0.25

_Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Link:
    """Any number of calls at once, each on a connection that it has to itself meanwhile."""

    def __init__(self, env: Mapping[str, str], on_reach: Callable[[Unavailable | None], None]) -> None:
        self._env = env
        self._on_reach = on_reach
        self._idle: list[_Streams] = []
        self._dialling = threading.Lock()  # connecting reads the umask, which means setting it

    async def read(self, operation: str, /, **arguments: object) -> Any:
        """Repeat a call until a daemon answers. It starts none: the user may have stopped it on purpose."""
        while True:
            try:
                reply = await self._call(operation, arguments, start=False)
            except Unavailable as error:
                self._on_reach(error)
                await asyncio.sleep(REDIAL_SECONDS)
            else:
                self._on_reach(None)
                return reply

    async def act(self, operation: str, /, **arguments: object) -> Any:
        """Make a call once, starting the daemon if need be."""
        return await self._call(operation, arguments, start=True)

    def close(self) -> None:
        while self._idle:
            self._idle.pop()[1].close()

    async def _call(self, operation: str, arguments: dict[str, object], *, start: bool) -> Any:
        request = request_line(operation, msgspec.json.encode(arguments)) + b"\n"
        if any(reader.at_eof() or reader.exception() for reader, _ in self._idle):
            self.close()
        reader, writer = self._idle.pop() if self._idle else await self._connect(start)
        reply = None
        try:
            with contextlib.suppress(OSError, asyncio.IncompleteReadError):
                writer.write(request)
                reply = await reader.readuntil()
        finally:
            if reply:
                self._idle.append((reader, writer))
            else:
                writer.close()
        return msgspec.json.decode(result_in(reply))

    async def _connect(self, start: bool) -> _Streams:
        dialled: concurrent.futures.Future[socket.socket] = concurrent.futures.Future()

        def dial() -> None:
            with self._dialling:
                if dialled.set_running_or_notify_cancel():
                    try:
                        dialled.set_result(open_connection("operations", self._env, start=start))
                    except Exception as error:
                        dialled.set_exception(error)

        # Not asyncio's own threads, which are joined at exit: a stuck daemon would hold up quitting.
        threading.Thread(target=dial, daemon=True).start()
        try:
            connection = await asyncio.wrap_future(dialled)
        except asyncio.CancelledError:
            dialled.add_done_callback(_hang_up)
            raise
        return await asyncio.open_unix_connection(sock=connection, limit=MAX_LINE_BYTES)


def _hang_up(dialled: concurrent.futures.Future[socket.socket]) -> None:
    if not (dialled.cancelled() or dialled.exception()):
        dialled.result().close()
