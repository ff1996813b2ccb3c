import pytest
from harness import gated, py, sh, until
from repositories import LINES, Repository, contents, edited, write

from meshfleet.model.errors import InvalidRequest, Refused


@pytest.fixture
def repo(mesh):
    repository = Repository(mesh.root)
    mesh.project = repository.root
    mesh.reconnect(MESHFLEET_MAX_PARALLEL="16", GIT_CONFIG_NOSYSTEM="1")
    return repository


def finished(mesh, *agents, **options):
    fleet, _ = mesh.spawn(*agents, isolation="worktree", max_attempts=1, **options)
    return fleet, mesh.wait(fleet)["results"]


def test_sixteen_agents_edit_one_file_at_once(mesh, repo):
    write(repo.root, {"a.txt": edited(99)})
    before = repo.state()
    meeting = mesh.root / "meeting"
    meeting.mkdir()
    together = f"touch {meeting}/$$; until [ $(ls {meeting} | wc -l) -ge 16 ]; do sleep 0.05; done"
    edit = "sed 's/^line {0}$/edit {0}/' a.txt > new && mv new a.txt"
    lines = range(0, 80, 5)
    fleet, _ = mesh.spawn(
        *(sh(f"{together}; {edit.format(n)}", access="full") for n in lines), max_attempts=1
    )
    results = mesh.wait(fleet)["results"]
    assert {result["diffstat"] for result in results} == {"1 file changed, 1 insertion(+), 1 deletion(-)"}
    assert repo.state() == before

    reply = mesh.call("merge_fleet", fleet_id=fleet)
    assert (reply["ok"], len(reply["merged"]), reply["files"]) == (True, 16, ["a.txt"])
    assert (repo.root / "a.txt").read_text() == edited(*lines, 99)
    assert repo.state()[1:] == before[1:]
    assert "\n" not in repo("worktree", "list")


def test_a_pipeline_from_a_subfolder_with_a_failure_and_a_follow_up(mesh, repo):
    fleet, results = finished(
        mesh,
        sh("cat left right > both; echo kept > notes.log", name="join", depends_on=["left", "right"]),
        sh("echo L$MESHFLEET_TURN >> left", name="left"),
        sh("echo R > right", name="right"),
        sh("echo half > partial; exit 1", name="broken"),
        sh("true", name="never", depends_on=["broken"]),
        cwd="sub",
    )
    assert [r.get("diffstat") for r in results[2:]] == ["1 file changed, 1 insertion(+)"] * 2 + [None]
    patch = mesh.call("diff_fleet", fleet_id=fleet, agent_id="join")["diff"]
    assert patch.startswith(f"# join (complete): {results[0]['branch']}\ndiff --git a/sub/both")
    assert "sub/left" not in patch
    assert not mesh.call("merge_fleet", fleet_id=fleet, dry_run=True)["applied"]
    assert repo("status", "--short") == ""

    reply = mesh.call("merge_fleet", fleet_id=fleet)
    assert (reply["files"], reply["left_out"]) == (["sub/both", "sub/left", "sub/right"], ["broken"])
    assert reply["merged"] == ["left", "right", "join"]
    assert mesh.lines("sub/both") == ["L1", "R"]
    assert (mesh.home / "worktrees" / results[0]["agent_id"] / "sub/notes.log").exists()
    with pytest.raises(InvalidRequest, match="never: no branch"):
        mesh.call("merge_fleet", fleet_id=fleet, agent_ids=["never"])

    mesh.call("follow_up", fleet_id=fleet, agent_id="left", prompt="more")
    mesh.wait(fleet)
    reply = mesh.call("merge_fleet", fleet_id=fleet, agent_ids=["left", "right", "broken"])
    assert (reply["files"], reply["already_merged"]) == (["sub/left", "sub/partial"], ["right"])
    assert mesh.lines("sub/left") == ["L1", "L2"]


def test_conflicts_and_long_diffs(mesh, repo):
    other = Repository(mesh.root / "other")
    long = "open('long', 'w').write('评\"\\n' * 30000)"
    fleet, _ = finished(
        mesh,
        py(long, name="long", cwd=str(other.root)),
        *(sh(f"echo {name} > a.txt", name=name) for name in ("one", "two")),
    )
    text, reply = "", {"next_offset": 0}
    while "next_offset" in reply:
        reply = mesh.call("diff_fleet", fleet_id=fleet, offset=reply["next_offset"])
        assert len(reply["diff"].encode()) <= 50_000
        text += reply["diff"]
    assert text == mesh.call("diff_fleet", fleet_id=fleet, limit=2**20)["diff"]
    assert (text.count('+评"\n'), text.count("\n# ")) == (30000, 2)

    before = repo.state(), other.state()
    reply = mesh.call("merge_fleet", fleet_id=fleet)
    assert (reply["ok"], reply["applied"], reply["conflicts"][0]["files"]) == (False, False, ["a.txt"])
    assert reply["conflicts"][0]["agent"] == "two"
    backwards = mesh.call("merge_fleet", fleet_id=fleet, agent_ids=["two", "one"])
    assert backwards["conflicts"][0]["agent"] == "one"
    assert (repo.state(), other.state()) == before
    assert mesh.call("merge_fleet", fleet_id=fleet, markers=True)["applied"]
    assert mesh.lines("a.txt")[-1].startswith(">>>>>>> refs/heads/meshfleet/")
    assert "long" in contents(other.root)

    with pytest.raises(Refused, match="had no worktrees"):
        mesh.call("merge_fleet", fleet_id=mesh.spawn(sh("true"))[0])


def test_work_survives_a_killed_daemon_and_a_cancel(mesh, repo):
    gate = mesh.root / "gate"
    fleet, ids = mesh.spawn(
        gated("echo 1 >> first", gate, name="first"),
        *(sh(f"cat first >> copy{n}", depends_on=["first"]) for n in range(4)),
        sh("echo draft > draft; exec sleep 600", name="stuck"),
        isolation="worktree",
    )
    until((mesh.home / "worktrees" / ids[-1] / "draft").exists)
    with pytest.raises(Refused, match="still at work"):
        mesh.call("merge_fleet", fleet_id=fleet, agent_ids=["stuck"])
    gate.touch()
    until((mesh.home / "worktrees" / f"{ids[1]}.link").exists)
    mesh.kill_daemon()
    until(lambda: mesh.retrying("fleet_status", fleet_id=fleet)["counts"].get("complete") == 5)
    mesh.call("cancel_fleet", fleet_id=fleet)
    assert mesh.call("merge_fleet", fleet_id=fleet, agent_ids=ids)["ok"]
    assert [mesh.lines(name) for name in ("first", "copy0", "copy3", "draft")] == [["1"]] * 3 + [["draft"]]
    assert (repo.root / "a.txt").read_text() == LINES


def test_a_nested_fleet_merges_into_its_spawners_branch(mesh, repo):
    gate = mesh.root / "gate"
    outer, (boss,) = mesh.spawn(gated("rm starts", gate), isolation="worktree")
    client = mesh.as_agent(boss)
    place = str(mesh.home / "worktrees" / boss)
    crew = [sh(f"echo x > {name}", name=name) for name in ("early", "late")]
    inner = client.call("spawn_fleet", agents=crew, isolation="worktree", cwd=place)["fleet_id"]
    mesh.wait(inner)
    assert client.call("merge_fleet", fleet_id=inner, agent_ids=["early"])["files"] == ["early"]
    with pytest.raises(Refused, match="did not spawn"):
        client.call("merge_fleet", fleet_id=outer)
    reader = mesh.as_agent(mesh.spawn(gated(gate=gate, access="read", cwd=str(mesh.root)))[1][0])
    own = reader.call("spawn_fleet", agents=[{"role": "r", "prompt": "p"}], max_attempts=1)["fleet_id"]
    with pytest.raises(Refused, match="needs edit access"):
        reader.call("merge_fleet", fleet_id=own)
    gate.touch()
    mesh.wait(outer)
    assert mesh.call("merge_fleet", fleet_id=inner)["files"] == ["late"]
    assert mesh.call("merge_fleet", fleet_id=outer)["files"] == ["early", "late"]
