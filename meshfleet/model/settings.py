"""Settings: the environment first, then `config.toml`, then the defaults here."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from meshfleet.model.errors import InvalidRequest
from meshfleet.model.home import Home
from meshfleet.model.parsing import parse
from meshfleet.model.spec import Arguments, Positive, RuntimeName

AGENT_MEMORY = 600 * 2**20  # an OpenCode, the largest of the CLIs


class Settings(Arguments, kw_only=True):
    # From the client that spawns a fleet.
    runtime: RuntimeName | None = None
    agent_timeout_ms: Positive = 30 * 60_000
    max_attempts: Positive = 3
    retry_base_ms: Annotated[int, msgspec.Meta(ge=0, le=10**9)] = 1000
    heartbeat_ms: Annotated[int, msgspec.Meta(ge=10, le=10**9)] = 5000
    max_missed_heartbeats: Positive = 120
    stop_grace_ms: Positive = 5000
    max_output_bytes: Positive = 256 * 2**20
    max_parallel: Positive | None = None
    max_turns: Positive = 10
    max_depth: Positive = 3
    max_launches: Positive | None = None
    max_wall_ms: Positive = 12 * 3_600_000
    # From the client that routes.
    taxonomy: str | None = None
    synonyms: str | None = None
    semantic: bool = False
    # From the client that starts the daemon.
    events_log: str | None = None
    events_log_bytes: Positive = 16 * 2**20
    stream_port: Annotated[int, msgspec.Meta(ge=1, le=65535)] | None = None
    idle_exit_ms: Positive = 10 * 60_000

    @property
    def slots(self) -> int:
        """How many agents of one depth may run at once, in all fleets together."""
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return self.max_parallel or max(2, memory * 3 // 4 // AGENT_MEMORY)


def variables_of(setting: str) -> list[str]:
    """The names under which a setting may stand in the environment, strongest first."""
    names = [f"MESHFLEET_{setting.upper()}", f"AGENT_MESH_{setting.upper()}"]
    return [*names, "MESHFLEET_SSE_PORT"] if setting == "stream_port" else names


def load_settings(home: Home, env: Mapping[str, str]) -> Settings:
    settings = _checked(_read_config(home.config), home.config)
    for setting in Settings.__struct_fields__:
        if variable := next((name for name in variables_of(setting) if env.get(name, "").strip()), None):
            given = _checked({setting: env[variable].strip()}, f"{variable}={env[variable]:.80}")
            setattr(settings, setting, getattr(given, setting))
    return settings


def _read_config(path: str) -> dict[str, Any]:
    try:
        return tomllib.loads(Path(path).read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"{path} cannot be read as UTF-8 TOML: {error}") from None


def _checked(values: Mapping[str, Any], source: str) -> Settings:
    try:
        return parse(values, Settings)
    except InvalidRequest as error:
        raise InvalidRequest(f"{source}: {error}") from None
