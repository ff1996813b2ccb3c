"""Following the two logs, of events and of mail. These serve the CLI and programs, and not models."""

from typing import Any, Literal

import msgspec
import trio

from meshfleet.model.mail import Message
from meshfleet.model.paging import page
from meshfleet.model.records import Record
from meshfleet.model.spec import Arguments
from meshfleet.tools.caller import Caller
from meshfleet.tools.mail import Inbox
from meshfleet.tools.registry import Count, Id, Limit, operation, seconds_to_wait


class Follow(Arguments):
    fleet_id: Id | None = None
    cursor: Count | None = None
    limit: Limit = 1000
    wait_ms: Count = 0


class Events(Record):
    events: list[dict[str, Any]]
    cursor: int
    more: bool = False


@operation(Follow, listed=False, waits=True, read_only=True)
async def read_events(caller: Caller, args: Follow) -> Events:
    """Events of one fleet or of all: the latest `limit`, or those after `cursor`. `wait_ms` waits for one."""
    rows, cursor, more = await _follow(caller, "events", args)
    return Events([msgspec.json.decode(row) for row in rows], cursor, more)


@operation(Follow, agents="refused", listed=False, waits=True, read_only=True)
async def list_messages(caller: Caller, args: Follow) -> Inbox:
    """Like `read_events`, for all mail, acknowledged or not. It marks nothing as delivered."""
    rows, cursor, more = await _follow(caller, "messages", args)
    return Inbox([msgspec.json.decode(row, type=Message) for row in rows], cursor, more)


async def _follow(
    caller: Caller, table: Literal["events", "messages"], args: Follow
) -> tuple[list[msgspec.Raw], int, bool]:
    fleet_id = args.fleet_id and caller.fleet_id(args.fleet_id)
    where = "fleet_id = ?2 AND seq > ?1" if fleet_id else "?2 IS NULL AND seq > ?1"
    backwards = args.cursor is None

    def read() -> tuple[list[tuple[int, msgspec.Raw]], bool]:
        query = f"SELECT seq, data FROM {table} WHERE {where} ORDER BY seq {'DESC' if backwards else ''}"
        rows = caller.store.rows(query, args.cursor or 0, fleet_id)
        found, more = page(((seq, msgspec.Raw(data)) for seq, data in rows), args.limit)
        return (found[::-1], False) if backwards else (found, more)

    found, more = read()
    with (
        caller.mesh.ledger.listen((table, fleet_id) if fleet_id else table) as news,
        trio.move_on_after(seconds_to_wait(args.wait_ms)),
    ):
        while args.wait_ms and not found:
            await news.receive()
            backwards = False
            found, more = read()
    return [data for _, data in found], found[-1][0] if found else args.cursor or 0, more
