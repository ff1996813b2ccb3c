"""`meshfleet inspect`: the live view. Importing this package does not load Textual."""

import sys

from meshfleet.client.blocking import BlockingClient
from meshfleet.model.errors import InvalidRequest
from meshfleet.model.spec import MAX_AGENTS


def run_inspector(fleet: str | None) -> None:
    """Show one fleet, or the running and recent ones, until the user quits. Raises a `MeshError` first or never."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise InvalidRequest("inspect needs a terminal. In a pipe or script, use status, or events -f.")
    with BlockingClient() as client:
        client.call("fleet_status", fleet_id=fleet, offset=MAX_AGENTS)
