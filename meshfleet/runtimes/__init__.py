"""One file a CLI: how to build its command and read its output."""

from meshfleet.model.spec import RuntimeName
from meshfleet.runtimes.base import Runtime
from meshfleet.runtimes.command import AnyCommand

# In order of preference, for an agent that names none.
RUNTIMES: dict[RuntimeName, Runtime] = {"command": AnyCommand()}
