import pytest
from real_clis import write

from meshfleet.model.errors import InvalidRequest, NotFound


def persona(mesh, name, description, folder=".opencode"):
    write(
        mesh.project / folder / "agents" / f"{name}.md", f"---\ndescription: {description}\n---\nBe {name}."
    )


def test_personas_are_listed_in_pages_with_the_unreadable_ones(mesh):
    for number in range(100):
        persona(mesh, f"p{number:03}", "Use when: " + "long " * 100, ".claude")
    broken = write(mesh.project / ".opencode/agents/broken.md", "---\nname: x\n")
    first = mesh.call("list_agents")
    rest = mesh.call("list_agents", offset=first["next_offset"])
    assert first["count"] == 100
    assert [a["name"] for a in first["agents"] + rest["agents"]] == [f"p{number:03}" for number in range(100)]
    assert list(first["unreadable"]) == [str(broken)]
    assert "plan" in first["built_in"]["opencode"]


def test_a_spawn_checks_its_personas_and_registers_them(mesh):
    mesh.fake_opencode("step('done')")
    persona(mesh, "dba", "Tunes PostgreSQL")
    with pytest.raises(NotFound, match="Did you mean `dba`"):
        mesh.spawn({"role": "r", "prompt": "go"}, {"role": "r", "prompt": "go", "agent": "dbaa"})
    assert mesh.call("list_fleets")["fleets"] == []
    assert mesh.call("route_work", description="postgres")["matches"] == []

    (mesh.project.parent / "elsewhere").mkdir()
    away = {"role": "r", "prompt": "go", "agent": "dba", "cwd": "../elsewhere"}
    fleet, [dba, _] = mesh.spawn(away, {"role": "r", "prompt": "go", "agent": "plan"})
    assert mesh.wait(fleet)["status"] == "complete"
    [match] = mesh.call("route_work", description="postgres")["matches"]
    assert (match["agent_id"], match["role"], match["status"]) == (dba, "dba", "complete")


def test_auto_learns_from_outcomes_across_fleets(mesh):
    mesh.fake_opencode("sys.exit(1) if 'FAIL' in prompt else step('done')")
    for name in ("ann", "bob"):
        persona(mesh, name, "Knows SQL and React")
    persona(mesh, "cook", "Bakes bread")

    def run(prompt):
        fleet, _ = mesh.spawn({"role": "r", "prompt": prompt, "agent": "auto"}, max_attempts=1)
        mesh.wait(fleet)
        return mesh.agents(fleet)[0]

    assert run("FAIL at this sql")["agent_file"] == "ann"
    bob = run("more sql")
    assert bob["agent_file"] == "bob"
    assert "--agent=bob" in mesh.opencode_runs()[-1]["argv"]
    assert run("some react")["agent_file"] == "ann"
    for _ in range(5):
        mesh.call("record_routing_outcome", agent_id=bob["id"], capability_key="sql", success=False)
    ann = run("sql again")
    assert ann["agent_file"] == "ann"
    [match] = mesh.call("route_work", description="sql", fleet_id=ann["fleet_id"])["matches"]
    assert match["failures"] == 1
    with pytest.raises(InvalidRequest, match="none of the 3 personas"):
        run("xyzzy")
