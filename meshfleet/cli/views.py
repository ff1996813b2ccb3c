"""How fleets, agents and messages look."""

import re
from collections.abc import Mapping

from meshfleet.cli.calls import Json, in_commands
from meshfleet.cli.output import Part, Styled, bold, dim
from meshfleet.cli.parameters import label
from meshfleet.cli.text import amount, dollars, duration, gist, now_ms, one_line, short

ACTIVE = ("pending", "running")
AGENT_HEADS = ("ID", "AGENT", "STATUS", "TRY", "TIME", "TOKENS", "COST", "DETAIL")

_STYLES = {
    "complete": "green",
    "running": "cyan",
    "pending": "dim",
    "failed": "red",
    "interrupted": "magenta",
    "cancelled": "yellow",
    "skipped": "dim",
}


def state(status: str) -> Styled:
    return Styled(status, _STYLES.get(status))


def tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{counts[status]:,} {status}" for status in _STYLES if counts.get(status))


def tokens(record: Json) -> str:
    usage = record.get("usage", {})
    count = sum(usage.get(kind, 0) for kind in ("input_tokens", "output_tokens", "cached_tokens"))
    return amount(count) if count else ""


def cost(record: Json) -> str:
    return dollars(record.get("usage", {}).get("cost_usd"))


def elapsed(record: Json) -> str:
    start = record.get("started_at") or record.get("created_at")
    end = now_ms() if record["status"] in ACTIVE else record.get("completed_at")
    return duration(end - start) if start and end else ""


def error_of(agent: Json) -> str:
    """After `exit_code` comes the agent's own stderr, which stays as it is."""
    error = agent.get("error", "")
    return str(error) if agent.get("reason") == "exit_code" else in_commands(error)


def fleet_title(fleet: Json) -> list[Part]:
    name = fleet.get("name")
    return [bold(one_line(name)), dim(f" {short(fleet['id'])}")] if name else [bold(short(fleet["id"]))]


def fleet_line(fleet: Json, counts: Mapping[str, int]) -> list[Part]:
    used = tokens(fleet)
    reason = "" if fleet.get("reason") in (None, fleet["status"]) else f"stopped by {fleet['reason']}"
    facts = filter(None, (reason, tally(counts), elapsed(fleet), used and f"{used} tokens", cost(fleet)))
    return [*fleet_title(fleet), "  ", state(fleet["status"]), "  ", " · ".join(facts)]


def agent_row(agent: Json, agents: Mapping[str, Json]) -> list[Part]:
    attempt = agent.get("attempt", 0)
    return [
        dim(short(agent["id"])),
        label(agent),
        state(agent["status"]),
        f"{attempt}/{agent.get('max_attempts', 1)}" if attempt > 1 or agent.get("next_try_at") else "",
        elapsed(agent),
        tokens(agent),
        cost(agent),
        _detail(agent, agents),
    ]


def _detail(agent: Json, agents: Mapping[str, Json]) -> Part:
    if agent["status"] == "running":
        return ""
    if agent["status"] != "pending":
        # The table has the attempts already, and little room.
        cause = re.sub(r"^Permanent failure after \d+ attempt\(s\)\. Last error: ", "", error_of(agent))
        return gist(cause) or agent.get("diffstat") or dim(agent.get("output", ""))
    if again_at := agent.get("next_try_at"):
        return Styled(
            f"retry in {duration(again_at - now_ms())} ({agent.get('reason', 'restart')})", "yellow"
        )
    needed = (agents[other] for other in agent.get("depends_on", ()) if other in agents)
    unmet = [label(other) for other in needed if other["status"] != "complete"]
    return dim(f"waits for {', '.join(unmet)}" if unmet else "queued")


def quoted(payload: str) -> str:
    """Indented, so that an agent's words cannot pass for Meshfleet's."""
    return "\n".join(f"  │ {line}" for line in payload.splitlines())
