"""Claude Code: `claude --print`, configured for one run through files that its flags name."""

import json
from pathlib import Path

from msgspec import convert

from meshfleet.model.outcome import Reason, Usage
from meshfleet.model.persona import Persona
from meshfleet.runtimes.base import SERVER_NAME, Command, Launch, Reader, Runtime
from meshfleet.runtimes.config import TOOL_TIMEOUT_S, Config, flags, front_matter, run_environment
from meshfleet.runtimes.events import Event, EventReader, reason_for, reported

MESH_TOOLS = f"mcp__{SERVER_NAME}"

# A tool that `--tools` leaves out does not exist, so no settings file can allow it.
# `full` allows tools by name, because administrators can forbid bypassPermissions, and root always is.
_ACCESS: dict[str | None, list[str]] = {
    None: [],
    "read": ["--permission-mode=dontAsk", "--strict-mcp-config", "--tools=Read,Glob,Grep"],
    "edit": ["--permission-mode=acceptEdits", "--strict-mcp-config", "--tools=Read,Glob,Grep,Edit,Write"],
    "full": ["--permission-mode=acceptEdits", "--allowedTools=Bash,Read,Edit,Write,WebFetch,WebSearch,Skill"],
}
_ERRORS: dict[str, Reason] = {"authentication_failed": "auth", "max_output_tokens": "cut_off"}


class ClaudeReader(EventReader):
    cli = "Claude Code"
    signs = (
        ("session_lost", r"No conversation found"),
        ("wrong_persona", r"[Aa]gent .* not found"),
        ("bad_config", r"Invalid (MCP|--agents) configuration|error: unknown option|onfiguration .*corrupt"),
    )

    def __init__(self, earlier: Usage) -> None:
        super().__init__(earlier)
        self._tool_names: dict[str, str] = {}
        self._message_usage: dict[str, Usage] = {}
        self._settled = Usage()
        self._auth_failures = 0

    def take(self, event: Event) -> str:
        match event:
            case {"type": "system", "subtype": "init"}:
                self._note_start(event)
            case {"type": "system", "subtype": "api_retry", "error_status": 401}:
                self._auth_failures += 1
                if self._auth_failures > 1:  # one retry renews an expired login; ten take three minutes
                    self.hopeless = self.fault("auth", "HTTP 401.")
            case {"type": "system", "subtype": "permission_denied", "tool_name": tool}:
                self.refuse(tool)
            case {"type": "assistant", "message": message} if not event.get("error"):
                text = self._note_message(message)
                return "" if event.get("parent_tool_use_id") else self.say(text)
            case {"type": "assistant", "error": error, "message": message} if error in _ERRORS:
                self.failure = self.fault(_ERRORS[error], message["content"][0]["text"])
            case {"type": "user", "message": {"content": list(blocks)}}:
                for block in blocks:
                    self._note_tool_result(block)
            case {"type": "result"}:
                self._note_result(event)
        return ""

    def _note_start(self, event: Event) -> None:
        self.session_id, self.model = convert(event["session_id"], str), convert(event["model"], str)
        if any(one["name"] == SERVER_NAME and one["status"] == "failed" for one in event["mcp_servers"]):
            self.hopeless = self.fault("mesh_unavailable")

    def _note_message(self, message: Event) -> str:
        self.finished, self._auth_failures = False, 0
        for block in message["content"]:
            if block["type"] == "tool_use":
                self._tool_names[block["id"]] = block["name"]
                self.tools_running.add(block["id"])
        # Each block of a message repeats its usage, with the output so far. The result corrects the sum.
        counts = message["usage"]
        fresh = counts["input_tokens"] + (counts.get("cache_creation_input_tokens") or 0)
        usage = reported(fresh, counts["output_tokens"], counts.get("cache_read_input_tokens") or 0)
        self.usage += usage - self._message_usage.get(message["id"], Usage())
        self._message_usage[message["id"]] = usage
        return "".join(block["text"] for block in message["content"] if block["type"] == "text")

    def _note_tool_result(self, block: Event) -> None:
        if block["type"] != "tool_result":
            return
        self.tools_running.discard(block["tool_use_id"])
        if not block.get("is_error"):
            self.worked = True
        elif "No such tool available" in str(block["content"]):
            self.refuse(self._tool_names[block["tool_use_id"]])

    def _note_result(self, event: Event) -> None:
        self.finished = not event["is_error"]
        self.tools_running.clear()
        detail = "\n".join(event.get("errors") or [event.get("result") or ""])
        if not event["is_error"]:
            self.failure = self.fault("cut_off") if event.get("stop_reason") == "max_tokens" else None
        elif event["subtype"].startswith("error_max_"):
            self.failure = self.fault("cut_off", detail)
        else:
            self.failure = self.failure or self.fault(reason_for(event.get("api_error_status")), detail)
        denied = [convert(denial["tool_name"], str) for denial in event["permission_denials"]]
        self.refused = list(dict.fromkeys(self.refused + denied))
        # Unlike `usage`, these count subagents. Unlike `total_cost_usd`, the first is not cumulative.
        if "model_usage_since_last_result" in event:
            self._settled += _sum_of_models(event["model_usage_since_last_result"])
        else:
            self._settled = self.since_earlier(_sum_of_models(event["modelUsage"]))
        self.usage = self._settled


def _sum_of_models(models: Event) -> Usage:
    total = Usage()
    for one in models.values():
        fresh = one["inputTokens"] + one["cacheCreationInputTokens"]
        total += reported(fresh, one["outputTokens"], one["cacheReadInputTokens"], one["costUSD"] or None)
    return total


class Claude(Runtime):
    program = "claude"

    def command(self, launch: Launch) -> Command:
        program, *arguments = launch.server
        server: Config = {"command": program, "args": arguments, "env": {**launch.server_env}}
        server |= {"timeout": TOOL_TIMEOUT_S * 1000, "alwaysLoad": True}  # not hidden behind a tool search
        files = {
            "mcp-config": json.dumps({"mcpServers": {SERVER_NAME: server}}),
            # `--add-dir` would let it write there too.
            "settings": json.dumps(
                {"permissions": {"allow": [MESH_TOOLS, *(f"Read(/{path}/**)" for path in launch.readable)]}}
            ),
        }
        options = {"model": launch.model, "resume": launch.session_id}
        if (persona := launch.persona) and persona.runtime == "claude":
            options["agent"] = persona.name
            if (header := front_matter(launch)) is not None:
                files["agents"] = json.dumps({persona.name: _definition(persona, header)}, default=str)
        elif persona:
            files["append-system-prompt-file"] = persona.instructions

        paths: dict[str, Path] = {flag: launch.folder / f"claude-{flag}" for flag in files}
        argv = [self.program, "--print", "--verbose", "--output-format=stream-json"]
        # A leading /command would run, and an @path would be replaced by its file.
        lead_in = "Task:\n" if launch.prompt.lstrip().startswith("/") else ""
        return Command(
            argv=[*argv, *_ACCESS[launch.access], *flags(options | paths)],
            env=run_environment(launch.env, launch.cwd, CLAUDE_CODE_DISABLE_FILE_MENTIONS="1"),
            stdin=lead_in + launch.prompt,
            files={paths[flag]: text for flag, text in files.items()},
        )

    def reader(self, earlier: Usage) -> Reader:
        return ClaudeReader(earlier)


def _definition(persona: Persona, header: Config) -> Config:
    """The persona's file in the form of `--agents`: a worktree may lack it, and its tools lack ours."""
    definition = header | {"description": persona.description or persona.name, "prompt": persona.instructions}
    for key in ("tools", "disallowedTools", "skills"):
        if isinstance(names := definition.get(key), str):
            definition[key] = [name.strip() for name in names.split(",")]
    if isinstance(definition.get("tools"), list):
        definition["tools"] = [*definition["tools"], f"{MESH_TOOLS}__*"]
    return definition
