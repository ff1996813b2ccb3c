"""The live view, driven by keys against a real daemon. What it shows is read back from its widgets' lines."""

import asyncio
import os
import pty
import re
import signal
import subprocess
import sys

from harness import gated, idle, py, sh, until
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from meshfleet.cli.inspector.app import Inspector
from meshfleet.cli.inspector.board import Attempt
from meshfleet.cli.inspector.feeds import KEPT_CHARACTERS
from meshfleet.cli.inspector.looks import timeline
from meshfleet.cli.inspector.pane import wrap
from meshfleet.cli.text import printable

HOSTILE = "[/b][red]x\x1b]0;title\x07\x1b[2J"
DEFUSED = "[/b][red]x\\x1b]0;title\\x07\\x1b[2J"


def inspect(mesh, fleet, story, size=(80, 24)):
    async def run():
        app = Inspector(fleet, mesh.env)
        async with app.run_test(size=size, notifications=True) as pilot:
            await story(app, pilot.press)

    asyncio.run(run())


def text_of(widget):
    return "\n".join(line.text for line in widget.render_lines(widget.region.reset_offset))


async def eventually(condition, explain=str):
    for _ in range(4000):
        if condition():
            return
        await asyncio.sleep(0.01)
    raise AssertionError(explain())


async def shows(widget, pattern):
    await eventually(lambda: re.search(pattern, text_of(widget)), lambda: f"no {pattern}:\n{text_of(widget)}")


def test_follows_retries_cost_and_nested_fleets_across_a_restart(mesh):
    mesh.fake_opencode(
        "emit('text', text='Paid for.')\n"
        "tokens = {'input': 5, 'output': 0, 'reasoning': 0, 'cache': {'read': 0, 'write': 0}}\n"
        "emit('step_finish', reason='stop', cost=0.25, tokens=tokens)"
    )
    flaky = sh(
        'echo "try $MESHFLEET_ATTEMPT"; echo grumble >&2; until [ -e "go$MESHFLEET_ATTEMPT" ]; do sleep 0.02; done;'
        '[ "$MESHFLEET_ATTEMPT" = 2 ] && echo finally',
        name="flaky",
    )
    fleet, (_, boss) = mesh.spawn(flaky, *idle("boss"), name="top", max_depth=2, access="full")

    async def story(app, press):
        await shows(app.fleets, r"flaky +● running +1/3 +\d+s +- ")
        await press("down")
        await shows(app.output, "try 1")
        (mesh.project / "go1").touch()
        await shows(app.output, "try 2")
        assert "try 1" not in text_of(app.output)
        await shows(app.details, r"✗ [\d:]+ [\d.]+s exit_code")

        mesh.spawn(sh("true", name="stranger"))
        paid = {"role": "paid", "prompt": "go", "runtime": "opencode"}
        mesh.as_agent(boss).call("spawn_fleet", name="below", agents=[paid])
        await shows(app.fleets, r"└ boss.*\n.*  └ ▾ below.*\n.*    └ paid +✓ complete.*\$0\.25")
        await shows(app.fleets, r"top +● running.*\$0\.25")
        assert "stranger" not in text_of(app.fleets)

        mesh.kill_daemon()
        (mesh.project / "go2").touch()
        await shows(app.output, "finally")
        await shows(app.fleets, r"flaky +✓ complete +2/3")
        await press("a")
        await shows(app.output, "try 1")
        await press("e")
        await shows(app.output, "grumble")

    async def reopened(app, press):
        await shows(app.fleets, r"flaky +✓ complete +2/3(.*\n)+.*paid +✓ complete")
        assert "stranger" not in text_of(app.fleets)

    inspect(mesh, fleet, story)
    inspect(mesh, fleet, reopened)


def test_keys_cancel_resume_and_answer_and_text_stays_text(mesh):
    mesh.reconnect(MESHFLEET_RETRY_BASE_MS="20000")
    mesh.call("list_fleets")

    async def story(app, press):
        await shows(app.output, "No fleets yet")
        echo = sh("cat; exec sleep 600", name=HOSTILE[:10], prompt=HOSTILE)
        fleet, (asker, _) = mesh.spawn(echo, sh("exit 1", name="failing"), name="[/]\x1b[2J")
        await shows(app.fleets, r"failing +↻ retry \d+s +1/3")
        await shows(app.fleets, re.escape("[/]\\x1b[2J"))
        mail = {"from_agent_id": asker, "to_agent_id": "orchestrator", "type": "question", "payload": HOSTILE}
        question = mesh.call("send_message", **mail)["message_id"]
        await press("down")
        for pane in (app.output, app.details, app.mail):
            await shows(pane, re.escape(DEFUSED))
        await shows(app.output, re.escape("Output of [/b][red]x"))

        await press("m", "q", "enter")
        await shows(app.mail, "orchestrator → .* result")
        (answer,) = mesh.call("get_inbox", agent_id=asker)["messages"]
        assert (answer["payload"], answer["correlation_id"]) == ("q", question)

        await press("c", "n", "down", "c", "y")
        await shows(app.fleets, "failing +■ cancelled")
        assert [agent["status"] for agent in mesh.agents(fleet)] == ["running", "cancelled"]
        await press("home", "c", "y")
        await shows(app.fleets, r"2J +■ cancelled")
        await press("r", "y")
        await shows(app.fleets, r"\[red\]x +● running")

    inspect(mesh, None, story, size=(120, 30))


def test_a_large_fleet_and_a_flood_of_output(mesh):
    flood = py("for n in range(50_000): print(f'{n:<99}')\nprint('the end')", name="flood")
    waiting = [sh("true", name=f"n{n}", depends_on=["gate"]) for n in range(600)]
    fleet, agents = mesh.spawn(flood, gated(name="gate"), *waiting)

    async def story(app, press):
        await shows(app.fleets, "flood")
        await press("down")
        await shows(app.output, r"(?s)49999.*the end.*the end of 5\.0MB")
        assert sum(len(text) for text, _ in app.output.lines) <= KEPT_CHARACTERS
        await press("end")
        await shows(app.fleets, "n599 +○ pending")
        mesh.call("cancel_fleet", agent_id=agents[-2])
        mesh.call("attach_agent", fleet_id=fleet, **sh("true", name="late", depends_on=["gate"]))
        await shows(app.fleets, "n598 +■ cancelled")
        await eventually(lambda: app.fleets.rows[-1].label == "late")
        assert app.fleets.chosen.label == "n599"
        await press("f")
        assert [row.label for row in app.fleets.rows[1:]] == ["gate"]

    inspect(mesh, fleet, story)


def test_scrolling_holds_the_output_and_a_failed_send_keeps_its_text(mesh):
    counter = sh("seq 100; until [ -e gate ]; do sleep 0.02; done; echo more; sleep 600", name="counter")
    fleet, _ = mesh.spawn(counter)

    async def story(app, press):
        await shows(app.fleets, "counter +● running")
        await press("down")
        await shows(app.output, "100")
        await press("tab", "home")
        await shows(app.output, "│ 1 ")
        (mesh.project / "gate").touch()
        await shows(app.output, "paused")
        assert "│ 1 " in text_of(app.output)
        await press("end")
        await shows(app.output, "more")

        await press("m")
        field = app.screen.query_one("Input")
        field.value = "x" * 70_000
        await press("enter")
        await shows(app.screen.query_one("Label"), "over the limit")
        assert len(field.value) == 70_000
        dialog = app.screen
        dialog.action_close()
        dialog.action_close()  # as when Escape and the reply to a send come together
        await eventually(lambda: app.screen is app.fleets.screen)

    inspect(mesh, fleet, story)


def test_a_group_restart_and_a_daemon_that_was_stopped(mesh):
    mesh.reconnect(MESHFLEET_RETRY_BASE_MS="20000")
    fleet, _ = mesh.spawn(gated("exit 1"), *idle("sibling"), strategy="one_for_all")
    mesh.pids(fleet)

    async def story(app, press):
        await shows(app.fleets, "sibling +● running")
        (mesh.project / "gate").touch()
        await shows(app.fleets, "sibling +↻ retry")
        mesh.call("cancel_fleet", fleet_id=fleet)
        os.kill(mesh.call("get_health")["pid"], signal.SIGTERM)
        await shows(app.fleets, "the daemon is away")
        mesh.retrying("resume_fleet", fleet_id=fleet)
        await shows(app.fleets, "Meshfleet ─(.*\n)+.*sibling +(↻ retry|● running)")

    inspect(mesh, fleet, story)


def test_the_command_in_a_terminal_and_without_one(mesh):
    mesh.spawn(*idle("sleeper"), name="nap")
    piped = mesh.cli("inspect")
    assert piped.returncode and "needs a terminal" in piped.stderr

    screen, terminal = pty.openpty()
    options = {"env": mesh.env, "stdin": terminal, "stdout": terminal, "stderr": terminal}
    command = [sys.executable, "-m", "meshfleet", "inspect"]
    try:
        assert subprocess.run([*command, "nope"], **options).returncode
        assert b"Fleet nope not found" in os.read(screen, 2**16)
        with subprocess.Popen([*command, "nap"], **options) as process:
            seen = bytearray()
            until(lambda: seen.extend(os.read(screen, 2**16)) or b"sleeper" in seen)
            os.write(screen, b"q")
            until(lambda: seen.extend(os.read(screen, 2**16)) or b"\x1b[?1049l" in seen)  # the shell's screen
        assert process.returncode == 0
    finally:
        os.close(screen)
        os.close(terminal)


@given(st.text("ab 字\u0301\t\x1b[2J", max_size=60), st.integers(2, 20))
def test_wrapping_loses_nothing_and_fits(line, width):
    pieces = wrap(line, width)
    assert "".join(pieces) == printable(line).expandtabs(4)
    assert max(map(cell_len, pieces)) <= width


def test_the_timeline_shows_attempts_and_the_wait_between_them():
    attempts = [Attempt(1, 1, 10, 30, "failed"), Attempt(2, 1, 60, 70, "complete"), Attempt(3, 2, 90)]

    def drawn(attempts, backing_off):
        return "".join(mark for mark, _ in timeline(attempts, 0, 120, 12, backing_off=backing_off))

    assert drawn(attempts, False) == " ━━✗··━✓ ━━●"
    assert drawn(attempts[:1], True) == " ━━✗········"
    assert drawn(attempts[:1], False) == " ━━✗        "
