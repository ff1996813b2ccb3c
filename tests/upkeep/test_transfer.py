import codecs
import contextlib
import copy
import json
import random
import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from harness import TestMesh, idle, py, sh, until
from repositories import contents

from meshfleet.model.errors import InvalidRequest, Refused

LEDGERS = Path(__file__).parents[1] / "fixtures/ledgers"
NEWER = json.loads((LEDGERS / "v0.15/export.json").read_bytes())


def take(mesh, document, **options):
    text = document if isinstance(document, bytes) else json.dumps(document).encode()
    (mesh.project / "ledger.json").write_bytes(text)
    return mesh.call("import_ledger", path="ledger.json", **options)


def exported(mesh):
    return json.loads(Path(mesh.call("export_ledger", path="out.json")["path"]).read_bytes())


def inbox(mesh, agent_id):
    return mesh.call("get_inbox", agent_id=agent_id)["messages"]


def test_the_originals_ledgers_arrive_whole_and_stay_untouched(mesh):
    old = shutil.copytree(LEDGERS, mesh.root / "old")
    before = contents(old)
    rehearsal = mesh.call("import_ledger", path="~/old/v0.15", dry_run=True)
    assert mesh.call("list_fleets")["fleets"] == []
    newer = mesh.call("import_ledger", path="~/old/v0.15/agent-mesh.db")
    expected = json.loads((old / "v0.15/expected-counts.json").read_bytes())
    kinds = ("fleets", "agents", "messages", "receipts", "ratifications", "capabilities", "templates")
    assert rehearsal["imported"] == newer["imported"] == {kind: expected[kind] for kind in kinds}
    assert take(mesh, NEWER)["imported"] == {}

    for agent_id, message_ids in NEWER["inboxes"].items():
        mail = [{name: value for name, value in m.items() if name != "seq"} for m in inbox(mesh, agent_id)]
        assert mail == [NEWER["messages"][message_id] for message_id in message_ids]
    for fleet_id in NEWER["fleets"]:
        results = mesh.call("wait_fleet", fleet_id=fleet_id, until="next")["results"]
        agents = [agent for agent in NEWER["agents"].values() if agent["fleet_id"] == fleet_id]
        for field in ("role", "status", "output", "error"):
            assert [result[field] for result in results] == [agent[field] for agent in agents]
    passed, still_open = NEWER["ratifications"]
    assert mesh.call("tally_ratification", message_id=passed)["tally"]["approval_weight"] == 3
    assert mesh.call("route_work", description="react")["matches"][0]["role"] == "frontend reviewer"
    assert len(mesh.call("spawn_from_template", name="code-review")["spec"]["agents"]) == 3

    older = mesh.call("import_ledger", path="~/old/v0.8.4/agent-mesh.json")
    assert older["imported"] == {"fleets": 2, "agents": 5, "messages": 4, "receipts": 1, "capabilities": 1}
    assert [note["record"] for note in older["skipped"]] == [
        "capabilities/undefined",
        "templates/code-review@v1",
    ]
    assert "could not broadcast" in older["changed"][0]["why"]
    verdict = mesh.call("verify_ledger")
    assert [finding["check"] for finding in verdict["findings"]] == ["ratification.vote_changed"]
    assert contents(old) == before

    signer = NEWER["ratifications"][still_open]["required_signoffs"][0]
    assert (
        mesh.call("cast_vote", message_id=still_open, agent_id=signer, approve=True)["status"] == "ratified"
    )
    with pytest.raises(Refused, match="imported"):
        mesh.call("follow_up", agent_id=signer, prompt="more")


def test_commits_that_are_still_in_the_write_ahead_log_are_read(mesh):
    source = shutil.copy(LEDGERS / "v0.15/agent-mesh.db", mesh.project)
    with contextlib.closing(sqlite3.connect(source, isolation_level=None)) as database:
        database.execute("PRAGMA journal_mode = WAL")
        late = {"id": "late", "status": "running", "created_at": 5}
        database.execute(
            "INSERT INTO fleets VALUES ('late', ?, NULL), ('bad', '{', NULL)", [json.dumps(late)]
        )
        reply = mesh.call("import_ledger", path="agent-mesh.db")
    assert [note["record"] for note in reply["skipped"]] == ["fleets/bad"]
    assert mesh.call("fleet_status", fleet_id="late")["fleet"]["status"] == "interrupted"


def test_a_sparse_ledger_with_no_version(mesh):
    agent = {"fleet_id": "f", "status": "running", "started_at": 9}
    ledger = {
        "agents": {
            "a": agent | {"id": "a", "output": "cut \ud83d \\ud83d 😀", "pid": 1},
            "b": agent | {"id": "b", "status": "complete", "output": "o" * 300_000, "error": "e" * 90_000},
            "c": agent | {"id": "../c"},
        },
        "inboxes": {"a": ["gone"]},
        "templates": {
            "t": {"name": "t", "created_at": 1, "agents": [{"role": "r", "prompt": r"{{x}} \{{y}}"}]}
        },
    }
    reply = take(mesh, codecs.BOM_UTF8 + json.dumps(ledger, indent=1).replace("\n", "\r\n").encode())
    assert [note["record"] for note in reply["skipped"]] == ["inboxes/a:gone", "agents/../c"]
    results = mesh.wait("f")
    assert results["status"] == results["results"][0]["status"] == "interrupted"
    assert results["results"][0]["output"] == "cut \ufffd \\ud83d 😀"
    assert mesh.call("read_output", agent_id="b")["size"] == 300_000
    assert mesh.call("read_output", agent_id="b", stream="stderr")["size"] == 90_000
    fleet = mesh.call("spawn_fleet", template="t", max_attempts=1)["fleet_id"]
    assert mesh.agents(fleet)[0]["prompt"] == r"{{x}} \{{y}}"
    assert mesh.call("verify_ledger")["findings"] == []


def test_whatever_is_wrong_with_a_source_the_ledger_stays_sound(mesh):
    def places(node):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            if isinstance(node[key], dict | list):
                yield from places(node[key])

    def damaged(document, kinds):
        """Many copies of every record under ids of their own, with a fault here and there."""
        whole = {kind: type(document[kind])() for kind in kinds}
        ids = [*NEWER["fleets"], *NEWER["agents"], *NEWER["messages"], "code-review"]
        for number in range(100):
            text = json.dumps({kind: document[kind] for kind in kinds})
            for name in ids:
                text = text.replace(name, f"{name}-{len(kinds)}-{number}")
            for kind, records in json.loads(text).items():
                for node, key in rng.sample(list(places(records)), 2) if records else ():
                    node[key] = copy.copy(
                        rng.choice([None, 0, -1, 1.5, 10**30, "", "*", "ack", [], {}, True])
                    )
                whole[kind].update(records) if isinstance(records, dict) else whole[kind].extend(records)
        return document | whole

    rng = random.Random(1)
    take(mesh, NEWER)
    ours = exported(mesh)
    for document in (NEWER, ours):
        reply = take(mesh, damaged(document, list(document)[1:]))
        assert reply["skipped_count"] > 100 < reply["imported"]["messages"]
        verdict = mesh.call("verify_ledger")
        assert verdict["ok"], verdict["findings"][:5]


def test_a_repeat_finishes_an_import_that_was_killed(mesh):
    model = next(message for message in NEWER["messages"].values() if not message["acknowledged"])
    mail = {f"m{n}": model | {"id": f"m{n}", "payload": "x" * 2000} for n in range(5000)}
    (mesh.project / "ledger.json").write_text(json.dumps({"agents": NEWER["agents"], "messages": mail}))
    with ThreadPoolExecutor() as pool:
        pool.submit(mesh.client().call, "import_ledger", path="ledger.json")
        until(lambda: mesh.call("get_health")["messages"])
        mesh.kill_daemon()
    assert mesh.retrying("verify_ledger")["findings"] == []
    mesh.call("import_ledger", path="ledger.json")
    assert [entry["message"]["id"] for entry in exported(mesh)["messages"]] == list(mail)
    mesh.call("prune_ledger", older_than_ms=10**12)
    assert list(mesh.home.glob(".importing-*")) == []


def test_what_is_no_ledger_is_refused_by_name(mesh):
    for document, complaint in [
        (b'{"fleets": {', "cannot be read as a ledger"),
        ({"name": "a package"}, "no ledger"),
        ({"schema_version": 3}, "has schema_version 3"),
        ({"fleets": NEWER["fleets"], "agents": [1]}, "`agents` is wrong"),
        (b"SQLite format 3\0 and no more", "not a database"),
    ]:
        with pytest.raises(InvalidRequest, match=complaint):
            take(mesh, document)
    with pytest.raises(InvalidRequest, match="is a Meshfleet store"):
        mesh.call("import_ledger", path=str(mesh.home / "ledger.db"))
    with pytest.raises(Refused, match="is not an export"):
        mesh.call("export_ledger", path="ledger.json")
    assert mesh.call("list_fleets")["fleets"] == []


def test_an_export_reads_back_whole(mesh, tmp_path):
    mesh.reconnect(SOME_KEY="do-not-export")
    fleet, (_, reader, _) = mesh.spawn(
        sh("echo turn $MESHFLEET_TURN", name="last", depends_on=["long"]),
        py("import os; os.write(1, b'\\xff' * 300_000)", name="long"),
        sh("echo no; exit 1", max_attempts=1),
    )
    mesh.wait(fleet)
    mesh.call("follow_up", agent_id="last", prompt="again")
    mesh.wait(fleet)
    sent = [mesh.call("send_message", to_agent_id="*", type="alert", payload=f"é{n}") for n in range(2)]
    mesh.call("ack_message", agent_id=reader, message_id=sent[0]["message_id"])
    inbox(mesh, reader)
    mesh.call("send_message", from_agent_id=reader, to_agent_id="orchestrator", type="result", payload="")
    mesh.call("open_ratification", subject="Ship", quorum=2)
    mesh.call("register_capability", agent_id="outsider", fleet_id=fleet, role="dba", skills=["sql"])
    mesh.call("record_routing_outcome", agent_id="outsider", capability_key="sql", success=True)
    mesh.call("save_fleet_template", name="t", agents=[sh("true")])
    first = exported(mesh)
    assert all(first.values())
    assert take(mesh, first)["imported"] == {}

    with contextlib.closing(TestMesh(tmp_path / "second")) as other:
        assert take(other, first)["skipped"] == []
        assert other.call("verify_ledger")["findings"] == []
        second = exported(other)
        second["events"] = [event for event in second["events"] if event["event"] != "agent_imported"]
        for entry in (*first["agents"], *second["agents"]):
            del entry["agent"]["ended"]
        assert second == first

        running, _ = mesh.spawn(*idle("busy"))
        until(lambda: mesh.agents(running)[0]["status"] == "running")
        backup = exported(mesh)
        assert "do-not-export" not in json.dumps(backup) and "token_hash" not in json.dumps(backup)
        assert take(other, backup)["imported"]["agents"] == 1
        assert other.wait(running)["status"] == "interrupted"
        assert other.call("resume_fleet", fleet_id=running)["agent_ids"]
