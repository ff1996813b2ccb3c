"""Where personas meet fleets: choosing one for an agent, registering it, and learning from how it did."""

import functools

import trio

from meshfleet.fleets.mesh import Mesh
from meshfleet.fleets.personas import Catalog, find_personas
from meshfleet.fleets.roster import count_outcome, put_capability
from meshfleet.fleets.sponsor import Sponsor
from meshfleet.ledger.store import Store, Transaction
from meshfleet.model.errors import InvalidRequest
from meshfleet.model.outcome import Reason
from meshfleet.model.persona import Persona
from meshfleet.model.records import Agent
from meshfleet.model.roster import Capability
from meshfleet.routing.index import Index, Profile
from meshfleet.routing.ranking import rank
from meshfleet.routing.semantic import likeness
from meshfleet.routing.vocabulary import load_vocabulary

AUTO = "auto"
PERSONA = "persona:"  # before a persona's name, in the place of an agent's id among the outcomes
LONGEST_DESCRIPTION = 4000
INHERITED_KEYS = 20

# A bad key, an outage or a cancellation says nothing about the persona.
_ITS_OWN_FAULT: set[Reason] = {"exit_code", "no_answer", "cut_off", "timeout", "watchdog", "output_limit"}


async def choose_personas(
    mesh: Mesh, sponsor: Sponsor, agents: list[Agent], prompts: list[str]
) -> dict[str, Persona]:
    """The persona of each new agent that asks for one in `agent_file`, by the agent's id."""
    asking = [(agent, prompt) for agent, prompt in zip(agents, prompts, strict=True) if agent.agent_file]
    if not asking:
        return {}

    @functools.cache
    def catalog(cwd: str) -> Catalog:
        found = find_personas(cwd, sponsor.environment.variables)
        if cwd != sponsor.cwd:  # the files that list_agents shows can be used anywhere
            found.found = {key: p for key, p in catalog(sponsor.cwd).found.items() if p.path} | found.found
        return found

    def look_up(cwd: str, runtime: str, name: str) -> list[Persona]:
        if name == AUTO:
            return [p for p in catalog(cwd).usable(runtime) if p.description or p.instructions]
        return [catalog(cwd).get(name, runtime)]

    candidates: dict[tuple[str, str, str], _Candidates] = {}
    chosen = {}
    for agent, prompt in asking:
        wish = agent.cwd, agent.runtime or "", agent.agent_file or ""
        if wish not in candidates:
            found = await trio.to_thread.run_sync(look_up, *wish, abandon_on_cancel=True)
            candidates[wish] = _Candidates(mesh.store, sponsor, found)
        if agent.agent_file == AUTO:
            chosen[agent.id], agent.routed_for = await candidates[wish].best_for(agent, prompt)
            agent.agent_file = chosen[agent.id].name
        else:
            (chosen[agent.id],) = candidates[wish].personas.values()
    return chosen


class _Candidates:
    def __init__(self, store: Store, sponsor: Sponsor, personas: list[Persona]) -> None:
        self._store, self._sponsor = store, sponsor
        self.personas = {PERSONA + persona.name: persona for persona in personas}

    @functools.cached_property
    def _index(self) -> Index:
        index = Index()
        for subject, persona in self.personas.items():
            index.add(Profile(subject, "", persona.name, _skills(persona)))
            for row in self._store.rows("SELECT * FROM outcomes WHERE agent_id = ?", subject):
                index.set_outcomes(*row)
        return index

    async def best_for(self, agent: Agent, prompt: str) -> tuple[Persona, str]:
        """The persona, and the word of the task that did most to choose it."""
        await trio.lowlevel.checkpoint()
        settings, index = self._sponsor.settings, self._index
        vocabulary = load_vocabulary(settings.taxonomy, settings.synonyms, self._sponsor.cwd)
        for task in (prompt, agent.role):
            similar = await likeness(task, list(index.by_text.keys)) if settings.semantic else {}
            for match in rank(index, task, vocabulary, similar=similar):
                words = (reason.word for reason in match.reasons if reason.relation != "meaning")
                return self.personas[match.agent_id], next(words, match.role)
        raise InvalidRequest(
            f"{agent.label}: none of the {len(self.personas)} personas with a description fits its prompt or "
            "role. Name one from list_agents, or leave out `agent`."
        )


def _skills(persona: Persona) -> list[str]:
    # Descriptions with examples often spell their line breaks out.
    return [persona.description[:LONGEST_DESCRIPTION].replace("\\n", "\n")] if persona.description else []


def enrol(tx: Transaction, agent: Agent, persona: Persona) -> None:
    """Called in the transaction that adds an agent with a persona. It starts with that persona's record."""
    capability = Capability(
        agent_id=agent.id,
        fleet_id=agent.fleet_id,
        role=persona.name,
        skills=_skills(persona),
        model=agent.model,
        registered_at=tx.now,
    )
    put_capability(tx, capability)
    tx.execute(
        "INSERT INTO outcomes SELECT ?, capability_key, successes, failures FROM outcomes WHERE agent_id = ? "
        "ORDER BY successes + failures DESC LIMIT ?",
        *(agent.id, PERSONA + persona.name, INHERITED_KEYS),
    )


def learn_from(tx: Transaction, agent: Agent) -> None:
    """Called in the transaction that ends a turn which ran. Later turns were not routed."""
    success = agent.status == "complete"
    if agent.routed_for and agent.turn == 1 and (success or agent.reason in _ITS_OWN_FAULT):
        credit_persona(tx, agent.id, agent.routed_for, success=success)


def credit_persona(tx: Transaction, agent_id: str, key: str, *, success: bool) -> None:
    if persona := tx.record(Persona, "SELECT data FROM personas WHERE agent_id = ?", agent_id):
        count_outcome(tx, PERSONA + persona.name, key, success=success)
