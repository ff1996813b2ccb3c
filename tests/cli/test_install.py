"""`install` and `doctor`, with stand-ins for the clients. tests/real runs them with the real ones."""

import json
import shutil
import sys
import tomllib

import pytest
from real_clis import CLIS, CONFIGS, write

from meshfleet.cli.checks import examine
from meshfleet.cli.clients import CLIENTS, is_same, this_server
from meshfleet.model.errors import MeshError

SETTINGS = '{ // Mine\n "theme": "dark", "key": "$SECRET"\n}'


@pytest.fixture
def mesh(mesh):
    """A sandbox that sees none of the machine's own CLIs."""
    (mesh.bin / "git").symlink_to(shutil.which("git"))
    mesh.reconnect(PATH=str(mesh.bin))
    return mesh


def fake_gemini(mesh, mistake="text"):
    """Its `mcp add` inserts the right entry, and saves the Python expression `mistake`."""
    entry = CLIENTS["gemini"].snippet(this_server(mesh.env))
    code = f"""
import os, pathlib
path = pathlib.Path(os.environ.get("GEMINI_CLI_HOME") or os.environ["HOME"], ".gemini/settings.json")
text = {entry[:-1]!r} + "," + path.read_text(encoding="utf-8-sig").lstrip()[1:]
path.write_text({mistake})
"""
    mesh.install("gemini", f"#!{sys.executable} -S\n{code}")


@pytest.mark.parametrize("cli", CLIS)
def test_the_snippet_is_a_working_entry(tmp_path, cli):
    env = {"HOME": str(tmp_path), "XDG_STATE_HOME": str(tmp_path / 'odd "name"')}
    client, server = CLIENTS[cli], this_server(env)
    assert server.env == {"MESHFLEET_HOME": str(tmp_path.resolve() / 'odd "name"' / "meshfleet")}
    assert client.registered(env) is None
    write(client.paths(env)[-1], client.snippet(server))
    assert is_same(client.registered(env), server)
    assert this_server({"HOME": str(tmp_path)}).env == {}


@pytest.mark.parametrize("text", [SETTINGS, "\ufeff" + SETTINGS, "\n" + SETTINGS.replace("\n", "\r\n")])
def test_a_careful_client_registers(mesh, text):
    path = write(mesh.root / CONFIGS["gemini"], text)
    fake_gemini(mesh)
    CLIENTS["gemini"].register(this_server(mesh.env), mesh.env)
    assert "// Mine" in path.read_text() and "meshfleet" in path.read_text()


@pytest.mark.parametrize(
    "mistake",
    ["text.replace('// Mine', '')", "text.replace('$SECRET', 'hunter2')", "text[:-1]", "'{}'", "1 / 0"],
)
def test_a_careless_client_never_touches_the_real_file(mesh, mistake):
    path = write(mesh.root / CONFIGS["gemini"], SETTINGS)
    fake_gemini(mesh, mistake)
    with pytest.raises(MeshError):
        CLIENTS["gemini"].register(this_server(mesh.env), mesh.env)
    assert path.read_text() == SETTINGS


def test_a_failed_install_prints_the_snippet(mesh):
    done = mesh.cli("install", "codex")
    assert done.returncode == 1 and "not on PATH" in done.stderr and "config.toml" in done.stderr
    assert tomllib.loads(done.stdout)["mcp_servers"]["meshfleet"]["args"][-1] == "mcp"
    printed = mesh.cli("install", "codex", "--print")
    assert (printed.returncode, printed.stdout) == (0, done.stdout)
    assert not (mesh.root / ".codex").exists()


def test_doctor_on_a_bare_machine(mesh):
    done = mesh.cli("doctor", "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"]) == (0, True)
    assert {finding["subject"]: finding["level"] for finding in report["findings"]} == {
        **dict.fromkeys(["home", "settings", "daemon", "git"], "ok"),
        **dict.fromkeys(CLIS, "note"),
        "agents": "warning",
    } | ({"home": "warning"} if shutil.disk_usage(mesh.root).free < 2**30 else {})


def test_doctor_says_how_to_fix_each_finding(mesh):
    (mesh.bin / "git").unlink()
    mesh.install("git", "#!/bin/sh\necho git version 2.30.1")
    mesh.install("claude", "#!/bin/sh\nprintf 'stub \\033]0;title' >&2; exit 1")
    for cli in ("opencode", "codex", "gemini"):
        mesh.install(cli, "#!/bin/sh\necho 1.0")
    write(mesh.root / CONFIGS["codex"], "model = ")
    write(mesh.root / CONFIGS["gemini"], {"mcpServers": {"meshfleet": {"command": "/gone/python"}}})
    old = write(mesh.root / ".config/opencode/agent-mesh.json", {})
    write(mesh.home / "config.toml", "max_paralel = 2")

    findings = {finding.subject: finding for finding in examine(mesh.env)}
    for subject, level, clue in [
        ("settings", "error", "max_paralel"),
        ("git", "warning", "2.38"),
        ("opencode", "note", "meshfleet install opencode"),
        ("claude", "error", "npm install"),
        ("codex", "error", "config.toml"),
        ("gemini", "error", "meshfleet install gemini --force"),
        ("old ledger", "note", f"meshfleet import {old}"),
    ]:
        assert findings[subject].level == level
        assert clue in findings[subject].detail + findings[subject].fix
    done = mesh.cli("doctor")
    assert done.returncode == 1 and "Fix: " in done.stdout and "\x1b" not in done.stdout


def test_doctor_names_a_home_that_cannot_be_used(mesh):
    write(mesh.root / "file", "")
    home, *_ = examine(mesh.env | {"MESHFLEET_HOME": str(mesh.root / "file")})
    assert (home.subject, home.level) == ("home", "error")
