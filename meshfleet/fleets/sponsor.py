"""Who is asking, and the environment in which their agents run."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from meshfleet.model.errors import StorageError
from meshfleet.model.home import Home
from meshfleet.model.settings import Settings


@dataclass(frozen=True)
class Environment:
    """It holds keys, so it stays out of the ledger: in a private file, for as long as its fleet runs."""

    variables: dict[str, str]
    umask: int

    def save(self, home: Home, fleet_id: str) -> None:
        try:
            # Unlike msgspec, `json` carries variables that are not UTF-8.
            Path(home.environment(fleet_id)).write_text(json.dumps(vars(self)))
        except OSError as error:
            discard_environment(home, fleet_id)
            raise StorageError(f"The fleet could not be stored ({error}), so nothing was changed.") from None


def load_environment(home: Home, fleet_id: str) -> Environment | None:
    try:
        with open(home.environment(fleet_id), "rb", buffering=0) as file:
            return Environment(**json.loads(file.read()))
    except (FileNotFoundError, ValueError):
        return None


def discard_environment(home: Home, fleet_id: str) -> None:
    if os.path.exists(home.environment(fleet_id)):
        os.unlink(home.environment(fleet_id))


@dataclass(frozen=True)
class Sponsor:
    """The one on whose behalf agents are started: a user, or an agent with its fleet's inheritance."""

    home: Home
    cwd: str
    environment: Environment
    settings: Settings
    agent_id: str | None = None
