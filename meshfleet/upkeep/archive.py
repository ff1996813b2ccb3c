"""The format of an export, which is also what every import is turned into.

An entry holds a record with all that must agree with it, so the ledger is sound after each one.
"""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import msgspec

from meshfleet.model.mail import Council, Message, Receipt
from meshfleet.model.persona import Persona
from meshfleet.model.records import Agent, Fleet, Record
from meshfleet.model.roster import Capability, Template

T = TypeVar("T")

MARKER = "meshfleet_export"
VERSION = 1
NOTES_KEPT = 50


class Turn(Record, kw_only=True):
    prompt: str
    output: str = ""
    output_base64: bytes = b""  # in place of `output`, if that is not UTF-8
    run: int | None = None  # the run whose folder holds the output, if it is too long for the ledger


class AgentEntry(Record, kw_only=True):
    agent: Agent
    turns: list[Turn]
    persona: Persona | None = None


class MessageEntry(Record, kw_only=True, gc=False):
    message: Message
    receipts: list[Receipt] = []
    delivered: dict[str, int] = {}  # when each recipient that has not acknowledged it was handed it
    council: Council | None = None


class Outcome(Record):
    agent_id: str
    capability_key: str
    successes: int
    failures: int


# In the order of import: nothing refers to what comes later.
KINDS: dict[str, Any] = {
    "fleets": Fleet,
    "events": dict[str, Any],
    "agents": AgentEntry,
    "messages": MessageEntry,
    "capabilities": Capability,
    "outcomes": Outcome,
    "templates": Template,
}


class Contents(NamedTuple):
    fleets: Iterable[Fleet]
    events: Iterable[dict[str, Any]]
    agents: Iterable[AgentEntry]
    messages: Iterable[MessageEntry]
    capabilities: Iterable[Capability]
    outcomes: Iterable[Outcome]
    templates: Iterable[Template]


class Note(Record):
    record: str
    why: str


class Report(Record, kw_only=True):
    """What an import did. The counts are whole, and the lists of notes are cut."""

    imported: dict[str, int] = {}
    already_present: dict[str, int] = {}
    skipped_count: int = 0
    skipped: list[Note] = []
    changed_count: int = 0
    changed: list[Note] = []

    def count(self, kind: str, *, new: bool, number: int = 1) -> None:
        counts = self.imported if new else self.already_present
        if number:
            counts[kind] = counts.get(kind, 0) + number

    def skip(self, kind: str, key: object, why: str) -> None:
        self.skipped_count += 1
        _note(self.skipped, kind, key, why)

    def change(self, kind: str, key: object, why: str) -> None:
        self.changed_count += 1
        _note(self.changed, kind, key, why)

    def decode(
        self, kind: str, records: Iterable[tuple[object, msgspec.Raw | bytes]], shape: type[T]
    ) -> Iterator[T]:
        """The records that have this shape. A bad one costs only itself."""
        decode = msgspec.json.Decoder(shape, strict=False).decode
        for key, data in records:
            try:
                yield decode(data)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                self.skip(kind, key, str(error).replace("`$.", "`"))


def _note(notes: list[Note], kind: str, key: object, why: str) -> None:
    if len(notes) < NOTES_KEPT:
        notes.append(Note(f"{kind}/{key!s:.100}", why[:300]))
