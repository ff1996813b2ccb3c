"""The sizes of a run. `profiles/quick.toml` explains each one, and every other profile overrides it."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from meshfleet.model.errors import InvalidRequest
from meshfleet.model.parsing import parse
from meshfleet.model.spec import MAX_AGENTS, Arguments

READY = Path(__file__).parent / "profiles"

Size = Annotated[int, Meta(ge=1, le=10**7)]
Processes = Annotated[int, Meta(ge=1, le=MAX_AGENTS)]
Clients = Annotated[int, Meta(ge=1, le=64)]
Seconds = Annotated[float, Meta(gt=0, le=86_400)]


class Profile(Arguments, kw_only=True):
    gates: bool
    seed: int
    calls: Size
    starts: Size
    sends: Size
    clients: Clients
    rosters: Annotated[list[Size], Meta(min_length=1)]
    fleet: Processes
    workload_seconds: Seconds
    live_agents: Processes
    subscribers: Processes
    ledgers: tuple[Size, Size]
    idle_seconds: Seconds
    rounds: Size
    duration: Seconds
    users: Clients
    steps_per_second: Annotated[float, Meta(gt=0, le=1000)]
    seconds_between_kills: Seconds
    max_disk_mib: Size


def load_profile(name: str, **overrides: object) -> Profile:
    """A ready profile by its name, or any by its path. Overrides that are None count as not given."""
    ready = {path.stem: path for path in sorted(READY.glob("*.toml"))}
    if name not in ready and not Path(name).is_file():
        raise InvalidRequest(f"The profile {name} is not a file, and not one of: {', '.join(ready)}.")
    given = {key: value for key, value in overrides.items() if value is not None}
    return parse(_read(ready["quick"]) | _read(ready.get(name, Path(name))) | given, Profile)


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"{path} cannot be read as UTF-8 TOML: {error}") from None
