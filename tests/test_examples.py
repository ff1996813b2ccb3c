"""Each example, run from its file. Stand-ins for the agent CLIs replay real output."""

import json
from pathlib import Path

from cli_user import data, ok
from repositories import Repository, write

from meshfleet.cli.fleet_files import read_fleet_file

EXAMPLES = Path(__file__).parents[1] / "examples"
STREAMS = Path(__file__).parent / "fixtures/streams"


def run(mesh, name, *options):
    results = data(mesh, "run", str(EXAMPLES / f"{name}.json"), *options)["results"]
    return {result["name"]: result for result in results}


def test_hello_fleet_measures_the_current_directory(mesh):
    files = {"re.py": "raise SystemExit\n" * 6, "tests/test_a.py": "x\n" * 2, "a.md": "é\n", "b.md": "b\n"}
    write(mesh.project, {**files, "image.png": b"\0\n", ".git/config": "x\n"})
    results = run(mesh, "hello-fleet")
    assert results["census"]["output"].startswith("10 lines in 4 text files\n        8  .py\n")
    assert results["report"]["output"] == "Of 10 lines, 20% are tests, and the longest files hold 90%.\n"
    assert [agent["attempt"] for agent in mesh.agents("hello-fleet")] == [1, 1, 2, 1]

    mesh.project = mesh.root / "empty"
    mesh.project.mkdir()
    assert "no text" in run(mesh, "hello-fleet")["report"]["output"]


def test_load_test_retries_and_beats(mesh):
    mesh.env["MESHFLEET_HEARTBEAT_MS"] = "100"
    results = run(mesh, "load-test", "--var", "quiet_seconds=0.3")
    attempts = [int(result["output"].split()[-1]) for result in results.values()]
    assert attempts[:1] + attempts[2:] == [1, 3, 2, 2, 1, 1, 1, 1, 1]
    assert "timeout" in {event["last_error"] for event in mesh.events(name="agent_retry_scheduled")}
    assert results["worker-1"]["agent_id"] in {event["agent_id"] for event in mesh.events(name="heartbeat")}


def test_the_examples_for_one_cli_hand_their_work_on(mesh):
    mesh.fake_opencode("step('said by ' + os.environ['MESHFLEET_AGENT_NAME'])")

    def prompt_of(name):
        (found,) = (
            one["prompt"] for one in mesh.opencode_runs() if one["env"]["MESHFLEET_AGENT_NAME"] == name
        )
        return found

    run(mesh, "code-review-trio", "--var", "target=src/auth")
    assert all(text in prompt_of("engineer") for text in ("src/auth", "said by explorer", "said by analyst"))

    run(mesh, "pipeline-explore-plan-implement")
    assert "said by explore" in prompt_of("plan")
    assert all(text in prompt_of("implement") for text in ("JWT refresh", "said by plan"))

    routed = run(mesh, "frontend-bug-bash")["dispatch"]["output"]
    assert [line.partition(":")[0] for line in routed.splitlines()] == ["react", "css", "accessibility"]
    assert routed in prompt_of("css")


def test_the_mixed_fleet_leaves_work_to_merge(mesh):
    repository = Repository(mesh.root / "repository")
    mesh.project = repository.root
    for cli, work in {"gemini": ":", "claude": "echo c > code.py", "codex": "echo t > tests.py"}.items():
        mesh.install(cli, f"#!/bin/sh\ncat > /dev/null; {work}; cat '{STREAMS}/{cli}-tool.jsonl'\n")
    mesh.fake_opencode(
        "os.remove('opencode-runs.jsonl'); step(open('code.py').read() + open('tests.py').read())"
    )
    assert run(mesh, "mixed-cli-worktrees")["review"]["output"].split() == ["c", "t"]
    assert repository("status", "--short") == ""
    ok(mesh, "merge", "mixed-cli-worktrees")
    assert repository("status", "--short").split() == ["??", "code.py", "??", "tests.py"]


def test_every_example_is_explained_and_can_be_a_template(mesh):
    readme = (EXAMPLES / "README.md").read_text()
    paths = sorted(EXAMPLES.glob("*.json"))
    assert len(paths) == 6
    for path in paths:
        assert f"meshfleet template import examples/{path.name}" in readme
        saved = data(mesh, "template", "import", str(path))["template"]
        assert saved.get("variables", []) == sorted(read_fleet_file(str(path)).get("variables", {}))
        (payload,) = (
            json.loads(line) for line in readme.splitlines() if f'"template": "{path.stem}"' in line
        )
        spec = mesh.call("spawn_from_template", name=payload["template"], variables=payload.get("variables"))
        assert "unfilled" not in spec
