"""Codex: `codex exec`, configured for one run through `--config`."""

import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import convert

from meshfleet.model.errors import InvalidRequest
from meshfleet.model.outcome import Fault, Usage
from meshfleet.runtimes.base import SERVER_NAME, Command, Launch, Reader, Runtime
from meshfleet.runtimes.config import TOOL_TIMEOUT_S, Config, flags, run_environment
from meshfleet.runtimes.events import Event, EventReader, reported

_SANDBOXES = {None: None, "read": "read-only", "edit": "workspace-write", "full": "danger-full-access"}
_TOOLS = {"command_execution", "mcp_tool_call", "file_change", "web_search", "collab_tool_call"}
_BLOCKED = re.compile(r"Read-only file system|Operation not permitted|requires approval")
_MAX_PERSONA_BYTES = 100_000  # it travels in an argument, and Linux takes 128 KiB at most


class CodexReader(EventReader):
    cli = "Codex"
    signs = (
        ("session_lost", r"no rollout found|thread not found"),
        ("mesh_unavailable", r"required MCP servers failed"),
        ("bad_config", r"Error loading config|unexpected argument"),
    )

    def take(self, event: Event) -> str:
        match event:
            case {"type": "thread.started", "thread_id": thread}:
                self.session_id = convert(thread, str)
            case {"type": "item.completed", "item": {"type": "agent_message", "text": str(text)}}:
                return self.say(text)
            case {"type": "item.started", "item": item} if item["type"] in _TOOLS:
                self.tools_running.add(item["id"])
            case {"type": "item.completed", "item": item} if item["type"] in _TOOLS:
                self._note_tool(item)
            case {"type": "turn.completed", "usage": usage}:
                self.finished = True
                cached = usage["cached_input_tokens"]
                self.usage = self.since_earlier(
                    reported(usage["input_tokens"] - cached, usage["output_tokens"], cached)
                )
            case {"type": "turn.failed", "error": {"message": str(message)}}:
                self.failure = self.provider_fault(message)
        return ""

    def _note_tool(self, item: Event) -> None:
        self.tools_running.discard(item["id"])
        if item.get("status") not in ("failed", "declined"):
            self.worked = True
        elif item["status"] == "declined" or _BLOCKED.search(
            f"{item.get('error')}{item.get('aggregated_output')}"
        ):
            self.refuse(item.get("tool") or item["type"])

    def verdict(self, exit_code: int, stderr: str) -> Fault | None:
        if "patch rejected" in stderr and "apply_patch" not in self.refused:  # which has no event
            self.refused.append("apply_patch")
        return super().verdict(exit_code, stderr)


class Codex(Runtime):
    program = "codex"

    def consults(self, cwd: str, env: Mapping[str, str]) -> Sequence[Path]:
        home = Path(env.get("CODEX_HOME") or Path(env.get("HOME", "/"), ".codex"))
        projects = [folder / ".codex" for folder in (Path(cwd), *Path(cwd).parents)]
        return [folder / "config.toml" for folder in (home, *reversed(projects))]

    def command(self, launch: Launch) -> Command:
        users = [_read(path, launch.found.get(path, b"")) for path in self.consults(launch.cwd, launch.env)]
        program, *arguments = launch.server
        servers: Config = {}
        config: Config = {"mcp_servers": servers}
        argv = [self.program, "exec", "--json", "--skip-git-repo-check"]
        if launch.access:
            config["approval_policy"] = "never"
        if launch.access in ("read", "edit"):
            # MCP servers, and commands that a rule allows, run outside the sandbox.
            argv.append("--ignore-rules")
            config["sandbox_workspace_write"] = {"writable_roots": [], "network_access": False}
            for layer in users:
                servers |= {name: _disabled(one) for name, one in layer.get("mcp_servers", {}).items()}
        servers[SERVER_NAME] = {
            "command": program,
            "args": arguments,
            "env": {**launch.server_env},
            "enabled": True,
            "required": True,  # or it waits one second, and then goes on without the tools
            "startup_timeout_sec": 60,
            "tool_timeout_sec": TOOL_TIMEOUT_S,
            "default_tools_approval_mode": "approve",
        }
        if launch.persona:
            own = users[0].get("developer_instructions", "")
            config["developer_instructions"] = f"{own}\n\n{launch.persona.instructions}".strip()
            if len(as_toml(config["developer_instructions"]).encode()) > _MAX_PERSONA_BYTES:
                raise InvalidRequest(f"Codex takes a persona of {_MAX_PERSONA_BYTES:,} bytes at most.")

        argv += flags({"cd": launch.cwd, "model": launch.model, "sandbox": _SANDBOXES[launch.access]})
        argv += [f"--config={key}={as_toml(value)}" for key, value in config.items()]
        argv += ["resume", launch.session_id, "-"] if launch.session_id else ["-"]
        return Command(argv=argv, env=run_environment(launch.env, launch.cwd), stdin=launch.prompt)

    def reader(self, earlier: Usage) -> Reader:
        return CodexReader(earlier)


def _read(path: Path, content: bytes) -> Config:
    try:
        config = tomllib.loads(content.decode("utf-8-sig"))
        convert(config.get("mcp_servers", {}), dict[str, Config])
    except ValueError as error:
        raise InvalidRequest(f"{path} is not a valid Codex configuration: {error}") from None
    return config


def _disabled(server: Config) -> Config:
    """Codex ignores an untrusted project's file, and an entry with no transport would be an error."""
    return {"enabled": False} | (
        {"url": "http://disabled.invalid"} if "url" in server else {"command": "false"}
    )


def as_toml(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{as_toml(key)}={as_toml(item)}" for key, item in value.items()) + "}"
    # JSON's other forms are TOML's too, but for surrogate pairs and a bare DEL.
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
