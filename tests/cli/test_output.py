import json
import re

from cli_user import data, fleet_file, ok, on_terminal, read_until, started
from harness import gated, py, sh
from rich.cells import cell_len

HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b31m[bold]markup[/bold]\rover"


def test_results_are_whole_and_exact_in_a_pipe(mesh):
    text = f"{HOSTILE}\r\n日本語 👩\n" * 20_000
    (mesh.project / "text").write_bytes(text.encode())
    mesh.run(sh("cat text", name="long"), sh("echo short", name="short"), name="f")
    for arguments in (("results", "f", "long"), ("logs", "long")):
        with started(mesh, *arguments) as command:
            assert command.communicate() == (text.encode(), b"")
    assert [one["output"] for one in data(mesh, "results")["results"]] == [text, "short\n"]
    assert ok(mesh, "logs", "long", "--last", "5", LC_ALL="C", PYTHONUTF8="0") == "👩\n"
    with started(mesh, "results") as command:
        command.stdout.readline()
        command.stdout.close()
        assert (command.wait(), command.stderr.read()) == (141, b"")


def test_a_terminal_gets_colour_and_none_of_an_agents_escapes(mesh):
    say = f"import sys; print({HOSTILE!r}); print({HOSTILE!r}, file=sys.stderr); sys.exit(1)"
    file = fleet_file(mesh, py(say, role=f"日本{HOSTILE}"), name=HOSTILE, max_attempts=2)
    shown = [on_terminal(mesh, "run", file, columns=200)]
    assert "retrying" in shown[0]
    assert "\\x1b]0;title\\x07\\x1b[2J\\x9b31m[bold]markup[/bold]\\rover" in shown[0]
    fleet = mesh.call("list_fleets")["fleets"][0]["id"]
    mesh.call("send_message", fleet_id=fleet, to_agent_id="orchestrator", type="alert", payload=HOSTILE)
    shown += (on_terminal(mesh, command) for command in ("ls", "logs", "events", "inbox"))
    for text in shown:
        assert "\x1b[0m" in text
        assert "\\x1b" in text or "\\u001b" in text
        assert not re.search("\x1b]|\x1b\\[2J|[\x07\x9b]|\rover", text)

    plain = on_terminal(mesh, "status", columns=60, NO_COLOR="1")
    assert "\x1b" not in plain
    assert max(map(cell_len, plain.splitlines()[1:])) == 60


def test_logs_and_events_follow_through_a_retry(mesh):
    flaky = gated('echo "try $MESHFLEET_ATTEMPT"; [ $MESHFLEET_ATTEMPT = 2 ]', name="flaky")
    flaky["command"][-1] = f"echo up; {flaky['command'][-1]}"
    mesh.spawn(flaky, sh("echo last", name="last", depends_on=["flaky"]), name="f")
    with (
        started(mesh, "logs", "-f", "flaky") as one,
        started(mesh, "logs", "-f", "f") as every,
        started(mesh, "events", "-f", "--json") as events,
    ):
        assert read_until(one.stdout, "up") + read_until(every.stdout, "up") == "up\nflaky │ up\n"
        (mesh.project / "gate").touch()
        assert one.communicate() == (b"try 1\nup\ntry 2\n", "── run 2 ──\n".encode())
        assert every.communicate()[0].decode() == "flaky │ try 1\nflaky │ up\nflaky │ try 2\nlast  │ last\n"
        followed = read_until(events.stdout, "fleet_completed")
    assert list(map(json.loads, followed.splitlines())) == mesh.events()
