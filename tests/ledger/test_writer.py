import contextlib
import json
import sqlite3

import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

from meshfleet.actors.mailbox import Wakeups
from meshfleet.actors.supervisor import background
from meshfleet.ledger.event_log import copy_events
from meshfleet.ledger.schema import open_database
from meshfleet.ledger.writer import open_ledger
from meshfleet.model.errors import StorageError


def increment(tx):
    tx.set_meta("n", (tx.meta("n") or 0) + 1)


@settings(max_examples=30)
@given(st.lists(st.booleans(), min_size=1, max_size=20))
def test_changes_in_one_batch_lose_no_update_and_fail_alone(failing):
    async def change(ledger, index, fails):
        def apply(tx):
            increment(tx)
            tx.topics.add(index)
            if fails:
                raise KeyError(index)
            return index

        with ledger.listen(index) as heard:
            with pytest.raises(KeyError) if fails else contextlib.nullcontext():
                assert await ledger.write(apply) == index
            assert bool(heard.drain()) != fails

    async def main():
        async with open_ledger(":memory:") as ledger:
            async with trio.open_nursery() as nursery:
                for index, fails in enumerate(failing):
                    nursery.start_soon(change, ledger, index, fails)
            assert (ledger.store.meta("n") or 0) == failing.count(False)

    trio.run(main)


async def test_changes_that_wait_together_share_one_synced_commit(tmp_path):
    async with open_ledger(str(tmp_path / "db")) as ledger:
        statements = []
        ledger.store.database.set_trace_callback(statements.append)
        async with trio.open_nursery() as nursery:
            for _ in range(100):
                nursery.start_soon(ledger.write, increment)
        assert statements.count("COMMIT") == 1
        assert ledger.store.value("PRAGMA synchronous") == 2
        with contextlib.closing(sqlite3.connect(tmp_path / "db")) as outsider:
            assert outsider.execute("SELECT value FROM meta WHERE key = 'n'").fetchone() == (100,)


async def test_a_full_store_fails_the_whole_batch_and_the_writer_goes_on(tmp_path):
    async def refused(ledger, change):
        with pytest.raises(StorageError, match="full"):
            await ledger.write(change)

    async with open_ledger(str(tmp_path / "db")) as ledger:
        ledger.store.value("PRAGMA max_page_count = 1")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(refused, ledger, increment)
            nursery.start_soon(refused, ledger, lambda tx: tx.set_meta("big", "x" * 100_000))
        assert ledger.trouble and ledger.store.meta("n") is None
        await ledger.write(increment)
        assert not ledger.trouble and ledger.store.meta("n") == 1


def test_opening_a_store_writes_nothing(tmp_path):
    open_database(str(tmp_path / "db")).close()
    with contextlib.closing(open_database(str(tmp_path / "db"))):
        assert (tmp_path / "db-wal").stat().st_size == 0


def newer(path):
    with contextlib.closing(open_database(str(path))) as database:
        database.execute("UPDATE meta SET value = 99 WHERE key = 'schema_version'")


def foreign(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.execute("CREATE TABLE recipes (name)")


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (newer, "Upgrade"),
        (foreign, "not a Meshfleet ledger"),
        (lambda p: p.write_text("junk" * 999), "damaged"),
    ],
)
def test_a_store_that_cannot_be_used_is_refused_and_kept(tmp_path, make, complaint):
    make(path := tmp_path / "db")
    before = path.read_bytes()
    with pytest.raises(StorageError, match=complaint):
        open_database(str(path))
    assert path.read_bytes() == before


async def test_the_log_is_completed_after_a_crash_and_rotated(tmp_path):
    log = tmp_path / "events.log"

    async def emit_and_copy(count, max_bytes):
        async with open_ledger(str(tmp_path / "db")) as ledger, background() as nursery:
            nursery.start_soon(copy_events, ledger, str(log), max_bytes, Wakeups())
            for _ in range(count):
                await ledger.write(lambda tx: tx.emit("tick", None))
            await trio.testing.wait_all_tasks_blocked()

    def numbers(*paths):
        return [
            json.loads(line)["seq"]
            for path in paths
            if path.exists()
            for line in path.read_text().splitlines()
        ]

    await emit_and_copy(5, 10**6)
    whole = log.read_bytes()
    for cut in (0, 1, 30, len(whole) // 2, len(whole) - 1):
        log.write_bytes(whole[:cut])
        await emit_and_copy(0, 10**6)
        assert log.read_bytes() == whole

    await emit_and_copy(60, 400)
    await emit_and_copy(1, 400)
    kept = numbers(*(log.with_suffix(f".log.{age}") for age in (3, 2, 1)), log)
    assert kept == list(range(kept[0], 67)) and kept[0] > 1
    assert not log.with_suffix(".log.4").exists()
