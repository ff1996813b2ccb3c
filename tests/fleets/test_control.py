"""Spawning, queueing, waiting, cancelling, resuming and following up."""

import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import gated, idle, py, sh, until

from meshfleet.client.blocking import BlockingClient
from meshfleet.model.errors import InvalidRequest, NotFound, Refused


def test_bad_requests_are_errors_and_leave_no_fleet(mesh):
    for arguments, complaint in [
        ({}, "at least one agent"),
        ({"agents": []}, "at least one agent"),
        ({"agents": [{"role": "r"}]}, "missing required field `prompt`"),
        ({"agents": [{"role": "r", "prompt": "p", "runtime": "command"}]}, "go together"),
        ({"agents": [sh("true", cwd="nowhere")]}, "not a directory"),
        ({"agents": [sh("true", name="A"), sh("true", name="a")]}, "Names must differ"),
        ({"agents": [sh("true", name="orchestrator")]}, "reserved"),
        ({"agents": [sh("echo \0")]}, "NUL"),
        ({"agents": [sh("true")] * 5001}, "length <= 5000"),
    ]:
        with pytest.raises(InvalidRequest, match=complaint):
            mesh.call("spawn_fleet", **arguments)
    for operation in ("fleet_status", "collect_results", "wait_fleet", "cancel_fleet", "resume_fleet"):
        with pytest.raises(NotFound, match="Fleet nope not found"):
            mesh.call(operation, fleet_id="nope")
    (latin := mesh.root / "caf\udce9").mkdir()
    with (
        BlockingClient(mesh.env, str(latin)) as client,
        pytest.raises(InvalidRequest, match=r"caf.* is not UTF-8"),
    ):
        client.call("spawn_fleet", agents=[sh("true")])
    assert mesh.call("list_fleets")["fleets"] == []


def test_agents_get_their_clients_directory_environment_and_umask(mesh):
    mesh.reconnect(DAEMON_STARTER="leak")
    mesh.call("ping")
    del mesh.env["DAEMON_STARTER"]
    (mesh.project / "sub").mkdir()
    umask = os.umask(0o027)
    try:
        mesh.reconnect(API_KEY="hunter2", ODD="caf\udce9")
        mesh.call("ping")
    finally:
        os.umask(umask)
    report = 'echo "$PWD|$(pwd -P)|$API_KEY|$DAEMON_STARTER|$(umask)|$MESHFLEET_AGENT_ID|$MESHFLEET_FLEET_ID|${#ODD}"'
    fleet, (agent,) = mesh.spawn(gated(report, cwd="sub"))
    mesh.pids(fleet)

    def holders():
        return [p.parent.name for p in mesh.home.rglob("*") if p.is_file() and b"hunter2" in p.read_bytes()]

    assert holders() == ["environments"]
    assert {stat.S_IMODE(p.stat().st_mode) for p in mesh.home.rglob("*") if not p.is_dir()} == {0o600}
    assert stat.S_IMODE(mesh.home.stat().st_mode) == 0o700
    (sub := mesh.project / "sub").joinpath("gate").touch()
    assert mesh.wait(fleet)["results"][0]["output"] == f"{sub}|{sub}|hunter2||0027|{agent}|{fleet}|4\n"
    until(lambda: not any((mesh.home / "environments").iterdir()))


def test_agents_queue_in_order_under_the_fleets_limit_and_the_meshs(mesh):
    mesh.reconnect(MESHFLEET_MAX_PARALLEL="3")
    one_by_one, _ = mesh.spawn(*(gated(name=f"n{n}") for n in range(5)), max_parallel=1)
    until(lambda: mesh.lines("starts"))
    wide, _ = mesh.spawn(*(gated(name=f"w{n}") for n in range(5)), max_parallel=50)
    until(lambda: len(mesh.lines("starts")) == 3)
    assert mesh.call("fleet_status", fleet_id=one_by_one)["counts"] == {"running": 1, "pending": 4}
    assert mesh.call("fleet_status", fleet_id=wide)["counts"] == {"running": 2, "pending": 3}
    (mesh.project / "gate").touch()
    assert mesh.wait(one_by_one)["status"] == mesh.wait(wide)["status"] == "complete"
    assert [name for name in mesh.lines("starts") if name[0] == "n"] == [f"n{n}" for n in range(5)]


def test_waiting_for_the_next_agent_reports_each_end_once(mesh):
    fleet, ids = mesh.spawn(gated(gate="late"), gated(gate="early"))
    still = mesh.call("wait_fleet", fleet_id=fleet, timeout_ms=10)
    assert not still["done"] and "still running" in still["message"]
    for gate, agent, done in (("early", ids[1], False), ("late", ids[0], True)):
        (mesh.project / gate).touch()
        reply = mesh.call("wait_fleet", fleet_id=fleet, until="next")
        assert ([result["agent_id"] for result in reply["results"]], reply["done"]) == ([agent], done)
    assert mesh.call("wait_fleet", fleet_id=fleet, until="next")["results"] == []
    assert len(mesh.call("wait_fleet", fleet_id=fleet, until="next", cursor=0)["results"]) == 2


def test_attaching_joins_only_a_running_fleet(mesh):
    fleet, _ = mesh.spawn(gated("echo first", name="first"), name="Nightly")
    spec = sh("cat", depends_on=["first"], idempotency_key="k")
    attached = mesh.call("attach_agent", fleet_id="nightly", **spec)
    assert (attached["fleet_id"], attached["agent_file"]) == (fleet, None)
    assert mesh.call("attach_agent", fleet_id="nightly", **spec) == attached
    (mesh.project / "gate").touch()
    _, second = mesh.wait(fleet)["results"]
    assert "first\n" in second["output"]
    with pytest.raises(Refused, match=f"Fleet {fleet} is complete, not running"):
        mesh.call("attach_agent", fleet_id=fleet, **sh("true"))


def test_nothing_runs_or_starts_once_a_cancel_has_returned(mesh):
    mesh.reconnect(MESHFLEET_MAX_PARALLEL="4")
    for size in (1, 3, 10, 30):  # the cancel lands at different points of the launches
        fleet, _ = mesh.spawn(*[sh("echo x >> starts; sleep 600 & wait")] * size, sh("exit 1"))
        assert mesh.call("cancel_fleet", fleet_id=fleet)["status"] == "cancelled"
        assert not mesh.agent_processes()
    starts = mesh.lines("starts")
    assert mesh.run(sh("sleep 0.2"))[0]["status"] == "complete"
    assert mesh.lines("starts") == starts


def test_one_agent_is_cancelled_and_only_it_is_resumed_in_the_new_callers_environment(mesh):
    fleet, ids = mesh.spawn(gated("echo $WHO", name="slow"), gated(gate="other", name="other"))
    until(lambda: len(mesh.lines("starts")) == 2)
    assert mesh.call("cancel_fleet", agent_id="slow")["counts"] == {"cancelled": 1, "running": 1}
    (mesh.project / "other").touch()
    assert mesh.wait(fleet)["status"] == "cancelled"
    (mesh.project / "gate").touch()
    mesh.reconnect(WHO="resumer")
    assert mesh.call("resume_fleet", fleet_id=fleet[:8])["agent_ids"] == ids[:1]
    assert [result["output"] for result in mesh.wait(fleet)["results"]] == ["resumer\n", "done\n"]
    assert sorted(mesh.lines("starts")) == ["other", "slow", "slow"]
    assert mesh.call("resume_fleet", fleet_id=fleet)["agent_ids"] == []


def test_a_follow_up_is_another_turn_of_the_same_conversation(mesh):
    mesh.fake_opencode("step('turn ' + os.environ['MESHFLEET_TURN'])")
    fleet, (agent, busy) = mesh.spawn({"role": "writer", "prompt": "draft"}, *idle("peer"))
    mesh.call("wait_fleet", fleet_id=fleet, until="next")
    with pytest.raises(Refused, match="still running"):
        mesh.pids(fleet) and mesh.call("follow_up", agent_id=busy, prompt="more")
    mesh.call("cancel_fleet", agent_id=busy)
    assert mesh.call("follow_up", agent_id="writer", prompt="shorten it")["turn"] == 2
    assert mesh.wait(fleet)["results"][0]["output"] == "turn 2"
    assert mesh.call("read_output", agent_id=agent, turn=1)["output"] == "turn 1"
    first, second = mesh.opencode_runs()
    assert agent in first["prompt"] and f"peer ({busy})" in first["prompt"]
    assert second["prompt"] == "shorten it" and "ses_1" in " ".join(second["argv"])


def test_a_name_means_this_projects_before_anothers(mesh):
    (elsewhere := mesh.root / "elsewhere").mkdir()
    ours, (our_agent,) = mesh.spawn(*idle("reviewer"), name="review")
    theirs, (their_agent,) = mesh.spawn(*idle("reviewer"), name="review", cwd=str(elsewhere))
    mesh.reconnect()
    assert mesh.call("fleet_status", fleet_id="review")["fleet"]["id"] == ours
    assert mesh.call("subscribe_inbox", agent_id="reviewer")["agent_id"] == our_agent
    assert mesh.call("cancel_fleet", agent_id="reviewer")["fleet_id"] == ours
    assert mesh.call("read_output", agent_id=their_agent[:4])["agent_id"] == their_agent
    with pytest.raises(NotFound):
        mesh.call("send_message", fleet_id=ours, to_agent_id=their_agent[:4], type="alert", payload="")
    assert mesh.call("fleet_status", fleet_id=theirs)["counts"] == {"running": 1}


def test_racing_spawns_with_one_key_make_one_fleet(mesh):
    request = {"agents": [sh("echo x >> starts")], "idempotency_key": "once"}
    clients = [mesh.client() for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        fleets = set(pool.map(lambda client: client.call("spawn_fleet", **request)["fleet_id"], clients))
    (fleet,) = fleets
    mesh.wait(fleet)
    assert mesh.lines("starts") == ["x"]
    with pytest.raises(InvalidRequest, match="different request"):
        mesh.call("spawn_fleet", **{**request, "name": "other"})


def test_fleets_are_listed_newest_first_in_pages_and_without_a_rate_limit(mesh):
    (mesh.project / "sub").mkdir()
    fleets = [
        mesh.spawn(sh(f"exit {n % 2}"), max_attempts=1, cwd="sub" if n < 2 else None)[0] for n in range(5)
    ]
    for fleet in fleets:
        mesh.wait(fleet)

    def listed(**filters):
        return [fleet["id"] for fleet in mesh.call("list_fleets", **filters)["fleets"]]

    first = mesh.call("list_fleets", limit=3)
    assert [f["id"] for f in first["fleets"]] + listed(cursor=first["next_cursor"]) == fleets[::-1]
    assert listed(status="failed") == [fleets[3], fleets[1]]
    assert listed(cwd="sub", status="complete") == [fleets[0]]
    assert (
        first["fleets"][1] | {"agent_count": 1, "agents_failed": 1, "agents_complete": 0}
        == first["fleets"][1]
    )
    assert all(mesh.agents(fleets[0]) for _ in range(700))


def test_output_is_read_live(mesh):
    chatty = "import os, time\nos.write(1, 'é'.encode() + b'\\xc3')\nwhile not os.path.exists('gate'): time.sleep(0.01)"
    fleet, (agent,) = mesh.spawn(py(chatty + "\nos.write(1, b'\\xa9'); os.write(2, b'warning')"))
    live = until(
        lambda: (reply := mesh.call("read_output", agent_id=agent, wait_ms=9000))["output"] and reply
    )
    assert (live["output"], live["next_offset"], live["eof"]) == ("é", 2, False)
    (mesh.project / "gate").touch()
    assert mesh.call("read_output", agent_id=agent, offset=2, wait_ms=9000)["output"] == "é"
    mesh.wait(fleet)
    assert mesh.call("read_output", agent_id=agent, offset=-3) | {"output": "é", "eof": True} == mesh.call(
        "read_output", agent_id=agent, offset=2
    )
    assert mesh.call("read_output", agent_id=agent, stream="stderr")["output"] == "warning"
