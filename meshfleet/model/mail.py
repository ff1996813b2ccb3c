"""What the ledger stores about mail and councils."""

from typing import Literal

from meshfleet.model.records import Record

MessageType = Literal["handoff", "question", "result", "alert", "request_help"]
CouncilStatus = Literal["open", "ratified", "rejected", "expired"]
SilencePolicy = Literal["abstain", "approve"]

ORCHESTRATOR = "orchestrator"
EVERYONE = "*"
MAX_PAYLOAD_BYTES = 65_536


class Message(Record, kw_only=True, gc=False):
    id: str
    seq: int  # its place among all messages, and the cursor after it
    from_agent_id: str
    to_agent_id: str
    fleet_id: str
    type: MessageType
    payload: str
    timestamp: int
    acknowledged: bool  # by every recipient
    correlation_id: str | None = None
    recipients: list[str] | None = None  # of a broadcast

    @property
    def addressees(self) -> list[str]:
        return [self.to_agent_id] if self.recipients is None else self.recipients


class Receipt(Record, kw_only=True):
    message_id: str
    agent_id: str
    action: str
    timestamp: int
    note: str | None = None


class Council(Record, kw_only=True):
    message_id: str
    proposer: str
    fleet_id: str
    subject: str
    quorum: int
    voters: list[str]
    required_signoffs: list[str]
    opened_at: int
    silence_policy: SilencePolicy
    status: CouncilStatus
    deadline: int | None = None
    resolved_at: int | None = None
    weights: dict[str, int] | None = None
