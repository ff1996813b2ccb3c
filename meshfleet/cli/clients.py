"""The agent CLIs as MCP clients: where each keeps its servers, and how it is told of a new one."""

import json
import re
import shutil
import subprocess
import tempfile
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from meshfleet.model.errors import InvalidRequest, MeshError, Refused
from meshfleet.model.home import find_home
from meshfleet.processes.startup import python_module
from meshfleet.runtimes.base import SERVER_NAME
from meshfleet.runtimes.codex import as_toml
from meshfleet.runtimes.config import Config, parse_jsonc

PATIENCE_SECONDS = 60
_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\\n]|\\.)*"|((?:#|//)[^\r\n]*|/\*.*?\*/)', re.DOTALL)


@dataclass(frozen=True)
class Server:
    argv: Sequence[str]
    env: Mapping[str, str]


def this_server(env: Mapping[str, str]) -> Server:
    """Absolute, because an editor's PATH is not the shell's. Some clients also drop what sets the home."""
    home = find_home(env).path
    usual = find_home({"HOME": env.get("HOME", "")}).path
    return Server([*python_module("meshfleet"), "mcp"], {} if home == usual else {"MESHFLEET_HOME": home})


@dataclass(frozen=True, kw_only=True)
class Client:
    name: str
    package: str  # on npm
    variable: str  # moves its configuration
    usual: str = ""  # that variable's default, under HOME
    files: Sequence[str]  # under that; the last is the usual one
    key: str  # of the table of servers
    scope: Sequence[str] = ()

    def paths(self, env: Mapping[str, str]) -> list[Path]:
        root = env.get(self.variable) or Path(env.get("HOME") or Path.home(), self.usual)
        return [Path(root, file) for file in self.files]

    def registered(self, env: Mapping[str, str]) -> Server | None:
        """How the user's configuration starts Meshfleet. Raises InvalidRequest if it cannot be read."""
        for path in reversed(self.paths(env)):
            match _parse(path, _read(path)).get(self.key):
                case dict(servers) if isinstance(entry := servers.get(SERVER_NAME), dict):
                    command = entry.get("command", "")
                    argv = command if isinstance(command, list) else [command, *entry.get("args", [])]
                    return Server(argv, entry.get("environment") or entry.get("env") or {})
        return None

    def snippet(self, server: Server) -> str:
        """What to add to the configuration by hand."""
        entry: Config = {"command": server.argv[0], "args": server.argv[1:], "env": server.env}
        if self.name == "opencode":
            entry = {"type": "local", "command": server.argv, "environment": server.env}
        entry = {key: value for key, value in entry.items() if value}
        if self.name == "codex":
            lines = (f"{key} = {as_toml(value)}" for key, value in entry.items())
            return "\n".join([f"[{self.key}.{SERVER_NAME}]", *lines])
        return json.dumps({self.key: {SERVER_NAME: entry}}, indent=2, ensure_ascii=False)

    def register(self, server: Server, env: Mapping[str, str]) -> None:
        """Raises a MeshError, having changed nothing, if the client's command would lose anything."""
        if self.name != "claude":
            self._rehearse(server, env)
        elif self.registered(env):  # its file is its own state, with no comments. It replaces no entry.
            run([self.name, "mcp", "remove", *self.scope, SERVER_NAME], env)
        self._add(server, env)

    def _add(self, server: Server, env: Mapping[str, str]) -> None:
        variables = [f"--env={name}={value}" for name, value in server.env.items()]
        before = 1 if self.name == "gemini" else 0  # it wants the program before the `--`
        named = [SERVER_NAME, *server.argv[:before], *self.scope, *variables, "--", *server.argv[before:]]
        run([self.name, "mcp", "add", *named], env)
        if not is_same(self.registered(env), server):
            raise MeshError(f"`{self.name} mcp add` did not register the server.")

    def _rehearse(self, server: Server, env: Mapping[str, str]) -> None:
        """Run the client's command on a copy of the configuration, and compare."""
        with tempfile.TemporaryDirectory() as folder:
            moved = {**env, self.variable: folder}
            pairs = [
                pair for pair in zip(self.paths(env), self.paths(moved), strict=True) if pair[0].exists()
            ]
            if not pairs:
                return
            for path, copy in pairs:
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, copy)
            self._add(server, moved)
            for path, copy in pairs:
                if not self._keeps(path, _read(path), _read(copy)):
                    raise Refused(f"`{self.name} mcp add` would change other settings or comments in {path}.")

    def _keeps(self, path: Path, before: str, after: str) -> bool:
        settings = _parse(path, before)
        if isinstance(servers := settings.get(self.key), dict):
            servers.pop(SERVER_NAME, None)
        comments = " ".join(after.split())
        return _contains(_parse(path, after), settings) and all(
            " ".join(comment.split()) in comments for comment in _STRING_OR_COMMENT.findall(before)
        )


CLIENTS = {
    client.name: client
    for client in (
        Client(
            name="opencode",
            package="opencode-ai",
            variable="XDG_CONFIG_HOME",
            usual=".config",
            files=["opencode/config.json", "opencode/opencode.jsonc", "opencode/opencode.json"],
            key="mcp",
        ),
        Client(
            name="claude",
            package="@anthropic-ai/claude-code",
            variable="CLAUDE_CONFIG_DIR",
            files=[".claude.json"],
            key="mcpServers",
            scope=["--scope=user"],
        ),
        Client(
            name="codex",
            package="@openai/codex",
            variable="CODEX_HOME",
            usual=".codex",
            files=["config.toml"],
            key="mcp_servers",
        ),
        Client(
            name="gemini",
            package="@google/gemini-cli",
            variable="GEMINI_CLI_HOME",
            files=[".gemini/settings.json"],
            key="mcpServers",
            scope=["--scope=user"],
        ),
    )
}


def is_same(found: Server | None, wanted: Server) -> bool:
    """The user may have added variables of their own."""
    return bool(
        found
        and found.argv == wanted.argv
        and found.env.get("MESHFLEET_HOME") == wanted.env.get("MESHFLEET_HOME")
    )


def run(argv: Sequence[str], env: Mapping[str, str]) -> str:
    """The output of a short command. It runs in /, where no project's configuration applies."""
    try:
        done = subprocess.run(
            argv, env=env, cwd="/", input="", capture_output=True, errors="replace", timeout=PATIENCE_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise MeshError(f"`{argv[0]}` could not be run: {error}") from None
    if done.returncode:
        raise MeshError(f"`{' '.join(argv[:3])}` failed: {(done.stderr or done.stdout).strip()[:500]}")
    return done.stdout.strip()


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        return ""
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"{path} cannot be read as UTF-8: {error}") from None


def _parse(path: Path, text: str) -> Config:
    try:
        return tomllib.loads(text) if path.suffix == ".toml" else parse_jsonc(text, path)
    except tomllib.TOMLDecodeError as error:
        raise InvalidRequest(f"{path} is not valid TOML: {error}") from None


def _contains(whole: object, part: object) -> bool:
    if isinstance(whole, dict) and isinstance(part, dict):
        return all(key in whole and _contains(whole[key], value) for key, value in part.items())
    return whole == part
