"""Checking that the store agrees with itself. An error is damage; a warning is only odd."""

import functools
import os
import sqlite3
from collections.abc import Iterator
from typing import Literal, TypeVar

import msgspec

from meshfleet.fleets.outputs import output_file, run_of
from meshfleet.ledger.store import Store
from meshfleet.mail import councils
from meshfleet.mail.addresses import inbox_of
from meshfleet.mail.inboxes import ACK
from meshfleet.model.errors import InvalidRequest
from meshfleet.model.home import Home
from meshfleet.model.mail import ORCHESTRATOR, Council, Message, Receipt
from meshfleet.model.records import Agent, Fleet, Record, now
from meshfleet.model.roster import Capability, Template
from meshfleet.model.states import ACTIVE, fleet_status
from meshfleet.upkeep.reading import frozen_store

T = TypeVar("T")

FINDINGS_KEPT = 100  # of each severity

# Each of these selects the rows that refer to something that is not there.
_DANGLING = {
    "fleet.unknown_parent": "id FROM fleets WHERE parent_fleet_id NOT IN (SELECT id FROM fleets)",
    "agent.unknown_fleet": "id FROM agents WHERE fleet_id NOT IN (SELECT id FROM fleets)",
    "agent.unknown_dependency": "agent_id FROM needs WHERE dependency_id NOT IN (SELECT id FROM agents)",
    "turn.unknown_agent": "agent_id FROM turns WHERE agent_id NOT IN (SELECT id FROM agents)",
    "inbox.unknown_message": "inbox FROM inboxes WHERE seq NOT IN (SELECT seq FROM messages)",
    "receipt.unknown_message": "message_id FROM receipts WHERE message_id NOT IN (SELECT id FROM messages)",
    "ratification.unknown_message": (
        "message_id FROM councils WHERE message_id NOT IN (SELECT id FROM messages)"
    ),
}
# For each table: what findings call its records, and the columns that repeat their fields.
_INDEXED = {
    "fleets": ("fleet", ["id", "created_at", "status", "name", "cwd", "parent_fleet_id"]),
    "agents": ("agent", ["id", "fleet_id", "position", "status", "name", "role", "ended"]),
    "messages": ("message", ["id", "seq", "fleet_id"]),
    "receipts": ("receipt", ["message_id", "agent_id", "action"]),
    "councils": ("ratification", ["message_id", "fleet_id", "status", "deadline"]),
    "capabilities": ("capability", ["agent_id", "fleet_id"]),
    "templates": ("template", ["name", "version"]),
}


class Finding(Record):
    severity: Literal["error", "warning"]
    check: str
    subject: str
    detail: str


class Verdict(Record):
    ok: bool
    errors: int
    warnings: int
    counts: dict[str, int]
    findings: list[Finding]  # errors first, and cut: `errors` and `warnings` count them all


def malformation(council: Council) -> str | None:
    if min(council.quorum, *(council.weights or {"": 1}).values()) < 1:
        return "Its quorum or a weight is below 1."
    try:
        councils.check(council)
    except InvalidRequest as error:
        return str(error)
    return None


def audit(home: Home) -> Verdict:
    """It blocks, so call it in a thread."""
    with frozen_store(home) as store:
        return _Audit(home, store).run()


class _Audit:
    def __init__(self, home: Home, store: Store) -> None:
        self._home, self._store = home, store
        self._errors: list[Finding] = []
        self._warnings: list[Finding] = []
        self._verdict = Verdict(ok=True, errors=0, warnings=0, counts={}, findings=[])
        self._is_known = functools.lru_cache(10_000)(self._look_up)

    def run(self) -> Verdict:
        for check in (self._file, self._fleets, self._agents, self._mail, self._councils, self._roster):
            try:
                check()
            except sqlite3.DatabaseError as error:
                self._error("store.damaged", self._home.ledger, str(error))
        self._verdict.findings = self._errors + self._warnings
        return self._verdict

    def _error(self, check: str, subject: object, detail: str) -> None:
        self._verdict.ok = False
        self._verdict.errors += 1
        if len(self._errors) < FINDINGS_KEPT:
            self._errors.append(Finding("error", check, f"{subject!s:.200}", detail[:200]))

    def _warn(self, check: str, subject: str, detail: str) -> None:
        self._verdict.warnings += 1
        if len(self._warnings) < FINDINGS_KEPT:
            self._warnings.append(Finding("warning", check, subject[:200], detail[:200]))

    def _records(self, shape: type[T], table: str, where: str = "", *values: object) -> Iterator[T]:
        """The records that can be decoded and are filed under their own keys."""
        noun, columns = _INDEXED[table]
        for data, *keys in self._store.rows(
            f"SELECT data, {', '.join(columns)} FROM {table} {where}", *values
        ):
            try:
                record = msgspec.json.decode(data, type=shape)
            except (ValueError, TypeError) as error:
                self._error(f"{noun}.unreadable", keys[0], str(error))
                continue
            if [getattr(record, column) for column in columns] == keys:
                yield record
            else:
                self._error(f"{noun}.key_mismatch", keys[0], "The record differs from the keys of its row.")

    def _order(self, noun: str, subject: str, first: int | None, then: int | None) -> None:
        if first is not None and then is not None and then < first:
            self._error(f"{noun}.impossible_time", subject, f"{then} should not be before {first}.")

    def _look_up(self, agent_id: str) -> bool:
        known = "SELECT 1 FROM agents WHERE id = ?1 UNION ALL SELECT 1 FROM capabilities WHERE agent_id = ?1"
        return agent_id == ORCHESTRATOR or bool(self._store.value(known, agent_id))

    def _file(self) -> None:
        store = self._store
        for problem in store.column("PRAGMA integrity_check(20)"):
            if problem != "ok":
                self._error("store.damaged", self._home.ledger, problem)
        for table in ("fleets", "agents", "messages", "receipts", "councils"):
            name = "ratifications" if table == "councils" else table
            self._verdict.counts[name] = store.value(f"SELECT count(*) FROM {table}")
        for table in ("fleets", "agents", "capabilities", "messages", "events"):
            noted = store.value("SELECT present FROM counters WHERE name = ?", table)
            if noted != (found := store.value(f"SELECT count(*) FROM {table}")):
                self._error("counter.mismatch", table, f"It says {noted}, and there are {found}.")
        for table in ("messages", "events"):
            overtaken = f"SELECT 1 FROM counters WHERE name = ? AND issued < (SELECT max(seq) FROM {table})"
            if store.value(overtaken, table):
                self._error("counter.behind", table, "It would issue a number that is in use.")
        for check, query in _DANGLING.items():
            for (subject,) in store.rows(f"SELECT {query}"):
                self._error(check, subject, f"It refers to a missing {check.rpartition('_')[2]}.")

    def _fleets(self) -> None:
        for fleet in self._records(Fleet, "fleets"):
            self._order("fleet", fleet.id, fleet.created_at, fleet.completed_at)
            counts = self._store.status_counts(fleet.id)
            if (counts or fleet.status == "running") and (due := fleet_status(counts)) != fleet.status:
                self._warn("fleet.status_mismatch", fleet.id, f"It is {fleet.status}; its agents say {due}.")

    def _agents(self) -> None:
        for agent in self._records(Agent, "agents"):
            self._order("agent", agent.id, agent.started_at, agent.completed_at)
            in_order = "SELECT turn, output_run, length(output) FROM turns WHERE agent_id = ? ORDER BY turn"
            turns = self._store.rows(in_order, agent.id).fetchall()
            if len(turns) != agent.turn or not turns or turns[-1][0] != agent.turn:
                self._error("agent.missing_turn", agent.id, f"It is at turn {agent.turn}, with {len(turns)}.")
            elif agent.status not in ACTIVE:
                _, run, size = turns[-1]
                if run and os.path.exists(path := run_of(self._home, agent, run).path(output_file(agent))):
                    size = os.path.getsize(path)
                if (size or 0) < agent.output_bytes:
                    detail = f"Its output has {size or 0} of {agent.output_bytes} bytes."
                    self._error("agent.missing_output", agent.id, detail)

    def _mail(self) -> None:
        store = self._store
        accounted = 0  # rows of `inboxes` that a message explains
        for message in self._records(Message, "messages"):
            acked = self._receipts(message)
            if not self._is_known(message.from_agent_id):
                self._warn("message.unknown_agent", message.id, f"Its sender is {message.from_agent_id}.")
            for recipient in message.addressees:
                place = (inbox_of(recipient, message.fleet_id), message.seq)
                queued = store.value("SELECT count(*) FROM inboxes WHERE inbox = ? AND seq = ?", *place)
                accounted += queued
                if queued and recipient in acked:
                    self._error("inbox.acknowledged", message.id, f"{recipient} has it after its ack.")
                elif not queued and recipient not in acked:
                    self._error("message.lost", message.id, f"{recipient} has not got it, nor acked it.")
                elif queued and not self._is_known(recipient):
                    self._warn("inbox.unknown_agent", recipient, f"Message {message.id} waits for it.")
            if message.acknowledged != (bool(acked) and acked.issuperset(message.addressees)):
                self._error("message.ack_mismatch", message.id, "Its flag differs from its ack receipts.")
        strays = store.value("SELECT count(*) FROM inboxes JOIN messages USING (seq)") - accounted
        if strays > 0:
            self._error("inbox.not_recipient", "inboxes", f"{strays} message(s) wait for a non-recipient.")
        for fleet_id in store.column(
            "SELECT DISTINCT fleet_id FROM messages WHERE fleet_id NOT IN (SELECT id FROM fleets)"
        ):
            self._warn("message.unknown_fleet", fleet_id, "There are messages in it, but no such fleet.")

    def _receipts(self, message: Message) -> set[str]:
        """Check a message's receipts, and return who has acknowledged it."""
        acked = set()
        for receipt in self._records(Receipt, "receipts", "WHERE message_id = ?", message.id):
            self._order("receipt", message.id, message.timestamp, receipt.timestamp)
            if receipt.action == ACK:
                acked.add(receipt.agent_id)
            elif not self._is_known(receipt.agent_id):
                self._warn("receipt.unknown_agent", message.id, f"{receipt.agent_id} wrote a receipt.")
        for stranger in acked.difference(message.addressees):
            self._error("receipt.not_recipient", message.id, f"{stranger} acknowledged another's message.")
        return acked

    def _councils(self) -> None:
        for council in self._records(Council, "councils"):
            subject = council.message_id
            self._order("ratification", subject, council.opened_at, council.resolved_at)
            if fault := malformation(council):
                self._error("ratification.malformed", subject, fault)
                continue
            receipts = list(self._records(Receipt, "receipts", "WHERE message_id = ?", subject))
            voters = set(council.voters)
            for voter, (number, _) in councils.latest_votes(receipts).items():
                if voter not in voters:
                    self._warn("ratification.not_voter", subject, f"The vote of {voter} does not count.")
                elif number:
                    self._warn("ratification.vote_changed", subject, f"{voter} changed its vote.")
            # An open one is counted before its deadline, which the daemon may be just about to act on.
            at = 0 if council.status == "open" else council.resolved_at or now()
            due = councils.count(msgspec.structs.replace(council, status="open"), receipts, at).status
            if due != council.status:
                self._warn("ratification.status_mismatch", subject, f"It is {council.status}, not {due}.")

    def _roster(self) -> None:
        for _ in (*self._records(Capability, "capabilities"), *self._records(Template, "templates")):
            pass
