import pytest

from meshfleet.routing.tokens import analyse, term_of


def texts(text):
    return [word.text for word in analyse(text)[0]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("C++, C# and .NET", ["c++", "c#", ".net"]),
        ("ASP.NET on C++20", ["asp", ".net", "c++", "20"]),
        ("parseHTTPResponse snake_case", ["parse", "http", "response", "snake", "case"]),
        ("JavaScript APIs on iOS", ["javascript", "apis", "ios"]),
        ("the user's M&A", ["user", "m&a"]),
        ("数据库ＡＰＩ", ["数据", "据库", "api"]),
        ("हिंदी अनुवाद", ["हिंदी", "अनुवाद"]),
        ("x" * 65 + " … 🙂", []),
    ],
)
def test_words(text, expected):
    assert texts(text) == expected


@pytest.mark.parametrize(
    "spellings",
    [
        ["frontend", "front-end", "Front End", "FrontEnd"],
        ["node.js", "NodeJS", "nodejs"],
        ["optimise", "optimization", "optimizers", "optimisations"],
        ["sécurité", "SECURITE", "se\u0301curite\u0301"],
        ["база", "базы", "Базу"],
    ],
)
def test_spellings_of_one_term(spellings):
    assert len({term_of(spelling) for spelling in spellings}) == 1


def test_punctuation_ends_a_phrase():
    assert [phrase.text for phrase in analyse("log in, machine. Learning rate")[1]] == [
        "log in",
        "learning rate",
    ]
