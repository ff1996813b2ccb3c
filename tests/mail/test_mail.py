"""Mail through the daemon."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import gated, idle, sh, until

from meshfleet.model.errors import InvalidRequest, NotFound, Refused


def send(client, to, payload="hello", kind="handoff", **more):
    return client.call("send_message", to_agent_id=to, type=kind, payload=payload, **more)


def payloads(client, **arguments):
    return [message["payload"] for message in client.call("get_inbox", **arguments)["messages"]]


def test_a_sender_can_tell_queued_from_delivered_from_acknowledged(mesh):
    fleet, (a, b, c) = mesh.spawn(*idle("a", "b", "c"))
    sent = send(mesh, "*", from_agent_id=a, fleet_id=fleet, correlation_id="x")
    message_id = sent["message_id"]
    assert sent["recipients"] == [b, c] and str(uuid.UUID(message_id)) == message_id

    def delivery():
        return list(mesh.call("get_receipts", message_id=message_id)["delivery"].values())

    assert delivery() == ["queued", "queued"]
    (message,) = mesh.call("get_inbox", agent_id=b)["messages"]
    assert (message["to_agent_id"], message["correlation_id"], message["acknowledged"]) == ("*", "x", False)
    assert delivery() == ["delivered", "queued"]
    seen = mesh.call("receipt", agent_id=b, message_id=message_id, action="seen", note="later")
    assert mesh.call("receipt", agent_id=b, message_id=message_id, action="seen") == seen
    assert payloads(mesh, agent_id=b) == ["hello"] and not payloads(
        mesh, agent_id=b, since=message["timestamp"]
    )

    acks = [mesh.call("ack_message", agent_id=agent, message_id=message_id)["ok"] for agent in (a, b, b)]
    assert acks == [False, True, True] and not mesh.call("ack_message", agent_id=b, message_id="nope")["ok"]
    assert delivery() == ["acknowledged", "queued"] and not payloads(mesh, agent_id=b)
    mesh.call("ack_message", agent_id=c, message_id=message_id)
    assert mesh.call("list_messages", fleet_id=fleet)["messages"][0]["acknowledged"]
    assert len(mesh.call("get_receipts", message_id=message_id)["receipts"]) == 3


def test_a_typo_is_an_error_and_a_batch_is_all_or_nothing(mesh):
    fleet, (alice, *_) = mesh.spawn(
        sh("", name="alice", role="reviewer"), sh("", role="twin"), sh("", role="twin")
    )
    assert all(send(mesh, name)["recipients"] == [alice] for name in ("Alice", "reviewer", alice[:8]))
    good = {"to_agent_id": alice, "fleet_id": fleet, "type": "alert", "payload": "é" * 32_768}
    for wrong, error, complaint in [
        ({"to_agent_id": "alise"}, NotFound, f"orchestrator, alice \\({alice}\\), twin"),
        ({"from_agent_id": "nobody"}, NotFound, "nobody"),
        ({"fleet_id": "nowhere"}, NotFound, "nowhere"),
        ({"to_agent_id": "twin"}, InvalidRequest, "could be any of"),
        ({"type": "gossip"}, InvalidRequest, "request_help"),
        ({"payload": good["payload"] + "x"}, InvalidRequest, "65537 bytes"),
    ]:
        with pytest.raises(error, match=complaint) as raised:
            mesh.call("send_messages", messages=[good, {**good, **wrong}])
        assert "messages[1]" in str(raised.value)
    with pytest.raises(InvalidRequest, match="length <= 1000"):
        mesh.call("send_messages", messages=[{**good, "payload": ""}] * 1001)
    with pytest.raises(NotFound):
        mesh.call("get_inbox", agent_id="alise")
    assert mesh.call("get_health")["messages"] == 3

    mesh.call("register_capability", agent_id="outsider", fleet_id=fleet, role="r", skills=["x"])
    send(mesh, "outsider", good["payload"], fleet_id=fleet)
    assert payloads(mesh, agent_id="outsider") == [good["payload"]]


def test_an_inbox_is_paged_in_order_and_waited_for(mesh):
    _, (agent,) = mesh.spawn(*idle("a"))
    texts = [f"{n:0200}" for n in range(1000)]
    batch = {"messages": [{"to_agent_id": agent, "type": "result", "payload": text} for text in texts]}
    assert mesh.call("send_messages", **batch, idempotency_key="k") == mesh.call(
        "send_messages", **batch, idempotency_key="k"
    )
    seen, reply = [], {"cursor": 0, "more": True}
    while reply.get("more"):
        reply = mesh.call("get_inbox", agent_id=agent, cursor=reply["cursor"])
        assert len(json.dumps(reply, separators=",:")) < 51_000
        seen += [message["payload"] for message in reply["messages"]]
    assert seen == texts
    assert payloads(mesh, agent_id=agent, cursor=reply["cursor"], wait_ms=10) == []
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(payloads, mesh.client(), agent_id=agent, cursor=reply["cursor"], wait_ms=50_000)
        send(mesh, agent, "at last")
        assert waiting.result() == ["at last"]


def test_an_agent_is_itself_and_hears_of_unread_mail(mesh):
    fleet, (a, b) = mesh.spawn(*idle("a", "b"))
    agent = mesh.as_agent(a)
    to_b = send(agent, "b")["message_id"]
    assert mesh.call("get_inbox", agent_id=b)["messages"][0]["from_agent_id"] == a
    council = mesh.call("open_ratification", subject="s", quorum=2)["message_id"]
    for operation, arguments in [
        ("send_message", {"from_agent_id": b, "to_agent_id": a, "type": "alert", "payload": ""}),
        ("send_message", {"from_agent_id": "orchestrator", "to_agent_id": b, "type": "alert", "payload": ""}),
        ("get_inbox", {"agent_id": "b"}),
        ("subscribe_inbox", {"agent_id": b}),
        ("ack_message", {"agent_id": b, "message_id": to_b}),
        ("receipt", {"agent_id": b, "message_id": to_b, "action": "seen"}),
        ("cast_vote", {"agent_id": b, "message_id": council, "approve": True}),
        ("open_ratification", {"proposer": b, "subject": "s", "quorum": 1}),
        ("list_messages", {"fleet_id": fleet}),
    ]:
        with pytest.raises(Refused):
            agent.call(operation, **arguments)
    assert agent.call("ping")["unread_mail"] == 1
    assert "unread_mail" not in agent.call("get_inbox", agent_id="a")

    token = (mesh.home / "runs" / f"{a}.1" / "token").read_text()
    assert not any(token.encode() in path.read_bytes() for path in mesh.home.glob("ledger.db*"))
    (mesh.home / "runs" / f"{a}.1" / "token").write_text(b + token.removeprefix(a))
    with pytest.raises(Refused, match="token is not valid"):
        mesh.as_agent(a).call("ping")


def test_a_question_for_the_orchestrator_ends_its_wait_once(mesh):
    fleet, (a,) = mesh.spawn(*idle("a"))
    other, _ = mesh.spawn(*idle("b"))
    agent = mesh.as_agent(a)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(mesh.client().call, "wait_fleet", fleet_id=fleet)
        send(agent, "orchestrator", "for later", "result")
        send(agent, "orchestrator", "Which database?", "question")
        (question,) = waiting.result()["questions"]
    assert question["payload"] == "Which database?"
    assert "questions" not in mesh.call("wait_fleet", fleet_id=fleet, timeout_ms=10)
    assert (
        payloads(mesh, fleet_id=other) == []
        and len(payloads(mesh, agent_id="orchestrator", fleet_id=fleet)) == 2
    )
    send(mesh, a, "SQLite", "result", correlation_id=question["id"])
    assert [(m["from_agent_id"], m["fleet_id"]) for m in agent.call("get_inbox")["messages"]] == [
        ("orchestrator", fleet)
    ]

    child = agent.call("spawn_fleet", agents=idle("child"))
    assert send(mesh.as_agent(child["agent_ids"][0]), "orchestrator", "Why?", "request_help")[
        "recipients"
    ] == [a]
    assert agent.call("wait_fleet", fleet_id=child["fleet_id"])["questions"][0]["payload"] == "Why?"


def test_mail_wakes_a_finished_agent_once_whenever_it_comes(mesh):
    fleet, (agent,) = mesh.spawn(gated("cat >> heard"), wake_on_mail=True, max_turns=1000)
    send(mesh, agent, "<read in time>")
    mesh.as_agent(agent).call("get_inbox")
    send(mesh, agent, "<before>")
    (mesh.project / "gate").touch()
    mesh.wait(fleet)
    assert mesh.agents(fleet)[0]["turn"] == 2
    racing = [f"<{n}>" for n in range(150)]  # these land before, during and after many finishes
    for text in racing:
        send(mesh, agent, text)
    assert mesh.wait(fleet)["status"] == "complete"
    heard = (mesh.project / "heard").read_text()
    assert [heard.count(text) for text in ("<read in time>", "<before>", *racing)] == [0] + [1] * 151


def test_waking_is_opt_in_and_ends_at_max_turns_or_a_cancel(mesh):
    def turns_after_mail(*agents, cancel=False, **options):
        fleet, (agent, *_) = mesh.spawn(sh("true"), *agents, **options)
        until(lambda: mesh.agents(fleet)[0]["status"] == "complete")
        if cancel:
            mesh.call("cancel_fleet", fleet_id=fleet)
        for _ in range(4):
            send(mesh, agent)
            mesh.wait(fleet)
        assert len(payloads(mesh, agent_id=agent)) == 4
        return mesh.agents(fleet)[0].get("turn", 1)

    assert turns_after_mail() == 1
    assert turns_after_mail(wake_on_mail=True, max_turns=3) == 3
    assert turns_after_mail(*idle("b"), wake_on_mail=True, cancel=True) == 1


def test_mail_is_stored_even_where_a_limit_forbids_waking_for_it(mesh):
    _, (sender,) = mesh.spawn(*idle("sender"))
    fleet, (spent,) = mesh.spawn(sh("true"), wake_on_mail=True, max_launches=1)
    mesh.wait(fleet)
    send(mesh.as_agent(sender), spent)
    assert mesh.call("fleet_status", fleet_id=fleet)["fleet"]["status"] == "complete"
    assert payloads(mesh, agent_id=spent) == ["hello"]


def test_a_flood_of_broadcasts_is_refused(mesh):
    fleet, _ = mesh.spawn(*idle(*map(str, range(101))), max_parallel=1)
    with pytest.raises(InvalidRequest, match="over 100000 deliveries"):
        mesh.call(
            "send_messages",
            messages=[{"to_agent_id": "*", "fleet_id": fleet, "type": "alert", "payload": ""}] * 1000,
        )


def test_a_councils_deadline_fires_by_itself_and_a_late_vote_does_not_count(mesh):
    fleet, (a, b, c) = mesh.spawn(*idle("a", "b", "c"))
    proposal = {"proposer": a, "fleet_id": fleet, "subject": "Ship it?", "quorum": 2}
    for wrong, complaint in [
        ({"quorum": 3}, "above the voters' total weight of 2"),
        ({"weights": {"a": 2}}, "cannot vote"),
        ({"required_signoffs": ["c"], "voters": ["b", "a"]}, "cannot vote"),
    ]:
        with pytest.raises(InvalidRequest, match=complaint):
            mesh.call("open_ratification", **{**proposal, **wrong})
    council = mesh.call("open_ratification", **proposal, deadline=mesh.call("ping")["timestamp"] + 700)[
        "message_id"
    ]
    with pytest.raises(InvalidRequest, match="reserved"):
        mesh.call("receipt", agent_id=c, message_id=council, action="r-ack")
    with pytest.raises(Refused, match="not a voter"):
        mesh.call("cast_vote", agent_id=a, message_id=council, approve=True)
    assert until(lambda: mesh.events(fleet, "ratification_resolved"))[0]["status"] == "expired"
    for voter in (b, c):
        late = mesh.call("cast_vote", agent_id=voter, message_id=council, approve=True)
        assert (late["ok"], late["status"], late["tally"]["approvals"]) == (False, "expired", [])
