"""Text for a terminal."""

import re

# Control characters but for tab and newline, marks that reorder text, and what UTF-8 cannot hold.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURS = re.compile("\x1b\\[[0-9;]*m")


def printable(text: str) -> str:
    """`text` with nothing that a terminal would act on: colours are dropped, other controls spelt out.

    Markup is not escaped. Hand the result to Rich or Textual as plain text.
    """
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], _COLOURS.sub("", text).replace("\r\n", "\n"))
