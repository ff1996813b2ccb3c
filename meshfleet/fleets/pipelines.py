"""The order that `depends_on` puts agents in."""

import graphlib
import itertools
from collections.abc import Mapping, Sequence

from meshfleet.model.errors import InvalidRequest
from meshfleet.model.parsing import suggestion
from meshfleet.model.records import Agent


def link(earlier: Sequence[Agent], new: Sequence[Agent]) -> None:
    """Turn the names in the new agents' `depends_on` into ids, and refuse what could never start."""
    agents = {agent.id: agent for agent in (*earlier, *new)}
    names: dict[str, Agent] = {}
    roles: dict[str, list[Agent]] = {}
    for agent in agents.values():
        roles.setdefault(agent.role.casefold(), []).append(agent)
        if agent.name and names.setdefault(agent.name.casefold(), agent) is not agent:
            raise InvalidRequest(f'Two agents of the fleet are named "{agent.name}". Names must differ.')

    def resolve(dependant: Agent, name: str) -> str:
        named = agents.get(name) or names.get(name.casefold())
        match [named] if named else roles.get(name.casefold(), []):
            case [only]:
                return only.id
            case []:
                hint = suggestion(name, [agent.label for agent in agents.values()][:50])
                raise InvalidRequest(
                    f'{dependant.label} depends on "{name}", but there is no such agent. {hint}'
                )
            case _:
                raise InvalidRequest(
                    f'{dependant.label} depends on "{name}", a role of several. Give them names.'
                )

    for agent in new:
        agent.depends_on = list(dict.fromkeys(resolve(agent, name) for name in agent.depends_on))
    _in_order(agents)


def could_overlap(everyone: Sequence[Agent], chosen: Sequence[Agent]) -> bool:
    """Whether two of the chosen could run at once, because neither waits for the other."""
    agents = {agent.id: agent for agent in everyone}
    order = _in_order(agents)
    bit = {agent_id: 1 << place for place, agent_id in enumerate(order)}
    before: dict[str, int] = {}
    for agent_id in order:
        before[agent_id] = 0
        for dependency in agents[agent_id].depends_on:
            before[agent_id] |= before[dependency] | bit[dependency]
    chain = sorted((agent.id for agent in chosen), key=bit.__getitem__)
    return any(not before[later] & bit[sooner] for sooner, later in itertools.pairwise(chain))


def _in_order(agents: Mapping[str, Agent]) -> list[str]:
    try:
        return list(graphlib.TopologicalSorter({a.id: a.depends_on for a in agents.values()}).static_order())
    except graphlib.CycleError as error:
        cycle = " -> ".join(agents[agent_id].label for agent_id in error.args[1][:20])
        raise InvalidRequest(f"depends_on has a cycle, so none of these could start: {cycle}.") from None
