import json

import pytest

from meshfleet.model.errors import InvalidRequest
from meshfleet.routing.tokens import term_of
from meshfleet.routing.vocabulary import load_vocabulary

TREE = json.dumps({"woodwind": {"reed": {"oboe": ["musette"], "shawm": []}, "flute": ["piccolo"]}})
REQUIRED = {
    "frontend": "ui ux web client browser spa",
    "database": "db sql postgres mysql mongo redis sqlite",
    "auth": "authentication authorization login oauth jwt session sso",
    "devops": "deploy ci cd docker k8s kubernetes infra",
    "mobile": "ios android react-native flutter swift kotlin",
}


def closeness(vocabulary, word, other):
    return next((r.closeness for r in vocabulary.rings(term_of(word)) if term_of(other) in r.terms), 0)


def test_synonyms_hold_both_ways():
    vocabulary = load_vocabulary()
    for head, members in REQUIRED.items():
        for member in members.split():
            assert closeness(vocabulary, head, member) == closeness(vocabulary, member, head) == 0.6


def test_closeness_decays_with_distance():
    vocabulary = load_vocabulary(TREE)
    others = ["reed", "woodwind", "oboe", "musette", "flute"]
    assert [closeness(vocabulary, "reed", other) for other in others] == [1, 1 / 2, 1 / 2, 1 / 3, 0]
    assert closeness(vocabulary, "musette", "woodwind") == 1 / 4


def test_a_taxonomy_replaces_the_built_in_one():
    assert closeness(load_vocabulary(), "react", "nextjs") == 0.5
    assert closeness(load_vocabulary(TREE), "react", "nextjs") == 0


def test_synonyms_are_added_extended_and_replaced():
    vocabulary = load_vocabulary("{}", '{"oboe": ["hautbois"], "+Database": ["duckdb"], "mobile": []}')
    assert closeness(vocabulary, "hautbois", "oboe") == 0.6
    assert closeness(vocabulary, "database", "duckdb") == closeness(vocabulary, "database", "sql") == 0.6
    assert closeness(vocabulary, "mobile", "ios") == 0


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_is_read_again_when_it_changes(tmp_path, encoding):
    for child in ("oboe", "bassoon"):
        (tmp_path / "t.json").write_text(json.dumps({"reed": [child]}, indent=1), encoding, newline="\r\n")
        assert closeness(load_vocabulary("t.json", cwd=str(tmp_path)), "reed", child) == 0.5


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"taxonomy": "absent.json"}, "absent.json cannot be read"),
        ({"taxonomy": "."}, "regular file"),
        ({"taxonomy": '{"a": '}, "line 1 column 7"),
        ({"taxonomy": '["a"]'}, "must be an object"),
        ({"taxonomy": '{"a": {"b": [3]}}'}, "a > b holds 3"),
        ({"taxonomy": '{"a":' * 300 + "[]" + "}" * 300}, "levels deep"),
        ({"synonyms": '{"a": "b"}'}, "'a' must be a list"),
    ],
)
def test_a_bad_setting_is_an_error(tmp_path, settings, cause):
    with pytest.raises(InvalidRequest, match=cause):
        load_vocabulary(**settings, cwd=str(tmp_path))
