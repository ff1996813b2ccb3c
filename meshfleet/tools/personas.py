"""The personas that a client can spawn."""

import trio

from meshfleet.fleets.personas import BUILT_IN, filename, find_personas
from meshfleet.model.paging import REPLY_BYTES, page
from meshfleet.model.persona import Persona
from meshfleet.model.records import Record, preview
from meshfleet.model.spec import Arguments
from meshfleet.tools.caller import Caller
from meshfleet.tools.registry import Count, operation

LONGEST_DESCRIPTION = 1000
MOST_PROBLEMS = 30


class ListAgents(Arguments):
    offset: Count = 0


class Listed(Record):
    filename: str
    name: str
    description: str
    mode: str
    runtime: str


class Personas(Record, kw_only=True):
    count: int
    agents: list[Listed]
    built_in: dict[str, list[str]]  # by runtime
    unreadable: dict[str, str] = {}  # why, by path
    more_unreadable: int = 0
    next_offset: int | None = None


@operation(ListAgents, agents="listed", read_only=True)
async def list_agents(caller: Caller, args: ListAgents) -> Personas:
    """The personas that `agent` can name in a spawn.

    They are those of OpenCode and Claude Code, in this client's project and its user's folders.
    See [routing.md](routing.md#personas).
    """
    variables = caller.sponsor().environment.variables
    catalog = await trio.to_thread.run_sync(find_personas, caller.cwd, variables, abandon_on_cancel=True)
    own = [p for p in catalog.found.values() if p.path or p.instructions or p.name not in BUILT_IN[p.runtime]]
    own.sort(key=lambda persona: (persona.name, persona.runtime))
    problems, _ = page(((path, preview(why)) for path, why in catalog.problems.items()), MOST_PROBLEMS, 8000)
    agents, more = page(map(_listed, own[args.offset :]), len(own), REPLY_BYTES - 8000)
    return Personas(
        count=len(own),
        agents=agents,
        built_in={cli: [name for name in BUILT_IN[cli] if (cli, name) in catalog.found] for cli in BUILT_IN},
        unreadable=dict(problems),
        more_unreadable=len(catalog.problems) - len(problems),
        next_offset=args.offset + len(agents) if more else None,
    )


def _listed(persona: Persona) -> Listed:
    about = persona.description
    about = about if len(about) <= LONGEST_DESCRIPTION else about[:LONGEST_DESCRIPTION] + "…"
    return Listed(filename(persona), persona.name, about, persona.mode, persona.runtime)
