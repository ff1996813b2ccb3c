"""The inspector's screen and keys."""

import asyncio
import functools
import os
from collections.abc import Awaitable, Mapping

from textual import on, work
from textual.app import App, ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal, Vertical
from textual.content import Content
from textual.widgets import Footer

from meshfleet.cli.calls import in_commands
from meshfleet.cli.inspector import looks
from meshfleet.cli.inspector.board import Board
from meshfleet.cli.inspector.dialogs import Compose, Confirm
from meshfleet.cli.inspector.feeds import Mail, tail
from meshfleet.cli.inspector.link import Link
from meshfleet.cli.inspector.pane import Pane
from meshfleet.cli.inspector.tree import FleetTree, Row
from meshfleet.cli.text import amount, one_line, printable
from meshfleet.model.errors import MeshError, Unavailable
from meshfleet.model.mail import ORCHESTRATOR
from meshfleet.model.records import now, preview
from meshfleet.model.states import ACTIVE

SETTLE_SECONDS = 0.04  # rows that a held key passes over are not worth a request
NO_FLEETS = "No fleets yet. One that you start, with `meshfleet run` or from your editor, appears here."


class Inspector(App[MeshError | None]):
    """It ends with the error that kept it from following the daemon, if there was one."""

    CSS_PATH = "app.tcss"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS = [
        Binding("c", "cancel", "Cancel"),
        Binding("r", "resume", "Resume"),
        Binding("m", "message", "Message"),
        Binding("f", "filter", "Filter"),
        Binding("e", "stderr", "Stderr"),
        Binding("a", "earlier", "Earlier"),
        Binding("z", "zoom", "Zoom"),
        Binding("q", "quit", "Quit"),
        Binding("ctrl+c", "quit", show=False, priority=True),
    ]

    def __init__(self, fleet_id: str | None, env: Mapping[str, str] = os.environ) -> None:
        super().__init__()
        self.register_theme(looks.THEME)
        self.theme = looks.THEME.name
        self.animation_level = "none"
        self.link = Link(env, self._show_reach)
        self.board = Board(self.link, fleet_id, lambda: self.fleets.rebuild())
        self.fleets = FleetTree(self.board, lambda branch: self._update_board(self.board.unfold(branch)))
        self.output = Pane("Output", follows=True)
        self.details = Pane("Details", follows=False)
        self.mail = Pane("Mail", follows=True)
        self._letters = Mail("")
        self._chosen_id: str | None = None
        self._stream = "output"
        self._earlier_run: int | None = None
        self._following: tuple[object, object] = (None, None)

    def compose(self) -> ComposeResult:
        yield self.fleets
        with Horizontal(id="panes"):
            yield self.output
            with Vertical(id="side"):
                yield self.details
                yield self.mail
        yield Footer()

    def on_mount(self) -> None:
        self.fleets.border_title = "Meshfleet"
        self._clock = self.set_interval(1, self._tick, pause=True)
        self._update_board(self.board.follow())

    def on_unmount(self) -> None:
        self.link.close()

    @work
    async def _update_board(self, update: Awaitable[None]) -> None:
        try:
            await update
        except MeshError as error:
            self.exit(error)

    def _show_reach(self, error: Unavailable | None) -> None:
        if self.fleets.has_class("away") != bool(error):
            self.fleets.set_class(bool(error), "away")
            self.fleets.border_title = (
                "Meshfleet · the daemon is away; waiting for it" if error else "Meshfleet"
            )

    def _tick(self) -> None:
        self.fleets.refresh()
        self._show_details()

    @on(FleetTree.Changed)
    def _show_chosen(self) -> None:
        running = any(branch.fleet.status == "running" for branch in self.board.branches.values())
        self._clock.resume() if running else self._clock.pause()
        row = self.fleets.chosen
        if (row and row.id) != self._chosen_id:
            self._chosen_id, self._earlier_run = row and row.id, None
            for pane in (self.output, self.details, self.mail):
                pane.reset()
        if row and row.branch.fleet.id != self._letters.fleet_id:
            self._letters = Mail(row.branch.fleet.id)
            self._follow_mail()
        self._show_output(row)
        self._show_details()
        self._show_mail()

    def _show_details(self) -> None:
        if (row := self.fleets.chosen) and row.agent:
            self.details.show(looks.describe_agent(row.branch, row.agent, self.board.label, now()))
        elif row:
            self.details.show(looks.describe_fleet(row.branch))

    def _show_mail(self) -> None:
        if row := self.fleets.chosen:
            self.mail.show(looks.letters(self._letters.of(row.address), self.board.label))

    def _show_output(self, row: Row | None) -> None:
        agent = row and row.agent
        # A retry, a new turn and an end each move the output elsewhere, so each starts the reading afresh.
        source = agent and (agent.id, agent.turn, self._earlier_run or agent.run, self._stream)
        if (wanted := (source, agent and agent.status)) != self._following:
            if source != self._following[0]:
                self.output.reset()
            self._following = wanted
            self.workers.cancel_group(self, "output")
            if row and agent:
                which = f" · run {self._earlier_run or agent.run} of {agent.run}" if agent.run > 1 else ""
                self.output.border_title = Content(f"{self._stream.title()} of {row.label}{which}")
                self._follow_output(agent.id)
        if not agent:
            self.output.border_title = "Results"
            if row is None:
                self.output.show([(NO_FLEETS, looks.GREY)])
            elif row.branch.unfolded:
                self.output.show(looks.results(row.branch))
            else:
                self.output.show([("Enter unfolds this fleet.", looks.GREY)])

    @work(group="output")
    async def _follow_output(self, agent_id: str) -> None:
        await asyncio.sleep(SETTLE_SECONDS)
        try:
            async for text, size, cut in tail(
                self.link, agent_id, stream=self._stream, run=self._earlier_run
            ):
                note = f"the end of {amount(size)}B" if cut else ""
                self.output.show([(text.removesuffix("\n"), "")], note)
        except MeshError as error:
            self.output.show([(str(error), looks.RED)])

    @work(group="mail", exclusive=True)
    async def _follow_mail(self) -> None:
        await asyncio.sleep(SETTLE_SECONDS)
        try:
            await self._letters.follow(self.link, self._show_mail)
        except MeshError as error:
            self.mail.show([(str(error), looks.RED)])

    def action_filter(self) -> None:
        self.fleets.next_filter()

    def action_stderr(self) -> None:
        self._stream = "stderr" if self._stream == "output" else "output"
        self._show_output(self.fleets.chosen)

    def action_earlier(self) -> None:
        if (row := self.fleets.chosen) and row.agent and row.agent.run > 1:
            self._earlier_run = (self._earlier_run or row.agent.run) - 1 or None
            self._show_output(row)

    def action_zoom(self) -> None:
        if self.screen.maximized:
            self.screen.minimize()
        elif self.focused:
            self.screen.maximize(self.focused, container=False)

    def action_cancel(self) -> None:
        if row := self.fleets.chosen:
            target = {"fleet_id": row.branch.fleet.id, "agent_id": row.agent and row.agent.id}
            self._confirm(f"Cancel {row.label}, and all that it spawned?", "cancel_fleet", **target)

    def action_resume(self) -> None:
        if not (row := self.fleets.chosen):
            return
        name, counts = looks.fleet_label(row.branch), row.branch.counts
        if left := sum(count for status, count in counts.items() if status not in {*ACTIVE, "complete"}):
            question = f"Resume {name}? {left} of its agents will run again."
            self._confirm(question, "resume_fleet", fleet_id=row.branch.fleet.id)
        else:
            self.notify(f"Nothing to resume: each agent of {name} is complete or active.", markup=False)

    def _confirm(self, question: str, operation: str, **arguments: object) -> None:
        self.push_screen(Confirm(question, lambda: self._act(operation, **arguments)))

    @work
    async def _act(self, operation: str, **arguments: object) -> None:
        try:
            await self.link.act(operation, **arguments)
        except MeshError as error:
            self.notify(printable(in_commands(str(error))), severity="error", timeout=10, markup=False)

    def action_message(self) -> None:
        if not (row := self.fleets.chosen):
            return
        to, kind, answers = row.address, "handoff", None
        heading = f"Message {row.label}" if row.agent else f"Message every agent of {row.label}"
        talk = [m for m in self._letters.of(to) if {m.from_agent_id, m.to_agent_id} == {to, ORCHESTRATOR}]
        if talk and talk[-1].from_agent_id == to and talk[-1].type in ("question", "request_help"):
            heading = f"Answer {row.label}: {one_line(preview(talk[-1].payload))}"
            kind, answers = "result", talk[-1].id
        if row.agent and row.agent.status not in ACTIVE:
            heading += "\nIt has ended, and reads this only if it runs again."
        mail = {"fleet_id": row.branch.fleet.id, "to_agent_id": to, "type": kind, "correlation_id": answers}
        send = functools.partial(self.link.act, "send_message", **mail)
        self.push_screen(Compose(heading, lambda text: send(payload=text)))
