import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshfleet.model.errors import InvalidRequest
from meshfleet.model.home import Home, find_home
from meshfleet.model.paging import excerpt, page
from meshfleet.model.parsing import parse
from meshfleet.model.settings import load_settings
from meshfleet.model.spec import FleetSpec
from meshfleet.model.states import ACTIVE, MOVES, fleet_status
from meshfleet.model.wire import request_id_in


def test_an_end_is_left_only_for_pending():
    assert all(moves == {"pending"} for status, moves in MOVES.items() if status not in ACTIVE)


@given(st.sets(st.sampled_from(sorted(MOVES)), min_size=1))
def test_a_fleet_runs_while_any_agent_is_active_and_is_complete_only_if_all_are(agents):
    assert (fleet_status(agents) == "running") == bool(agents & ACTIVE)
    assert (fleet_status(agents) == "complete") == (agents == {"complete"})


@given(st.text(st.sampled_from('a"\0\n日😀é'), max_size=300), st.integers(4, 100))
def test_excerpts_join_up_to_the_whole_text(text, room):
    data, pieces = text.encode(), []
    while data:
        piece, used = excerpt(data[:room], room, last=len(data) <= room)
        assert used and len(json.dumps(piece, ensure_ascii=False).encode()) <= max(room, 32) + 2
        pieces.append(piece)
        data = data[used:]
    assert "".join(pieces) == text


def test_a_page_holds_what_fits_and_at_least_one():
    assert page(["x" * 100, "y"], 10, room=50) == (["x" * 100], True)
    assert page("abc", 2) == (["a", "b"], True)
    assert page("ab", 2) == (["a", "b"], False)


def test_what_models_send_as_text_is_understood():
    given = {
        "agents": '[{"role":"r","prompt":"5","model":null}]',
        "max_parallel": "2",
        "wake_on_mail": "true",
    }
    spec = parse({**given, "strategy": "ONE_FOR_ALL"}, FleetSpec)
    assert (spec.agents[0].prompt, spec.max_parallel, spec.wake_on_mail) == ("5", 2, True)
    assert spec.strategy == "one_for_all"


@pytest.mark.parametrize(
    ("given", "complaint"),
    [
        ({"agents": [{"role": "r", "promt": "p"}]}, r"`promt` at `agents\[0\]`. Did you mean `prompt`"),
        ({"agents": [{"role": "r"}]}, "missing required field `prompt`"),
        ({"agents": [{"role": "r", "prompt": " \n"}]}, r"not blank - at `agents\[0\].prompt`"),
        ({"strategy": "some"}, "Valid: one_for_all, one_for_one, rest_for_one"),
        ({"timeout_ms": 0}, ">= 1 - at `timeout_ms`"),
        ({"agents": "[" * 100_000}, "Expected `array`"),
    ],
)
def test_an_error_names_the_field(given, complaint):
    with pytest.raises(InvalidRequest, match=complaint):
        parse(given, FleetSpec)


def test_settings_come_from_the_environment_before_the_file(tmp_path):
    home = Home(str(tmp_path))
    assert load_settings(home, {}).agent_timeout_ms == 1_800_000
    (tmp_path / "config.toml").write_bytes(b"\xef\xbb\xbfagent_timeout_ms = 1\r\n\r\nmax_attempts = 5\r\n")
    assert load_settings(home, {"AGENT_MESH_AGENT_TIMEOUT_MS": " "}).agent_timeout_ms == 1
    env = {"AGENT_MESH_AGENT_TIMEOUT_MS": "2", "MESHFLEET_SSE_PORT": "4000"}
    settings = load_settings(home, env)
    assert (settings.agent_timeout_ms, settings.max_attempts, settings.stream_port) == (2, 5, 4000)
    assert load_settings(home, {**env, "MESHFLEET_AGENT_TIMEOUT_MS": "3"}).agent_timeout_ms == 3


@pytest.mark.parametrize(
    ("config", "env", "complaint"),
    [
        (b"max_atempts = 1", {}, "config.toml: .*Did you mean `max_attempts`"),
        (b"max_attempts = ", {}, "config.toml cannot be read"),
        ("a = 1".encode("utf-16"), {}, "UTF-8"),
        (b"", {"AGENT_MESH_RETRY_BASE_MS": "soon"}, "AGENT_MESH_RETRY_BASE_MS=soon: Expected `int`"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, config, env, complaint):
    (tmp_path / "config.toml").write_bytes(config)
    with pytest.raises(InvalidRequest, match=complaint):
        load_settings(Home(str(tmp_path)), env)


def test_the_home_is_under_the_users_own():
    assert find_home({"HOME": "/nowhere", "MESHFLEET_HOME": "~/mesh"}).path == "/nowhere/mesh"
    assert find_home({"HOME": "/nowhere"}).path.startswith("/nowhere/")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (b'{"id":7,"params":{', 7),
        (b'{"params":{"id":1,"x":[},"id":"a-1"}\n', "a-1"),
        (b'{"params":{"id":1,', None),
    ],
)
def test_the_id_of_a_broken_request_is_found(line, expected):
    assert request_id_in(line) == expected
