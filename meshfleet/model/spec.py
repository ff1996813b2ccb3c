"""What a caller asks for: the payload of `spawn_fleet`, of a fleet file and of a template."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

Access = Literal["read", "edit", "full"]
RuntimeName = Literal["opencode", "claude", "codex", "gemini", "command"]
Strategy = Literal["one_for_one", "one_for_all", "rest_for_one"]
Isolation = Literal["none", "worktree"]

MAX_AGENTS = 5000

# The upper bound keeps every sum of these inside SQLite's integers and the platform's timers.
Positive = Annotated[int, Meta(ge=1, le=10**12)]
Label = Annotated[str, Meta(pattern=r"\S", max_length=200)]
Text = Annotated[str, Meta(pattern=r"\S")]
Dollars = Annotated[float, Meta(gt=0)]


class Arguments(msgspec.Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """Input from a caller, in which a misspelt name is an error."""


class RunOptions(Arguments, kw_only=True):
    """How an agent runs. On a fleet, these are the defaults for its agents."""

    runtime: RuntimeName | None = None
    model: Label | None = None
    access: Annotated[Access, Meta(description="Set edit or full to change files")] | None = None
    cwd: Text | None = None
    timeout_ms: Positive | None = None
    max_attempts: Positive | None = None


class AgentSpec(RunOptions, kw_only=True):
    role: Label
    prompt: Text
    name: Label | None = None
    agent: Annotated[Label, Meta(description="A persona from list_agents, or 'auto'")] | None = None
    command: Annotated[list[str], Meta(min_length=1, description="argv, for runtime 'command'")] | None = None
    depends_on: Annotated[list[Label], Meta(description="Names whose outputs it waits for")] = []


class FleetOptions(RunOptions, kw_only=True):
    strategy: Strategy | None = None
    isolation: (
        Annotated[Isolation, Meta(description="worktree: a git branch each; then merge_fleet")] | None
    ) = None
    max_parallel: Positive | None = None
    wake_on_mail: bool | None = None
    max_turns: Positive | None = None
    max_depth: Positive | None = None
    max_launches: Positive | None = None
    max_wall_ms: Positive | None = None
    max_tokens: Positive | None = None
    max_cost_usd: Dollars | None = None


class FleetSpec(FleetOptions, kw_only=True):
    agents: Annotated[list[AgentSpec], Meta(max_length=MAX_AGENTS)] = []
    name: Label | None = None
