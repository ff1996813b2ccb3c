"""The supervision tree, as a table. Only the rows on the screen are ever drawn."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style
from textual import events
from textual.binding import Binding
from textual.geometry import Region, Size, Spacing
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from meshfleet.cli.inspector import looks
from meshfleet.cli.inspector.board import Board, Branch
from meshfleet.cli.inspector.looks import GREY, ticking
from meshfleet.cli.inspector.pane import Paragraph
from meshfleet.cli.text import dollars, one_line
from meshfleet.model.mail import EVERYONE
from meshfleet.model.records import AgentView, now

FIGURES = "{:>7} {:>6} {:>7}  "
STATE_WIDTH = 15
FILTERS: dict[str, Callable[[AgentView], bool]] = {
    "all": lambda agent: True,
    "running or retrying": lambda agent: agent.status == "running" or bool(agent.next_try_at),
    "in trouble": lambda agent: agent.error is not None,
}


class Row(NamedTuple):
    branch: Branch
    agent: AgentView | None
    guides: str
    root: Branch  # whose life the timeline spans

    @property
    def id(self) -> str:
        return (self.agent or self.branch.fleet).id

    @property
    def address(self) -> str:
        return self.agent.id if self.agent else EVERYONE

    @property
    def label(self) -> str:
        return one_line(self.agent.label) if self.agent else looks.fleet_label(self.branch)


def rows_of(board: Board, wanted: Callable[[AgentView], bool]) -> list[Row]:
    """The newest tree comes first. An agent that spawned fleets is always shown, to lead to them."""
    spawned: dict[str | None, list[Branch]] = defaultdict(list)
    for branch in sorted(board.branches.values(), key=lambda branch: branch.fleet.created_at):
        nested = branch.fleet.parent_fleet_id in board.branches
        spawned[branch.fleet.parent_agent_id if nested else None].append(branch)

    def below(branch: Branch, indent: str, root: Branch) -> Iterator[Row]:
        agents = (
            [a for a in branch.agents.values() if wanted(a) or a.id in spawned] if branch.unfolded else []
        )
        for agent in agents:
            fork, stem = _guides(indent, last=agent is agents[-1])
            yield Row(branch, agent, fork, root)
            for child in spawned.get(agent.id, ()):
                fork, deeper = _guides(stem, last=child is spawned[agent.id][-1])
                yield Row(child, None, fork, root)
                yield from below(child, deeper, root)

    roots = reversed(spawned[None])
    return [row for root in roots for row in (Row(root, None, "", root), *below(root, "", root))]


def _guides(indent: str, *, last: bool) -> tuple[str, str]:
    return (indent + "└ ", indent + "  ") if last else (indent + "├ ", indent + "│ ")


class FleetTree(ScrollView, can_focus=True):
    BINDINGS = [
        Binding("up,k", "move(-1)", "Up", show=False),
        Binding("down,j", "move(1)", "Down", show=False),
        Binding("pageup", "page(-1)", "Page up", show=False),
        Binding("pagedown", "page(1)", "Page down", show=False),
        Binding("home,g", "move(-1_000_000_000)", "First", show=False),
        Binding("end,G", "move(1_000_000_000)", "Last", show=False),
        Binding("left,h", "fold(True)", "Fold", show=False),
        Binding("right,l", "fold(False)", "Unfold", show=False),
        Binding("enter,space", "fold(None)", "Fold or unfold", show=False),
    ]

    class Changed(Message):
        """The cursor has moved, or the rows have changed."""

    def __init__(self, board: Board, unfold: Callable[[Branch], object]) -> None:
        super().__init__(id="tree")
        self.rows: list[Row] = []
        self.filter = "all"
        self._board = board
        self._unfold = unfold
        self._cursor = 0
        self._longest_name = 0

    @property
    def chosen(self) -> Row | None:
        return self.rows[self._cursor] if self.rows else None

    def rebuild(self) -> None:
        """The cursor stays on its fleet or agent, and on its line of the screen."""
        chosen, before = self.chosen, self._cursor
        self.rows = rows_of(self._board, FILTERS[self.filter])
        places = {row.id: index for index, row in enumerate(self.rows)}
        self._cursor = places.get(chosen.id, places.get(chosen.branch.fleet.id, 0)) if chosen else 0
        names = (len(row.guides) + cell_len(row.agent.label if row.agent else row.label) for row in self.rows)
        self._longest_name = max(names, default=0)
        self.virtual_size = Size(0, len(self.rows) + 1)
        self.border_subtitle = "" if self.filter == "all" else f"only agents {self.filter}"
        if self._cursor != before:
            self.scroll_to(y=self.scroll_y + self._cursor - before, animate=False, force=True)
        self.refresh()
        self.post_message(self.Changed())

    def next_filter(self) -> None:
        names = list(FILTERS)
        self.filter = names[(names.index(self.filter) + 1) % len(names)]
        self.rebuild()

    def action_move(self, rows: int) -> None:
        self._cursor = max(0, min(self._cursor + rows, len(self.rows) - 1))
        line = Region(0, self._cursor + 1, 1, 1)
        self.scroll_to_region(line, spacing=Spacing(top=1), animate=False, immediate=True)
        self.refresh()
        self.post_message(self.Changed())

    def action_page(self, pages: int) -> None:
        self.action_move(pages * max(1, self.size.height - 2))

    def action_fold(self, fold: bool | None) -> None:
        if (row := self.chosen) and (fold or not row.agent):
            if fold or (fold is None and row.branch.unfolded):
                row.branch.unfolded = False
                self.rebuild()
            else:
                self._unfold(row.branch)

    def on_resize(self) -> None:
        self.action_move(0)

    def on_click(self, event: events.Click) -> None:
        if (offset := event.get_content_offset(self)) and offset.y:
            self.action_move(self.scroll_offset.y + offset.y - 1 - self._cursor)
            if event.chain == 2:
                self.action_fold(None)

    def render_line(self, y: int) -> Strip:
        width, index = self.scrollable_content_region.width, self.scroll_offset.y + y - 1
        room = width - STATE_WIDTH - len(FIGURES.format("", "", ""))
        name_width = max(8, min(self._longest_name + 4, room * 3 // 5))
        style = self.rich_style
        cells: list[Paragraph] = []
        if y == 0:
            figures = FIGURES.format("ATTEMPT", "TIME", "COST")
            cells = [(f"{'':{name_width}}{'STATE':{STATE_WIDTH}}{figures}TIMELINE", GREY)]
        elif index < len(self.rows):
            cells = _cells(self.rows[index], name_width, max(1, room - name_width), now())
            if index == self._cursor:
                style += Style(bgcolor=looks.CURSOR, bold=True, reverse=self.app.no_color)
        runs = itertools.groupby(cells, key=lambda cell: cell[1])
        segments = [
            Segment("".join(text for text, _ in run), style + Style.parse(look)) for look, run in runs
        ]
        return Strip(segments).adjust_cell_length(width, style)


def _cells(row: Row, name_width: int, timeline_width: int, at: int) -> list[Paragraph]:
    branch, agent, fleet = row.branch, row.agent, row.branch.fleet
    if agent:
        name, (state, colour), began = row.label, looks.state(agent, at), agent.started_at
        tries = f"{agent.attempt}/{agent.max_attempts}" if agent.attempt else ""
        end = max(row.root.fleet.completed_at or at, fleet.completed_at or at)
        attempts, start = looks.attempts_of(branch, agent), row.root.fleet.created_at
        timeline = looks.timeline(attempts, start, end, timeline_width, backing_off=bool(agent.next_try_at))
    else:
        name = f"{'▾' if branch.unfolded else '▸'} {row.label}"
        (state, colour), began, tries = looks.marked(fleet.status, fleet.status), fleet.created_at, ""
        timeline = looks.progress(branch.counts, timeline_width)
    record = agent or fleet
    time = ticking((record.completed_at or at) - began) if began else ""
    figures = FIGURES.format(tries, time, dollars(record.usage.cost_usd) or "-")
    guides = row.guides[-(name_width // 2) :]
    room = name_width - len(guides) - 1
    name = set_cell_size(name, room) if cell_len(name) <= room else set_cell_size(name, room - 1) + "…"
    named = [(guides, GREY), (name + " ", "" if agent else "bold")]
    return [*named, (f"{state:{STATE_WIDTH}}", colour), (figures, ""), *timeline]
