"""Keeping replies small enough for a model to read."""

import codecs
from collections.abc import Iterable
from typing import TypeVar

import msgspec

T = TypeVar("T")

# Of JSON. MCP escapes a reply once more, which brings this to about 60 KB on the wire.
REPLY_BYTES = 50_000
SMALLEST_EXCERPT = 32  # holds any one character, however it is escaped

_encode = msgspec.json.Encoder().encode


def page(items: Iterable[T], limit: int, room: int = REPLY_BYTES) -> tuple[list[T], bool]:
    """As many items as fit, and always at least one; then whether any were left."""
    taken: list[T] = []
    for item in items:
        room -= len(_encode(item))
        if taken and (room < 0 or len(taken) == limit):
            return taken, True
        taken.append(item)
    return taken, False


def excerpt(data: bytes, room: int, *, last: bool) -> tuple[str, int]:
    """The start of some UTF-8 that takes at most `room` bytes as JSON, and how many of its bytes that is.

    It ends inside a character only where the data is `last`, and itself ends so.
    """
    room = max(room, SMALLEST_EXCERPT)
    while True:
        text, used = codecs.utf_8_decode(data, "replace", last)
        if (size := len(_encode(text)) - len('""')) <= room:
            return text, used
        data, last = data[: len(data) * room // size], False
