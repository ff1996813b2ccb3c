"""Websocket streams of an inbox, or of a fleet's events.

A subscriber is a cursor into the store, and has no queue. So a slow one costs a page of memory, holds
nobody up, and misses nothing.
"""

import functools
import hmac
import re
from typing import Literal
from urllib.parse import parse_qs, unquote

import msgspec
import trio
from trio_websocket import ConnectionClosed, WebSocketConnection, WebSocketRequest, wrap_server_stream
from wsproto.utilities import ProtocolError

from meshfleet.actors.supervisor import background
from meshfleet.fleets.mesh import Mesh
from meshfleet.ledger.store import Transaction, encode
from meshfleet.mail import inboxes
from meshfleet.mail.addresses import inbox_of
from meshfleet.model.errors import MeshError
from meshfleet.model.mail import ORCHESTRATOR
from meshfleet.model.paging import page
from meshfleet.tools.streams import token_for

HANDSHAKE_SECONDS = 10
PING_SECONDS = 30
MAX_FRAME_BYTES = 4096  # a subscriber sends only acknowledgements
PAGE = 200
_LOCAL_ORIGIN = re.compile(rb"(https?|ws)://(127\.0\.0\.1|localhost|\[::1\])(:\d+)?/?")


class _Ack(msgspec.Struct):
    type: Literal["ack"]
    message_id: str


async def serve_stream(mesh: Mesh, stream: trio.SocketStream) -> None:
    try:
        async with background() as nursery:
            with trio.fail_after(HANDSHAKE_SECONDS):
                request = await wrap_server_stream(nursery, stream, max_message_size=MAX_FRAME_BYTES)
                path, _, parameters = request.path.partition("?")
                query = {name: values[-1] for name, values in parse_qs(parameters).items()}
                if refusal := _refusal(mesh, request, path, query):
                    return await request.reject(refusal[0], body=refusal[1].encode())
                socket = await request.accept()
            _, kind, name = path.split("/")
            push = _push_mail if kind == "inbox" else _push_events
            nursery.start_soon(push, mesh, socket, unquote(name), int(query.get("cursor", 0)))
            nursery.start_soon(_expect_pongs, socket)
            while True:
                frame = await socket.get_message()
                reply = await _acknowledge(mesh, unquote(name) if kind == "inbox" else None, frame)
                await socket.send_message(encode(reply).decode())
    except* (ConnectionClosed, ProtocolError, UnicodeError):
        pass  # it left, or never spoke websocket


def _refusal(
    mesh: Mesh, request: WebSocketRequest, path: str, query: dict[str, str]
) -> tuple[int, str] | None:
    origins = [value for name, value in request.headers if name.lower() == b"origin"]
    if not all(map(_LOCAL_ORIGIN.fullmatch, origins)):
        return 403, "Pages from other origins cannot subscribe."
    if not hmac.compare_digest(query.get("token", "").encode(), token_for(mesh, path).encode()):
        return 401, "Use the whole stream_url, with its token."
    cursor = query.get("cursor", "0")
    if not (cursor.isascii() and cursor.isdigit() and len(cursor) < 19):
        return 400, "The cursor must be the number from a frame."
    return None


async def _push_mail(mesh: Mesh, socket: WebSocketConnection, inbox: str, cursor: int) -> None:
    with mesh.ledger.listen(("inbox", inbox)) as news:
        while True:
            messages, more = page(inboxes.waiting(mesh.store, inbox, after=cursor), PAGE)
            for message in messages:
                cursor = message.seq
                await socket.send_message(
                    encode({"type": "message", "cursor": cursor, "message": message}).decode()
                )
            inboxes.hand_over(mesh.ledger, inbox, messages)
            if not more:
                await news.receive()


async def _push_events(mesh: Mesh, socket: WebSocketConnection, fleet_id: str, cursor: int) -> None:
    later = "SELECT seq, data FROM events WHERE fleet_id = ? AND seq > ? ORDER BY seq LIMIT ?"
    with mesh.ledger.listen(("events", fleet_id)) as news:
        while True:
            rows = mesh.store.rows(later, fleet_id, cursor, PAGE).fetchall()
            for cursor, data in rows:
                frame = {"type": "event", "cursor": cursor, "event": msgspec.Raw(data)}
                await socket.send_message(encode(frame).decode())
            if len(rows) < PAGE:
                await news.receive()


async def _acknowledge(mesh: Mesh, inbox: str | None, frame: str | bytes) -> dict[str, object]:
    if inbox is None:
        return {"type": "error", "error": "An event stream takes no frames."}
    try:
        message_id = msgspec.json.decode(frame, type=_Ack).message_id
        acknowledged = await mesh.ledger.write(functools.partial(_acknowledge_in, inbox, message_id))
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        return {"type": "error", "error": f'Expected {{"type":"ack","message_id":"…"}}: {error}'}
    except MeshError as error:
        return {"type": "error", "error": str(error)}
    return {"type": "acked", "message_id": message_id, "ok": acknowledged}


def _acknowledge_in(inbox: str, message_id: str, tx: Transaction) -> bool:
    if message := inboxes.find_message(tx, message_id):
        orchestrates = inbox == inbox_of(ORCHESTRATOR, message.fleet_id)
        return inboxes.acknowledge(tx, message, ORCHESTRATOR if orchestrates else inbox)
    return False


async def _expect_pongs(socket: WebSocketConnection) -> None:
    while True:
        await trio.sleep(PING_SECONDS)
        with trio.fail_after(2 * PING_SECONDS):
            await socket.ping()
