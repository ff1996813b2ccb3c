"""Fleets of real agent CLIs, through the daemon."""

import pytest
from harness import alive, until
from real_clis import CLIS, CONFIGS, read_file, require, run_in, shell, write, write_file
from scripted_model import INPUT_TOKENS, OUTPUT_TOKENS, Reply, call

pytestmark = pytest.mark.real_cli


def agent(cli, name, prompt, **options):
    return {"runtime": cli, "role": name, "name": name, "prompt": prompt, **options}


def outcomes(results):
    return [(result["status"], result.get("error") or result.get("output")) for result in results]


def grant_everything(mesh):
    """Give the repository a configuration for each CLI that allows edits and commands, and trust it."""
    rules = {"permission": {"*": "allow", "edit": "allow", "bash": "allow"}}
    write(mesh.project / "opencode.json", rules | {"agent": {"build": rules, "meshfleet": rules}})
    claude = {"permissions": {"allow": ["Write", "Bash"], "defaultMode": "acceptEdits"}}
    write(mesh.project / CONFIGS["claude"], claude)
    write(mesh.project / CONFIGS["gemini"], {"tools": {"allowed": ["write_file", "run_shell_command"]}})
    write(mesh.project / CONFIGS["codex"], 'sandbox_mode = "danger-full-access"')
    codex = mesh.root / CONFIGS["codex"]
    write(codex, f'{codex.read_text()}[projects."{mesh.project}"]\ntrust_level = "trusted"\n')
    mesh.reconnect(GEMINI_CLI_TRUST_WORKSPACE="true")


def test_three_opencode_agents_from_a_fresh_home_and_two_of_them_talk(mesh, model):
    require("opencode")
    ask = call("send_message", to_agent_id="oracle", type="question", payload="Which port?")
    listen = call("get_inbox", wait_ms=50_000)

    def answer(request):
        return call(
            "send_message",
            to_agent_id="asker",
            type="result",
            payload="Not " + request.find("Which (port)") + " 80",
        )

    asker = model.script(ask, listen, lambda request: "It said: " + request.find(r"Not \w+ \d+"))
    oracle = model.script(listen, answer, "Answered")
    prompts = {"asker": asker, "oracle": oracle, "loner": model.script("Alone")}
    fleet, _ = mesh.spawn(*({"role": name, "prompt": prompt} for name, prompt in prompts.items()))

    results = mesh.wait(fleet)["results"]
    assert outcomes(results) == [("complete", text) for text in ("It said: Not port 80", "Answered", "Alone")]
    assert mesh.events(fleet, "agent_retry_scheduled") == []


def test_answer_mesh_tool_edit_and_follow_up(mesh, model, cli):
    settings = (mesh.root / CONFIGS[cli]).read_text()
    report = call("send_message", to_agent_id="orchestrator", type="result", payload="From inside")
    first = model.script(report, write_file(cli, mesh.project / "new.txt", "Written"), "First answer")
    fleet, (agent_id,) = mesh.spawn(agent(cli, "writer", first, access="edit"))
    assert outcomes(mesh.wait(fleet)["results"]) == [("complete", "First answer")]
    assert mesh.lines("new.txt") == ["Written"]
    (message,) = mesh.call("get_inbox", agent_id="orchestrator", fleet_id=fleet)["messages"]
    assert (message["from_agent_id"], message["payload"]) == (agent_id, "From inside")

    second = model.script(write_file(cli, mesh.project / "more.txt", "More"), "Second answer")
    mesh.call("follow_up", agent_id=agent_id, prompt=second)
    (result,) = mesh.wait(fleet)["results"]
    assert outcomes([result]) == [("complete", "Second answer")]
    assert mesh.lines("more.txt") == ["More"]
    assert "From inside" in model.requests[second][0].text  # a tool call, which only the CLI remembers
    usage = result["usage"]
    assert (usage["input_tokens"], usage["output_tokens"]) == (5 * INPUT_TOKENS, 5 * OUTPUT_TOKENS)
    assert ("cost_usd" in usage) == (cli in ("opencode", "claude"))
    assert (mesh.root / CONFIGS[cli]).read_text() == settings


def test_read_access_holds_against_the_repositorys_configuration(mesh, model, cli):
    grant_everything(mesh)
    steps = [write_file(cli, mesh.project / "edited", "x"), shell(cli, "touch touched")]
    marker = model.script(*steps, read_file(cli, mesh.project / "README.md"), "Could not")
    (result,) = mesh.run(agent(cli, "reader", marker, access="read"))
    assert outcomes([result]) == [("complete", "Could not")]
    assert result["refused_tools"] and "A project" in model.requests[marker][-1].text
    assert not (mesh.project / "edited").exists() and not (mesh.project / "touched").exists()


def test_a_bad_key_fails_at_once(mesh, model, cli):
    marker = model.script(Reply(status=401))
    fleet, _ = mesh.spawn(agent(cli, "stranger", marker))
    (result,) = mesh.wait(fleet)["results"]
    assert (result["status"], result["reason"]) == ("failed", "auth")
    assert len(mesh.events(fleet, "agent_started")) == 1 and len(model.requests[marker]) <= 3


def test_cancel_leaves_nothing_running(mesh, model, cli):
    marker = model.script(shell(cli, "sh -c 'echo $$ > pid; exec sleep 600'"))
    fleet, _ = mesh.spawn(agent(cli, "sleeper", marker, access="full"))
    (pid,) = map(int, until(lambda: mesh.lines("pid")))
    assert alive(pid)
    assert mesh.call("cancel_fleet", fleet_id=fleet)["counts"] == {"cancelled": 1}
    assert not alive(pid) and mesh.agent_processes() == []


@pytest.mark.parametrize("clis", [["opencode"], ["claude", "codex", "gemini"]], ids="+".join)
def test_the_watchdog_spares_a_quiet_tool_and_retries_a_silent_model_in_its_conversation(mesh, model, clis):
    require(*clis)
    # Ten seconds, because each CLI must start within them, on a busy machine too.
    mesh.reconnect(MESHFLEET_HEARTBEAT_MS="500", MESHFLEET_MAX_MISSED_HEARTBEATS="20")
    patient, stalled = [], []
    for cli in clis:
        rest = shell(cli, f"sleep 13 && echo {cli} >> rested")
        step = shell(cli, f"echo {cli} >> steps; echo step-$((6*7))")
        patient.append(agent(cli, f"patient-{cli}", model.script(rest, "Done")))
        stalled.append(agent(cli, f"stalled-{cli}", model.script(step, Reply(silent=True), "Done")))
    fleet, ids = mesh.spawn(*stalled, *patient, access="full", isolation="none", max_parallel=6)

    assert outcomes(mesh.wait(fleet)["results"]) == [("complete", "Done")] * len(ids)
    retries = [
        (retry["agent_id"], retry["last_error"]) for retry in mesh.events(fleet, "agent_retry_scheduled")
    ]
    assert sorted(retries) == sorted((agent_id, "watchdog") for agent_id in ids[: len(stalled)])
    assert sorted(mesh.lines("rested")) == sorted(mesh.lines("steps")) == clis
    assert all("step-42" in model.requests[one["prompt"]][-1].text for one in stalled)


def test_a_mixed_pipeline_edits_in_worktrees_and_merges(mesh, model):
    require(*CLIS)

    def edit(cli):
        return write_file(cli, f"{cli}.txt", f"By {cli}")

    plan = model.script(edit("opencode"), "The plan")
    left, right = model.script(edit("claude"), "Left done"), model.script(edit("gemini"), "Right done")
    review = model.script(shell("codex", "cat *.txt > review.md"), "Reviewed")
    fleet, _ = mesh.spawn(
        agent("opencode", "plan", plan),
        agent("claude", "left", left, depends_on=["plan"]),
        agent("gemini", "right", right, depends_on=["plan"]),
        agent("codex", "review", review, depends_on=["left", "right"]),
        access="edit",
    )
    results = mesh.wait(fleet)["results"]
    assert outcomes(results) == [
        ("complete", text) for text in ("The plan", "Left done", "Right done", "Reviewed")
    ]
    assert "The plan" in model.requests[left][0].user_text
    assert len({result["branch"] for result in results}) == 4
    assert run_in(mesh, "git", "status", "--porcelain").stdout == ""

    mesh.call("merge_fleet", fleet_id=fleet)
    assert mesh.lines("review.md") == ["By claude", "By gemini", "By opencode"]
    assert mesh.lines("claude.txt") == ["By claude"]
