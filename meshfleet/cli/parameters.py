"""What commands have in common: their arguments, the completion of those, and exit codes."""

import re
import sys
from collections.abc import Iterable
from typing import Annotated, Any

import typer

from meshfleet.cli.calls import Json
from meshfleet.cli.text import short
from meshfleet.client.blocking import BlockingClient
from meshfleet.model.errors import InvalidRequest, MeshError

UNSUCCESSFUL = 1
EXIT_CODES = {"invalid": 2, "not_found": 3, "refused": 4}
BROKEN = 5  # any other error: the daemon, the store or git
TIMED_OUT = 124  # as for timeout(1)
INTERRUPTED = 130

_UNITS_MS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000, "w": 604_800_000}
_SPAN = r"(\d{1,9}(?:\.\d+)?) *(ms|[smhdw])"
FLEETS_OFFERED = 20


def milliseconds(text: str) -> int:
    """A bare number is refused: `--older-than 30` might mean days, and `--timeout 30` seconds."""
    if not re.fullmatch(f"(?:{_SPAN} *)+", text):
        raise typer.BadParameter("give a number and a unit, such as 90s, 15m, 1h30m, 7d or 2w.")
    return round(sum(float(number) * _UNITS_MS[unit] for number, unit in re.findall(_SPAN, text)))


def duration_option(*names: str, help: str) -> Any:
    return typer.Option(*names, parser=milliseconds, metavar="DURATION", help=help, show_default=False)


def text_or_stdin(given: str) -> str:
    if given != "-":
        return given
    try:
        return sys.stdin.buffer.read().decode()
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"Standard input is not UTF-8 text: {error}") from None


def _peek(operation: str, field: str, **arguments: object) -> list[Json]:
    """The Tab key starts no daemon, and shows no error."""
    try:
        with BlockingClient(start=False) as client:
            return list(client.call(operation, **arguments)[field])
    except MeshError:
        return []


def _offer(words: Iterable[str | None]) -> list[str]:
    """Completion scripts expand what they are given, and agents can choose names: so, plain words only."""
    return [word for word in dict.fromkeys(words) if word and re.fullmatch(r"\w[\w.-]*", word)]


def fleet_names() -> list[str]:
    fleets = _peek("list_fleets", "fleets", limit=FLEETS_OFFERED)
    return _offer([*(fleet.get("name") for fleet in fleets), *(short(fleet["id"]) for fleet in fleets)])


def agent_names(ctx: typer.Context) -> list[str]:
    given = ctx.params.get("fleet")
    fleets = [given] if given else [fleet["id"] for fleet in _peek("list_fleets", "fleets", limit=5)]
    agents = [agent for fleet in fleets for agent in _peek("fleet_status", "agents", fleet_id=fleet)]
    return _offer(name for agent in agents for name in _offer([label(agent), short(agent["id"])])[:1])


def agent_and_fleet_names(ctx: typer.Context) -> list[str]:
    return agent_names(ctx) + fleet_names()


def template_names() -> list[str]:
    return _offer(template["name"] for template in _peek("list_fleet_templates", "templates"))


def label(agent: Json) -> str:
    return str(agent.get("name") or agent["role"])


_FLEET = "A fleet's name, id or start of an id."
_AGENT = "An agent's name, role, id or start of an id."

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Fleet = Annotated[str, typer.Argument(metavar="FLEET", help=_FLEET, autocompletion=fleet_names)]
UsualFleet = Annotated[
    str | None,
    typer.Argument(
        metavar="FLEET",
        help=f"{_FLEET} By default the newest, in this directory first.",
        autocompletion=fleet_names,
    ),
]
AnyFleet = Annotated[
    str | None, typer.Argument(metavar="FLEET", help="Only this fleet.", autocompletion=fleet_names)
]
InFleet = Annotated[
    str | None, typer.Option("--fleet", "-F", metavar="FLEET", help=_FLEET, autocompletion=fleet_names)
]
Agent = Annotated[str, typer.Argument(metavar="AGENT", help=_AGENT, autocompletion=agent_names)]
SomeAgents = Annotated[
    list[str] | None,
    typer.Argument(metavar="AGENT", help="Only these agents.", autocompletion=agent_names),
]
Follow = Annotated[bool, typer.Option("--follow", "-f", help="Go on printing as more comes.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would happen, and change nothing.")]
