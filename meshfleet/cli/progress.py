"""Following a fleet on standard error: a live table on a terminal, and a line for each change elsewhere."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterator

from meshfleet.cli import views
from meshfleet.cli.calls import Json, ask, find_fleet_id, gather
from meshfleet.cli.output import Part, Styled, bold, dim, err
from meshfleet.cli.parameters import label
from meshfleet.cli.text import clock, duration, gist, one_line, short

TICK_MS = 200
BREATH_SECONDS = 0.03  # lets a busy fleet's events gather, so that watching it costs the daemon little

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_URGENCY = {"running": 0, "failed": 1, "interrupted": 1, "pending": 2}  # who stays when the table is too tall
_CHANGES = {
    "agent_started": "running",
    "agent_completed": "complete",
    "agent_failed_permanent": "failed",
    "agent_interrupted_recovered": "interrupted",
    "agent_cancelled": "cancelled",
    "agent_skipped": "skipped",
}


class Roster:
    """A fleet and its agents, kept up to date by its events. Only the pages that changed are read again."""

    def __init__(self, fleet: str, *, from_start: bool = False) -> None:
        self.id = find_fleet_id(fleet)
        # The cursor comes first, so that no change falls between it and the agents.
        self._cursor = 0 if from_start else ask("read_events", fleet_id=self.id, limit=1)["cursor"]
        self.fleet: Json = {}
        self.agents: dict[str, Json] = {}
        self._positions: dict[str, int] = {}
        self._take(gather("fleet_status", "agents", fleet_id=self.id))

    @property
    def counts(self) -> dict[str, int]:
        return collections.Counter(agent["status"] for agent in self.agents.values())

    def update(self, wait_ms: int) -> list[Json]:
        """Wait for events, catch up with them, and return them."""
        events: list[Json] = []
        while True:
            reply = ask(
                "read_events", fleet_id=self.id, cursor=self._cursor, wait_ms=0 if events else wait_ms
            )
            self._cursor = reply["cursor"]
            events += (event for event in reply["events"] if event["event"] != "heartbeat")
            if not reply.get("more"):
                break
        end = len(self.agents)  # where an attached agent appears
        stale = {self._positions.get(event.get("agent_id", ""), end) for event in events}
        while stale:
            first = min(stale)
            page = ask("fleet_status", fleet_id=self.id, offset=first)
            self._take(page)
            after = page.get("next_offset")
            stale = {max(at, after) for at in stale if at >= min(after, end)} if after else set()
        # The fleet may have been read later than some agents, and its end must find them all ended.
        return events + self.update(0) if events and self.fleet["status"] != "running" else events

    def _take(self, page: Json) -> None:
        self.fleet = page["fleet"]
        for agent in page["agents"]:
            self._positions.setdefault(agent["id"], len(self._positions))
            self.agents[agent["id"]] = agent


def watch(
    roster: Roster, *, only: str | None = None, until: float | None = None, quiet: bool = False
) -> bool:
    """Follow the fleet, or `only` one agent, to its end. False if the monotonic time `until` came first."""
    live = err.is_smart and not quiet
    shown: set[str] = set()  # the daemon notes a delivery only after it has replied
    with _board(roster, only) if live else contextlib.nullcontext(lambda: None) as redraw:
        wait_ms = 0
        while True:
            for event in roster.update(wait_ms):
                wanted = not quiet and only in (None, event.get("agent_id"))
                if wanted and (parts := _describe(event, roster, routine=not live)):
                    err.line(dim(clock(event["timestamp"])), " ", *parts)
            if (roster.agents[only] if only else roster.fleet)["status"] not in views.ACTIVE:
                ended = True
            elif until is not None and time.monotonic() >= until:
                ended = False
            else:
                ended = None
            for question in ask("wait_fleet", fleet_id=roster.id, timeout_ms=0).get("questions", ()):
                if question["id"] not in shown:
                    shown.add(question["id"])
                    _show_question(question, roster)
            if ended is not None:
                return ended
            redraw()
            time.sleep(BREATH_SECONDS)
            wait_ms = TICK_MS


def _describe(event: Json, roster: Roster, *, routine: bool) -> list[Part]:
    agent = roster.agents.get(event.get("agent_id", ""))
    if agent is None:
        return []
    name = bold(one_line(label(agent)))
    if event["event"] == "agent_retry_scheduled":
        # The agent's record has the words only until its next attempt begins.
        why = gist(views.error_of(agent)) if agent.get("attempt") == event["from_attempt"] else ""
        retry = f" failed attempt {event['from_attempt']}, retrying in {duration(event['delay_ms'])}"
        return [name, Styled(retry, "yellow"), f": {why or event['last_error']}"]
    if routine and (status := _CHANGES.get(event["event"])):
        again = event.get("attempt", 1) > 1 and f"attempt {event['attempt']}"
        why = again or (event.get("reason") != status and event.get("reason")) or ""
        return [name, " ", views.state(status), f" ({why})" if why else ""]
    return []


def _show_question(question: Json, roster: Roster) -> None:
    sender = question["from_agent_id"]
    name = one_line(label(roster.agents[sender]) if sender in roster.agents else sender)
    err.line(dim(clock(question["timestamp"])), " ", bold(name), Styled(" asks:", "magenta"))
    err.line(views.quoted(question["payload"]))
    if sender in roster.agents:
        err.line(dim(f"  meshfleet send {short(sender)} --reply-to {question['id']} 'ANSWER'"))


@contextlib.contextmanager
def _board(roster: Roster, only: str | None) -> Iterator[Callable[[], None]]:
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    def redraw() -> None:
        spinner = Styled(_SPINNER[int(time.monotonic() * 1000 / TICK_MS) % len(_SPINNER)] + " ", "cyan")
        lines = [*_table(roster, only), err.paint(spinner, *views.fleet_line(roster.fleet, roster.counts))]
        live.update(Text.from_ansi("\n".join(lines), no_wrap=True, overflow="ellipsis"), refresh=True)

    # While it is live, Rich puts what is written to standard error above the table.
    console = Console(stderr=True, soft_wrap=True)
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        yield redraw


def _table(roster: Roster, only: str | None) -> list[str]:
    agents = [roster.agents[only]] if only else list(roster.agents.values())
    room = max(1, err.size.lines - 5)
    if hidden := max(0, len(agents) - room):
        agents = sorted(agents, key=lambda agent: _URGENCY.get(agent["status"], 3))[:room]
    lines = err.lay_out(views.AGENT_HEADS, [views.agent_row(agent, roster.agents) for agent in agents])
    return [*lines, err.paint(dim(f"… and {hidden:,} more"))] if hidden else lines
