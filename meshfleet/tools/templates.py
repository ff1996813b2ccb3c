"""Saved fleets."""

import re
from typing import Annotated

from msgspec import Meta
from msgspec.structs import asdict, replace

from meshfleet.fleets.templates import fill, variables_in
from meshfleet.ledger.store import Store, Transaction, encode
from meshfleet.model.errors import InvalidRequest, NotFound, Refused
from meshfleet.model.paging import REPLY_BYTES, page
from meshfleet.model.parsing import suggestion
from meshfleet.model.records import Record, preview
from meshfleet.model.roster import Template
from meshfleet.model.spec import MAX_AGENTS, AgentSpec, Arguments, FleetOptions, FleetSpec
from meshfleet.tools.caller import Caller
from meshfleet.tools.registry import Count, Id, operation

LISTED_BYTES = 10_000  # a larger template is shortened in a list
LISTED_AGENTS = 10


def expand(caller: Caller, given: FleetSpec, template: str | None, variables: dict[str, str]) -> FleetSpec:
    """The fleet that a call of `spawn_fleet` asks for."""
    if template is None and not variables:
        return given
    fields = {
        name: value for name in FleetSpec.__struct_fields__ if (value := getattr(given, name)) is not None
    }
    if template is None:
        return fill(FleetSpec(**fields), variables)
    if fields.pop("agents"):
        raise InvalidRequest("Pass `template` or `agents`, not both. attach_agent adds to a running fleet.")
    saved = _find(caller.store, template)
    return replace(fill(saved.spec, variables), **{"name": saved.name, **fields})


def _find(store: Store, given: str) -> Template:
    """`name` is the newest version, and `name@v2` the second."""
    name, version = _split(given)
    newest = (
        "SELECT data FROM templates WHERE name = ?1 AND (?2 IS NULL OR version = ?2) ORDER BY version DESC"
    )
    if found := store.record(Template, f"{newest} LIMIT 1", name, version):
        return found
    if last := store.value("SELECT max(version) FROM templates WHERE name = ?", name):
        raise NotFound(f'Template "{given}" not found. The newest version is {name}@v{last}.')
    hint = suggestion(name, store.column("SELECT DISTINCT name FROM templates"))
    raise NotFound(f'Template "{given}" not found. {hint:.400}')


def _split(given: str) -> tuple[str, int | None]:
    versioned = re.fullmatch(r"(.*)@v?([0-9]{1,9})", given.strip())
    return (versioned[1], int(versioned[2])) if versioned else (given.strip(), None)


class Shown(Template, kw_only=True):
    variables: list[str] = []
    shortened: bool = False  # list_fleet_templates gives the whole, by name


def _shown(template: Template, *, whole: bool = False) -> Shown:
    shown = Shown(**asdict(template), variables=variables_in(template.spec))
    if whole or len(encode(shown)) <= LISTED_BYTES:
        return shown
    agents = [AgentSpec(role=a.role, prompt=preview(a.prompt)) for a in template.agents[:LISTED_AGENTS]]
    return replace(shown, agents=agents, shortened=True)


class SaveTemplate(FleetOptions, kw_only=True):
    name: Id
    agents: Annotated[list[AgentSpec], Meta(min_length=1, max_length=MAX_AGENTS)]
    description: Annotated[str, Meta(max_length=2000)] = ""


class Saved(Record):
    template: Shown


@operation(SaveTemplate, agents="refused")
async def save_fleet_template(caller: Caller, args: SaveTemplate) -> Saved:
    """Save a fleet for spawn_fleet(template, variables). Its text may hold {{variables}}.

    Saving a name again adds a version. See [templates.md](templates.md).
    """
    name = args.name.strip()
    if not re.fullmatch("[a-z0-9_-]{1,64}", name):
        raise InvalidRequest("A template's name is 1 to 64 lowercase letters, digits, `-` and `_`.")
    agents = [replace(agent, role=agent.role.strip(), prompt=agent.prompt.strip()) for agent in args.agents]
    fields = asdict(replace(args, name=name, agents=agents, description=args.description.strip()))

    def save(tx: Transaction) -> Template:
        last = tx.value("SELECT max(version) FROM templates WHERE name = ?", name)
        template = Template(**fields, version=(last or 0) + 1, created_at=tx.now)
        tx.execute("INSERT INTO templates VALUES (?, ?, ?)", name, template.version, encode(template))
        return template

    return Saved(_shown(await caller.mesh.ledger.write(save)))


class ListTemplates(Arguments):
    name: Id | None = None
    offset: Count = 0


class Templates(Record):
    templates: list[Shown]
    next_offset: int | None = None


@operation(ListTemplates, read_only=True)
async def list_fleet_templates(caller: Caller, args: ListTemplates) -> Templates:
    """Every version of the saved fleets, or the whole of the one with this name (or name@v2)."""
    if args.name:
        return Templates([_shown(_find(caller.store, args.name), whole=True)])
    ordered = "SELECT data FROM templates ORDER BY name, version LIMIT -1 OFFSET ?"
    templates, more = page(map(_shown, caller.store.records(Template, ordered, args.offset)), MAX_AGENTS)
    return Templates(templates, args.offset + len(templates) if more else None)


class FromTemplate(Arguments):
    name: Id
    variables: dict[str, str] = {}


class Expanded(Record):
    spec: FleetSpec
    unfilled: list[str] = []  # the variables, if none were given


@operation(FromTemplate, read_only=True)
async def spawn_from_template(caller: Caller, args: FromTemplate) -> Expanded:
    """A template's spec, to inspect or edit. Starts nothing: spawn_fleet(template) does."""
    spec = _find(caller.store, args.name).spec
    unfilled = [] if args.variables else variables_in(spec)
    reply = Expanded(spec if unfilled else fill(spec, args.variables), unfilled)
    if len(encode(reply)) > REPLY_BYTES:
        raise Refused("The spec is too large for a reply. Run it with spawn_fleet(template, variables).")
    return reply


class DeleteTemplate(Arguments):
    name: Id


class Deleted(Record):
    ok: bool
    name: str
    versions: int


@operation(DeleteTemplate, agents="refused", listed=False)
async def delete_fleet_template(caller: Caller, args: DeleteTemplate) -> Deleted:
    """Delete every version of a template, or only name@v2."""

    def delete(tx: Transaction) -> Deleted:
        name = _find(tx, args.name).name
        named = "DELETE FROM templates WHERE name = ?1 AND (?2 IS NULL OR version = ?2)"
        return Deleted(True, name, tx.execute(named, *_split(args.name)))

    return await caller.mesh.ledger.write(delete)
