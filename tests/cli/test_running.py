import json
import select
import signal

from cli_user import data, error, fleet_file, ok, read_until, started
from harness import gated, idle, sh, until


def test_run_fails_then_resumes_and_follows_up(mesh):
    flaky = sh("[ -e fixed ] || { echo broken >&2; exit 3; }; cat", name="flaky", prompt="{{what}} {{how}}")
    after = sh("echo second", name="after", depends_on=["flaky"])
    file = fleet_file(mesh, flaky, after, max_attempts=2, variables={"what": "default", "how": "kept"})
    failed = mesh.cli("run", file, "--var", "what=a=b")
    assert failed.returncode == 1
    assert "flaky failed attempt 1, retrying" in failed.stderr
    assert "after skipped (dependency)" in failed.stderr
    assert "── flaky failed ──" in failed.stdout
    assert "Exited with code 3. broken" in failed.stdout

    (mesh.project / "fixed").touch()
    assert ok(mesh, "resume", "fleet") == "── flaky complete ──\na=b kept\n\n── after complete ──\nsecond\n"
    assert ok(mesh, "follow-up", "flaky", "-", input="more\n") == "more\n"
    assert ok(mesh, "logs", "flaky", "--turn", "1") == "a=b kept"


def test_run_shows_a_question_and_outlasts_the_daemon(mesh):
    script = (
        "meshfleet send orchestrator 'Which port?' -t question >&2; meshfleet inbox --wait 1m --bare --ack"
    )
    with started(mesh, "run", fleet_file(mesh, sh(script, name="asker"))) as run:
        seen = read_until(run.stderr, "meshfleet send")
        assert "asker asks:\n  │ Which port?\n" in seen
        mesh.kill_daemon()
        ok(mesh, *seen.splitlines()[-1].split()[1:-1], "8080")  # the very command that it suggests
        output, progress = run.communicate()
    assert (run.returncode, output) == (0, b"8080\n")
    assert progress.count(b"asker complete") == 1
    question, answer = mesh.call("list_messages")["messages"]
    assert (answer["correlation_id"], answer["type"], answer["acknowledged"]) == (
        question["id"],
        "result",
        True,
    )


def reports_a_newcomer(mesh, wait):
    """`wait` is silent until something changes after it has begun to watch."""
    mesh.call("attach_agent", fleet_id="fleet", **sh("true"))
    return select.select([wait.stderr], [], [], 0.2)[0]


def test_ctrl_c_cancels_a_run_but_not_a_wait(mesh):
    with started(mesh, "run", fleet_file(mesh, *idle("a", "b", "c"))) as run:
        read_until(run.stderr, "running")
        mesh.pids("fleet")
        assert "Timed out with 3 running" in error(mesh, "wait", "--timeout", "10ms", code=124)
        with started(mesh, "wait", "fleet") as wait:
            until(lambda: reports_a_newcomer(mesh, wait))
            wait.send_signal(signal.SIGINT)
            assert (b"The fleet goes on" in wait.communicate()[1], wait.returncode) == (True, 130)
        error(mesh, "cancel", "fleet", "a", "typo", code=3)
        assert data(mesh, "cancel", "fleet", "c")["counts"]["cancelled"] == 1
        run.send_signal(signal.SIGINT)
        assert b"Cancelled fleet" in run.communicate()[1]
    assert run.returncode == 130
    assert [agent["status"] for agent in mesh.agents("fleet")[:3]] == ["cancelled"] * 3
    assert not mesh.agent_processes()


def test_detach_then_wait_for_a_fleet_of_several_pages(mesh):
    # Those that depend on the failure are skipped, so the fleet is large without many processes.
    skipped = [sh("true", prompt="p" * 200, name=f"n{n}", depends_on=["first"]) for n in range(300)]
    request = json.dumps({"agents": [*skipped, gated("exit 1", name="first")], "max_attempts": 1})
    fleet = ok(mesh, "run", "-", "--detach", input=request).strip()
    with started(mesh, "wait", fleet[:6], "--json") as wait:
        (mesh.project / "gate").touch()
        output, progress = wait.communicate()
    assert wait.returncode == 1
    assert b"1 failed, 300 skipped" in progress
    assert [one["name"] for one in json.loads(output)["results"]] == [*(f"n{n}" for n in range(300)), "first"]
    assert len(ok(mesh, "status").splitlines()) == 304
    numbers = [
        json.loads(line)["seq"] for line in ok(mesh, "events", fleet, "-n", "550", "--json").splitlines()
    ]
    assert numbers == [event["seq"] for event in mesh.events(fleet)][-550:]


def test_bad_input_names_its_cause_and_starts_nothing(mesh):
    file = fleet_file(mesh, {"role": "a", "promt": "x"})
    assert "fleet.json: Unknown name `promt` at `agents[0]`" in error(mesh, "run", file, code=2)
    assert "gone.yml: No such file" in error(mesh, "run", "gone.yml", code=3)
    assert 'Template "nope" not found' in error(mesh, "run", "nope", code=3)
    assert "NAME=VALUE" in error(mesh, "run", file, "--var", "x", code=2)
    assert "`meshfleet ls` shows" in error(mesh, "status", "nope", code=3)
    assert mesh.call("list_fleets")["fleets"] == []
    unfilled = mesh.cli("run", fleet_file(mesh, sh("cat", prompt="{{task}}")), "-q")
    assert (unfilled.stdout, "agents will read {{task}} as written" in unfilled.stderr) == ("{{task}}", True)
