"""The commands that the runtimes build. tests/real shows that the CLIs obey them."""

import json
import tomllib
from pathlib import Path

import pytest

from meshfleet.model.errors import InvalidRequest
from meshfleet.model.persona import Persona
from meshfleet.runtimes import RUNTIMES
from meshfleet.runtimes.base import Launch
from meshfleet.runtimes.config import front_matter, parse_jsonc, users_environment

CLIS = ["opencode", "claude", "codex", "gemini"]
FOLDER = Path("/state/agent")
ENV = {"HOME": "/home/user"}
SAVED = [
    lambda text: text,
    lambda text: "\ufeff" + text,
    lambda text: text.replace("\n", "\r\n"),
    lambda text: f"\n{text}\n\n",
]


def launch(**changes):
    usual = {"prompt": "Do the job", "title": "job", "cwd": "/project", "env": ENV, "folder": FOLDER}
    return Launch(**usual | {"server": ["python", "mcp"], "server_env": {"ID": "a1"}} | changes)


def command(cli, **changes):
    return RUNTIMES[cli].command(launch(**changes))


def codex_config(built):
    return tomllib.loads("\n".join(arg[9:] for arg in built.argv if arg.startswith("--config=")))


@pytest.mark.parametrize("cli", CLIS)
def test_no_value_can_be_taken_for_a_flag(cli):
    persona = Persona(name="--yolo", runtime="claude" if cli == "claude" else "opencode", instructions="Be")
    built = command(cli, prompt="--help me", model="--yolo", title="--yolo", persona=persona)
    assert "--yolo" not in built.argv and "--model=--yolo" in built.argv
    assert built.stdin == "--help me" and "--help me" not in " ".join(built.argv)
    assert all(path.is_relative_to(FOLDER) for path in built.files)


@pytest.mark.parametrize("cli", CLIS)
def test_default_access_sets_no_mode(cli):
    modes = ("--auto", "--permission-mode", "--allowedTools", "--sandbox", "--approval-mode")
    assert not any(arg.startswith(modes) for arg in command(cli).argv)
    assert any(arg.startswith(modes) for arg in command(cli, access="full").argv)


@pytest.mark.parametrize("outer", CLIS)
@pytest.mark.parametrize("inner", CLIS)
def test_an_enclosing_agent_leaves_no_trace(outer, inner):
    users = ENV | {"OPENCODE_CONFIG_CONTENT": '{"model": "a/b"}', "CLAUDE_CODE_USE_BEDROCK": "1"}
    marks = {"CLAUDECODE": "1", "OPENCODE_PID": "7", "CODEX_THREAD_ID": "t", "GEMINI_CLI_IN_SHELL": "1"}
    enclosing = (
        command(outer, env=users, access="read", cwd="/outer", folder=Path("/state/outer")).env | marks
    )
    assert users_environment(enclosing) == users | {"PWD": "/outer"}
    assert command(inner, env=enclosing) == command(inner, env=users)


def test_opencode_expands_the_users_configuration_but_not_ours():
    users = '{"permission": "ask", // mine\n "model": "{env:MODEL}", "instructions": ["a.md"],}'
    built = command(
        "opencode",
        env=ENV | {"OPENCODE_CONFIG_CONTENT": users},
        server_env={"ID": "{env:KEY} {file:/key}"},
        persona=Persona(name="critic", runtime="claude", instructions="Criticise"),
    )
    text = built.env["OPENCODE_CONFIG_CONTENT"]
    assert "{env:MODEL}" in text and "{env:KEY}" not in text and "{file:" not in text
    config = json.loads(text)
    assert config["mcp"]["meshfleet"]["environment"] == {"ID": "{env:KEY} {file:/key}"}
    assert list(config["permission"].items()) == [("*", "ask"), ("meshfleet_*", "allow")]
    assert config["instructions"] == ["a.md", str(FOLDER / "persona.md")]


def test_opencode_is_not_given_a_persona_that_it_lacks():
    unknown = Persona(name="typo", runtime="opencode")
    assert "typo" not in command("opencode", persona=unknown).env["OPENCODE_CONFIG_CONTENT"]
    with pytest.raises(InvalidRequest, match="typo"):
        command("opencode", persona=unknown, access="read")


@pytest.mark.parametrize("saved", SAVED)
def test_a_personas_limits_travel_with_it(saved):
    text = "---\nname: critic\ndescription: Use when: x\n  more: text\ntools: Read, Grep\nmodel:\n---\nBe"
    persona = Persona(name="critic", runtime="claude", instructions="Be", path="/p/critic.md")
    built = command("claude", persona=persona, found={Path(persona.path): saved(text).encode()})
    tools = ["Read", "Grep", "mcp__meshfleet__*"]
    expected = {"critic": {"description": "critic", "prompt": "Be", "tools": tools}}
    assert json.loads(built.files[FOLDER / "claude-agents"]) == expected


@pytest.mark.parametrize("text", [b"", b"Be", b"---\ntools: [\n---\n", b"---\n- list\n---\n"])
def test_unreadable_front_matter_is_left_to_the_cli(text):
    persona = Persona(name="critic", runtime="claude", path="/p/critic.md")
    assert front_matter(launch(persona=persona, found={Path(persona.path): text})) is None


@pytest.mark.parametrize("saved", SAVED)
def test_codex_keeps_the_users_instructions_and_confines_their_servers(saved):
    users = 'developer_instructions = "Mine"\n[mcp_servers."a.b"]\ncommand = "srv"\n'
    found = {Path("/home/user/.codex/config.toml"): saved(users).encode()}
    text = 'quote " slash \\ del \x7f tab \t 😀\nline'
    persona = Persona(name="critic", runtime="claude", instructions=text)
    config = codex_config(command("codex", found=found, persona=persona, access="read"))
    assert config["developer_instructions"] == f"Mine\n\n{text}"
    assert config["mcp_servers"]["a.b"]["enabled"] is False
    assert list(codex_config(command("codex", found=found))["mcp_servers"]) == ["meshfleet"]


@pytest.mark.parametrize("saved", SAVED)
def test_gemini_keeps_the_users_settings(saved):
    users = '{\n// mine\n"mcpServers": {"own": {"url": "http://x/*y*/"}},\n"mcp": {"allowed": ["own"]}}'
    built = command("gemini", found={Path("/home/user/.gemini/settings.json"): saved(users).encode()})
    settings = json.loads(built.files[FOLDER / "gemini/.gemini/settings.json"])
    assert settings["mcpServers"]["own"] == {"url": "http://x/*y*/"}
    assert list(settings["mcpServers"]) == settings["mcp"]["allowed"] == ["own", "meshfleet"]


@pytest.mark.parametrize(
    ("cli", "content"),
    [("codex", b"a = ["), ("codex", b"mcp_servers = 1"), ("gemini", b"[]"), ("gemini", b'{"mcpServers": 1}')],
)
def test_a_broken_configuration_is_named(cli, content):
    path = RUNTIMES[cli].consults("/project", ENV)[0]
    with pytest.raises(InvalidRequest, match=str(path)):
        command(cli, found={path: content})


def test_what_a_cli_would_cut_short_is_refused():
    with pytest.raises(InvalidRequest, match="at most"):
        command("gemini", prompt="x" * 9_000_000)
    with pytest.raises(InvalidRequest, match="at most"):
        command("codex", persona=Persona(name="long", runtime="claude", instructions="x" * 200_000))


def test_jsonc_leaves_strings_alone():
    assert parse_jsonc('{"a": "// \\" ,}", /* b */ "c": [1,], } // end', "it") == {"a": '// " ,}', "c": [1]}
