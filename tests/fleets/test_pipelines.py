import itertools
import re
from pathlib import Path

import pytest
from harness import gated, py, sh
from hypothesis import given
from hypothesis import strategies as st

from meshfleet.fleets.pipelines import could_overlap
from meshfleet.model.errors import InvalidRequest
from meshfleet.model.records import Agent


def test_outputs_reach_dependants_as_text_or_as_a_file(mesh):
    tricky = "{{x}} $(touch pwned) {env:HOME}"
    *_, joined = mesh.run(
        sh("cat", role="short", prompt=tricky),
        py("print('é' * 400_000)", name="long"),
        sh("cat", prompt="Combine.", depends_on=["Short", "long"]),
    )
    assert joined["output"].startswith(f'Combine.\n\n<output from="short">\n{tricky}\n</output>')
    path = re.search(r"^/.*$", joined["output"], re.MULTILINE)[0]
    assert Path(path).read_text() == "é" * 400_000 + "\n"


def test_a_failure_skips_what_depends_on_it_and_a_resume_goes_on_from_there(mesh):
    fleet, _ = mesh.spawn(
        gated(gate=".", name="last", depends_on=["middle", "first"]),
        gated(gate=".", name="middle", depends_on=["flaky"]),
        gated("[ -e fixed ]", gate=".", name="flaky", depends_on=["first"], max_attempts=1),
        gated(gate=".", name="first"),
    )
    reply = mesh.wait(fleet)
    assert [result["status"] for result in reply["results"]] == ["skipped", "skipped", "failed", "complete"]
    assert reply["status"] == "failed" and "depends on flaky, which is failed" in reply["results"][1]["error"]
    (mesh.project / "fixed").touch()
    mesh.call("resume_fleet", fleet_id=fleet)
    assert mesh.wait(fleet)["status"] == "complete"
    assert mesh.lines("starts") == ["first", "flaky", "flaky", "middle", "last"]

    chain = [sh("false", name=f"n{n}", depends_on=[f"n{n - 1}"] * bool(n)) for n in range(1500)]
    assert mesh.wait(mesh.spawn(*chain, max_attempts=1)[0])["counts"] == {"failed": 1, "skipped": 1499}


def test_what_could_never_start_is_refused_before_anything_does(mesh):
    for agents, complaint in [
        ([sh("touch ran", name="a", depends_on=["a"])], "cycle.*a -> a"),
        ([sh("touch ran"), sh("", name="a", depends_on=["b"]), sh("", name="b", depends_on=["a"])], "cycle"),
        ([sh("touch ran", name="plan"), sh("", depends_on=["plann"])], "Did you mean `plan`"),
        ([sh("touch ran"), sh(""), sh("", role="x", depends_on=["worker"])], "a role of several"),
    ]:
        with pytest.raises(InvalidRequest, match=complaint):
            mesh.spawn(*agents)
    assert mesh.call("get_health")["agents"] == 0


@given(st.sets(st.tuples(st.integers(0, 5), st.integers(0, 5))), st.sets(st.integers(0, 5)))
def test_two_can_overlap_exactly_when_neither_leads_to_the_other(edges, chosen):
    needs = {n: [m for later, m in edges if later == n and m < n] for n in range(6)}
    agents = [
        Agent(
            id=str(n),
            fleet_id="f",
            role="r",
            status="pending",
            prompt="",
            depends_on=list(map(str, needs[n])),
        )
        for n in needs
    ]

    def waits_for(later, sooner):
        return any(m == sooner or waits_for(m, sooner) for m in needs[later])

    expected = any(not waits_for(b, a) for a, b in itertools.combinations(sorted(chosen), 2))
    assert could_overlap(agents, [agents[n] for n in chosen]) == expected
