"""Where the state lives. The relay imports this, so it imports next to nothing."""

import os
import sys
from collections.abc import Mapping

# Names an agent's run folder, which holds its token and marks every process of that run.
RUN_VARIABLE = "MESHFLEET_RUN"


class Home:
    """The paths inside one `MESHFLEET_HOME`."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.config = f"{path}/config.toml"
        self.ledger = f"{path}/ledger.db"
        self.events_log = f"{path}/events.log"
        self.lock = f"{path}/daemon.lock"
        self.log = f"{path}/daemon.log"
        self.endpoint = f"{path}/endpoint"
        self.environments = f"{path}/environments"
        self.runs = f"{path}/runs"
        self.worktrees = f"{path}/worktrees"

    def socket_path(self) -> str | None:
        """Where the daemon listens, or last did."""
        try:
            with open(self.endpoint, "rb") as endpoint:
                return os.fsdecode(endpoint.read())
        except FileNotFoundError:
            return None

    def environment(self, fleet_id: str) -> str:
        return f"{self.environments}/{fleet_id}"

    def agent_folder(self, agent_id: str) -> str:
        """What an agent's runs share. Most agents need none."""
        return f"{self.runs}/{agent_id}"

    def run_folder(self, agent_id: str, run: int) -> str:
        return f"{self.runs}/{agent_id}.{run}"

    def own_run(self, env: Mapping[str, str]) -> str | None:
        """The run folder of the agent that has this environment, if it belongs to this home."""
        folder = env.get(RUN_VARIABLE, "")
        return folder if os.path.dirname(folder) == self.runs else None


def find_home(env: Mapping[str, str] = os.environ) -> Home:
    user = env.get("HOME") or os.path.expanduser("~")
    if chosen := env.get("MESHFLEET_HOME"):
        # Editors pass their settings on without a shell to expand them.
        path = user + chosen[1:] if chosen.startswith("~/") else chosen
    elif sys.platform == "darwin":
        path = f"{user}/Library/Application Support/meshfleet"
    else:
        path = (env.get("XDG_STATE_HOME") or f"{user}/.local/state") + "/meshfleet"
    return Home(os.path.realpath(path))
