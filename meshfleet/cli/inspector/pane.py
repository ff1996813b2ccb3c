"""A box of wrapped text, which is never read as markup and is made `printable` on its way in."""

import functools
from collections.abc import Iterable

from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style
from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from meshfleet.cli.text import printable

KEPT_LINES = 2000

Paragraph = tuple[str, str]  # its text, and a Rich style


@functools.lru_cache(maxsize=KEPT_LINES)
def _wrap_short(line: str, width: int) -> list[str]:
    return wrap(line, width)


def wrap(line: str, width: int) -> list[str]:
    """Break after spaces where there are any. Rich's own wrapping is too slow for a flood of output."""
    line = printable(line).expandtabs(4)
    pieces, start = [], 0
    while start < len(line):
        piece = line[start : start + width]
        while (excess := cell_len(piece) - width) > 0:
            piece = piece[: -((excess + 1) // 2)]  # a character is two cells wide at most
        if start + len(piece) < len(line):
            piece = piece[: piece.rfind(" ") + 1] or piece
        pieces.append(piece)
        start += len(piece)
    return pieces or [""]


class Pane(ScrollView, can_focus=True):
    """One that `follows` stays at its end, and holds still while the user has scrolled away from there."""

    def __init__(self, title: str, *, follows: bool) -> None:
        super().__init__(id=title.lower())
        self.border_title = title
        self.lines: list[Paragraph] = []
        self._follows = follows
        self._paragraphs: list[Paragraph] = []
        self._held_back = False
        self._note = ""

    def show(self, paragraphs: Iterable[Paragraph], note: str = "") -> None:
        self._note = note
        if self._paragraphs != (paragraphs := list(paragraphs)):
            self._paragraphs = paragraphs
            self._held_back = self._follows and self.scroll_y < self.max_scroll_y
            if self._held_back:
                self.border_subtitle = "paused: there is more at the end"
            else:
                self._lay_out()

    def reset(self) -> None:
        self._paragraphs, self._note = [], ""
        self._lay_out()

    def on_resize(self) -> None:
        self._lay_out()

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        if self._held_back and new_value >= self.max_scroll_y:
            self.call_later(self._lay_out)  # scrolling from inside a scroll crashes Textual's animator

    def _lay_out(self) -> None:
        self._held_back, self.border_subtitle = False, self._note
        width = max(2, self.scrollable_content_region.width)
        backwards: list[Paragraph] = []
        for text, style in reversed(self._paragraphs):
            for line in reversed(text.replace("\r\n", "\n").rsplit("\n", KEPT_LINES)):
                if len(backwards) < KEPT_LINES:
                    pieces = _wrap_short(line, width) if len(line) < 1000 else wrap(line, width)
                    backwards += [(piece, style) for piece in reversed(pieces)]
        self.lines = backwards[:KEPT_LINES][::-1]
        self.virtual_size = Size(width, len(self.lines))
        if self._follows:
            # Forced, because the scrollbar that would allow it comes only with the next layout.
            self.scroll_end(animate=False, immediate=True, force=True, x_axis=False)
        self.refresh()

    def render_line(self, y: int) -> Strip:
        index = self.scroll_offset.y + y
        text, style = self.lines[index] if index < len(self.lines) else ("", "")
        line = Strip([Segment(text, self.rich_style + Style.parse(style))])
        return line.adjust_cell_length(self.size.width, self.rich_style)
