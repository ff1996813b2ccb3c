import random

import pytest

from meshfleet.routing.index import Index, Profile
from meshfleet.routing.ranking import rank
from meshfleet.routing.vocabulary import load_vocabulary

SKILLS = ["react", "vue", "css", "sql", "postgres", "redis", "docker", "k8s", "oauth", "swift", "rust", "api"]


def roster(**skills):
    index = Index()
    for agent_id, listed in skills.items():
        index.add(Profile(agent_id, "fleet", "worker", listed.split(", ")))
    return index


def route(index, task, top_n=10, **options):
    return rank(index, task, load_vocabulary(), top_n, **options)


def ids(index, task, **options):
    return [match.agent_id for match in route(index, task, **options)]


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("fix the UI", ["web"]),
        ("train an AI model", []),
        ("go", []),
        ("water the plants", []),
        ("constructor", []),
        ("java", []),
        ("the of and", []),
    ],
)
def test_only_whole_words_match(task, expected):
    index = roster(build="build, webpack", chem="synthesis", mail="email", py="django", web="web, JavaScript")
    assert ids(index, task) == expected


@pytest.mark.parametrize(
    ("task", "expected"),
    [
        ("port it to C++", "cpp"),
        ("a C# analyzer", "sharp"),
        ("plain C", "c"),
        ("upgrade .NET", "net"),
        ("NodeJS streams", "node"),
        ("React Native screens", "native"),
        ("a React page", "react"),
        ("ML", "learning"),
        ("infrastructure as code", "iac"),
        ("优化数据库查询", "chinese"),
        ("почини базу", "russian"),
        ("rename parseInvoice", "invoices"),
    ],
)
def test_awkward_names(task, expected):
    index = roster(
        cpp="c++", sharp="c#", c="c", net=".net", node="node.js", native="react-native", react="react",
        learning="machine learning", iac="IaC", chinese="数据库", russian="базы данных", invoices="invoices",
    )  # fmt: skip
    assert ids(index, task)[0] == expected


def test_a_literal_match_outranks_any_number_of_synonyms():
    index = roster(z=", ".join(["database", *(f"skill{n}" for n in range(500))]))
    for number in range(30):
        index.add(Profile(f"y{number}", "fleet", "database", []))
    index.add(Profile("a", "fleet", "sql", ["postgres", "mysql", "redis"]))
    assert ids(index, "database", top_n=50)[-2:] == ["z", "a"]


def test_a_rare_word_outweighs_a_common_one():
    assert ids(roster(a="python", b="python", c="python", d="kafka"), "python kafka")[0] == "d"


def test_a_match_says_why():
    [match] = route(roster(a="Postgres, react, oauth"), "oauth for the db of our Remix shop")
    assert [str(reason) for reason in match.reasons] == [
        "oauth",
        "remix ~ react (taxonomy 0.5)",
        "db ~ postgres (related 0.33)",
    ]


def test_feedback_applies_before_the_cut_and_only_to_its_kind_of_work():
    index = roster(a="sql, react", b="sql, react")
    index.set_outcomes("a", "SQL", 0, 4)
    assert ids(index, "sql", top_n=1) == ids(index, "tune postgres", top_n=1) == ["b"]
    failing = route(index, "sql")[1]
    assert failing.weight == failing.score * 0.75
    unharmed = route(index, "react")[0]
    assert (unharmed.agent_id, unharmed.weight) == ("a", unharmed.score)


def test_an_ended_agent_yields_to_a_live_one():
    index = roster(z="sql")
    index.add(Profile("a", "over", "sql", ["sql"]))
    assert ids(index, "sql") == ["a", "z"]
    assert ids(index, "sql", ended=index.by_fleet["over"]) == ["z", "a"]


@pytest.mark.parametrize("seed", range(15))
def test_an_updated_index_ranks_as_a_fresh_one_and_the_cut_loses_nothing(seed):
    rng = random.Random(seed)
    updated, profiles, outcomes = Index(), {}, {}
    for _ in range(300):
        agent_id, move = f"a{rng.randrange(60)}", rng.random()
        if move < 0.5:
            profiles[agent_id] = Profile(
                agent_id, "f", rng.choice(SKILLS), rng.sample(SKILLS, rng.randrange(9))
            )
            updated.add(profiles[agent_id])
        elif move < 0.7:
            profiles.pop(agent_id, None)
            updated.remove(agent_id)
        else:
            key = agent_id, rng.choice(SKILLS)
            outcomes[key] = rng.randrange(30), rng.randrange(30)
            updated.set_outcomes(*key, *outcomes[key])
    fresh = Index()
    for key, counts in outcomes.items():
        fresh.set_outcomes(*key, *counts)
    for profile in profiles.values():
        fresh.add(profile)
    for _ in range(10):
        task = " ".join(rng.sample(SKILLS, 3))
        everyone = route(fresh, task, top_n=100)
        assert everyone == sorted(everyone, key=lambda match: (-match.weight, match.agent_id))
        assert all(0.5 < match.weight / match.score < 1.5 for match in everyone)
        assert route(updated, task, top_n=3) == everyone[:3] != []
