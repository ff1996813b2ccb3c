"""Damage that is done on purpose after a soak, behind the daemon's back, to show that the checker sees it."""

import contextlib
import sqlite3
import subprocess
from collections.abc import Callable

from meshfleet.model.home import RUN_VARIABLE
from meshfleet.perf.sandbox import Sandbox
from meshfleet.perf.soak.journal import Journal


def _change(sandbox: Sandbox, table: str, where: str, field: str, value: str) -> None:
    """Set one field of the newest record that fits."""
    edited = f"CAST(json_set(CAST(data AS TEXT), '$.{field}', ?) AS BLOB)"
    newest = f"SELECT max(rowid) FROM {table} WHERE {where}"
    _execute(sandbox, f"UPDATE {table} SET data = {edited} WHERE rowid = ({newest})", value)


def _execute(sandbox: Sandbox, sql: str, *values: object) -> None:
    with contextlib.closing(sqlite3.connect(sandbox.home / "ledger.db")) as database, database:
        database.execute(sql, values)


def lost_write(sandbox: Sandbox) -> None:
    _execute(sandbox, "DELETE FROM messages WHERE id = ?", Journal(sandbox.root).read()["sent"][-1]["id"])


def double_run(sandbox: Sandbox) -> None:
    first = Journal(sandbox.root).read()["began"][0]
    same = {
        RUN_VARIABLE: first["run"],
        "MESHFLEET_TURN": first["turn"],
        "MESHFLEET_ATTEMPT": first["attempt"],
    }
    env = sandbox.env | {name: str(value) for name, value in same.items()}
    subprocess.run([sandbox.bin / "soak-agent"], env=env, stdout=subprocess.DEVNULL, check=True)


def wrong_result(sandbox: Sandbox) -> None:
    _change(sandbox, "agents", "status = 'complete'", "output", "something else")


def disorder(sandbox: Sandbox) -> None:
    """The oldest message changes places with the next."""
    _execute(sandbox, "UPDATE messages SET seq = -1 WHERE seq = 1")
    _execute(sandbox, "UPDATE messages SET seq = 1 WHERE seq = 2")
    _execute(sandbox, "UPDATE messages SET seq = 2 WHERE seq = -1")


def stuck_fleet(sandbox: Sandbox) -> None:
    _change(sandbox, "fleets", "true", "status", "running")


def stray_process(sandbox: Sandbox) -> None:
    subprocess.run(["sh", "-c", "sleep 600 >&- 2>&- &"], env=sandbox.env, check=True)


def missing_event(sandbox: Sandbox) -> None:
    log = max(sandbox.home.glob("events.log*"), key=lambda path: path.stat().st_size)
    first, _, *rest = log.read_bytes().splitlines(keepends=True)
    log.write_bytes(b"".join([first, *rest]))


def logged_crash(sandbox: Sandbox) -> None:
    with (sandbox.home / "daemon.log").open("a") as log:
        log.write("\nRuntimeError: planted\n")


PLANTS: dict[str, Callable[[Sandbox], None]] = {
    plant.__name__.replace("_", "-"): plant
    for plant in (
        *(lost_write, double_run, wrong_result, disorder),
        *(stuck_fleet, stray_process, missing_event, logged_crash),
    )
}
