"""`route` and `agents`: who should do a task, and which personas there are."""

from typing import Annotated

import typer

from meshfleet.cli import views
from meshfleet.cli.calls import ask, gather
from meshfleet.cli.output import Part, Styled, dim, err, out
from meshfleet.cli.parameters import UNSUCCESSFUL, AsJson, InFleet, text_or_stdin
from meshfleet.cli.text import one_line, short


def route(
    words: Annotated[list[str], typer.Argument(metavar="TASK", help="The task, or - for standard input.")],
    top: Annotated[int, typer.Option("--top", "-n", min=1, metavar="N", help="How many matches.")] = 5,
    fleet: InFleet = None,
    as_json: AsJson = False,
) -> None:
    """Rank the registered agents for a task, and say why each fits."""
    reply = ask("route_work", description=text_or_stdin(" ".join(words)), top_n=top, fleet_id=fleet)
    if as_json:
        out.json(reply)
    elif reply["matches"]:
        rows: list[list[Part]] = [
            [
                # Only a spawned agent has a status, and an id that can be shortened.
                dim(short(match["agent_id"]) if "status" in match else match["agent_id"]),
                match["role"],
                f"{match['weight']:.2f}",
                views.state(match.get("status") or ("running" if match["running"] else "ended")),
                "; ".join(match["why"]),
            ]
            for match in reply["matches"]
        ]
        out.table(("ID", "ROLE", "WEIGHT", "STATUS", "WHY"), rows)
    else:
        err.line("No registered agent fits. Spawning a persona registers one, as does register_capability.")
    if not reply["matches"]:
        raise typer.Exit(UNSUCCESSFUL)


def agents(as_json: AsJson = False) -> None:
    """List the personas that a fleet's `agent` field can name."""
    reply = gather("list_agents", "agents")
    if as_json:
        return out.json(reply)
    rows: list[list[Part]] = [[one["name"], one["runtime"], one["description"]] for one in reply["agents"]]
    rows += (
        [name, runtime, dim("built in")] for runtime, names in reply["built_in"].items() for name in names
    )
    out.table(("NAME", "RUNTIME", "DESCRIPTION"), rows)
    for path, why in reply.get("unreadable", {}).items():
        err.line(Styled("Unreadable: ", "yellow"), one_line(f"{path}: {why}"))
    if more := reply.get("more_unreadable"):
        err.line(f"{more} more files are unreadable.")
    return None
