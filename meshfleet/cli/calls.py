"""Calling the daemon for a command."""

import os
import re
import time
from collections.abc import Iterator
from typing import Any

from meshfleet.client.blocking import BlockingClient
from meshfleet.client.connection import OUTCOME_UNKNOWN
from meshfleet.model.errors import InvalidRequest, NotFound, Unavailable
from meshfleet.model.home import find_home

Json = dict[str, Any]

MOST_RECONNECTIONS = 5  # in a row, for one call

_client = BlockingClient()

# The daemon advises models, in the names of tools.
_IN_COMMANDS = {
    "list_fleets": "`meshfleet ls`",
    "fleet_status": "`meshfleet status`",
    "resume_fleet": "`meshfleet resume`",
    "wait_fleet": "`meshfleet wait`",
    "cancel_fleet": "`meshfleet cancel`",
    "merge_fleet": "`meshfleet merge`",
    "send_message": "`meshfleet send`",
    "list_agents": "`meshfleet agents`",
    "list_fleet_templates": "`meshfleet template list`",
    "Pass fleet_id": "Pass --fleet",
    "`markers`": "--markers",
    "`again`": "--again",
    "`discard_unmerged`": "--discard-unmerged",
    "discard_unmerged": "--discard-unmerged",
}


def in_commands(advice: str) -> str:
    return re.sub(
        rf"(?<![\w`\"/])({'|'.join(_IN_COMMANDS)})(?!\w| failed)", lambda tool: _IN_COMMANDS[tool[0]], advice
    )


def call(operation: str, /, **arguments: object) -> Json:
    """Arguments that are None are left out."""
    reply: Json = _client.call(operation, **{k: v for k, v in arguments.items() if v is not None})
    return reply


def ask(operation: str, /, **arguments: object) -> Json:
    """A call that is safe to repeat, and so outlasts a restart of the daemon."""
    for _ in range(MOST_RECONNECTIONS):
        try:
            return call(operation, **arguments)
        except Unavailable as error:
            if str(error) != OUTCOME_UNKNOWN:
                raise
            time.sleep(0.05)
    return call(operation, **arguments)


def pages(operation: str, /, **arguments: object) -> Iterator[Json]:
    """Each reply of an operation that pages by `next_offset`."""
    while True:
        yield (reply := ask(operation, **arguments))
        if reply.get("next_offset") is None:
            return
        arguments["offset"] = reply["next_offset"]


def gather(operation: str, field: str, /, **arguments: object) -> Json:
    """The last reply of such an operation, with `field` holding the items of them all."""
    items: list[Json] = []
    for reply in pages(operation, **arguments):
        items += reply.get(field, [])
    return {**reply, field: items}


def new_key() -> str:
    return os.urandom(16).hex()


def own_fleet() -> str | None:
    """The fleet of the agent that runs this command."""
    return os.environ.get("MESHFLEET_FLEET_ID") if find_home().own_run(os.environ) else None


def usual_fleet(given: str | None) -> str:
    """The fleet given, else an agent's own, else the newest that a user started: here, or else anywhere."""
    if given == "":
        raise InvalidRequest("The fleet's name is empty.")
    if fleet := given or own_fleet():
        return fleet
    for cwd in (".", None):
        if fleets := ask("list_fleets", cwd=cwd)["fleets"]:
            return str(next((fleet for fleet in fleets if "parent_fleet_id" not in fleet), fleets[0])["id"])
    raise NotFound("There are no fleets yet. Start one with `meshfleet run FILE`.")


def find_fleet_id(fleet: str) -> str:
    """A name means the newest fleet that has it, so a command that calls again and again needs the id."""
    return str(ask("collect_results", fleet_id=fleet, agent_ids=[])["fleet_id"])


def find_agent_id(agent: str, fleet: str | None) -> str:
    return str(ask("read_output", agent_id=agent, fleet_id=fleet or own_fleet(), limit=1)["agent_id"])
