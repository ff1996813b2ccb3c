"""Accuracy on model-written, model-labelled tasks. `pytest -s` prints the figures in docs/routing.md."""

import json
from pathlib import Path

import pytest

from meshfleet.routing.index import Index, Profile
from meshfleet.routing.ranking import rank
from meshfleet.routing.semantic import likeness
from meshfleet.routing.vocabulary import Vocabulary, load_vocabulary


async def accuracy(name, vocabulary, semantic=False):
    data = json.loads((Path(__file__).parent / "data" / f"{name}.json").read_bytes())
    index = Index()
    for role, description in data["roster"].items():
        index.add(Profile(role, "fleet", role, [description]))
    first = 0
    for task, expected in data["tasks"]:
        similar = await likeness(task, list(index.by_text.keys)) if semantic else {}
        first += [match.agent_id for match in rank(index, task, vocabulary, similar=similar)] == [expected]
    return first / len(data["tasks"])


@pytest.mark.parametrize("name", ["development", "professions"])
async def test_the_vocabulary_beats_words_alone(name):
    plain, default = await accuracy(name, Vocabulary({}, [])), await accuracy(name, load_vocabulary())
    print(f"\n{name}: words alone {plain:.2f}, default {default:.2f}")
    assert default >= 0.7 > plain


@pytest.mark.parametrize("name", ["development", "professions"])
async def test_meaning_finds_what_words_miss(name):
    pytest.importorskip("onnxruntime", reason="needs meshfleet[semantic]")
    bare, blended = [await accuracy(name, known, True) for known in (Vocabulary({}, []), load_vocabulary())]
    print(f"\n{name}: semantic without a vocabulary {bare:.2f}, semantic {blended:.2f}")
    assert bare > await accuracy(name, Vocabulary({}, [])) + 0.2
    assert blended >= 0.8
