import json
import unicodedata

import pytest
import typer
from hypothesis import given
from hypothesis import strategies as st

from meshfleet.cli.parameters import milliseconds
from meshfleet.cli.text import dollars, duration, gist, json_text, one_line, printable

ANY_TEXT = st.text(st.characters() | st.sampled_from("\x1b[];m0\x07\x9b\r\n\u202e"))


@given(ANY_TEXT)
def test_no_control_character_survives(text):
    controls = {c for c in printable(text) if unicodedata.category(c) in ("Cc", "Cs") or c == "\u202e"}
    assert controls <= {"\n", "\t"}
    assert len(one_line(text).splitlines()) <= 1


@given(ANY_TEXT)
def test_json_is_exact_and_harmless(text):
    shown = json_text(text)
    assert printable(shown) == shown
    assert json.loads(shown) == json.loads(json.dumps(text))


def test_ordinary_text_is_left_alone_and_colours_go():
    assert printable("naïve 日本 👩\u200d💻 [bold]\tx\n") == "naïve 日本 👩\u200d💻 [bold]\tx\n"
    assert printable("\x1b[1;31mred\x1b[0m\r\n\x1b]0;title\x07") == "red\n\\x1b]0;title\\x07"
    assert printable("\x1b\x1b[0m[2J") == "\\x1b[2J"


def test_short_forms():
    spans = (-5, 1234, 59_999, 61_000, 3_599_999, 90_000_000)
    assert list(map(duration, spans)) == ["0.0s", "1.2s", "59s", "1m01s", "59m59s", "1d01h"]
    assert list(map(dollars, (None, 0, 0.0016, 1234.5))) == ["", "$0.00", "$0.0016", "$1,234.50"]
    assert gist("Exited.\n  File x\nKeyError: 1\n") == "Exited. … KeyError: 1"


def test_a_duration_needs_its_unit():
    assert list(map(milliseconds, ("500ms", "1.5s", "1h30m", "2 d"))) == [500, 1500, 5_400_000, 172_800_000]
    for wrong in ("30", "", "-1d", "1M", "1 month"):
        with pytest.raises(typer.BadParameter):
            milliseconds(wrong)
