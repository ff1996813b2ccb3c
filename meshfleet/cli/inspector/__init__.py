"""`meshfleet inspect`: the live view. Importing this package does not load Textual."""

import sys

from meshfleet.client.blocking import BlockingClient
from meshfleet.model.errors import InvalidRequest


def run_inspector(fleet: str | None) -> None:
    """Show one fleet, or the running and recent ones, until the user quits."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise InvalidRequest("inspect needs a terminal. In a pipe or a script, use status, or events -f.")
    # This starts the daemon, and reports a wrong name while the screen is still the shell's.
    with BlockingClient() as client:
        if fleet is None:
            client.call("list_fleets", limit=1)
        else:
            fleet = client.call("fleet_status", fleet_id=fleet)["fleet"]["id"]

    from meshfleet.cli.inspector.app import Inspector

    app = Inspector(fleet)
    if error := app.run():
        raise error
    if app.return_code:
        sys.exit(app.return_code)
