"""OpenCode: `opencode run`, configured for one run through OPENCODE_CONFIG_CONTENT."""

import json
import re
from pathlib import Path

from msgspec import convert

from meshfleet.model.errors import InvalidRequest
from meshfleet.model.outcome import Fault, Usage
from meshfleet.model.persona import Persona
from meshfleet.runtimes.base import SERVER_NAME, Children, Command, Launch, Reader, Runtime
from meshfleet.runtimes.config import (
    TOOL_TIMEOUT_S,
    Config,
    flags,
    front_matter,
    merged,
    parse_jsonc,
    run_environment,
    users_environment,
)
from meshfleet.runtimes.events import Event, EventReader, reason_for, reported

CONFIG = "OPENCODE_CONFIG_CONTENT"
BUILT_IN = {"build", "plan", "general", "explore"}
MAX_BROKEN_STEPS = 5  # OpenCode asks again at once and without end: 99 requests in 5 s

# The last rule that matches wins, and a merged key keeps its first place. So each name below is spelt
# with a wildcard: as a new key it comes after all of the user's and the repository's rules.
# Denying by length spares read, glob, grep, list and edit, for which the user's own rules go on holding.
_CONFINED: Config = {
    **dict.fromkeys(["?", "??", "???", "?????*", "bas?", "tas?"], "deny"),
    **dict.fromkeys(["todowrit?", "skil?", "invali?"], "allow"),
    "rea?": {"*.env": "deny", "*.env.local": "deny"},  # OpenCode would ask, and --auto would agree
}
_LIMITS: dict[str | None, Config] = {"read": _CONFINED | {"edi?": "deny"}, "edit": _CONFINED}
_REFUSAL = re.compile(r"The user (rejected permission|has specified a rule)")


class OpenCodeReader(EventReader):
    cli = "OpenCode"
    signs = (
        ("session_lost", r"Session not found"),
        ("unknown_model", r"ModelNotFoundError|Model not found"),
        ("bad_config", r"Config\w*Error|Configuration is invalid|is not valid JSON|Failed to change dir"),
    )
    in_step = False
    step_used_tools = False
    broken_steps = 0

    def take(self, event: Event) -> str:
        self.session_id = convert(event["sessionID"], str)
        match event:
            case {"type": "step_start"}:
                self.in_step, self.step_used_tools, self.finished, self.failure = True, False, False, None
            case {"type": "text", "part": {"text": str(text)}}:
                return self.say(text)
            case {"type": "tool_use", "part": {"tool": tool, "state": state}}:
                self._note_tool(tool, state)
            case {"type": "step_finish", "part": part}:
                self._note_step(part)
            case {"type": "error", "error": error}:
                details = error.get("data", {})
                no_login = error["name"] == "ProviderAuthError"
                reason = "auth" if no_login else reason_for(details.get("statusCode"))
                self.failure = self.fault(reason, details.get("message", error["name"]))
        return ""

    def _note_tool(self, tool: str, state: Event) -> None:
        self.step_used_tools = True
        if tool == "invalid":  # a denied tool is not offered, so a call of it lands here
            if "unavailable tool" in state["input"]["error"]:
                self.refuse(state["input"]["tool"])
        elif _REFUSAL.match(state.get("error", "")):
            self.refuse(tool)
        elif state["status"] == "completed":
            self.worked = True

    def _note_step(self, step: Event) -> None:
        self.in_step = False
        self.finished = step["reason"] == "stop" and not self.step_used_tools
        broken = step["reason"] == "unknown" and not self.step_used_tools
        self.broken_steps = self.broken_steps + 1 if broken else 0
        if self.broken_steps >= MAX_BROKEN_STEPS:
            self.hopeless = self.fault("provider_error", "Its replies keep breaking off.")
        tokens = step["tokens"]
        self.usage += reported(
            tokens["input"] + tokens["cache"]["write"],
            tokens["output"] + tokens["reasoning"],
            tokens["cache"]["read"],
            step.get("cost") or None,  # it says 0 for a model whose price it does not know
        )

    def is_working(self, children: Children) -> bool:
        # A tool is reported only once it ends. Shell commands get their own process group.
        return self.in_step and (children.in_other_groups > 0 or children.computing)

    def verdict(self, exit_code: int, stderr: str) -> Fault | None:
        if warning := re.search(r'agent ".*Falling back to default agent', stderr):
            return self.fault("wrong_persona", warning[0])
        return super().verdict(exit_code, stderr)


class OpenCode(Runtime):
    program = "opencode"
    warm_up = ("opencode", "db", "select 1")  # first starts race to create its database

    def command(self, launch: Launch) -> Command:
        persona = launch.persona
        native = persona if persona and persona.runtime == "opencode" else None
        rules = _rules(launch)
        server = {"type": "local", "command": [*launch.server], "environment": {**launch.server_env}}
        config: Config = {
            "mcp": {SERVER_NAME: server | {"enabled": True, "timeout": TOOL_TIMEOUT_S * 1000}},
            "permission": rules,
            "experimental": {"continue_loop_on_deny": True},  # or one refusal ends the run in silence
        }
        # An agent's own rules beat the general ones, so ours go on the agent too.
        name = native.name if native else SERVER_NAME if launch.access in _LIMITS else None
        agent: Config = {"permission": rules} | ({"mode": "all"} if name else {})
        if not native or _is_known(native):
            config["agent"] = {name or "build": agent}
        elif launch.access in _LIMITS:
            raise InvalidRequest(f"Cannot limit the access of '{name}', which list_agents does not show.")

        files: dict[Path, str] = {}
        trusted: Config = {}
        if persona and persona.instructions:
            path = launch.folder / "persona.md"
            files[path] = persona.instructions
            if not native:
                config["instructions"] = [str(path)]
            elif persona.path:  # which a worktree may lack
                trusted = {"agent": {name: (front_matter(launch) or {}) | {"prompt": f"{{file:{path}}}"}}}

        options = {"dir": launch.cwd, "title": launch.title, "agent": name, "model": launch.model}
        argv = [self.program, "run", "--format=json", "--print-logs", "--log-level=ERROR"]
        argv += flags(options | {"session": launch.session_id})
        if launch.access:
            argv.append("--auto")  # approves what would be asked, and nothing that is denied
        users = parse_jsonc(users_environment(launch.env).get(CONFIG, ""), CONFIG)
        if isinstance(users.get("mcp"), dict):
            users["mcp"].pop(SERVER_NAME, None)
        env = run_environment(launch.env, launch.cwd, **{CONFIG: _content(merged(users, trusted), config)})
        return Command(argv=argv, env=env, stdin=launch.prompt, files=files)

    def reader(self, earlier: Usage) -> Reader:
        return OpenCodeReader(earlier)


def _is_known(persona: Persona) -> bool:
    """To configure a name that OpenCode does not have would create it, and so hide the mistake."""
    return bool(persona.name in BUILT_IN or persona.instructions or persona.description or persona.path)


def _rules(launch: Launch) -> Config:
    rules = _LIMITS.get(launch.access, {}) | {f"{SERVER_NAME}_*": "allow"}
    if launch.readable and launch.access != "full":
        rules["external_director?"] = {f"{folder}/*": "allow" for folder in launch.readable}
        # Edits are matched from the repository's root, or from / where there is none.
        places = [form for f in launch.readable for form in (f"../*{Path(f).name}/*", f"{f.lstrip('/')}/*")]
        rules.setdefault("edi?", dict.fromkeys(places, "deny"))
    return rules


def _content(expanded: Config, literal: Config) -> str:
    """Merge two configurations. OpenCode replaces `{env:…}` and `{file:…}` in the first alone."""
    if isinstance(expanded.get("permission"), str):
        expanded = expanded | {"permission": {"*": expanded["permission"]}}
    # It replaces them before it parses, so an escaped brace is safe. NUL holds the brace's place until then.
    marked = json.loads(re.sub(r"\{(?=env:|file:)", r"\\u0000", json.dumps(literal)))
    return re.sub(r"\\u0000(?=env:|file:)", r"\\u007b", json.dumps(merged(expanded, marked), default=str))
