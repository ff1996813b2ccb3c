"""The records of agent-mesh, the TypeScript original, as Meshfleet's own."""

from collections.abc import Callable, Iterable, Iterator
from typing import Literal, TypeVar

import msgspec
from msgspec.structs import asdict

from meshfleet.fleets.templates import PLACEHOLDER
from meshfleet.mail.inboxes import ACK
from meshfleet.model.mail import EVERYONE, Council, Message, Receipt
from meshfleet.model.records import Agent, Fleet, Record, preview
from meshfleet.model.roster import Capability, Template
from meshfleet.model.spec import AgentSpec
from meshfleet.model.states import Status
from meshfleet.upkeep.archive import AgentEntry, Contents, MessageEntry, Report, Turn

T = TypeVar("T")

SCHEMA_VERSION = 2
# Each collection, and the column that keys it in the SQLite form.
COLLECTIONS = {
    "fleets": "id",
    "agents": "id",
    "messages": "id",
    "inboxes": "agent_id",
    "receipts": "key",
    "ratifications": "message_id",
    "capabilities": "agent_id",
    "templates": "key",
}

Collection = Callable[[str], Iterable[tuple[str, msgspec.Raw | bytes]]]


class _Fleet(Record):
    id: str
    status: Literal["pending", "running", "complete", "failed"]
    created_at: int
    completed_at: int | None = None
    timeout_ms: int | None = None


class _Agent(Record):
    id: str
    fleet_id: str
    status: Status
    # The original stored an agent whatever its spec lacked.
    role: str | None = None
    prompt: str | None = None
    agent_file: str | None = None
    output: str | None = None
    error: str | None = None
    started_at: int | None = None
    completed_at: int | None = None
    retry_count: int = 0
    runtime_agent: str | None = None
    runtime_model: str | None = None


class _Message(Message, kw_only=True, gc=False):
    seq: int = 0
    acknowledged: bool = False


class _Council(Council, kw_only=True):
    deadline: float | None = None  # type: ignore[assignment]


class _Spec(AgentSpec, kw_only=True, forbid_unknown_fields=False):
    pass


class _Template(Record):
    name: str
    agents: list[_Spec]
    created_at: int
    description: str = ""
    version: int = 1


def convert(collection: Collection, report: Report) -> Contents:
    """Reads every collection before it returns."""
    fleets = {
        old.id: _as(Fleet, old, status="running" if old.status == "pending" else old.status)
        for old in report.decode("fleets", collection("fleets"), _Fleet)
    }
    agents = [_agent(old) for old in report.decode("agents", collection("agents"), _Agent)]
    for agent in (entry.agent for entry in agents):
        if agent.fleet_id not in fleets:
            report.change("fleets", agent.fleet_id, "It was missing, and was made again for its agents.")
            fleets[agent.fleet_id] = Fleet(
                id=agent.fleet_id, status="interrupted", created_at=agent.started_at or 0
            )
    return Contents(
        fleets=fleets.values(),
        events=(),
        agents=agents,
        messages=_messages(collection, report),
        capabilities=list(report.decode("capabilities", collection("capabilities"), Capability)),
        outcomes=(),
        templates=[_template(old) for old in report.decode("templates", collection("templates"), _Template)],
    )


def _as(kind: Callable[..., T], old: msgspec.Struct, **changes: object) -> T:
    return kind(**asdict(old) | changes)


def _agent(old: _Agent) -> AgentEntry:
    prompt, attempt = old.prompt or "", old.retry_count + 1
    agent = _as(Agent, old, role=old.role or "agent", prompt=preview(prompt), run=1, attempt=attempt)
    agent.max_attempts = max(3, attempt)
    return AgentEntry(agent=agent, turns=[Turn(prompt=prompt, output=old.output or "", run=1)])


def _messages(collection: Collection, report: Report) -> list[MessageEntry]:
    entries = {
        old.id: MessageEntry(message=_as(Message, old))
        for old in report.decode("messages", collection("messages"), _Message)
    }
    for receipt in report.decode("receipts", collection("receipts"), Receipt):
        if entry := entries.get(receipt.message_id):
            entry.receipts.append(receipt)
        else:
            report.skip("receipts", f"{receipt.message_id}:{receipt.agent_id}", "Its message is missing.")
    for old in report.decode("ratifications", collection("ratifications"), _Council):
        if entry := entries.get(old.message_id):
            deadline = None if old.deadline is None else int(old.deadline)
            entry.council = _as(Council, old, deadline=deadline)
        else:
            report.skip("ratifications", old.message_id, "Its message is missing.")

    # Before 0.15 anyone's ack set the flag, so a message that is still in its inbox was not dealt with.
    for inbox, message_id in _queued(collection, report):
        if message_id not in entries:
            report.skip("inboxes", f"{inbox}:{message_id}", "Its message is missing.")
        elif inbox in entries[message_id].message.addressees:
            entries[message_id].message.acknowledged = False

    for entry in entries.values():
        message = entry.message
        if message.to_agent_id == EVERYONE and message.recipients is None:
            message.recipients = []
        if message.acknowledged:
            acked = {receipt.agent_id for receipt in entry.receipts if receipt.action == ACK}
            entry.receipts += [
                Receipt(message_id=message.id, agent_id=recipient, action=ACK, timestamp=message.timestamp)
                for recipient in message.addressees
                if recipient not in acked
            ]
    return sorted(entries.values(), key=lambda entry: entry.message.timestamp)


def _queued(collection: Collection, report: Report) -> Iterator[tuple[str, str]]:
    for inbox, data in collection("inboxes"):
        for message_ids in report.decode("inboxes", [(inbox, data)], list[str]):
            yield from ((inbox, message_id) for message_id in message_ids)


def _template(old: _Template) -> Template:
    def literal(text: str) -> str:
        return PLACEHOLDER.sub(r"\\\g<0>", text)  # the original had no variables

    agents = [
        AgentSpec(role=literal(spec.role), prompt=literal(spec.prompt), agent=spec.agent)
        for spec in old.agents
    ]
    return _as(Template, old, agents=agents)
