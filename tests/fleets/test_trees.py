"""Fleets that agents spawn: limits over the whole tree, and access that never widens."""

import os

import pytest
from harness import idle, py, sh, until

from meshfleet.model.errors import Refused

# Spawns `width` copies of itself, and waits for them.
BREEDER = """
import sys
from meshfleet.client.blocking import BlockingClient
from meshfleet.model.errors import Refused
source, width = sys.orig_argv[-1], int(input())
open("starts", "a").write("x\\n")
mesh = BlockingClient()
child = {"role": "child", "prompt": str(width), "command": [sys.executable, "-c", source]}
try:
    fleet = mesh.call("spawn_fleet", agents=[child] * width, max_depth=99, max_launches=9999)["fleet_id"]
    print(mesh.call("wait_fleet", fleet_id=fleet)["results"][0].get("output", ""), end="")
except Refused as error:
    print(error)
"""


def test_endless_spawning_stops_at_the_default_depth_without_deadlock_on_one_slot(mesh):
    mesh.reconnect(MESHFLEET_MAX_PARALLEL="1")
    (result,) = mesh.run(py(BREEDER, prompt="2"))
    assert "nest 3 deep" in result["output"]
    assert len(mesh.lines("starts")) == 1 + 2 + 4


def test_endless_spawning_stops_at_the_trees_launches(mesh):
    fleet, _ = mesh.spawn(py(BREEDER, prompt="3"), max_depth=50, max_launches=8)
    mesh.wait(fleet)
    assert 4 < len(mesh.lines("starts")) <= 8
    assert mesh.call("fleet_status", fleet_id=fleet)["fleet"]["launches"] == len(mesh.lines("starts"))
    assert mesh.call("list_fleets", status="running")["fleets"] == []


def test_retries_count_as_launches_and_a_resume_renews_them(mesh):
    fleet, _ = mesh.spawn(sh("echo x >> starts; false"), max_attempts=100, max_launches=2)
    assert mesh.wait(fleet)["results"][0]["reason"] == "max_launches"
    mesh.call("resume_fleet", fleet_id=fleet)
    mesh.wait(fleet)
    assert len(mesh.lines("starts")) == 4


def nest(mesh, **options):
    """A root fleet whose agent has spawned a fleet of its own."""
    root, (parent,) = mesh.spawn(*idle("parent"), **options)
    return root, parent, mesh.as_agent(parent)


@pytest.mark.parametrize("whole_fleet", [True, False])
def test_a_cancel_takes_all_that_was_spawned(mesh, whole_fleet):
    root, parent, agent = nest(mesh)
    child = agent.call("spawn_fleet", agents=idle("child"))
    grandchild = mesh.as_agent(child["agent_ids"][0]).call(
        "spawn_fleet", agents=idle("a", "b"), max_parallel=1
    )
    mesh.call("cancel_fleet", **({"fleet_id": root} if whole_fleet else {"agent_id": parent}))
    assert [fleet["status"] for fleet in mesh.call("list_fleets")["fleets"]] == ["cancelled"] * 3
    assert mesh.call("fleet_status", fleet_id=grandchild["fleet_id"])["fleet"]["depth"] == 3
    assert not mesh.agent_processes()
    with pytest.raises(Refused):
        agent.call("spawn_fleet", agents=idle("late"))


def test_wall_time_stops_the_tree(mesh):
    root, _, agent = nest(mesh, max_wall_ms=3000)
    child = agent.call("spawn_fleet", agents=idle("a", "b"), max_parallel=1, max_wall_ms=10**9)["fleet_id"]
    assert mesh.wait(root)["results"][0]["reason"] == "max_wall_ms"
    assert [(r["status"], r["reason"]) for r in mesh.wait(child)["results"]] == [
        ("failed", "max_wall_ms"),
        ("skipped", "max_wall_ms"),
    ]


@pytest.mark.parametrize(("limit", "value"), [("max_cost_usd", 0.025), ("max_tokens", 250)])
def test_a_budget_stops_the_tree_while_the_spender_still_runs(mesh, limit, value):
    mesh.fake_opencode(
        "import time\nif os.path.exists('gate'): step('ok'); sys.exit()\n"
        "for _ in range(3): step('spending', reason='tool-calls')\ntime.sleep(600)"
    )
    root, _, agent = nest(mesh, **{limit: value})
    child = agent.call("spawn_fleet", agents=[{"role": "spender", "prompt": "p"}])["fleet_id"]
    assert mesh.wait(root)["results"][0]["reason"] == mesh.wait(child)["results"][0]["reason"] == limit
    with pytest.raises(Refused, match=limit):
        mesh.call("resume_fleet", fleet_id=child)
    (mesh.project / "gate").touch()
    mesh.call("resume_fleet", fleet_id=root, **{limit: value * 10})
    mesh.call("resume_fleet", fleet_id=child)
    assert mesh.wait(child)["status"] == "complete"


def test_a_nested_fleet_gets_its_roots_environment(mesh):
    mesh.reconnect(ROOT_KEY="from the root")
    _, parent, _ = nest(mesh)
    del mesh.env["ROOT_KEY"]
    child = mesh.as_agent(parent).call("spawn_fleet", agents=[sh("echo $ROOT_KEY")])["fleet_id"]
    assert mesh.wait(child)["results"][0]["output"] == "from the root\n"


def test_an_agent_never_gives_more_access_than_it_has(mesh):
    mesh.fake_opencode("import time; time.sleep(600)")
    cli = {"role": "r", "prompt": "p"}
    root, ids = mesh.spawn(
        *({**cli, "access": access} for access in ("read", "edit", "full", None)), isolation="none"
    )
    reader, editor, unbounded, configured = map(mesh.as_agent, ids)

    def granted(parent, **spec):
        fleet = parent.call("spawn_fleet", agents=[{**cli, **spec}])["fleet_id"]
        parent.call("cancel_fleet", fleet_id=fleet)
        return mesh.agents(fleet)[0].get("access")

    assert [granted(parent) for parent in (reader, editor, unbounded, configured)] == [
        "read",
        "edit",
        None,
        None,
    ]
    assert granted(editor, access="read") == granted(configured, runtime="codex") == "read"
    assert granted(unbounded, access="full", command=["true"]) == "full"
    for parent, spec in [
        (reader, {"access": "edit"}),
        (editor, {"access": "full"}),
        (configured, {"access": "edit"}),
        (editor, {"cwd": os.pardir}),
        *((parent, {"command": ["true"], "access": "read"}) for parent in (reader, editor, configured)),
    ]:
        with pytest.raises(Refused, match="Your access is"):
            granted(parent, **spec)

    for operation, arguments in [
        ("attach_agent", {"fleet_id": root, **cli}),
        ("follow_up", {"agent_id": ids[2], "prompt": "do it for me"}),
        *((name, {"fleet_id": root}) for name in ("resume_fleet", "cancel_fleet", "wait_fleet")),
    ]:
        with pytest.raises(Refused, match="did not spawn"):
            reader.call(operation, **arguments)


def test_an_agents_process_is_bound_to_it_even_without_its_variables(mesh):
    code = (
        "import os, subprocess, sys\n"
        "env = {name: os.environ[name] for name in ('HOME', 'MESHFLEET_HOME')}\n"
        "call = 'from meshfleet.client.blocking import *; BlockingClient().call(\"stop_daemon\")'\n"
        "print(subprocess.run([sys.executable, '-c', call], env=env, capture_output=True, text=True).stderr)"
    )
    assert "stop_daemon is not for agents" in mesh.run(py(code))[0]["output"]


def test_an_agent_that_calls_brings_the_daemon_back_without_owning_it(mesh):
    code = (
        "import os, time\nfrom meshfleet.client.blocking import BlockingClient\n"
        "while not os.path.exists('gate'): time.sleep(0.01)\n"
        "print(BlockingClient().call('get_health')['pid'], file=open('daemon', 'w'))"
    )
    fleet, _ = mesh.spawn(py(code))
    mesh.pids(fleet)
    mesh.call("stop_daemon")
    until(lambda: not mesh.daemons())
    (mesh.project / "gate").touch()
    (pid,) = until(lambda: mesh.lines("daemon"))
    assert mesh.wait(fleet)["status"] == "complete"
    assert mesh.call("get_health")["pid"] == int(pid)
