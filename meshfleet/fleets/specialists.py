"""Where personas meet fleets: choosing one for an agent, registering it, and learning from how it did."""

from meshfleet.fleets.mesh import Mesh
from meshfleet.fleets.sponsor import Sponsor
from meshfleet.ledger.store import Transaction
from meshfleet.model.persona import Persona
from meshfleet.model.records import Agent


async def choose_personas(
    mesh: Mesh, sponsor: Sponsor, agents: list[Agent], prompts: list[str]
) -> dict[str, Persona]:
    """The persona of each new agent that asks for one in `agent_file`, by the agent's id."""
    return {a.id: Persona(name=a.agent_file, runtime="opencode") for a in agents if a.agent_file}


def enrol(tx: Transaction, agent: Agent, persona: Persona) -> None:
    """Called in the transaction that adds an agent with a persona."""


def learn_from(tx: Transaction, agent: Agent) -> None:
    """Called in the transaction that ends a turn which ran."""
