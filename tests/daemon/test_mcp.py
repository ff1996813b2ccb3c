"""The stdio server, as MCP clients meet it."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import mcp
import psutil
import pytest
import trio
from harness import TestMesh, alive, idle, sh, until

from meshfleet.model.errors import MeshError, Unavailable
from meshfleet.model.wire import MAX_LINE_BYTES
from meshfleet.perf.sandbox import MESHFLEET

MODERN = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientCapabilities": {},
}


@pytest.mark.parametrize(("mode", "era"), [("legacy", "2025-"), ("auto", "2026-")])
async def test_the_official_client_runs_a_fleet_through_a_daemon_crash(mesh, mode, era):
    server = mcp.StdioServerParameters(
        command=MESHFLEET[0], args=MESHFLEET[1:], env=mesh.env, cwd=mesh.project
    )

    async def call(tool, **arguments):
        result = await client.call_tool(tool, arguments)
        return result.is_error, json.loads(result.content[0].text)

    async with mcp.Client(server, mode=mode) as client:
        assert client.protocol_version.startswith(era)
        assert "spawn_fleet" in [tool.name for tool in (await client.list_tools()).tools]
        _, spawned = await call("spawn_fleet", agents=json.dumps([sh("tr a-z A-Z", prompt="loud")]))
        await trio.to_thread.run_sync(mesh.kill_daemon)
        _, waited = await call("wait_fleet", fleet_id=spawned["fleet_id"])
        assert waited["results"][0]["output"] == "LOUD"
        failed, reply = await call("fleet_status", fleetId="x")
        assert failed and "Did you mean `fleet_id`" in reply["error"]


def test_tool_lists_are_small_and_flat(mesh):
    _, (agent,) = mesh.spawn(*idle("a"))
    for client, most in ((mesh.mcp(), 20_000), (mesh.as_agent(agent, mcp=True), 8_000)):
        listed = client.request("tools/list")
        text = json.dumps(listed, separators=",:")
        assert len(text) < most
        assert not any(word in text for word in ("$ref", "$defs", "anyOf", "oneOf", "allOf", '"type":['))
        assert all(
            tool["description"] and tool["inputSchema"]["type"] == "object" for tool in listed["tools"]
        )


def test_a_client_may_fall_back_from_discovery_to_the_handshake(mesh):
    client = mesh.mcp(greet=False)
    assert "2026-07-28" in client.request("server/discover", _meta=MODERN)["supportedVersions"]
    assert client.initialize()["protocolVersion"] == "2025-06-18"
    assert client.call("ping")["status"] == "ok"


def test_calls_in_flight_at_a_crash_get_an_answer_and_the_session_goes_on(mesh):
    client = mesh.mcp()
    fleet, (agent,) = mesh.spawn(*idle("a"))
    cancelled = client.send("tools/call", name="get_inbox", arguments={"agent_id": agent, "wait_ms": 50_000})
    client.write(
        json.dumps(
            {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": cancelled}}
        ).encode()
    )
    waiting = client.send("tools/call", name="wait_fleet", arguments={"fleet_id": fleet})
    client.call("ping")
    mesh.call("send_message", to_agent_id=agent, type="alert", payload="for the cancelled read")
    mesh.kill_daemon()
    reply = client.read()
    assert reply["id"] == waiting and "outcome is unknown" in reply["error"]["message"]
    following = client.send("ping")
    assert client.read() == {"jsonrpc": "2.0", "id": following, "result": {}}
    assert len(client.call("get_inbox", agent_id=agent)["messages"]) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a peer that its input went unread")
def test_a_call_that_the_dying_daemon_never_read_is_made_again(mesh):
    client = mesh.mcp()
    daemon = psutil.Process(client.call("get_health")["pid"])
    daemon.suspend()
    until(lambda: daemon.status() == psutil.STATUS_STOPPED)
    with ThreadPoolExecutor() as pool:
        spawning = pool.submit(client.call, "spawn_fleet", agents=[sh("true")])
        time.sleep(0.1)  # if the call is slower than this, it merely takes the usual way
        daemon.kill()
        fleet_id = spawning.result()["fleet_id"]
    assert [fleet["id"] for fleet in mesh.call("list_fleets")["fleets"]] == [fleet_id]


def test_a_waiting_call_sends_progress(mesh):
    client = mesh.mcp()
    fleet, _ = mesh.spawn(*idle("a"))
    client.send("tools/call", name="wait_fleet", arguments={"fleet_id": fleet}, _meta={"progressToken": "t"})
    note = client.read()
    assert (note["method"], note["params"]["progressToken"]) == ("notifications/progress", "t")


def test_bad_requests_get_an_error_and_harm_nobody(mesh):
    bystander, client = mesh.mcp(), mesh.mcp()
    call = b'{"jsonrpc":"2.0","id":%d,"method":"tools/call","params":{"name":"ping","arguments":{"x":%s}}}'
    for line, request_id, code in [
        (b"not json", None, -32700),
        (b"\xff\xfe", None, -32700),
        (b"[1, 2]", None, -32600),
        (b'{"id":5}', 5, -32600),
        (b'{"jsonrpc":"2.0","id":6,"method":"tools/call","params":[]}', 6, -32600),
        (b'{"jsonrpc":"2.0","id":7,"method":"no/such"}', 7, -32601),
        (call % (8, b'"\\ud83d"'), 8, -32700),
        (call % (9, b"[" * 100_000 + b"]" * 100_000), 9, -32700),
        (call % (10, b'"' + b"x" * MAX_LINE_BYTES + b'"'), 10, -32600),
    ]:
        client.write(b"\r\n" + line)
        reply = client.read()
        assert (reply["id"], reply["error"]["code"]) == (request_id, code)
    with pytest.raises(MeshError, match="Did you mean `spawn_fleet`"):
        client.call("spawn_flet")

    for junk in (b"GET / HTTP/1.1\r\n\r\n", b"[]\n"):
        with socket.socket(socket.AF_UNIX) as raw:
            raw.connect((mesh.home / "endpoint").read_text())
            raw.sendall(junk)
            assert b"error" in raw.recv(1000)
    assert client.call("get_health")["pid"] == bystander.call("get_health")["pid"]


def test_a_client_that_stops_reading_delays_nobody(mesh):
    stalled = mesh.mcp()
    for _ in range(100):
        stalled.send("tools/list")
    assert mesh.mcp().call("ping")["status"] == "ok"
    assert sorted(stalled.read()["id"] for _ in range(100)) == list(range(2, 102))


def test_twenty_clients_that_start_together_get_one_daemon(mesh):
    (mesh.project / "trio.py").write_text("raise SystemExit('the project must not shadow our imports')")
    clients = [mesh.mcp(greet=False, PYTHONPATH=str(mesh.project)) for _ in range(20)]
    with ThreadPoolExecutor(20) as pool:
        pids = set(pool.map(lambda client: client.initialize() and client.call("get_health")["pid"], clients))
    assert mesh.daemons() == [*pids]


def test_the_relay_answers_and_exits_at_the_end_of_its_input_and_the_idle_daemon_follows(mesh):
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}
    request = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello})
    done = mesh.cli(input=request, MESHFLEET_IDLE_EXIT_MS="300")
    assert (done.returncode, json.loads(done.stdout)["result"]["serverInfo"]["name"]) == (0, "meshfleet")
    until(lambda: not mesh.processes())


def test_the_relay_loads_nothing_heavy(mesh):
    loaded = "import sys, meshfleet.client.relay, meshfleet.processes.launcher; print(*sys.modules)"
    modules = subprocess.run(
        [MESHFLEET[0], "-c", loaded], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "meshfleet.client.relay" in modules and not {"trio", "mcp", "msgspec", "psutil"} & set(modules)


def test_a_home_too_deep_for_a_socket_works_and_leaves_nothing_behind(tmp_path):
    mesh = TestMesh(tmp_path / ("deep " * 30))
    try:
        assert mesh.run(sh("echo ok"))[0]["output"] == "ok\n"
        path, pid = (mesh.home / "endpoint").read_text(), mesh.call("get_health")["pid"]
        os.kill(pid, signal.SIGTERM)
        until(lambda: not alive(pid))
        assert not os.path.exists(os.path.dirname(path))
    finally:
        mesh.close()


@pytest.mark.parametrize(("name", "complaint"), [("ledger.db", "damaged"), ("config.toml", "config.toml")])
def test_a_daemon_that_cannot_start_says_why_and_keeps_the_file(mesh, name, complaint):
    mesh.home.mkdir()
    (mesh.home / name).write_text("junk " * 1000)
    with pytest.raises(MeshError, match=complaint) as raised:
        mesh.mcp()
    assert not isinstance(raised.value, Unavailable)
    assert (mesh.home / name).read_text() == "junk " * 1000
    (mesh.home / name).unlink()
    until(lambda: not mesh.daemons())
    assert mesh.call("ping")["status"] == "ok"


def test_the_home_is_hidden_from_git_but_an_ignore_file_of_the_users_is_kept(mesh):
    mesh.call("ping")
    ignored = mesh.home / ".gitignore"
    assert ignored.read_text() == "*\n"
    ignored.write_text("*\n!config.toml\n")
    mesh.kill_daemon()
    mesh.call("ping")
    assert ignored.read_text() == "*\n!config.toml\n"
