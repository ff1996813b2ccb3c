"""Writing the whole ledger as one JSON document, a record a line, in the memory that one record takes."""

import collections
from collections.abc import Iterator
from typing import Any, BinaryIO

from meshfleet.fleets.outputs import open_output
from meshfleet.ledger.store import Store, encode
from meshfleet.mail.addresses import inbox_of
from meshfleet.mail.inboxes import receipts_of
from meshfleet.model.home import Home
from meshfleet.model.mail import Council, Message
from meshfleet.model.persona import Persona
from meshfleet.model.records import Agent, Fleet
from meshfleet.model.roster import Capability, Template
from meshfleet.upkeep.archive import MARKER, VERSION, AgentEntry, Contents, MessageEntry, Outcome, Turn

OPENING = b'{"%s":' % MARKER.encode()


def export(home: Home, store: Store, file: BinaryIO) -> dict[str, int]:
    """Returns how many records of each kind were written."""
    contents = Contents(
        fleets=store.records(Fleet, "SELECT data FROM fleets ORDER BY rowid"),
        events=store.records(dict[str, Any], "SELECT data FROM events ORDER BY seq"),
        agents=_agents(home, store),
        messages=_messages(store),
        capabilities=store.records(Capability, "SELECT data FROM capabilities ORDER BY rowid"),
        outcomes=(
            Outcome(*row)
            for row in store.rows("SELECT agent_id, capability_key, successes, failures FROM outcomes")
        ),
        templates=store.records(Template, "SELECT data FROM templates ORDER BY name, version"),
    )
    counts: dict[str, int] = collections.Counter()
    file.write(b"%s%d" % (OPENING, VERSION))
    for kind, records in contents._asdict().items():
        file.write(b',\n"%s":[' % kind.encode())
        for record in records:
            file.writelines((b",\n" if counts[kind] else b"\n", encode(record)))
            counts[kind] += 1
        file.write(b"\n]")
    file.write(b"}\n")
    return counts


def _agents(home: Home, store: Store) -> Iterator[AgentEntry]:
    for agent in store.records(Agent, "SELECT data FROM agents ORDER BY rowid"):
        agent.token_hash = None
        turns = []
        in_order = "SELECT turn, prompt, output_run FROM turns WHERE agent_id = ? ORDER BY turn"
        for number, prompt, run in store.rows(in_order, agent.id):
            live = agent.status == "running" and number == agent.turn
            turn = Turn(prompt=prompt, run=agent.run if live else run)
            with open_output(home, store, agent, number) as source:
                output = source.read()
            try:
                turn.output = output.decode()
            except UnicodeDecodeError:
                turn.output_base64 = output
            turns.append(turn)
        persona = store.record(Persona, "SELECT data FROM personas WHERE agent_id = ?", agent.id)
        yield AgentEntry(agent=agent, turns=turns, persona=persona)


def _messages(store: Store) -> Iterator[MessageEntry]:
    handed = "SELECT delivered_at FROM inboxes WHERE inbox = ? AND seq = ?"
    for message in store.records(Message, "SELECT data FROM messages ORDER BY seq"):
        yield MessageEntry(
            message=message,
            receipts=receipts_of(store, message.id),
            delivered={
                recipient: at
                for recipient in (() if message.acknowledged else message.addressees)
                if (at := store.value(handed, inbox_of(recipient, message.fleet_id), message.seq))
            },
            council=store.record(Council, "SELECT data FROM councils WHERE message_id = ?", message.id),
        )
