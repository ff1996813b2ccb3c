"""`events.log`: a copy of the ledger's events, for `tail -f` and log shippers.

It is written after the commit and without fsync. Its last whole line says how far it has come, so
after a crash it is completed from the ledger, and no event is missing or doubled.
"""

import contextlib
import os

import msgspec
import trio

from meshfleet.actors.mailbox import Wakeups
from meshfleet.ledger.writer import Ledger

KEPT_FILES = 3
BATCH = 1000
BACKFILL = 10_000  # what a new or deleted log starts with, so that start-up does not grow with history
LONGEST_LINE = 65_536


class _Numbered(msgspec.Struct):
    seq: int


async def copy_events(ledger: Ledger, path: str, max_bytes: int, mailbox: Wakeups) -> None:
    store = ledger.store
    os.makedirs(os.path.dirname(path), exist_ok=True)
    newest = store.value("SELECT issued FROM counters WHERE name = 'events'")
    written = _resume(path) or _resume(f"{path}.1") or newest - BACKFILL
    written = min(written, newest)  # the log may have outlived an earlier ledger
    with ledger.listen("events", mailbox=mailbox):
        while True:
            rows = store.rows("SELECT seq, data FROM events WHERE seq > ? LIMIT ?", written, BATCH).fetchall()
            if not rows:
                await mailbox.receive()
                continue
            with open(path, "ab") as file:
                file.write(b"".join(data + b"\n" for _, data in rows))
                full = file.tell() >= max_bytes
            written = rows[-1][0]
            if full:
                _rotate(path)
            await trio.lowlevel.checkpoint()


def _resume(path: str) -> int | None:
    """Cut off a torn last line, and return the number of the event before it."""
    try:
        with open(path, "r+b") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(0, size - LONGEST_LINE))
            whole, _, torn = file.read().rpartition(b"\n")
            if torn.startswith(b'{"event":"'[: len(torn)]):
                file.truncate(size - len(torn))
            return msgspec.json.decode(whole.rpartition(b"\n")[2], type=_Numbered).seq
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def _rotate(path: str) -> None:
    for age in reversed(range(KEPT_FILES)):
        with contextlib.suppress(FileNotFoundError):
            os.replace(f"{path}.{age}" if age else path, f"{path}.{age + 1}")
