"""From a spec to records. All checks and slow work come first, and then one transaction adds it all."""

import functools
import os
import shutil
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import msgspec

from meshfleet.fleets import access, limits, pipelines, worktrees
from meshfleet.fleets.git import Git, find_root
from meshfleet.fleets.mesh import Mesh
from meshfleet.fleets.moves import end, missing
from meshfleet.fleets.specialists import choose_personas, enrol
from meshfleet.fleets.sponsor import Sponsor
from meshfleet.fleets.turns import require_standing
from meshfleet.ledger.store import Transaction, encode
from meshfleet.model.errors import InvalidRequest, Refused
from meshfleet.model.mail import EVERYONE, ORCHESTRATOR
from meshfleet.model.persona import Persona
from meshfleet.model.records import Agent, Checkout, Fleet, now, preview
from meshfleet.model.spec import MAX_AGENTS, AgentSpec, FleetOptions, FleetSpec, RuntimeName
from meshfleet.model.states import ACTIVE
from meshfleet.runtimes import RUNTIMES


@dataclass(frozen=True)
class Recruits:
    agents: list[Agent]
    prompts: dict[str, str]
    personas: dict[str, Persona]


def draft_fleet(mesh: Mesh, sponsor: Sponsor, spec: FleetSpec) -> Fleet:
    if not spec.agents:
        raise InvalidRequest(
            "A fleet needs at least one agent: pass `agents`, each with a `role` and a `prompt`."
        )
    options = FleetOptions(**{name: getattr(spec, name) for name in FleetOptions.__struct_fields__})
    fleet = Fleet(
        id=str(uuid.uuid4()),
        status="running",
        created_at=now(),
        name=spec.name,
        cwd=_directory(sponsor, sponsor.cwd, spec.cwd),
        timeout_ms=spec.timeout_ms,
        options=msgspec.structs.replace(options, cwd=None, timeout_ms=None),
        settings=sponsor.settings,
    )
    if sponsor.agent_id:
        parent = mesh.store.fleet(mesh.store.agent(sponsor.agent_id).fleet_id)
        fleet.parent_agent_id, fleet.parent_fleet_id, fleet.depth = (
            sponsor.agent_id,
            parent.id,
            parent.depth + 1,
        )
    return fleet


async def recruit(mesh: Mesh, sponsor: Sponsor, fleet: Fleet, specs: Sequence[AgentSpec]) -> Recruits:
    earlier = mesh.store.agents(fleet.id)
    if len(earlier) + len(specs) > MAX_AGENTS:
        raise Refused(f"A fleet holds at most {MAX_AGENTS} agents. Spawn another.")
    usual_runtime = functools.cache(lambda: _usual_runtime(sponsor))
    agents = [_draft_agent(sponsor, fleet, spec, usual_runtime) for spec in specs]
    pipelines.link(earlier, agents)
    prompts = [spec.prompt for spec in specs]
    personas = await choose_personas(mesh, sponsor, agents, prompts)
    parent = mesh.store.agent(sponsor.agent_id) if sponsor.agent_id else None
    if parent:
        for agent in agents:
            access.confine(agent, parent)
    if _wants_worktrees(fleet, earlier, agents):
        if parent and not access.may_edit(parent):
            raise Refused("Worktrees add branches to the repository, which needs edit access.")
        await _isolate(mesh, sponsor, fleet, earlier, agents)
    return Recruits(agents, dict(zip((agent.id for agent in agents), prompts, strict=True)), personas)


def create_fleet(tx: Transaction, sponsor: Sponsor, fleet: Fleet, recruits: Recruits) -> None:
    limits.establish(tx, fleet)
    tx.put_fleet(fleet)
    tx.emit("fleet_created", fleet.id, parent_agent_id=fleet.parent_agent_id)
    tx.emit("spawn_fleet_called", fleet.id, agent_count=len(recruits.agents))
    add_agents(tx, sponsor, fleet.id, recruits)
    sponsor.environment.save(sponsor.home, fleet.id)
    tx.topics.add("fleets")


def add_agents(tx: Transaction, sponsor: Sponsor, fleet_id: str, recruits: Recruits) -> None:
    agents = recruits.agents
    require_standing(tx, sponsor)
    limits.admit(tx, fleet_id, sponsor, agents=len(agents), attempts=sum(a.max_attempts for a in agents))
    first = tx.value("SELECT count(*) FROM agents WHERE fleet_id = ?", fleet_id)
    for position, agent in enumerate(agents, start=first):
        # Another attach may have taken the name since it was checked.
        if first and tx.value("SELECT 1 FROM agents WHERE fleet_id = ? AND name = ?", fleet_id, agent.name):
            raise InvalidRequest(f'The fleet has an agent named "{agent.name}" already.')
        agent.position = position
        tx.put_agent(agent)
        tx.execute(
            "INSERT INTO turns (agent_id, turn, prompt) VALUES (?, 1, ?)",
            agent.id,
            recruits.prompts[agent.id],
        )
        tx.execute_many("INSERT INTO needs VALUES (?, ?)", [(agent.id, other) for other in agent.depends_on])
        tx.emit("agent_spawned", fleet_id, agent_id=agent.id, role=agent.role, agent_file=agent.agent_file)
        if persona := recruits.personas.get(agent.id):
            tx.execute("INSERT INTO personas VALUES (?, ?)", agent.id, encode(persona))
            enrol(tx, agent, persona)
        for dependency in map(tx.agent, agent.depends_on if first else ()):
            if agent.status == "pending" and dependency.status not in {*ACTIVE, "complete"}:
                end(tx, agent, missing(dependency))
    tx.topics.add(("roster", fleet_id))


def _draft_agent(sponsor: Sponsor, fleet: Fleet, spec: AgentSpec, usual: Callable[[], RuntimeName]) -> Agent:
    options = fleet.options
    label = spec.name or spec.role
    runtime = spec.runtime or ("command" if spec.command else options.runtime or usual())
    if (runtime == "command") != bool(spec.command):
        raise InvalidRequest(f"{label}: runtime 'command' and `command`, an argv list, go together.")
    if runtime == "command" and spec.agent:
        raise InvalidRequest(f"{label}: a command has no persona. Leave out `agent`.")
    if spec.name and spec.name.casefold() in (ORCHESTRATOR, EVERYONE):
        raise InvalidRequest(f'The name "{spec.name}" is reserved for mail. Choose another.')
    if "\0" in "".join([label, spec.model or "", *(spec.command or ())]):
        raise InvalidRequest(f"{label!r}: a name, a model or a command cannot hold a NUL character.")
    # A model's name means nothing to another CLI.
    shares_model = runtime != "command" and (spec.runtime is None or options.runtime in (None, runtime))
    return Agent(
        id=str(uuid.uuid4()),
        fleet_id=fleet.id,
        role=spec.role,
        name=spec.name,
        status="pending",
        prompt=preview(spec.prompt),
        agent_file=spec.agent,
        runtime=runtime,
        model=spec.model or (options.model if shares_model else None),
        access=spec.access or options.access,
        cwd=_directory(sponsor, fleet.cwd, spec.cwd),
        command=spec.command or [],
        timeout_ms=spec.timeout_ms,
        max_attempts=spec.max_attempts or options.max_attempts or fleet.settings.max_attempts,
        depends_on=spec.depends_on,
    )


def _usual_runtime(sponsor: Sponsor) -> RuntimeName:
    path = sponsor.environment.variables.get("PATH", os.defpath)
    installed = (name for name, runtime in RUNTIMES.items() if shutil.which(runtime.program, path=path))
    return sponsor.settings.runtime or next(installed, "opencode")


def _directory(sponsor: Sponsor, base: str, given: str | None) -> str:
    if given is None:
        return base
    if given == "~" or given.startswith("~/"):
        given = sponsor.environment.variables.get("HOME", "~") + given[1:]
    path = os.path.join(base, given)
    if not os.path.isdir(path):
        raise InvalidRequest(f"cwd {path!r} is not a directory.")
    return os.path.realpath(path)


def _wants_worktrees(fleet: Fleet, earlier: list[Agent], new: list[Agent]) -> bool:
    if fleet.options.isolation:
        return fleet.options.isolation == "worktree"
    if any(agent.checkout for agent in earlier):
        return True
    writers = [a for a in (*earlier, *new) if a.access in ("edit", "full") and a.status in ACTIVE]
    return (
        fleet.options.max_parallel != 1
        and len(writers) > 1
        and pipelines.could_overlap(earlier + new, writers)
    )


async def _isolate(
    mesh: Mesh, sponsor: Sponsor, fleet: Fleet, earlier: list[Agent], agents: list[Agent]
) -> None:
    """Give each agent in a repository a branch, from one snapshot of what the user has there now."""
    env = sponsor.environment
    roots = {cwd: await find_root(cwd, env.variables) for cwd in {agent.cwd for agent in agents}}
    if fleet.options.isolation and (outside := next((cwd for cwd in roots if not roots[cwd]), None)):
        raise InvalidRequest(f"isolation 'worktree' needs git and a repository, and {outside} is in none.")
    # A later snapshot descends from the one before, or a dependency's edits would conflict with it.
    bases = {agent.checkout.root: agent.checkout.base for agent in earlier if agent.checkout}
    for root in filter(None, set(roots.values())):
        bases[root] = await worktrees.snapshot(Git(root, env.variables, env.umask), bases.get(root))
    for agent in agents:
        if top := roots[agent.cwd]:
            agent.branch = worktrees.branch_name(fleet.id, agent.id, agent.label)
            agent.checkout = Checkout(root=top, base=bases[top], path=f"{mesh.home.worktrees}/{agent.id}")
