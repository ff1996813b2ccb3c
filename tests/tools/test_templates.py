import pytest
from harness import sh

from meshfleet.model.errors import InvalidRequest, NotFound, Refused


def test_a_template_has_versions_and_runs_with_variables(mesh):
    plain = [{"role": "r", "prompt": "p"}]
    first = mesh.call("save_fleet_template", name="echo", agents=[{"role": " r ", "prompt": " p\n"}])[
        "template"
    ]
    assert (first["version"], first["description"], first["agents"]) == (1, "", plain)
    agents = [sh("cat", prompt="Say {{what}}")]
    mesh.call("save_fleet_template", name="echo", agents=agents, max_parallel=1, max_attempts=2)
    listed = mesh.call("list_fleet_templates")["templates"]
    assert [(t["version"], t.get("variables")) for t in listed] == [(1, None), (2, ["what"])]
    assert mesh.call("spawn_from_template", name="echo@v1") == {"spec": {"agents": plain}}
    assert mesh.call("spawn_from_template", name="echo") == {
        "spec": {"agents": agents, "max_parallel": 1, "max_attempts": 2},
        "unfilled": ["what"],
    }

    fleet, _ = mesh.spawn(template="echo", variables={"what": "$(id) {{what}}"}, max_attempts=1)
    assert mesh.wait(fleet)["results"][0]["output"].strip() == "Say $(id) {{what}}"
    options = mesh.call("fleet_status", fleet_id="echo")["fleet"]["options"]
    assert options == {"max_parallel": 1, "max_attempts": 1}
    assert mesh.run(*agents, variables={"what": "hi"})[0]["output"].strip() == "Say hi"
    assert mesh.run(*agents)[0]["output"].strip() == "Say {{what}}"
    with pytest.raises(InvalidRequest, match="Missing: what"):
        mesh.spawn(template="echo")
    with pytest.raises(InvalidRequest, match="not both"):
        mesh.spawn(*agents, template="echo")

    assert mesh.call("delete_fleet_template", name="echo@v2")["versions"] == 1
    with pytest.raises(NotFound, match="newest version is echo@v1"):
        mesh.spawn(template="echo@v2")
    mesh.call("delete_fleet_template", name="echo")
    assert mesh.call("list_fleet_templates") == {"templates": []}


def test_bad_and_large_templates(mesh):
    agents = [{"role": "r", "prompt": "x" * 100_000}]
    for bad in ({"name": "Has Space"}, {"name": "a" * 65}, {"agents": []}):
        with pytest.raises(InvalidRequest):
            mesh.call("save_fleet_template", **{"name": "big", "agents": agents, **bad})
    assert mesh.call("save_fleet_template", name="big", agents=agents)["template"]["shortened"]
    assert mesh.call("list_fleet_templates", name="big")["templates"][0]["agents"] == agents
    with pytest.raises(Refused, match="too large"):
        mesh.call("spawn_from_template", name="big")
    with pytest.raises(NotFound, match=r'Template "bug" not found\. Did you mean `big`'):
        mesh.call("spawn_from_template", name="bug")
