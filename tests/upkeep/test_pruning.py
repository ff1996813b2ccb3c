import json
import shutil
import time
from pathlib import Path

import pytest
from harness import gated, idle, py, sh
from repositories import Repository, write

from meshfleet.model.errors import InvalidRequest

HOUR = 3_600_000


def fleets(mesh):
    return {fleet["id"] for fleet in mesh.call("list_fleets")["fleets"]}


def test_old_history_goes_and_what_is_active_stays(mesh):
    ledger = json.loads((Path(__file__).parents[1] / "fixtures/ledgers/v0.8.4/agent-mesh.json").read_bytes())
    stray = next(iter(ledger["messages"].values())) | {"id": "stray", "fleet_id": "none", "timestamp": 1}
    old = {"id": "old", "status": "complete", "created_at": 1, "completed_at": 2}
    write(mesh.project, {"old.json": json.dumps({"fleets": {"old": old}, "messages": {"stray": stray}})})
    mesh.call("import_ledger", path="old.json")

    done, _ = mesh.spawn(py("print('x' * 300_000)"), py("print('x' * 200_000)"))
    mesh.wait(done)
    mail = [{"to_agent_id": "*", "type": "alert", "payload": "x" * 2000}] * 500
    mesh.call("send_messages", messages=mail)
    mesh.call("open_ratification", subject="No deadline", quorum=1)
    mesh.call("register_capability", agent_id="outsider", fleet_id=done, role="dba", skills=["sql"])

    parent, (boss,) = mesh.spawn(gated())
    child = mesh.as_agent(boss).call("spawn_fleet", agents=idle("child"))
    (mesh.project / "gate").touch()
    mesh.wait(parent)
    sender, voting = (mesh.spawn(sh("true"))[0] for _ in range(2))
    mesh.call("open_ratification", subject="Soon", quorum=1, deadline=time.time() * 1000 + HOUR)
    mesh.call("send_message", fleet_id=sender, to_agent_id=child["agent_ids"][0], type="alert", payload="!")
    mesh.wait(sender), mesh.wait(voting)

    reply = mesh.call("prune_ledger", older_than_ms=HOUR)
    assert (reply["fleets"], reply["messages"], reply["spared"]) == (1, 1, [])
    assert [event["pruned_fleet_id"] for event in mesh.events(name="fleet_pruned")] == ["old"]
    rehearsal = mesh.call("prune_ledger", older_than_ms=0, dry_run=True)
    assert done in fleets(mesh)
    reply = mesh.call("prune_ledger", older_than_ms=0)
    assert reply | {"message": ""} == rehearsal | {"message": ""}
    assert (reply["agents"], reply["messages"]) == (2, 501)
    assert [spared["fleet_id"] for spared in reply["spared"]] == [parent, sender, voting]
    assert fleets(mesh) == {parent, child["fleet_id"], sender, voting}
    assert len(list((mesh.home / "runs").iterdir())) == 4
    assert mesh.call("route_work", description="sql")["matches"][0]["agent_id"] == "outsider"
    assert mesh.call("verify_ledger")["findings"] == []

    with pytest.raises(InvalidRequest, match=f"pruned with fleet {parent}"):
        mesh.call("prune_ledger", fleet_id=child["fleet_id"])
    mesh.call("cancel_fleet", fleet_id=parent)
    assert mesh.call("prune_ledger", fleet_id=parent)["fleets"] == 2
    assert mesh.call("verify_ledger")["ok"]
    assert (mesh.home / "ledger.db").stat().st_size < 300_000


def test_unmerged_work_goes_only_when_asked(mesh):
    repo, doomed = Repository(mesh.root), Repository(mesh.root / "doomed")
    write(repo.root, {"dirty": "x"})
    merged, unmerged, homeless = (
        mesh.spawn(sh(f"echo x > {name}", name=name), isolation="worktree", cwd=str(place.root))[0]
        for name, place in (("merged", repo), ("unmerged", repo), ("homeless", doomed))
    )
    for fleet in (merged, unmerged, homeless):
        mesh.wait(fleet)
    shutil.rmtree(doomed.root)
    mesh.call("merge_fleet", fleet_id=merged)
    reply = mesh.call("prune_ledger", older_than_ms=0)
    assert "unmerged work, by unmerged" in reply["spared"][0]["why"]
    assert fleets(mesh) == {unmerged, homeless}
    assert "+++ b/unmerged" in mesh.call("diff_fleet", fleet_id=unmerged)["diff"]
    assert repo("for-each-ref", "refs/meshfleet/base")

    assert mesh.call("prune_ledger", older_than_ms=0, discard_unmerged=True)["fleets"] == 2
    assert repo("for-each-ref", "--format=%(refname)") == "refs/heads/main"
    assert list((mesh.home / "worktrees").iterdir()) == []
    assert repo("status", "--short").split() == ["??", "dirty", "??", "merged"]
