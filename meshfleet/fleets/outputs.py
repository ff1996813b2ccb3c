"""Where an agent's output is: in its run's folder while it grows, and in the ledger once it is short and final."""

import io
import os
import sqlite3
from typing import BinaryIO

from meshfleet.ledger.store import Store
from meshfleet.model.home import Home
from meshfleet.model.records import Agent, AgentView
from meshfleet.processes.runs import Run
from meshfleet.runtimes import RUNTIMES

# Up to here, an output rides on the ledger's fsync. A longer one stays in its file, with an fsync of its own.
INLINE_BYTES = 256 * 1024

Source = BinaryIO | sqlite3.Blob


def run_of(home: Home, agent: AgentView, number: int | None = None) -> Run:
    return Run(home.run_folder(agent.id, number or agent.run))


def output_file(agent: Agent) -> str:
    return "output" if agent.runtime and RUNTIMES[agent.runtime].speaks_events else "stdout"


def open_file(run: Run, name: str) -> Source:
    try:
        return open(run.path(name), "rb")
    except FileNotFoundError:
        return io.BytesIO()


def open_output(home: Home, store: Store, agent: Agent, turn: int | None = None) -> Source:
    """A turn's output so far. Close it before the next `await`: an open blob would block the writer."""
    turn = turn or agent.turn
    if agent.status == "running" and turn == agent.turn:
        return open_file(run_of(home, agent), output_file(agent))
    rowid, run, inline = store.rows(
        "SELECT rowid, output_run, length(output) FROM turns WHERE agent_id = ? AND turn = ?", agent.id, turn
    ).fetchone()
    if inline:
        return store.database.blobopen("turns", "output", rowid, readonly=True)
    return open_file(run_of(home, agent, run), output_file(agent)) if run else io.BytesIO()


def size_of(source: Source) -> int:
    source.seek(0, os.SEEK_END)
    size = source.tell()
    source.seek(0)
    return size


def make_durable(run: Run, name: str) -> None:
    for path in (run.path(name), run.folder, os.path.dirname(run.folder)):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
