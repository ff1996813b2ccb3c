"""Handing out websocket URLs."""

import contextlib
import hmac
import os
import secrets
from pathlib import Path
from urllib.parse import quote

from meshfleet.fleets.mesh import Mesh
from meshfleet.mail.addresses import inbox_of
from meshfleet.model.records import Record
from meshfleet.model.spec import Arguments
from meshfleet.tools.caller import Caller
from meshfleet.tools.fleets import OneFleet
from meshfleet.tools.mail import own_inbox
from meshfleet.tools.registry import Id, operation


def _key(mesh: Mesh) -> bytes:
    path = Path(mesh.home.path, "stream.key")
    with contextlib.suppress(FileNotFoundError):
        if key := path.read_bytes():
            return key
    with path.open("wb") as file:
        file.write(key := secrets.token_bytes())
        file.flush()
        os.fsync(file.fileno())
    return key


def token_for(mesh: Mesh, path: str) -> str:
    """A signature of one stream's path: it opens no other, needs no table, and outlives the daemon."""
    return hmac.new(mesh.part(_key), path.encode(), "sha256").hexdigest()


async def _url(caller: Caller, kind: str, name: str) -> str:
    path = f"/{kind}/{quote(name, safe='')}"
    return f"ws://127.0.0.1:{await caller.stream_port()}{path}?token={token_for(caller.mesh, path)}"


class SubscribeInbox(Arguments):
    agent_id: Id | None = None
    fleet_id: Id | None = None


class InboxStream(Record):
    agent_id: str
    stream_url: str
    served_by_this_process_only: bool
    instructions: str


@operation(SubscribeInbox)
async def subscribe_inbox(caller: Caller, args: SubscribeInbox) -> InboxStream:
    """A websocket URL that replays an inbox, and then pushes new mail.

    The frames are in [websocket.md](websocket.md).
    """
    agent_id, fleet_id = own_inbox(caller, args.agent_id, args.fleet_id)
    instructions = (
        'Connect with any websocket client. Each text frame is {"type":"message","cursor",'
        '"message"}. Send {"type":"ack","message_id"} to acknowledge. To resume, add &cursor=N to the URL.'
    )
    return InboxStream(
        agent_id, await _url(caller, "inbox", inbox_of(agent_id, fleet_id)), False, instructions
    )


class FleetStream(Record):
    fleet_id: str
    stream_url: str


@operation(OneFleet)
async def subscribe_fleet(caller: Caller, args: OneFleet) -> FleetStream:
    """A websocket URL that replays a fleet's events, and then pushes new ones."""
    fleet_id = caller.fleet_id(args.fleet_id)
    return FleetStream(fleet_id, await _url(caller, "events", fleet_id))
