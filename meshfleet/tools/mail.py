"""Sending, reading and acknowledging mail."""

from typing import Annotated

import msgspec
import trio

from meshfleet.fleets.turns import wake_for_mail
from meshfleet.ledger.store import Transaction, recall
from meshfleet.mail import inboxes
from meshfleet.mail.addresses import inbox_of, members, resolve
from meshfleet.mail.councils import VOTE
from meshfleet.mail.inboxes import Delivery, Draft
from meshfleet.model.errors import InvalidRequest, MeshError
from meshfleet.model.mail import EVERYONE, ORCHESTRATOR, Message, MessageType, Receipt
from meshfleet.model.paging import page
from meshfleet.model.records import Record
from meshfleet.model.spec import Arguments, Label
from meshfleet.tools.caller import Caller
from meshfleet.tools.registry import Count, Id, Limit, operation, seconds_to_wait

MAX_BATCH = 1000

Note = Annotated[str, msgspec.Meta(max_length=4000)]


class SendMessage(Arguments, kw_only=True, gc=False):
    to_agent_id: Annotated[
        Id, msgspec.Meta(description="An id, name or role; 'orchestrator'; or '*' for all")
    ]
    type: MessageType
    payload: str
    from_agent_id: Id | None = None
    fleet_id: Id | None = None
    correlation_id: Id | None = None
    idempotency_key: Id | None = None


class Sent(Record, gc=False):
    message_id: str
    recipients: list[str]


Route = tuple[
    str, str, str, list[str] | None
]  # the sender, the addressee, the fleet, a broadcast's recipients


def route(caller: Caller, sender: str | None, to: str, fleet: str | None) -> Route:
    store = caller.store
    # Naming an agent by its id names its fleet too.
    of_agent = "SELECT fleet_id FROM agents WHERE id IN (?1, ?2) ORDER BY id = ?1 DESC"
    fleet = fleet or (None if caller.agent else store.value(of_agent, sender, to))
    fleet_id = caller.fleet_id(fleet)
    sender = caller.acting_as(sender, fleet_id)
    if to != EVERYONE:
        return sender, resolve(store, to, fleet_id), fleet_id, None
    if others := [member for member in members(store, fleet_id) if member != sender]:
        return sender, to, fleet_id, others
    raise InvalidRequest(f"Fleet {fleet_id} has no other agent to broadcast to.")


def deliver(tx: Transaction, caller: Caller, drafts: list[Draft]) -> list[Message]:
    messages = inboxes.post(tx, drafts) if drafts else []
    for recipient in {recipient for draft in drafts for recipient in draft.recipients or (draft.to,)}:
        wake_for_mail(tx, recipient, caller.sponsor)
    return messages


def _send(tx: Transaction, caller: Caller, batch: list[SendMessage]) -> list[Sent]:
    routes: dict[tuple[str | None, str, str | None], Route] = {}
    drafts: list[Draft] = []
    places: list[int | Sent] = []  # for each message: its draft, or what its key was told before
    keyed: dict[str, tuple[int, SendMessage]] = {}
    for index, mail in enumerate(batch):
        try:
            if (addresses := (mail.from_agent_id, mail.to_agent_id, mail.fleet_id)) not in routes:
                routes[addresses] = route(caller, *addresses)
            sender, to, fleet_id, recipients = routes[addresses]
            if mail.idempotency_key:
                key = caller.scoped("send_message", fleet_id, sender, mail.idempotency_key)
                if earlier := recall(tx, key, mail, Sent):
                    places.append(earlier)
                    continue
                if keyed.setdefault(key, (len(drafts), mail))[0] != len(drafts):
                    raise InvalidRequest("Two messages of this batch have the same idempotency_key.")
            inboxes.check_size(mail.payload)
        except MeshError as error:
            raise (
                type(error)(f"messages[{index}]: {error} Nothing was sent.") if len(batch) > 1 else error
            ) from None
        places.append(len(drafts))
        drafts.append(Draft(sender, to, fleet_id, mail.type, mail.payload, mail.correlation_id, recipients))
    sent = [Sent(message.id, message.addressees) for message in deliver(tx, caller, drafts)]
    for key, (place, mail) in keyed.items():
        tx.remember(key, mail, sent[place])
    return [sent[place] if isinstance(place, int) else place for place in places]


@operation(SendMessage, agents="listed")
async def send_message(caller: Caller, args: SendMessage) -> Sent:
    """Put a message of up to 64 KiB in an inbox. To answer, pass the question's id as correlation_id.

    When it returns, the message is on disk. `from_agent_id` defaults to the calling agent, or to
    `orchestrator`. A repeat with the same `idempotency_key` sends nothing, and returns the first reply.
    """
    return (await caller.mesh.ledger.write(lambda tx: _send(tx, caller, [args])))[0]


class SendMessages(Arguments):
    messages: Annotated[list[SendMessage], msgspec.Meta(max_length=MAX_BATCH)]
    idempotency_key: Id | None = None


class AllSent(Record):
    results: list[Sent]


@operation(SendMessages)
async def send_messages(caller: Caller, args: SendMessages) -> AllSent:
    """Send up to 1,000 messages, all or none."""
    key = args.idempotency_key and caller.scoped("send_messages", args.idempotency_key)

    def send_all(tx: Transaction) -> AllSent:
        return AllSent(_send(tx, caller, args.messages))

    return await caller.mesh.ledger.write(lambda tx: tx.once(key, args, AllSent, send_all))


class GetInbox(Arguments):
    agent_id: Id | None = None
    fleet_id: Id | None = None
    wait_ms: Annotated[Count, msgspec.Meta(description="Wait this long for mail")] = 0
    cursor: Count = 0
    since: float = -1
    limit: Limit = 1000


class Inbox(Record):
    messages: list[Message]
    cursor: int
    more: bool = False


def own_inbox(caller: Caller, agent: str | None, fleet: str | None) -> tuple[str, str | None]:
    """The agent whose inbox the caller means, and the fleet, which an orchestrator's inbox belongs to."""
    orchestrates = (agent or ORCHESTRATOR).lower() == ORCHESTRATOR
    fleet_id = caller.usual_fleet(fleet) if fleet or orchestrates or caller.agent else None
    return caller.acting_as(agent, fleet_id), fleet_id


@operation(GetInbox, agents="listed", waits=True, read_only=True)
async def get_inbox(caller: Caller, args: GetInbox) -> Inbox:
    """Unacknowledged messages, oldest first. To get only later ones, pass the reply's cursor.

    Reading removes nothing. `since` keeps the messages with a later `timestamp`. `more` says that
    another page follows.
    """
    ledger = caller.mesh.ledger
    inbox = inbox_of(*own_inbox(caller, args.agent_id, args.fleet_id))

    def read() -> tuple[list[Message], bool]:
        return page(inboxes.waiting(caller.store, inbox, after=args.cursor, since=args.since), args.limit)

    messages, more = read()
    if args.wait_ms and not messages:
        with ledger.listen(("inbox", inbox)) as news, trio.move_on_after(seconds_to_wait(args.wait_ms)):
            while not messages:
                await news.receive()
                messages, more = read()
    inboxes.hand_over(ledger, inbox, messages)
    return Inbox(messages, messages[-1].seq if messages else args.cursor, more)


class AckMessage(Arguments):
    message_id: Id
    agent_id: Id | None = None


class Acknowledged(Record):
    ok: bool


@operation(AckMessage, agents="listed")
async def ack_message(caller: Caller, args: AckMessage) -> Acknowledged:
    """Remove a message from the inbox, once it is dealt with.

    A repeat changes nothing. `ok` is false for an unknown message, or one that was sent to another.
    """

    def acknowledge(tx: Transaction) -> bool:
        message = inboxes.find_message(tx, args.message_id)
        return bool(
            message and inboxes.acknowledge(tx, message, caller.acting_as(args.agent_id, message.fleet_id))
        )

    return Acknowledged(await caller.mesh.ledger.write(acknowledge))


class WriteReceipt(Arguments):
    message_id: Id
    action: Label
    agent_id: Id | None = None
    note: Note | None = None


class Receipted(Record):
    receipt: Receipt


@operation(WriteReceipt, agents="listed")
async def receipt(caller: Caller, args: WriteReceipt) -> Receipted:
    """Note an action such as 'seen' on a message, which stays in the inbox.

    A repeat returns the first receipt.
    """
    if args.action == inboxes.ACK or VOTE.fullmatch(args.action):
        raise InvalidRequest(f"The action '{args.action}' is reserved. Use ack_message, or cast_vote.")

    def write(tx: Transaction) -> Receipt:
        message = inboxes.require_message(tx, args.message_id)
        agent_id = caller.acting_as(args.agent_id, message.fleet_id)
        return inboxes.write_receipt(tx, message, agent_id, args.action, args.note)

    return Receipted(await caller.mesh.ledger.write(write))


class OneMessage(Arguments):
    message_id: Id


class Receipts(Record):
    receipts: list[Receipt]
    delivery: dict[str, Delivery]


@operation(OneMessage, agents="listed", read_only=True)
async def get_receipts(caller: Caller, args: OneMessage) -> Receipts:
    """A message's receipts, and for each recipient: queued, delivered or acknowledged."""
    store = caller.store
    message = inboxes.require_message(store, args.message_id)
    delivery = {agent_id: inboxes.delivery(store, message, agent_id) for agent_id in message.addressees}
    return Receipts(inboxes.receipts_of(store, message.id), delivery)
