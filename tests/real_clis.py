"""The real agent CLIs from .agent-clis, set up in a fresh HOME to talk to the scripted model alone."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from scripted_model import call

BIN = Path(__file__).parents[1] / ".agent-clis" / "node_modules" / ".bin"
CLIS = ["opencode", "claude", "codex", "gemini"]
CONFIGS = {
    "opencode": ".config/opencode/opencode.json",
    "claude": ".claude/settings.json",
    "codex": ".codex/config.toml",
    "gemini": ".gemini/settings.json",
}


def require(*clis):
    for cli in clis:
        if not (BIN / cli).exists():
            pytest.skip(f"{cli} is not in .agent-clis; .ci/run installs it from npm")


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def run_in(mesh, *argv, **options):
    """Run a program as the sandbox's user, in their project."""
    options = {"env": mesh.env, "cwd": mesh.project, "input": "", "timeout": 90} | options
    return subprocess.run(argv, capture_output=True, text=True, **options)


def set_up_user(home, url):
    """Write each CLI's configuration under `home`, and return the user's whole environment."""
    models = {name: {"cost": {"input": 3, "output": 15}} for name in ("usual", "other")}
    options = {"baseURL": f"{url}/v1", "apiKey": "dummy"}
    provider = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": models}
    opencode = {
        "model": "scripted/usual",
        "provider": {"scripted": provider},
        "enabled_providers": ["scripted"],
    }
    write(home / CONFIGS["opencode"], {"$schema": "https://opencode.ai/config.json", **opencode})
    write(home / CONFIGS["claude"], {"permissions": {"defaultMode": "default"}})
    codex = f"""\
model = "usual"
model_provider = "scripted"
check_for_update_on_startup = false
analytics.enabled = false
features.plugins = false

[model_providers.scripted]
name = "Scripted"
base_url = "{url}/v1"
env_key = "SCRIPTED_KEY"
wire_api = "responses"
stream_max_retries = 0
request_max_retries = 0
"""
    write(home / CONFIGS["codex"], codex)
    gemini = {
        "model": {"name": "gemini-2.5-pro"},
        "security": {"auth": {"selectedType": "gemini-api-key"}},
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
        "privacy": {"usageStatisticsEnabled": False},
    }
    write(home / CONFIGS["gemini"], gemini)
    (home / "tmp").mkdir()
    tools = [Path(found).parent for name in ("node", "git") if (found := shutil.which(name))]
    quiet = ["AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS", "CLAUDE_CODE"]
    return {
        "HOME": str(home),
        "TMPDIR": str(home / "tmp"),
        "PATH": os.pathsep.join(map(str, [BIN, *tools, os.defpath])),
        **{f"OPENCODE_DISABLE_{feature}": "1" for feature in quiet},
        "npm_config_offline": "true",  # OpenCode tries to install its plugin package
        "npm_config_registry": url,
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_API_KEY": "dummy",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_AUTOUPDATER": "1",
        "SCRIPTED_KEY": "dummy",
        "GOOGLE_GEMINI_BASE_URL": url,
        "GEMINI_API_KEY": "dummy",
    }


def shell(cli, command):
    """The step with which a model runs `command` in this CLI."""
    return {
        "opencode": call("bash", command=command, description="Run it"),
        "claude": call("Bash", command=command),
        "codex": call("exec_command", cmd=command, yield_time_ms=30_000),
        "gemini": call("run_shell_command", command=command),
    }[cli]


def write_file(cli, path, text):
    patch = f"*** Begin Patch\n*** Add File: {path}\n+{text}\n*** End Patch"
    return {
        "opencode": call("write", filePath=str(path), content=f"{text}\n"),
        "claude": call("Write", file_path=str(path), content=f"{text}\n"),
        "codex": shell(cli, f"apply_patch <<'END'\n{patch}\nEND"),
        "gemini": call("write_file", file_path=str(path), content=f"{text}\n"),
    }[cli]


def read_file(cli, path):
    return {
        "opencode": call("read", filePath=str(path)),
        "claude": call("Read", file_path=str(path)),
        "codex": shell(cli, f"cat {path}"),
        "gemini": call("read_file", file_path=str(path)),
    }[cli]
