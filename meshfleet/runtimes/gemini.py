"""Gemini CLI. No flag adds an MCP server, so it runs from a private home that mirrors the user's."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import convert

from meshfleet.model.errors import InvalidRequest
from meshfleet.model.outcome import Usage
from meshfleet.runtimes.base import SERVER_NAME, Command, Launch, Reader, Runtime
from meshfleet.runtimes.config import (
    TOOL_TIMEOUT_S,
    Config,
    flags,
    parse_jsonc,
    run_environment,
    users_environment,
)
from meshfleet.runtimes.events import Event, EventReader, reported

_MAX_PROMPT_CHARS = 8 * 1024 * 1024  # it drops the rest of its input
_MODES = {None: None, "read": "default", "edit": "auto_edit", "full": "yolo"}
_EDITS = ["write_file", "replace"]
_UNCONFINED = ["run_shell_command", "web_fetch", "enter_plan_mode"]  # leaving a plan approves all tools
_OUTSIDE = "Path not in workspace"
_MENTION = re.compile(r"(?<!\\)@")
_MENTION_NOTE = (
    "\n\n(A backslash was put before each at sign above, for transport. Read the text without it.)"
)

# Links the user's login, extensions and memory into the private home, but not their conversations.
# The shell stays, to take the SIGTERM of a stop, after which its keeper kills the rest: given that
# signal, Gemini erases the whole turn, and a retry would do every step again.
_MIRROR = """
for entry in "$1"/.gemini/* "$1"/.gemini/.env "$1"/.agents "$1"/.env; do
  name=${entry#"$1"/}
  case $name in .gemini/tmp | .gemini/history | .gemini/projects.json*) continue;; esac
  [ ! -e "$entry" ] || [ -e "$GEMINI_CLI_HOME/$name" ] || ln -s "$entry" "$GEMINI_CLI_HOME/$name"
done
shift
"$@"
exit
"""


class GeminiReader(EventReader):
    cli = "Gemini CLI"
    signs = (
        ("session_lost", r"Error resuming session"),
        ("auth", r"Please set an Auth method|must specify the GEMINI_API_KEY|Error authenticating"),
        ("bad_config", r"Please fix the configuration|Unknown arguments?:|YOLO mode is disabled"),
    )

    def __init__(self, earlier: Usage) -> None:
        super().__init__(earlier)
        self._tool_names: dict[str, str] = {}
        self._speaking = False
        self._complaint = ""

    def take(self, event: Event) -> str:
        match event:
            case {"type": "init"}:
                self.session_id, self.model = convert(event["session_id"], str), convert(event["model"], str)
            case {"type": "message", "role": "assistant", "content": str(text)}:
                output = self.say(text, continues=self._speaking)
                self._speaking = self._speaking or bool(output)
                return output
            case {"type": "tool_use", "tool_id": call, "tool_name": name}:
                self._speaking = False
                self._tool_names[call] = name
                self.tools_running.add(call)
            case {"type": "tool_result", "tool_id": call}:
                self.tools_running.discard(call)
                if event["status"] == "success":
                    self.worked = True
                elif event["error"]["type"] in ("tool_not_registered", "policy_violation") or _OUTSIDE in str(
                    event["error"]
                ):
                    self.refuse(self._tool_names[call])
            case {"type": "error", "message": str(message)}:
                self._complaint = message
            case {"type": "result"}:
                self._note_result(event)
        return ""

    def _note_result(self, event: Event) -> None:
        if "error" in event:
            self.failure = self.provider_fault(event["error"]["message"])
        elif event["status"] != "success" and "empty response" not in self._complaint:
            self.failure = self.fault("cut_off", self._complaint)
        self.finished = self.failure is None  # it reports an error when it is stopped, too
        stats = event["stats"]
        # Thinking is counted in the total alone.
        output = stats["total_tokens"] - stats["input_tokens"]
        self.usage = reported(stats["input_tokens"] - stats["cached"], output, stats["cached"])


class Gemini(Runtime):
    program = "gemini"

    def consults(self, cwd: str, env: Mapping[str, str]) -> Sequence[Path]:
        return [_users_home(env) / ".gemini" / "settings.json"]

    def command(self, launch: Launch) -> Command:
        (source,) = self.consults(launch.cwd, launch.env)
        settings = parse_jsonc(launch.found.get(source, b"").decode(errors="replace"), source)
        program, *arguments = launch.server
        server = {"command": program, "args": arguments, "env": {**launch.server_env}}
        try:
            settings.setdefault("mcpServers", {})[SERVER_NAME] = server | {
                "timeout": TOOL_TIMEOUT_S * 1000,
                "trust": True,
            }
            if allowed := settings.get("mcp", {}).get("allowed"):
                allowed.append(SERVER_NAME)
            policies = [*(settings.get("policyPaths") or [source.parent / "policies"])]
        except (TypeError, AttributeError):
            raise InvalidRequest(f"{source} has a malformed mcpServers, mcp or policyPaths.") from None

        home = launch.folder / "gemini"
        files = {home / ".gemini" / "settings.json": json.dumps(settings)}
        changes = {"GEMINI_CLI_HOME": str(home)}
        argv = [self.program, "--output-format=stream-json", "--skip-trust"]
        argv += flags(
            {"model": launch.model, "resume": launch.session_id, "approval-mode": _MODES[launch.access]}
        )
        argv += [f"--include-directories={folder}" for folder in launch.readable]
        if policy := _policy(launch):
            files[home / "policy.toml"] = policy
            argv += [f"--policy={path}" for path in (home / "policy.toml", *policies)]
        if launch.access in ("read", "edit"):
            argv.append(f"--allowed-mcp-server-names={SERVER_NAME}")
        if launch.persona and launch.persona.instructions:
            files[home / "persona.md"] = launch.persona.instructions
            changes["GEMINI_SYSTEM_MD"] = str(home / "persona.md")
        return Command(
            argv=["/bin/sh", "-c", _MIRROR, "sh", str(_users_home(launch.env)), *argv],
            env=run_environment(launch.env, launch.cwd, **changes),
            stdin=_as_text(launch.prompt),
            files=files,
        )

    def reader(self, earlier: Usage) -> Reader:
        return GeminiReader(earlier)


def _users_home(env: Mapping[str, str]) -> Path:
    users = users_environment(env)
    return Path(users.get("GEMINI_CLI_HOME") or users.get("HOME", "/"))


def _policy(launch: Launch) -> str:
    """Denials that outrank whatever the user's or the repository's settings allow."""
    rules: list[Config] = []
    if launch.access in ("read", "edit"):
        rules.append({"toolName": _UNCONFINED + (_EDITS if launch.access == "read" else [])})
    if launch.access != "full":  # an included directory is writable otherwise
        for folder in launch.readable:
            path = re.sub(r"[][\\^$.*+?(){}|]", r"\\\g<0>", json.dumps(folder, ensure_ascii=False)[1:-1])
            rules.append({"toolName": _EDITS, "argsPattern": f'"file_path":"{path}/'})
    lines = []
    for rule in rules:
        fields = rule | {"decision": "deny", "priority": 999}
        lines += [
            "[[rule]]",
            *(f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in fields.items()),
        ]
    return "\n".join(lines)


def _as_text(prompt: str) -> str:
    """Keep Gemini from running a leading /command, and from replacing an @path with the file."""
    text, mentions = _MENTION.subn(r"\\@", prompt)
    text = ("\n" if text.startswith("/") else "") + text + (_MENTION_NOTE if mentions else "")
    if len(text) > _MAX_PROMPT_CHARS:
        raise InvalidRequest(f"Gemini CLI takes a prompt of {_MAX_PROMPT_CHARS:,} characters at most.")
    return text
