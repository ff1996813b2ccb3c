"""Text for a terminal: agents' words made harmless, and numbers made short."""

import json
import re
import time

# Control characters but for tab and newline, marks that reorder text, and what UTF-8 cannot hold.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = re.compile("\x1b\\[[0-9;]*m")

SHORT_ID = 8


def printable(text: str) -> str:
    """`text` with nothing that a terminal would act on: colours are dropped, other controls spelt out.

    Markup is not escaped. Hand the result to Rich or Textual as plain text.
    """
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], _COLOURS.sub("", text).replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return " ".join(printable(text).split())


def gist(text: str) -> str:
    """The first line and the last, where a traceback names its cause."""
    lines = text.strip().splitlines()
    if len(lines) <= 2:
        return one_line(text)
    return one_line(f"{lines[0].removesuffix('Traceback (most recent call last):')} … {lines[-1]}")


def json_text(value: object, indent: int | None = None) -> str:
    """JSON that is both exact and safe to show."""
    text = json.dumps(value, ensure_ascii=False, indent=indent)
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def short(identifier: str) -> str:
    return one_line(identifier[:SHORT_ID])


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def clock(timestamp_ms: int) -> str:
    return time.strftime("%H:%M:%S", time.localtime(timestamp_ms / 1000))


def duration(milliseconds: float) -> str:
    seconds = max(0, milliseconds) / 1000
    for size, unit, part_size, part in ((86400, "d", 3600, "h"), (3600, "h", 60, "m"), (60, "m", 1, "s")):
        if seconds >= size:
            return f"{seconds // size:.0f}{unit}{seconds % size // part_size:02.0f}{part}"
    return f"{seconds:.1f}s" if seconds < 10 else f"{int(seconds)}s"


def amount(count: float) -> str:
    for size, unit in ((10**9, "G"), (10**6, "M"), (10**3, "k")):
        if count >= size:
            return f"{count / size:.1f}{unit}"
    return f"{count:g}"


def dollars(cost: float | None) -> str:
    """An unknown cost is left blank, since it is not zero."""
    return "" if cost is None else f"${cost:.4f}" if 0 < cost < 0.01 else f"${cost:,.2f}"
