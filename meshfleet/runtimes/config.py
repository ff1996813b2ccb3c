"""How a run's settings are laid over the user's own."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshfleet.model.errors import InvalidRequest
from meshfleet.runtimes.base import Launch

Config = dict[str, Any]

TOOL_TIMEOUT_S = 600  # far past the 50 s for which a mesh tool waits

# Each CLI marks its children, and one that finds its own marks takes itself for a part of the outer run.
_NESTING = re.compile(
    r"OPENCODE(_PID)?|CLAUDECODE|CLAUDE_(PID|PROJECT_DIR|EFFORT)"
    r"|CLAUDE_CODE_(ENTRYPOINT|SSE_PORT|SESSION_(ID|ATTENDED)|EXECPATH|(CHILD|MESSAGING|STARTER)_\w+)"
    r"|CODEX_((THREAD|SESSION|TOOL_CALL)_ID|CI|SANDBOX\w*)|GEMINI_CLI(_IDE_\w+|_IN_SHELL|_NESTED_SESSION|_NO_RELAUNCH)?"
)
_KEPT = "MESHFLEET_USERS_"  # prefix of a variable that holds the user's value of one that a run replaced
_STRING = r'("(?:[^"\\]|\\.)*")'
_COMMENT = re.compile(rf"{_STRING}|//[^\n]*|/\*.*?\*/", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"{_STRING}|,(?=\s*[]}}])")
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)^---", re.DOTALL | re.MULTILINE)
_PROSE = re.compile(r"^(name|description):.*\n(([ \t].*)?\n)*", re.MULTILINE)  # often not valid YAML


def users_environment(env: Mapping[str, str]) -> dict[str, str]:
    """`env` without what an enclosing agent CLI, or the Meshfleet run around it, added."""
    clean = {name: value for name, value in env.items() if not _NESTING.fullmatch(name)}
    for kept in [name for name in clean if name.startswith(_KEPT)]:
        name = kept.removeprefix(_KEPT)
        clean.pop(name, None)
        if value := clean.pop(kept):
            clean[name] = value
    return clean


def run_environment(env: Mapping[str, str], cwd: str, **changes: str) -> dict[str, str]:
    """The user's environment with `changes`, which `users_environment` can undo."""
    users = users_environment(env)
    return users | {_KEPT + name: users.get(name, "") for name in changes} | changes | {"PWD": cwd}


def flags(options: Mapping[str, object]) -> list[str]:
    """Those that have a value, each as one argument, so that a value may start with a dash."""
    return [f"--{name}={value}" for name, value in options.items() if value]


def front_matter(launch: Launch) -> Config | None:
    """The settings in the persona's file. None if there is no file, or only its CLI can read it."""
    path = launch.persona and launch.persona.path
    content = launch.found.get(Path(path), b"") if path else b""
    text = content.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
    if not (header := _FRONT_MATTER.match(text)):
        return None
    import yaml  # here, to keep it out of the daemon's start

    try:
        settings = yaml.safe_load(_PROSE.sub("", header[1])) or {}
        return {key: value for key, value in settings.items() if value is not None}
    except (yaml.YAMLError, AttributeError, RecursionError):
        return None


def parse_jsonc(text: str, source: object) -> Config:
    """A JSON object that may have comments and trailing commas. Blank text is an empty one."""
    plain = _TRAILING_COMMA.sub(r"\1", _COMMENT.sub(r"\1", text.removeprefix("\ufeff")))
    try:
        config = json.loads(plain.strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{source} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise InvalidRequest(f"{source} must hold a JSON object.")
    return config


def merged(under: Config, over: Config) -> Config:
    """Merge objects at every depth, and join lists."""
    result = dict(under)
    for key, value in over.items():
        match result.get(key), value:
            case dict() as old, dict():
                result[key] = merged(old, value)
            case list() as old, list():
                result[key] = old + value
            case _:
                result[key] = value
    return result
