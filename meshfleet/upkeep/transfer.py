"""The daemon's half of an export or an import."""

import functools
import os
import tempfile
from typing import Any, TypeVar

import msgspec
import trio

from meshfleet.fleets.mesh import Mesh
from meshfleet.ledger.store import Transaction, encode
from meshfleet.mail.addresses import inbox_of
from meshfleet.mail.councils import put_council
from meshfleet.mail.inboxes import ACK, enqueue, put_messages
from meshfleet.model.errors import InvalidRequest, Refused
from meshfleet.model.records import Fleet
from meshfleet.model.roster import Capability, Template
from meshfleet.model.states import fleet_status
from meshfleet.processes.startup import python_module
from meshfleet.upkeep.archive import KINDS, AgentEntry, MessageEntry, Outcome, Report
from meshfleet.upkeep.exporting import OPENING

T = TypeVar("T")

REFUSED = 3
SCRATCH_PREFIX = ".importing-"
BATCH_BYTES = 128 * 1024  # some hundreds of records, which keeps a commit to a few milliseconds


async def _in_a_process(result: type[T], *arguments: str) -> T:
    command = [*python_module("meshfleet.upkeep"), *arguments]
    done = await trio.run_process(command, capture_stdout=True, capture_stderr=True, check=False)
    said = done.stderr.decode(errors="replace").strip()
    if done.returncode == REFUSED:
        raise InvalidRequest(said)
    if done.returncode:
        raise OSError(f"its process ended with status {done.returncode}: {said[-1000:]}")
    return msgspec.json.decode(done.stdout, type=result)


async def export_to(mesh: Mesh, path: str) -> dict[str, int]:
    """The file appears whole or not at all, and replaces nothing but an earlier export."""
    if os.path.exists(path) and not _is_replaceable(path):
        raise Refused(f"{path} exists and is not an export. Choose another name.")
    folder = os.path.dirname(path)
    if not os.path.isdir(folder):
        raise InvalidRequest(f"{folder} is not a directory.")
    with tempfile.TemporaryDirectory(prefix=".meshfleet-", dir=folder) as scratch:
        counts = await _in_a_process(dict[str, int], "export", mesh.home.path, f"{scratch}/export")
        os.replace(f"{scratch}/export", path)
    return counts


def _is_replaceable(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return file.read(len(OPENING)) in (OPENING, b"")


async def import_from(mesh: Mesh, path: str, *, dry_run: bool) -> Report:
    """If it is cut short, what it added stays and is sound, and a repeat adds the rest."""
    with tempfile.TemporaryDirectory(prefix=SCRATCH_PREFIX, dir=mesh.home.path) as scratch:
        job = "rehearse" if dry_run else "stage"
        report = await _in_a_process(Report, job, mesh.home.path, f"{scratch}/staged", path)
        with open(f"{scratch}/staged", "rb") as staged:
            while not dry_run and (lines := staged.readlines(BATCH_BYTES)):
                await mesh.ledger.write(functools.partial(_insert, lines=lines))
    return report


def _insert(tx: Transaction, lines: list[bytes]) -> None:
    grown: set[str] = set()
    for line in lines:
        kind, _, data = line.partition(b" ")
        match record := msgspec.json.decode(data, type=KINDS[kind.decode()]):
            case Fleet():
                tx.put_fleet(record)
            case dict():
                _insert_event(tx, record)
            case AgentEntry():
                _insert_agent(tx, record)
                grown.add(record.agent.fleet_id)
            case MessageEntry():
                _insert_message(tx, record)
            case _:
                _insert_roster(tx, record)
    for fleet in map(tx.fleet, grown):
        if fleet.status != "running":
            fleet.status = fleet_status(tx.status_counts(fleet.id))
            tx.put_fleet(fleet)


def _insert_event(tx: Transaction, event: dict[str, Any]) -> None:
    seq = tx.issue("events")
    # The event log knows a torn line by its first field.
    data = encode({"event": event["event"]} | event | {"seq": seq})
    tx.execute("INSERT INTO events VALUES (?, ?, ?)", seq, event.get("fleet_id"), data)
    tx.topics.add("events")


def _insert_agent(tx: Transaction, entry: AgentEntry) -> None:
    agent = entry.agent
    last = tx.value("SELECT max(position) FROM agents WHERE fleet_id = ?", agent.fleet_id)
    agent.position = 0 if last is None else last + 1
    agent.ended = tx.emit("agent_imported", agent.fleet_id, agent_id=agent.id)
    tx.put_agent(agent)
    tx.execute_many(
        "INSERT INTO turns (agent_id, turn, output_run, output, prompt) VALUES (?, ?, ?, ?, ?)",
        (
            (agent.id, number, turn.run, turn.output_base64 or turn.output.encode(), turn.prompt)
            for number, turn in enumerate(entry.turns, start=1)
        ),
    )
    tx.execute_many("INSERT INTO needs VALUES (?, ?)", [(agent.id, other) for other in agent.depends_on])
    if entry.persona:
        tx.execute("INSERT INTO personas VALUES (?, ?)", agent.id, encode(entry.persona))


def _insert_message(tx: Transaction, entry: MessageEntry) -> None:
    message = entry.message
    message.seq = tx.issue("messages")
    put_messages(tx, [message])
    waiting = set(message.addressees)
    for receipt in entry.receipts:
        key = (message.id, receipt.agent_id, receipt.action)
        tx.execute("INSERT INTO receipts VALUES (?, ?, ?, ?)", *key, encode(receipt))
        if receipt.action == ACK:
            waiting.discard(receipt.agent_id)
    for recipient in waiting:
        enqueue(tx, inbox_of(recipient, message.fleet_id), [message], entry.delivered.get(recipient))
    if entry.council:
        put_council(tx, entry.council)


def _insert_roster(tx: Transaction, record: Capability | Outcome | Template) -> None:
    """Callers choose these keys, so one may have been taken since it was staged."""
    match record:
        case Capability():
            row = (record.agent_id, record.fleet_id, encode(record))
            tx.execute("INSERT OR IGNORE INTO capabilities VALUES (?, ?, ?)", *row)
        case Outcome():
            tx.execute("INSERT OR IGNORE INTO outcomes VALUES (?, ?, ?, ?)", *msgspec.structs.astuple(record))
        case Template():
            tx.execute(
                "INSERT OR IGNORE INTO templates VALUES (?, ?, ?)",
                record.name,
                record.version,
                encode(record),
            )
    tx.topics.add("roster")
