"""One file a CLI: how to build its command and read its output."""

from meshfleet.model.spec import RuntimeName
from meshfleet.runtimes.base import Runtime
from meshfleet.runtimes.claude import Claude
from meshfleet.runtimes.codex import Codex
from meshfleet.runtimes.command import AnyCommand
from meshfleet.runtimes.gemini import Gemini
from meshfleet.runtimes.opencode import OpenCode

# In order of preference, for an agent that names none.
RUNTIMES: dict[RuntimeName, Runtime] = {
    "opencode": OpenCode(),
    "claude": Claude(),
    "codex": Codex(),
    "gemini": Gemini(),
    "command": AnyCommand(),
}
