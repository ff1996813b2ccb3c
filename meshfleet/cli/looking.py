"""`ls`, `status`, `events` and `metrics`."""

import os
from typing import Annotated, Literal

import typer

from meshfleet.cli import views
from meshfleet.cli.calls import Json, ask, find_fleet_id, gather, usual_fleet
from meshfleet.cli.output import Part, Styled, bold, dim, err, out
from meshfleet.cli.parameters import AnyFleet, AsJson, Follow, UsualFleet, duration_option
from meshfleet.cli.text import clock, duration, json_text, now_ms, one_line, plural, short
from meshfleet.model.wire import LONGEST_WAIT_MS


def ls(
    status: Annotated[
        Literal["running", "complete", "failed", "interrupted", "cancelled"] | None,
        typer.Option(help="Only fleets in this state."),
    ] = None,
    here: Annotated[bool, typer.Option("--here", help="Only fleets of this directory.")] = False,
    limit: Annotated[int, typer.Option("--limit", "-n", min=0, metavar="N", help="How many. 0 is all.")] = 20,
    as_json: AsJson = False,
) -> None:
    """List fleets, newest first."""
    fleets: list[Json] = []
    cursor = None
    while True:
        wanted = limit - len(fleets) if limit else 1000
        page = ask("list_fleets", status=status, cwd="." if here else None, limit=wanted, cursor=cursor)
        fleets += page["fleets"]
        if not (cursor := page.get("next_cursor")) or len(fleets) == limit:
            break
    if as_json:
        return out.json({**page, "fleets": fleets})
    if not fleets:
        return err.line(
            "No fleets match." if status or here else "No fleets yet. Start one: meshfleet run FILE"
        )
    heads = ("ID", "NAME", "STATUS", "AGE", "TIME", "DONE", "TOKENS", "COST", "DIRECTORY")
    out.table(heads, [_fleet_row(fleet) for fleet in fleets])
    if cursor and out.is_terminal:
        err.line(dim("There are older ones: meshfleet ls -n 0"))
    return None


def _fleet_row(fleet: Json) -> list[Part]:
    return [
        dim(short(fleet["id"])),
        fleet.get("name", ""),
        views.state(fleet["status"]),
        duration(now_ms() - fleet["created_at"]),
        views.elapsed(fleet),
        f"{fleet['agents_complete']}/{fleet['agent_count']}",
        views.tokens(fleet),
        views.cost(fleet),
        dim(_familiar(fleet.get("cwd", ""))),
    ]


def _familiar(path: str) -> str:
    user = os.path.expanduser("~")
    return "~" + path.removeprefix(user) if out.is_terminal and f"{path}/".startswith(f"{user}/") else path


def status(fleet: UsualFleet = None, as_json: AsJson = False) -> None:
    """Show a fleet and each of its agents."""
    state = gather("fleet_status", "agents", fleet_id=usual_fleet(fleet))
    if as_json:
        return out.json(state)
    agents = {agent["id"]: agent for agent in state["agents"]}
    out.line(*views.fleet_line(state["fleet"], state["counts"]))
    out.line()
    return out.table(views.AGENT_HEADS, [views.agent_row(agent, agents) for agent in agents.values()])


def events(
    fleet: AnyFleet = None,
    follow: Follow = False,
    limit: Annotated[
        int, typer.Option("--limit", "-n", min=0, metavar="N", help="How many past events. 0 is all.")
    ] = 50,
    as_json: AsJson = False,
) -> None:
    """Print the latest events, of all fleets or of one."""
    fleet_id = fleet and find_fleet_id(fleet)
    cursor = _cursor_before(fleet_id, limit) if limit else 0
    wait_ms = 0
    while True:
        reply = ask("read_events", fleet_id=fleet_id, cursor=cursor, wait_ms=wait_ms)
        for event in reply["events"]:
            if as_json:
                out.json(event, compact=True)
            else:
                out.line(*_event_line(event, with_fleet=not fleet))
        if not (follow or reply.get("more")):
            return
        cursor, wait_ms = reply["cursor"], LONGEST_WAIT_MS if follow else 0


def _cursor_before(fleet_id: str | None, count: int) -> int:
    """Where the last `count` events begin. One reply holds a few hundred; past that, look further back."""
    latest = ask("read_events", fleet_id=fleet_id, limit=count)
    numbers = [event["seq"] for event in latest["events"]]
    cursor, stride = (numbers[0] - 1 if numbers else 0), count
    while cursor and len(numbers) < count:
        earlier: list[int] = []
        reply: Json = {"cursor": (start := max(0, cursor - stride)), "more": True}
        while reply.get("more") and reply["cursor"] < cursor:
            reply = ask("read_events", fleet_id=fleet_id, cursor=reply["cursor"])
            earlier += (event["seq"] for event in reply["events"] if event["seq"] <= cursor)
        numbers, cursor, stride = earlier + numbers, start, stride * 4
    return int(numbers[-count:][0] - 1) if numbers else 0


def _event_line(event: Json, *, with_fleet: bool) -> list[Part]:
    name, fleet_id = event["event"], event.get("fleet_id", "")
    trouble = any(word in name for word in ("failed", "interrupted", "missed"))
    style = "red" if trouble else "yellow" if "retry" in name else "green" if "completed" in name else None
    details = (
        f"{key.removesuffix('_id')}={_detail(key, value)}"
        for key, value in event.items()
        if key not in ("event", "timestamp", "seq", "fleet_id")
    )
    place = f" {short(fleet_id) or '-':8}" if with_fleet else ""
    return [dim(f"{clock(event['timestamp'])}{place} "), Styled(name, style), *(f" {one}" for one in details)]


def _detail(key: str, value: object) -> str:
    if isinstance(value, str) and key.endswith("_id"):
        return short(value)
    return one_line(value) if isinstance(value, str) and value.isidentifier() else json_text(value)


def metrics(
    fleet: AnyFleet = None,
    since: Annotated[
        int | None, duration_option(help="Only fleets started in this time, such as 7d.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show success rates, durations, tokens and cost."""
    reply = ask("get_metrics", fleet_id=fleet, since=None if since is None else max(0, now_ms() - since))
    if as_json:
        return out.json(reply)
    total, runtimes = reply["total"], reply["runtimes"]
    if not total["agents"]:
        return err.line("No agents to count.")
    out.line(bold(plural(sum(reply["fleets"].values()), "fleet")), f": {views.tally(reply['fleets'])}")
    out.line(bold(plural(total["agents"], "agent")), f": {views.tally(total['counts'])}\n")
    groups = [*runtimes.items(), *([("all", total)] if len(runtimes) > 1 else [])]
    heads = ("RUNTIME", "AGENTS", "SUCCESS", "RETRIES", "MEDIAN", "P95", "LONGEST", "TOKENS", "COST")
    out.table(heads, [_metrics_row(name, group) for name, group in groups])
    if unknown := total["unknown_cost_agents"]:
        err.line(
            dim(f"The cost leaves out {plural(unknown, 'agent')} whose CLI reported tokens and no cost.")
        )
    return None


def _metrics_row(name: str, group: Json) -> list[Part]:
    return [
        name,
        f"{group['agents']:,}",
        f"{group['success_rate']:.1%}" if "success_rate" in group else "",
        f"{group['retries']:,}",
        *(duration(group[key]) if key in group else "" for key in ("p50_ms", "p95_ms", "max_ms")),
        views.tokens(group),
        views.cost(group),
    ]
