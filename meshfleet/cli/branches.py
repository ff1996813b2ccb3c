"""`diff` and `merge`: the work of agents that had worktrees."""

from collections.abc import Iterable
from typing import Annotated

import typer

from meshfleet.cli.calls import call, find_fleet_id, gather, in_commands, pages, usual_fleet
from meshfleet.cli.output import Styled, bold, dim, err, out
from meshfleet.cli.parameters import UNSUCCESSFUL, AsJson, DryRun, Fleet, SomeAgents, UsualFleet, label
from meshfleet.cli.text import one_line

PAGE_BYTES = 2**23

_STYLES = (
    (("diff --git", "+++ ", "--- "), "bold"),
    (("# ",), "yellow"),
    (("@@",), "cyan"),
    (("+",), "green"),
    (("-",), "red"),
)


def diff(
    fleet: UsualFleet = None,
    agents: SomeAgents = None,
    stat: Annotated[
        bool, typer.Option("--stat", help="Only each branch and the size of its change.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show what each agent changed in its worktree."""
    fleet_id = find_fleet_id(usual_fleet(fleet))
    if stat:
        return _print_stats(fleet_id, agents or None, as_json=as_json)
    chosen: Iterable[str | None] = agents or (None,)
    pieces = (
        page["diff"]
        for agent in chosen
        for page in pages("diff_fleet", fleet_id=fleet_id, agent_id=agent, limit=PAGE_BYTES)
    )
    if as_json:
        return out.json({"fleet_id": fleet_id, "diff": "".join(pieces)})
    if not out.is_terminal:
        for piece in pieces:
            out.exact(piece)
        return None
    return _print_coloured("".join(pieces).split("\n")[:-1])


def _print_coloured(lines: Iterable[str]) -> None:
    line = None
    for line in lines:
        out.line(Styled(line, next((style for starts, style in _STYLES if line.startswith(starts)), None)))
    if line is None:
        err.line("No changes. An agent's work is committed when it ends.")


def _print_stats(fleet_id: str, agents: list[str] | None, *, as_json: bool) -> None:
    results = gather("collect_results", "results", fleet_id=fleet_id, agent_ids=agents)["results"]
    fields = ("agent_id", "role", "name", "status", "branch", "diffstat")
    branches = [{name: one[name] for name in fields if name in one} for one in results if "branch" in one]
    if as_json:
        out.json({"fleet_id": fleet_id, "branches": branches})
    elif branches:
        rows = [[label(one), one["branch"], one.get("diffstat") or "no changes"] for one in branches]
        out.table(("AGENT", "BRANCH", "CHANGES"), rows)
    else:
        err.line("No agent had a worktree.")


def merge(
    fleet: Fleet,
    agents: SomeAgents = None,
    dry_run: DryRun = False,
    markers: Annotated[bool, typer.Option("--markers", help="Write conflicts into the files.")] = False,
    again: Annotated[bool, typer.Option("--again", help="Redo a merge that you undid.")] = False,
    as_json: AsJson = False,
) -> None:
    """Apply agents' branches to your checkout, as uncommitted changes.

    By default it takes every agent that completed. A conflict is named, and changes nothing.
    """
    reply = call(
        "merge_fleet", fleet_id=fleet, agent_ids=agents or None, dry_run=dry_run, markers=markers, again=again
    )
    if as_json:
        out.json(reply)
    else:
        if reply["merged"]:
            out.line("Would merge " if dry_run else "Merged ", bold(one_line(", ".join(reply["merged"]))))
        for file in reply.get("files", ()):
            out.line(f"  {one_line(file)}")
        if reply.get("diffstat"):
            out.line(dim(f"  {reply['diffstat']}"))
        for conflict in reply.get("conflicts", ()):
            files = one_line(", ".join(conflict["files"]))
            out.line(Styled("Conflict ", "red"), bold(one_line(conflict["agent"])), f": {files}")
        out.line(in_commands(reply["message"]))
    if not reply["ok"]:
        raise typer.Exit(UNSUCCESSFUL)
