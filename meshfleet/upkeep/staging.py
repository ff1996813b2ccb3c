"""Choosing what an import adds: each record is checked, mended or skipped here, so the writer only inserts.

A record that the ledger has already is left as it is, which is what makes an import safe to repeat.
"""

import collections
import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from meshfleet.fleets.outputs import INLINE_BYTES, make_durable, output_file, run_of
from meshfleet.ledger.store import Store
from meshfleet.mail.inboxes import ACK
from meshfleet.model.home import Home
from meshfleet.model.mail import Council, Receipt
from meshfleet.model.records import Agent, Fleet, preview
from meshfleet.model.roster import Capability, Template
from meshfleet.model.states import ACTIVE
from meshfleet.upkeep.archive import AgentEntry, Contents, MessageEntry, Outcome, Report
from meshfleet.upkeep.audit import malformation

LONGEST_ERROR = 2000

# These become folder names and git arguments.
_ID = re.compile(r"[\w-]{1,200}", flags=re.ASCII)
_BRANCH = re.compile(r"meshfleet/[a-z0-9-]+/[a-z0-9-]+")
_COMMIT = re.compile(r"[0-9a-f]{40,64}")


def _storable(*numbers: object) -> bool:
    return all(number is None or (type(number) is int and 0 <= number <= 2**53) for number in numbers)


class Stage:
    def __init__(self, home: Home, store: Store, report: Report, *, dry_run: bool) -> None:
        self._home, self._store, self._report, self._dry_run = home, store, report, dry_run
        self._taken: dict[str, set[object]] = collections.defaultdict(set)

    def choose(self, contents: Contents) -> Contents:
        """Lazy: use each part up before the next."""
        return Contents(
            fleets=filter(self._fleet, contents.fleets),
            events=self._events(contents.events),
            agents=self._agents(contents.agents),
            messages=filter(self._message, contents.messages),
            capabilities=filter(self._capability, contents.capabilities),
            outcomes=filter(self._outcome, contents.outcomes),
            templates=filter(self._template, contents.templates),
        )

    def _has(self, table: str, **key: object) -> bool:
        query = f"SELECT 1 FROM {table} WHERE {' AND '.join(f'{column} = ?' for column in key)}"
        return tuple(key.values()) in self._taken[table] or bool(self._store.value(query, *key.values()))

    def _take(self, table: str, **key: object) -> bool:
        if new := not self._has(table, **key):
            self._taken[table].add(tuple(key.values()))
        self._report.count(table, new=new)
        return new

    def _skip(self, kind: str, key: object, why: str = "A number in it is out of range.") -> bool:
        self._report.skip(kind, key, why)
        return False

    def _not_before(self, kind: str, key: str, time: int, earliest: int | None) -> int:
        if earliest is not None and time < earliest:
            self._report.change(kind, key, f"The time {time} was impossible, and is now {earliest}.")
            return earliest
        return time

    def _fleet(self, fleet: Fleet) -> bool:
        if not _ID.fullmatch(fleet.id):
            return self._skip("fleets", fleet.id, "Its id has more than letters, digits, `_` and `-`.")
        if not _storable(fleet.created_at, fleet.completed_at):
            return self._skip("fleets", fleet.id)
        orphan = fleet.parent_fleet_id and not self._has("fleets", id=fleet.parent_fleet_id)
        if not self._take("fleets", id=fleet.id):
            return False
        if orphan:
            self._report.change("fleets", fleet.id, "The fleet that spawned it is missing.")
            fleet.parent_fleet_id = fleet.parent_agent_id = None
        if fleet.status == "running":
            fleet.status = "interrupted"
        ended = fleet.completed_at or fleet.created_at
        fleet.completed_at = self._not_before("fleets", fleet.id, ended, fleet.created_at)
        return True

    def _events(self, events: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
        """Events have no ids, so one is new if its fleet has fewer like it than the source."""

        def likeness(event: dict[str, Any]) -> int:
            return hash(msgspec.json.encode(event | {"seq": 0}, order="sorted"))

        @functools.cache
        def present(fleet_id: str | None) -> collections.Counter[int]:
            of_fleet = "SELECT data FROM events WHERE fleet_id IS ?"
            return collections.Counter(map(likeness, self._store.records(dict[str, Any], of_fleet, fleet_id)))

        for event in events:
            fleet_id, name = event.get("fleet_id"), event.get("event")
            if not (isinstance(name, str) and isinstance(fleet_id, str | None)):
                self._skip("events", event.get("seq"), "Its `event` or `fleet_id` is not text.")
            elif not _storable(event.get("timestamp", -1) or -1):
                self._skip("events", event.get("seq"), "Its `timestamp` is not a time.")
            else:
                unmatched = present(fleet_id)
                unmatched[like := likeness(event)] -= 1
                self._report.count("events", new=unmatched[like] < 0)
                if unmatched[like] < 0:
                    yield event

    def _agents(self, entries: Iterable[AgentEntry]) -> Iterator[AgentEntry]:
        # An agent may depend on a later one, so all are seen first. Long outputs are in their files by then.
        for entry in list(filter(self._agent, entries)):
            agent = entry.agent
            known = [other for other in dict.fromkeys(agent.depends_on) if self._has("agents", id=other)]
            if known != agent.depends_on:
                self._report.change("agents", agent.id, "An agent that it depends on is missing.")
                agent.depends_on = known
            yield entry

    def _agent(self, entry: AgentEntry) -> bool:
        agent = entry.agent
        if not _ID.fullmatch(agent.id):
            return self._skip("agents", agent.id, "Its id has more than letters, digits, `_` and `-`.")
        if not self._has("fleets", id=agent.fleet_id):
            return self._skip("agents", agent.id, "Its fleet is missing.")
        if not entry.turns or agent.turn != len(entry.turns):
            return self._skip("agents", agent.id, f"It is at turn {agent.turn}, but has {len(entry.turns)}.")
        if not _storable(agent.started_at, agent.completed_at, agent.run, *(t.run for t in entry.turns)):
            return self._skip("agents", agent.id)
        if checkout := agent.checkout:
            commits = (checkout.base, checkout.start or checkout.base)
            if not (_BRANCH.fullmatch(agent.branch or "") and all(map(_COMMIT.fullmatch, commits))):
                return self._skip(
                    "agents", agent.id, "Its branch or commits are not such as Meshfleet makes."
                )
            checkout.path = f"{self._home.worktrees}/{agent.id}"
        if not self._take("agents", id=agent.id):
            return False

        if agent.status in ACTIVE:
            self._report.change("agents", agent.id, f"It was {agent.status}, and is now interrupted.")
            agent.error = f"It was {agent.status} in the ledger that was imported."
            agent.status, agent.reason, agent.pid = "interrupted", "lost", None
        agent.token_hash = agent.stop = agent.next_try_at = None
        if agent.completed_at is not None:
            agent.completed_at = self._not_before("agents", agent.id, agent.completed_at, agent.started_at)
        if agent.error and agent.runtime is None and len(agent.error) > LONGEST_ERROR:
            self._keep_file(agent, 1, "stderr", agent.error.encode())
            agent.error = f"{agent.error[:LONGEST_ERROR]}… read_output with stream 'stderr' has all of it."
        for turn in entry.turns:
            output = turn.output_base64 or turn.output.encode()
            agent.output_bytes = len(output)
            if output and turn is entry.turns[-1]:
                agent.output = preview(output[:1024].decode(errors="replace"))
            if turn.run and len(output) > INLINE_BYTES:
                self._keep_file(agent, turn.run, output_file(agent), output)
                turn.output, turn.output_base64 = "", b""
            else:
                turn.run = None
        return True

    def _keep_file(self, agent: Agent, number: int, name: str, content: bytes) -> None:
        if not self._dry_run:
            run = run_of(self._home, agent, number)
            run.create()
            Path(run.path(name)).write_bytes(content)
            make_durable(run, name)

    def _message(self, entry: MessageEntry) -> bool:
        message = entry.message
        if not _storable(message.timestamp, *entry.delivered.values()):
            return self._skip("messages", message.id)
        if not self._take("messages", id=message.id):
            return False
        if message.recipients == []:
            self._report.change("messages", message.id, "Its version could not broadcast. It is in no inbox.")
        elif message.recipients:
            message.recipients = list(dict.fromkeys(message.recipients))
        addressees = set(message.addressees)
        receipts: dict[tuple[str, str], Receipt] = {}
        for receipt in entry.receipts:
            key = f"{message.id}:{receipt.agent_id}:{receipt.action}"
            if receipt.action == ACK and receipt.agent_id not in addressees:
                self._skip("receipts", key, "It acknowledges a message that was sent to another.")
            else:
                receipt.message_id = message.id
                receipt.timestamp = self._not_before("receipts", key, receipt.timestamp, message.timestamp)
                receipts.setdefault((receipt.agent_id, receipt.action), receipt)
        entry.receipts = list(receipts.values())
        message.acknowledged = bool(addressees) and all((each, ACK) in receipts for each in addressees)
        if entry.council and not self._council(message.id, entry.council):
            entry.council = None
        self._report.count("receipts", new=True, number=len(receipts))
        self._report.count("ratifications", new=True, number=int(entry.council is not None))
        return True

    def _council(self, message_id: str, council: Council) -> bool:
        if not _storable(council.deadline):
            return self._skip("ratifications", message_id)
        council.message_id, council.voters = message_id, list(dict.fromkeys(council.voters))
        if fault := malformation(council):
            return self._skip("ratifications", message_id, fault)
        if council.resolved_at is not None:
            resolved, opened = council.resolved_at, council.opened_at
            council.resolved_at = self._not_before("ratifications", message_id, resolved, opened)
        return True

    def _capability(self, capability: Capability) -> bool:
        return self._take("capabilities", agent_id=capability.agent_id)

    def _outcome(self, outcome: Outcome) -> bool:
        if not _storable(outcome.successes, outcome.failures):
            return self._skip("outcomes", outcome.agent_id)
        return self._take("outcomes", agent_id=outcome.agent_id, capability_key=outcome.capability_key)

    def _template(self, template: Template) -> bool:
        key = f"{template.name}@v{template.version}"
        if not _storable(template.version):
            return self._skip("templates", key)
        same_name = "SELECT data FROM templates WHERE name = ? AND version = ?"
        saved = self._store.record(Template, same_name, template.name, template.version)
        if saved and saved != template:
            return self._skip(
                "templates", key, "Another template has this name and version. Delete it first."
            )
        return self._take("templates", name=template.name, version=template.version)
