"""The real CLIs as Meshfleet's clients, after `meshfleet install`."""

import json

import pytest
from real_clis import CONFIGS, require, run_in, write
from scripted_model import call

pytestmark = pytest.mark.real_cli

HEADLESS = {
    "opencode": ["opencode", "run", "--title=test"],
    "claude": ["claude", "--print"],
    "codex": ["codex", "exec", "--config=mcp_servers.meshfleet.required=true", "-"],
    "gemini": ["gemini", "--skip-trust", "--allowed-mcp-server-names=meshfleet"],
}


def install(mesh, cli, *options, **variables):
    done = mesh.cli("install", cli, "--json", *options, **variables)
    return json.loads(done.stdout)


def test_each_cli_lists_the_tools_and_can_still_be_an_agent(mesh, model, cli):
    config = mesh.root / CONFIGS[cli]
    if cli != "claude":
        write(config, ("# Mine\n" if cli == "codex" else "// Mine\n") + config.read_text())
    before = config.read_text()
    assert install(mesh, cli)["status"] == "installed"
    assert config.read_text().startswith(before[:7])
    assert install(mesh, cli)["status"] == "unchanged"

    as_client = model.script("Hello")
    assert "Hello" in run_in(mesh, *HEADLESS[cli], input=as_client).stdout
    offered = model.requests[as_client][0]
    for tool in ("spawn_fleet", "get_health"):
        assert f"_{tool}" in offered.text or any(name.endswith(tool) for name in offered.tools)

    as_agent = model.script(
        call("send_message", to_agent_id="orchestrator", type="result", payload="Me"), "Sent"
    )
    fleet, (agent_id,) = mesh.spawn({"runtime": cli, "role": "inner", "prompt": as_agent})
    assert mesh.wait(fleet)["results"][0]["output"] == "Sent"
    (message,) = mesh.call("get_inbox", agent_id="orchestrator", fleet_id=fleet)["messages"]
    assert message["from_agent_id"] == agent_id
    assert not any(name.endswith("get_health") for name in model.requests[as_agent][0].tools)


def test_opencode_drives_a_fleet_from_spawn_to_results(mesh, model):
    require("opencode")
    assert install(mesh, "opencode")["status"] == "installed"
    agents = [
        {"role": "model", "prompt": model.script("Found one")},
        {"role": "shell", "prompt": "Found two", "command": ["cat"]},
    ]
    # The fleet's prompts are in a tool call, so only the agents' own requests follow their markers.
    driver = model.script(
        call("spawn_fleet", agents=agents),
        lambda request: call("wait_fleet", fleet_id=request.find(r'"fleet_id": ?"([^"]+)"')),
        lambda request: " and ".join(
            request.find(rf'"output": ?"(Found {word})"') for word in ("one", "two")
        ),
    )
    assert run_in(mesh, *HEADLESS["opencode"], input=driver).stdout.strip() == "Found one and Found two"


def test_force_replaces_another_installations_entry(mesh):
    require("claude")
    assert install(mesh, "claude", MESHFLEET_HOME=str(mesh.root / "other"))["status"] == "installed"
    assert "--force" in install(mesh, "claude")["error"]
    assert install(mesh, "claude", "--force")["status"] == "installed"
    findings = json.loads(mesh.cli("doctor", "--json").stdout)["findings"]
    assert [finding["level"] for finding in findings if finding["subject"] == "claude"] == ["ok"]
