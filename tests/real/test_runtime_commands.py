"""Each real CLI obeys the command that its runtime builds. No daemon takes part."""

import json
import sys
from pathlib import Path

import pytest
from real_clis import CONFIGS, read_file, require, run_in, write
from scripted_model import UNKNOWN_MODEL, call

from meshfleet.model.outcome import Usage
from meshfleet.model.persona import Persona
from meshfleet.runtimes import RUNTIMES
from meshfleet.runtimes.base import Launch

pytestmark = pytest.mark.real_cli

ECHO = [sys.executable, str(Path(__file__).with_name("echo_server.py"))]


def run(mesh, cli, prompt, **options):
    runtime, persona = RUNTIMES[cli], options.get("persona")
    paths = [*runtime.consults(str(mesh.project), mesh.env), *([Path(persona.path)] if persona else [])]
    command = runtime.command(
        Launch(
            prompt=prompt,
            title="--help",
            cwd=str(mesh.project),
            env=mesh.env,
            folder=mesh.root / "agent",
            server=ECHO,
            server_env={"WHO": "the mesh"},
            found={path: path.read_bytes() for path in paths if path.exists()},
            **options,
        )
    )
    for path, text in command.files.items():
        write(path, text)
    done = run_in(mesh, *command.argv, env=command.env, input=command.stdin)
    reader = runtime.reader(Usage())
    output = "".join(reader.feed(line) for line in done.stdout.encode().splitlines())
    return output, reader.verdict(done.returncode, done.stderr)


def add_own_server(mesh, cli):
    """Give the user an MCP server that they have allowed, and a file of standing instructions."""
    server, path = (
        {"command": ECHO[0], "args": ECHO[1:], "env": {"WHO": "their own"}},
        mesh.root / CONFIGS[cli],
    )
    memory = {"claude": "CLAUDE.md", "gemini": "GEMINI.md"}.get(cli, "AGENTS.md")
    write(path.with_name(memory), "Standing instructions")
    if cli == "opencode":
        own = {"type": "local", "command": ECHO, "environment": server["env"]}
        mesh.env["OPENCODE_CONFIG_CONTENT"] = json.dumps({"mcp": {"own": own}})
    elif cli == "claude":
        write(mesh.root / ".claude.json", {"mcpServers": {"own": server | {"alwaysLoad": True}}})
        write(path, {"permissions": {"defaultMode": "default", "allow": ["mcp__own"]}})
    elif cli == "codex":
        table = f'command = "{ECHO[0]}"\nargs = ["{ECHO[1]}"]\nenv.WHO = "their own"\nrequired = true\n'
        write(path, f'{path.read_text()}[mcp_servers.own]\n{table}default_tools_approval_mode = "approve"\n')
    else:
        write(path, json.loads(path.read_text()) | {"mcpServers": {"own": server | {"trust": True}}})


def test_text_stays_text_and_the_users_set_up_keeps_working(mesh, model, cli):
    add_own_server(mesh, cli)
    settings = (mesh.root / CONFIGS[cli]).read_bytes()
    handoff = write(mesh.root / "handoff" / "notes.txt", "Notes from a dependency")
    instructions = "Be terse. {env:HOME} {file:/nowhere} 😀"
    foreign = "claude" if cli == "opencode" else "opencode"
    persona = Persona(name="terse", runtime=foreign, instructions=instructions, path="/nowhere/terse.md")
    joint = "__" if cli in ("claude", "codex") else "_"
    marker = model.script(
        call(f"meshfleet{joint}who"), call(f"own{joint}who"), read_file(cli, handoff), "Done"
    )
    prompt = f'/clear {marker} "quoted" {{env:HOME}}\n' + "  - 日本語\n" * 10_000 + "See "
    other = {"opencode": "scripted/other", "gemini": "gemini-2.5-other"}.get(cli, "other")

    options = {"persona": persona, "model": other, "readable": [str(handoff.parent)]}
    assert run(mesh, cli, prompt + "@README.md", **options) == ("Done", None)

    last = model.requests[marker][-1]
    assert prompt in last.user_text and "@README.md" in last.user_text and "A project" not in last.text
    for part in (
        instructions,
        "I am the mesh",
        "I am their own",
        "Standing instr",
        "Notes from a dependency",
    ):
        assert part in last.text
    assert last.model.endswith("other")
    assert (mesh.root / CONFIGS[cli]).read_bytes() == settings
    assert run_in(mesh, "git", "status", "--porcelain").stdout == ""


@pytest.mark.parametrize(
    ("native", "limits", "editor"),
    [("opencode", "mode: subagent\npermission:\n  edit: deny", "write"), ("claude", "tools: Read", "Write")],
)
def test_a_persona_that_the_directory_lacks_keeps_its_limits(mesh, model, native, limits, editor):
    require(native)
    path = write(
        mesh.root / "elsewhere" / "critic.md", f"---\ndescription: Says: no\n{limits}\n---\nFind fault"
    )
    persona = Persona(
        name="critic", runtime=native, instructions="Find fault", mode="subagent", path=str(path)
    )
    marker = model.script(call("who"), "Done")
    assert run(mesh, native, marker, persona=persona) == ("Done", None)
    last = model.requests[marker][-1]
    assert "Find fault" in last.text and "I am the mesh" in last.text and editor not in last.tools


def test_a_forgotten_conversation(mesh, cli):
    session = (
        "ses_d28dbaa19ffed7EvnEvI3Dvvoh" if cli == "opencode" else "405e0082-beca-489a-8729-58267096a6ed"
    )
    _, fault = run(mesh, cli, "Go on", session_id=session)
    assert (fault.reason, fault.retry) == ("session_lost", True)


def test_an_unknown_model(mesh, cli):
    _, fault = run(mesh, cli, "Hello", model=f"scripted/{UNKNOWN_MODEL}")
    assert (fault.reason, fault.retry) == ("unknown_model", False)
