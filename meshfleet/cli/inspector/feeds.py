"""Following what agents say: one agent's output, and one fleet's mail. Each keeps only the latest."""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable

import msgspec

from meshfleet.cli.inspector.link import PACE_SECONDS, Link
from meshfleet.cli.inspector.pane import KEPT_LINES
from meshfleet.model.mail import EVERYONE, Message
from meshfleet.model.wire import LONGEST_WAIT_MS

TAIL_BYTES = 40_000  # plain text of this size comes in one reply
KEPT_CHARACTERS = 100_000
KEPT_MESSAGES = 100
KEPT_OF_PAYLOAD = 2000


async def tail(link: Link, agent_id: str, **which: object) -> AsyncIterator[tuple[str, int, bool]]:
    """The end of an output whenever it grows, with its size in bytes and whether its start is left out."""
    offset, wait_ms, text, cut = -TAIL_BYTES, 0, "", False
    while True:
        page = await link.read("read_output", agent_id=agent_id, offset=offset, wait_ms=wait_ms, **which)
        text = (text if offset >= 0 else "") + page["output"]
        cut = cut or len(text) > KEPT_CHARACTERS or offset < 0 < page["offset"]
        text = text[-KEPT_CHARACTERS:]
        yield text, page["size"], cut or text.count("\n") > KEPT_LINES
        if page["eof"]:
            return
        unread = page["size"] - page["next_offset"]
        offset, wait_ms = -TAIL_BYTES if unread > TAIL_BYTES else page["next_offset"], LONGEST_WAIT_MS
        await asyncio.sleep(PACE_SECONDS)


class Mail:
    """The latest messages of one fleet, and of each agent in it."""

    def __init__(self, fleet_id: str) -> None:
        self.fleet_id = fleet_id
        self._latest: dict[str, deque[Message]] = defaultdict(lambda: deque(maxlen=KEPT_MESSAGES))

    def of(self, address: str) -> list[Message]:
        return list(self._latest[address])

    async def follow(self, link: Link, on_change: Callable[[], None]) -> None:
        cursor = 0
        while True:
            news = await link.read(
                "list_messages", fleet_id=self.fleet_id, cursor=cursor, wait_ms=LONGEST_WAIT_MS
            )
            cursor = news["cursor"]
            for message in msgspec.convert(news["messages"], list[Message]):
                if len(message.payload) > KEPT_OF_PAYLOAD:
                    message.payload = message.payload[:KEPT_OF_PAYLOAD] + "…"
                for party in {EVERYONE, message.from_agent_id, *message.addressees}:
                    self._latest[party].append(message)
                message.recipients = None
            if news["messages"] and not news.get("more"):
                on_change()
                await asyncio.sleep(PACE_SECONDS)
