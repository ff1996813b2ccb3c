import json

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from meshfleet.cli.fleet_files import decode, read_fleet_file
from meshfleet.model.errors import InvalidRequest
from meshfleet.model.parsing import parse
from meshfleet.model.spec import AgentSpec, FleetSpec

FILES = {
    "json": '{\n"max_parallel": 2,\n"agents": [{"role": "café", "prompt": "a\\nb\\n"}]\n}\n',
    "toml": 'max_parallel = 2\n[[agents]]\nrole = "café"\nprompt = """\na\nb\n"""\n',
    "yaml": "max_parallel: 2\nagents:\n- role: café\n  prompt: |\n    a\n    b\n",
}
ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 10))
LONG_ALIASES = f"a: &a {'x' * 2**20}\nb: [{'*a, ' * 40}]"
MERGES = f"a: &a {{{', '.join(f'k{n}: v' for n in range(1000))}}}\nb: [{'{<<: *a}, ' * 1000}]"


@pytest.mark.parametrize("kind", FILES)
def test_a_file_means_the_same_however_it_was_saved(tmp_path, kind):
    clean = FILES[kind]
    for text in (clean, "\ufeff" + clean, clean.replace("\n", "\r\n"), f"\n\n{clean}\n\n"):
        path = tmp_path / f"fleet.{kind.upper()}"
        path.write_bytes(text.encode())
        fleet = parse(read_fleet_file(str(path)), FleetSpec)
        assert fleet == FleetSpec(max_parallel=2, agents=[AgentSpec(role="café", prompt="a\nb\n")])


def test_yaml_keeps_text_as_written_and_shares_by_anchor(tmp_path):
    (tmp_path / "f.yml").write_text(
        """---
        x-usual: &usual {role: no, timeout_ms: 5000, model: 1.10}
        wake_on_mail: yes
        name:
        agents:
        - <<: *usual
          prompt: 2024-01-01
          name: "null"
          timeout_ms: 7
          command: [on, 007, 1:30, true, null, ~]
        """
    )
    command = ["on", "007", "1:30", "true", "null", "~"]
    agent = AgentSpec(
        role="no", prompt="2024-01-01", name="null", model="1.10", timeout_ms=7, command=command
    )
    fleet = parse(read_fleet_file(str(tmp_path / "f.yml")), FleetSpec)
    assert fleet == FleetSpec(wake_on_mail=True, agents=[agent])


@settings(max_examples=50)
@given(st.dictionaries(st.text("abc", min_size=1), st.text() | st.lists(st.text()), min_size=1))
def test_text_comes_back_exactly(fields):
    assert decode(yaml.safe_dump(fields).encode(), "yaml") == fields
    assert decode(json.dumps(fields).encode(), "json") == fields


WRONG = [
    ("json", '{"agents": [{"role": "a", "role": "b"}]}', "`agents[0].role` is given twice"),
    ("json", '{\n"a": 1,\n// note\n}', "line 3, column 1. JSON has no comments"),
    ("json", '{"max_cost_usd": NaN}', "`max_cost_usd` is not a finite number"),
    ("json", "```json\n{}\n```", "a Markdown fence"),
    ("json", "{“a”: 1}", "a curly quote"),
    ("json", "[]", "top level must be an object"),
    ("json", " \n", "empty"),
    ("json", "[" * 100_000, "nests more than 16"),
    ("json", '{"a":' * 20 + "1" + "}" * 20, "nests more than 16"),
    ("json", b'{\n"a": "caf\xe9"}', "Line 2 is not UTF-8"),
    ("toml", "a = 1\na = 2\n", "line 2"),
    ("toml", "name = 2024-01-01", "`name` is a date"),
    ("toml", 'name =\xa0"a"', "a no-break space"),
    ("toml", "a = " + "[" * 100_000, "nests more than 16"),
    ("yaml", "a: 1\nb: 2\na: 3", "`a` is given a second time at line 3"),
    ("yaml", "prompt: {{task}}", "starts with {{ needs quotes"),
    ("yaml", "prompt: fix: this", "in quotes"),
    ("yaml", "a:\n\tb: 1", "not tabs"),
    ("yaml", "a: !include other.yml", "the tag !include"),
    ("yaml", "a: 1\n---\nb: 2", "second document"),
    ("yaml", "a: &a [*a]", "no finished anchor"),
    ("yaml", "# only a comment", "top level"),
    ("yaml", b"a: 1\nb: caf\xe9\n", "line 2"),
    ("yaml", "[" * 100_000, "nest"),  # in the parser's words, where it has a limit of its own
    ("yaml", "- " * 100_000, "nests more than 16"),
    ("yaml", ALIASES, "too large"),
    ("yaml", LONG_ALIASES, "too large"),
    ("yaml", MERGES, "too many values"),
]


@pytest.mark.parametrize(
    ("kind", "text", "cause"), WRONG, ids=[f"{kind}-{cause}" for kind, _, cause in WRONG]
)
def test_an_error_names_the_file_and_the_cause(tmp_path, kind, text, cause):
    path = tmp_path / f"fleet.{kind}"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(InvalidRequest) as error:
        read_fleet_file(str(path))
    assert str(error.value).startswith(f"{path}: ")
    assert cause in str(error.value)
