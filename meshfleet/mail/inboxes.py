"""Messages, and their way through an inbox: queued, then delivered, then acknowledged and gone from it."""

import random
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from meshfleet.ledger.store import Store, Transaction, encode
from meshfleet.ledger.writer import Ledger
from meshfleet.mail.addresses import inbox_of
from meshfleet.model.errors import InvalidRequest, NotFound
from meshfleet.model.mail import MAX_PAYLOAD_BYTES, Message, MessageType, Receipt

Delivery = Literal["queued", "delivered", "acknowledged"]

ACK = "ack"
MAX_DELIVERIES = 100_000  # in one call; more would hold up every other client
UNREAD_HORIZON = 100  # counting stops here, so that it costs the same for any inbox


class Draft(NamedTuple):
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
    prefix = _id_prefix(tx.now)
    messages = []
    rows: list[tuple[str, int, int]] = []
    for seq, draft in enumerate(drafts, start=tx.issue("messages", len(drafts))):
        sender, to, fleet_id, kind, payload, correlation_id, recipients = draft
        messages.append(
            Message(
                id=f"{prefix}{seq:012x}",
                seq=seq,
                from_agent_id=sender,
                to_agent_id=to,
                fleet_id=fleet_id,
                type=kind,
                payload=payload,
                timestamp=tx.now,
                acknowledged=False,
                correlation_id=correlation_id,
                recipients=recipients,
            )
        )
        if recipients and len(rows) + len(recipients) > MAX_DELIVERIES:
            raise InvalidRequest(
                f"These broadcasts make over {MAX_DELIVERIES} deliveries. Send fewer at a time."
            )
        for recipient in recipients or (to,):
            rows.append((inbox_of(recipient, fleet_id), seq, tx.now))
    tx.execute_many(
        "INSERT INTO messages VALUES (?, ?, ?, ?)", [(m.seq, m.id, m.fleet_id, encode(m)) for m in messages]
    )
    tx.execute_many("INSERT INTO inboxes VALUES (?, ?, ?, NULL)", rows)
    tx.topics.update(("inbox", inbox) for inbox in {row[0] for row in rows})
    tx.topics.update(
        ["messages"], (("messages", fleet_id) for fleet_id in {draft.fleet_id for draft in drafts})
    )
    return messages


def _id_prefix(now: int) -> str:
    """All of a version 7 UUID but its last group. Ids that rise keep the index on them from scattering."""
    noise = random.getrandbits(26)
    return f"{now >> 16:08x}-{now & 0xFFFF:04x}-7{noise >> 14:03x}-{0x8000 | noise & 0x3FFF:04x}-"


def waiting(
    store: Store, inbox: str, *, after: int = 0, since: float = -1, unread_only: bool = False
) -> Iterator[Message]:
    """The unacknowledged messages past a cursor and a time, in the order in which they came."""
    return store.records(
        Message,
        "SELECT data FROM inboxes CROSS JOIN messages USING (seq) WHERE inbox = ? AND seq > ? AND sent_at > ? "
        "AND (NOT ? OR delivered_at IS NULL) ORDER BY inboxes.seq",
        *(inbox, after, since, unread_only),
    )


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
