import json
import subprocess
import sys
from pathlib import Path

from cli_user import data, error, fleet_file, ok, read_until, started
from harness import alive, idle, sh
from repositories import Repository
from typer.testing import CliRunner

import meshfleet
from meshfleet.cli.app import COMMANDS, build

ROOT = Path(__file__).parents[2]


def test_every_command_has_help_json_and_a_place_in_the_manual():
    app, manual = build(), (ROOT / "docs/cli.md").read_text()
    groups = {"template": ("list", "export", "import", "delete"), "daemon": ("status", "stop")}
    for name in (name for commands in COMMANDS.values() for name in commands):
        for words in [[name, below] for below in groups.get(name, ())] or [[name]]:
            shown = CliRunner().invoke(app, [*words, "--help"])
            assert shown.exit_code == 0
            assert ("-json" in shown.output) == (name not in ("inspect", "mcp"))
            assert f"`{' '.join(words)}" in manual
    assert CliRunner().invoke(app, ["--version"]).exit_code == 0


def test_a_read_command_loads_nothing_heavy(mesh):
    mesh.run(sh("true"))
    command = [sys.executable, "-X", "importtime", "-m", "meshfleet", "status"]
    done = subprocess.run(command, env=mesh.env, capture_output=True, text=True, check=True)
    loaded = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"trio", "mcp", "rich", "msgspec", "yaml", "sqlite3", "psutil"}


def test_the_daemon_completion_and_mail(mesh):
    def complete(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        return ok(mesh, _MESHFLEET_COMPLETE="complete_bash", **words).split()

    assert complete("meshfleet status ") == []
    assert data(mesh, "daemon", "status", code=1)["running"] is False
    fleet, _ = mesh.spawn(*idle("alice", "bob", "$(odd)"), name="team")
    assert complete("meshfleet status t") == ["team"]
    assert complete("meshfleet results team ") == ["alice", "bob", mesh.agents(fleet)[2]["id"][:8]]

    first = ok(mesh, "send", "bob", "one", "--as", "alice").strip()
    assert 'Agent "bobb" not found' in error(mesh, "send", "bobb", "x", "--fleet", "team", code=3)
    with started(mesh, "inbox", "bob", "--follow", "--limit", "2") as inbox:
        assert f"handoff from alice  {first}\n  │ one\n" in read_until(inbox.stdout, "│")
        ok(mesh, "send", "*", "-", "--fleet", "team", input="two\nlines")
        assert inbox.communicate()[0].decode().endswith("  │ two\n  │ lines\n")
    error(mesh, "ack", first, "--as", "alice", code=3)
    ok(mesh, "ack", first, "--as", "bob")
    assert data(mesh, "inbox", "bob")["payload"] == "two\nlines"
    error(mesh, "inbox", "--wait", "10ms", code=124)

    health = data(mesh, "daemon", "status")
    assert (health["version"], health["running_fleets"]) == (meshfleet.__version__, 1)
    assert "Stopped the daemon" in ok(mesh, "daemon", "stop")
    assert not alive(health["pid"])


def test_templates_personas_and_routing(mesh):
    file = fleet_file(mesh, sh("cat", prompt="hi {{who}}"), file="Greet.json", max_parallel=2)
    assert ok(mesh, "template", "import", file, "--description", "Says hi") == "Saved greet@v1.\n"
    exported = ok(mesh, "template", "export", "greet")
    assert data(mesh, "template", "import", "-", input=exported)["template"]["max_parallel"] == 2
    assert ok(mesh, "template", "list").splitlines()[1:] == ["greet  v2       1       who        Says hi"]
    assert ok(mesh, "run", "greet@v1", "--var", "who=you") == "hi you"
    assert ok(mesh, "run", "-", "--var", "who=me", input=exported) == "hi me"
    assert ok(mesh, "template", "delete", "greet") == "Deleted 2 versions of greet.\n"

    personas = mesh.project / ".claude/agents"
    personas.mkdir(parents=True)
    (personas / "dba.md").write_text("---\nname: dba\ndescription: Tunes queries\n---\nTune.")
    assert ["dba", "claude", "Tunes", "queries"] in map(str.split, ok(mesh, "agents").splitlines())

    capability = {"fleet_id": "greet", "agent_id": "outside-expert", "role": "DBA", "skills": ["postgres"]}
    assert json.loads(ok(mesh, "call", "register_capability", json.dumps(capability)))["ok"]
    assert ok(mesh, "route", "slow", "postgres").splitlines()[1].split()[:2] == ["outside-expert", "DBA"]
    error(mesh, "route", "knitting", code=1)
    assert "Not valid JSON" in error(mesh, "call", "ping", "{a}", code=2)


def test_diff_merge_and_upkeep(mesh):
    repository = Repository(mesh.root / "repository", {"a.txt": "old\n"})
    writers = [sh(f"echo {name} > a.txt", name=name) for name in ("left", "right")]
    mesh.run(*writers, isolation="worktree", cwd=str(repository.root), name="f")
    assert "-old\n+right\n" in (patch := ok(mesh, "diff", "f", "right"))
    assert "+left" not in patch
    assert [one["name"] for one in data(mesh, "diff", "--stat")["branches"]] == ["left", "right"]
    conflict = ok(mesh, "merge", "f", code=1)
    assert ("Conflict right: a.txt" in conflict, "--markers" in conflict) == (True, True)
    assert "Merged left\n  a.txt" in ok(mesh, "merge", "f", "left")
    assert (repository.root / "a.txt").read_text() == "left\n"

    assert data(mesh, "export", "all.json")["counts"]["fleets"] == 1
    error(mesh, "prune", code=2)
    assert data(mesh, "prune", "--older-than", "1d")["fleets"] == 0
    assert "spared" in ok(mesh, "prune", "f", code=1)
    assert data(mesh, "prune", "f", "--discard-unmerged")["fleets"] == 1
    assert "Imported" in ok(mesh, "import", "all.json")
    assert "The ledger is sound" in ok(mesh, "verify")
    assert ok(mesh, "ls").splitlines()[1].split()[1:3] == ["f", "complete"]


def test_metrics(mesh):
    mesh.fake_opencode("step('done', cost=0.25, tokens=1000)")
    model = {"role": "model", "prompt": "go", "runtime": "opencode"}
    mesh.run(model, model, sh("[ $MESHFLEET_ATTEMPT = 2 ]"), name="good")
    skipped = [sh("true", depends_on=["bad"])] * 700  # more than one stretch of rows
    mesh.run(sh("exit 1", name="bad", max_attempts=1), *skipped)
    metrics = data(mesh, "metrics", "--since", "1h")
    total = metrics["total"]
    assert metrics["fleets"] == {"complete": 1, "failed": 1}
    assert total["counts"] == {"complete": 3, "failed": 1, "skipped": 700}
    assert (total["success_rate"], total["retries"]) == (0.75, 1)
    assert total["usage"] == {"input_tokens": 2000, "cost_usd": 0.5}
    times = sorted(agent["completed_at"] - agent["started_at"] for agent in mesh.agents("good"))
    assert [total["p50_ms"], total["max_ms"]] == times[1:]
    assert "cost_usd" not in metrics["runtimes"]["command"]["usage"]
    last = ok(mesh, "metrics", "good").splitlines()[-1].split()
    assert last[:3] + last[-2:] == ["all", "3", "100.0%", "2.0k", "$0.50"]
    assert mesh.call("get_metrics", since=2**50)["total"]["agents"] == 0
