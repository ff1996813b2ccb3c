"""A websocket to a daemon that may be killed at any moment."""

import contextlib
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

import trio
from trio_websocket import ConnectionClosed, WebSocketConnection, wrap_client_stream

from meshfleet.actors.supervisor import background

DAEMON_GONE = (OSError, ConnectionClosed, trio.TooSlowError)
HANDSHAKE_SECONDS = 5


@contextlib.asynccontextmanager
async def subscription(url: str) -> AsyncIterator[WebSocketConnection]:
    """Unlike `open_websocket_url`, it closes its socket after a reset, and leaves without a goodbye."""
    parts = urlsplit(url)
    async with await trio.open_tcp_stream("127.0.0.1", parts.port or 0) as stream, background() as nursery:
        with trio.fail_after(HANDSHAKE_SECONDS):
            socket = await wrap_client_stream(nursery, stream, parts.netloc, f"{parts.path}?{parts.query}")
        yield socket
