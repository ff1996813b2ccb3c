import random

import pytest

from meshfleet.fleets.templates import fill, variables_in
from meshfleet.model.errors import InvalidRequest
from meshfleet.model.spec import AgentSpec, FleetSpec


def spec(prompt, role="r", **options):
    return FleetSpec(agents=[AgentSpec(role=role, prompt=prompt, **options)], max_parallel=2)


def test_every_text_is_filled():
    template = spec("Review {{ path }}", role="{{who}}", command=["lint", "{{path}}"])
    assert variables_in(template) == ["path", "who"]
    filled = fill(template, {"path": "a b", "who": "critic"})
    assert filled == spec("Review a b", role="critic", command=["lint", "a b"])


def test_a_value_stays_text():
    rng = random.Random(0)
    for _ in range(200):
        a, b = ("".join(rng.choices(["{{a}}", "{{b}}", "\\", "\\1", '"', "$", "\n", "é"], k=4)) for _ in "ab")
        assert fill(spec("<{{a}}|{{b}}>"), {"a": a, "b": b}) == spec(f"<{a}|{b}>")


def test_braces_that_are_not_variables():
    others = "${{ token }} style={{color: 1}} {{ user.name }} "
    assert fill(spec(others + r"\{{name}}"), {}) == spec(others + "{{name}}")


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({}, "Missing: path"),
        ({"pth": "x"}, "Missing: path. Not used: pth"),
        ({"path": " "}, r"not blank.*agents\[0\].prompt"),
        ({"path": "x" * 2**20}, "over 64 MiB"),
    ],
)
def test_wrong_values(values, cause):
    with pytest.raises(InvalidRequest, match=cause):
        fill(spec("{{path}}" * 100), values)
