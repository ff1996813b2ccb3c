"""What the ledger stores about fleets and agents. Times are milliseconds since the epoch.

Each record extends the view that callers see, so a view is the same snapshot with fewer fields decoded.
"""

import time

import msgspec

from meshfleet.model.outcome import NO_USAGE, Fault, Reason, Usage
from meshfleet.model.settings import Settings
from meshfleet.model.spec import Access, FleetOptions, RuntimeName
from meshfleet.model.states import FleetStatus, Status

PREVIEW_CHARACTERS = 200


def now() -> int:
    return time.time_ns() // 1_000_000


def preview(text: str) -> str:
    return text if len(text) <= PREVIEW_CHARACTERS else text[:PREVIEW_CHARACTERS] + "…"


class Record(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A field that holds its default is left out, so a default is part of the stored format."""


class FleetView(Record, kw_only=True):
    id: str
    status: FleetStatus
    created_at: int
    completed_at: int | None = None
    timeout_ms: int | None = None
    name: str | None = None
    cwd: str = ""
    reason: Reason | None = None  # why it was stopped as a whole
    parent_fleet_id: str | None = None
    parent_agent_id: str | None = None
    depth: int = 1
    options: FleetOptions = msgspec.field(default_factory=FleetOptions)
    # These two count the fleets below it as well.
    launches: int = 0
    usage: Usage = NO_USAGE


class Fleet(FleetView, kw_only=True):
    settings: Settings = msgspec.field(default_factory=Settings)
    deadline: int = 0
    launch_limit: int = 0
    depth_limit: int = 1


class Checkout(Record, kw_only=True):
    """An agent's own git worktree."""

    root: str  # of the user's repository
    base: str  # the commit that holds the user's state at the spawn
    path: str
    start: str | None = None  # `base` with its dependencies' work merged in


class AgentView(Record, kw_only=True):
    id: str
    fleet_id: str
    role: str
    status: Status
    prompt: str  # a preview, as is `output`; the whole texts are in the `turns` table
    name: str | None = None
    output: str | None = None
    output_bytes: int = 0
    error: str | None = None
    reason: Reason | None = None
    agent_file: str | None = None  # its persona
    runtime: RuntimeName | None = None
    runtime_agent: str | None = None
    runtime_model: str | None = None
    access: Access | None = None
    depends_on: list[str] = []
    turn: int = 1
    attempt: int = 0  # within the turn
    max_attempts: int = 1
    run: int = 0  # launches in all turns
    retry_count: int = 0
    next_try_at: int | None = None
    pid: int | None = None
    started_at: int | None = None
    completed_at: int | None = None
    usage: Usage = NO_USAGE
    refused_tools: list[str] = []
    branch: str | None = None
    diffstat: str | None = None

    @property
    def label(self) -> str:
        return self.name or self.role


class Agent(AgentView, kw_only=True):
    position: int = 0  # in its fleet
    cwd: str = ""
    model: str | None = None
    command: list[str] = []
    timeout_ms: int | None = None
    checkout: Checkout | None = None
    routed_for: str | None = None  # the capability key under which `agent: "auto"` chose its persona
    ended: int | None = None  # the event that announced its end
    stop: Fault | None = None  # why its present run is being stopped
    token_hash: str | None = None
    runs_before_turn: int = 0
    run_started_at: int = 0
    run_usage: Usage = NO_USAGE  # the part of `usage` that the present run has reported
    session_id: str | None = None
    session_usage: Usage = NO_USAGE  # of the conversation, before the present run
