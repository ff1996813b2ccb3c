"""The daemon itself."""

import os
from typing import Literal

import trio

import meshfleet
from meshfleet.fleets.mesh import Mesh
from meshfleet.model.records import Record, now
from meshfleet.model.spec import Arguments
from meshfleet.tools.caller import Caller
from meshfleet.tools.registry import operation

DAY_MS = 24 * 3_600_000


class Pong(Record):
    status: Literal["ok"]
    timestamp: int


@operation(Arguments, agents="listed", read_only=True)
async def ping(caller: Caller, args: Arguments) -> Pong:
    """Check that the mesh answers."""
    return Pong("ok", now())


class Health(Record, kw_only=True):
    status: Literal["ok", "degraded", "error"]
    pid: int
    version: str
    home: str
    uptime_ms: int
    fleets: int
    agents: int
    messages: int
    capabilities: int
    events: int
    running_fleets: int
    running_agents: int
    abandoned_fleets: int  # always 0: a fleet ends in the commit that ends its last agent
    tasks: int
    ledger_bytes: int
    events_log_bytes: int
    last_event_timestamp: int | None = None
    problem: str | None = None


@operation(Arguments, read_only=True)
async def get_health(caller: Caller, args: Arguments) -> Health:
    """The daemon's pid, state and counts.

    `error` means that the ledger is gone or its last write failed. `degraded` means that a fleet has
    been running for over a day.
    """
    mesh, store = caller.mesh, caller.store
    running, oldest = store.rows(
        "SELECT count(*), min(created_at) FROM fleets WHERE status = 'running'"
    ).fetchone()
    problem = _problem(mesh)
    return Health(
        status="error" if problem else "degraded" if running and now() - oldest > DAY_MS else "ok",
        problem=problem,
        pid=os.getpid(),
        version=meshfleet.__version__,
        home=mesh.home.path,
        uptime_ms=now() - mesh.started_at,
        **dict(store.rows("SELECT name, present FROM counters")),
        running_fleets=running,
        running_agents=sum(slots.used for slots in mesh.slots.values()),
        abandoned_fleets=0,
        tasks=trio.lowlevel.current_statistics().tasks_living,
        ledger_bytes=_size(mesh.home.ledger) + _size(f"{mesh.home.ledger}-wal"),
        events_log_bytes=_size(mesh.events_log),
        last_event_timestamp=store.value(
            "SELECT json_extract(CAST(data AS TEXT), '$.timestamp') FROM events ORDER BY seq DESC LIMIT 1"
        ),
    )


def _problem(mesh: Mesh) -> str | None:
    if not os.path.exists(mesh.home.ledger):
        return f"{mesh.home.ledger} has been removed."
    return mesh.ledger.trouble and f"The ledger cannot be written: {mesh.ledger.trouble}."


def _size(path: str) -> int:
    try:
        return os.stat(path).st_size
    except OSError:
        return 0


class Stopping(Record):
    pid: int


@operation(Arguments, agents="refused", listed=False)
async def stop_daemon(caller: Caller, args: Arguments) -> Stopping:
    """End the daemon. Running agents go on, and it comes back when one ends or a client calls."""
    caller.mesh.launcher.dismissed = True
    caller.mesh.leaving.set()
    return Stopping(os.getpid())
