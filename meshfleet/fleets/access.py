"""What an agent may ask for: never more access than it has itself.

An agent with no `access` has whatever the user's configuration grants its CLI and persona in its
directory. Nobody here knows how much that is, so only an exact twin, or `read`, is surely no more.
"""

from pathlib import Path

from meshfleet.fleets.launching import working_directory
from meshfleet.model.errors import Refused
from meshfleet.model.records import Agent
from meshfleet.model.spec import Access

_RANKS: dict[Access | None, int] = {"read": 0, None: 0, "edit": 1, "full": 2}


def is_unrestricted(agent: Agent) -> bool:
    return agent.access == "full" or (agent.runtime == "command" and agent.access is None)


def may_edit(agent: Agent) -> bool:
    return is_unrestricted(agent) or agent.access == "edit"


def confine(child: Agent, parent: Agent) -> None:
    """Fill in the access of an agent that an agent spawns, or refuse it."""
    if is_unrestricted(parent):
        return
    own = f"Your access is {parent.access or 'that of the configuration of your CLI'}"
    if child.runtime == "command":
        raise Refused(f"{own}, and a command can do anything, so you cannot use the command runtime.")
    place = working_directory(parent)
    if not Path(child.cwd).is_relative_to(place):
        raise Refused(f"{own}, so your agents must work inside {place}.")
    twin = (child.runtime, child.agent_file, child.cwd) == (parent.runtime, parent.agent_file, place)
    if child.access is None and not (twin and parent.access is None):
        child.access = parent.access or "read"
    if _RANKS[child.access] > _RANKS[parent.access]:
        raise Refused(f"{own}, so you cannot give an agent {child.access} access.")
