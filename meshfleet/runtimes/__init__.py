"""One file a CLI: how to build its command and read its output."""

from meshfleet.model.spec import RuntimeName
from meshfleet.runtimes.base import Runtime
from meshfleet.runtimes.command import AnyCommand
from meshfleet.runtimes.opencode import OpenCode

# In order of preference, for an agent that names none.
RUNTIMES: dict[RuntimeName, Runtime] = {"opencode": OpenCode(), "command": AnyCommand()}
