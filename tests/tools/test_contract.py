"""All 27 tools of the TypeScript Meshfleet, called over MCP with its arguments, give its result fields."""

import uuid

import pytest

from meshfleet.model.errors import MeshError

TALLY = (
    "status quorum approvals declines pending required_signoffs signoffs_met reachable "
    "approval_weight decline_weight pending_weight total_weight weights"
)


def has(record, fields):
    assert set(fields.split()) <= set(record)
    return record


def test_the_originals_tools_keep_their_contract(mesh):
    mesh.fake_opencode("import time\nwhile not os.path.exists('gate'): time.sleep(0.01)\nstep('done')")
    personas = mesh.project / ".opencode" / "agents"
    personas.mkdir(parents=True)
    (personas / "auditor.md").write_text("---\ndescription: Audits encryption\nmode: subagent\n---\nAudit.\n")
    client, used = mesh.mcp(), set()

    def call(tool, fields, **arguments):
        used.add(tool)
        return has(client.call(tool, **arguments), fields)

    assert call("ping", "status timestamp")["status"] == "ok"
    listed = call("list_agents", "count agents")["agents"]
    assert "auditor" in [has(persona, "filename name description mode")["filename"] for persona in listed]

    specs = [{"role": "lead", "prompt": "Plan"}, {"role": "security", "prompt": "Audit", "agent": "auditor"}]
    spawned = call("spawn_fleet", "fleet_id agent_ids", agents=specs)
    fleet, (a, b) = spawned["fleet_id"], spawned["agent_ids"]
    assert uuid.UUID(fleet).version == uuid.UUID(a).version == 4
    c = call(
        "attach_agent", "agent_id fleet_id role agent_file message", fleet_id=fleet, role="r", prompt="p"
    )["agent_id"]
    assert call("set_fleet_timeout", "ok timeout_ms", fleet_id=fleet, timeout_ms=600_000)["ok"]

    mail = {"from_agent_id": a, "to_agent_id": b, "fleet_id": fleet, "type": "handoff", "payload": "p"}
    sent = call("send_message", "message_id recipients", **mail, correlation_id="c")["message_id"]
    (broadcast,) = call("send_messages", "results", messages=[{**mail, "to_agent_id": "*"}])["results"]
    assert has(broadcast, "message_id recipients")["recipients"] == [b, c]
    first, second = call("get_inbox", "messages", agent_id=b, since=0)["messages"]
    has(first, "id from_agent_id to_agent_id fleet_id type payload correlation_id timestamp acknowledged")
    has(second, "recipients")
    noted = call("receipt", "receipt", agent_id=b, message_id=sent, action="seen", note="n")["receipt"]
    has(noted, "message_id agent_id action timestamp note")
    assert call("ack_message", "ok", agent_id=b, message_id=sent)["ok"]
    assert {
        receipt["action"] for receipt in call("get_receipts", "receipts", message_id=sent)["receipts"]
    } == {"seen", "ack"}
    call("subscribe_inbox", "agent_id stream_url served_by_this_process_only instructions", agent_id=b)

    skills = {"role": "dba", "skills": ["postgres"], "model": "m", "context_window": 200_000}
    call("register_capability", "ok agent_id fleet_id", agent_id=c, fleet_id=fleet, **skills)
    for description, best in (("tune postgres", c), ("check the encryption", b)):
        match = call("route_work", "matches", description=description, top_n=2)["matches"][0]
        assert has(match, "agent_id score role weight")["agent_id"] == best
    call(
        "record_routing_outcome",
        "ok agent_id capability_key success",
        agent_id=c,
        capability_key="sql",
        success=True,
    )

    terms = {
        "voters": [b, c],
        "required_signoffs": [b],
        "silence_policy": "abstain",
        "weights": {b: 2},
        "deadline": 2**50,
    }
    opened = call(
        "open_ratification",
        "message_id tally",
        proposer=a,
        fleet_id=fleet,
        subject="s",
        quorum=3,
        payload="p",
        **terms,
    )
    has(opened["tally"], TALLY)
    assert call("sweep_ratifications", "checked resolved") == {"checked": 1, "resolved": {}}
    for voter, status in ((b, "open"), (c, "ratified")):
        voted = call(
            "cast_vote",
            "ok status tally",
            agent_id=voter,
            message_id=opened["message_id"],
            approve=True,
            note="n",
        )
        assert voted["status"] == status
    assert (
        call("tally_ratification", "status tally", message_id=opened["message_id"])["tally"][
            "approval_weight"
        ]
        == 3
    )

    saved = call("save_fleet_template", "template", name="duo", agents=specs, description="d")["template"]
    assert has(saved, "name description agents created_at version")["version"] == 1
    assert [template["name"] for template in call("list_fleet_templates", "templates")["templates"]] == [
        "duo"
    ]
    assert call("spawn_from_template", "spec", name="duo")["spec"]["agents"] == specs

    (mesh.project / "gate").touch()
    mesh.wait(fleet)
    state = call("fleet_status", "fleet agents", fleet_id=fleet)
    assert has(state["fleet"], "id status created_at completed_at timeout_ms")["status"] == "complete"
    has(
        state["agents"][1],
        "id fleet_id role prompt status agent_file pid output started_at completed_at runtime_agent",
    )
    (summary,) = call("list_fleets", "fleets")["fleets"]
    has(summary, "id status created_at completed_at agent_count agents_complete agents_failed agents_running")
    results = call("collect_results", "fleet_id results", fleet_id=fleet)["results"]
    assert [has(result, "role status output")["output"] for result in results] == ["done"] * 3
    audit = call("verify_ledger", "ok errors warnings counts findings")
    assert (
        audit["ok"] and has(audit["counts"], "fleets agents messages receipts ratifications")["messages"] == 3
    )
    health = call(
        "get_health", "status uptime_ms fleets agents messages capabilities events abandoned_fleets"
    )
    assert has(health, "ledger_bytes events_log_bytes last_event_timestamp")["status"] == "ok"
    assert len(used) == 27 and used <= {tool["name"] for tool in client.request("tools/list")["tools"]}

    for tool, arguments, words in [
        ("attach_agent", {"fleet_id": "X", "role": "r", "prompt": "p"}, "Fleet X not found"),
        ("receipt", {"agent_id": a, "message_id": "X", "action": "seen"}, "No such message: X"),
        ("subscribe_inbox", {"agent_id": "X"}, 'Agent "X" not found'),
        ("tally_ratification", {"message_id": "X"}, "No such ratification: X"),
        ("spawn_from_template", {"name": "x"}, 'Template "x" not found'),
    ]:
        with pytest.raises(MeshError, match=words):
            client.call(tool, **arguments)
