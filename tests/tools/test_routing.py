import sqlite3
from contextlib import closing

import pytest
import trio
from harness import idle, sh

from meshfleet.model.errors import InvalidRequest, NotFound, Refused
from meshfleet.routing.semantic import likeness


def register(mesh, fleet, agent_id, *skills):
    return mesh.call("register_capability", agent_id=agent_id, fleet_id=fleet, role="hand", skills=skills)


def route(mesh, task, **options):
    return mesh.call("route_work", description=task, **{"top_n": 10, **options})["matches"]


def ids(mesh, task, **options):
    return [match["agent_id"] for match in route(mesh, task, **options)]


def test_registrations_and_feedback_are_followed_and_outlive_the_daemon(mesh):
    fleet, [host] = mesh.spawn(*idle("host"))
    assert route(mesh, "sql") == []
    assert register(mesh, fleet, "host", "oboe") == {"ok": True, "agent_id": host, "fleet_id": fleet}
    register(mesh, fleet, "a", "rust")
    register(mesh, fleet, "b", "sql", "react")
    assert ids(mesh, "sql") == ["b"]
    register(mesh, fleet, "a", "sql", "react")
    assert (ids(mesh, "rust"), ids(mesh, "sql")) == ([], ["a", "b"])
    for key in ("sql", "SQL ", "sql", "sql"):
        mesh.call("record_routing_outcome", agent_id="a", capability_key=key, success=False)
    before = route(mesh, "sql")
    assert [match["agent_id"] for match in before] == ["b", "a"]
    assert (before[1]["weight"], before[1]["failures"]) == (before[1]["score"] * 0.75, 4)
    assert ids(mesh, "react", top_n=1) == ["a"]

    mesh.kill_daemon()
    assert mesh.retrying("route_work", description="sql", top_n=2)["matches"] == before
    [match] = route(mesh, "an oboe part")
    assert (match["running"], match["why"]) == (True, ["oboe"])
    assert mesh.call("get_health")["capabilities"] == 3


def test_ended_fleets_do_not_crowd_out_live_ones(mesh):
    old, lately = (mesh.spawn(sh("echo done"))[0] for _ in range(2))
    live, _ = mesh.spawn(*idle("host"))
    for fleet in (old, lately):
        mesh.wait(fleet)
    with closing(sqlite3.connect(next(mesh.home.glob("*.db")))) as database, database:
        aged = "CAST(json_set(CAST(data AS TEXT), '$.completed_at', 1) AS BLOB)"
        database.execute(f"UPDATE fleets SET data = {aged} WHERE id = ?", [old])
    register(mesh, old, "a-old", "sql", "oboe")
    register(mesh, lately, "b-lately", "sql")
    register(mesh, live, "c-live", "sql")
    assert [(m["agent_id"], m["running"]) for m in route(mesh, "sql")] == [
        ("c-live", True),
        ("b-lately", False),
    ]
    assert ids(mesh, "oboe") == ids(mesh, "sql", fleet_id=old) == ["a-old"]
    mesh.call("cancel_fleet", fleet_id=live)
    assert [(m["agent_id"], m["running"]) for m in route(mesh, "sql")] == [
        ("b-lately", False),
        ("c-live", False),
    ]


def test_each_client_has_its_own_vocabulary(mesh):
    fleet, _ = mesh.spawn(*idle("host"))
    register(mesh, fleet, "a", "oboe")
    (mesh.project / "skills.json").write_text('{"woodwind": {"reed": ["oboe"]}}')
    [match] = mesh.client(AGENT_MESH_TAXONOMY="skills.json").call("route_work", description="reed")["matches"]
    assert match["why"] == ["reed ~ oboe (taxonomy 0.5)"]
    assert route(mesh, "reed") == []
    with pytest.raises(InvalidRequest, match="taxonomy setting cannot be read"):
        mesh.client(AGENT_MESH_TAXONOMY="{oops").call("route_work", description="reed")


def test_who_may_register_and_rate(mesh):
    fleet, [first, second] = mesh.spawn(*idle("first", "second"))
    for bad in ("undefined", "null", " ", "persona:x", "Orchestrator"):
        with pytest.raises(InvalidRequest):
            register(mesh, fleet, bad, "sql")
    with pytest.raises(NotFound):
        register(mesh, "no-such-fleet", "a", "sql")
    with pytest.raises(NotFound):
        mesh.call("record_routing_outcome", agent_id="nobody", capability_key="sql", success=True)
    agent = mesh.as_agent(first)
    assert agent.call("register_capability", role="dba", skills=["sql"])["agent_id"] == first
    with pytest.raises(Refused):
        agent.call("register_capability", agent_id=second, role="dba", skills=["sql"])
    with pytest.raises(Refused):
        agent.call("record_routing_outcome", agent_id=first, capability_key="sql", success=True)
    assert ids(agent, "sql") == [first]


def test_the_semantic_setting_matches_by_meaning(mesh):
    cache = pytest.importorskip("huggingface_hub.constants", reason="needs meshfleet[semantic]").HF_HUB_CACHE
    trio.run(likeness, "fill the cache", [])
    mesh.reconnect(HF_HUB_CACHE=cache, HF_HUB_OFFLINE="1")
    fleet, _ = mesh.spawn(*idle("host"))
    register(mesh, fleet, "a", "oboe", "clarinet", "bassoon")
    register(mesh, fleet, "b", "postgres")
    assert route(mesh, "saxophone") == []
    [match] = mesh.client(MESHFLEET_SEMANTIC="1").call("route_work", description="saxophone")["matches"]
    assert match["agent_id"] == "a"
    assert "meaning" in match["why"][0]
