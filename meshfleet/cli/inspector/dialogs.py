"""Asking before something is done."""

from collections.abc import Awaitable, Callable

from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import Input, Label

from meshfleet.cli.calls import in_commands
from meshfleet.cli.text import printable
from meshfleet.model.errors import MeshError


class Dialog(ModalScreen[None]):
    BINDINGS = [Binding("escape", "close")]

    def action_close(self) -> None:
        if self.is_active:  # two keys, or a key and a reply, may both close it
            self.dismiss()


class Confirm(Dialog):
    BINDINGS = [Binding("y", "agree"), Binding("n,q", "close")]

    def __init__(self, question: str, act: Callable[[], object]) -> None:
        super().__init__()
        self._question = question
        self._act = act

    def action_agree(self) -> None:
        if self.is_active:
            self._act()
            self.dismiss()

    def compose(self) -> ComposeResult:
        with Vertical() as box:
            box.border_subtitle = "y yes · n no"
            yield Label(self._question, markup=False)


class Compose(Dialog):
    """It stays open until `send` has succeeded, so that an error loses no text."""

    def __init__(self, heading: str, send: Callable[[str], Awaitable[None]]) -> None:
        super().__init__()
        self._heading = heading
        self._send = send

    def compose(self) -> ComposeResult:
        with Vertical() as box:
            box.border_subtitle = "enter send · esc close"
            yield Label(self._heading, markup=False)
            yield Input(compact=True)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        if event.value.strip() and not self.has_class("sending"):
            self.add_class("sending")
            self.run_worker(self._submit(event.value))

    async def _submit(self, text: str) -> None:
        try:
            await self._send(text)
        except MeshError as error:
            self.query_one(Label).update(f"{self._heading}\n{printable(in_commands(str(error)))}")
            self.remove_class("sending")
        else:
            self.action_close()
