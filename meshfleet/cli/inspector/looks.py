"""What the inspector says about fleets, agents and mail, and in which colours."""

import itertools
import time
from collections.abc import Callable, Iterator

import msgspec
from textual.theme import Theme

from meshfleet.cli.inspector.board import Attempt, Branch
from meshfleet.cli.inspector.pane import Paragraph
from meshfleet.cli.text import amount, clock, duration, one_line, short
from meshfleet.cli.views import error_of
from meshfleet.model.mail import EVERYONE, Message
from meshfleet.model.records import AgentView
from meshfleet.model.states import ACTIVE, Status

BLUE, GREEN, YELLOW, RED, PURPLE, GREY = "#7aa2f7", "#9ece6a", "#e0af68", "#f7768e", "#bb9af7", "#828bb0"
CURSOR = "#2f3a5c"
THEME = Theme(
    "meshfleet",
    primary=BLUE,
    accent=PURPLE,
    warning=YELLOW,
    error=RED,
    success=GREEN,
    foreground="#c8d0f0",
    background="#1a1b26",
    surface="#1a1b26",
    panel="#24283b",
    variables={"frame": "#414868", "muted": GREY},
)

# The marks differ in shape, so nothing depends on colour alone.
MARKS: dict[Status, Paragraph] = {
    "complete": ("✓", GREEN),
    "failed": ("✗", RED),
    "interrupted": ("!", PURPLE),
    "cancelled": ("■", YELLOW),
    "skipped": ("-", GREY),
    "running": ("●", BLUE),
    "pending": ("○", GREY),
}


def ticking(ms: int) -> str:
    """A duration in whole seconds, since it is redrawn once a second."""
    return duration(ms // 1000 * 1000).replace(".0s", "s")


def marked(status: Status, text: str) -> Paragraph:
    mark, colour = MARKS[status]
    return f"{mark} {text}", colour


def fleet_label(branch: Branch) -> str:
    return one_line(branch.fleet.name or f"fleet {short(branch.fleet.id)}")


def state(agent: AgentView, now: int) -> Paragraph:
    if agent.status == "pending" and (left := (agent.next_try_at or 0) - now) > 0:
        return f"↻ retry {ticking(left + 999)}", YELLOW
    return marked(agent.status, agent.status)


def _error(agent: AgentView) -> str:
    return error_of(msgspec.to_builtins(agent)) if agent.error else ""


def _listed(facts: dict[str, object]) -> Iterator[Paragraph]:
    return ((f"{name:8}{value}", GREY) for name, value in facts.items() if value)


def attempts_of(branch: Branch, agent: AgentView) -> list[Attempt]:
    """An imported agent has no events, and counts as one attempt."""
    if (attempts := branch.attempts.get(agent.id)) or not (agent.started_at and agent.completed_at):
        return attempts or []
    return [Attempt(agent.run, agent.turn, agent.started_at, agent.completed_at, agent.status, agent.reason)]


def timeline(
    attempts: list[Attempt], start: int, end: int, width: int, *, backing_off: bool
) -> list[Paragraph]:
    """One cell for each slice of the time from `start` to `end`. Dots join the attempts of a turn."""

    def cell(at: int | None) -> int:
        return min(max(((at or end) - start) * width // max(end - start, 1), 0), width - 1)

    cells = [(" ", "")] * width
    for attempt, following in itertools.zip_longest(attempts, attempts[1:]):
        first, last = cell(attempt.started_at), cell(attempt.ended_at)
        retried = following.turn == attempt.turn if following else backing_off
        cells[last:] = [("·", GREY) if retried else (" ", "")] * (width - last)
        mark, colour = MARKS[attempt.status]
        cells[first : last + 1] = [("━", colour)] * (last - first) + [(mark, colour)]
    return cells


def progress(counts: dict[Status, int], width: int) -> list[Paragraph]:
    """A bar that a fleet's agents share by state, and how many of them are complete."""
    total = sum(counts.values())
    figure = f" {counts.get('complete', 0)}/{total}"
    width, cells, seen = max(0, width - len(figure)), [], 0
    for status in sorted(counts, key=list(MARKS).index):
        before, seen = seen, seen + counts[status]
        length = seen * width // total - before * width // total
        cells.append((("□" if status in ACTIVE else "■") * length, MARKS[status][1]))
    return [*cells, (figure, GREY)]


def describe_agent(
    branch: Branch, agent: AgentView, label: Callable[[str], str], now: int
) -> Iterator[Paragraph]:
    for attempt in attempts_of(branch, agent):
        took = (duration if attempt.ended_at else ticking)((attempt.ended_at or now) - attempt.started_at)
        turn = f" turn {attempt.turn}" if agent.turn > 1 else ""
        yield marked(
            attempt.status, f"{clock(attempt.started_at)}{turn} {took} {attempt.reason or attempt.status}"
        )
    if agent.error:
        yield _error(agent), MARKS[agent.status][1]
    yield f"> {agent.prompt}", ""
    facts: dict[str, object] = {
        "needs": ", ".join(map(label, agent.depends_on)),
        "runtime": " ".join(filter(None, (agent.runtime, agent.runtime_model))),
        "persona": agent.agent_file,
        "tokens": agent.usage.tokens and amount(agent.usage.tokens),
        "refused": ", ".join(agent.refused_tools),
        "branch": agent.branch,
        "changes": agent.diffstat,
        "id": agent.id,
    }
    yield from _listed(facts)


def describe_fleet(branch: Branch) -> Iterator[Paragraph]:
    fleet = branch.fleet
    yield from (
        marked(status, f"{count} {status}") for status in MARKS if (count := branch.counts.get(status))
    )
    facts: dict[str, object] = {
        "stopped": fleet.reason,
        "started": time.strftime("%Y-%m-%d %H:%M", time.localtime(fleet.created_at / 1000)),
        "tokens": fleet.usage.tokens and amount(fleet.usage.tokens),
        "in": fleet.cwd,
        "id": fleet.id,
    }
    yield from _listed(facts)


def results(branch: Branch) -> Iterator[Paragraph]:
    """The start of what each agent came to, in the order in which they ended."""
    ended = (agent for agent in branch.agents.values() if agent.status not in ACTIVE)
    for agent in sorted(ended, key=lambda agent: agent.completed_at or 0):
        yield marked(agent.status, agent.label)
        if said := (_error(agent) or agent.output or "").strip():
            yield said, ""


def letters(messages: list[Message], label: Callable[[str], str]) -> Iterator[Paragraph]:
    for message in messages:
        to = "all" if message.to_agent_id == EVERYONE else label(message.to_agent_id)
        asks = message.type in ("question", "request_help", "alert")
        yield (
            one_line(f"{label(message.from_agent_id)} → {to} · {message.type}"),
            f"bold {YELLOW if asks else PURPLE}",
        )
        yield message.payload, ""
