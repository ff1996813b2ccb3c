"""A persona: a named specialist that a CLI can run as."""

from typing import Literal

import msgspec


class Persona(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str  # as its own CLI knows it: what `--agent` takes
    runtime: Literal["opencode", "claude"]  # the CLI that it was written for
    description: str = ""
    instructions: str = ""  # empty for one that is built into its CLI
    mode: str = "all"  # OpenCode's `primary`, `subagent` or `all`
    path: str | None = None  # its Markdown file, if it has one
