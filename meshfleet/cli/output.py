"""The two output streams. Results go to `out` and remarks to `err`; only a terminal gets colour."""

import io
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

from meshfleet.cli.text import json_text, one_line, printable

CLOSED_PIPE = 141  # what a shell reports for SIGPIPE
NARROWEST_COLUMN = 12
GAP = "  "

_SGR = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "magenta": 35, "cyan": 36}


class Styled(NamedTuple):
    text: str
    style: str | None = None


Part = str | Styled


def dim(text: str) -> Styled:
    return Styled(text, "dim")


def bold(text: str) -> Styled:
    return Styled(text, "bold")


def _styled(part: Part) -> Styled:
    return Styled(part) if isinstance(part, str) else part


class Stream:
    """All text passes through `printable` here, so no command can forget that. `exact` is the exception."""

    def __init__(self, descriptor: int, name: str) -> None:
        self._descriptor, self._name = descriptor, name
        self.is_terminal = os.isatty(descriptor)
        self.is_smart = self.is_terminal and os.environ.get("TERM") != "dumb"
        self._colours = self.is_smart and not os.environ.get("NO_COLOR")
        self._mid_line = False

    @property
    def size(self) -> os.terminal_size:
        size = os.get_terminal_size(self._descriptor)
        return os.terminal_size((size.columns or 80, size.lines or 24))

    def paint(self, *parts: Part) -> str:
        return "".join(
            f"\x1b[{_SGR[style]}m{printable(text)}\x1b[0m" if style and self._colours else printable(text)
            for text, style in map(_styled, parts)
        )

    def line(self, *parts: Part) -> None:
        self.end_line()
        self._write(self.paint(*parts) + "\n")

    def exact(self, text: str) -> None:
        """An agent's output: unchanged for a file or a pipe, and harmless for a terminal."""
        self._write(printable(text) if self.is_terminal else text)

    def prefixed(self, painted: str, text: str) -> None:
        """Output with something before each line. A line may come in several pieces."""
        body = (printable(text) if self.is_terminal else text).removesuffix("\n")
        start, end = "" if self._mid_line else painted, "\n" if text.endswith("\n") else ""
        self._write(start + body.replace("\n", f"\n{painted}") + end)

    def end_line(self) -> None:
        if self._mid_line:
            self._write("\n")

    def json(self, value: object, *, compact: bool = False) -> None:
        self._write(json_text(value, 2 if self.is_terminal and not compact else None) + "\n")

    def table(self, heads: Sequence[str], rows: Sequence[Sequence[Part]]) -> None:
        self.end_line()
        self._write("".join(f"{line}\n" for line in self.lay_out(heads, rows)))

    def lay_out(self, heads: Sequence[str], rows: Sequence[Sequence[Part]]) -> list[str]:
        """Aligned columns, cut to a terminal's width. There, a column with nothing in it is left out."""
        cells = [[Styled(one_line(text), style) for text, style in map(_styled, row)] for row in rows]
        columns = [
            # In a pipe every cell is filled, so that a field keeps its number.
            [dim(head), *(cell if cell.text or self.is_terminal else Styled("-") for cell in column)]
            for head, *column in zip(heads, *cells, strict=True)
            if not self.is_terminal or any(cell.text for cell in column)
        ]
        widths = [max(_width(cell.text) for cell in column) for column in columns]
        if self.is_terminal:
            _squeeze(widths, self.size.columns - len(GAP) * (len(widths) - 1))
        return [
            GAP.join(self._cell(cell, width) for cell, width in zip(row, widths, strict=True)).rstrip()
            for row in zip(*columns, strict=True)
        ]

    def _cell(self, cell: Styled, width: int) -> str:
        text = cell.text
        if _width(text) > width:
            from rich.cells import set_cell_size

            text = set_cell_size(text, width - 1) + "…"
        return (self.paint(Styled(text, cell.style)) if text else "") + " " * (width - _width(text))

    def _write(self, text: str) -> None:
        if not text:
            return
        self._mid_line = not text.endswith("\n")
        file = getattr(sys, self._name)
        try:
            file.write(text)
            file.flush()
        except BrokenPipeError:
            os._exit(CLOSED_PIPE)  # an ordinary exit would flush again, and complain


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def _squeeze(widths: list[int], room: int) -> None:
    """The last column holds prose, so it gives way first. Then the widest do."""
    if widths and sum(widths) > room:
        widths[-1] = max(min(widths[-1], NARROWEST_COLUMN), room - sum(widths[:-1]))
    while sum(widths) > room and max(widths) > 2:
        widths[widths.index(max(widths))] -= 1


def use_utf8() -> None:
    """Whatever the locale, a result is written as the agent wrote it."""
    for file in (sys.stdout, sys.stderr):
        if isinstance(file, io.TextIOWrapper):
            file.reconfigure(encoding="utf-8", errors="backslashreplace")


out = Stream(1, "stdout")
err = Stream(2, "stderr")
