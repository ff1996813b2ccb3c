"""Messages, and their way through an inbox: queued, then delivered, then acknowledged and gone from it."""

import bisect
import collections
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

import msgspec

from meshfleet.ledger.store import Store, Transaction, encode
from meshfleet.ledger.writer import Ledger
from meshfleet.mail.addresses import inbox_of
from meshfleet.model.errors import InvalidRequest, NotFound
from meshfleet.model.mail import MAX_PAYLOAD_BYTES, Message, MessageType, Receipt

Delivery = Literal["queued", "delivered", "acknowledged"]

ACK = "ack"
ASKING = frozenset({"question", "request_help"})
MAX_DELIVERIES = 100_000  # in one call; more would hold up every other client
UNREAD_HORIZON = 100  # counting stops here, so that it costs the same for any inbox

_MESSAGES = "SELECT data FROM inboxes {} CROSS JOIN messages USING (seq) WHERE inbox = ?"


class Draft(msgspec.Struct, gc=False):
    """A message whose addresses are resolved."""

    sender: str
    to: str
    fleet_id: str
    type: MessageType
    payload: str
    correlation_id: str | None = None
    recipients: list[str] | None = None


def check_size(payload: str) -> None:
    if len(payload) * 4 > MAX_PAYLOAD_BYTES and (size := len(payload.encode())) > MAX_PAYLOAD_BYTES:
        raise InvalidRequest(
            f"The payload is {size} bytes, over the limit of {MAX_PAYLOAD_BYTES}. Send a file's path."
        )


def post(tx: Transaction, drafts: Sequence[Draft]) -> list[Message]:
    if sum(len(draft.recipients) for draft in drafts if draft.recipients) > MAX_DELIVERIES:
        raise InvalidRequest(f"These broadcasts make over {MAX_DELIVERIES} deliveries. Send fewer at a time.")
    prefix = _id_prefix(tx.now)
    messages = [
        Message(
            id=f"{prefix}{seq:012x}",
            seq=seq,
            from_agent_id=draft.sender,
            to_agent_id=draft.to,
            fleet_id=draft.fleet_id,
            type=draft.type,
            payload=draft.payload,
            timestamp=tx.now,
            acknowledged=False,
            correlation_id=draft.correlation_id,
            recipients=draft.recipients,
        )
        for seq, draft in enumerate(drafts, start=tx.issue("messages", len(drafts)))
    ]
    put_messages(tx, messages)
    by_inbox: dict[str, list[Message]] = collections.defaultdict(list)
    for message in messages:
        for recipient in message.addressees:
            by_inbox[inbox_of(recipient, message.fleet_id)].append(message)
    for inbox, queued in by_inbox.items():
        enqueue(tx, inbox, queued)
    return messages


def put_messages(tx: Transaction, messages: Sequence[Message]) -> None:
    tx.execute_many(
        "INSERT INTO messages VALUES (?, ?, ?, ?)", [(m.seq, m.id, m.fleet_id, encode(m)) for m in messages]
    )
    tx.topics.update(["messages"], (("messages", fleet_id) for fleet_id in {m.fleet_id for m in messages}))


def enqueue(
    tx: Transaction, inbox: str, messages: Sequence[Message], delivered_at: int | None = None
) -> None:
    """Append messages that have one timestamp, and are newer in `seq` than any there."""
    before = tx.value("SELECT latest FROM inboxes WHERE inbox = ? ORDER BY seq DESC LIMIT 1", inbox)
    latest = max(before or 0, messages[0].timestamp)
    asks = encode({message.seq: message.type in ASKING for message in messages}).decode()
    # One statement for all rows takes half the time of one for each.
    tx.execute(
        "INSERT OR IGNORE INTO inboxes SELECT ?, key, ?, value, ? FROM json_each(?)",
        *(inbox, latest, delivered_at, asks),
    )
    tx.topics.add(("inbox", inbox))


def _id_prefix(now: int) -> str:
    """All of a version 7 UUID but its last group. Ids that rise keep the index on them from scattering."""
    noise = random.getrandbits(26)
    return f"{now >> 16:08x}-{now & 0xFFFF:04x}-7{noise >> 14:03x}-{0x8000 | noise & 0x3FFF:04x}-"


def waiting(store: Store, inbox: str, *, after: int = 0, since: float = -1) -> Iterator[Message]:
    """The unacknowledged messages past a cursor and a time, in the order in which they came."""
    later = f"{_MESSAGES.format('')} AND seq > ? ORDER BY inboxes.seq"
    if since < 0:
        return store.records(Message, later, inbox, after)

    def is_later(seq: int) -> bool:
        latest = store.value(
            "SELECT latest FROM inboxes WHERE inbox = ? AND seq >= ? ORDER BY seq LIMIT 1", inbox, seq
        )
        return latest is None or latest > since

    newest = store.value("SELECT max(seq) FROM inboxes WHERE inbox = ?", inbox) or 0
    first = bisect.bisect(range(newest + 1), False, key=is_later)
    candidates = store.records(Message, later, inbox, max(after, first - 1))
    return (message for message in candidates if message.timestamp > since)


def unread(store: Store, inbox: str) -> Iterator[Message]:
    return store.records(
        Message, f"{_MESSAGES.format('')} AND delivered_at IS NULL ORDER BY inboxes.seq", inbox
    )


def unread_questions(store: Store, inbox: str) -> Iterator[Message]:
    query = _MESSAGES.format("INDEXED BY unread_questions")
    return store.records(Message, f"{query} AND asks AND delivered_at IS NULL ORDER BY inboxes.seq", inbox)


def unread_count(store: Store, inbox: str) -> int:
    newest = "SELECT delivered_at FROM inboxes WHERE inbox = ? ORDER BY seq DESC LIMIT ?"
    count: int = store.value(
        f"SELECT count(*) FROM ({newest}) WHERE delivered_at IS NULL", inbox, UNREAD_HORIZON
    )
    return count


def mark_delivered(tx: Transaction, inbox: str, messages: Iterable[Message]) -> None:
    tx.execute_many(
        "UPDATE inboxes SET delivered_at = ? WHERE inbox = ? AND seq = ? AND delivered_at IS NULL",
        [(tx.now, inbox, message.seq) for message in messages],
    )


def hand_over(ledger: Ledger, inbox: str, messages: Sequence[Message]) -> None:
    """Note that a reader is being given these. It does not wait for the disk: they stay in the inbox anyway."""
    if messages and ledger.store.value(
        "SELECT 1 FROM inboxes WHERE inbox = ? AND seq BETWEEN ? AND ? AND delivered_at IS NULL",
        *(inbox, messages[0].seq, messages[-1].seq),
    ):
        ledger.write_soon(lambda tx: mark_delivered(tx, inbox, messages))


def find_message(store: Store, message_id: str) -> Message | None:
    return store.record(Message, "SELECT data FROM messages WHERE id = ?", message_id)


def require_message(store: Store, message_id: str) -> Message:
    if message := find_message(store, message_id):
        return message
    raise NotFound(f"No such message: {message_id:.100}")


def acknowledge(tx: Transaction, message: Message, agent_id: str) -> bool:
    """Take a message out of a recipient's inbox. A repeat changes nothing; False is for a non-recipient."""
    if agent_id not in message.addressees:
        return False
    inbox = inbox_of(agent_id, message.fleet_id)
    if tx.execute("DELETE FROM inboxes WHERE inbox = ? AND seq = ?", inbox, message.seq):
        write_receipt(tx, message, agent_id, ACK)
        acks = "SELECT count(*) FROM receipts WHERE message_id = ? AND action = ?"
        if message.recipients is None or tx.value(acks, message.id, ACK) >= len(message.recipients):
            message.acknowledged = True
            tx.execute("UPDATE messages SET data = ? WHERE seq = ?", encode(message), message.seq)
    return True


def write_receipt(
    tx: Transaction, message: Message, agent_id: str, action: str, note: str | None = None
) -> Receipt:
    """A repeat returns the first."""
    key = (message.id, agent_id, action)
    if first := tx.record(
        Receipt, "SELECT data FROM receipts WHERE (message_id, agent_id, action) = (?, ?, ?)", *key
    ):
        return first
    receipt = Receipt(message_id=message.id, agent_id=agent_id, action=action, timestamp=tx.now, note=note)
    tx.execute("INSERT INTO receipts VALUES (?, ?, ?, ?)", *key, encode(receipt))
    tx.emit("receipt_written", message.fleet_id, agent_id=agent_id, message_id=message.id, action=action)
    return receipt


def receipts_of(store: Store, message_id: str) -> list[Receipt]:
    receipts = store.records(Receipt, "SELECT data FROM receipts WHERE message_id = ?", message_id)
    return sorted(receipts, key=lambda receipt: (receipt.timestamp, receipt.agent_id))


def delivery(store: Store, message: Message, agent_id: str) -> Delivery:
    state: Delivery | None = store.value(
        "SELECT iif(delivered_at IS NULL, 'queued', 'delivered') FROM inboxes WHERE inbox = ? AND seq = ?",
        *(inbox_of(agent_id, message.fleet_id), message.seq),
    )
    return state or "acknowledged"
